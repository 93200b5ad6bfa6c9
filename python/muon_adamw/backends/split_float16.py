"""float32 products as three float16 ones, which tensor cores take.

Each operand is split into its float16 rounding and a float16 remainder, which keep 22 bits.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .scaling import Q, R, Run

SMALLEST_SIDE = 1024
"""Below this, the passes that split the operands and add the products cost what is saved."""
_SCALE = 128.0  # Stored matrices are at most 180. It keeps most remainders from being subnormal.


def pays(device: torch.device, side: int) -> bool:
    """On NVIDIA's data-centre GPUs. Others have faster float32 beside their tensor cores."""
    if side < SMALLEST_SIDE or device.type != "cuda" or torch.version.hip:
        return False
    major, minor = torch.cuda.get_device_capability(device)
    return major in (7, 9, 10) or (major, minor) == (8, 0)


class _Split(NamedTuple):
    """A matrix, and `_SCALE` times it as `rounded` + `remainder`."""

    whole: Tensor
    rounded: Tensor
    remainder: Tensor

    @classmethod
    def of(cls, matrix: Tensor) -> "_Split":
        scaled = matrix * _SCALE
        rounded = scaled.half()
        return cls(matrix, rounded, scaled.sub_(rounded).half())

    def transposed(self) -> "_Split":
        return _Split(self.whole.mT, self.rounded.mT, self.remainder.mT)


def _product(left: _Split, right: _Split, alpha: float) -> Tensor:
    total = torch.bmm(left.rounded, right.remainder, out_dtype=torch.float32)
    total += torch.bmm(left.remainder, right.rounded, out_dtype=torch.float32)
    total += torch.bmm(left.rounded, right.rounded, out_dtype=torch.float32)
    return total.mul_(alpha / _SCALE**2)


def take_run(stack: Tensor, run: Run) -> Tensor:
    """A float32 run on (count, rows, columns). Each matrix is split once for all its products."""
    x, tall = _Split.of(stack), stack.size(1) > stack.size(2)
    wide = x.transposed() if tall else x
    slots = {R: _Split.of(_product(wide, wide.transposed(), run.gram))}
    for target, left, right, alpha, beta, gamma, delta in run.products:
        product = _product(slots[left], slots[right], alpha)
        for slot, factor in (left, beta), (right, delta):
            if factor:
                product.add_(slots[slot].whole, alpha=factor)
        if gamma:
            product.diagonal(dim1=-2, dim2=-1).add_(gamma)
        slots[target] = _Split.of(product)
    operands = (x, slots[Q].transposed()) if tall else (slots[Q], x)
    result = _product(*operands, run.alpha)
    return result.add_(stack, alpha=run.shift) if run.shift else result
