"""Newton-Schulz as PyTorch operations: the core's recipe, and the plain loop."""

from typing import NamedTuple

import torch
from torch import Tensor

_R, _Q = 0, 2  # Slots of the recipe.
_STRIP = 512  # Symmetric products skip blocks of at least this side.
_MOST_STRIPS = 8

Product = tuple[int, int, int, float, float, float, float]
"""target ← α·left·right + β·left + δ·right + γ·I, as (target, left, right, α, β, γ, δ)."""


class Run(NamedTuple):
    """R ← XXᵀ, then the products, then X ← QX + shift·X."""

    dtype: torch.dtype
    growth: float
    """The factor on the smallest singular values."""
    shift: float
    products: tuple[Product, ...]


class Recipe(NamedTuple):
    norm_margin: float
    eps: float
    runs: tuple[Run, ...]


class PlainLoop(NamedTuple):
    dtype: torch.dtype
    norm_margin: float
    eps: float
    table: tuple[tuple[float, float, float], ...]


def _times(number: float, tensor: Tensor) -> Tensor:
    """Inductor would round the number to half precision first, which eager mode does not."""
    if torch.compiler.is_compiling() and tensor.element_size() == 2:
        return (number * tensor.float()).to(tensor.dtype)
    return number * tensor


def run_plain(matrix: Tensor, loop: PlainLoop) -> Tensor:
    """The definition, one operation at a time."""
    tall = matrix.size(-2) > matrix.size(-1)
    x = matrix.to(loop.dtype)
    x = x.mT if tall else x
    divisor = _times(loop.norm_margin, x.norm(dim=(-2, -1), keepdim=True)) + loop.eps
    x = x / divisor.masked_fill(divisor == 0, 1)
    for a, b, c in loop.table:
        r = x @ x.mT
        x = _times(a, x) + (_times(b, r) + _times(c, r) @ r) @ x
    return x.mT if tall else x


def run_recipe(matrix: Tensor, recipe: Recipe) -> Tensor:
    """Returns float32 or float64, so that the result is not rounded on its way to a weight."""
    tall = matrix.size(-2) > matrix.size(-1)
    x, gain = _normalize(matrix.reshape(-1, *matrix.shape[-2:]), recipe)
    for run in recipe.runs:
        unrounded, x = x, x.to(run.dtype)
        # Rounding to float16 gives a matrix of low rank new directions, which every later step
        # would enlarge. So what it drops goes around the run, as small singular values would.
        is_rounded = run.dtype == torch.float16 != unrounded.dtype
        remainder = unrounded.sub_(x) if is_rounded else None
        del unrounded
        gain = gain.to(torch.promote_types(run.dtype, torch.float32))
        q = _polynomial(x.mT if tall else x, gain, run)
        # Moves as much of the gain into X as the run's growth makes room for.
        absorbed = gain.clamp_min(1 / max(run.growth, 1.0))
        q, gain = q.mul_(absorbed), gain / absorbed
        product = x @ q.mT if tall else q @ x
        if run.shift:
            product.addcmul_(x, absorbed, value=run.shift)
        if remainder is not None:
            product.addcmul_(remainder, absorbed, value=run.growth)
        x = product
        del q, product, remainder
    return (x * gain).view(matrix.shape)


def _polynomial(wide: Tensor, gain: Tensor, run: Run) -> Tensor:
    """The run's Q for the matrices gain·wide."""
    slots = {_R: _symmetric_product(wide, wide.mT, 1.0, 0.0).mul_(gain.square())}
    for target, left, right, alpha, beta, gamma, delta in run.products:
        product = _symmetric_product(slots[left], slots[right], alpha, beta)
        if delta:
            product.add_(slots[right], alpha=delta)
        if gamma:
            product.diagonal(dim1=-2, dim2=-1).add_(gamma)
        slots[target] = product
    return slots[_Q]


def _normalize(stack: Tensor, recipe: Recipe) -> tuple[Tensor, Tensor]:
    """X of norm 1, and the gain ≤ 1 that makes it the normalised matrix.

    Kept apart, a matrix far smaller than eps does not underflow in float16.
    """
    wide_dtype = torch.promote_types(stack.dtype, recipe.runs[0].dtype)
    wide_dtype = torch.promote_types(wide_dtype, torch.float32)
    peak = torch.linalg.vector_norm(stack, float("inf"), dim=(1, 2), keepdim=True).to(wide_dtype)
    peak = peak.clamp_min(torch.finfo(wide_dtype).tiny)
    unit = stack / peak  # Its squares can neither overflow nor vanish.
    rows = torch.linalg.vector_norm(unit, dim=2, keepdim=True)
    norm = torch.linalg.vector_norm(rows, dim=1, keepdim=True).clamp_min(1e-18)
    gain = norm / (recipe.norm_margin * norm + recipe.eps / peak)
    return unit.div_(norm), gain


def _symmetric_product(left: Tensor, right: Tensor, alpha: float, beta: float) -> Tensor:
    """α·left·right + β·left, known to be symmetric. Large ones are made from their lower blocks."""

    def block(start: int, end: int) -> Tensor:
        rows, columns = left[:, start:end], right[:, :, :end]
        if (alpha, beta) == (1.0, 0.0):
            return torch.bmm(rows, columns)
        return torch.baddbmm(rows[:, :, :end], rows, columns, beta=beta, alpha=alpha)

    side = left.size(1)
    strips = min(side // _STRIP, _MOST_STRIPS)
    if strips < 2:
        return block(0, side)
    height = -(-side // (64 * strips)) * 64
    result = left.new_empty(left.size(0), side, side)
    for start in range(0, side, height):
        end = min(start + height, side)
        result[:, start:end, :end] = strip = block(start, end)
        result[:, :start, start:end] = strip[:, :, :start].mT
    return result
