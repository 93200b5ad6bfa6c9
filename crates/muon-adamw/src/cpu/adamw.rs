//! AdamW (Loshchilov and Hutter) in one pass over memory.

use std::ops::{Div, Range};
use std::sync::{Mutex, PoisonError};

use super::real::{Real, sum_of_squares, vectorized};
use super::spans::{self, for_each_span};
use super::store::Movement;
use super::threads::Threads;
use crate::options::{Dtype, Options};
use crate::view::{View, ViewMut};

/// The numbers of one AdamW step: W ← `kept`·W − `rate`·M / (`correction`·√V + eps).
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AdamWFactors {
    /// What decay leaves of the weight.
    pub kept: f64,
    /// The learning rate, over the bias correction of the first moment.
    pub rate: f64,
    /// The bias correction of the second moment's root.
    pub correction: f64,
}

impl AdamWFactors {
    /// The factors of a parameter's `step`-th step, counted from 1.
    pub fn new(options: &Options, step: f64) -> Self {
        let [first, second] = options.betas.map(|beta| 1.0 - beta.powf(step));
        Self {
            kept: 1.0 - options.lr * options.weight_decay,
            rate: options.lr / first,
            correction: second.sqrt().recip(),
        }
    }
}

/// The AdamW work on one parameter.
pub(crate) struct AdamWJob<'a> {
    options: &'a Options,
    factors: AdamWFactors,
    weight: ViewMut<'a>,
    gradient: View<'a>,
    /// Both moments, and under `amsgrad` the largest second one.
    moments: Vec<ViewMut<'a>>,
}

impl<'a> AdamWJob<'a> {
    /// All tensors have one shape. The moments are contiguous, and of the weight's type.
    pub(crate) fn new(
        options: &'a Options,
        step: f64,
        weight: ViewMut<'a>,
        gradient: View<'a>,
        moments: Vec<ViewMut<'a>>,
    ) -> Self {
        let fits = |view: &View<'_>| view.layout().shape() == weight.layout().shape();
        assert!(fits(&gradient) && moments.iter().all(|moment| fits(moment)));
        Self { options, factors: AdamWFactors::new(options, step), weight, gradient, moments }
    }

    /// Runs the jobs. If `measure`, returns how far each weight moved; otherwise nothing.
    pub(crate) fn run(jobs: &mut [Self], measure: bool, threads: &dyn Threads) -> Vec<Movement> {
        let totals: Vec<Mutex<Movement>> =
            jobs.iter().filter(|_| measure).map(|_| Mutex::default()).collect();
        let sizes: Vec<usize> = jobs.iter().map(|job| job.weight.layout().elements()).collect();
        for_each_span(&sizes, threads, |index, span| {
            let job = &jobs[index];
            // SAFETY: spans lie within their tensors, and each is given to one task.
            let moved = unsafe {
                match job.weight.dtype() {
                    Dtype::Float64 => job.step(&span, measure, f64::sqrt),
                    _ => job.step(&span, measure, f32::sqrt),
                }
            };
            if let Some(total) = totals.get(index) {
                *total.lock().unwrap_or_else(PoisonError::into_inner) += moved;
            }
        });
        let total = |moved: Mutex<_>| moved.into_inner().unwrap_or_else(PoisonError::into_inner);
        totals.into_iter().map(total).collect()
    }

    /// # Safety
    /// The span must lie within the tensors, and nothing else may use it during the call.
    unsafe fn step<S: Real + Div<Output = S>>(
        &self,
        span: &Range<usize>,
        measure: bool,
        sqrt: impl Fn(S) -> S,
    ) -> Movement {
        let (mut buffer, mut moved) = (Vec::new(), Movement::default());
        vectorized(
            #[inline(always)]
            // SAFETY: passed on from the caller.
            || unsafe {
                let gradient = spans::read(&self.gradient, span, &mut buffer);
                let [first, second] = [0, 1].map(|at| spans::borrow(&self.moments[at], span));
                let largest = self.moments.get(2).map(|view| spans::borrow(view, span));
                spans::rewrite::<S>(
                    &self.weight,
                    span,
                    #[inline(always)]
                    |weight| {
                        let mut before = if measure { weight.to_vec() } else { Vec::new() };
                        self.descend(weight, gradient, first, second, largest, sqrt);
                        moved.weight_squared = sum_of_squares(&before);
                        before.iter_mut().zip(weight).for_each(|(old, new)| *old = *new - *old);
                        moved.change_squared = sum_of_squares(&before);
                    },
                );
            },
        );
        moved
    }

    #[inline(always)]
    fn descend<S: Real + Div<Output = S>>(
        &self,
        weight: &mut [S],
        gradient: &[S],
        first: &mut [S],
        second: &mut [S],
        largest: Option<&mut [S]>,
        sqrt: impl Fn(S) -> S,
    ) {
        let AdamWFactors { kept, rate, correction } = self.factors;
        let Options { betas: [beta1, beta2], eps, maximize, .. } = *self.options;
        let share1 = if maximize { beta1 - 1.0 } else { 1.0 - beta1 };
        let [kept, rate, correction, eps, share1, share2, beta1, beta2] =
            [kept, rate, correction, eps, share1, 1.0 - beta2, beta1, beta2].map(S::from_f64);
        let accumulate = |g: S, m: &mut S, v: &mut S| {
            *m = beta1 * *m + share1 * g;
            *v = beta2 * *v + share2 * g * g;
        };
        let stepped = |w: S, m: S, v: S| kept * w - rate * (m / (correction * sqrt(v) + eps));

        let entries = weight.iter_mut().zip(gradient).zip(first.iter_mut().zip(second));
        if let Some(largest) = largest {
            for (((w, &g), (m, v)), most) in entries.zip(largest) {
                accumulate(g, m, v);
                *most = if *most > *v { *most } else { *v };
                *w = stepped(*w, *m, *most);
            }
        } else {
            for ((w, &g), (m, v)) in entries {
                accumulate(g, m, v);
                *w = stepped(*w, *m, *v);
            }
        }
    }
}
