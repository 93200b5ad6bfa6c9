"""Multiplies each head's rows by its factor, wherever the weights live."""

import torch
from torch import Tensor, nn

from .. import _core
from .._dtensors import is_dtensor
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
            _multiply(parameter, _along(axis, factor, parameter), state.get(_core.MASTER))


def _multiply(parameter: Tensor, factor: Tensor, master: Tensor | None) -> None:
    if master is None:
        parameter.mul_(factor)
        return
    # As in a step, an entry written since the last step replaces the master's.
    master.copy_(torch.where(parameter == master.to(parameter.dtype), master, parameter))
    parameter.copy_(master.mul_(factor))


def _along(axis: int, factor: Tensor, parameter: Tensor) -> Tensor:
    """`factor`, ready to multiply `parameter` along `axis`."""
    dtype = widened(parameter.dtype)
    factor = factor.to(parameter.device, dtype).view(-1, *[1] * (parameter.ndim - 1 - axis))
    if is_dtensor(parameter):
        from torch.distributed.tensor import DTensor

        # Every rank has the whole factor and takes its shard's part, without communication.
        return DTensor.from_local(factor, parameter.device_mesh)
    return factor
