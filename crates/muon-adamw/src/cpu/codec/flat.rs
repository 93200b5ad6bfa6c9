//! Contiguous tensors in any storage, read and written a few vectors at a time. A loop over such
//! tiles keeps all of its tensors streaming from memory at once, which longer runs do not.

use bytemuck::Zeroable;
use half::bf16;

use super::blocks::{self, Code};
use super::{Noise, rounding};
use crate::cpu::real::prefetch;
use crate::state::BLOCK;
use crate::tensor::convert;

pub const TILE: usize = 128;
const BLOCKS: usize = TILE / BLOCK;
const TILES_AHEAD: usize = 3;

type Tiles<E> = *mut [E; TILE];

#[derive(Clone, Copy)]
pub enum Flat {
    Float32(Tiles<f32>),
    /// Without noise, it is only read.
    BFloat16(Tiles<bf16>, Option<Noise>),
    Master(Tiles<bf16>, Tiles<f32>),
    Remainder(Tiles<bf16>, Tiles<i16>),
    Signed(Tiles<i8>, *mut [f32; BLOCKS], Noise),
    Unsigned(Tiles<u8>, *mut [f32; BLOCKS], Noise),
}

// SAFETY: access needs `unsafe`, whose callers keep their tiles apart.
unsafe impl Sync for Flat {}

/// Tiles are copied in and out, so that the compiler knows that they are apart.
///
/// # Safety
/// As for [`Flat::load`].
#[inline(always)]
unsafe fn read<T>(tiles: *mut T, index: usize) -> T {
    prefetch(tiles.wrapping_add(index + TILES_AHEAD), 1);
    // SAFETY: the caller's promise.
    unsafe { tiles.add(index).read() }
}

#[inline(always)]
fn encode<C: Code>(values: &[f32; TILE], noise: Noise) -> ([C; TILE], [f32; BLOCKS]) {
    let (mut codes, mut scales) = ([C::zeroed(); TILE], [0.0; BLOCKS]);
    blocks::encode(values, noise, &mut codes, &mut scales);
    (codes, scales)
}

impl Flat {
    /// # Safety
    /// The tile must exist, and nothing else may write to it.
    #[inline(always)]
    pub unsafe fn load(self, at: usize, values: &mut [f32; TILE]) {
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Self::Float32(own) => *values = read(own, at),
                Self::BFloat16(own, _) => convert(&read(own, at), values),
                Self::Master(own, master) => {
                    rounding::take_outside_writes(&read(own, at), &read(master, at), values);
                }
                Self::Remainder(own, low) => rounding::join(&read(own, at), &read(low, at), values),
                Self::Signed(codes, scales, _) => {
                    blocks::decode(&read(codes, at), &read(scales, at), 0, values);
                }
                Self::Unsigned(codes, scales, _) => {
                    blocks::decode(&read(codes, at), &read(scales, at), 0, values);
                }
            }
        }
    }

    /// It may change `values`.
    ///
    /// # Safety
    /// The tile must exist and be writable, and nothing else may use it.
    #[inline(always)]
    pub unsafe fn store(self, at: usize, values: &mut [f32; TILE]) {
        let (mut high, mut low) = ([bf16::zeroed(); TILE], [0; TILE]);
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Self::Float32(own) => *own.add(at) = *values,
                Self::BFloat16(_, None) => {}
                Self::BFloat16(own, Some(noise)) => {
                    rounding::round_at_random(values, noise.skip(at * TILE), &mut high);
                    *own.add(at) = high;
                }
                Self::Master(own, master) => {
                    convert(values, &mut high);
                    (*own.add(at), *master.add(at)) = (high, *values);
                }
                Self::Remainder(own, remainder) => {
                    rounding::split(values, &mut high, &mut low);
                    (*own.add(at), *remainder.add(at)) = (high, low);
                }
                Self::Signed(codes, scales, noise) => {
                    (*codes.add(at), *scales.add(at)) = encode(values, noise.skip(at * TILE));
                }
                Self::Unsigned(codes, scales, noise) => {
                    (*codes.add(at), *scales.add(at)) = encode(values, noise.skip(at * TILE));
                }
            }
        }
    }
}
