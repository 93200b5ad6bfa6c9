"""The AdamW side: PyTorch's fused kernel, on this optimizer's own groups and state."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from .. import _core, _storage, compat
from .._bucket import Bucket, UpdateNorms
from .._tensors import owns_memory
from . import compact, elementwise
from .protocol import Operation

FUSED_DEVICES = ("cpu", "cuda", "mps", "xpu")
# Elements that are copied at a time. Multiples of any vector width, so that no rounding changes.
_HOST_PIECE = 1 << 19
_DEVICE_PIECE = 1 << 25

Row = tuple[Tensor, ...]
"""One parameter's step count, weight, gradient and moments."""


def is_fused(parameter: Tensor) -> bool:
    return parameter.device.type in FUSED_DEVICES and owns_memory(type(parameter))


def prepare(bucket: Bucket, measure: bool) -> Operation:
    if bucket.is_compact:
        return compact.elementwise(bucket, lambda twin, _: _step(_with_wide_grads(twin), measure))
    # An irregular parameter has up to five tensors staged, and the unfused kernel makes three more.
    elements = 8 * max((bucket.params[at].numel() for at in bucket.irregular), default=0)
    if not is_fused(bucket.params[0]):
        elements += 3 * max(map(Tensor.numel, bucket.params))
    if measure:
        most = _HOST_PIECE if bucket.on_host else _DEVICE_PIECE
        elements += 4 * min(most, sum(map(Tensor.numel, bucket.params)))
    _ = bucket.lr  # It may be copied to the device.
    scratch = elements * bucket.state_dtype.itemsize
    return Operation(partial(_step, bucket, measure), scratch, bucket.device)


def _with_wide_grads(bucket: Bucket) -> Bucket:
    """The fused kernel takes tensors of one type."""
    if all(grad.dtype == bucket.state_dtype for grad in bucket.grads):
        return bucket
    return replace(bucket, grads=list(_storage.stack(bucket.grads, bucket.state_dtype).unbind()))


def _step(bucket: Bucket, measure: bool) -> list[UpdateNorms]:
    names = ["exp_avg", "exp_avg_sq"] + ["max_exp_avg_sq"] * bucket.options.amsgrad
    columns = bucket.state("step"), bucket.params, bucket.grads, *map(bucket.state, names)
    rows = list(zip(*columns, strict=True))
    norms: list[UpdateNorms] = []
    for at in reversed(bucket.irregular):
        # The fused kernel walks all tensors in memory order, and is silently wrong if that differs.
        count, *tensors = rows.pop(at)
        weight, tensors[1] = tensors[0], tensors[1].resolve_neg()
        like = weight if _core.is_dense(weight.shape, weight.stride()) else weight.contiguous()
        staged = [_with_strides_of(like, tensor) for tensor in [like, *tensors[1:]]]
        needs_cast = staged[1].dtype != bucket.state_dtype
        norms += _update(bucket, [(count, *staged)], needs_cast, measure)
        for tensor, copy in zip(tensors, staged, strict=True):
            if copy is not tensor and tensor is not tensors[1]:
                tensor.copy_(copy)
    return norms + _update(bucket, rows, False, measure)


def _with_strides_of(like: Tensor, tensor: Tensor) -> Tensor:
    if tensor.stride() == like.stride():
        return tensor
    return tensor.new_empty_strided(like.shape, like.stride()).copy_(tensor)


def _update(bucket: Bucket, rows: list[Row], needs_cast: bool, measure: bool) -> list[UpdateNorms]:
    """Steps aligned rows. Where that needs copies, it works in pieces to bound them."""
    norms = []
    for chunk in _in_pieces(rows, bucket.on_host) if measure or needs_cast else [rows]:
        if not chunk:
            continue
        counts, weights, grads, *moments = map(list, zip(*chunk, strict=True))
        if needs_cast:
            grads, given = [torch.empty_like(weight) for weight in weights], grads
            compat.copy_all(grads, given)
        write = partial(_run_kernel, bucket, counts, [weights, grads, *moments])
        if measure:
            norms.append(bucket.norms(*elementwise.measured(weights, write)))
        else:
            write()
    return norms


def _run_kernel(bucket: Bucket, counts: list[Tensor], tensors: list[list[Tensor]]) -> None:
    options, fused = bucket.options, is_fused(bucket.params[0])
    weights, grads, first, second = tensors[:4]
    arguments = weights, grads, first, second, tensors[4] if options.amsgrad else [], counts
    settings = {
        "amsgrad": options.amsgrad,
        "beta1": options.betas[0],
        "beta2": options.betas[1],
        # The fused kernel reads a tensor lr as float32, whatever the weights' type.
        "lr": bucket.lr.float() if fused and isinstance(bucket.lr, Tensor) else bucket.lr,
        "weight_decay": options.weight_decay,
        "eps": options.eps,
        "maximize": options.maximize,
    }
    if bucket.on_host:
        # What `adamw` does, but that makes a tensor of the number 1 for every count, and sorts the
        # tensors again: together several times the kernel's own time on small parameters.
        compat.foreach_add_(counts, counts[0].new_ones(()), alpha=1)
        compat.fused_adamw_(*arguments, **settings)
    else:
        adamw(*arguments, fused=fused, foreach=False, found_inf=bucket.skip, **settings)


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
