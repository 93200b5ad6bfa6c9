//! AdamW (Loshchilov and Hutter) in one pass over memory.

use std::ops::{Div, Range};

use super::norms::{Meter, Total, Totals};
use super::real::{Real, vectorized};
use super::spans::{self, for_each_span};
use super::threads::Threads;
use crate::options::{Dtype, Options};
use crate::tensor::{View, ViewMut};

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
    /// All tensors have one shape.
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

    pub(super) fn run(jobs: &mut [Self], totals: &Totals, threads: &dyn Threads) {
        let sizes: Vec<usize> = jobs.iter().map(|job| job.weight.layout().elements()).collect();
        for_each_span(&sizes, threads, |index, span| {
            let (job, total) = (&jobs[index], totals.of(index));
            // SAFETY: spans lie within their tensors, and each is given to one task.
            unsafe {
                match job.weight.dtype() {
                    Dtype::Float64 => job.step(&span, total, f64::sqrt),
                    _ => job.step(&span, total, f32::sqrt),
                }
            }
        });
    }

    /// # Safety
    /// The span must lie within the tensors, and nothing else may use it during the call.
    unsafe fn step<S: Real + Div<Output = S>>(
        &self,
        span: &Range<usize>,
        total: Total<'_>,
        sqrt: impl Fn(S) -> S,
    ) {
        vectorized(
            #[inline(always)]
            // SAFETY: passed on from the caller.
            || unsafe {
                let gradient = spans::read(&self.gradient, span);
                let [mut first, mut second] =
                    [0, 1].map(|at| spans::rewrite(&self.moments[at], span));
                let mut largest = self.moments.get(2).map(|view| spans::rewrite(view, span));
                Meter::new(total).watch(
                    &mut spans::rewrite(&self.weight, span),
                    #[inline(always)]
                    |weight| {
                        self.descend(
                            weight,
                            &gradient,
                            &mut first,
                            &mut second,
                            largest.as_deref_mut(),
                            sqrt,
                        )
                    },
                );
            },
        );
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
