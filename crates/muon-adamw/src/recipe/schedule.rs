//! Chooses each step's precision, and cuts the steps into runs, from the coefficients alone.
//!
//! The limits are set by inputs whose rounding errors are correlated, such as repeated rows. The
//! plain loop rounds equal rows alike and can be far better on them than on others, so the limits
//! keep to the contract's absolute bounds.

use super::Arithmetic;
use super::steps::{Step, growth, sensitivities};
use crate::options::{Dtype, Options};

/// Rounding noise in a null space grows with all later steps. 16 bits bear this much growth, which
/// five default steps nearly reach.
const SIXTEEN_BIT_GROWTH: f64 = 500.0;
/// int16 bears more if it starts from the input, whose equal rows it too rounds alike.
const INT16_GROWTH_FROM_INPUT: f64 = 6000.0;
/// Runs with a shift (`Run::shift_by_growth`) bear far more, the most if they start from the input,
/// and if the first then has at most two steps. Seven, nine and ten default steps nearly reach these.
const SHIFTED_GROWTH: f64 = 6000.0;
const SHIFTED_GROWTH_FROM_OPENING: f64 = 70_000.0;
const SHIFTED_GROWTH_FROM_INPUT: f64 = 250_000.0;
/// Bounds on the relative error of float32 for each unit of growth, and of cancellation.
const FLOAT32_NOISE: f64 = 1e-6;
const FLOAT32_CANCELLATION_NOISE: f64 = 1.25e-5;
/// The most [`Step::cancellation`] in each 16-bit type.
const INT16_CANCELLATION: f64 = 300.0;
const SHIFTED_CANCELLATION: f64 = 20.0;
const FLOAT16_CANCELLATION: f64 = 50.0;
/// The most of [`sensitivities`] in float16. The default has 23, and Polar Express 40 from step 2.
const FLOAT16_SENSITIVITY: f64 = 42.0;

/// Q is never corrected within a run, and its rounding errors rise with the cube of the run's
/// growth. Three default steps make 41.
const RUN_GROWTH: f64 = 64.0;
/// float64 that only leads up to float32 bears five default steps.
const EARLY_FLOAT64_RUN_GROWTH: f64 = 500.0;
/// The errors also add up with the run's length.
const LONGEST_RUN: usize = 5;
/// And they rise with the singular values that the run starts from. These bound the largest one
/// times the growth: in 16 bits, and in float32 where its full accuracy is asked for.
const SIXTEEN_BIT_REACH: f64 = 20.0;
const FLOAT32_REACH: f64 = 52.0;
/// The input has norm 1, so few of its singular values are large. In int16 that frees a first run
/// of this many steps from the bound above.
const LONGEST_INT16_OPENING: usize = 3;
/// The most growth³ times cancellation of two joined runs. Five default steps make 7e8.
const JOINED_ERROR: f64 = 8e8;
/// In floating point, real gradients with at most this short side come out up to three times more
/// accurate with the restart after step 2, and larger ones with it after step 3.
const FEW_DIRECTIONS: usize = 128;

/// What a run's products are made in, from the coarsest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Precision {
    /// int16 or float16, as the [`Arithmetic`] has it.
    Sixteen,
    /// float32.
    Float32,
    /// float64.
    Float64,
}

impl Precision {
    /// The floating-point type of this precision.
    pub fn dtype(self) -> Dtype {
        match self {
            Self::Sixteen => Dtype::Float16,
            Self::Float32 => Dtype::Float32,
            Self::Float64 => Dtype::Float64,
        }
    }
}

/// Whether int16 meets the accuracy that the options ask for at every step.
pub fn allows_sixteen_bits(options: &Options) -> bool {
    options.ns_dtype == Dtype::BFloat16 && int16_serves_all(&Step::all(options))
}

fn int16_serves_all(steps: &[Step]) -> bool {
    tail(steps, INT16_GROWTH_FROM_INPUT, INT16_CANCELLATION) == steps.len()
}

/// Whether the int16 runs before the last take a shift.
pub(super) fn takes_shifts(steps: &[Step]) -> bool {
    growth(steps) > SIXTEEN_BIT_GROWTH
}

/// Whether int16 may take all these steps in one run, given a matrix of high rank.
pub(super) fn may_join(steps: &[Step]) -> bool {
    let growth = growth(steps);
    let most_cancellation = JOINED_ERROR / growth.powi(3);
    steps.len() <= LONGEST_RUN && tail(steps, SIXTEEN_BIT_GROWTH, most_cancellation) == steps.len()
}

/// How many of the last steps keep within both limits.
fn tail(steps: &[Step], most_growth: f64, most_cancellation: f64) -> usize {
    let mut growth = 1.0;
    let is_within = |step: &&Step| {
        growth *= step.growth();
        growth <= most_growth && step.cancellation <= most_cancellation
    };
    steps.iter().rev().take_while(is_within).count()
}

