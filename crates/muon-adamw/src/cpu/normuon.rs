//! NorMuon (Li et al.): evens out the rows of an orthogonalised matrix and keeps its norm.

use std::ops::Range;

use super::lines::Orientation;
use super::plane::{Plane, span};
use super::real::{Real, sum_of_squares, vectorized};
use super::scratch::Buffer;
use super::team::Team;
use crate::geometry::Matrix;
use crate::view::{Element, ViewMut, with_element};

/// Added to the root of a row's second moment.
pub const NORMUON_EPS: f64 = 1e-10;

/// Updates `moment` and scales the rows of the plane, which times `gain` is the matrix.
pub(super) fn normalize_rows<T: Real>(
    matrix: Matrix,
    plane: Plane<'_, T>,
    gain: f64,
    moment: &ViewMut<'_>,
    beta: f64,
    team: Team<'_>,
) {
    let mut squares = vec![0.0; matrix.rows];
    let shared = Buffer::new(&mut squares);
    for_each_piece(
        plane,
        team,
        #[inline(always)]
        |rows, values| {
            // SAFETY: only this task has these rows.
            match unsafe { shared.get_mut(rows) } {
                [sum] => *sum += sum_of_squares(values),
                sums => {
                    sums.iter_mut().zip(values).for_each(|(sum, x)| *sum += x.cast::<f64>().powi(2))
                }
            }
        },
    );

    let factor = |(row, square): (usize, &f64)| {
        let mean_square = square * gain * gain / matrix.columns as f64;
        let offset = moment.layout().offset(matrix.parameter_row(row));
        with_element!(moment.dtype(), E => {
            // SAFETY: the job checked that there is an entry for each row, and this is ours.
            let entry = unsafe { &mut *moment.pointer::<E>().add(offset) };
            *entry = (beta * entry.cast::<f64>() + (1.0 - beta) * mean_square).cast();
            1.0 / (entry.cast::<f64>().sqrt() + NORMUON_EPS)
        })
    };
    let factors: Vec<f64> = squares.iter().enumerate().map(factor).collect();
    let after: f64 = squares.iter().zip(&factors).map(|(square, f)| square * f * f).sum();
    let restore = (squares.iter().sum::<f64>() / after.max(f64::MIN_POSITIVE)).sqrt();
    let factors: Vec<T> = factors.iter().map(|factor| T::from_f64(factor * restore)).collect();

    for_each_piece(
        plane,
        team,
        #[inline(always)]
        |rows, values| match &factors[rows] {
            &[factor] => values.iter_mut().for_each(|x| *x *= factor),
            factors => values.iter_mut().zip(factors).for_each(|(x, &factor)| *x *= factor),
        },
    );
}

/// Calls `visit(rows, values)` with either one whole row, or one value from each of several.
/// All calls for a row come from one task.
fn for_each_piece<T: Real>(
    plane: Plane<'_, T>,
    team: Team<'_>,
    visit: impl Fn(Range<usize>, &mut [T]) + Sync,
) {
    let extent = plane.extent;
    let by_rows = extent.orientation == Orientation::Rows;
    let (rows, per_task) = if by_rows { (extent.lines, 32) } else { (extent.length, 512) };
    team.for_each(rows.div_ceil(per_task), |task| {
        let rows = span(task, per_task, rows);
        vectorized(
            #[inline(always)]
            || {
                for line in if by_rows { rows.clone() } else { 0..extent.lines } {
                    let (rows, places) = match by_rows {
                        true => (line..line + 1, 0..extent.length),
                        false => (rows.clone(), rows.clone()),
                    };
                    // SAFETY: tasks have disjoint rows.
                    visit(rows, unsafe { plane.line(line, places) });
                }
            },
        );
    });
}
