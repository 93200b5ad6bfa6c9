"""Sums over each matrix of a stack, with few passes and no overflow."""

import math

import torch
from torch import Tensor

from .. import compat

FLOAT64_NORM_DEVICES = {"cuda"}  # Their multi-tensor norm widens each element as it reads it.
_DOT_BLOCK = 32


def rms(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """The root mean square of each of (count, rows, columns), in shape (count, 1, 1)."""
    root = math.sqrt(matrices.size(1) * matrices.size(2))
    if matrices.dtype != torch.float64:  # No square of theirs leaves the range of float64.
        if torch.compiler.is_compiling() and matrices.device.type != "mps":
            return (matrices.double().square().sum((1, 2), True).sqrt() / root).to(dtype)
        if matrices.device.type in FLOAT64_NORM_DEVICES and matrices[0].is_contiguous():
            norms = torch.stack(compat.foreach_norm(matrices.unbind(), 2, torch.float64))
            return torch.div(norms, root, out=torch.empty_like(norms, dtype=dtype)).view(-1, 1, 1)
    amax = torch.linalg.vector_norm(matrices, math.inf, dim=(1, 2), keepdim=True).to(dtype)
    amax.clamp_min_(torch.finfo(dtype).tiny)
    rows = torch.linalg.vector_norm(matrices / amax, dim=2, keepdim=True)  # Short sums lose less.
    total: Tensor = torch.linalg.vector_norm(rows, dim=1, keepdim=True)
    return total.div_(root).mul_(amax)


def inner_products(first: Tensor, second: Tensor) -> Tensor:
    """⟨A, B⟩ for each pair of two stacks, in shape (count, 1, 1) and at least in float32."""
    count, rows, columns = first.shape
    if first.dtype == second.dtype == torch.float16:
        if torch.compiler.is_compiling():
            return (first.float() * second.float()).sum((1, 2), keepdim=True)
        # The diagonal blocks of ABᵀ: tensor cores read both once, and write next to nothing.
        blocks = (-1, math.gcd(rows, columns, _DOT_BLOCK), columns)
        products = torch.bmm(first.reshape(blocks), second.reshape(blocks).mT)
        diagonals = products.view(count, -1, *products.shape[1:]).diagonal(dim1=2, dim2=3)
        return diagonals.sum((1, 2), keepdim=True, dtype=torch.float32)
    return (first * second).sum((1, 2), keepdim=True)