/// The steps of each precision. Early ones need the most, because the rest amplify their errors.
fn stages(steps: &[Step], dtype: Dtype, arithmetic: Arithmetic) -> [(&[Step], Precision); 3] {
    let float32_or_less =
        |error: f64| tail(steps, error / FLOAT32_NOISE, error / FLOAT32_CANCELLATION_NOISE);
    let narrow = match dtype {
        Dtype::BFloat16 => float32_or_less(5e-2),
        Dtype::Float16 => float32_or_less(5e-3),
        Dtype::Float32 => float32_or_less(5e-4),
        _ => 0,
    };
    let sixteen = match arithmetic {
        _ if dtype != Dtype::BFloat16 => 0,
        Arithmetic::Int16 if int16_serves_all(steps) => steps.len(),
        Arithmetic::Int16 => {
            let shifted = match tail(steps, SHIFTED_GROWTH_FROM_INPUT, SHIFTED_CANCELLATION) {
                all if all == steps.len() => all,
                _ => tail(steps, SHIFTED_GROWTH, SHIFTED_CANCELLATION),
            };
            shifted.max(tail(steps, SIXTEEN_BIT_GROWTH, INT16_CANCELLATION))
        }
        Arithmetic::Float16 => {
            let from_the_end = sensitivities(steps).into_iter().rev();
            let insensitive = from_the_end.take_while(|&each| each <= FLOAT16_SENSITIVITY).count();
            tail(steps, SIXTEEN_BIT_GROWTH, FLOAT16_CANCELLATION).min(insensitive)
        }
        Arithmetic::Triangular | Arithmetic::General => 0,
    };
    let narrow = narrow.max(sixteen);
    let (early, rest) = steps.split_at(steps.len() - narrow);
    let (middle, late) = rest.split_at(narrow - sixteen);
    [(early, Precision::Float64), (middle, Precision::Float32), (late, Precision::Sixteen)]
}

/// The fewest safe runs for a matrix with sides `short` ≤ `long`.
pub(super) fn schedule(
    steps: &[Step],
    dtype: Dtype,
    arithmetic: Arithmetic,
    short: usize,
    long: usize,
) -> Vec<(&[Step], Precision)> {
    let mut runs = Vec::new();
    for (stage, precision) in stages(steps, dtype, arithmetic) {
        let is_sixteen = precision == Precision::Sixteen;
        let is_int16 = is_sixteen && arithmetic == Arithmetic::Int16;
        let gram_pays = match arithmetic {
            Arithmetic::Int16 | Arithmetic::Triangular => is_int16 || long > short,
            Arithmetic::General | Arithmetic::Float16 => 2 * long > 3 * short,
        };
        let is_safe = |run: &[Step], is_first: bool| {
            let longest = match gram_pays {
                true => LONGEST_RUN,
                // X is rounded to float16 after each run, and one step leaves too much growth.
                false if is_sixteen && is_first => 2,
                false => 1,
            };
            let is_opening = is_first && runs.is_empty() && run.len() <= LONGEST_INT16_OPENING;
            let reach = |most: f64| RUN_GROWTH.min(most / run[0].largest_input);
            let most_growth = match precision {
                Precision::Sixteen
                    if is_int16 && is_opening && growth(steps) <= SHIFTED_GROWTH_FROM_OPENING =>
                {
                    RUN_GROWTH
                }
                Precision::Sixteen => reach(SIXTEEN_BIT_REACH),
                Precision::Float32 if dtype == Dtype::Float32 => reach(FLOAT32_REACH),
                Precision::Float64 if dtype != Dtype::Float64 => EARLY_FLOAT64_RUN_GROWTH,
                Precision::Float32 | Precision::Float64 => RUN_GROWTH,
            };
            run.len() <= longest && growth(run) <= most_growth
        };
        let cut = cut_into_runs(stage, !is_sixteen && short <= FEW_DIRECTIONS, is_safe);
        runs.extend(cut.into_iter().map(|run| (run, precision)));
    }
    runs
}

/// Takes the longest run for which `is_safe(run, is_first)`, again and again. The one that is left
/// short comes first if `restart_early`, else last.
fn cut_into_runs(
    mut steps: &[Step],
    restart_early: bool,
    is_safe: impl Fn(&[Step], bool) -> bool,
) -> Vec<&[Step]> {
    let mut runs = Vec::new();
    while !steps.is_empty() {
        let take = |count: usize| match restart_early {
            true => (&steps[steps.len() - count..], &steps[..steps.len() - count]),
            false => steps.split_at(count),
        };
        let is_first =
            |rest: &[Step]| if restart_early { rest.is_empty() } else { runs.is_empty() };
        let longer = (2..=steps.len()).map(take);
        let (run, rest) =
            longer.take_while(|(run, rest)| is_safe(run, is_first(rest))).last().unwrap_or(take(1));
        runs.insert(if restart_early { 0 } else { runs.len() }, run);
        steps = rest;
    }
    runs
}
