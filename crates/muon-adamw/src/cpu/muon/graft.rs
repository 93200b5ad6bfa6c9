//! `lr_scale="graft_adamw"`: gives a matrix's update the size of AdamW's step.

use super::job::MatrixJob;
use super::momentum::Momentum;
use crate::cpu::access::{self, Strided};
use crate::cpu::fixed_point::{Mean, Partial};
use crate::cpu::parallel::Team;
use crate::cpu::real::{Real, with_real};
use crate::options::Options;
use crate::state::{GRADIENT_MEAN_SQUARE, GRAFT};

/// The update's first-order descent, as a share of ‖Û‖² / √v̂.
pub const GRAFT_FACTOR: f64 = 0.9;

/// The factor on O that makes its first-order descent about Adam's, with one second moment for the
/// matrix. This is grafting (Agarwal et al.), and the floor on √v̂ is Adafactor's update clipping
/// (Shazeer and Stern). `norm` is ‖U‖, and `alignment` is ⟨X, O⟩.
fn rule(
    options: &Options,
    [v, t, w]: [f64; 3],
    shape: [usize; 2],
    norm: f64,
    alignment: f64,
) -> f64 {
    let norm = norm / if options.nesterov { 1.0 + options.momentum * w } else { w };
    let rms = norm / ((shape[0] * shape[1]) as f64).sqrt();
    let root = (v / (1.0 - options.betas[1].powf(t))).sqrt();
    let factor = GRAFT_FACTOR * norm / ((root.max(rms) + options.eps) * alignment);
    if alignment > 0.0 && factor.is_finite() { factor } else { 0.0 }
}

/// The orthogonalised matrix O = `gain`·`x` of a direction U, which was multiplied by `prescale`
/// and then had this `norm`.
pub(super) struct Orthogonalized<'a> {
    pub x: &'a Strided<'a>,
    pub gain: f64,
    pub prescale: f64,
    pub norm: f64,
}

/// Updates the matrix's statistics, and returns the factor on O. `None` if it has none.
pub(super) fn advance(
    job: &mut MatrixJob<'_>,
    o: &Orthogonalized<'_>,
    team: Team<'_>,
) -> Option<f64> {
    let (options, shape) = (job.options, [job.matrix.rows, job.matrix.columns]);
    let given = job.state.get(GRADIENT_MEAN_SQUARE).map(|mut it| it.value(0, 0));
    let dtype = job.momentum.as_ref().map_or(job.input.dtype, |momentum| momentum.dtype);
    let [mean_square, mean_product] = with_real!(dtype, S => measure::<S>(job, o, team));
    let alignment = mean_product / o.norm * o.gain * (shape[0] * shape[1]) as f64;

    let (mut row, beta) = (job.state.get(GRAFT)?, options.betas[1]);
    let [v, t, w] = [0, 1, 2].map(|column| row.value(0, column));
    let v = beta * v + (1.0 - beta) * given.unwrap_or(mean_square);
    let statistics = [v, t + 1.0, options.momentum * w + 1.0];
    (0..3).for_each(|column| row.set_value(0, column, statistics[column]));
    Some(rule(options, statistics, shape, o.norm / o.prescale, alignment))
}

/// The means of G² and of `prescale`·U·`x`. The workspace no longer holds U, so it is formed again.
fn measure<S: Real>(job: &MatrixJob<'_>, o: &Orthogonalized<'_>, team: Team<'_>) -> [f64; 2] {
    let (options, (short, long)) = (job.options, job.matrix.sides());
    let (momentum, direction) = match &job.momentum {
        Some(momentum) => (&**momentum, Momentum::<S>::new(options, Some(o.prescale))),
        None => (&job.input, Momentum::finished(o.prescale)),
    };
    let mean_square = o.norm * o.norm / (short * long) as f64;
    let of_gradient = mean_square * (1.0 - options.momentum) / o.prescale / o.prescale;
    let mut means = [of_gradient, mean_square * (short as f64).sqrt()].map(Mean::near);
    loop {
        let [squares, products] = &means;
        access::fold::<S, S, S, [Partial<S>; 2], 3, 0, 0>(
            team,
            ([&job.input, momentum, o.x], [], []),
            #[inline(always)]
            |[mut first, mut second], [g, m, x], [], []| {
                for ((&g, &m), &x) in g.iter().zip(m).zip(x) {
                    first = squares.add(first, g * g);
                    second = products.add(second, direction.scaled(g, m) * x);
                }
                [first, second]
            },
            |partials| means.iter().zip(partials).for_each(|(mean, it)| mean.merge::<S>(it)),
        );
        if let [Some(first), Some(second)] = means.each_mut().map(|it| it.finish::<S>(short * long))
        {
            return [first, second];
        }
    }
}
