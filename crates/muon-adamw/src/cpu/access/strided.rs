//! Where the elements of one matrix lie.

use std::ops::{Deref, Range};

use super::encoded::{Encoding, Scheme};
use crate::cpu::real::with_real;
use crate::geometry::Matrix;
use crate::options::Dtype;
use crate::tensor::{Axis, Element, View, offset};

/// Which way a matrix is walked. A column-major matrix is handled as its transpose, so everything
/// that follows works on rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::cpu) enum Order {
    RowMajor,
    ColumnMajor,
}

impl Order {
    /// Swaps something of the rows with that of the columns, if the matrix is column-major.
    #[inline(always)]
    pub fn arrange<T>(self, [rows, columns]: [T; 2]) -> [T; 2] {
        if self == Self::RowMajor { [rows, columns] } else { [columns, rows] }
    }
}

/// Some rows and some columns of a matrix.
pub(in crate::cpu) type Window = [Range<usize>; 2];

/// Memory to prefetch: `rows` runs of `bytes`, which start `stride` bytes apart.
#[derive(Clone, Copy, Default)]
pub(in crate::cpu) struct Span {
    pub address: usize,
    pub bytes: usize,
    pub rows: usize,
    pub stride: usize,
}

/// A matrix that may be read.
#[derive(Clone)]
pub(in crate::cpu) struct Strided<'a> {
    pub(super) data: *mut u8,
    pub dtype: Dtype,
    pub(super) shape: [usize; 2],
    /// The offset of the first element.
    pub(super) origin: usize,
    /// The distances between rows and between columns, where constant.
    pub(super) strides: [Option<usize>; 2],
    /// `None` for scratch memory, whose strides say everything.
    pub(super) source: Option<Source<'a>>,
    /// Whether kernels need its old values.
    pub(super) is_read: bool,
    /// How its elements stand for float32 values, unless they are the values themselves.
    pub(super) encoding: Option<&'a Encoding<'a>>,
    /// If one matrix of a walk has this, the walk covers only that part of them all.
    pub(super) window: Option<&'a Window>,
}

// SAFETY: it is a borrow of plain numbers, like a slice.
unsafe impl Sync for Strided<'_> {}

/// The tensor that a matrix is part of.
#[derive(Clone)]
pub(super) struct Source<'a> {
    axes: &'a [Axis],
    pub row_axes: Option<usize>,
    matrix: Matrix,
    order: Order,
}

impl Source<'_> {
    fn offset(&self, index: [usize; 2]) -> usize {
        let [row, column] = self.order.arrange(index);
        let row = self.matrix.parameter_row(row);
        match self.row_axes.map(|count| self.axes.split_at(count)) {
            Some((rows, columns)) => offset(rows, row) + offset(columns, column),
            None => offset(self.axes, row * self.matrix.columns + column),
        }
    }

    #[inline(always)]
    fn strides(&self) -> [Option<usize>; 2] {
        let Some(count) = self.row_axes else { return [None; 2] };
        let (matrix, (rows, columns)) = (self.matrix, self.axes.split_at(count));
        let between_rows = match rows {
            [] => Some(matrix.columns),
            _ if !matrix.is_consecutive() => None,
            [only] => Some(only.stride),
            [.., last] => {
                let first = matrix.parameter_row(0).checked_rem(last.size);
                first.filter(|first| first + matrix.rows <= last.size).map(|_| last.stride)
            }
        };
        let between_columns = match columns {
            [] => Some(1),
            [only] => Some(only.stride),
            _ => None,
        };
        self.order.arrange([between_rows, between_columns])
    }
}

impl<'a> Strided<'a> {
    /// # Safety
    /// The matrix must lie within the view, whose first `row_axes` axes must index its rows.
    #[inline(always)]
    pub(super) unsafe fn of_view(
        view: &'a View<'_>,
        row_axes: Option<usize>,
        matrix: Matrix,
        order: Order,
    ) -> Self {
        let source = Source { axes: &view.layout().0, row_axes, matrix, order };
        Self {
            data: view.pointer(),
            dtype: view.dtype(),
            shape: order.arrange([matrix.rows, matrix.columns]),
            origin: if matrix.parameter_row(0) == 0 { 0 } else { source.offset([0, 0]) },
            strides: source.strides(),
            source: Some(source),
            is_read: true,
            encoding: None,
            window: None,
        }
    }

