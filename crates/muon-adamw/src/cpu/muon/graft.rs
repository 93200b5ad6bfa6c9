//! `lr_scale="graft_adamw"`: gives a matrix's update the size of AdamW's step.

use super::job::MatrixJob;
use super::momentum::Momentum;
use crate::cpu::access::{Strided, Window};
use crate::cpu::fixed_point::mean;
use crate::cpu::gemm::Iteration;
use crate::cpu::parallel::Team;
use crate::cpu::real::{Real, with_real};
use crate::options::Options;
use crate::state::{GRADIENT_MEAN_SQUARE, GRAFT};

/// The update's first-order descent, as a share of ‖Û‖² / √v̂.
pub const GRAFT_FACTOR: f64 = 0.9;
/// What is left of the update, at least, when successive gradients cancel. Without a floor, the v̂
/// that a spike leaves would slow a matrix by its square.
pub const GRAFT_MIN_DAMPING: f64 = 0.5;

/// The average of mean(G²), the number of steps, and the sum of the momentum's weights.
pub(super) type Statistics = [f64; 3];

/// The factor on O that makes its first-order descent about Adam's, with one second moment for the
/// matrix. This is grafting (Agarwal et al.), and the floor on √v̂ is Adafactor's update clipping
/// (Shazeer and Stern). `norm` is ‖U‖, and `alignment` is ⟨X, O⟩.
fn rule(
    options: &Options,
    [v, t, w]: Statistics,
    shape: [usize; 2],
    norm: f64,
    alignment: f64,
) -> f64 {
    let norm = norm / if options.nesterov { 1.0 + options.momentum * w } else { w };
    let rms = norm / ((shape[0] * shape[1]) as f64).sqrt();
    let root = (v / (1.0 - options.betas[1].powf(t))).sqrt().max(rms);
    // An average below that of pure noise has no signal to repay a step longer than Adam's.
    let noise = ((1.0 - options.momentum) / (1.0 + options.momentum)).sqrt();
    let damping = (rms / root / noise).clamp(GRAFT_MIN_DAMPING, 1.0);
    let factor = GRAFT_FACTOR * damping * norm / ((root + options.eps) * alignment);
    // The first steps follow a few batches' noise. This gives a full-rank O an RMS of √t.
    let limit = (t * shape[0].max(shape[1]) as f64).sqrt();
    if alignment > 0.0 && factor.is_finite() { factor.min(limit) } else { 0.0 }
}

/// A window's part of the matrix's mean(G²), if the graft needs it.
pub(super) fn squares(job: &mut MatrixJob<'_>, window: &Window, team: Team<'_>) -> f64 {
    let is_given = job.state.get(GRADIENT_MEAN_SQUARE).is_some();
    let Some(v) = job.state.get(GRAFT).filter(|_| !is_given).map(|mut row| row.value(0, 0)) else {
        return 0.0;
    };
    let (gradient, count) = (job.input.within(window), window[0].len() * window[1].len());
    // The sum itself could overflow, where the mean does not.
    let share = count as f64 / (job.matrix.rows * job.matrix.columns) as f64;
    share * with_real!(job.dtype(), S => mean(team, [&gradient], count, v, |[g]: [S; 1]| g * g))
}

/// Updates the matrix's statistics from its [`squares`], and returns them. `None` without the graft.
pub(super) fn advance(job: &mut MatrixJob<'_>, squares: f64) -> Option<Statistics> {
    let options = job.options;
    let given = job.state.get(GRADIENT_MEAN_SQUARE).map(|mut given| given.value(0, 0));
    let mut row = job.state.get(GRAFT)?;
    let (beta, [v, t, w]) = (options.betas[1], [0, 1, 2].map(|column| row.value(0, column)));
    let mean_square = given.unwrap_or(squares);
    let new = [beta * v + (1.0 - beta) * mean_square, t + 1.0, options.momentum * w + 1.0];
    (0..3).for_each(|column| row.set_value(0, column, new[column]));
    Some(new)
}

/// The factor on O, given ⟨X, O⟩.
pub(super) fn factor(
    job: &MatrixJob<'_>,
    statistics: Statistics,
    iteration: &Iteration<'_>,
    alignment: f64,
) -> f64 {
    let shape = [job.matrix.rows, job.matrix.columns];
    rule(job.options, statistics, shape, iteration.norm / iteration.prescale, alignment)
}

/// ⟨X, O⟩, element by element, where O is the iteration's gain times `x`. The workspace no longer
/// holds X, so that is formed again.
pub(super) fn alignment(
    job: &MatrixJob<'_>,
    x: &Strided<'_>,
    iteration: &Iteration<'_>,
    team: Team<'_>,
) -> f64 {
    with_real!(job.dtype(), S => alignment_in::<S>(job, x, iteration, team))
}

fn alignment_in<S: Real>(
    job: &MatrixJob<'_>,
    x: &Strided<'_>,
    iteration: &Iteration<'_>,
    team: Team<'_>,
) -> f64 {
    let (&Iteration { prescale, norm, .. }, (short, long)) = (iteration, job.matrix.sides());
    let momentum = job.momentum.as_deref().unwrap_or(&job.input);
    let direction = Momentum::<S>::again(job, prescale);
    let (count, matrices) = (short * long, [&job.input, momentum, x]);
    let expected = norm * norm * (short as f64).sqrt() / count as f64;
    let mean = mean(
        team,
        matrices,
        count,
        expected,
        #[inline(always)]
        move |[g, m, x]| direction.scaled(g, m) * x,
    );
    mean / norm * iteration.gain() * count as f64
}
