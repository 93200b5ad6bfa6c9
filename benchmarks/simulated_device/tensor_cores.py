"""Matrix products with the least precision that PyTorch's global settings allow cuBLAS."""

from typing import NamedTuple

import torch
from torch import Tensor

_SMALLEST_NORMAL_FLOAT16 = 2.0**-14
_SPLITS = 8  # Split-K: this many partial sums.
_INSTRUCTION_DEPTH = 16


class Settings(NamedTuple):
    tf32: bool
    float16_partial_sums: bool
    float16_accumulation: bool
    flushes_subnormals: bool

    @classmethod
    def now(cls, flushes_subnormals: bool) -> "Settings":
        matmul = torch.backends.cuda.matmul
        float16 = matmul.allow_fp16_reduced_precision_reduction, matmul.allow_fp16_accumulation
        return cls(matmul.fp32_precision == "tf32", *float16, flushes_subnormals)


def product(
    settings: Settings,
    left: Tensor,
    right: Tensor,
    addend: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """α·left·right + β·addend, for operands in float32 or in 16 bits."""
    dtype, depth = left.dtype, left.size(-1)
    is_float16 = dtype == torch.float16

    def operand(tensor: Tensor) -> Tensor:
        tensor = tensor.float()
        if dtype == torch.float32 and settings.tf32:
            return (tensor.view(torch.int32) & -(1 << 13)).view(torch.float32)
        if is_float16 and settings.flushes_subnormals:
            return tensor.masked_fill(tensor.abs() < _SMALLEST_NORMAL_FLOAT16, 0)
        return tensor

    left, right, part = operand(left), operand(right), None
    if is_float16 and settings.float16_accumulation:
        part = _INSTRUCTION_DEPTH
    elif is_float16 and settings.float16_partial_sums:
        part = -(-depth // _SPLITS)
    if part:
        total = torch.zeros((), device=left.device)
        for columns, rows in zip(left.split(part, -1), right.split(part, -2), strict=True):
            total = (total + columns @ rows).half().float()
    else:
        total = left @ right
    total *= alpha
    if addend is not None and beta:
        total += beta * operand(addend) if is_float16 else beta * addend.float()
    if out_dtype == torch.float32:
        return total
    return (operand(total) if is_float16 else total).to(dtype)
