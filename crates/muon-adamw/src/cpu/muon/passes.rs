//! The passes over a matrix's tensors before and after the iteration, a window at a time.

use super::job::MatrixJob;
use super::{graft, momentum, normuon, update};
use crate::cpu::UpdateNorms;
use crate::cpu::access::{Span, StridedMut, Window};
use crate::cpu::gemm::int16::Tensors;
use crate::cpu::gemm::{Iteration, Workspace};
use crate::cpu::parallel::Team;
use crate::cpu::real::Real;
use crate::state::ROW_MOMENT;

pub(super) struct Passes<'a> {
    pub job: MatrixJob<'a>,
    pub team: Team<'a>,
    upcoming: [Span; 2],
    /// The largest magnitude of the direction so far.
    amax: f64,
    /// The parts of mean(G²) so far, under the graft.
    squares: f64,
    statistics: Option<graft::Statistics>,
    pub norms: UpdateNorms,
}

/// The memory that loading a window of a matrix reads.
pub(super) fn inputs(job: &MatrixJob<'_>, window: &Window) -> [Span; 2] {
    let momentum = job.momentum.as_ref().map(|momentum| momentum.span(window));
    [job.input.span(window), momentum.unwrap_or_default()]
}

impl<'a> Passes<'a> {
    /// `upcoming` is the first of the [`inputs`] of the next matrix.
    pub fn new(job: MatrixJob<'a>, upcoming: [Span; 2], team: Team<'a>) -> Self {
        let norms = UpdateNorms::default();
        Self { job, team, upcoming, amax: 0.0, squares: 0.0, statistics: None, norms }
    }

    /// Accumulates the momentum, and writes the direction to X.
    pub fn load_window<T: Real>(&mut self, x: StridedMut<'_>, window: &Window) {
        // First, so that its arithmetic hides in the wait for the gradient's memory.
        self.squares += graft::squares(&mut self.job, window, self.team);
        let amax = momentum::load::<T>(&mut self.job, x.within(window), None, self.team);
        self.amax = self.amax.max(amax);
    }

    /// Ends the loading. Returns the power of two that X was multiplied by to keep its squares in
    /// range, or `None` if it is not finite, which the integer kernels would not notice.
    pub fn finish_loading<T: Real>(&mut self, x: &mut Workspace<'_, T>) -> Option<f64> {
        self.statistics = graft::advance(&mut self.job, self.squares);
        let prescale = momentum::prescale(&self.job, self.amax)?;
        if prescale != 1.0 {
            momentum::load::<T>(&mut self.job, x.strided(), Some(prescale), self.team);
        }
        Some(prescale)
    }

    /// The factor that makes the update of the result, if it can be told before the result is there.
    pub fn early_scale(&mut self, iteration: &Iteration<'_>) -> Option<f64> {
        let factor = match self.statistics {
            Some(statistics) => {
                graft::factor(&mut self.job, statistics, iteration, iteration.alignment?)
            }
            None => 1.0,
        };
        let is_plain = self.job.options.normuon_beta2.is_none() && factor != 0.0;
        is_plain.then(|| self.fixed_scale(iteration.gain()) * factor)
    }

    fn fixed_scale(&self, gain: f64) -> f64 {
        gain * self.job.options.lr_scale.factor(self.job.matrix.rows, self.job.matrix.columns)
    }

    /// Normalises, scales and stores the whole result, which is `gain` times X. `row_products` are
    /// the inner products of the rows of X before and after, times the square of the gain.
    pub fn store_all<T: Real>(
        &mut self,
        x: &mut Workspace<'_, T>,
        gain: f64,
        iteration: &Iteration<'_>,
        row_products: Option<&[f32]>,
        row_sums: &mut [u8],
    ) {
        let (job, team) = (&mut self.job, self.team);
        let mut alignment = iteration.alignment;
        if let (Some(moment), Some(beta)) =
            (&mut job.state.get(ROW_MOMENT), job.options.normuon_beta2)
        {
            let factors = normuon::normalize_rows(x, gain, moment, beta, row_sums, team);
            alignment = row_products.map(|products| {
                let weighted = factors.iter().zip(products).map(|(by, &each)| by * f64::from(each));
                weighted.sum::<f64>() / (gain * iteration.norm)
            });
        }
        let mut scale = self.fixed_scale(gain);
        if let Some(statistics) = self.statistics {
            let measure = || graft::alignment(&self.job, &x.strided(), iteration, team);
            let alignment = alignment.unwrap_or_else(measure);
            let factor = graft::factor(&mut self.job, statistics, iteration, alignment);
            scale *= factor;
            if factor == 0.0 {
                // X may not be finite, and its signs must not steer cautious decay.
                x.data.fill(T::ZERO);
                scale = 0.0;
            }
        }
        self.store::<T>(scale, x.strided());
    }

    /// Updates the weight by `scale` times X, or writes that out, as far as `x` is not limited.
    pub fn store<T: Real>(&mut self, scale: f64, x: StridedMut<'_>) {
        let MatrixJob { options, measure, ref momentum, ref mut output, .. } = self.job;
        match momentum {
            Some(_) => {
                self.norms += update::apply::<T>(options, scale, &x, output, measure, self.team)
            }
            None => update::write(scale, &x, output, self.team),
        }
    }
}

impl Tensors for Passes<'_> {
    fn load(&mut self, x: StridedMut<'_>, window: &Window) {
        self.load_window::<f32>(x, window);
    }

    fn store(&mut self, scale: f64, x: StridedMut<'_>) {
        self.store::<f32>(scale, x);
    }

    fn inputs(&self, window: &Window) -> [Span; 2] {
        inputs(&self.job, window)
    }

    fn output(&self, window: &Window) -> Span {
        self.job.output.span(window)
    }

    fn upcoming(&self) -> [Span; 2] {
        self.upcoming
    }
}
