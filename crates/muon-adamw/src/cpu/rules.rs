//! The element-wise formulas of a Muon step. Every option is a number here, because a branch in
//! these loops would stop them from vectorising well.

use super::real::Real;
use crate::options::Options;

/// M ← kept·M + added·G, then X ← factor·(of_gradient·G + of_momentum·M).
#[derive(Clone, Copy)]
pub(super) struct Momentum<S> {
    kept: S,
    added: S,
    of_gradient: S,
    of_momentum: S,
    factor: S,
}

impl<S: Real> Momentum<S> {
    /// With `rescale` it is a second pass, and leaves M as the first pass made it.
    pub(super) fn new(options: &Options, rescale: Option<f64>) -> Self {
        let sign = if options.maximize { -1.0 } else { 1.0 };
        Self {
            kept: S::from_f64(if rescale.is_none() { options.momentum } else { 1.0 }),
            added: S::from_f64(if rescale.is_none() { sign } else { 0.0 }),
            of_gradient: S::from_f64(if options.nesterov { sign } else { 0.0 }),
            of_momentum: S::from_f64(if options.nesterov { options.momentum } else { 1.0 }),
            factor: S::from_f64(rescale.unwrap_or(1.0)),
        }
    }

    #[inline(always)]
    pub(super) fn advance(self, g: S, m: &mut S) {
        *m = self.kept * *m + self.added * g;
    }

    /// Raises `largest` to the direction's largest magnitude.
    #[inline(always)]
    pub(super) fn accumulate<T: Real>(
        self,
        x: &mut [T],
        g: &[S],
        m: &mut [S],
        largest: &mut S::Bits,
    ) {
        let mut peak = *largest;
        for ((x, &g), m) in x.iter_mut().zip(g).zip(m) {
            self.advance(g, m);
            let direction = self.of_gradient * g + self.of_momentum * *m;
            peak = peak.max(direction.magnitude_bits());
            *x = (self.factor * direction).cast();
        }
        *largest = peak;
    }

    /// The same for a finished direction.
    #[inline(always)]
    pub(super) fn copy<T: Real>(self, x: &mut [T], direction: &[S], largest: &mut S::Bits) {
        let mut peak = *largest;
        for (x, &direction) in x.iter_mut().zip(direction) {
            peak = peak.max(direction.magnitude_bits());
            *x = (self.factor * direction).cast();
        }
        *largest = peak;
    }
}

/// W ← kept·W − rate·U, where `kept` is chosen by whether U and W agree in sign.
#[derive(Clone, Copy)]
pub(super) struct Descent<S> {
    rate: S,
    kept_if_agreeing: S,
    kept_if_opposed: S,
}

impl<S: Real> Descent<S> {
    /// For an update that is `scale` times U.
    pub(super) fn new(options: &Options, scale: f64) -> Self {
        let kept = 1.0 - options.lr * options.weight_decay;
        Self {
            rate: S::from_f64(options.lr * scale),
            kept_if_agreeing: S::from_f64(kept),
            kept_if_opposed: S::from_f64(if options.cautious_decay { 1.0 } else { kept }),
        }
    }

    #[inline(always)]
    pub(super) fn apply<T: Real>(self, weights: &mut [S], update: &[T]) {
        // A choice between two fields would become one between addresses, which does not vectorise.
        let Self { rate, kept_if_agreeing, kept_if_opposed } = self;
        for (weight, update) in weights.iter_mut().zip(update) {
            let update = update.cast::<S>();
            let agrees = update * *weight >= S::ZERO;
            let kept = if agrees { kept_if_agreeing } else { kept_if_opposed };
            *weight = kept * *weight - rate * update;
        }
    }
}
