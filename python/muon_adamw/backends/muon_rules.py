"""Muon's formulas as PyTorch operations, on stacks of like-shaped parameters."""

from collections.abc import Callable

import torch
from torch import Tensor

from .. import _core, compat
from .._bucket import Bucket, UpdateNorms
from .._state import State
from .._tensors import squared_norm


def update_momentum(options: _core.Options, grads: list[Tensor], momenta: list[Tensor]) -> Tensor:
    """Updates the momenta, and returns a contiguous stack of the directions."""
    directions = momenta[0].new_empty(len(momenta), *momenta[0].shape)
    slots = directions.unbind()
    compat.copy_all(slots, grads)
    if options.maximize:
        directions.neg_()
    compat.foreach_mul_(momenta, options.momentum)
    compat.foreach_add_(momenta, slots)
    if options.nesterov:
        compat.foreach_add_(slots, momenta, alpha=options.momentum)
    else:
        compat.copy_all(slots, momenta)
    return directions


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
    count, repeats, period, columns = geometry.view
    logical = directions.mT if geometry.transposed else directions
    rows = logical.reshape(-1, repeats, period, columns)
    row_moments = [state[_core.ROW_MOMENT] for state in states if options.normuon_beta2 is not None]
    moments = torch.cat(row_moments).view(-1, repeats, period, 1) if row_moments else None
    for start, size, scale in geometry.parts:
        part = rows[:, :, start : start + size]
        matrices = part.flatten(1, 2)
        result = iterate(matrices, options, count).view(part.shape)
        if moments is not None:
            part_moments = moments[:, :, start : start + size]
            _normalize_rows(result[: len(moments)], part_moments, options.normuon_beta2)
        torch.mul(result, scale, out=part)
        del matrices, result
    if row_moments and moments is not None:
        compat.copy_all(row_moments, moments.view(len(row_moments), -1).unbind())
    updates = rows.view(logical.shape) if rows.is_contiguous() else rows.reshape(logical.shape)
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
