"""Float32 values in fewer bits, as tensor functions that never wait for the device.

The first axis of every tensor runs over like-shaped parameters, and the second over their rows.
docs/memory.md has the formats.
"""

import math

import torch
from torch import Tensor

from . import _core

_FLOAT32 = torch.finfo(torch.float32)
_NOISE_VALUES = 1 << 16
# The NaN of CUDA has all lower bits set, and would carry into the sign.
_LARGEST_NAN = 0x7FFF0000
# Codes stand for c·|c| or c⁴ of this many steps up to the scale, so small values keep their digits.
_STEPS = {torch.int8: 127.0**2, torch.uint8: 255.0**4}


def noise(counters: Tensor, shape: torch.Size, first_row: int | Tensor = 0) -> Tensor:
    """Sixteen random bits for each element of a stack, from each parameter's counter.

    It is tabulation hashing (Zobrist; Carter and Wegman): the XOR of a hash of the row and one of
    the column. So only one operation has the size of the stack.
    """
    rows, columns = math.prod(shape[:1]), math.prod(shape[1:])
    keys = torch.arange(-columns, rows, dtype=torch.int32, device=counters.device)
    if isinstance(first_row, Tensor) or first_row:
        keys[columns:] += first_row % (1 << 30)
    keys = torch.add(keys * 0x2C1B3C6D, counters[:, None], alpha=0x297A2D39)
    for multiplier in (0x7FEB352D, 0x46CA68B5):
        keys = (keys ^ (keys >> 15)) * multiplier
    keys = (keys >> 16) & (_NOISE_VALUES - 1)
    return (keys[:, columns:, None] ^ keys[:, None, :columns]).view(len(counters), *shape)


def round_randomly_(values: Tensor, dtype: torch.dtype, noise: Tensor) -> Tensor:
    """Moves each value to one of its two neighbours in a 16-bit type, and keeps its expectation."""
    if dtype == torch.bfloat16:
        return _add_and_truncate_(values, noise, 16)
    # Subnormal numbers are spaced like the smallest normal ones, so they are rounded among those.
    smallest = torch.finfo(dtype).tiny
    shift = (values.abs() < smallest) * values.sign().mul_(smallest)
    return _add_and_truncate_(values.add_(shift), noise >> 3, 13).sub_(shift)


def _add_and_truncate_(values: Tensor, increment: Tensor | int, dropped_bits: int) -> Tensor:
    bits = values.view(torch.int32).clamp_max_(_LARGEST_NAN)
    return bits.add_(increment).bitwise_and_(-(1 << dropped_bits)).view(torch.float32)


def split_remainder_(values: Tensor) -> tuple[Tensor, Tensor]:
    """The nearest bfloat16 values, still as float32, and the int16 remainders (FlashOptim)."""
    bits = values.view(torch.int32).clamp_max_(_LARGEST_NAN)
    remainders = bits.to(torch.int16)
    return bits.sub_(remainders).view(torch.float32), remainders


def join_remainder_(rounded: Tensor, remainders: Tensor) -> Tensor:
    """Undoes `split_remainder_`. A zero or an infinity, which the user may have written, stays."""
    has_digits = rounded / rounded > 0  # It takes fewer passes than `isfinite` alone.
    # `addcmul_` would save a pass, but on Apple GPUs it is not exact for integers.
    return rounded.view(torch.int32).add_(remainders * has_digits).view(torch.float32)


def quantize(values: Tensor, dtype: torch.dtype, noise: Tensor | None) -> tuple[Tensor, Tensor]:
    """8-bit codes, and each block's scale. Without noise it rounds to the nearest code.

    Random rounding is unbiased in the value, and not in its root, which would drift.
    """
    blocks, steps = _as_blocks(values), _STEPS[dtype]
    scales = torch.linalg.vector_norm(blocks, math.inf, dim=-1, keepdim=True)
    scales.clamp_(2 * _FLOAT32.tiny * steps, _FLOAT32.max)  # A step is never subnormal.
    shares = blocks.new_full((), 0.5 if noise is None else 1 / _NOISE_VALUES)
    if noise is not None:  # Dividing the integers would give PyTorch's default type.
        shares = _as_blocks(noise) * shares
    targets = blocks / (scales / steps)
    codes = (
        _square_root_code(targets, shares)
        if dtype.is_signed
        else _fourth_root_code(targets, shares)
    )
    return _from_blocks(codes.to(dtype), values.shape), scales.squeeze(-1)


def _square_root_code(targets: Tensor, shares: Tensor) -> Tensor:
    """Truncated, it is the largest c with c² ≤ |target| + share·(2c - 1)."""
    squares = targets.abs().sub_(shares).addcmul_(shares, shares)
    # The margin keeps the rounding of the sum from reaching 128.
    return squares.clamp_(0, _STEPS[torch.int8] - 0.01).sqrt_().add_(shares).copysign_(targets)


def _fourth_root_code(targets: Tensor, shares: Tensor) -> Tensor:
    """At least 1, because a second moment that became zero would make the next step huge."""
    lower = targets.sqrt().sqrt_().floor_().clamp_(1, 254)
    thresholds = lower.square().square_().lerp_((lower + 1).square_().square_(), shares)
    return lower.add_(targets > thresholds)


def dequantize(codes: Tensor, scales: Tensor) -> Tensor:
    blocks, units = _as_blocks(codes), scales[..., None] / _STEPS[codes.dtype]
    if codes.dtype.is_signed:
        return _from_blocks((blocks * units).mul_(blocks.abs()), codes.shape)
    return _from_blocks(blocks.float().square_().square_().mul_(units), codes.shape)


def _as_blocks(stack: Tensor) -> Tensor:
    rows = stack.flatten(2)
    if missing := -rows.shape[2] % _core.BLOCK:
        rows = torch.nn.functional.pad(rows, (0, missing))
    return torch.unflatten(rows, 2, (-1, _core.BLOCK))


def _from_blocks(blocks: Tensor, shape: torch.Size) -> Tensor:
    return blocks.flatten(2)[..., : math.prod(shape[2:])].contiguous().view(shape)
