"""The passes before and after Newton-Schulz, on lists of tensors of any shapes.

PyTorch's fused SGD kernel makes either in one launch, and can skip by a flag on the device. Where
it does not apply, and for the compiler, the same formulas are written out.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .. import compat
from .._tensors import owns_memory, squared_norm

FUSED_DEVICES = {"cpu", "cuda", "xpu"}


class Rates(NamedTuple):
    """The numbers that may change at every step. A compiled step takes them all as tensors."""

    lr: Tensor | float
    momentum: Tensor | float
    weight_decay: Tensor | float
    skip: Tensor | None
    """1.0 if nothing may change."""


def is_fused(tensors: Sequence[Tensor]) -> bool:
    """Whether the fused kernel can walk these beside contiguous tensors."""
    return (
        not torch.compiler.is_compiling()
        and tensors[0].device.type in FUSED_DEVICES
        and owns_memory(type(tensors[0]))
        and all(map(Tensor.is_contiguous, tensors))
    )


def gather(tensors: Sequence[Tensor], dtype: torch.dtype) -> tuple[Tensor, list[Tensor]]:
    """Contiguous copies in one flat tensor, and its view for each."""
    sizes, shape = list(map(Tensor.numel, tensors)), tensors[0].shape
    flat = tensors[0].new_empty(sum(sizes), dtype=dtype)
    if all(tensor.shape == shape for tensor in tensors):
        views = list(flat.view(len(tensors), *shape).unbind())
    else:
        views = [part.view(t.shape) for part, t in zip(flat.split(sizes), tensors, strict=True)]
    compat.copy_all(views, tensors)
    return flat, views


def advance_fused_(
    slots: list[Tensor], momenta: list[Tensor], rates: Rates, nesterov: bool
) -> None:
    """M ← μM + G, for copies of the gradients in `slots`, which become the directions."""
    # As SGD's parameter too, with a rate of −μ, each G becomes G + μM in the same pass.
    _sgd(slots, slots, momenta, -rates.momentum, rates.momentum, 0.0, rates.skip)
    if not nesterov:
        compat.copy_all(slots, momenta)


def advance_(
    grad: Tensor, momentum: Tensor, rates: Rates, nesterov: bool, maximize: bool
) -> Tensor:
    """M ← μM + G. Returns the direction."""
    sign = -1 if maximize else 1
    new = (momentum * rates.momentum).add_(grad, alpha=sign)
    momentum.copy_(new if rates.skip is None else momentum.where(rates.skip == 1, new))
    return new.mul_(rates.momentum).add_(grad, alpha=sign) if nesterov else new


def descend_(
    weights: list[Tensor], flat: Tensor, updates: Sequence[Tensor], rates: Rates, cautious: bool
) -> None:
    """W ← W − lr·(update + decay·W). It may overwrite `flat`, whose views the `updates` are."""
    lr, _, decay, skip = rates
    # The kernel reads a tensor's rate as float32.
    if is_fused(weights) and not (isinstance(lr, Tensor) and lr.dtype != torch.float32):
        if cautious:
            before = gather(weights, flat.dtype)[0].view(flat.shape)
            flat.addcmul_(before, (flat * before).ge_(0), value=float(decay))
        _sgd(weights, list(updates), [], lr, 0.0, 0.0 if cautious else decay, skip)
        return
    for weight, update in zip(weights, updates, strict=True):
        change = weight * decay if isinstance(decay, Tensor) or decay else torch.zeros_like(weight)
        if cautious:
            change.mul_((update * weight).ge_(0))
        change.add_(update).mul_(lr)
        weight.sub_(change if skip is None else change.masked_fill_(skip == 1, 0))


def descend_one_(weight: Tensor, matrix: Tensor, factor: Tensor, lr: float, decay: float) -> None:
    """W ← W − lr·(factor·matrix + decay·W) in one pass, for a matrix of any type."""
    weight.view(-1, 1).addr_(matrix.view(-1), factor.view(1), beta=1 - lr * decay, alpha=-lr)


def measured(weights: list[Tensor], write: Callable[[], object]) -> tuple[Tensor, Tensor]:
    """‖ΔW‖² and ‖W‖² of the weights that `write` changes."""
    before = list(compat.foreach_mul(weights, 1))
    size = squared_norm(before)
    write()
    compat.foreach_sub_(before, weights)
    return squared_norm(before), size


def _sgd(
    targets: list[Tensor],
    steps: list[Tensor],
    momenta: list[Tensor],
    lr: Tensor | float,
    momentum: Tensor | float,
    decay: Tensor | float,
    skip: Tensor | None,
) -> None:
    compat.fused_sgd_(
        targets,
        steps,
        momenta,
        weight_decay=float(decay),
        momentum=float(momentum),
        lr=lr,
        dampening=0.0,
        nesterov=False,
        maximize=False,
        is_first_step=False,
        found_inf=skip,
    )
