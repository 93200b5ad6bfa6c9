"""The Muon step of the "torch" and "plain" back ends, on stacks of like-shaped parameters."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .. import _core
from .._tensors import NAMES, squared_norm
from .._work import Movement, Work
from . import operations

COMPILED_DEVICES = {"cuda"}

_SHAPING_OPTIONS = [
    name for name, _ in _core.Options.defaults() if name.startswith(("ns_", "muon_"))
]
_warmed_up: set[object] = set()


@dataclass
class Batch:
    members: list[int]
    """Indices into the work's lists."""
    size: int
    """With padding, which only compiled batches have."""
    compiled: bool


def prepare(work: Work) -> list[Batch]:
    """Plans the batches. What could fail while they run, fails here instead."""
    first, options = work.params[0], work.options
    compiled = options.ns_compile and first.device.type in COMPILED_DEVICES
    params = work.params
    if compiled:  # Inactive parameters count towards the padded size, which keeps it stable.
        alike = (
            p for p in work.group["params"] if (p.device, p.dtype) == (first.device, first.dtype)
        )
        params = params + [p for p in alike if p.grad is None]
    dtypes = NAMES[work.state_dtype], operations.working_dtype(options, first.device)
    shapes = dict.fromkeys(p.shape for p in params)
    buckets = {
        shape: (at, options.scratch_bytes(shape, *dtypes)) for at, shape in enumerate(shapes)
    }
    members = [(*buckets[p.shape], at < len(work.params)) for at, p in enumerate(params)]
    batches = [
        Batch(indices, padded if compiled else len(indices), compiled)
        for indices, padded in options.batches(members)
    ]
    # Running out of memory now leaves the step untaken, rather than half taken.
    scratch = max(batch.size * members[batch.members[0]][1] for batch in batches)
    torch.empty(scratch, dtype=torch.uint8, device=first.device)
    if compiled:
        for batch in batches:
            _warm_up(work, batch)
    return batches


def _warm_up(work: Work, batch: Batch) -> None:
    like = work.weights[batch.members[0]]
    settings = [getattr(work.options, name) for name in _SHAPING_OPTIONS]
    key = (batch.size, like.shape, like.dtype, like.device, *settings)
    if key not in _warmed_up:
        orthogonalize(like.new_zeros(batch.size, *like.shape), work.options, None, compiled=True)
        _warmed_up.add(key)


def step(work: Work, batches: list[Batch], measure: bool) -> list[Movement]:
    options, movements = work.options, []
    for batch in batches:
        states = [work.states[at] for at in batch.members]
        weights = [work.weights[at] for at in batch.members]
        grads = [work.grads[at] for at in batch.members]
        directions = accumulate(options, grads, [state[_core.MOMENTUM] for state in states])
        if padding := batch.size - len(states):
            directions = torch.cat([directions, directions.new_zeros(padding, *weights[0].shape)])
        normalizes = options.normuon_beta2 is not None
        moments = [state[_core.ROW_MOMENT] for state in states] if normalizes else None
        updates = orthogonalize(directions, options, moments, batch.compiled)[: len(states)]
        del directions
        movements += apply(options, work.lr, weights, updates, measure)
        del updates
    return movements


def accumulate(options: _core.Options, grads: list[Tensor], momenta: list[Tensor]) -> Tensor:
    """Updates the momenta, and returns a contiguous stack of the directions."""
    directions = momenta[0].new_empty(len(momenta), *momenta[0].shape)
    slots = directions.unbind()
    torch._foreach_copy_(slots, grads)
    if options.maximize:
        directions.neg_()
    torch._foreach_mul_(momenta, options.momentum)
    torch._foreach_add_(momenta, slots)
    if options.nesterov:
        torch._foreach_add_(slots, momenta, alpha=options.momentum)
    else:
        torch._foreach_copy_(slots, momenta)
    return directions


def orthogonalize(
    directions: Tensor, options: _core.Options, row_moments: list[Tensor] | None, compiled: bool
) -> Tensor:
    """The scaled updates of a contiguous stack of directions, which it may overwrite.

    Directions past the end of `row_moments` are padding.
    """
    geometry = options.geometry(directions.shape[1:])
    count, repeats, period, columns = geometry.view
    logical = directions.mT if geometry.transposed else directions
    rows = logical.reshape(-1, repeats, period, columns)
    moments = torch.cat(row_moments).view(-1, repeats, period, 1) if row_moments else None
    for start, size, scale in geometry.parts:
        part = rows[:, :, start : start + size]
        matrices = part.flatten(1, 2)
        if options.ns_backend == "plain":  # A batched product may round differently.
            each = [
                operations.orthogonalize(m.squeeze(0), options, compiled)
                for m in matrices.split(count)
            ]
            result = torch.stack(each).view(part.shape).to(part.dtype)
        else:
            result = operations.orthogonalize(matrices, options, compiled).view(part.shape)
        if moments is not None:
            part_moments = moments[:, :, start : start + size]
            _normalize_rows(result[: len(moments)], part_moments, options.normuon_beta2)
        torch.mul(result, scale, out=part)
        del matrices, result
    if row_moments and moments is not None:
        torch._foreach_copy_(row_moments, moments.view(len(row_moments), -1).unbind())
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


def apply(
    options: _core.Options,
    lr: Tensor | float,
    weights: list[Tensor],
    updates: Tensor,
    measure: bool,
) -> list[Movement]:
    """Decays the weights and subtracts a stack of updates, which it may overwrite."""
    decay = options.weight_decay
    before = torch.stack(weights) if measure or options.cautious_decay else None
    size = squared_norm([before]) if measure and before is not None else 0.0
    if options.cautious_decay and before is not None:
        updates.addcmul_(before, (updates * before).ge_(0), value=decay)
    elif decay:
        torch._foreach_mul_(weights, 1 - lr * decay)
    if isinstance(lr, Tensor):
        torch._foreach_sub_(weights, updates.mul_(lr).unbind())
    else:
        torch._foreach_sub_(weights, updates.unbind(), alpha=lr)
    if not measure or before is None:
        return []
    torch._foreach_sub_(before.unbind(), weights)
    return [Movement(squared_norm([before]), size)]
