//! The first and the last phase of a step alone, for matrices that another rank orthogonalises.
//! Both are elementwise, so they take any part of a parameter.

use std::ops::Range;

use super::job::expect;
use super::norms::{Meter, Total, Totals, UpdateNorms};
use super::real::{Real, vectorized};
use super::rules::{Descent, Momentum};
use super::spans::{self, for_each_span};
use super::threads::Threads;
use crate::options::{Dtype, Options};
use crate::tensor::{View, ViewMut};
use crate::{Result, state};

/// M ← μM + G, and writes the direction if there is a place for it.
pub fn accumulate(
    options: &Options,
    gradient: &View<'_>,
    momentum: &mut ViewMut<'_>,
    direction: Option<&mut ViewMut<'_>>,
    threads: &dyn Threads,
) -> Result<()> {
    let (shape, dtype) = (momentum.layout().shape(), momentum.dtype().widened());
    let direction = direction.as_deref();
    expect(state::MOMENTUM, momentum, &shape, &[dtype])?;
    expect("gradient", gradient, &shape, Dtype::ALL)?;
    direction.map(|view| expect("direction", view, &shape, &[dtype])).transpose()?;
    let accumulate =
        if dtype == Dtype::Float64 { accumulate_span::<f64> } else { accumulate_span::<f32> };
    // SAFETY: each span is given to one task, and the written views are borrowed exclusively.
    for_each_span(&[momentum.layout().elements()], threads, |_, span| unsafe {
        accumulate(options, gradient, momentum, direction, &span);
    });
    Ok(())
}

/// Decays the weight and subtracts `lr` times a finished update. Returns zeros unless `measure`.
pub fn apply(
    options: &Options,
    update: &View<'_>,
    weight: &mut ViewMut<'_>,
    measure: bool,
    threads: &dyn Threads,
) -> Result<UpdateNorms> {
    let (shape, dtype) = (weight.layout().shape(), weight.dtype().widened());
    expect("weight", weight, &shape, &[dtype])?;
    expect("update", update, &shape, Dtype::ALL)?;
    let apply = if dtype == Dtype::Float64 { apply_span::<f64> } else { apply_span::<f32> };
    let totals = Totals::new(usize::from(measure))?;
    // SAFETY: each span is given to one task, and the weight is borrowed exclusively.
    for_each_span(&[weight.layout().elements()], threads, |_, span| unsafe {
        apply(options, update, weight, totals.of(0), &span);
    });
    Ok(totals.iter().next().unwrap_or_default())
}

/// # Safety
/// The span must lie within the tensors, and nothing else may use it during the call.
unsafe fn accumulate_span<S: Real>(
    options: &Options,
    gradient: &View<'_>,
    momentum: &ViewMut<'_>,
    direction: Option<&ViewMut<'_>>,
    span: &Range<usize>,
) {
    let rule = Momentum::<S>::new(options, None);
    vectorized(
        #[inline(always)]
        // SAFETY: passed on from the caller.
        || unsafe {
            let (g, mut m) = (spans::read(gradient, span), spans::rewrite(momentum, span));
            match direction.map(|view| spans::rewrite::<S>(view, span)) {
                Some(mut x) => rule.accumulate(&mut x, &g, &mut m, &mut Default::default()),
                None => g.iter().zip(&mut *m).for_each(|(&g, m)| rule.advance(g, m)),
            }
        },
    );
}

/// # Safety
/// As for [`accumulate_span`].
unsafe fn apply_span<S: Real>(
    options: &Options,
    update: &View<'_>,
    weight: &ViewMut<'_>,
    total: Total<'_>,
    span: &Range<usize>,
) {
    let descent = Descent::<S>::new(options, 1.0);
    vectorized(
        #[inline(always)]
        // SAFETY: passed on from the caller.
        || unsafe {
            let update = spans::read::<S>(update, span);
            Meter::new(total).watch(
                &mut spans::rewrite(weight, span),
                #[inline(always)]
                |weights| descent.apply(weights, &update),
            );
        },
    );
}
