//! One parameter's Muon work, with its tensors checked against each other.

use crate::cpu::access::{Operand, Order, Strided, StridedMut};
use crate::geometry::{Geometry, Matrix};
use crate::options::{Dtype, Options};
use crate::state::{self, Placement};
use crate::tensor::{View, ViewMut};
use crate::{Error, Result, memory};

/// The Muon work on one parameter.
#[derive(Debug)]
pub struct MuonJob<'a> {
    pub(super) options: &'a Options,
    pub(super) geometry: Geometry,
    /// The gradient, or without `momentum` the finished direction.
    input: Operand<View<'a>>,
    momentum: Option<Operand<ViewMut<'a>>>,
    /// The rest of the state, which is usually nothing.
    state: Vec<Named<'a>>,
    /// The weight, or without `momentum` the tensor that receives the update.
    output: Operand<ViewMut<'a>>,
}

type Named<'a> = (&'static str, Placement, Operand<ViewMut<'a>>);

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
    pub state: MatrixState<'a>,
    pub output: StridedMut<'a>,
}

/// One matrix's share of the state beside the momentum.
pub(super) struct MatrixState<'a> {
    all: &'a [Named<'a>],
    matrix: Matrix,
    order: Order,
}

impl MatrixJob<'_> {
    /// The type that the direction is formed in.
    pub fn dtype(&self) -> Dtype {
        self.momentum.as_ref().map_or(self.input.dtype, |momentum| momentum.dtype)
    }
}

impl MatrixState<'_> {
    /// The entry of this name, if the options ask for it.
    #[inline(always)]
    pub fn get(&mut self, name: &str) -> Option<StridedMut<'_>> {
        let (_, placement, all) = self.all.iter().find(|entry| entry.0 == name)?;
        let mut rows = self.matrix;
        rows.columns = all.columns();
        let share = match placement {
            Placement::LikeParameter => all.matrix(rows, self.order),
            Placement::PerRow => all.matrix(rows, Order::RowMajor),
            _ => all.matrix(Matrix::row(rows.index, rows.columns), Order::RowMajor),
        };
        // SAFETY: the view is writable, and `self` has this matrix's share of it to itself.
        Some(unsafe { share.into_mut() })
    }
}

impl<'a> MuonJob<'a> {
    /// A whole step: accumulate the momentum, orthogonalise, and decay and update `weight`. `state`
    /// is asked once for each entry of the [schema](state::schema) but the master weight. The
    /// weight and the momentum are both `f32` or both `f64`.
    #[inline(always)]
    pub fn step(
        options: &'a Options,
        weight: ViewMut<'a>,
        gradient: View<'a>,
        mut state: impl FnMut(&str) -> Option<ViewMut<'a>>,
    ) -> Result<Self> {
        let (shape, dtype) = (weight.layout().shape(), weight.dtype().widened());
        weight.expect("weight", &shape, &[dtype])?;
        let momentum = state(state::MOMENTUM).ok_or_else(|| missing(state::MOMENTUM))?;
        momentum.expect(state::MOMENTUM, &shape, &[dtype])?;
        Self::new(options, gradient, Some(momentum), state, weight)
    }

    /// The middle of a step alone: writes to `update` the matrices of `direction`, orthogonalised,
    /// normalised under `normuon_beta2`, and scaled by `lr_scale`. Both may be of any type. `state`
    /// is asked for the entries per row and per matrix, and by the graft for
    /// [`state::GRADIENT_MEAN_SQUARE`], which is only read.
    pub fn orthogonalize(
        options: &'a Options,
        direction: View<'a>,
        update: ViewMut<'a>,
        state: impl FnMut(&str) -> Option<ViewMut<'a>>,
    ) -> Result<Self> {
        Self::new(options, direction, None, state, update)
    }

    #[inline(always)]
    fn new(
        options: &'a Options,
        input: View<'a>,
        momentum: Option<ViewMut<'a>>,
        mut find: impl FnMut(&str) -> Option<ViewMut<'a>>,
        output: ViewMut<'a>,
    ) -> Result<Self> {
        let stored = output.layout().shape();
        let geometry = Geometry::new(&stored, options)?;
        input.expect("gradient", &stored, Dtype::FLOATS)?;
        let (transposed, shape) = (geometry.transposed, [geometry.total_rows(), geometry.columns]);
        let mut state = Vec::new();
        state::muon_operands(options, momentum.is_some()).try_for_each(|rule| {
            let view = find(rule.name).ok_or_else(|| missing(rule.name))?;
            let expected = rule.shape(&stored, Some(&geometry));
            view.expect(rule.name, &expected, &[Dtype::Float32, Dtype::Float64])?;
            let operand = match rule.sharding {
                Placement::LikeParameter => Operand::new(view, transposed, shape),
                _ => Operand::new(view, false, [expected[0], expected[1..].iter().product()]),
            };
            memory::push(&mut state, (rule.name, rule.sharding, operand))
        })?;
        Ok(Self {
            options,
            geometry,
            input: Operand::new(input, transposed, shape),
            momentum: momentum.map(|view| Operand::new(view, transposed, shape)),
            state,
            output: Operand::new(output, transposed, shape),
        })
    }

    /// # Safety
    /// `matrix` must be one of the job's, and nothing else may use it while the result lives.
    #[inline(always)]
    pub(super) unsafe fn part(&self, matrix: Matrix, measure: bool) -> MatrixJob<'_> {
        let order = if matrix.rows > 1 { self.output.best_order() } else { Order::RowMajor };
        let transposed = self.geometry.transposed;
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
                state: MatrixState { all: &self.state, matrix, order },
                output: self.output.matrix(matrix, order).into_mut(),
            }
        }
    }
}

fn missing(name: &str) -> Error {
    Error::Tensor(format!("its state has no {name}, which its options need"))
}
