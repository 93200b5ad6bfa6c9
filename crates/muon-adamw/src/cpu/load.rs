//! The first phase: accumulates momentum and writes the direction into the plane.

use super::job::MuonJob;
use super::plane::Plane;
use super::real::{Real, vectorized};
use super::rules::Momentum;
use super::scan::Peak;
use super::team::Team;
use crate::geometry::Matrix;
use crate::options::Dtype;

/// Entries within this many octaves of 1 can be squared and summed in float32.
const SAFE_OCTAVES: f64 = 30.0;

/// Loads one matrix, and returns the power of two that it was multiplied by to keep its squares
/// in range. `None` if it is not finite, which the integer kernels would not notice.
pub(super) fn load<T: Real>(
    job: &MuonJob<'_>,
    matrix: Matrix,
    plane: Plane<'_, T>,
    team: Team<'_>,
) -> Option<f64> {
    let widest = job.momentum.as_deref().unwrap_or(&job.input).dtype();
    let (pass, most_octaves): (Pass<T>, f64) = match widest {
        Dtype::Float64 => (pass::<f64, T>, 1000.0),
        _ => (pass::<f32, T>, 120.0),
    };
    let peak = pass(job, matrix, plane, team, None);
    let octaves = peak.max(job.options.ns_eps).log2();
    if peak == f64::INFINITY {
        None
    } else if peak == 0.0 || octaves.abs() <= SAFE_OCTAVES {
        Some(1.0)
    } else {
        let factor = (-octaves.round().clamp(-most_octaves, most_octaves)).exp2();
        pass(job, matrix, plane, team, Some(factor));
        Some(factor)
    }
}

type Pass<T> = fn(&MuonJob<'_>, Matrix, Plane<'_, T>, Team<'_>, Option<f64>) -> f64;

/// Computes in `S` and returns the direction's largest magnitude. With `rescale` it is a second
/// pass, and leaves the momentum as the first pass made it.
fn pass<S: Real, T: Real>(
    job: &MuonJob<'_>,
    matrix: Matrix,
    plane: Plane<'_, T>,
    team: Team<'_>,
    rescale: Option<f64>,
) -> f64 {
    let gradients = job.lines(&job.input, matrix, plane.extent.orientation);
    let momenta =
        job.momentum.as_ref().map(|view| job.lines(view, matrix, plane.extent.orientation));
    let rule = Momentum::<S>::new(job.options, rescale);

    let peak = Peak::default();
    plane.for_each_patch(team, momenta.iter().chain([&gradients]), |lines, places| {
        let mut gradient = gradients.cursor::<S>(places.clone());
        let mut momentum = momenta.as_ref().map(|momenta| momenta.cursor::<S>(places.clone()));
        let mut largest = S::Bits::default();
        vectorized(
            #[inline(always)]
            || {
                for line in lines {
                    // SAFETY: patches are disjoint and lie within the matrix, and the matrices of
                    // a job are disjoint.
                    unsafe {
                        let (x, g) = (plane.line(line, places.clone()), gradient.read(line));
                        match &mut momentum {
                            Some(momentum) => momentum.rewrite(
                                line,
                                true,
                                #[inline(always)]
                                |m| rule.accumulate(x, g, m, &mut largest),
                            ),
                            None => rule.copy(x, g, &mut largest),
                        }
                    }
                }
            },
        );
        peak.raise::<S>(largest);
    });
    peak.get()
}
