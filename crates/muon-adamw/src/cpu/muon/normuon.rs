//! NorMuon (Li et al.): evens out the rows of an orthogonalised matrix and keeps its norm.

use std::ops::Range;

use crate::cpu::access::{Order, StridedMut};
use crate::cpu::gemm::Workspace;
use crate::cpu::parallel::{Team, chunk};
use crate::cpu::real::{Real, chained_squares, vectorized};
use crate::cpu::scratch::{Buffer, bytes_for};
use crate::geometry::Matrix;
use crate::options::Options;

/// Added to the root of a row's second moment.
pub const NORMUON_EPS: f64 = 1e-10;

/// A row is summed in this many interleaved chains in both orders, so that they round alike.
const CHAINS: usize = 8;

/// The scratch that [`normalize_rows`] needs, if the options ask for it.
pub(super) fn scratch_bytes(options: &Options, matrix: Matrix) -> usize {
    options.normuon_beta2.map_or(0, |_| bytes_for::<f64>(CHAINS * matrix.rows))
}

/// Updates `moment` and scales the rows of the matrix, which is `gain` times `x`. Returns
/// the factors of the rows.
pub(super) fn normalize_rows<'a, T: Real>(
    x: &mut Workspace<'_, T>,
    gain: f64,
    moment: &mut StridedMut<'_>,
    beta: f64,
    scratch: &'a mut [u8],
    team: Team<'_>,
) -> &'a [f64] {
    let ([rows, columns], sums) = (x.shape(), bytemuck::cast_slice_mut::<u8, f64>(scratch));
    sums.fill(0.0);
    let shared = Buffer::new(sums);
    for_each_piece(
        x,
        team,
        #[inline(always)]
        |piece, values| match piece {
            Piece::Row(row) => {
                for (chain, sum) in chained_squares::<T, CHAINS>(values).into_iter().enumerate() {
                    let at = chain * rows + row;
                    // SAFETY: only this task has this row.
                    unsafe { shared.at(at..at + 1).write(sum) };
                }
            }
            Piece::Column(column, some) => {
                let chain = column % CHAINS * rows;
                // SAFETY: only this task has these rows.
                let sums = unsafe { shared.get_mut(chain + some.start..chain + some.end) };
                sums.iter_mut().zip(values).for_each(|(sum, x)| *sum += x.cast::<f64>().powi(2));
            }
        },
    );

    // The first chain's sum of each row makes way for the row's factor.
    let (mut before, mut after) = (0.0, 0.0);
    for row in 0..rows {
        let squares: f64 = (0..CHAINS).map(|chain| sums[chain * rows + row]).sum();
        let mean_square = squares * gain * gain / columns as f64;
        let average = beta * moment.value(row, 0) + (1.0 - beta) * mean_square;
        moment.set_value(row, 0, average);
        let factor = 1.0 / (moment.value(row, 0).sqrt() + NORMUON_EPS);
        (before, after, sums[row]) = (before + squares, after + squares * factor * factor, factor);
    }
    let restore = (before / f64::max(after, f64::MIN_POSITIVE)).sqrt();
    let factors = &mut sums[..rows];
    factors.iter_mut().for_each(|factor| *factor *= restore);
    for_each_piece(
        x,
        team,
        #[inline(always)]
        |piece, values| match piece {
            Piece::Row(row) => {
                let factor = T::from_f64(factors[row]);
                values.iter_mut().for_each(|x| *x *= factor);
            }
            Piece::Column(_, some) => {
                values
                    .iter_mut()
                    .zip(&factors[some])
                    .for_each(|(x, &factor)| *x *= T::from_f64(factor));
            }
        },
    );
    factors
}

/// A part of the matrix that is contiguous in the workspace.
enum Piece {
    Row(usize),
    /// Some rows of one column.
    Column(usize, Range<usize>),
}

/// Covers the matrix with pieces. All pieces of a row go to one task, in order.
fn for_each_piece<T: Real>(
    x: &mut Workspace<'_, T>,
    team: Team<'_>,
    visit: impl Fn(Piece, &mut [T]) + Sync,
) {
    let ([rows, columns], ld, by_rows) = (x.shape(), x.ld, x.order == Order::RowMajor);
    let (data, per_task) = (Buffer::new(x.data), if by_rows { 32 } else { 512 });
    team.for_each(rows.div_ceil(per_task), |task| {
        let some = chunk(task, per_task, rows);
        vectorized(
            #[inline(always)]
            || {
                for at in if by_rows { some.clone() } else { 0..columns } {
                    let (piece, within) = match by_rows {
                        true => (Piece::Row(at), 0..columns),
                        false => (Piece::Column(at, some.clone()), some.clone()),
                    };
                    // SAFETY: tasks have disjoint rows.
                    visit(piece, unsafe {
                        data.get_mut(at * ld + within.start..at * ld + within.end)
                    });
                }
            },
        );
    });
}
