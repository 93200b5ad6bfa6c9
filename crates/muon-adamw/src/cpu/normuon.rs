//! NorMuon (Li et al.): evens out the rows of an orthogonalised matrix and keeps its norm.

use std::ops::Range;

use super::lines::Orientation;
use super::plane::{Plane, span};
use super::real::{Real, chained_squares, vectorized};
use super::scratch::Buffer;
use super::team::Team;
use crate::geometry::Matrix;
use crate::tensor::{Element, ViewMut, with_element};

/// Added to the root of a row's second moment.
pub const NORMUON_EPS: f64 = 1e-10;

/// A row is summed in this many interleaved chains in both orientations, so they round alike.
const CHAINS: usize = 8;

/// Updates `moment` and scales the rows of the plane, which times `gain` is the matrix.
pub(super) fn normalize_rows<T: Real>(
    matrix: Matrix,
    plane: Plane<'_, T>,
    gain: f64,
    moment: &ViewMut<'_>,
    beta: f64,
    team: Team<'_>,
) {
    let mut partial_sums = vec![0.0; CHAINS * matrix.rows];
    let shared = Buffer::new(&mut partial_sums);
    for_each_piece(
        plane,
        team,
        #[inline(always)]
        |piece, values| match piece {
            Piece::Row(row) => {
                for (chain, sum) in chained_squares::<T, CHAINS>(values).into_iter().enumerate() {
                    let place = chain * matrix.rows + row;
                    // SAFETY: only this task has this row.
                    unsafe { shared.at(place..place + 1).write(sum) };
                }
            }
            Piece::Column(column, rows) => {
                let chain = column % CHAINS * matrix.rows;
                // SAFETY: only this task has these rows.
                let sums = unsafe { shared.get_mut(chain + rows.start..chain + rows.end) };
                sums.iter_mut().zip(values).for_each(|(sum, x)| *sum += x.cast::<f64>().powi(2));
            }
        },
    );
    let row_sum = |row: usize| partial_sums[row..].iter().step_by(matrix.rows).sum();
    let squares: Vec<f64> = (0..matrix.rows).map(row_sum).collect();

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
        |piece, values| match piece {
            Piece::Row(row) => {
                let factor = factors[row];
                values.iter_mut().for_each(|x| *x *= factor);
            }
            Piece::Column(_, rows) => {
                values.iter_mut().zip(&factors[rows]).for_each(|(x, &factor)| *x *= factor);
            }
        },
    );
}

/// A contiguous stretch of the plane.
enum Piece {
    Row(usize),
    /// Some rows of one column.
    Column(usize, Range<usize>),
}

/// Covers the plane with pieces. All pieces of a row go to one task, in order.
fn for_each_piece<T: Real>(
    plane: Plane<'_, T>,
    team: Team<'_>,
    visit: impl Fn(Piece, &mut [T]) + Sync,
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
                    let (piece, places) = match by_rows {
                        true => (Piece::Row(line), 0..extent.length),
                        false => (Piece::Column(line, rows.clone()), rows.clone()),
                    };
                    // SAFETY: tasks have disjoint rows.
                    visit(piece, unsafe { plane.line(line, places) });
                }
            },
        );
    });
}
