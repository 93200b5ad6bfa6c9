//! Reads and writes one matrix of a tensor as lines of numbers, whatever its type and strides.
//!
//! A contiguous line of the right type is used where it lies. Any other goes through a buffer.

use std::ops::Range;
use std::slice;

use super::real::{Real, prefetch};
use crate::geometry::Matrix;
use crate::tensor::{Axis, Element, Layout, View, convert, with_element};

/// Hardware does not prefetch across the gaps between lines this short, such as those of one head
/// of a weight stored (in, out).
const SHORT_LINE: usize = 256;
const LINES_AHEAD: usize = 8;

/// Which way the lines of a matrix run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Orientation {
    Rows,
    Columns,
}

/// Where the entries of one matrix lie in one tensor.
pub(super) struct Placement<'a> {
    view: &'a View<'a>,
    matrix: Matrix,
    /// The axes of the parameter's rows, and of its columns. If the two cannot be told apart,
    /// there are no row axes and the column axes address every element.
    rows: Option<Layout>,
    columns: Layout,
}

impl<'a> Placement<'a> {
    pub(super) fn new(view: &'a View<'a>, transposed: bool, matrix: Matrix) -> Self {
        let mut layout = view.layout().clone();
        if transposed {
            let rank = layout.0.len();
            layout.0.swap(rank - 2, rank - 1);
        }
        let (rows, columns) = match layout.split(matrix.columns) {
            Some((rows, columns)) => (Some(rows), columns),
            None => (None, layout.merged()),
        };
        Self { view, matrix, rows, columns }
    }

    /// The orientation whose lines are closest to contiguous.
    pub(super) fn best_orientation(&self) -> Orientation {
        let least =
            |axes: &Layout| axes.0.iter().map(|axis| axis.stride).min().unwrap_or(usize::MAX);
        match &self.rows {
            Some(rows) if self.matrix.rows > 1 && least(rows) < least(&self.columns) => {
                Orientation::Columns
            }
            _ => Orientation::Rows,
        }
    }

    fn offset(&self, row: usize, column: usize) -> usize {
        let row = self.matrix.parameter_row(row);
        match &self.rows {
            Some(rows) => rows.offset(row) + self.columns.offset(column),
            None => self.columns.offset(row * self.matrix.columns + column),
        }
    }

    /// The distances between neighbouring rows and between neighbouring columns, where constant.
    fn strides(&self) -> [Option<usize>; 2] {
        let Some(rows) = &self.rows else { return [None; 2] };
        let first = self.matrix.parameter_row(0);
        let between_rows = rows.0.last().map_or(Some(1), |axis| {
            let within_axis = first % axis.size + self.matrix.rows <= axis.size;
            (self.matrix.is_consecutive() && within_axis).then_some(axis.stride)
        });
        let between_columns = match self.columns.0[..] {
            [] => Some(1),
            [Axis { stride, .. }] => Some(stride),
            _ => None,
        };
        [between_rows, between_columns]
    }

    pub(super) fn lines(self, orientation: Orientation) -> Lines<'a> {
        let [between_rows, between_columns] = self.strides();
        let (between, within) = match orientation {
            Orientation::Rows => (between_rows, between_columns),
            Orientation::Columns => (between_columns, between_rows),
        };
        Lines { origin: self.offset(0, 0), placement: self, orientation, between, within }
    }
}

/// One matrix of one tensor, as lines.
pub(super) struct Lines<'a> {
    placement: Placement<'a>,
    orientation: Orientation,
    origin: usize,
    /// The distances between lines and within a line, where constant.
    between: Option<usize>,
    within: Option<usize>,
}

impl Lines<'_> {
    /// Whether lines of this length lie end to end, so that the first can be read on past its end.
    pub(super) fn lie_end_to_end(&self, length: usize) -> bool {
        self.within == Some(1) && self.between == Some(length)
    }

    fn offset(&self, line: usize, place: usize) -> usize {
        match self.orientation {
            Orientation::Rows => self.placement.offset(line, place),
            Orientation::Columns => self.placement.offset(place, line),
        }
    }

    /// Access to the same `places` of any line, as numbers of type `S`.
    pub(super) fn cursor<S: Real>(&self, places: Range<usize>) -> Cursor<'_, S> {
        let in_place = self.within == Some(1) && self.placement.view.dtype() == S::DTYPE;
        let buffer = if in_place { Vec::new() } else { vec![S::ZERO; places.len()] };
        let offsets = match self.within {
            Some(1) => Vec::new(),
            // These differ from line to line, so `Cursor::start` fills them in.
            _ if self.placement.rows.is_none() => vec![0; places.len()],
            _ => places
                .clone()
                .map(|place| self.offset(0, place).wrapping_sub(self.origin))
                .collect(),
        };
        Cursor { lines: self, places, offsets, buffer }
    }
}

