"""The tensor functions behind state of 8 and 16 bits."""

import pytest
import torch
from stored import moment

from muon_adamw import _encoding

EVERY_NOISE = torch.arange(1 << 16, dtype=torch.int32)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_random_rounding_picks_a_neighbour_without_bias(dtype):
    values = torch.cat([torch.randn(28) * torch.logspace(-9, 4, 28), torch.tensor([0.0, -1.0])])
    rounded = _encoding.round_randomly_(values[:, None].repeat(1, 1 << 16), dtype, EVERY_NOISE)
    assert torch.equal(rounded.to(dtype).float(), rounded)
    low, high = rounded.amin(1).to(dtype), rounded.amax(1).to(dtype)
    assert torch.equal(torch.nextafter(low, high), high)
    # The subnormal numbers of float16 are rounded to 13 more bits first.
    errors = rounded.double().mean(1) - values.double()
    assert errors.abs().max() <= (2**-38 if dtype == torch.float16 else 0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_what_is_not_finite_stays_so(dtype):
    bits = torch.tensor([0x7FFFFFFF, 0x7FC00000, -0x400000, 0x7F800000, -0x800000]).int()
    values = bits.view(torch.float32)
    noise = torch.full((5,), 0xFFFF, dtype=torch.int32)
    for rounded in (
        _encoding.round_randomly_(values.clone(), dtype, noise),
        _encoding.split_remainder_(values.clone())[0],
    ):
        torch.testing.assert_close(rounded, values, equal_nan=True)


def test_a_remainder_restores_every_bit():
    ties = (torch.randn(999).bfloat16().float().view(torch.int32) + 0x8000).view(torch.float32)
    values = torch.cat([torch.randn(9999) * torch.logspace(-30, 30, 9999), ties])
    rounded, remainders = _encoding.split_remainder_(values.clone())
    assert torch.equal((rounded - values).abs(), (values.bfloat16().float() - values).abs())
    assert torch.equal(_encoding.join_remainder_(rounded, remainders), values)
    assert not _encoding.join_remainder_(torch.zeros_like(values), remainders).any()


@pytest.mark.parametrize(("name", "dtype"), [("exp_avg", torch.int8), ("exp_avg_sq", torch.uint8)])
def test_codes_are_unbiased_and_read_as_documented(name, dtype):
    values = torch.randn(4, 5, 9) * torch.tensor([1e-12, 1.0, 1e12, 0.0]).view(4, 1, 1)
    values = (
        values if dtype.is_signed else values.square() + values.abs().amax((1, 2), True) ** 2 / 1e8
    )
    noise = EVERY_NOISE[32::64].view(-1, 1, 1, 1).expand(-1, *values.shape)
    codes, scales = _encoding.quantize(values.expand_as(noise), dtype, noise)
    decoded = _encoding.dequantize(codes, scales).double()
    documented = moment({f"{name}_codes": codes[0], f"{name}_scales": scales[0]}, name)
    torch.testing.assert_close(decoded[0], documented, rtol=1e-6, atol=0)
    largest = values.abs().amax((1, 2), keepdim=True)
    assert ((decoded.mean(0) - values).abs() <= 1e-5 * largest + 3e-38).all()
    assert ((decoded - values).abs() <= 0.016 * largest + 3e-38).all()


def test_a_second_moment_never_becomes_zero():
    values = torch.logspace(-30, 0, 32).view(1, 1, 32)
    assert _encoding.dequantize(*_encoding.quantize(values, torch.uint8, None)).min() > 0


def test_noise_is_uniform_and_unrelated_along_every_axis():
    counters = torch.arange(2**31 - 500, 2**31 + 500).int()  # They wrap around.
    noise = _encoding.noise(counters, shape := torch.Size([40, 5, 8])).flatten(2)
    assert (noise.min(), noise.max()) == (0, 0xFFFF)
    centred = (noise / 2**16 - 0.5) * 12**0.5
    assert centred.mean(0).abs().max() < 4.5 / 1000**0.5
    for axis in range(3):
        assert (centred * centred.roll(1, axis)).mean().abs() < 0.02
    lower_rows = _encoding.noise(counters, torch.Size([10, *shape[1:]]), first_row=30)
    assert torch.equal(lower_rows.flatten(2), noise[:, 30:])
