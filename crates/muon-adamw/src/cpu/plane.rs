//! The working copy X of one matrix. Its lines run the way the weight's memory does, so loading
//! and storing never transpose.

use std::ops::Range;

use super::lines::{Lines, Orientation};
use super::real::Real;
use super::scratch::Buffer;
use super::team::Team;
use crate::geometry::Matrix;

const TASK_ELEMENTS: usize = 1 << 15;
/// Short enough that the buffers of a strided line stay in L1.
const MOST_PLACES: usize = 1024;

/// The size of a plane and of its padding.
#[derive(Clone, Copy, Debug)]
pub(super) struct Extent {
    pub orientation: Orientation,
    pub lines: usize,
    pub length: usize,
    pub padded_lines: usize,
    pub stride: usize,
    /// Whether the lines are the short side, whose Gram matrix is taken. Rows win a tie.
    pub wide: bool,
}

impl Extent {
    /// Pads both sides to multiples of `multiple`.
    pub(super) fn new(matrix: Matrix, orientation: Orientation, multiple: usize) -> Self {
        let by_rows = orientation == Orientation::Rows;
        let Matrix { rows, columns, .. } = matrix;
        let (lines, length) = if by_rows { (rows, columns) } else { (columns, rows) };
        let padded = length.next_multiple_of(multiple);
        // Lines a multiple of 512 bytes apart would compete for a few cache sets.
        let stride = if padded.is_multiple_of(128) { padded + 16 } else { padded };
        let padded_lines = lines.next_multiple_of(multiple);
        Self {
            orientation,
            lines,
            length,
            padded_lines,
            stride,
            wide: by_rows == (rows <= columns),
        }
    }

    pub(super) fn elements(self) -> usize {
        self.padded_lines * self.stride
    }

    /// The elements of a plane that serves either orientation.
    pub(super) fn most_elements(matrix: Matrix, multiple: usize) -> usize {
        let elements = |orientation| Self::new(matrix, orientation, multiple).elements();
        elements(Orientation::Rows).max(elements(Orientation::Columns))
    }
}

#[derive(Clone, Copy)]
pub(super) struct Plane<'a, T> {
    pub data: Buffer<'a, T>,
    pub extent: Extent,
}

impl<'a, T: Real> Plane<'a, T> {
    /// # Safety
    /// Nothing else may touch these places while the result lives.
    #[inline(always)]
    pub(super) unsafe fn line(self, line: usize, places: Range<usize>) -> &'a mut [T] {
        let start = line * self.extent.stride;
        // SAFETY: the caller's promise.
        unsafe { self.data.get_mut(start + places.start..start + places.end) }
    }

    /// Zeroes the padding.
    ///
    /// # Safety
    /// No task may be using the plane.
    pub(super) unsafe fn clear_padding(self, multiple: usize) {
        let Extent { lines, length, padded_lines, .. } = self.extent;
        let padded = length.next_multiple_of(multiple);
        for line in if padded == length { lines } else { 0 }..padded_lines {
            let first = if line < lines { length } else { 0 };
            // SAFETY: the caller's promise.
            unsafe { self.line(line, first..padded) }.fill(T::ZERO);
        }
    }

    /// Covers the plane with disjoint patches, and calls `task(lines, places)` on each. Where the
    /// plane and all `tensors` are one stretch of memory, it is treated as one long line.
    pub(super) fn for_each_patch<'b>(
        self,
        team: Team<'_>,
        tensors: impl IntoIterator<Item = &'b Lines<'b>>,
        task: impl Fn(Range<usize>, Range<usize>) + Sync,
    ) {
        let Extent { lines, length, stride, .. } = self.extent;
        let joined = stride == length && tensors.into_iter().all(|t| t.lie_end_to_end(length));
        let (lines, length, most_places) = match joined {
            true => (1, lines * length, 8 * MOST_PLACES),
            false => (lines, length, MOST_PLACES),
        };
        let across = length.div_ceil(most_places);
        let width = length.div_ceil(across).next_multiple_of(16);
        let height = (TASK_ELEMENTS / width).min(lines.div_ceil(team.recruit(lines)));
        let across = length.div_ceil(width);
        team.for_each(lines.div_ceil(height) * across, |patch| {
            task(span(patch / across, height, lines), span(patch % across, width, length));
        });
    }
}

/// The `index`-th stretch of `size` within `0..total`.
#[inline(always)]
pub(super) fn span(index: usize, size: usize, total: usize) -> Range<usize> {
    index * size..total.min((index + 1) * size)
}
