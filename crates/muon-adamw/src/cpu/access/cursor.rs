//! Reads and writes the rows of one patch of one matrix. A contiguous row of the right type is
//! used where it lies. Any other goes through a buffer on the stack.

use std::mem::MaybeUninit;
use std::ops::Range;
use std::slice::{from_raw_parts, from_raw_parts_mut};

use super::Strided;
use super::encoded::{Line, Run, Spacing};
use crate::cpu::parallel::chunk;
use crate::cpu::real::{prefetch, vectorized};
use crate::tensor::{Element, convert, with_element};

/// The most columns of a patch that needs buffers: few enough that the buffers stay in the L1 cache.
pub(super) const MAX_WIDTH: usize = 1024;
/// Hardware does not prefetch across the gaps between rows this short, such as those of one head
/// of a weight stored (in, out).
const SHORT_ROW: usize = 256;
const ROWS_AHEAD: usize = 8;

pub(super) struct Patch {
    pub rows: Range<usize>,
    pub columns: Range<usize>,
    /// Contiguous matrices are read as rows of any width. This is then their element count.
    pub flattened: Option<usize>,
}

impl Patch {
    #[inline(always)]
    pub(super) fn width(&self, row: usize) -> usize {
        let width = self.columns.len();
        self.flattened.map_or(width, |total| chunk(row, width, total).len())
    }
}

/// Stack memory for the buffer and the offsets of a cursor.
type Room<S> = ([MaybeUninit<S>; MAX_WIDTH], [MaybeUninit<usize>; MAX_WIDTH]);
pub(super) type Staging<S, const N: usize> = MaybeUninit<[Room<S>; N]>;

#[inline(always)]
pub(super) fn zeroed<T: bytemuck::Pod>(room: &mut [MaybeUninit<T>], count: usize) -> &mut [T] {
    room[..count].fill(MaybeUninit::zeroed());
    // SAFETY: that many are now zeros, which are valid values.
    unsafe { from_raw_parts_mut(room.as_mut_ptr().cast(), count) }
}

/// Gives rows as numbers of type `S`.
pub(super) struct Cursor<'a, S> {
    matrix: &'a Strided<'a>,
    patch: &'a Patch,
    /// The leading dimension, if it is constant.
    ld: Option<usize>,
    /// Row 0 and the leading dimension, if those alone lead to each row. Short rows gain from it.
    direct: Option<(*mut S, usize)>,
    /// How many elements of a later row to prefetch.
    prefetched: usize,
    /// The rows that are in the buffer. Short ones that follow one another are copied together.
    held: Range<usize>,
    /// The offset of the first of them, or of the current row.
    start: usize,
    /// Of each column from `start`, wrapped around if it lies before it. Empty if contiguous.
    offsets: &'a mut [usize],
    /// Empty if rows are used where they lie.
    buffer: &'a mut [S],
}

impl<'a, S: Element> Cursor<'a, S> {
    #[inline(always)]
    pub(super) fn all<const N: usize>(
        matrices: [&'a Strided<'a>; N],
        patch: &'a Patch,
        room: &'a mut Staging<S, N>,
    ) -> [Self; N] {
        let room = room.as_mut_ptr();
        std::array::from_fn(
            #[inline(always)]
            // SAFETY: each cursor takes its own room, which needs no initial value.
            |at| Self::new(matrices[at], patch, unsafe { &mut (*room)[at] }),
        )
    }

    #[inline(always)]
    fn new(matrix: &'a Strided<'a>, patch: &'a Patch, room: &'a mut Room<S>) -> Self {
        let (columns, width) = (&patch.columns, patch.columns.len());
        let offsets = zeroed(&mut room.1, if matrix.strides[1] == Some(1) { 0 } else { width });
        let is_in_place = offsets.is_empty() && matrix.dtype == S::DTYPE;
        let ld = if patch.flattened.is_some() { Some(width) } else { matrix.strides[0] };
        let rows_held = match is_in_place {
            true => 0,
            false if patch.rows.len() > 1 && ld == Some(width) && matrix.is_contiguous() => {
                (MAX_WIDTH / width).min(patch.rows.len())
            }
            false => 1,
        };
        let buffer = zeroed(&mut room.0, rows_held * width);
        let first = matrix.data.cast::<S>().wrapping_add(matrix.origin + columns.start);
        let direct = ld.filter(|_| is_in_place).map(|ld| (first, ld));
        let has_gaps = ld > Some(width) && matrix.source.is_some();
        let prefetched = if has_gaps && width <= SHORT_ROW { width } else { 0 };
        let mut cursor =
            Self { matrix, patch, ld, direct, prefetched, held: 0..0, start: 0, offsets, buffer };
        if !cursor.offsets.is_empty() {
            cursor.find_offsets(0);
        }
        cursor
    }

