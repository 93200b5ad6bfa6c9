"""Muon's formulas as PyTorch operations, on stacks of like-shaped parameters."""

from collections.abc import Callable

import torch
from torch import Tensor

from .. import _core, compat
from .._bucket import Bucket, UpdateNorms
from .._state import State
from .._tensors import squared_norm
from . import graft


def stack_like(state: list[Tensor], tensors: list[Tensor]) -> Tensor:
    """A contiguous stack of the tensors, with the type and device of `state`."""
    stack = state[0].new_empty(len(tensors), *tensors[0].shape)
    compat.copy_all(stack.unbind(), tensors)
    return stack


def update_momentum(options: _core.Options, directions: Tensor, momenta: list[Tensor]) -> None:
    """Updates the momenta from a stack of gradients, which becomes that of the directions."""
    slots = directions.unbind()
    if options.maximize:
        directions.neg_()
    compat.foreach_mul_(momenta, options.momentum)
    compat.foreach_add_(momenta, slots)
    if options.nesterov:
        compat.foreach_add_(slots, momenta, alpha=options.momentum)
    else:
        compat.copy_all(slots, momenta)


def _as_rows(stack: Tensor, geometry: _core.Geometry) -> Tensor:
    """(matrices, repeats, period, columns). Each block of the period is an independent matrix."""
    return (stack.mT if geometry.transposed else stack).reshape(-1, *geometry.view[1:])


def mean_squares(options: _core.Options, stack: Tensor) -> Tensor:
    """For each tensor of the stack, the mean square of each of its independent matrices."""
    rows = _as_rows(stack, geometry := options.geometry(stack.shape[1:]))
    each = [graft.rms(rows[:, :, start : start + size]) for start, size, _ in geometry.parts]
    return torch.stack(each, dim=1).square_().view(len(stack), -1)


def orthogonalize(
    options: _core.Options,
    directions: Tensor,
    states: list[State],
    iterate: Callable[[Tensor, _core.Options, int], Tensor],
) -> Tensor:
    """The scaled updates of a contiguous stack of directions, which it may overwrite.

    Directions past the end of `states` are padding.
    """
    geometry = options.geometry(directions.shape[1:])
    count, repeats, period, _ = geometry.view
    rows, blocks = _as_rows(directions, geometry), len(geometry.parts)
    shapes = {
        _core.ROW_MOMENT: (repeats, period, 1),
        _core.GRAFT: (blocks, 3),
        _core.GRADIENT_MEAN_SQUARE: (blocks,),
    }
    stacked = {
        name: torch.cat([state[name] for state in states]).view(-1, *shape)
        for name, shape in shapes.items()
        if states and name in states[0]
    }
    real = len(states) * count
    for block, (start, size, scale) in enumerate(geometry.parts):
        part = rows[:, :, start : start + size]
        if is_grafted := _core.GRAFT in stacked:
            direction_rms = graft.normalize_(part[:real])
        result = iterate(part.flatten(1, 2), options, count).view(part.shape)
        if _core.ROW_MOMENT in stacked:
            moments = stacked[_core.ROW_MOMENT][:, :, start : start + size]
            _normalize_rows(result[:real], moments, options.normuon_beta2)
        if is_grafted:
            statistics, mean_square = (stacked[name][:, block] for name in list(shapes)[1:])
            graft.rescale_(
                result[:real], part[:real], direction_rms, mean_square, statistics, options
            )
        torch.mul(result, scale, out=part)
        del result
    for name in stacked.keys() - {_core.GRADIENT_MEAN_SQUARE}:
        targets = [state[name] for state in states]
        compat.copy_all(targets, stacked[name].view(len(states), *targets[0].shape).unbind())
    logical = (directions.mT if geometry.transposed else directions).shape
    updates = rows.reshape(logical)
    return (updates.mT if geometry.transposed else updates).contiguous()


def _normalize_rows(matrices: Tensor, moments: Tensor, beta: float) -> None:
    """NorMuon, in place, on matrices of shape (count, repeats, rows, columns)."""
    squares = torch.linalg.vector_norm(matrices, dim=-1, keepdim=True).square()
    moments.mul_(beta).add_(squares, alpha=(1 - beta) / matrices.size(-1))
    factors = 1 / (moments.sqrt() + _core.NORMUON_EPS)
    before = squares.sum(dim=(1, 2), keepdim=True)
    after = (squares * factors.square()).sum(dim=(1, 2), keepdim=True)
    matrices.mul_(factors * (before / after.clamp_min(torch.finfo(after.dtype).tiny)).sqrt())


def update_weights(
    bucket: Bucket, weights: list[Tensor], updates: Tensor, measure: bool
) -> list[UpdateNorms]:
    """Decays the weights and subtracts a stack of updates, which it may overwrite."""
    options, lr, decay = bucket.options, bucket.lr, bucket.options.weight_decay
    before = torch.stack(weights) if measure or options.cautious_decay else None
    size = squared_norm([before]) if measure and before is not None else 0.0
    if options.cautious_decay and before is not None:
        updates.addcmul_(before, (updates * before).ge_(0), value=decay)
    elif decay:
        compat.foreach_mul_(weights, 1 - lr * decay)
    if isinstance(lr, Tensor):
        compat.foreach_sub_(weights, updates.mul_(lr).unbind())
    else:
        compat.foreach_sub_(weights, updates.unbind(), alpha=lr)
    if not measure or before is None:
        return []
    compat.foreach_sub_(before.unbind(), weights)
    return [bucket.norms(squared_norm([before]), size)]
