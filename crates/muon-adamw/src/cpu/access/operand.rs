//! Tensors whose axes are grouped into those of rows and those of columns. Grouping may allocate,
//! so it is done before a step writes.

use std::cmp::Reverse;

use smallvec::SmallVec;

use super::{Order, Strided};
use crate::geometry::Matrix;
use crate::options::Dtype;
use crate::state;
use crate::tensor::{AnyView, Axis, Layout, View};

/// Shorter rows cost more to start than to compute.
const MIN_COLUMNS: usize = 32;

/// A view, read as rows of `columns` elements.
#[derive(Debug)]
pub(in crate::cpu) struct Operand<V> {
    view: V,
    rows: usize,
    columns: usize,
    /// How many leading axes index the rows. `None` if rows end at varying points within an axis.
    row_axes: Option<usize>,
}

impl<V: AnyView> Operand<V> {
    /// `transposed` first swaps the last two axes.
    #[inline(always)]
    pub fn new(view: V, transposed: bool, [rows, columns]: [usize; 2]) -> Self {
        match view.as_view().layout().0[..] {
            [Axis { size: down @ 2.., .. }, Axis { size: across @ 2.., .. }]
                if !transposed && [down, across] == [rows, columns] =>
            {
                Self { view, rows, columns, row_axes: Some(1) }
            }
            [Axis { size, .. }] if [1, size] == [rows, columns] => {
                Self { view, rows, columns, row_axes: Some(0) }
            }
            _ => Self::regroup(view, transposed, rows, columns),
        }
    }

    /// Kept apart, so that the usual view stays in registers.
    #[inline(never)]
    fn regroup(mut view: V, transposed: bool, rows: usize, columns: usize) -> Self {
        let layout = view.layout_mut();
        assert_eq!(layout.elements(), rows * columns);
        if let (true, [.., second_last, last]) = (transposed, &mut layout.0[..]) {
            std::mem::swap(second_last, last);
        }
        let row_axes = layout.split(columns);
        Self { view, rows, columns, row_axes }
    }

    pub fn dtype(&self) -> Dtype {
        self.view.as_view().dtype()
    }

    pub fn columns(&self) -> usize {
        self.columns
    }

    pub fn elements(&self) -> usize {
        self.rows * self.columns
    }

    /// The order in which the elements lie closest together.
    pub fn best_order(&self) -> Order {
        let axes = &self.view.as_view().layout().0;
        let innermost = (0..axes.len()).rev().min_by_key(|&at| axes[at].stride);
        let is_row_axis = innermost.zip(self.row_axes).is_some_and(|(at, count)| at < count);
        if is_row_axis { Order::ColumnMajor } else { Order::RowMajor }
    }

    /// Some of the rows, which must exist.
    #[inline(always)]
    pub fn matrix(&self, matrix: Matrix, order: Order) -> Strided<'_> {
        let last_row = matrix.rows.checked_sub(1).map(|last| matrix.parameter_row(last));
        assert!(matrix.columns == self.columns && last_row < Some(self.rows));
        // SAFETY: the matrix lies within the view, and `row_axes` came from its layout.
        unsafe { Strided::of_view(self.view.as_view(), self.row_axes, matrix, order) }
    }

    #[inline(always)]
    pub fn whole(&self) -> Strided<'_> {
        self.matrix(Matrix::whole(self.rows, self.columns), Order::RowMajor)
    }
}

/// Lays out tensors of one shape for element-wise work, so that it runs through the memory of one
/// of them from start to end.
pub(in crate::cpu) struct MemoryOrder {
    /// The axes, by falling stride.
    axes: SmallVec<[usize; 4]>,
    shape: [usize; 2],
}

impl MemoryOrder {
    #[inline]
    pub fn of(Layout(layout): &Layout) -> Self {
        let mut axes: SmallVec<[usize; 4]> = (0..layout.len()).collect();
        axes.sort_unstable_by_key(|&at| Reverse(layout[at].stride));
        let [mut rows, mut columns] = [1, 1];
        for (position, &at) in axes.iter().enumerate().rev() {
            let is_row_axis = columns >= MIN_COLUMNS || (position == 0 && columns > 1);
            *(if is_row_axis { &mut rows } else { &mut columns }) *= layout[at].size;
        }
        Self { axes, shape: [rows, columns] }
    }

    /// The order of the view's memory, or row-major order, in which blocks and random bits run.
    pub fn for_walk(view: &View<'_>, row_major: bool) -> Self {
        let shape = view.layout().shape();
        match row_major {
            true => Self { axes: (0..shape.len()).collect(), shape: state::block_rows(&shape) },
            false => Self::of(view.layout()),
        }
    }

    #[inline]
    pub fn operand<V: AnyView>(&self, mut view: V) -> Operand<V> {
        let layout = view.layout_mut();
        assert_eq!(layout.0.len(), self.axes.len());
        if !self.axes.is_sorted() {
            *layout = Layout::from_fn(self.axes.len(), |at| layout.0[self.axes[at]]);
        }
        Operand::new(view, false, self.shape)
    }
}