    fn find_offsets(&mut self, row: usize) {
        let start = self.matrix.offset(row, 0);
        for (offset, column) in self.offsets.iter_mut().zip(self.patch.columns.clone()) {
            *offset = self.matrix.offset(row, column).wrapping_sub(start);
        }
    }

    /// Moves to a row, and points to its numbers.
    ///
    /// # Safety
    /// The patch's rows must come in order. Nothing else may write to them.
    #[inline(always)]
    pub(super) unsafe fn load(&mut self, row: usize) -> *mut S {
        if let Some((first, ld)) = self.direct {
            prefetch(first.wrapping_add((row + ROWS_AHEAD) * ld), self.prefetched);
            return first.wrapping_add(row * ld);
        }
        let (matrix, columns) = (self.matrix, &self.patch.columns);
        if self.held.contains(&row) {
            return self.buffer.as_mut_ptr().wrapping_add((row - self.held.start) * columns.len());
        }
        self.start = self.ld.map_or_else(|| matrix.offset(row, 0), |ld| matrix.origin + row * ld);
        if self.buffer.is_empty() {
            return self.pointer(columns.start);
        }
        self.held = row..self.patch.rows.end.min(row + self.buffer.len() / columns.len());
        if matrix.source.as_ref().is_some_and(|source| source.row_axes.is_none()) {
            self.find_offsets(row);
        }
        if matrix.is_read {
            // SAFETY: the caller's promise.
            unsafe { self.copy::<false>() };
        }
        self.buffer.as_mut_ptr()
    }

    /// Writes back the row that was loaded, with the last of the rows that are held.
    ///
    /// # Safety
    /// As for [`Cursor::load`]. The matrix must be writable, and nothing else may read the row.
    #[inline(always)]
    pub(super) unsafe fn store(&mut self, row: usize) {
        if self.held.end == row + 1 {
            // SAFETY: the caller's promise.
            unsafe { self.copy::<true>() };
        }
    }

    /// Points `skipped` elements into the current row, and prefetches a later row.
    #[inline(always)]
    fn pointer<E>(&self, skipped: usize) -> *mut E {
        let pointer = self.matrix.data.cast::<E>().wrapping_add(self.start + skipped);
        prefetch(pointer.wrapping_add(ROWS_AHEAD * self.ld.unwrap_or(0)), self.prefetched);
        pointer
    }

    /// Copies between the buffer and the rows that it holds.
    ///
    /// # Safety
    /// As for [`Cursor::store`] if `TO_MATRIX`, and else as for [`Cursor::load`].
    #[inline(never)]
    unsafe fn copy<const TO_MATRIX: bool>(&mut self) {
        let (columns, last) = (&self.patch.columns, self.held.end - 1);
        let width = (last - self.held.start) * columns.len() + self.patch.width(last);
        let skipped = if self.offsets.is_empty() { columns.start } else { 0 };
        if let Some((encoding, other)) = self.matrix.encoding.zip(self.matrix.companion()) {
            let spacing = match self.offsets.is_empty() {
                true => Spacing::Even(1),
                false => Spacing::Listed(self.offsets),
            };
            let own =
                Line { data: self.matrix.data, start: self.start + skipped, count: width, spacing };
            let first = [self.held.start, columns.start];
            let (start, spacing) = match other.strides[1] {
                _ if self.patch.flattened.is_some() => {
                    (other.origin + self.held.start * columns.len(), spacing)
                }
                Some(stride) => (other.offset(first[0], first[1]), Spacing::Even(stride)),
                None if other.is_spaced_like(self.matrix) => (own.start, spacing),
                None => (0, Spacing::Computed(&other, first)),
            };
            let companion = Line { data: other.data, start, count: width, spacing };
            let run = Run { scheme: &encoding.scheme, dtype: self.matrix.dtype, own, companion };
            let values = bytemuck::cast_slice_mut(&mut self.buffer[..width]);
            // SAFETY: the caller's promise. Both lines are the rows that are held.
            return unsafe { if TO_MATRIX { run.encode(values) } else { run.decode(values) } };
        }
        vectorized(
            #[inline(always)]
            // SAFETY: each pointer is to an element of the row.
            || unsafe {
                with_element!(self.matrix.dtype, E => {
                    let (start, buffer) = (self.pointer::<E>(skipped), &mut self.buffer[..width]);
                    let each = self.offsets.iter().map(|&offset| start.wrapping_add(offset));
                    match (self.offsets.is_empty(), TO_MATRIX) {
                        (true, true) => convert(buffer, from_raw_parts_mut(start, width)),
                        (true, false) => convert(from_raw_parts(start, width), buffer),
                        (false, true) => each.zip(buffer).for_each(|(to, x)| *to = x.cast()),
                        (false, false) => each.zip(buffer).for_each(|(x, to)| *to = (*x).cast()),
                    }
                })
            },
        );
    }
}
