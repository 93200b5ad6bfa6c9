//! Moments in 8 bits, with a scale for each block (Dettmers et al.). The codes are roots of the
//! values, which keeps small elements beside large ones; FlashOptim compands them likewise.

use bytemuck::Pod;

use super::Noise;
use crate::state::BLOCK;

/// A code c stands for its block's scale, times `power(c) / power(LARGEST)`.
pub trait Code: Pod + Into<f32> {
    const LARGEST: f32;
    /// It keeps the sign.
    fn power(code: f32) -> f32;
    /// The square of the code that has this power, less the bias for this u(1 − u).
    fn square(power: f32, spread: f32) -> f32;
    fn new(magnitude: i32, value: f32) -> Self;
}

impl Code for i8 {
    const LARGEST: f32 = 127.0;

    #[inline(always)]
    fn power(code: f32) -> f32 {
        code * code.abs()
    }
    #[inline(always)]
    fn square(power: f32, spread: f32) -> f32 {
        power - spread
    }
    #[inline(always)]
    fn new(magnitude: i32, value: f32) -> Self {
        (if value < 0.0 { -magnitude } else { magnitude }) as Self
    }
}

impl Code for u8 {
    const LARGEST: f32 = 255.0;

    #[inline(always)]
    fn power(code: f32) -> f32 {
        (code * code) * (code * code)
    }
    /// Of the bias, 0.1% of the value is left at code 4, and it falls with the fourth power.
    #[inline(always)]
    fn square(power: f32, spread: f32) -> f32 {
        power.sqrt() - 3.0 * spread
    }
    /// A second moment that rounded to zero would make a huge step.
    #[inline(always)]
    fn new(magnitude: i32, value: f32) -> Self {
        magnitude.max(i32::from(value > 0.0)) as Self
    }
}

/// Keeps the compiler from vectorising across blocks, with gathers, instead of within each.
#[inline(always)]
fn end_block() {
    std::hint::black_box(());
}

#[inline(always)]
pub fn value_of<C: Code>(code: C, scale: f32) -> f32 {
    C::power(code.into()) * C::power(C::LARGEST).recip() * scale
}

/// Decodes all or part of one block.
#[inline(always)]
fn decode_block<C: Code>(codes: &[C], scale: f32, values: &mut [f32]) {
    for (value, &code) in values.iter_mut().zip(codes) {
        *value = value_of(code, scale);
    }
}

/// Decodes elements that begin `skipped` into the first block.
#[inline(always)]
pub fn decode<C: Code>(codes: &[C], scales: &[f32], skipped: usize, values: &mut [f32]) {
    let head = (skipped.next_multiple_of(BLOCK) - skipped).min(codes.len());
    decode_block(&codes[..head], scales[0], values);
    let scales = &scales[usize::from(head > 0)..];
    let (codes, last_codes) = codes[head..].as_chunks::<BLOCK>();
    let (values, last_values) = values[head..].as_chunks_mut::<BLOCK>();
    // Each block is copied, so that the compiler knows that its input and output are apart.
    for ((&codes, values), &scale) in codes.iter().zip(values).zip(scales) {
        decode_block(&codes, scale, values);
        end_block();
    }
    if let Some(&scale) = scales.get(codes.len()) {
        decode_block(last_codes, scale, last_values);
    }
}

#[inline(always)]
fn scale_of(block: &[f32]) -> f32 {
    // As integers, the maximum vectorises and keeps a NaN. The floor keeps the reciprocal finite.
    let magnitudes = block.iter().map(|value| value.abs().to_bits());
    f32::from_bits(magnitudes.fold(f32::MIN_POSITIVE.to_bits(), u32::max))
}

/// Adding uniform noise u to the root and truncating would be unbiased in the code, but a slow
/// average would drift upwards. Less a multiple of u(1 − u), it is unbiased in the value.
#[inline(always)]
fn code_of<C: Code>(value: f32, share: f32, noise: u32) -> C {
    let uniform = f32::from_bits(1_f32.to_bits() | noise << 7 | 1 << 6) - 1.0;
    let square = C::square(share * C::power(C::LARGEST), uniform - uniform * uniform);
    let code = (if square > 0.0 { square } else { 0.0 }).sqrt() + uniform;
    // SAFETY: it is a number from 0 to `LARGEST`, also if `share` is a NaN.
    C::new(unsafe { (if code < C::LARGEST { code } else { C::LARGEST }).to_int_unchecked() }, value)
}

#[inline(always)]
fn encode_block<C: Code>(values: &[f32], scale: f32, mut noise: Noise, codes: &mut [C]) {
    let inverse = scale.recip();
    for (code, &value) in codes.iter_mut().zip(values) {
        *code = code_of(value, (value * inverse).abs(), noise.draw());
    }
}

/// Encodes whole blocks, of which the last may be short.
#[inline(always)]
pub fn encode<C: Code>(values: &[f32], mut noise: Noise, codes: &mut [C], scales: &mut [f32]) {
    let (values, last_values) = values.as_chunks::<BLOCK>();
    let (codes, last_codes) = codes.as_chunks_mut::<BLOCK>();
    // All scales come first, so that the codes of a block need not wait for its maximum.
    for (scale, values) in scales.iter_mut().zip(values) {
        *scale = scale_of(values);
        end_block();
    }
    for ((codes, &values), &scale) in codes.iter_mut().zip(values).zip(&*scales) {
        encode_block(&values, scale, noise, codes);
        noise = noise.skip(BLOCK);
        end_block();
    }
    if let Some(scale) = scales.get_mut(values.len()) {
        *scale = scale_of(last_values);
        encode_block(last_values, *scale, noise, last_codes);
    }
}
