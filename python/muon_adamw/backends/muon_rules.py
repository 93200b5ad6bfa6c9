"""Muon's formulas as PyTorch operations, on batches of like-shaped parameters.

They see only tensors and plain values, so the compiler can trace a whole batch's step.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _core, compat
from .._state import State
from . import elementwise, graft, programs
from .elementwise import Rates
from .iterations import PlainLoop
from .precision import full_precision
from .reductions import inner_products, rms
from .scaling import Recipe

# Where kernels convert types as they read, a matrix this large gets a launch of its own for the
# last pass, which then needs no float32 copy of the update.
DIRECT_DEVICES, SMALLEST_DIRECT_MATRIX = {"cuda"}, 1 << 19

_MOMENTUM, _ROW_MOMENT, _GRAFT = _core.MOMENTUM, _core.ROW_MOMENT, _core.GRAFT
_MEAN_SQUARE, _NORMUON_EPS = _core.GRADIENT_MEAN_SQUARE, _core.NORMUON_EPS


class Part(NamedTuple):
    """Rows of each period that form an independent matrix."""

    start: int
    size: int
    scale: float
    program: programs.Program


class Rule(NamedTuple):
    """The options that shape the operations, for parameters of one shape."""

    transposed: bool
    view: tuple[int, int, int, int]
    """A parameter as (count, repeats, period, columns)."""
    parts: tuple[Part, ...]
    nesterov: bool
    maximize: bool
    cautious: bool
    normuon_beta2: float | None
    graft: graft.Graft | None

    def precision(self, device: torch.device) -> AbstractContextManager[None]:
        return full_precision(device.type, isinstance(self.parts[0].program, PlainLoop))


class Update(NamedTuple):
    """Of one part: `matrices` of shape (count, rows, columns), each times its `factor`."""

    matrices: Tensor
    factor: Tensor


def rule_for(options: _core.Options, shape: Sequence[int], device: torch.device) -> Rule:
    geometry = options.geometry(shape)
    transposed, view, blocks = geometry.transposed, geometry.view, geometry.parts
    is_symmetric = options.normuon_beta2 is None and options.ns_backend != "plain"
    if transposed and is_symmetric and len(blocks) == 1 and view == (1, 1, *reversed(shape)):
        # Only the scale tells a lone matrix from its transpose.
        transposed, view, blocks = False, (1, 1, shape[0], shape[1]), [(0, shape[0], blocks[0][2])]
    _, repeats, _, columns = view
    parts = tuple(
        Part(start, size, scale, programs.choose(options, device, repeats * size, columns))
        for start, size, scale in blocks
    )
    settings = graft.Graft(options.betas[1], options.eps, options.nesterov)
    flags = options.nesterov, options.maximize, options.cautious_decay
    grafts = options.lr_scale == "graft_adamw"
    return Rule(
        transposed, view, parts, *flags, options.normuon_beta2, settings if grafts else None
    )


def step_(
    rule: Rule,
    rates: Rates,
    weights: list[Tensor],
    grads: list[Tensor],
    states: list[State],
    measure: bool,
) -> tuple[Tensor, Tensor] | None:
    """The whole step of a batch. If it measures, it returns ‖ΔW‖² and ‖W‖²."""
    momenta = [state[_MOMENTUM] for state in states]
    if _has_channels_last(rule, weights[0]):  # The order of its columns is nothing to a matrix.
        columns = ([t.movedim(1, -1) for t in each] for each in (weights, grads, momenta))
        weights, grads, momenta = columns
    stack, mean_squares = _directions_(rule, rates, grads, momenta)
    rows = _as_rows(stack, rule)
    updates = _updates_(rule, rates, rows, states, mean_squares)

    def descend() -> None:
        if _is_direct(rule, rates, weights, updates):
            _descend_directly_(rule, rates, weights, updates)
            return
        flat = _assemble_(rule, rows, updates, stack.shape)
        elementwise.descend_(weights, flat, flat.unbind(), rates, rule.cautious)

    if measure:
        return elementwise.measured(weights, descend)
    descend()
    return None


def orthogonalize_(
    rule: Rule, rates: Rates, directions: Tensor, updates: Tensor, states: list[State]
) -> None:
    """From a contiguous stack of directions, which it may overwrite, to a stack of updates."""
    rows = _as_rows(directions, rule)
    mean_squares = torch.cat([state[_MEAN_SQUARE] for state in states]) if rule.graft else None
    found = _updates_(rule, rates, rows, states, mean_squares)
    if rule.transposed or not updates.is_contiguous():
        updates.copy_(_assemble_(rule, rows, found, directions.shape))
    else:
        _assemble_(rule, updates.view(rows.shape), found, directions.shape)


def _has_channels_last(rule: Rule, weight: Tensor) -> bool:
    has_whole_rows = not rule.transposed and rule.view[3] * len(weight) == weight.numel()
    return has_whole_rows and not weight.is_contiguous() and weight.movedim(1, -1).is_contiguous()


def _directions_(
    rule: Rule, rates: Rates, grads: list[Tensor], momenta: list[Tensor]
) -> tuple[Tensor, Tensor | None]:
    """Advances the momenta. Returns the stack of directions, and for the graft each mean(G²)."""
    dtype = momenta[0].dtype
    if elementwise.is_fused(momenta) and rates.momentum:
        flat, slots = elementwise.gather(grads, dtype)
        stack = flat.view(len(grads), *grads[0].shape)
        mean_squares = _mean_squares(rule, stack, dtype) if rule.graft else None
        if rule.maximize:
            stack.neg_()
        elementwise.advance_fused_(slots, momenta, rates, rule.nesterov)
        return stack, mean_squares
    each = [_mean_squares(rule, grad[None], dtype) for grad in grads if rule.graft]
    directions = [
        elementwise.advance_(grad, momentum, rates, rule.nesterov, rule.maximize)
        for grad, momentum in zip(grads, momenta, strict=True)
    ]
    return torch.stack(directions).contiguous(), torch.cat(each) if each else None


def _as_rows(stack: Tensor, rule: Rule) -> Tensor:
    """(matrices, repeats, period, columns)."""
    return (stack.mT if rule.transposed else stack).reshape(-1, *rule.view[1:])


def _rows_of(rows: Tensor, part: Part) -> Tensor:
    return rows[:, :, part.start : part.start + part.size]


def _mean_squares(rule: Rule, stack: Tensor, dtype: torch.dtype) -> Tensor:
    """(matrices, parts)."""
    rows = _as_rows(stack, rule)
    each = [rms(_rows_of(rows, part).flatten(1, 2), dtype)[:, 0] for part in rule.parts]
    return (each[0] if len(each) == 1 else torch.cat(each, dim=1)).square_()


def _updates_(
    rule: Rule, rates: Rates, rows: Tensor, states: list[State], mean_squares: Tensor | None
) -> list[Update]:
    """Orthogonalises each part, and advances the state of NorMuon and the graft."""
    _, repeats, period, _ = rule.view
    shapes = {_ROW_MOMENT: (-1, repeats, period, 1)} if rule.normuon_beta2 is not None else {}
    if rule.graft:
        shapes[_GRAFT] = (-1, len(rule.parts), 3)  # type: ignore[assignment]
    stacked = {n: torch.cat([state[n] for state in states]).view(s) for n, s in shapes.items()}
    if mean_squares is not None:
        stacked[_MEAN_SQUARE] = mean_squares.view(-1, len(rule.parts))
    updates = [_update_(rule, rates, rows, at, stacked) for at in range(len(rule.parts))]
    for name in shapes:
        targets = [state[name] for state in states]
        new = stacked[name].view(len(states), *targets[0].shape)
        if rates.skip is not None:
            new = torch.stack(targets).where(rates.skip == 1, new)
        compat.copy_all(targets, new.unbind())
    return updates


def _update_(rule: Rule, rates: Rates, rows: Tensor, at: int, state: dict[str, Tensor]) -> Update:
    part = rule.parts[at]
    matrices, size = _rows_of(rows, part).flatten(1, 2), None
    if rule.graft and not isinstance(part.program, Recipe):
        size = rms(matrices, rows.dtype)
        matrices = matrices.div_(size.clamp_min(torch.finfo(size.dtype).tiny))
    result = programs.iterate(matrices, part.program, rule.view[0])
    end, factor = result.end, result.scale
    if rule.normuon_beta2 is not None:
        end, factor = end.to(torch.promote_types(end.dtype, rows.dtype)).mul_(factor), 1.0
        moments = _rows_of(state[_ROW_MOMENT], part)
        _normalize_rows_(end.view(*moments.shape[:3], -1), moments, rule.normuon_beta2)
    if rule.graft:
        size = result.rms if size is None else size
        assert size is not None
        mean = factor / (result.start_rms * end[0].numel())
        alignment = inner_products(result.start, end) * mean
        given = state[_MEAN_SQUARE][:, at], size.view(-1), alignment.view(-1), max(end.shape[1:])
        grafted = graft.advance_(state[_GRAFT][:, at], rule.graft, rates.momentum, *given)
        factor = factor * grafted.view(-1, 1, 1)
    if not isinstance(factor, Tensor):
        return Update(end, rows.new_full((len(end), 1, 1), factor * part.scale))
    return Update(end, (factor * part.scale if part.scale != 1 else factor).to(rows.dtype))


def _normalize_rows_(matrices: Tensor, moments: Tensor, beta: float) -> None:
    """NorMuon, on matrices of shape (count, repeats, rows, columns)."""
    squares = torch.linalg.vector_norm(matrices, dim=-1, keepdim=True).square()
    moments.mul_(beta).add_(squares, alpha=(1 - beta) / matrices.size(-1))
    factors = 1 / (moments.sqrt() + _NORMUON_EPS)
    before = squares.sum(dim=(1, 2), keepdim=True)
    after = (squares * factors.square()).sum(dim=(1, 2), keepdim=True)
    matrices.mul_(factors * (before / after.clamp_min(torch.finfo(after.dtype).tiny)).sqrt())


def _assemble_(rule: Rule, rows: Tensor, updates: list[Update], shape: torch.Size) -> Tensor:
    """Moves the updates into `rows`, and returns them as a contiguous stack of this shape."""
    for part in rule.parts:
        target, (matrices, factor) = _rows_of(rows, part), updates.pop(0)
        operands = matrices.view(target.shape), factor.unsqueeze(1)
        if torch.compiler.is_compiling():
            target.copy_(torch.mul(*operands))
        else:
            torch.mul(*operands, out=target)
    if not rule.transposed:
        return rows.reshape(shape).contiguous()
    return rows.reshape(*shape[:-2], shape[-1], shape[-2]).mT.contiguous()


def _is_direct(rule: Rule, rates: Rates, weights: list[Tensor], updates: list[Update]) -> bool:
    is_on_host = rates.skip is None and not isinstance(rates.lr, Tensor)
    return (
        is_on_host
        and not (rule.transposed or rule.cautious or rule.view[1] > 1)
        and weights[0].device.type in DIRECT_DEVICES
        and max(matrices[0].numel() for matrices, _ in updates) >= SMALLEST_DIRECT_MATRIX
        and elementwise.is_fused([*weights, *(matrices for matrices, _ in updates)])
    )


def _descend_directly_(
    rule: Rule, rates: Rates, weights: list[Tensor], updates: list[Update]
) -> None:
    periods = [each for weight in weights for each in weight.view(-1, *rule.view[2:]).unbind()]
    lr, decay = float(rates.lr), float(rates.weight_decay)
    for part, (matrices, factors) in zip(rule.parts, updates, strict=True):
        for period, matrix, factor in zip(periods, matrices, factors, strict=True):
            target = period[part.start : part.start + part.size]
            elementwise.descend_one_(target, matrix, factor, lr, decay)
