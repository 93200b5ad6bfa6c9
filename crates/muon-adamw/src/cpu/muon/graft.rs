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

/// The damping starts where the direction is this many times as large as an average of pure noise.
pub const GRAFT_SIGNAL: f64 = 1.1;
/// What is left of the update, at least, when successive gradients cancel. Without a floor, the v̂
/// that a spike leaves would all but stop a matrix.
pub const GRAFT_MIN_DAMPING: f64 = 0.5;
/// An update's size is at most this many times its running average, plus [`GRAFT_SLACK`].
pub const GRAFT_GROWTH: f64 = 1.1;
/// Lets updates that have become tiny grow again.
pub const GRAFT_SLACK: f64 = 0.03;
/// The weight of the latest size in its running average.
pub const GRAFT_AVERAGING: f64 = 0.1;

/// A matrix's row of the state, in the middle of a step.
#[derive(Clone, Copy)]
pub(super) struct Statistics {
    /// The average of mean(G²).
    v: f64,
    /// The number of steps.
    t: f64,
    /// The average size of the earlier updates.
    usual: f64,
    /// Whether the gradient is zero, as for an expert without tokens. That leaves `usual` as it is.
    is_idle: bool,
}

/// The update's size, which is the factor on O over the root of the longer side. It makes the
/// first-order descent about Adam's, with one second moment for the matrix. This is grafting
/// (Agarwal et al.), and the floor on √v̂ is Adafactor's update clipping (Shazeer and Stern).
/// `rms` is that of U, and `alignment` is ⟨X, O⟩ over the root of the shorter side.
fn size(options: &Options, statistics: Statistics, rms: f64, alignment: f64) -> f64 {
    let (Statistics { v, t, usual, .. }, mu) = (statistics, options.momentum);
    // The sums of the weights that U gives the gradients, and of their squares.
    let [mut weight, mut squares] = [mu, mu * mu].map(|by| (1.0 - by.powf(t)) / (1.0 - by));
    if options.nesterov {
        (weight, squares) = (1.0 + mu * weight, 1.0 + 2.0 * mu + mu * mu * squares);
    }
    let root = (v / (1.0 - options.betas[1].powf(t))).sqrt().max(rms / weight) + options.eps;
    // A direction no larger than noise has no signal to repay a step longer than Adam's.
    let signal = rms / root / (GRAFT_SIGNAL * squares.sqrt());
    let damping = signal.powi(3).clamp(GRAFT_MIN_DAMPING, 1.0);
    let size = damping * (rms / weight) / (root * alignment);
    // One direction that blows up would otherwise lengthen the step in all the others.
    let limit = GRAFT_GROWTH * usual + GRAFT_SLACK;
    if alignment > 0.0 && size.is_finite() { size.min(limit) } else { 0.0 }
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

/// Updates v and t from the matrix's [`squares`], and returns its statistics. `None` without the
/// graft.
pub(super) fn advance(job: &mut MatrixJob<'_>, squares: f64) -> Option<Statistics> {
    let beta = job.options.betas[1];
    let given = job.state.get(GRADIENT_MEAN_SQUARE).map(|mut given| given.value(0, 0));
    let mut row = job.state.get(GRAFT)?;
    let [v, t, usual] = [0, 1, 2].map(|column| row.value(0, column));
    // The first gradient stands for all steps so far.
    let share = 1.0 - if v == 0.0 { beta.powf(t + 1.0) } else { beta };
    let mean_square = given.unwrap_or(squares);
    let (v, t) = (beta * v + share * mean_square, t + 1.0);
    row.set_value(0, 0, v);
    row.set_value(0, 1, t);
    Some(Statistics { v, t, usual, is_idle: mean_square == 0.0 })
}

/// The factor on O, given ⟨X, O⟩. It stores the average size, which a second call leaves as it is.
pub(super) fn factor(
    job: &mut MatrixJob<'_>,
    statistics @ Statistics { usual, is_idle, .. }: Statistics,
    iteration: &Iteration<'_>,
    alignment: f64,
) -> f64 {
    let [short, long] = <[usize; 2]>::from(job.matrix.sides()).map(|side| (side as f64).sqrt());
    let rms = iteration.norm / iteration.prescale / (short * long);
    let size = size(job.options, statistics, rms, alignment / short);
    if let Some(mut row) = job.state.get(GRAFT).filter(|_| !is_idle) {
        row.set_value(0, 2, usual + GRAFT_AVERAGING * (size - usual));
    }
    size * long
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
