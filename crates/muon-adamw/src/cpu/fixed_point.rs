//! Sums whose bits do not depend on the order of their terms, and so on neither layout nor threads.
//!
//! Each term is rounded to a whole number of units, and those are added as integers.

use std::sync::Mutex;

use super::access::{self, Strided};
use super::amax::Amax;
use super::parallel::{Team, lock};
use super::real::Real;
use crate::options::Dtype;

/// Adding 1.5·2⁵² rounds to an integer and leaves it in the low bits.
const ROUNDER: f64 = (3_u64 << 51) as f64;
/// A patch has fewer than 2¹⁶ terms, so terms of this many units cannot overflow its sum.
const MOST_UNITS: f64 = (1_u64 << 47) as f64;
/// A mean of this many units is as precise as a float32 sum.
const FEWEST_UNITS: f64 = (1 << 18) as f64;
/// The units of the expected mean, which leave room on both sides.
const EXPECTED_UNITS: f64 = (1 << 25) as f64;

/// The mean of `term` over the `count` elements of some matrices, or infinity if a term is not
/// finite. It takes a second pass in float64, and if the terms are far from the `expected` mean.
pub(super) fn mean<S: Real, const N: usize>(
    team: Team<'_>,
    matrices: [&Strided<'_>; N],
    count: usize,
    expected: f64,
    term: impl Fn([S; N]) -> S + Sync + Copy,
) -> f64 {
    let mut scale = (EXPECTED_UNITS / expected).min(f64::MAX);
    loop {
        let (total, amax) = (Mutex::new(0_i128), Amax::default());
        access::fold::<S, S, S, (u64, S::Bits), N, 0, 0>(
            team,
            (matrices, [], []),
            #[inline(always)]
            move |(mut units, mut largest), slices, [], []| {
                let width = slices[0].len();
                assert!(slices.iter().all(|slice| slice.len() == width));
                for term in (0..width).map(|at| term(std::array::from_fn(|of| slices[of][at]))) {
                    units = units.wrapping_add((term.cast::<f64>() * scale + ROUNDER).to_bits());
                    largest = largest.max(term.magnitude_bits());
                }
                (units.wrapping_sub(ROUNDER.to_bits().wrapping_mul(width as u64)), largest)
            },
            |(units, largest)| {
                *lock(&total) += i128::from(units.cast_signed());
                amax.raise::<S>(largest);
            },
        );
        let (units, amax) = (*lock(&total) as f64 / count as f64, amax.get());
        if amax == 0.0 || amax == f64::INFINITY {
            return amax;
        }
        let finest = (MOST_UNITS / amax).min(f64::MAX);
        let is_enough = S::DTYPE == Dtype::Float32 && units.abs() >= FEWEST_UNITS;
        if scale == finest || (scale < finest && is_enough) {
            return units / scale;
        }
        scale = finest;
    }
}
