"""Multiplies each head's rows by its factor, wherever the weights live."""

import torch
from torch import Tensor, nn

from .. import _storage
from .._dtensors import is_dtensor, local
from .._state import State
from .._tensors import widened
from .layout import QKLayout, output_axes, outputs


@torch.no_grad()
def rescale(layout: QKLayout, gamma: Tensor, optimizer: torch.optim.Optimizer | None) -> None:
    """Shrink head h's logits by `gamma[h]`. Rows with a factor of one keep their bits."""
    factors: dict[nn.Module, Tensor] = {}
    for rows in layout.rows:
        factor = factors.setdefault(rows.projection, gamma.new_ones(outputs(rows.projection)))
        factor[rows.indices(layout.heads)] = gamma[:, None] ** rows.power
    for projection, factor in factors.items():
        for parameter, axis in output_axes(projection):
            state = {} if optimizer is None else optimizer.state.get(parameter, {})
            _multiply(parameter, _along(axis, factor, parameter), state)


def _multiply(parameter: Tensor, factor: Tensor, state: State) -> None:
    if parameter.dtype == factor.dtype or not state:
        parameter.mul_(factor)
        return
    shard, own = local(parameter), {name: local(value) for name, value in state.items()}
    factors = local(torch.ones_like(parameter, dtype=factor.dtype).mul_(factor))
    weights = _storage.load_weights([shard], [own]).mul_(factors)
    # Rows that no step has keep this noise apart from the next step's.
    _storage.store_weights([shard], [own], weights, _storage.noise([own], shard.shape, 1 << 29))
    torch.autograd.graph.increment_version(parameter)


def _along(axis: int, factor: Tensor, parameter: Tensor) -> Tensor:
    """`factor`, ready to multiply `parameter` along `axis`."""
    dtype = widened(parameter.dtype)
    factor = factor.to(parameter.device, dtype).view(-1, *[1] * (parameter.ndim - 1 - axis))
    if is_dtensor(parameter):
        from torch.distributed.tensor import DTensor

        # Every rank has the whole factor and takes its shard's part, without communication.
        # Under CPU offload, the parameter is not on the device of its mesh.
        return DTensor.from_local(factor, parameter.device_mesh).to(parameter.device)
    return factor