    /// # Safety
    /// The matrix must be part of a writable view, and nothing else may use it during `'a`.
    pub unsafe fn into_mut(self) -> StridedMut<'a> {
        StridedMut(self)
    }

    /// The same matrix, which limits every walk that it takes part in to a window.
    pub fn within<'b>(&'b self, window: &'b Window) -> Strided<'b> {
        Strided { window: Some(window), ..self.clone() }
    }

    /// The memory of a window, or none unless its rows are contiguous and evenly spaced.
    pub fn span(&self, [rows, columns]: &Window) -> Span {
        let [Some(ld), Some(1)] = self.strides else { return Span::default() };
        let size = self.dtype.size();
        let address = self.data as usize + size * self.offset(rows.start, columns.start);
        let (bytes, rows, stride) = (size * columns.len(), rows.len(), size * ld);
        match bytes == stride {
            true => Span { address, bytes: bytes * rows, rows: 1, stride },
            false => Span { address, bytes, rows, stride },
        }
    }

    /// Whether a later pass updates it, so that what a kernel writes to it is dropped.
    pub fn is_updated_later(&self) -> bool {
        self.encoding.is_some_and(|encoding| matches!(encoding.scheme, Scheme::Blocks(_, None)))
    }

    /// The same elements of its encoding's companion.
    #[inline(always)]
    pub(super) fn companion(&self) -> Option<Self> {
        let (encoding, source) = self.encoding.zip(self.source.as_ref())?;
        Some(encoding.companion.matrix(source.matrix, source.order))
    }

    /// Whether its rows follow one another in memory, and so do its companion's.
    #[inline(always)]
    pub(super) fn is_contiguous(&self) -> bool {
        let packed = [Some(self.shape[1]), Some(1)];
        self.strides == packed && self.companion().is_none_or(|other| other.strides == packed)
    }

    /// Whether another matrix of its shape has its elements at the same distances.
    pub(super) fn is_spaced_like(&self, other: &Self) -> bool {
        self.source.as_ref().map(|it| it.axes) == other.source.as_ref().map(|it| it.axes)
    }

    #[inline(always)]
    pub(super) fn offset(&self, row: usize, column: usize) -> usize {
        match (self.strides, &self.source) {
            ([Some(down), Some(across)], _) => self.origin + row * down + column * across,
            (_, source) => source.as_ref().map_or(0, |source| source.offset([row, column])),
        }
    }
}

/// A matrix that may be written.
pub(in crate::cpu) struct StridedMut<'a>(Strided<'a>);

impl<'a> StridedMut<'a> {
    /// Rows that lie `ld` apart in `data`.
    #[inline(always)]
    pub fn of_slice<E: Element>(data: &'a mut [E], shape: [usize; 2], ld: usize) -> Self {
        assert!(shape[1] <= ld && shape[0] * ld <= data.len());
        let (data, dtype, strides) = (data.as_mut_ptr().cast(), E::DTYPE, [Some(ld), Some(1)]);
        Self(Strided {
            data,
            dtype,
            shape,
            origin: 0,
            strides,
            source: None,
            is_read: true,
            window: None,
            encoding: None,
        })
    }

    /// As [`Strided::within`].
    pub fn within(mut self, window: &'a Window) -> Self {
        self.0.window = Some(window);
        self
    }

    /// Spares the reading of its elements: kernels are given arbitrary values, and set them all.
    pub fn write_only(&mut self) -> &mut Self {
        self.0.is_read = false;
        self
    }

    /// An element of a matrix of `f32` or `f64`.
    pub fn value(&mut self, row: usize, column: usize) -> f64 {
        with_real!(self.dtype, E => self.element_mut::<E>(row, column).cast())
    }

    /// Sets such an element.
    pub fn set_value(&mut self, row: usize, column: usize, value: f64) {
        with_real!(self.dtype, E => *self.element_mut::<E>(row, column) = value.cast());
    }

    fn element_mut<E: Element>(&mut self, row: usize, column: usize) -> &mut E {
        assert!(E::DTYPE == self.dtype && row < self.shape[0] && column < self.shape[1]);
        // SAFETY: this is an element of the matrix, which is borrowed exclusively.
        unsafe { &mut *self.data.cast::<E>().add(self.offset(row, column)) }
    }
}

impl<'a> Deref for StridedMut<'a> {
    type Target = Strided<'a>;

    fn deref(&self) -> &Strided<'a> {
        &self.0
    }
}
