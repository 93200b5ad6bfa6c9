//! Sums whose bits do not depend on the order of their terms, and so on neither layout nor threads.
//!
//! Each term is rounded to a whole number of units, and those are added as integers.

use std::sync::Mutex;

use super::amax::Amax;
use super::parallel::lock;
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

/// The sum of one patch, and its largest magnitude.
pub(super) type Partial<S> = (i64, <S as crate::tensor::Element>::Bits);

/// The mean of terms that threads add.
pub(super) struct Mean {
    /// The units in 1.
    scale: f64,
    units: Mutex<i128>,
    amax: Amax,
}

impl Mean {
    /// For terms that are likely to have about this mean.
    pub(super) fn near(expected: f64) -> Self {
        Self::with_scale(EXPECTED_UNITS / expected)
    }

    fn with_scale(scale: f64) -> Self {
        Self { scale: scale.min(f64::MAX), units: Mutex::new(0), amax: Amax::default() }
    }

    #[inline(always)]
    pub(super) fn add<S: Real>(&self, (units, amax): Partial<S>, term: S) -> Partial<S> {
        let rounded = (term.cast::<f64>() * self.scale + ROUNDER).to_bits();
        let added = rounded.wrapping_sub(ROUNDER.to_bits()).cast_signed();
        (units.wrapping_add(added), amax.max(term.magnitude_bits()))
    }

    pub(super) fn merge<S: Real>(&self, (units, amax): Partial<S>) {
        *lock(&self.units) += i128::from(units);
        self.amax.raise::<S>(amax);
    }

    /// The mean of `count` terms, which is infinite unless all were finite. If the unit did not suit
    /// them, it changes to the finest that does, and they must be added again.
    pub(super) fn finish<S: Real>(&mut self, count: usize) -> Option<f64> {
        let amax = std::mem::take(&mut self.amax).get();
        if amax == 0.0 || amax == f64::INFINITY {
            *self = Self::with_scale(self.scale);
            return Some(amax);
        }
        let (scale, finest) = (self.scale, Self::with_scale(MOST_UNITS / amax));
        let mean = std::mem::take(&mut *lock(&self.units)) as f64 / count as f64;
        let is_enough = S::DTYPE == Dtype::Float32 && mean.abs() >= FEWEST_UNITS;
        if scale == finest.scale || (scale < finest.scale && is_enough) {
            return Some(mean / scale);
        }
        *self = finest;
        None
    }
}