pub(super) struct Cursor<'a, S> {
    lines: &'a Lines<'a>,
    places: Range<usize>,
    /// Of each place from the start of its line, wrapped around if it lies before it. Empty if the
    /// places are contiguous.
    offsets: Vec<usize>,
    /// Empty if lines are used where they lie.
    buffer: Vec<S>,
}

impl<S: Real> Cursor<'_, S> {
    /// The pointer that `offsets` count from, or without them the pointer to the first place.
    #[inline(always)]
    fn start<E: Element>(&mut self, line: usize) -> *mut E {
        let lines = self.lines;
        let start = if lines.placement.rows.is_none() {
            for (offset, place) in self.offsets.iter_mut().zip(self.places.clone()) {
                *offset = lines.offset(line, place);
            }
            0
        } else {
            lines.between.map_or_else(|| lines.offset(line, 0), |step| lines.origin + line * step)
        };
        let skipped = if self.offsets.is_empty() { self.places.start } else { 0 };
        let start = lines.placement.view.pointer::<E>().wrapping_add(start + skipped);
        if let (Some(step), 1..=SHORT_LINE) = (lines.between, self.places.len())
            && step > self.places.len()
        {
            prefetch(start.wrapping_add(LINES_AHEAD * step), self.places.len());
        }
        start
    }

    /// Fills the buffer from a line.
    ///
    /// # Safety
    /// As for [`Cursor::read`].
    #[inline(always)]
    unsafe fn gather<E: Element>(&mut self, line: usize) {
        let start = self.start::<E>(line);
        // SAFETY: each pointer is to an element of the view.
        unsafe {
            if self.offsets.is_empty() {
                convert(slice::from_raw_parts(start, self.buffer.len()), &mut self.buffer);
            }
            for (&offset, value) in self.offsets.iter().zip(&mut self.buffer) {
                *value = start.wrapping_add(offset).read().cast();
            }
        }
    }

    /// Writes the buffer to a line.
    ///
    /// # Safety
    /// As for [`Cursor::rewrite`].
    #[inline(always)]
    unsafe fn scatter<E: Element>(&mut self, line: usize) {
        let start = self.start::<E>(line);
        // SAFETY: each pointer is to an element of the view that only the caller uses.
        unsafe {
            if self.offsets.is_empty() {
                convert(&self.buffer, slice::from_raw_parts_mut(start, self.buffer.len()));
            }
            for (&offset, value) in self.offsets.iter().zip(&self.buffer) {
                start.wrapping_add(offset).write(value.cast());
            }
        }
    }

    /// # Safety
    /// The line and the places must lie within the matrix, and nothing else may write to them.
    #[inline(always)]
    pub(super) unsafe fn read(&mut self, line: usize) -> &[S] {
        if self.buffer.is_empty() {
            // SAFETY: the places are contiguous elements of the view.
            return unsafe { slice::from_raw_parts(self.start(line), self.places.len()) };
        }
        // SAFETY: passed on from the caller.
        with_element!(self.lines.placement.view.dtype(), E => unsafe { self.gather::<E>(line) });
        &self.buffer
    }

    /// Lets `change` rewrite the places of a line. It sees their old values only if `reads`.
    ///
    /// # Safety
    /// As for [`Cursor::read`]. The view must be writable, and nothing else may read these places.
    #[inline(always)]
    pub(super) unsafe fn rewrite(
        &mut self,
        line: usize,
        reads: bool,
        change: impl FnOnce(&mut [S]),
    ) {
        // SAFETY: the pointers are to elements of the view that only this call uses.
        unsafe {
            let in_place = self.buffer.is_empty();
            if reads && !in_place {
                self.read(line);
            }
            let start = if in_place { self.start(line) } else { self.buffer.as_mut_ptr() };
            change(slice::from_raw_parts_mut(start, self.places.len()));
            if !in_place {
                with_element!(self.lines.placement.view.dtype(), E => self.scatter::<E>(line));
            }
        }
    }
}
