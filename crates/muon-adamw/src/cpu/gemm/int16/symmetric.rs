//! A symmetric matrix: its diagonal, and the rest as a lower triangle of squares.
//!
//! The diagonal is never rounded. It often dwarfs the rest of its row, and would take its bits.

use super::arch::{Vector, load, store};
use super::pack::{Line, Packed, Square};
use super::{KC, PANEL};
use crate::cpu::gemm::triangle;
use crate::cpu::scratch::{Buffer, bytes_for};

/// The floats in a square, and from one square of a row to the next.
pub(super) const SQUARE: usize = PANEL * PANEL;

#[derive(Clone, Copy)]
pub(super) struct Symmetric<'a> {
    pub squares: Buffer<'a, f32>,
    pub diagonal: Buffer<'a, f32>,
    /// Whole rows, without the diagonal.
    pub packed: Packed<'a>,
}

/// The factors of α·A·B + β·A + γ·I.
pub(super) type Factors = [f32; 3];

impl<'a> Symmetric<'a> {
    pub(super) fn scratch_bytes(side: usize) -> usize {
        let panels = side.div_ceil(PANEL);
        bytes_for::<f32>(triangle::count(panels) * SQUARE + panels * PANEL)
            + bytes_for::<Line>(Packed::lines_for(side, side))
    }

    #[inline(always)]
    pub(super) fn carve(scratch: &mut &'a mut [u8], side: usize) -> Self {
        let panels = side.div_ceil(PANEL);
        Self {
            squares: Buffer::carve(scratch, triangle::count(panels) * SQUARE),
            diagonal: Buffer::carve(scratch, panels * PANEL),
            packed: Packed {
                lines: Buffer::carve(scratch, Packed::lines_for(side, side)),
                rows: side,
                depth: side,
            },
        }
    }

    /// The square at `column` ≤ `row`.
    #[inline(always)]
    pub(super) fn square(self, row: usize, column: usize) -> Square {
        let start = (triangle::count(row) + column) * SQUARE;
        Square { start: self.squares.at(start..start + SQUARE), stride: PANEL }
    }

    #[inline(always)]
    pub(super) fn diagonal_of(self, panel: usize) -> *mut f32 {
        self.diagonal.at(panel * PANEL..(panel + 1) * PANEL)
    }

    /// Its squares and then its diagonal.
    ///
    /// # Safety
    /// The matrix must be finished and at rest.
    pub(super) unsafe fn parts(self) -> [&'a [f32]; 2] {
        let panels = self.packed.panels();
        // SAFETY: the caller's promise.
        unsafe {
            [
                self.squares.get(0..triangle::count(panels) * SQUARE),
                self.diagonal.get(0..panels * PANEL),
            ]
        }
    }

