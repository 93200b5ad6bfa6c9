//! One parameter's Muon work, with its tensors checked against each other.

use crate::cpu::access::{Operand, Order, StateViews, Stored, Strided, StridedMut};
use crate::cpu::elementwise::{ElementwiseJob, MOMENTUM};
use crate::geometry::{Geometry, Matrix};
use crate::options::{Dtype, Options};
use crate::state::{self, Placement};
use crate::tensor::{AnyView, View, ViewMut};
use crate::{Result, memory};

/// The Muon work on one parameter.
#[derive(Debug)]
pub struct MuonJob<'a> {
    pub(super) options: &'a Options,
    pub(super) geometry: Geometry,
    /// The gradient, or without `momentum` the finished direction.
    input: Operand<View<'a>>,
    momentum: Option<Stored<'a>>,
    /// The rest of the state, which is usually nothing.
    state: Vec<Named<'a>>,
    /// The weight, or without `momentum` the tensor that receives the update.
    output: Stored<'a>,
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
}

impl MatrixJob<'_> {
    /// The type that the direction is formed in.
    pub fn dtype(&self) -> Dtype {
        self.momentum.as_ref().map_or(self.input.dtype, |momentum| momentum.dtype.widened())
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
            Placement::PerRow => all.matrix(rows, Order::RowMajor),
            _ => all.matrix(Matrix::row(rows.index, rows.columns), Order::RowMajor),
        };
        // SAFETY: the view is writable, and `self` has this matrix's share of it to itself.
        Some(unsafe { share.into_mut() })
    }
}

impl<'a> MuonJob<'a> {
    /// A whole step: accumulate the momentum, orthogonalise, and decay and update `parameter`.
    /// Momentum in blocks is accumulated by a second job, which is pushed to `later`. So the
    /// direction comes from the sum before it is rounded, whose errors Newton-Schulz would enlarge.
    ///
    /// # Safety
    /// That job must run after this one has, and neither may outlive the other's tensors.
    #[inline(always)]
    pub(in crate::cpu) unsafe fn step(
        options: &'a Options,
        parameter: ViewMut<'a>,
        gradient: View<'a>,
        mut state: StateViews<impl FnMut(&str) -> Option<ViewMut<'a>>>,
        later: &mut Vec<ElementwiseJob<'a>>,
    ) -> Result<Self> {
        let (shape, dtype) = (parameter.layout().shape(), parameter.dtype().widened());
        let geometry = Geometry::new(&shape, options)?;
        let arrange = |view| arranged(view, &geometry);
        gradient.expect("gradient", &shape, Dtype::FLOATS)?;
        let weight = state.weight(options, parameter)?.arranged(arrange)?;
        let views = state.moment(options, MOMENTUM, &shape, dtype)?;
        // SAFETY: the caller runs one job after the other.
        let momentum = match unsafe { views.reader() } {
            Some(reader) => {
                // SAFETY: it has the gradient's own lifetime.
                let gradient = unsafe { gradient.duplicate() };
                memory::push(later, ElementwiseJob::advance(options, gradient, views, None)?)?;
                reader
            }
            None => views,
        };
        let momentum = momentum.arranged(arrange)?;
        Self::new(options, geometry, gradient, Some(momentum), state, weight)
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
        let shape = update.layout().shape();
        let geometry = Geometry::new(&shape, options)?;
        direction.expect("direction", &shape, Dtype::FLOATS)?;
        update.expect("update", &shape, Dtype::FLOATS)?;
        let output = Stored::plain(arranged(update, &geometry));
        Self::new(options, geometry, direction, None, StateViews::new(state, None), output)
    }

    #[inline(always)]
    fn new(
        options: &'a Options,
        geometry: Geometry,
        input: View<'a>,
        momentum: Option<Stored<'a>>,
        mut views: StateViews<impl FnMut(&str) -> Option<ViewMut<'a>>>,
        output: Stored<'a>,
    ) -> Result<Self> {
        let mut state = Vec::new();
        state::muon_operands(options, momentum.is_some()).try_for_each(|rule| {
            let shape = rule.shape(&input.layout().shape(), Some(&geometry));
            let view = views.get(rule.name, &shape, &[Dtype::Float32, Dtype::Float64])?;
            let operand = Operand::new(view, false, [shape[0], shape[1..].iter().product()]);
            memory::push(&mut state, (rule.name, rule.sharding, operand))
        })?;
        Ok(Self { options, input: arranged(input, &geometry), geometry, momentum, state, output })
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
                state: MatrixState { all: &self.state, matrix },
                output: self.output.matrix(matrix, order).into_mut(),
            }
        }
    }
}

#[inline(always)]
fn arranged<V: AnyView>(view: V, geometry: &Geometry) -> Operand<V> {
    Operand::new(view, geometry.transposed, [geometry.total_rows(), geometry.columns])
}
