//! One product with its linear terms, and the last two default steps in four of them.

use crate::recipe::{Product, Slot};

/// The engine's symmetric matrices: a recipe's three, and one more.
pub(super) const R: usize = Slot::R as usize;
pub(super) const P: usize = Slot::P as usize;
pub(super) const Q: usize = Slot::Q as usize;
const S: usize = 3;

/// `target` ← α·`left`·`right` + β·`left` + γ·I, plus multiples of two more matrices.
#[derive(Clone, Copy)]
pub(super) struct Formula {
    pub target: usize,
    pub operands: [usize; 2],
    /// α, β and γ.
    pub factors: [f32; 3],
    pub addends: Option<[(usize, f32); 2]>,
}

impl From<&Product> for Formula {
    fn from(&Product { target, left, right, alpha, beta, gamma, delta }: &Product) -> Self {
        debug_assert_eq!(delta, 0.0);
        let factors = [alpha as f32, beta as f32, gamma as f32];
        Self::new(target as usize, [left as usize, right as usize], factors)
    }
}

impl Formula {
    pub const fn new(target: usize, operands: [usize; 2], factors: [f32; 3]) -> Self {
        Self { target, operands, factors, addends: None }
    }

    const fn plus(self, addends: [(usize, f32); 2]) -> Self {
        Self { addends: Some(addends), ..self }
    }
}

/// P ← p(R)·p(R·p(R)²) for the default p, which takes five products step by step.
///
/// That polynomial has degree 12. Sastre's scheme writes it as (U + V)(U − V) + B, where U is W²
/// plus a cubic, and W, V and B are cubics: the high coefficients give U and W as square roots,
/// and the middle ones V. The leading coefficient of V is free; 2 keeps the terms small.
///
/// On the last two steps this is as accurate as the plain form. On the first two, whose errors
/// later steps amplify, it would make the result two to three times less so.
pub(super) const TWO_DEFAULT_STEPS: [Formula; 7] = [
    Formula::new(P, [R, R], [1.0, -1.2, 0.0]),
    // W
    Formula::new(S, [R, P], [2.895_511_2, 2.597_142_2, 0.0]).plus([(P, -5.032_687_7), (P, 0.0)]),
    // −2V, and B
    Formula::new(P, [P, P], [0.0, -2.344_253_5, 0.0]).plus([(R, 1.979_613_9), (S, -1.381_448_6)]),
    Formula::new(R, [R, R], [0.0, 0.570_56, 2.093_800_6])
        .plus([(P, -0.623_428_2), (S, -0.682_854_65)]),
    // U + V, and U − V
    Formula::new(S, [S, S], [1.0, -4.382_851_6, 7.302_863])
        .plus([(R, -1.994_955_2), (P, -0.835_880_4)]),
    Formula::new(P, [P, P], [0.0, 1.0, 0.0]).plus([(S, 1.0), (S, 0.0)]),
    Formula::new(P, [S, P], [1.0, 0.0, 0.0]).plus([(R, 1.0), (R, 0.0)]),
];

#[cfg(test)]
mod tests {
    use super::*;
    use crate::options::Coefficients;

    #[test]
    fn four_products_give_two_default_steps() {
        let [a, b, c] = Coefficients::Jordan.table(1)[0];
        let p = |r: f64| a + b * r + c * r * r;
        for r in (0..=150).map(|at| f64::from(at) / 100.0) {
            let mut slots = [f64::NAN; 4];
            slots[R] = r;
            for Formula { target, operands: [left, right], factors, addends } in TWO_DEFAULT_STEPS {
                let [alpha, beta, gamma] = factors.map(f64::from);
                let addends = addends.iter().flatten().map(|&(at, by)| slots[at] * f64::from(by));
                slots[target] =
                    (alpha * slots[right] + beta) * slots[left] + gamma + addends.sum::<f64>();
            }
            assert!((slots[P] - p(r) * p(r * p(r).powi(2))).abs() < 1e-5, "{r}");
        }
    }
}
