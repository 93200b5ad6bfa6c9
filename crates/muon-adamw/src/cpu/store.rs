//! The last phase: decays the weight and applies the plane to it, or writes the plane out.

use std::ops::AddAssign;
use std::sync::{Mutex, PoisonError};

use super::job::MuonJob;
use super::plane::Plane;
use super::real::{Real, sum_of_squares, vectorized};
use super::team::Team;
use crate::geometry::Matrix;
use crate::options::Dtype;

/// How far a step moved some weights.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Movement {
    /// ‖ΔW‖².
    pub change_squared: f64,
    /// ‖W‖² before the step.
    pub weight_squared: f64,
}

impl AddAssign for Movement {
    fn add_assign(&mut self, other: Self) {
        self.change_squared += other.change_squared;
        self.weight_squared += other.weight_squared;
    }
}

/// Stores one matrix, whose orthogonalised form is `gain` times the plane.
pub(super) fn store<T: Real>(
    job: &MuonJob<'_>,
    matrix: Matrix,
    plane: Plane<'_, T>,
    gain: f64,
    movement: Option<&Mutex<Movement>>,
    team: Team<'_>,
) {
    let scale = gain * job.options.lr_scale.factor(matrix.rows, matrix.columns);
    match job.output.dtype() {
        Dtype::Float64 => pass::<f64, T>(job, matrix, plane, scale, movement, team),
        _ => pass::<f32, T>(job, matrix, plane, scale, movement, team),
    }
}

fn pass<S: Real, T: Real>(
    job: &MuonJob<'_>,
    matrix: Matrix,
    plane: Plane<'_, T>,
    scale: f64,
    movement: Option<&Mutex<Movement>>,
    team: Team<'_>,
) {
    let options = job.options;
    let outputs = job.lines(&job.output, matrix, plane.extent.orientation);
    let (is_step, cautious) = (job.momentum.is_some(), options.cautious_decay);
    let rate = S::from_f64(if is_step { options.lr * scale } else { scale });
    let (kept, one) = (S::from_f64(1.0 - options.lr * options.weight_decay), S::from_f64(1.0));

    plane.for_each_patch(team, [&outputs], |lines, places| {
        let mut output = outputs.cursor::<S>(places.clone());
        let mut before = vec![S::ZERO; movement.map_or(0, |_| places.len())];
        let mut moved = Movement::default();
        vectorized(
            #[inline(always)]
            || {
                for line in lines {
                    // SAFETY: patches are disjoint and lie within the matrix, and matrices of a
                    // job are disjoint.
                    unsafe {
                        let update = &*plane.line(line, places.clone());
                        output.rewrite(
                            line,
                            is_step,
                            #[inline(always)]
                            |weights| match is_step {
                                true => measured(
                                    weights,
                                    &mut before,
                                    &mut moved,
                                    #[inline(always)]
                                    |weights| {
                                        descend(
                                            weights,
                                            update,
                                            rate,
                                            [kept, if cautious { one } else { kept }],
                                        )
                                    },
                                ),
                                false => scale_into(weights, update, rate),
                            },
                        );
                    }
                }
            },
        );
        if let Some(total) = movement {
            *total.lock().unwrap_or_else(PoisonError::into_inner) += moved;
        }
    });
}

#[inline(always)]
fn scale_into<S: Real, T: Real>(output: &mut [S], update: &[T], scale: S) {
    for (output, update) in output.iter_mut().zip(update) {
        *output = scale * update.cast::<S>();
    }
}

/// W ← kept·W − rate·U, where `kept` is chosen by whether U and W agree in sign.
#[inline(always)]
pub(super) fn descend<S: Real, T: Real>(
    weights: &mut [S],
    update: &[T],
    rate: S,
    [agreeing, opposed]: [S; 2],
) {
    for (weight, update) in weights.iter_mut().zip(update) {
        let update = update.cast::<S>();
        let kept = if update * *weight >= S::ZERO { agreeing } else { opposed };
        *weight = kept * *weight - rate * update;
    }
}

/// Runs `change`, and adds its effect to `moved` unless `before`, a buffer, is empty.
#[inline(always)]
pub(super) fn measured<S: Real>(
    weights: &mut [S],
    before: &mut [S],
    moved: &mut Movement,
    change: impl FnOnce(&mut [S]),
) {
    if !before.is_empty() {
        before.copy_from_slice(weights);
        moved.weight_squared += sum_of_squares(before);
    }
    change(weights);
    if !before.is_empty() {
        before.iter_mut().zip(weights).for_each(|(old, new)| *old = *new - *old);
        moved.change_squared += sum_of_squares(before);
    }
}
