//! After Newton-Schulz: decays the weight and subtracts the update, or writes the update out.

use crate::cpu::access::{self, Strided, StridedMut};
use crate::cpu::norms::{UpdateNorms, for_each_measured};
use crate::cpu::parallel::Team;
use crate::cpu::real::{Real, with_real};
use crate::options::Options;
use crate::tensor::Element;

/// W ← kept·W − lr·`scale`·U, where `kept` depends on whether U and W agree in sign. The update is
/// read as type `U`.
pub(in crate::cpu) fn apply<U: Real>(
    options: &Options,
    scale: f64,
    update: &Strided<'_>,
    weight: &mut StridedMut<'_>,
    measure: bool,
    team: Team<'_>,
) -> UpdateNorms {
    let kept = 1.0 - options.lr * options.weight_decay;
    let factors = [options.lr * scale, kept, if options.cautious_decay { 1.0 } else { kept }];
    with_real!(weight.dtype, S => {
        let factors = factors.map(S::from_f64);
        for_each_measured::<U, S, 1>(
            team,
            measure,
            update,
            [weight],
            #[inline(always)]
            |update, [weights]| descend(factors, update, weights),
        )
    })
}

#[inline(always)]
fn descend<U: Real, S: Real>(
    [lr, kept_if_agreeing, kept_if_opposed]: [S; 3],
    u: &[U],
    w: &mut [S],
) {
    for (weight, update) in w.iter_mut().zip(u.iter().map(|update| update.cast::<S>())) {
        let kept = if update * *weight >= S::ZERO { kept_if_agreeing } else { kept_if_opposed };
        *weight = kept * *weight - lr * update;
    }
}

/// `output` ← `scale`·U.
pub(super) fn write(scale: f64, update: &Strided<'_>, output: &mut StridedMut<'_>, team: Team<'_>) {
    with_real!(output.dtype, S => {
        let scale = S::from_f64(scale);
        access::for_each::<S, S, 1, 1>(
            team,
            [update],
            [output.write_only()],
            #[inline(always)]
            move |[from], [to]| to.iter_mut().zip(from).for_each(|(to, from)| *to = scale * from),
        );
    });
}
