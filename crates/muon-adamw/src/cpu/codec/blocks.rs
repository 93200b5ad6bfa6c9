//! Moments in 8 bits, with a scale for each block (Dettmers et al.). The codes are roots of the
//! values, which keeps small elements beside large ones; FlashOptim compands them likewise.

use bytemuck::Pod;

use super::Noise;
use crate::state::BLOCK;

/// The most blocks that are converted at once.
pub const MOST_BLOCKS: usize = 32;

/// A code c stands for its block's scale, times `power(c) / power(LARGEST)`.
pub trait Code: Pod + Into<f32> {
    const LARGEST: f32;
    /// It keeps the sign.
    fn power(code: f32) -> f32;
    fn root(magnitude: f32) -> f32;
    fn new(magnitude: i32, value: f32) -> Self;
}

impl Code for i8 {
    const LARGEST: f32 = 127.0;

    #[inline(always)]
    fn power(code: f32) -> f32 {
        code * code.abs()
    }
    #[inline(always)]
    fn root(magnitude: f32) -> f32 {
        magnitude.sqrt()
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
    #[inline(always)]
    fn root(magnitude: f32) -> f32 {
        magnitude.sqrt().sqrt()
    }
    /// A second moment that rounded to zero would make a huge step.
    #[inline(always)]
    fn new(magnitude: i32, value: f32) -> Self {
        magnitude.max(i32::from(value > 0.0)) as Self
    }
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
    for ((codes, values), &scale) in codes.iter().zip(values).zip(scales) {
        decode_block(codes, scale, values);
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

/// Rounding is unbiased in the value. Were it so in the code, a slow average would drift upwards.
#[inline(always)]
fn code_of<C: Code>(value: f32, share: f32, noise: u32) -> C {
    let target = (if share < 1.0 { share } else { 1.0 }) * C::power(C::LARGEST);
    // SAFETY: `target` is a number from 0 to that power, also if `share` is a NaN.
    let below: i32 = unsafe { C::root(target).to_int_unchecked() };
    let (low, high) = (C::power(below as f32), C::power(below as f32 + 1.0));
    let threshold = low + (high - low) * (noise as i32 as f32 * (1.0 / 65536.0));
    C::new(below + i32::from(target > threshold), value)
}

/// Encodes up to [`MOST_BLOCKS`] blocks, of which the last may be short.
#[inline(always)]
pub fn encode<C: Code>(values: &[f32], mut noise: Noise, codes: &mut [C], scales: &mut [f32]) {
    let (blocks, last) = values.as_chunks::<BLOCK>();
    scales.iter_mut().zip(blocks).for_each(|(scale, block)| *scale = scale_of(block));
    if let Some(scale) = scales.get_mut(blocks.len()) {
        *scale = scale_of(last);
    }
    // One long loop vectorises more surely than many of a block each.
    let mut inverses = [[0.0; BLOCK]; MOST_BLOCKS];
    inverses.iter_mut().zip(&*scales).for_each(|(each, scale)| *each = [scale.recip(); BLOCK]);
    for ((code, &value), inverse) in codes.iter_mut().zip(values).zip(inverses.as_flattened()) {
        *code = code_of(value, (value * inverse).abs(), noise.draw());
    }
}
