//! The first phase: accumulates momentum and writes the direction into the plane.

use super::job::MuonJob;
use super::plane::Plane;
use super::real::{Real, vectorized};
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
    let options = job.options;
    let gradients = job.lines(&job.input, matrix, plane.extent.orientation);
    let momenta =
        job.momentum.as_ref().map(|view| job.lines(view, matrix, plane.extent.orientation));
    let sign = if options.maximize { -1.0 } else { 1.0 };
    let rule = Rule {
        kept: S::from_f64(if rescale.is_none() { options.momentum } else { 1.0 }),
        added: S::from_f64(if rescale.is_none() { sign } else { 0.0 }),
        of_gradient: S::from_f64(if options.nesterov { sign } else { 0.0 }),
        of_momentum: S::from_f64(if options.nesterov { options.momentum } else { 1.0 }),
        factor: S::from_f64(rescale.unwrap_or(1.0)),
    };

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
                                |m| largest = rule.accumulate(x, g, m, largest),
                            ),
                            None => largest = rule.copy(x, g, largest),
                        }
                    }
                }
            },
        );
        peak.raise::<S>(largest);
    });
    peak.get()
}

/// M ← kept·M + added·G, then X ← factor·(of_gradient·G + of_momentum·M). Every option is a
/// number here, because a branch in these loops would stop them from vectorising well.
#[derive(Clone, Copy)]
struct Rule<S> {
    kept: S,
    added: S,
    of_gradient: S,
    of_momentum: S,
    factor: S,
}

impl<S: Real> Rule<S> {
    #[inline(always)]
    fn accumulate<T: Real>(
        self,
        x: &mut [T],
        g: &[S],
        m: &mut [S],
        mut largest: S::Bits,
    ) -> S::Bits {
        for ((x, &g), m) in x.iter_mut().zip(g).zip(m) {
            *m = self.kept * *m + self.added * g;
            let direction = self.of_gradient * g + self.of_momentum * *m;
            largest = largest.max(direction.magnitude_bits());
            *x = (self.factor * direction).cast();
        }
        largest
    }

    #[inline(always)]
    fn copy<T: Real>(self, x: &mut [T], direction: &[S], mut largest: S::Bits) -> S::Bits {
        for (x, &direction) in x.iter_mut().zip(direction) {
            largest = largest.max(direction.magnitude_bits());
            *x = (self.factor * direction).cast();
        }
        largest
    }
}
