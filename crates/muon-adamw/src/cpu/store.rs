//! The last phase: decays the weight and applies the plane to it, or writes the plane out.

use super::job::MuonJob;
use super::norms::{Meter, Total};
use super::plane::Plane;
use super::real::{Real, vectorized};
use super::rules::Descent;
use super::team::Team;
use crate::geometry::Matrix;
use crate::options::Dtype;

/// Stores one matrix, whose orthogonalised form is `gain` times the plane.
pub(super) fn store<T: Real>(
    job: &MuonJob<'_>,
    matrix: Matrix,
    plane: Plane<'_, T>,
    gain: f64,
    total: Total<'_>,
    team: Team<'_>,
) {
    let scale = gain * job.options.lr_scale.factor(matrix.rows, matrix.columns);
    match job.output.dtype() {
        Dtype::Float64 => pass::<f64, T>(job, matrix, plane, scale, total, team),
        _ => pass::<f32, T>(job, matrix, plane, scale, total, team),
    }
}

fn pass<S: Real, T: Real>(
    job: &MuonJob<'_>,
    matrix: Matrix,
    plane: Plane<'_, T>,
    scale: f64,
    total: Total<'_>,
    team: Team<'_>,
) {
    let outputs = job.lines(&job.output, matrix, plane.extent.orientation);
    let descent = job.momentum.is_some().then(|| Descent::<S>::new(job.options, scale));

    plane.for_each_patch(team, [&outputs], |lines, places| {
        let (mut output, mut meter) = (outputs.cursor::<S>(places.clone()), Meter::new(total));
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
                            descent.is_some(),
                            #[inline(always)]
                            |values| match descent {
                                Some(descent) => meter.watch(
                                    values,
                                    #[inline(always)]
                                    |weights| descent.apply(weights, update),
                                ),
                                None => scale_into(values, update, S::from_f64(scale)),
                            },
                        );
                    }
                }
            },
        );
    });
}

#[inline(always)]
fn scale_into<S: Real, T: Real>(output: &mut [S], update: &[T], scale: S) {
    for (output, update) in output.iter_mut().zip(update) {
        *output = scale * update.cast::<S>();
    }
}
