//! Rational functions that take the place of all Newton-Schulz steps.

use super::{Arithmetic, Precision};
use crate::options::{Dtype, Method};

/// float32's error is up to 1e-5 for each unit of growth, and 2e-3 is allowed. Halley's function
/// has a growth of 179, and Zolotarev's 507.
const FLOAT32_GROWTH: f64 = 200.0;

/// The term `weight`·(R + `shift`·I)⁻¹.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub struct Fraction {
    pub weight: f64,
    pub shift: f64,
}

/// Q = `constant`·I plus one or two fractions.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub struct Rational {
    pub constant: f64,
    pub fractions: &'static [Fraction],
}

/// Takes singular values from [0.003, 1] to [0.52, 1.48].
const HALLEY: Rational = Rational {
    constant: 1.431882,
    fractions: &[Fraction { weight: 0.0476796, shift: 2.68123e-4 }],
};
/// Takes singular values from [0.002, 1] to [0.845, 1.155].
const ZOLOTAREV: Rational = Rational {
    constant: 0.96194,
    fractions: &[
        Fraction { weight: 0.00921883, shift: 1.89608e-5 },
        Fraction { weight: 0.185278, shift: 0.00918606 },
    ],
};

impl Rational {
    /// The function of a method, unless that is the quintic.
    pub fn of(method: Method) -> Option<Self> {
        match method {
            Method::Quintic => None,
            Method::Halley => Some(HALLEY),
            Method::Zolotarev => Some(ZOLOTAREV),
        }
    }

    /// The factor on the smallest singular values.
    pub fn growth(&self) -> f64 {
        self.constant + self.fractions.iter().map(|each| each.weight / each.shift).sum::<f64>()
    }

    /// What R and QX are made in. Inverses are never taken in less than float32.
    pub(super) fn precision(&self, dtype: Dtype, arithmetic: Arithmetic) -> Precision {
        match dtype {
            Dtype::BFloat16 if arithmetic == Arithmetic::Int16 => Precision::Sixteen,
            Dtype::Float64 => Precision::Float64,
            Dtype::BFloat16 => Precision::Float32,
            _ if self.growth() > FLOAT32_GROWTH => Precision::Float64,
            _ => Precision::Float32,
        }
    }
}
