//! AdamW (Loshchilov and Hutter) in one pass over memory.

use super::access::{Strided, StridedMut, for_each_tile};
use super::norms::{UpdateNorms, for_each_measured};
use super::parallel::Team;
use super::real::{Real, with_real};
use crate::options::Options;
use crate::tensor::Element;

/// The numbers of one AdamW step: W ← `kept`·W − `step_size`·M / (`correction`·√V + eps).
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AdamWFactors {
    /// What decay leaves of the weight.
    pub kept: f64,
    /// The learning rate, over the bias correction of the first moment.
    pub step_size: f64,
    /// The bias correction of the second moment's root.
    pub correction: f64,
}

impl AdamWFactors {
    /// The factors of a parameter's `step`-th step, counted from 1.
    pub fn new(options: &Options, step: f64) -> Self {
        let [first, second] = options.betas.map(|beta| 1.0 - beta.powf(step));
        Self {
            kept: 1.0 - options.lr * options.weight_decay,
            step_size: options.lr / first,
            correction: second.sqrt().recip(),
        }
    }
}

/// Takes the weight, both moments, and under `amsgrad` the largest second moment.
pub(super) fn step<'a>(
    options: &Options,
    step: f64,
    gradient: &Strided<'_>,
    [weight, first, second]: [&mut StridedMut<'a>; 3],
    largest: Option<&mut StridedMut<'a>>,
    measure: bool,
    team: Team<'_>,
) -> UpdateNorms {
    let AdamWFactors { kept, step_size, correction } = AdamWFactors::new(options, step);
    let Options { betas: [beta1, beta2], eps, maximize, .. } = *options;
    let share1 = if maximize { beta1 - 1.0 } else { 1.0 - beta1 };
    let factors = [kept, step_size, correction, eps, share1, 1.0 - beta2, beta1, beta2];
    with_real!(weight.dtype, S => {
        let factors = factors.map(S::from_f64);
        match largest {
            None => {
                let rest = if measure { None } else {
                    for_each_tile(
                        team,
                        [gradient],
                        [&mut *weight, first, second],
                        #[inline(always)]
                        move |[g], [w, m, v]| descend(factors, g, w, m, v, None),
                    )
                };
                for_each_measured(
                    team,
                    measure,
                    rest.as_ref().map(|rest| gradient.within(rest)).as_ref().unwrap_or(gradient),
                    [weight, first, second],
                    #[inline(always)]
                    |g, [w, m, v]| descend(factors, g, w, m, v, None),
                )
            }
            Some(largest) => for_each_measured(
                team,
                measure,
                gradient,
                [weight, first, second, largest],
                #[inline(always)]
                |g, [w, m, v, largest]| descend(factors, g, w, m, v, Some(largest)),
            ),
        }
    })
}

#[inline(always)]
fn descend<S: Real>(
    [kept, step_size, correction, eps, share1, share2, beta1, beta2]: [S; 8],
    gradient: &[S],
    weight: &mut [S],
    first: &mut [S],
    second: &mut [S],
    largest: Option<&mut [S]>,
) {
    let accumulate = |g: S, m: &mut S, v: &mut S| {
        *m = beta1 * *m + share1 * g;
        *v = beta2 * *v + share2 * g * g;
    };
    let stepped = |w: S, m: S, v: S| kept * w - step_size * (m / (correction * v.root() + eps));
    let elements = weight.iter_mut().zip(gradient).zip(first.iter_mut().zip(second));
    if let Some(largest) = largest {
        for (((w, &g), (m, v)), most) in elements.zip(largest) {
            accumulate(g, m, v);
            *most = if *most > *v { *most } else { *v };
            *w = stepped(*w, *m, *most);
        }
    } else {
        for ((w, &g), (m, v)) in elements {
            accumulate(g, m, v);
            *w = stepped(*w, *m, *v);
        }
    }
}
