"""Folds a power of two for each matrix of the core's recipe into its coefficients.

A matrix of norm 1 is full of float16 subnormals, which have few digits, and which some GPUs take
for zero. So each matrix is stored as large as it can be without a sum of products overflowing
float16, which is where cuBLAS may keep partial sums. Powers of two change no rounding.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import torch

R, Q = 0, 2  # Slots of the recipe.
_CEILING = 180.0  # On a stored matrix's largest singular value. Its square is half of float16's.
_SAMPLES = 128
_LINEAR_RANGE = 1 / 16  # Steps only multiply a singular value that ends up below this.

Product = tuple[int, int, int, float, float, float, float]
"""target ← α·left·right + β·left + δ·right + γ·I, as (target, left, right, α, β, γ, δ)."""

CoreRun = tuple[torch.dtype, float, tuple[Product, ...]]
"""A type, the multiple of I that is left out of Q, and the products."""


class Run(NamedTuple):
    """R ← gram·XXᵀ, then the products, then X ← alpha·QX + shift·X."""

    dtype: torch.dtype
    gram: float
    products: tuple[Product, ...]
    alpha: float
    shift: float
    slope: float
    """The factor on the smallest singular values."""


class Recipe(NamedTuple):
    norm_margin: float
    eps: float
    runs: tuple[Run, ...]
    input_scale: float
    output_scale: float
    least_norm: float
    """A normalised matrix is iterated at this norm or more, and the result scaled back."""
    splits_float32: bool = False
    """Whether float32 runs are made of float16 products."""


@lru_cache(maxsize=256)
def scaled_recipe(norm_margin: float, eps: float, core_runs: tuple[CoreRun, ...]) -> Recipe:
    """Follows singular values from 0 to the largest through the products, to bound each matrix."""
    largest, growth, runs = 1 / norm_margin, 1.0, []
    input_scale = x_scale = _scale(largest)
    for dtype, shift, products in core_runs:
        xs = [largest * at / _SAMPLES for at in range(_SAMPLES + 1)]
        values, scales = {R: [x * x for x in xs]}, {R: _scale(largest * largest)}
        gram, scaled = scales[R] / x_scale**2, []
        for target, left, right, alpha, beta, gamma, delta in products:
            pairs = zip(values[left], values[right], strict=True)
            values[target] = [alpha * a * b + beta * a + delta * b + gamma for a, b in pairs]
            new, a, b = _scale(max(map(abs, values[target]))), scales[left], scales[right]
            factors = alpha * new / (a * b), beta * new / a, gamma * new, delta * new / b
            scaled.append((target, left, right, *factors))
            scales[target] = new
        largest = max(abs(x * (q + shift)) for x, q in zip(xs, values[Q], strict=True))
        ratio, slope = _scale(largest) / x_scale, values[Q][0] + shift
        runs.append(Run(dtype, gram, (*scaled,), ratio / scales[Q], ratio * shift, ratio * slope))
        x_scale, growth = _scale(largest), growth * abs(slope)
    may_underflow = eps > 0 and runs[-1].dtype == torch.float16
    least_norm = _LINEAR_RANGE / max(growth, 1.0) if may_underflow else 0.0
    return Recipe(norm_margin, eps, tuple(runs), input_scale, x_scale, least_norm)


def _scale(largest: float) -> float:
    _, exponent = math.frexp(largest / _CEILING)
    return 2.0 ** -max(-24, min(exponent, 24))
