//! The two types that arithmetic is done in, and loops over them that vectorise.

use std::ops::Div;

use crate::tensor::Element;

pub(crate) trait Real: Element + faer::traits::RealField + Div<Output = Self> {
    const ZERO: Self;

    #[inline(always)]
    fn root(self) -> Self {
        Self::sqrt_impl(&self)
    }
}

impl Real for f32 {
    const ZERO: Self = 0.0;
}

impl Real for f64 {
    const ZERO: Self = 0.0;
}

/// Evaluates `$body` with `$type` as the type that elements of `$dtype` are computed in.
macro_rules! with_real {
    ($dtype:expr, $type:ident => $body:expr) => {
        if $dtype == $crate::options::Dtype::Float64 {
            type $type = f64;
            $body
        } else {
            type $type = f32;
            $body
        }
    };
}
pub(super) use with_real;

/// Compiles `body`, which must be `#[inline(always)]`, for each vector width, and runs the widest.
#[inline(always)]
pub(crate) fn vectorized<R>(body: impl FnOnce() -> R) -> R {
    // pulp has AVX-512 only behind a feature, which would compile all of faer for it once more.
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx512bw")
        && is_x86_feature_detected!("avx512dq")
        && is_x86_feature_detected!("avx512vl")
    {
        #[target_feature(enable = "avx512bw,avx512dq,avx512vl")]
        fn with_avx512<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: the CPU has those features.
        return unsafe { with_avx512(body) };
    }
    pulp::Arch::new().dispatch(body)
}

/// Hints that `count` elements will soon be read. They need not exist.
#[inline(always)]
pub fn prefetch<E>(start: *const E, count: usize) {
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

/// Hints that a cache line will be used later, so that it is wanted in L2 but not yet in L1.
#[inline(always)]
pub(super) fn prefetch_far(address: usize) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and SSE is part of x86-64.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address as *const i8);
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// Σx² in float64 over every `N`-th value, from each of the first `N`. The order of the additions
/// does not depend on the vector width.
#[inline(always)]
pub(super) fn chained_squares<E: Element, const N: usize>(values: &[E]) -> [f64; N] {
    let (chunks, rest) = values.as_chunks::<N>();
    let mut sums = [0.0; N];
    let mut add = |chunk: &[E]| {
        sums.iter_mut().zip(chunk).for_each(|(sum, value)| *sum += value.cast::<f64>().powi(2));
    };
    chunks.iter().for_each(|chunk| add(chunk));
    add(rest);
    sums
}

/// Σx² in float64.
#[inline(always)]
pub(crate) fn sum_of_squares<E: Element>(values: &[E]) -> f64 {
    chained_squares::<E, 16>(values).iter().sum()
}
