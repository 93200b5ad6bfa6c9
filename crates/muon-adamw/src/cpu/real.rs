//! The two types that arithmetic is done in, and loops over them that vectorise.

use std::ops::{Add, Mul, Sub};

use crate::view::Element;

pub(crate) trait Real:
    Element
    + faer::traits::RealField
    + PartialOrd
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
{
    const ZERO: Self;
}

impl Real for f32 {
    const ZERO: Self = 0.0;
}

impl Real for f64 {
    const ZERO: Self = 0.0;
}

/// Compiles `body`, which must be `#[inline(always)]`, for each vector width, and runs the widest.
#[inline(always)]
pub(crate) fn vectorized<R>(body: impl FnOnce() -> R) -> R {
    pulp::Arch::new().dispatch(body)
}

/// Hints that `count` elements will soon be read. They need not exist.
#[inline(always)]
pub(super) fn prefetch<E>(start: *const E, count: usize) {
    for offset in (0..count * size_of::<E>()).step_by(64) {
        let line = start.cast::<i8>().wrapping_add(offset);
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch never faults, and SSE is part of x86-64.
        unsafe {
            std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(line);
        }
        #[cfg(not(target_arch = "x86_64"))]
        let _ = line;
    }
}

/// The magnitude that [`Element::magnitude_bits`] stands for. NaN counts as infinity.
pub(super) fn magnitude<E: Element>(bits: E::Bits) -> f64 {
    bytemuck::cast::<E::Bits, E>(bits).cast::<f64>().min(f64::INFINITY)
}

/// Σx² in float64, in an order that does not depend on the vector width.
#[inline(always)]
pub(crate) fn sum_of_squares<E: Element>(values: &[E]) -> f64 {
    let square = |value: &E| value.cast::<f64>().powi(2);
    let (chunks, rest) = values.as_chunks::<16>();
    let mut sums = [0.0; 16];
    for chunk in chunks {
        for (sum, value) in sums.iter_mut().zip(chunk) {
            *sum += square(value);
        }
    }
    sums.iter().sum::<f64>() + rest.iter().map(square).sum::<f64>()
}
