//! One parameter's Muon work, with its tensors checked against each other.

use super::lines::{Lines, Orientation, Placement};
use crate::error::tuple;
use crate::geometry::{Geometry, Matrix};
use crate::options::{Dtype, Options};
use crate::tensor::{
    View, ViewMut,
    overlap::{self, Region},
};
use crate::{Error, Result, memory, state};

/// The Muon work on one parameter.
#[derive(Debug)]
pub struct MuonJob<'a> {
    pub(super) options: &'a Options,
    pub(super) geometry: Geometry,
    /// The gradient, or without `momentum` the finished direction.
    pub(super) input: View<'a>,
    pub(super) momentum: Option<ViewMut<'a>>,
    pub(super) row_moment: Option<ViewMut<'a>>,
    /// The weight, or without `momentum` the place for the update.
    pub(super) output: ViewMut<'a>,
}

pub(super) fn expect(role: &str, view: &View<'_>, shape: &[usize], dtypes: &[Dtype]) -> Result<()> {
    let problem = if !view.layout().0.iter().map(|axis| &axis.size).eq(shape) {
        format!("has shape {}, not {}", tuple(&view.layout().shape()), tuple(shape))
    } else if !dtypes.contains(&view.dtype()) {
        format!("is {}, not {}", view.dtype().name(), dtypes[0].name())
    } else {
        return Ok(());
    };
    Err(Error::Tensor(format!("its {role} {problem}")))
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
        expect("weight", &weight, &shape, &[dtype])?;
        expect(state::MOMENTUM, &momentum, &shape, &[dtype])?;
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
        expect("gradient", &input, &shape, Dtype::ALL)?;
        if row_moment.is_some() != options.normuon_beta2.is_some() {
            let name = state::ROW_MOMENT;
            return Err(Error::Tensor(format!(
                "it needs a {name} exactly if normuon_beta2 is set"
            )));
        }
        if let Some(moment) = &row_moment {
            let dtypes = [Dtype::Float32, Dtype::Float64];
            expect(state::ROW_MOMENT, moment, &[geometry.total_rows()], &dtypes)?;
        }
        Ok(Self { options, geometry, input, momentum, row_moment, output })
    }

    /// One matrix of one of this job's tensors.
    pub(super) fn lines<'b>(
        &self,
        view: &'b View<'b>,
        matrix: Matrix,
        way: Orientation,
    ) -> Lines<'b> {
        Placement::new(view, self.geometry.transposed, matrix).lines(way)
    }

    fn regions(&self) -> impl Iterator<Item = Region<'_>> {
        let written = [Some(&self.output), self.momentum.as_ref(), self.row_moment.as_ref()];
        written
            .into_iter()
            .flatten()
            .map(|view| view.region(true))
            .chain([self.input.region(false)])
    }

    /// Two jobs, perhaps one and the same, of which one writes memory that the other uses. Only
    /// views of foreign memory can, and they must not be run.
    pub fn find_conflict(jobs: &[Self]) -> Result<Option<(usize, usize)>> {
        let mut regions = memory::with_capacity(4 * jobs.len())?;
        jobs.iter().flat_map(Self::regions).for_each(|region| regions.push(region));
        let job_of = |region: usize| {
            let indices = jobs.iter().enumerate();
            indices.flat_map(|(index, job)| job.regions().map(move |_| index)).nth(region)
        };
        Ok(overlap::find(&regions)?.and_then(|(first, second)| job_of(first).zip(job_of(second))))
    }
}
