"""Fills sharded state from a checkpoint."""

from torch import Tensor

from .._dtensors import is_dtensor, local


def copy_state(target: Tensor, saved: Tensor) -> Tensor:
    """Fills `target` and returns it. Whole state is cut to this rank's shard. No rank waits."""
    if is_dtensor(saved) and all(placement.is_replicate() for placement in saved.placements):
        saved = local(saved)
    if is_dtensor(target) and not is_dtensor(saved):
        from torch.distributed.tensor import distribute_tensor

        saved = distribute_tensor(saved, target.device_mesh, target.placements, src_data_rank=None)
    if _place(target) == _place(saved):
        local(target).copy_(local(saved).reshape(local(target).shape))
        return target
    raise ValueError(
        "the checkpoint holds one rank's shard of state that is laid out differently here, and "
        "nothing was changed; save and load with torch.distributed.checkpoint, which reshards"
    )


def _place(tensor: Tensor) -> object:
    if not is_dtensor(tensor):
        return None
    mesh = tensor.device_mesh
    return mesh.shape, mesh.get_coordinate(), tensor.placements
