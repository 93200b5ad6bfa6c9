//! The working copy X of one matrix. It has the order of the weight's memory, so loading and
//! storing never transpose.

use crate::cpu::access::{Order, StridedMut};
use crate::cpu::real::Real;
use crate::cpu::scratch::{bytes_for, carve};

/// `rows` and `columns` are those in memory, so a column-major matrix has them swapped.
pub(in crate::cpu) struct Workspace<'a, T> {
    pub data: &'a mut [T],
    pub order: Order,
    pub rows: usize,
    pub columns: usize,
    /// The leading dimension.
    pub ld: usize,
}

fn padded_ld(columns: usize, padding: usize) -> usize {
    let padded = columns.next_multiple_of(padding);
    // Rows a multiple of 512 bytes apart would compete for a few cache sets.
    if padded.is_multiple_of(128) { padded + 16 } else { padded }
}

/// The elements that serve a matrix in either order.
fn capacity([rows, columns]: [usize; 2], padding: usize) -> usize {
    let elements =
        |rows: usize, columns| rows.next_multiple_of(padding) * padded_ld(columns, padding);
    elements(rows, columns).max(elements(columns, rows))
}

impl<'a, T: Real> Workspace<'a, T> {
    /// The scratch for a matrix whose sides are padded to multiples of `padding`.
    pub fn bytes(shape: [usize; 2], padding: usize) -> usize {
        bytes_for::<T>(capacity(shape, padding))
    }

    #[inline(always)]
    pub fn carve(
        scratch: &mut &'a mut [u8],
        shape: [usize; 2],
        order: Order,
        padding: usize,
    ) -> Self {
        Self::new(carve(scratch, capacity(shape, padding)), shape, order, padding)
    }

    /// Rows shorter than `padding` lie end to end, so that they are loaded and stored as one.
    #[inline(always)]
    pub(super) fn new(data: &'a mut [T], shape: [usize; 2], order: Order, padding: usize) -> Self {
        let [rows, columns] = order.arrange(shape);
        let ld = if columns < padding { columns } else { padded_ld(columns, padding) };
        Self { data, order, rows, columns, ld }
    }

    /// The shape of the matrix.
    pub fn shape(&self) -> [usize; 2] {
        self.order.arrange([self.rows, self.columns])
    }

    /// Whether the rows in memory are the short side, whose Gram matrix is taken. The matrix's own
    /// rows win a tie.
    pub(super) fn is_wide(&self) -> bool {
        self.rows < self.columns || (self.rows == self.columns && self.order == Order::RowMajor)
    }

    #[inline(always)]
    pub fn strided(&mut self) -> StridedMut<'_> {
        StridedMut::of_slice(self.data, [self.rows, self.columns], self.ld)
    }
}
