//! A symmetric matrix: its diagonal, and the rest as a lower triangle of squares.
//!
//! The diagonal is never rounded. It often dwarfs the rest of its row, and would take its bits.
//! A product leaves it inside the squares, until [`Symmetric::extract_diagonal`].

use std::mem::MaybeUninit;
use std::ops::Range;

use super::PANEL;
use super::arch::{Vector, load, store, unrolled};
use super::pack::Square;
use crate::cpu::gemm::triangle;
use crate::cpu::scratch::{Buffer, bytes_for};

/// The floats in a square, and from one square of a row to the next.
pub(super) const SQUARE: usize = PANEL * PANEL;

#[derive(Clone, Copy)]
pub(super) struct Symmetric<'a> {
    pub squares: Buffer<'a, f32>,
    pub diagonal: Buffer<'a, f32>,
    pub panels: usize,
}

/// What α·A·B + β·A + γ·I is made of, and multiples of `N` more matrices that are added to it.
#[derive(Clone, Copy)]
pub(super) struct Terms<'a, const N: usize> {
    pub operands: [Symmetric<'a>; 2],
    /// α, β and γ.
    pub factors: [f32; 3],
    pub addends: [(Symmetric<'a>, f32); N],
}

impl<'a> Symmetric<'a> {
    pub(super) fn scratch_bytes(side: usize) -> usize {
        let panels = side.div_ceil(PANEL);
        bytes_for::<f32>(triangle::count(panels) * SQUARE + panels * PANEL)
    }

    #[inline(always)]
    pub(super) fn carve(scratch: &mut &'a mut [u8], side: usize) -> Self {
        let panels = side.div_ceil(PANEL);
        Self {
            squares: Buffer::carve(scratch, triangle::count(panels) * SQUARE),
            diagonal: Buffer::carve(scratch, panels * PANEL),
            panels,
        }
    }

    /// The first of some squares of one row, up to the diagonal.
    #[inline(always)]
    pub(super) fn squares(self, row: usize, columns: Range<usize>) -> Square {
        let [start, end] = [columns.start, columns.end].map(|at| triangle::count(row) + at);
        Square { start: self.squares.at(start * SQUARE..end * SQUARE), stride: PANEL }
    }

    /// The square at `column` ≤ `row`.
    #[inline(always)]
    pub(super) fn square(self, row: usize, column: usize) -> Square {
        self.squares(row, column..column + 1)
    }

    #[inline(always)]
    pub(super) fn diagonal_of(self, panel: usize) -> *mut f32 {
        self.diagonal.at(panel * PANEL..(panel + 1) * PANEL)
    }

    /// Its squares and then its diagonal.
    ///
    /// # Safety
    /// Nothing else may touch the matrix while the result lives.
    pub(super) unsafe fn parts(self) -> [&'a mut [f32]; 2] {
        // SAFETY: the caller's promise.
        unsafe { [self.squares.all_mut(), self.diagonal.all_mut()] }
    }

    /// Whether the square of an element off the diagonal exceeds `limit` times the product of the
    /// diagonal elements in its row and its column.
    ///
    /// # Safety
    /// The matrix must be at rest.
    #[inline(always)]
    pub(super) unsafe fn has_correlation_above<V: Vector>(self, v: V, limit: f32) -> bool {
        let mut excess = v.splat(0.0);
        for row in 0..self.panels {
            for column in 0..=row {
                let square = self.square(row, column).start;
                let (down, across) = (self.diagonal_of(row), self.diagonal_of(column));
                for at in (0..SQUARE).step_by(V::LANES) {
                    // SAFETY: offsets stay within one square and two panels' diagonals.
                    let (element, first, second) = unsafe {
                        (load(square.add(at)), *down.add(at / PANEL), load(across.add(at % PANEL)))
                    };
                    let bound = v.mul(v.splat(-limit * first), second);
                    excess = v.max(v.add(v.mul(element, element), bound), excess);
                }
            }
        }
        bytemuck::cast_slice::<_, f32>(&[excess]).iter().any(|&most| most > 0.0)
    }

    /// Starts one square with every term but the product of the packed parts. `self` may be a term.
    ///
    /// # Safety
    /// Nothing else may touch this square of the matrices, or write to their diagonals.
    #[inline(always)]
    pub(super) unsafe fn begin<V: Vector, const N: usize>(
        self,
        v: V,
        (row, column): (usize, usize),
        &Terms { operands: [a, b], factors: [alpha, beta, gamma], addends }: &Terms<'_, N>,
    ) {
        let start = |matrix: Symmetric<'_>| matrix.square(row, column).start;
        let (target, a_rest, b_rest) = (start(self), start(a), start(b));
        let others = addends.map(
            #[inline(always)]
            |(matrix, factor)| (start(matrix), factor),
        );
        let (a_diagonal, b_diagonal) = (a.diagonal_of(row), b.diagonal_of(column));
        // SAFETY: offsets stay within one square and one panel's diagonal.
        unsafe {
            for lane in (0..PANEL).step_by(V::LANES) {
                let on_a = v.mul_add(load(b_diagonal.add(lane)), v.splat(alpha), v.splat(beta));
                unrolled!(r in 0..PANEL, of [0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15] => {
                    let at = r * PANEL + lane;
                    let b_scaled = v.mul(load(b_rest.add(at)), v.splat(alpha));
                    let from_a = v.mul(load(a_rest.add(at)), on_a);
                    let mut sum = v.mul_add(v.splat(*a_diagonal.add(r)), b_scaled, from_a);
                    for (other, factor) in others {
                        sum = v.mul_add(load(other.add(at)), v.splat(factor), sum);
                    }
                    store(target.add(at), sum);
                });
            }
            for r in 0..if row == column { PANEL } else { 0 } {
                let mut sum = *a_diagonal.add(r) * (alpha * *b_diagonal.add(r) + beta) + gamma;
                for (other, factor) in addends {
                    sum += factor * *other.diagonal_of(row).add(r);
                }
                *target.add(r * (PANEL + 1)) = sum;
            }
        }
    }

    /// The trace of a matrix whose diagonal is still inside its squares.
    ///
    /// # Safety
    /// The matrix must be at rest.
    pub(super) unsafe fn trace_of_squares(self) -> f64 {
        let of_panel = |panel: usize| {
            let square = self.square(panel, panel).start;
            // SAFETY: the elements lie within the square.
            (0..PANEL).map(|r| f64::from(unsafe { *square.add(r * (PANEL + 1)) })).sum::<f64>()
        };
        (0..self.panels).map(of_panel).sum()
    }

    /// Moves the diagonal out of its squares, and evens out their halves, which were both computed.
    ///
    /// # Safety
    /// Nothing else may touch the matrix.
    #[inline(always)]
    pub(super) unsafe fn extract_diagonal<V: Vector>(self, v: V) {
        let mut room = MaybeUninit::<[V::Float; SQUARE / 8]>::uninit();
        let mirrored = room.as_mut_ptr().cast::<f32>();
        for panel in 0..self.panels {
            let (square, diagonal) = (self.square(panel, panel).start, self.diagonal_of(panel));
            // SAFETY: offsets stay within one square and one panel's diagonal.
            unsafe {
                v.transpose(square, PANEL, mirrored);
                (0..PANEL).for_each(|r| *diagonal.add(r) = *square.add(r * (PANEL + 1)));
                for at in (0..SQUARE).step_by(V::LANES) {
                    let both = v.add(load(square.add(at)), load(mirrored.add(at)));
                    store(square.add(at), v.mul(both, load(HALF_OFF_DIAGONAL.as_ptr().add(at))));
                }
            }
        }
    }
}

static HALF_OFF_DIAGONAL: [f32; SQUARE] = {
    let (mut factors, mut at) = ([0.5; SQUARE], 0);
    while at < SQUARE {
        factors[at] = 0.0;
        at += PANEL + 1;
    }
    factors
};

/// Writes the diagonal of the product of two matrices, which are given by their
/// [`Symmetric::parts`]. The order of the sums does not depend on the width of the vectors.
#[inline(always)]
pub(super) fn diagonal_of_product(
    [a, a_diagonal]: [&mut [f32]; 2],
    [b, b_diagonal]: [&mut [f32]; 2],
    result: &mut [f32],
) {
    result.iter_mut().zip(a_diagonal.iter().zip(b_diagonal)).for_each(|(to, (a, b))| *to = a * *b);
    let result = result.as_chunks_mut::<PANEL>().0;
    let mut squares = a.as_chunks::<SQUARE>().0.iter().zip(b.as_chunks::<SQUARE>().0);
    for row in 0..result.len() {
        // A square counts for its columns, and below the diagonal also for its rows.
        let mut for_rows = [0.0; SQUARE];
        for (column, (a, b)) in (0..=row).zip(&mut squares) {
            let mut for_columns = [0.0; PANEL];
            for (a, b) in a.as_chunks::<PANEL>().0.iter().zip(b.as_chunks::<PANEL>().0) {
                (0..PANEL).for_each(|at| for_columns[at] += a[at] * b[at]);
            }
            (0..PANEL).for_each(|at| result[column][at] += for_columns[at]);
            if column < row {
                (0..SQUARE).for_each(|at| for_rows[at] += a[at] * b[at]);
            }
        }
        for (sum, terms) in result[row].iter_mut().zip(for_rows.as_chunks::<PANEL>().0) {
            *sum += terms.iter().sum::<f32>();
        }
    }
}
