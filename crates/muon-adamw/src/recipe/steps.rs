//! What each step of a coefficient table does to the singular values that can reach it.

use crate::options::{Options, Triple};

/// One step, which maps a singular value x to ax + bx³ + cx⁵.
#[derive(Clone, Copy, Debug)]
pub(super) struct Step {
    pub triple: Triple,
    /// The largest singular value that the steps before can have left.
    pub largest_input: f64,
    /// How far the terms cancel: ax at its largest, over the least that the step makes of a large
    /// singular value. Rounding errors of the terms are that much larger beside the result.
    pub cancellation: f64,
}

impl Step {
    pub(super) fn all(options: &Options) -> Vec<Self> {
        let mut largest = 1.0 / options.ns_coefficients.norm_margin();
        let step = |triple @ [a, ..]: Triple| {
            let largest_input = largest;
            let inside = turning_points(triple).into_iter().filter(|x| *x < largest_input);
            let outputs = inside.chain([largest_input]).map(|x| output(triple, x));
            largest = outputs.clone().map(f64::abs).fold(0.0, f64::max);
            // A change of sign passes through zero.
            let least = outputs.map(|x| (x * a.signum()).max(0.0)).fold(f64::INFINITY, f64::min);
            let cancellation =
                if least > 0.0 { a.abs() * largest_input / least } else { f64::INFINITY };
            Self { triple, largest_input, cancellation }
        };
        options.ns_coefficients.table(options.ns_steps).into_iter().map(step).collect()
    }

    /// The factor on the smallest singular values.
    pub(super) fn growth(&self) -> f64 {
        self.triple[0].abs()
    }
}

/// The factor of all these steps on the smallest singular values.
pub(super) fn growth(steps: &[Step]) -> f64 {
    steps.iter().map(Step::growth).product()
}

/// For each step, the most that the result changes for a relative error in that step's term ax,
/// over the largest result. Steep steps in a row raise it, though none of them cancels.
pub(super) fn sensitivities(steps: &[Step]) -> Vec<f64> {
    const SAMPLES: u32 = 512;
    let (mut most, mut inputs) = (vec![0.0_f64; steps.len()], vec![0.0; steps.len()]);
    let mut largest_result = 0.0_f64;
    for sample in 1..=SAMPLES {
        let mut x = (f64::from(sample) / f64::from(SAMPLES)).powi(2) * steps[0].largest_input;
        for (step, input) in steps.iter().zip(&mut inputs) {
            (*input, x) = (x, output(step.triple, x));
        }
        largest_result = largest_result.max(x.abs());
        let mut slope = 1.0;
        for ((step, x), most) in steps.iter().zip(&inputs).zip(&mut most).rev() {
            let [a, b, c] = step.triple;
            *most = most.max((a * x * slope).abs());
            slope *= a + x * x * (3.0 * b + 5.0 * c * x * x);
        }
    }
    most.into_iter().map(|change| change / largest_result).collect()
}

fn output([a, b, c]: Triple, x: f64) -> f64 {
    x * (a + x * x * (b + c * x * x))
}

/// The x ≥ 0 at which a + 3bx² + 5cx⁴ is zero. Those that do not exist are NaN or infinite.
fn turning_points([a, b, c]: Triple) -> [f64; 2] {
    // This form of the quadratic formula also holds for c = 0.
    let q = -(3.0 * b + (9.0 * b * b - 20.0 * a * c).sqrt().copysign(b)) / 2.0;
    [a / q, q / (5.0 * c)].map(f64::sqrt)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::options::Coefficients;

    #[test]
    fn the_extremes_are_those_of_a_fine_grid() {
        let cubic = Coefficients::Repeated([2.5, -1.4, 0.0]);
        let monotone = Coefficients::Repeated([2.0, -1.5, 0.5]);
        for ns_coefficients in
            [Coefficients::Jordan, Coefficients::PolarExpress, Coefficients::You, cubic, monotone]
        {
            let steps = Step::all(&Options { ns_coefficients, ..Options::default() });
            for pair in steps.windows(2) {
                let Step { triple: [a, b, c], largest_input, cancellation } = pair[0];
                let grid = (0..=100_000).map(|at| f64::from(at) * 1e-5 * largest_input);
                let outputs: Vec<f64> =
                    grid.map(|x| a * x + b * x.powi(3) + c * x.powi(5)).collect();
                let rising = outputs.windows(2).take_while(|pair| pair[0] < pair[1]).count();
                let largest = outputs.iter().copied().fold(0.0, f64::max);
                let least = outputs[rising..].iter().copied().fold(largest, f64::min);
                assert!((pair[1].largest_input / largest - 1.0).abs() < 1e-6);
                assert!((cancellation * least / (a * largest_input) - 1.0).abs() < 1e-4);
            }
        }
    }
}