    /// Whether the square of an element off the diagonal exceeds `limit` times the product of the
    /// diagonal elements in its row and its column.
    ///
    /// # Safety
    /// The matrix must be finished and at rest.
    #[inline(always)]
    pub(super) unsafe fn has_correlation_above<V: Vector>(self, v: V, limit: f32) -> bool {
        let mut excess = v.splat(0.0);
        for row in 0..self.packed.panels() {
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

    /// Starts one square of α·A·B + β·A + γ·I with every term but the product of the packed parts.
    /// `self` may be an operand. Until `finish`, the new diagonal lies in the squares.
    ///
    /// # Safety
    /// Nothing else may touch this square of the three matrices, or write to their diagonals.
    #[inline(always)]
    pub(super) unsafe fn begin<V: Vector>(
        self,
        v: V,
        (row, column): (usize, usize),
        [a, b]: [Self; 2],
        [alpha, beta, gamma]: Factors,
    ) {
        let [target, a_rest, b_rest] = [self, a, b].map(|matrix| matrix.square(row, column).start);
        let (a_diagonal, b_diagonal) = (a.diagonal_of(row), b.diagonal_of(column));
        // SAFETY: offsets stay within one square and one panel's diagonal.
        unsafe {
            for lane in (0..PANEL).step_by(V::LANES) {
                let on_a = v.mul_add(load(b_diagonal.add(lane)), v.splat(alpha), v.splat(beta));
                for r in 0..PANEL {
                    let position = r * PANEL + lane;
                    let b_scaled = v.mul(load(b_rest.add(position)), v.splat(alpha));
                    let from_a = v.mul(load(a_rest.add(position)), on_a);
                    store(
                        target.add(position),
                        v.mul_add(v.splat(*a_diagonal.add(r)), b_scaled, from_a),
                    );
                }
            }
            for r in (0..PANEL).filter(|_| row == column) {
                *target.add(r * (PANEL + 1)) =
                    *a_diagonal.add(r) * (alpha * *b_diagonal.add(r) + beta) + gamma;
            }
        }
    }

    /// Packs one panel of freshly computed squares. The task that meets the diagonal first moves
    /// it out, and evens out the two halves of its square, which were both computed.
    ///
    /// # Safety
    /// Only other calls of `finish`, for other panels or blocks, may be using the matrix.
    #[inline(always)]
    pub(super) unsafe fn finish<V: Vector>(self, v: V, block: usize, panel: usize) {
        // SAFETY: no other task reads this panel's square on the diagonal; the rest are only read.
        unsafe {
            if panel * PANEL / KC == block {
                let (square, mut mirrored) = (self.square(panel, panel).start, [0.0; SQUARE]);
                v.transpose(square, PANEL, mirrored.as_mut_ptr());
                for position in (0..SQUARE).step_by(V::LANES) {
                    let both =
                        v.add(load(square.add(position)), load(mirrored.as_ptr().add(position)));
                    store(square.add(position), v.mul(both, v.splat(0.5)));
                }
                for r in 0..PANEL {
                    *self.diagonal_of(panel).add(r) = square.add(r * (PANEL + 1)).replace(0.0);
                }
            }
            self.pack(v, block, panel);
        }
    }

    /// Adds `shift`·I to one panel of a finished matrix. The shift takes the diagonal's place, and
    /// the diagonal is rounded with the rest of its row. The matrix then serves only to multiply X.
    ///
    /// # Safety
    /// Only other calls of `add_shift`, for other panels, may be using the matrix.
    #[inline(always)]
    pub(super) unsafe fn add_shift<V: Vector>(self, v: V, panel: usize, shift: f32) {
        // SAFETY: no other task reads this panel's square on the diagonal; the rest are only read.
        unsafe {
            for r in 0..PANEL {
                let element = self.square(panel, panel).start.add(r * (PANEL + 1));
                *element = self.diagonal_of(panel).add(r).replace(shift);
            }
            self.pack(v, panel * PANEL / KC, panel);
        }
    }

    #[inline(always)]
    unsafe fn pack<V: Vector>(self, v: V, block: usize, panel: usize) {
        let square = |k: usize| (self.square(k.max(panel), k.min(panel)), k < panel);
        // SAFETY: the callers' promise.
        unsafe { self.packed.pack(v, block, panel, square) };
    }
}

/// The trace of a product of two matrices, which are given by their [`Symmetric::parts`].
#[inline(always)]
pub(super) fn trace_of_product([a, a_diagonal]: [&[f32]; 2], [b, b_diagonal]: [&[f32]; 2]) -> f64 {
    let mut trace = dot(a_diagonal, b_diagonal);
    for row in 0..a_diagonal.len() / PANEL {
        let [start, last, end] = [0, row, row + 1].map(|at| (triangle::count(row) + at) * SQUARE);
        trace += 2.0 * dot(&a[start..last], &b[start..last]) + dot(&a[last..end], &b[last..end]);
    }
    trace
}

/// In [`PANEL`] chains, whatever the width of the vectors.
#[inline(always)]
fn dot(a: &[f32], b: &[f32]) -> f64 {
    let mut sums = [0.0; PANEL];
    for (a, b) in a.as_chunks::<PANEL>().0.iter().zip(b.as_chunks::<PANEL>().0) {
        (0..PANEL).for_each(|lane| sums[lane] += a[lane] * b[lane]);
    }
    sums.into_iter().map(f64::from).sum()
}
