//! The first and the last phase of a step alone, for matrices that another rank orthogonalises.
//! Both are elementwise, so they take any part of a parameter.

use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use super::job::expect;
use super::lines::{Lines, Orientation, Placement};
use super::plane::span;
use super::real::{Real, vectorized};
use super::store::{Movement, descend, measured};
use super::team::share_out;
use super::threads::{Pool, Threads};
use crate::geometry::Matrix;
use crate::options::{Dtype, Options};
use crate::view::{View, ViewMut};
use crate::{Result, state};

const TASK_ELEMENTS: usize = 1 << 16;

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
    for_each_band(momentum, threads, |rows, columns| match dtype {
        Dtype::Float64 => load::<f64>(options, gradient, momentum, direction, rows, columns),
        _ => load::<f32>(options, gradient, momentum, direction, rows, columns),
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
) -> Result<Movement> {
    let (shape, dtype) = (weight.layout().shape(), weight.dtype().widened());
    expect("weight", weight, &shape, &[dtype])?;
    expect("update", update, &shape, Dtype::ALL)?;
    let total = Mutex::new(Movement::default());
    for_each_band(weight, threads, |rows, columns| {
        let moved = match dtype {
            Dtype::Float64 => store::<f64>(options, update, weight, measure, rows, columns),
            _ => store::<f32>(options, update, weight, measure, rows, columns),
        };
        *total.lock().unwrap_or_else(PoisonError::into_inner) += moved;
    });
    Ok(total.into_inner().unwrap_or_else(PoisonError::into_inner))
}

/// The tensor as one matrix, whose columns are its last axis.
fn matrix_of(view: &View<'_>) -> Matrix {
    let columns = view.layout().0.last().map_or(1, |axis| axis.size.max(1));
    Matrix::whole(view.layout().elements() / columns, columns)
}

fn rows_of<'a>(view: &'a View<'a>) -> Lines<'a> {
    Placement::new(view, false, matrix_of(view)).lines(Orientation::Rows)
}

/// Calls `task(rows, columns)` on disjoint bands of rows that cover the tensor.
fn for_each_band(
    view: &View<'_>,
    threads: &dyn Threads,
    task: impl Fn(Range<usize>, usize) + Sync,
) {
    let Matrix { rows, columns, .. } = matrix_of(view);
    let height = TASK_ELEMENTS.div_ceil(columns);
    let threads = if rows > height { threads } else { &Pool::new(1) };
    share_out(threads, vec![()], 1, |_, (), team| {
        team.for_each(rows.div_ceil(height), |band| task(span(band, height, rows), columns));
    });
}

fn load<S: Real>(
    options: &Options,
    gradient: &View<'_>,
    momentum: &ViewMut<'_>,
    direction: Option<&ViewMut<'_>>,
    rows: Range<usize>,
    columns: usize,
) {
    let lines = (rows_of(gradient), rows_of(momentum), direction.map(|view| rows_of(view)));
    let (mut gradient, mut momentum) =
        (lines.0.cursor::<S>(0..columns), lines.1.cursor(0..columns));
    let mut direction = lines.2.as_ref().map(|lines| lines.cursor::<S>(0..columns));
    let (mu, nesterov) = (S::from_f64(options.momentum), options.nesterov);
    let sign = S::from_f64(if options.maximize { -1.0 } else { 1.0 });
    vectorized(
        #[inline(always)]
        move || {
            for row in rows {
                // SAFETY: bands are disjoint, and the written views are borrowed exclusively.
                unsafe {
                    let gradient = gradient.read(row);
                    momentum.rewrite(
                        row,
                        true,
                        #[inline(always)]
                        |momentum: &mut [S]| {
                            momentum
                                .iter_mut()
                                .zip(gradient)
                                .for_each(|(m, &g)| *m = mu * *m + sign * g);
                            let Some(direction) = &mut direction else { return };
                            direction.rewrite(
                                row,
                                false,
                                #[inline(always)]
                                |direction| {
                                    for ((d, &m), &g) in
                                        direction.iter_mut().zip(&*momentum).zip(gradient)
                                    {
                                        *d = if nesterov { sign * g + mu * m } else { m };
                                    }
                                },
                            );
                        },
                    );
                }
            }
        },
    );
}

fn store<S: Real>(
    options: &Options,
    update: &View<'_>,
    weight: &ViewMut<'_>,
    measure: bool,
    rows: Range<usize>,
    columns: usize,
) -> Movement {
    let lines = (rows_of(update), rows_of(weight));
    let (mut update, mut weight) =
        (lines.0.cursor::<S>(0..columns), lines.1.cursor::<S>(0..columns));
    let (rate, kept) =
        (S::from_f64(options.lr), S::from_f64(1.0 - options.lr * options.weight_decay));
    let kept = [kept, if options.cautious_decay { S::from_f64(1.0) } else { kept }];
    let mut before = vec![S::ZERO; if measure { columns } else { 0 }];
    let mut moved = Movement::default();
    vectorized(
        #[inline(always)]
        || {
            for row in rows {
                // SAFETY: bands are disjoint, and the weight is borrowed exclusively.
                unsafe {
                    let update = update.read(row);
                    weight.rewrite(
                        row,
                        true,
                        #[inline(always)]
                        |weights| {
                            measured(
                                weights,
                                &mut before,
                                &mut moved,
                                #[inline(always)]
                                |weights| descend(weights, update, rate, kept),
                            );
                        },
                    );
                }
            }
        },
    );
    moved
}
