//! One parameter's Muon work, with its tensors checked against each other.

use crate::cpu::access::{Operand, Order, Strided, StridedMut};
use crate::geometry::{Geometry, Matrix};
use crate::options::{Dtype, Options};
use crate::tensor::{View, ViewMut};
use crate::{Error, Result, state};

/// The Muon work on one parameter.
#[derive(Debug)]
pub struct MuonJob<'a> {
    pub(super) options: &'a Options,
    pub(super) geometry: Geometry,
    /// The gradient, or without `momentum` the finished direction.
    input: Operand<View<'a>>,
    momentum: Option<Operand<ViewMut<'a>>>,
    row_moment: Option<Operand<ViewMut<'a>>>,
    /// The weight, or without `momentum` the tensor that receives the update.
    output: Operand<ViewMut<'a>>,
}

/// The part of a job that concerns one of its matrices.
pub(super) struct MatrixJob<'a> {
    pub options: &'a Options,
    pub matrix: Matrix,
    /// Whether to find the update norms.
    pub measure: bool,
    /// The way that the output's memory runs. The tensors are all given in this order.
    pub order: Order,
    /// The way that it would run if it were contiguous.
    pub contiguous_order: Order,
    pub input: Strided<'a>,
    pub momentum: Option<StridedMut<'a>>,
    /// One column.
    pub row_moment: Option<StridedMut<'a>>,
    pub output: StridedMut<'a>,
}

impl<'a> MuonJob<'a> {
    /// A whole step: accumulate `momentum`, orthogonalise, and decay and update `weight`. The
    /// weight and the state are all `f32` or all `f64`. `row_moment` goes with `normuon_beta2`.
    #[inline(always)]
    pub fn step(
        options: &'a Options,
        weight: ViewMut<'a>,
        gradient: View<'a>,
        momentum: ViewMut<'a>,
        row_moment: Option<ViewMut<'a>>,
    ) -> Result<Self> {
        let (shape, dtype) = (weight.layout().shape(), weight.dtype().widened());
        weight.expect("weight", &shape, &[dtype])?;
        momentum.expect(state::MOMENTUM, &shape, &[dtype])?;
        Self::new(options, gradient, Some(momentum), row_moment, weight)
    }

    /// The middle of a step alone: writes to `update` the matrices of `direction`, orthogonalised,
    /// normalised under `normuon_beta2`, and scaled by `lr_scale`. Both may be of any type.
    pub fn orthogonalize(
        options: &'a Options,
        direction: View<'a>,
        update: ViewMut<'a>,
        row_moment: Option<ViewMut<'a>>,
    ) -> Result<Self> {
        Self::new(options, direction, None, row_moment, update)
    }

    #[inline(always)]
    fn new(
        options: &'a Options,
        input: View<'a>,
        momentum: Option<ViewMut<'a>>,
        row_moment: Option<ViewMut<'a>>,
        output: ViewMut<'a>,
    ) -> Result<Self> {
        let shape = output.layout().shape();
        let geometry = Geometry::new(&shape, options)?;
        input.expect("gradient", &shape, Dtype::ALL)?;
        if options.grafts() {
            return Err(Error::Tensor("the native back end has no 'graft_adamw' yet".into()));
        }
        if row_moment.is_some() != options.normuon_beta2.is_some() {
            let name = state::ROW_MOMENT;
            return Err(Error::Tensor(format!(
                "it needs a {name} exactly if normuon_beta2 is set"
            )));
        }
        let (transposed, shape) = (geometry.transposed, [geometry.total_rows(), geometry.columns]);
        if let Some(moment) = &row_moment {
            moment.expect(state::ROW_MOMENT, &shape[..1], &[Dtype::Float32, Dtype::Float64])?;
        }
        Ok(Self {
            options,
            geometry,
            input: Operand::new(input, transposed, shape),
            momentum: momentum.map(|view| Operand::new(view, transposed, shape)),
            row_moment: row_moment.map(|view| Operand::new(view, false, [shape[0], 1])),
            output: Operand::new(output, transposed, shape),
        })
    }

    /// # Safety
    /// `matrix` must be one of the job's, and nothing else may use it while the result lives.
    #[inline(always)]
    pub(super) unsafe fn part(&self, matrix: Matrix, measure: bool) -> MatrixJob<'_> {
        let order = if matrix.rows > 1 { self.output.best_order() } else { Order::RowMajor };
        let (transposed, mut column) = (self.geometry.transposed, matrix);
        column.columns = 1;
        // SAFETY: the views are writable, the job's matrices are disjoint, and the caller rules
        // out other users of this one.
        unsafe {
            MatrixJob {
                options: self.options,
                matrix,
                measure,
                order,
                contiguous_order: if transposed { Order::ColumnMajor } else { Order::RowMajor },
                input: self.input.matrix(matrix, order),
                momentum: self.momentum.as_ref().map(|all| all.matrix(matrix, order).into_mut()),
                row_moment: (self.row_moment.as_ref())
                    .map(|all| all.matrix(column, Order::RowMajor).into_mut()),
                output: self.output.matrix(matrix, order).into_mut(),
            }
        }
    }
}
