"""Recognises sharded tensors without importing `torch.distributed.tensor`, which is slow."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any, TypeGuard

from torch import Tensor

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


def is_dtensor(value: object) -> TypeGuard[DTensor]:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def local(tensor: Tensor) -> Tensor:
    """This rank's part of any tensor, in the same memory."""
    if not is_dtensor(tensor):
        return tensor
    part: Any = tensor._local_tensor  # to_local() would make a view, at five times the cost.
    return part.wait() if hasattr(part, "wait") else part  # type: ignore[no-any-return]


def is_cut(placement: Any) -> bool:
    """Whether it is a `Shard`, or the strided one that FSDP2 puts over tensor parallelism."""
    return type(placement).__name__ in ("Shard", "_StridedShard")


def flattening_fault(parameter: Tensor) -> str | None:
    marks = vars(parameter)
    if not ("ds_id" in marks or "_is_flat_param" in marks or marks.get("_fsdp_flattened")):
        return None
    return (
        f"was flattened by {'ZeRO-3' if 'ds_id' in marks else 'FSDP1'}, so its matrices are lost "
        "to Muon; shard with torch.distributed.fsdp.fully_shard instead"
    )


def layout_fault(parameter: Tensor) -> str | None:
    """Why a parameter that some library spread over ranks cannot be trained, if it cannot."""
    if not is_dtensor(parameter):
        return flattening_fault(parameter)
    if parameter.device_mesh.get_coordinate() is None:
        return "lies on a mesh that this rank is not part of; leave it out on this rank"
    for placement in parameter.placements:
        if not (is_cut(placement) or placement.is_replicate()):
            return f"has the placement {placement!r}; redistribute it to Shard or Replicate"
    return None
