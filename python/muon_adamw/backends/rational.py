"""The rational methods as PyTorch operations: X ← (c·I + Σ aᵢ·(XXᵀ + gᵢ·I)⁻¹)·X."""

from typing import NamedTuple

import torch
from torch import Tensor


class Rational(NamedTuple):
    dtype: torch.dtype
    """float32 or float64. PyTorch factors nothing in half precision."""
    eps: float
    constant: float
    fractions: tuple[tuple[float, float], ...]
    """Each (aᵢ, gᵢ)."""


def run_rational(matrix: Tensor, rational: Rational) -> Tensor:
    """Never waits for the device, and never raises: a non-finite matrix gives NaN."""
    tall = matrix.size(-2) > matrix.size(-1)
    x = _normalized(matrix, rational)
    gram = x.mT @ x if tall else x @ x.mT
    identity = torch.eye(gram.size(-1), dtype=x.dtype, device=x.device)
    q = rational.constant * identity
    for weight, shift in rational.fractions:
        # The norm of X is at most 1, so rounding is far too small to outweigh the shift.
        factor, _ = torch.linalg.cholesky_ex(gram.add(identity, alpha=shift), check_errors=False)
        # `cholesky_inverse` would wait for the device to check the factor.
        root = torch.linalg.solve_triangular(factor, identity, upper=False)
        q = q.add(root.mT @ root, alpha=weight)
    return x @ q if tall else q @ x


def _normalized(matrix: Tensor, rational: Rational) -> Tensor:
    """X / (‖X‖ + eps), by way of X / max|X|, whose squares can neither overflow nor vanish."""
    dtype = torch.promote_types(matrix.dtype, rational.dtype)
    peak = matrix.abs().amax((-2, -1), keepdim=True).to(dtype).clamp_min(torch.finfo(dtype).tiny)
    unit = matrix / peak
    rows = torch.linalg.vector_norm(unit, dim=-1, keepdim=True)
    norm = torch.linalg.vector_norm(rows, dim=-2, keepdim=True).clamp_min(1e-18)
    return unit.div_(norm + rational.eps / peak).to(rational.dtype)
