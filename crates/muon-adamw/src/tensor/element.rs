//! The four types that a weight or a gradient can hold, and conversions between them.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use crate::options::Dtype;

mod sealed {
    pub trait Sealed {}
}

/// A type that a tensor can hold: `f32`, `f64`, `half::f16` or `half::bf16`.
pub trait Element: bytemuck::Pod + Send + Sync + sealed::Sealed {
    /// Its run-time name.
    const DTYPE: Dtype;
    /// An integer of the same width.
    type Bits: Copy + Ord + Default + bytemuck::Pod;

    /// The bits without the sign. They sort as magnitudes do, with NaN above infinity.
    fn magnitude_bits(self) -> Self::Bits;
    /// Converts, rounding to nearest.
    fn cast<E: Element>(self) -> E;
    /// Rounds an `f32` to this type.
    fn from_f32(value: f32) -> Self;
    /// Rounds an `f64` to this type.
    fn from_f64(value: f64) -> Self;
}

macro_rules! element {
    ($type:ty, $dtype:ident, $bits:ty, $cast:ident, $widen:expr, $from_f32:expr, $from_f64:expr) => {
        impl sealed::Sealed for $type {}
        impl Element for $type {
            const DTYPE: Dtype = Dtype::$dtype;
            type Bits = $bits;

            #[inline(always)]
            fn magnitude_bits(self) -> $bits {
                self.to_bits() as $bits & <$bits>::MAX
            }
            #[inline(always)]
            fn cast<E: Element>(self) -> E {
                E::$cast($widen(self))
            }
            #[inline(always)]
            fn from_f32(value: f32) -> Self {
                $from_f32(value)
            }
            #[inline(always)]
            fn from_f64(value: f64) -> Self {
                $from_f64(value)
            }
        }
    };
}

// These two vectorise better than `half`'s own, which branch.
#[inline(always)]
fn widen_bfloat16(value: bf16) -> f32 {
    f32::from_bits(u32::from(value.to_bits()) << 16)
}

#[inline(always)]
fn round_to_bfloat16(value: f32) -> bf16 {
    let bits = if value.is_nan() { f32::NAN } else { value }.to_bits();
    bf16::from_bits(((bits + 0x7fff + ((bits >> 16) & 1)) >> 16) as u16)
}

element!(bf16, BFloat16, i16, from_f32, widen_bfloat16, round_to_bfloat16, bf16::from_f64);
element!(f16, Float16, i16, from_f32, f32::from, f16::from_f32, f16::from_f64);
element!(f32, Float32, i32, from_f32, f32::from, f32::from, |value| value as f32);
element!(f64, Float64, i64, from_f64, f64::from, f64::from, f64::from);

/// Evaluates `$body` with `$type` as the element type that `$dtype` names.
macro_rules! with_element {
    ($dtype:expr, $type:ident => $body:expr) => {
        with_element!(@match $dtype, $type, $body;
            BFloat16 half::bf16, Float16 half::f16, Float32 f32, Float64 f64)
    };
    (@match $dtype:expr, $type:ident, $body:expr; $($variant:ident $element:ty),+) => {
        match $dtype {
            $($crate::options::Dtype::$variant => {
                type $type = $element;
                $body
            })+
            _ => unreachable!("constructors let integers reach only their decoders"),
        }
    };
}
pub(crate) use with_element;

/// Converts a slice, rounding to nearest.
#[inline(always)]
pub(crate) fn convert<A: Element, B: Element>(from: &[A], to: &mut [B]) {
    use bytemuck::{cast_slice, cast_slice_mut};
    // A loop over float16 elements would look for the CPU's conversion anew for each of them.
    match (A::DTYPE, B::DTYPE) {
        (Dtype::Float16, Dtype::Float32) => {
            cast_slice::<A, f16>(from).convert_to_f32_slice(cast_slice_mut(to))
        }
        (Dtype::Float32, Dtype::Float16) => {
            cast_slice_mut::<B, f16>(to).convert_from_f32_slice(cast_slice(from))
        }
        _ => to.iter_mut().zip(from).for_each(|(to, from)| *to = from.cast()),
    }
}
