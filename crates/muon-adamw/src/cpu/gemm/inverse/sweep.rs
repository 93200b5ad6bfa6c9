//! Inverts a positive definite matrix in one pass, with m³ operations.
//!
//! This is the sweep operator (Beaton) in Cholesky's form (Bientinesi, Gunter and van de Geijn). To
//! sweep a row of squares with pivot LLᵀ, take it out of A, put −I in the pivot's place, and call
//! L⁻¹ times it W. Then A ← A − WᵀW. Once every row is swept, A is minus its inverse. The updates
//! of a *block* of rows are delayed and made together, so that A is read once for all of them.

use std::array::from_fn;
use std::cmp::Ordering;
use std::ops::Range;
use std::slice::from_ref;

use super::kernels::{Cholesky, Registers, SIDE, Square, subtract_product, with_registers};
use crate::cpu::gemm::triangle;
use crate::cpu::parallel::{Team, chunk};
use crate::cpu::real::Real;
use crate::cpu::scratch::Buffer;

const MOST_ROWS_PER_BLOCK: usize = 8;
/// The side of the patch of A that a task updates, and the squares of W that one computes.
const SQUARES_PER_TASK: usize = 8;

/// `factors` is scratch of the size of `matrix`. No eigenvalue is below `least_eigenvalue`.
pub(super) fn negated_inverse<'a, T: Real>(
    matrix: Buffer<'a, Square<T>>,
    factors: Buffer<'a, Square<T>>,
    side: usize,
    least_eigenvalue: T,
    team: Team<'_>,
) {
    let rows = side.div_ceil(SIDE);
    let (height, tasks) =
        ((rows / 4).clamp(1, MOST_ROWS_PER_BLOCK), rows.div_ceil(SQUARES_PER_TASK));
    let (team, share) =
        (team.for_elements(side * side / 4), |task| chunk(task, SQUARES_PER_TASK, rows));
    let minus_one = &from_fn(|r| from_fn(|c| T::from_f64(if r == c { -1.0 } else { 0.0 })));
    for index in 0..rows.div_ceil(height) {
        let block = Block { matrix, factors, minus_one, side, rows: chunk(index, height, rows) };
        for row in block.rows.clone() {
            let pivot = with_registers(
                // SAFETY: no task is running.
                #[inline(always)]
                |registers| unsafe { block.pivot(registers, row, least_eigenvalue) },
            );
            team.for_each(tasks, |task| {
                with_registers(
                    // SAFETY: each task has its own columns.
                    #[inline(always)]
                    |registers| unsafe { block.solve(registers, &pivot, row, share(task)) },
                );
            });
        }
        team.for_each(triangle::count(tasks), |task| {
            let (down, across) = triangle::cell(task);
            with_registers(
                // SAFETY: each task has its own patch.
                #[inline(always)]
                |registers| unsafe { block.update(registers, share(down), share(across)) },
            );
        });
    }
}

struct Block<'a, T> {
    matrix: Buffer<'a, Square<T>>,
    /// The W of each of the block's rows, by column and then by row.
    factors: Buffer<'a, Square<T>>,
    minus_one: &'a Square<T>,
    side: usize,
    rows: Range<usize>,
}

impl<'a, T: Real> Block<'a, T> {
    /// # Safety
    /// Nothing else may touch this square of A while the result lives.
    #[inline(always)]
    unsafe fn square(&self, row: usize, column: usize) -> &'a mut Square<T> {
        let at = triangle::count(row) + column;
        // SAFETY: the caller's promise.
        unsafe { &mut self.matrix.get_mut(at..at + 1)[0] }
    }

    /// Where one column of the W of some rows lies.
    #[inline(always)]
    fn factor_range(&self, rows: Range<usize>, column: usize) -> Range<usize> {
        let at = |row: usize| column * self.rows.len() + (row - self.rows.start);
        at(rows.start)..at(rows.end)
    }

    /// Makes the delayed updates of the rows before `end` to one square of A. Those from before
    /// its row or column was taken out went with it.
    ///
    /// # Safety
    /// Nothing may be writing to the W of those rows.
    #[inline(always)]
    unsafe fn catch_up(
        &self,
        registers: Registers,
        square: &mut Square<T>,
        at: [usize; 2],
        end: usize,
    ) {
        let taken_out = |index: usize| if index < end { index } else { 0 };
        let rows = self.rows.start.max(taken_out(at[0])).max(taken_out(at[1]))..end;
        let (left, right) =
            (self.factor_range(rows.clone(), at[0]), self.factor_range(rows, at[1]));
        // SAFETY: the caller's promise.
        let (left, right) = unsafe { (self.factors.get(left), self.factors.get(right)) };
        subtract_product(registers, square, left, right);
    }

    /// Factors a row's square on the diagonal.
    ///
    /// # Safety
    /// Nothing else may be using the block.
    #[inline(always)]
    unsafe fn pivot(&self, registers: Registers, row: usize, least: T) -> Cholesky<T> {
        // SAFETY: the caller's promise.
        unsafe {
            let square = self.square(row, row);
            self.catch_up(registers, square, [row, row], row);
            Cholesky::new(square, chunk(row, SIDE, self.side).len(), least)
        }
    }

    /// Takes some squares of a row out of A, and makes their part of W.
    ///
    /// # Safety
    /// Only calls for other columns of this row may be using the block.
    #[inline(always)]
    unsafe fn solve(
        &self,
        registers: Registers,
        pivot: &Cholesky<T>,
        row: usize,
        columns: Range<usize>,
    ) {
        for column in columns {
            // SAFETY: these two squares are the caller's, and earlier rows' W is at rest.
            unsafe {
                let w = &mut self.factors.get_mut(self.factor_range(row..row + 1, column))[0];
                let square = self.square(row.max(column), row.min(column));
                *w = match column.cmp(&row) {
                    Ordering::Less => *square,
                    Ordering::Equal => *self.minus_one,
                    Ordering::Greater => [[T::ZERO; SIDE]; SIDE],
                };
                if column > row {
                    // Compilers transpose with gathers, which take longer than this product.
                    subtract_product(registers, w, from_ref(square), from_ref(self.minus_one));
                }
                if column != row {
                    self.catch_up(registers, w, [row, column], row);
                }
                *square = [[T::ZERO; SIDE]; SIDE];
                pivot.solve(w);
            }
        }
    }

    /// Makes all of the block's updates to a patch of A.
    ///
    /// # Safety
    /// Only calls for other patches may be using the block.
    #[inline(always)]
    unsafe fn update(&self, registers: Registers, rows: Range<usize>, columns: Range<usize>) {
        for row in rows {
            for column in columns.start..columns.end.min(row + 1) {
                // SAFETY: the square is the caller's, and W is at rest.
                unsafe {
                    self.catch_up(
                        registers,
                        self.square(row, column),
                        [row, column],
                        self.rows.end,
                    );
                }
            }
        }
    }
}
