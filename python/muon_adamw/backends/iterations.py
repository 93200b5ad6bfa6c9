"""Newton-Schulz as PyTorch operations: the core's recipe, and the plain loop."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from . import split_float16
from .reductions import rms
from .scaling import Q, R, Recipe, Run

# From this side on, symmetric products skip their upper blocks. Below it, the further launches
# and the copy of the lower blocks would cost about as much as that saves.
SMALLEST_BLOCKED_SIDE = 4096
_STRIPS = 4
READS_ADDEND_DEVICES = {"mps"}  # Even with β zero, which lets in any NaN of fresh memory.


class Iterated(NamedTuple):
    """What became of a stack of matrices. The result is `end` times `scale`."""

    end: Tensor
    scale: Tensor | float
    start: Tensor
    """The normalised matrices."""
    start_rms: float
    """The root mean square of each of those, but for `eps`."""
    rms: Tensor | None
    """That of each given matrix, where it is known."""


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


def run_recipe(stack: Tensor, recipe: Recipe) -> Iterated:
    """Iterates on (count, rows, columns), which it only reads."""
    _, rows, columns = stack.shape
    wide = torch.promote_types(stack.dtype, recipe.runs[0].dtype)
    wide = torch.promote_types(wide, torch.float32)
    unit = recipe.norm_margin * math.sqrt(rows * columns)  # From a root mean square to a norm.
    size = rms(stack, wide)
    divisor, scale = _divisor(size, recipe.eps / unit, recipe)
    # X = start_rms·stack / divisor, split so that neither a huge nor a tiny stack overflows.
    start_rms = recipe.input_scale / unit
    if start_rms > 1:
        divisor = divisor / start_rms
    x, remainder = _rounded(stack, divisor, min(start_rms, 1.0), recipe.runs[0].dtype)
    start = x
    for run in recipe.runs:
        if x.dtype != run.dtype:
            x, remainder = _rounded(x, divisor.new_ones(()), 1.0, run.dtype)
        if recipe.splits_float32 and run.dtype == torch.float32:
            x = split_float16.take_run(x, run)
        else:
            x, remainder = _run(x, remainder, run), None
    return Iterated(x, scale, start, start_rms, size)


def _divisor(size: Tensor, eps: float, recipe: Recipe) -> tuple[Tensor, Tensor | float]:
    """What to divide matrices of this root mean square by, and the result's factor."""
    size = size.clamp_min(torch.finfo(size.dtype).tiny)
    exact = size + eps if eps else size
    if not recipe.least_norm:
        return exact, 1 / recipe.output_scale
    divisor = exact.minimum(size / recipe.least_norm)
    return divisor, (divisor / exact).div_(recipe.output_scale)


def _rounded(
    stack: Tensor, divisor: Tensor, factor: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor | None]:
    """factor·stack / divisor in `dtype`, and for float16 by how much that is too large.

    Rounding to float16 gives a matrix of low rank new directions, which every later step would
    enlarge. So its error goes around the next run, as small singular values would.
    """
    has_remainder = dtype == torch.float16
    if torch.compiler.is_compiling():
        exact = stack / divisor * factor
        x = exact.to(dtype)
        return x, (x - exact).to(dtype) if has_remainder else None
    x = stack.new_empty(stack.shape, dtype=dtype)
    torch.addcdiv(divisor.new_zeros(()), stack, divisor, value=factor, out=x)
    if not has_remainder:
        return x, None
    return x, torch.addcdiv(x, stack, divisor, value=-factor, out=torch.empty_like(x))


def _run(x: Tensor, remainder: Tensor | None, run: Run) -> Tensor:
    tall = x.size(1) > x.size(2)
    q = _polynomial(x.mT if tall else x, run)
    left, right = (x, q.mT) if tall else (q, x)
    if remainder is None:
        return _product(left, right, run.alpha, x, run.shift)
    result = remainder.baddbmm_(left, right, alpha=run.alpha, beta=-run.slope)
    return result.add_(x, alpha=run.shift) if run.shift else result


def _polynomial(wide: Tensor, run: Run) -> Tensor:
    slots = {R: _symmetric_product(wide, wide.mT, run.gram, 0.0)}
    for target, left, right, alpha, beta, gamma, delta in run.products:
        product = _symmetric_product(slots[left], slots[right], alpha, beta)
        if delta:
            product.add_(slots[right], alpha=delta)
        if gamma:
            product.diagonal(dim1=-2, dim2=-1).add_(gamma)
        slots[target] = product
    return slots[Q]


def _product(left: Tensor, right: Tensor, alpha: float, addend: Tensor, beta: float) -> Tensor:
    """α·left·right + β·addend. With β zero, the addend is neither read nor copied."""
    return torch.baddbmm(addend, left, right, alpha=alpha, beta=beta)


def _symmetric_product(left: Tensor, right: Tensor, alpha: float, beta: float) -> Tensor:
    """α·left·right + β·left, known to be symmetric. Large ones are made from their lower blocks."""
    count, side, _ = left.shape
    is_blocked = side >= SMALLEST_BLOCKED_SIDE and left.device.type not in READS_ADDEND_DEVICES
    if not is_blocked or torch.compiler.is_compiling():
        return _product(left, right, alpha, left[:, :, :side], beta)
    height = -(-side // (64 * _STRIPS)) * 64
    result = left.new_empty(count, side, side)
    for start in range(0, side, height):
        end = min(start + height, side)
        rows, strip = left[:, start:end], result[:, start:end, :end]
        if beta:
            strip.copy_(rows[:, :, :end])
        strip.baddbmm_(rows, right[:, :, :end], alpha=alpha, beta=beta)
        result[:, :start, start:end] = strip[:, :, :start].mT
    return result
