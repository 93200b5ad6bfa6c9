"""The AdamW side: PyTorch's fused kernel, on this optimizer's own groups and state."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from . import _core
from ._tensors import owns_memory, squared_norm
from ._work import Movement, Work

FUSED_DEVICES = ("cpu", "cuda", "mps", "xpu")
# Elements that are copied at a time. Multiples of any vector width, so that no rounding changes.
_HOST_PIECE = 1 << 19
_DEVICE_PIECE = 1 << 25

Row = tuple[Tensor, ...]
"""One parameter's step count, weight, gradient and moments."""


def is_fused(parameter: Tensor) -> bool:
    return parameter.device.type in FUSED_DEVICES and owns_memory(type(parameter))


def step(work: Work, measure: bool) -> list[Movement]:
    names = ["exp_avg", "exp_avg_sq"] + ["max_exp_avg_sq"] * work.options.amsgrad
    columns = work.state("step"), work.weights, work.grads, *map(work.state, names)
    rows = list(zip(*columns, strict=True))
    movements: list[Movement] = []
    for at in reversed(work.irregular):
        # The fused kernel walks all tensors in memory order, and is silently wrong if that differs.
        count, *tensors = rows.pop(at)
        weight, tensors[1] = tensors[0], tensors[1].resolve_neg()
        like = weight if _core.is_dense(weight.shape, weight.stride()) else weight.contiguous()
        staged = [_with_strides_of(like, tensor) for tensor in [like, *tensors[1:]]]
        needs_cast = staged[1].dtype != work.state_dtype
        movements += _update(work, [(count, *staged)], needs_cast, measure)
        for tensor, copy in zip(tensors, staged, strict=True):
            if copy is not tensor and tensor is not tensors[1]:
                tensor.copy_(copy)
    return movements + _update(work, rows, work.has_masters, measure)


def _with_strides_of(like: Tensor, tensor: Tensor) -> Tensor:
    if tensor.stride() == like.stride():
        return tensor
    return tensor.new_empty_strided(like.shape, like.stride()).copy_(tensor)


def _update(work: Work, rows: list[Row], needs_cast: bool, measure: bool) -> list[Movement]:
    """Steps aligned rows. Where that needs copies, it works in pieces to bound them."""
    movements = []
    for chunk in _in_pieces(rows, work.on_host) if measure or needs_cast else [rows]:
        if not chunk:
            continue
        counts, weights, grads, *moments = map(list, zip(*chunk, strict=True))
        if needs_cast:
            grads, given = [torch.empty_like(weight) for weight in weights], grads
            torch._foreach_copy_(grads, given)
        before = list(torch._foreach_mul(weights, 1)) if measure else []
        _run_kernel(work, counts, [weights, grads, *moments])
        if measure:
            size = squared_norm(before)
            torch._foreach_sub_(before, weights)
            movements.append(Movement(squared_norm(before), size))
    return movements


def _run_kernel(work: Work, counts: list[Tensor], tensors: list[list[Tensor]]) -> None:
    options, fused = work.options, is_fused(work.params[0])
    weights, grads, first, second = tensors[:4]
    arguments = weights, grads, first, second, tensors[4] if options.amsgrad else [], counts
    settings = {
        "amsgrad": options.amsgrad,
        "beta1": options.betas[0],
        "beta2": options.betas[1],
        # The fused kernel reads a rate on the device as float32, whatever the weights' type.
        "lr": work.lr.float() if fused and isinstance(work.lr, Tensor) else work.lr,
        "weight_decay": options.weight_decay,
        "eps": options.eps,
        "maximize": options.maximize,
    }
    if work.on_host:
        # What `adamw` does, but that makes a tensor of the number 1 for every count, and sorts the
        # tensors again: together several times the kernel's own time on small parameters.
        torch._foreach_add_(counts, counts[0].new_ones(()), alpha=1)
        torch._fused_adamw_(*arguments, **settings)
    else:
        adamw(*arguments, fused=fused, foreach=False, **settings)


def _in_pieces(rows: list[Row], on_host: bool) -> Iterator[list[Row]]:
    most = _HOST_PIECE if on_host else _DEVICE_PIECE
    chunk: list[Row] = []
    elements = 0
    for row in rows:
        count, size = row[0], row[1].numel()
        pieces = [row]
        if size > most:
            parts = zip(*(t.as_strided((size,), (1,)).split(most) for t in row[1:]), strict=True)
            # The kernel advances the count that it is given, so only one piece gets the real one.
            pieces = [(count.clone() if at else count, *part) for at, part in enumerate(parts)]
        for piece in pieces:
            if elements + piece[1].numel() > most:
                yield chunk
                chunk, elements = [], 0
            chunk.append(piece)
            elements += piece[1].numel()
    yield chunk
