//! Float32 values in 16-bit tensors: beside a copy, beside a remainder, or rounded at random.

use half::{bf16, f16};

use super::Noise;
use crate::tensor::{Element, convert};

/// Float16 is converted by slices, this many at a time.
const PIECE: usize = 256;

/// An element that is no longer its rounded master was written by the user, and takes its place.
#[inline(always)]
pub fn take_outside_writes<E: Element>(parameter: &[E], master: &[f32], values: &mut [f32]) {
    let choose =
        |precise: f32, expected: f32, found| if expected == found { precise } else { found };
    if E::DTYPE == bf16::DTYPE {
        for ((value, &precise), found) in values.iter_mut().zip(master).zip(parameter) {
            *value = choose(precise, E::from_f32(precise).cast(), found.cast());
        }
        return;
    }
    convert(parameter, values);
    let (mut rounded, mut widened) = ([E::zeroed(); PIECE], [0.0_f32; PIECE]);
    for (master, values) in master.chunks(PIECE).zip(values.chunks_mut(PIECE)) {
        convert(master, &mut rounded[..values.len()]);
        convert(&rounded[..values.len()], &mut widened[..values.len()]);
        for ((value, &precise), &expected) in values.iter_mut().zip(master).zip(&widened) {
            *value = choose(precise, expected, *value);
        }
    }
}

/// The bits that rounding adds to. A NaN's payload could carry into its sign.
#[inline(always)]
fn bits_of(value: f32) -> u32 {
    if value.is_nan() { f32::NAN.to_bits() } else { value.to_bits() }
}

/// The nearest bfloat16, and the signed distance from it in units of float32's last bit.
#[inline(always)]
pub fn split(values: &[f32], parameter: &mut [bf16], remainder: &mut [i16]) {
    for ((&value, high), low) in values.iter().zip(parameter).zip(remainder) {
        let bits = bits_of(value);
        (*high, *low) = (bf16::from_bits(((bits + 0x8000) >> 16) as u16), bits as i16);
    }
}

/// The reverse of [`split`]. A weight that the user wrote moves by at most half a bfloat16 unit,
/// and a zero or an infinity not at all: a remainder could make it a NaN.
#[inline(always)]
pub fn join(parameter: &[bf16], remainder: &[i16], values: &mut [f32]) {
    for ((value, high), &low) in values.iter_mut().zip(parameter).zip(remainder) {
        let high = u32::from(high.to_bits()) << 16;
        let is_kept = high << 1 == 0 || high << 1 == f32::INFINITY.to_bits() << 1;
        *value = f32::from_bits(high.wrapping_add_signed(if is_kept { 0 } else { low.into() }));
    }
}

/// Rounds each value up or down, with the probabilities that leave its mean unchanged.
#[inline(always)]
pub fn round_at_random<E: Element>(values: &mut [f32], mut noise: Noise, rounded: &mut [E]) {
    if E::DTYPE == bf16::DTYPE {
        for (&value, rounded) in values.iter().zip(bytemuck::cast_slice_mut::<E, u16>(rounded)) {
            *rounded = ((bits_of(value) + noise.draw()) >> 16) as u16;
        }
        return;
    }
    let smallest_normal = f16::MIN_POSITIVE.to_f32_const();
    for value in values.iter_mut() {
        // Subnormal numbers are spaced like the first normal ones.
        let shift = if value.abs() < smallest_normal { smallest_normal } else { 0.0 };
        let bits = (bits_of(value.abs() + shift) + (noise.draw() >> 3)) & !0x1fff;
        *value = (f32::from_bits(bits) - shift).copysign(*value);
    }
    convert(values, rounded);
}
