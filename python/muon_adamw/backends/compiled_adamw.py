"""AdamW for the compiler, which fuses it with the decoding and encoding of compact state."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from .._bucket import Bucket, UpdateNorms
from .._state import State
from . import adamw, compact, compiled, elementwise
from .elementwise import Rates
from .protocol import Operation

SMALLEST_COMPILED = 1 << 20  # Each shape costs a compilation, which only a large tensor repays.


class _Settings(NamedTuple):
    beta2: float
    eps: float
    amsgrad: bool
    maximize: bool


def prepare(bucket: Bucket, measure: bool) -> list[Operation]:
    """Float32 state and small tensors are left to the fused kernel."""
    if not (bucket.is_compact and compiled.is_asked(bucket.options, bucket.device)):
        return [adamw.prepare(bucket, measure)]
    small = [at for at, p in enumerate(bucket.params) if p.numel() < SMALLEST_COMPILED]
    operations = [adamw.prepare(bucket.take(small), measure)] if small else []
    for at in sorted(set(range(len(bucket.params))).difference(small)):
        pieces = compact.pieces(bucket.take([at]), None)
        operations += [_prepare_piece(piece, measure) for piece, _ in pieces]
    return operations


def _prepare_piece(piece: Bucket, measure: bool) -> Operation:
    options, (parameter,), (grad,) = piece.options, piece.params, piece.grads
    settings = _Settings(options.betas[1], options.eps, options.amsgrad, options.maximize)
    rates = Rates(piece.lr, options.betas[0], options.weight_decay, piece.skip)
    state = {name: piece.states[0][name] for name in piece.state_names}
    arguments = settings, rates, parameter, grad, state, compiled.first_row(piece), measure
    compiled.warm_up(_step, *arguments)

    def run() -> list[UpdateNorms]:
        norms = compiled.call(_step, *arguments)
        return [piece.norms(*norms)] if norms else []

    return Operation(run, compact.piece_bytes(piece, parameter.shape), piece.device)


def _step(
    settings: _Settings,
    rates: Rates,
    parameter: Tensor,
    grad: Tensor,
    state: State,
    first_row: Tensor,
    measure: bool,
) -> tuple[Tensor, Tensor] | None:
    floats = compact.load([parameter], [state])
    write = partial(_update_, settings, rates, floats.params[0], grad, floats.states[0])
    norms = elementwise.measured(floats.params, write) if measure else write()
    compact.store([parameter], [state], floats, first_row, rates.skip)
    return norms


def _update_(settings: _Settings, rates: Rates, weight: Tensor, grad: Tensor, state: State) -> None:
    lr, beta1, decay, skip = rates
    grad = grad.to(weight.dtype) * (-1 if settings.maximize else 1)
    count = state["step"] + 1
    first = state["exp_avg"].lerp(grad, 1 - beta1)
    second = settings.beta2 * state["exp_avg_sq"] + (1 - settings.beta2) * grad * grad
    new = [(state["step"], count), (state["exp_avg"], first), (state["exp_avg_sq"], second)]
    if settings.amsgrad:
        second = torch.maximum(second, state["max_exp_avg_sq"])
        new.append((state["max_exp_avg_sq"], second))
    # In float32, 1 − βᵗ would lose its digits in the first steps.
    corrections = [(1 - beta ** count.double()).float() for beta in (beta1, settings.beta2)]
    direction = first / (second.sqrt() / corrections[1].sqrt() + settings.eps)
    new.append((weight, weight * (1 - lr * decay) - lr / corrections[0] * direction))
    for target, value in new:
        target.copy_(value if skip is None else target.where(skip == 1, value))
