//! Before Newton-Schulz: accumulates the momentum, and forms the direction from it.

use super::job::MatrixJob;
use crate::cpu::access::{self, Strided, StridedMut};
use crate::cpu::amax::Amax;
use crate::cpu::parallel::Team;
use crate::cpu::real::{Real, with_real};
use crate::options::{Dtype, Options};

/// Elements within this many octaves of 1 can be squared and summed in float32.
const SAFE_OCTAVES: f64 = 30.0;

/// Writes the direction to `x`, and returns its largest magnitude. With `rescale` it is a second
/// pass, which multiplies the direction by that.
pub(super) fn load<T: Real>(
    job: &mut MatrixJob<'_>,
    mut x: StridedMut<'_>,
    rescale: Option<f64>,
    team: Team<'_>,
) -> f64 {
    let (dtype, amax) = (job.dtype(), Amax::default());
    with_real!(dtype, S => {
        let rule = rescale.map_or(Momentum::<S>::new(job.options), |by| Momentum::again(job, by));
        let momentum = job.momentum.as_mut();
        rule.run::<T>(&job.input, momentum, Some(&mut x), team, |largest| amax.raise::<S>(largest));
    });
    amax.get()
}

/// The power of two that keeps the squares of a direction in range, unless it is not finite.
pub(super) fn prescale(job: &MatrixJob<'_>, amax: f64) -> Option<f64> {
    let octaves = amax.max(job.options.norm_eps()).log2();
    if amax == f64::INFINITY {
        None
    } else if amax == 0.0 || octaves.abs() <= SAFE_OCTAVES {
        Some(1.0)
    } else {
        let most = if job.dtype() == Dtype::Float64 { 1022.0 } else { 120.0 };
        Some((-octaves.round().clamp(-most, most)).exp2())
    }
}

/// M ← kept·M + added·G, then X ← factor·(of_gradient·G + of_momentum·M). Every option is a number
/// here, because a branch in the loops would stop them from vectorising well.
#[derive(Clone, Copy)]
pub(in crate::cpu) struct Momentum<S> {
    kept: S,
    added: S,
    of_gradient: S,
    of_momentum: S,
    factor: S,
}

impl<S: Real> Momentum<S> {
    pub fn new(options: &Options) -> Self {
        let sign = if options.maximize { -1.0 } else { 1.0 };
        Self {
            kept: S::from_f64(options.momentum),
            added: S::from_f64(sign),
            of_gradient: S::from_f64(if options.nesterov { sign } else { 0.0 }),
            of_momentum: S::from_f64(if options.nesterov { options.momentum } else { 1.0 }),
            factor: S::from_f64(1.0),
        }
    }

    /// For a further pass, which gives the first one's direction times `rescale`, and leaves M.
    pub(super) fn again(job: &MatrixJob<'_>, rescale: f64) -> Self {
        let [zero, one, factor] = [0.0, 1.0, rescale].map(S::from_f64);
        let first = Self { factor, ..Self::new(job.options) };
        match &job.momentum {
            Some(momentum) if momentum.is_updated_later() => first,
            Some(_) => Self { kept: one, added: zero, ..first },
            None => Self { kept: one, added: zero, of_gradient: one, of_momentum: zero, factor },
        }
    }

    /// An element of X.
    #[inline(always)]
    pub(super) fn scaled(self, g: S, m: S) -> S {
        self.factor * self.direction(g, self.advanced(g, m))
    }

    #[inline(always)]
    fn advanced(self, g: S, m: S) -> S {
        self.kept * m + self.added * g
    }

    #[inline(always)]
    fn direction(self, g: S, m: S) -> S {
        self.of_gradient * g + self.of_momentum * m
    }

    /// Without a momentum, the input is the finished direction. `finish` gets the largest magnitude
    /// of each patch of it that is written to `x`, before `factor`.
    pub fn run<T: Real>(
        self,
        input: &Strided<'_>,
        momentum: Option<&mut StridedMut<'_>>,
        x: Option<&mut StridedMut<'_>>,
        team: Team<'_>,
        finish: impl Fn(S::Bits) + Sync,
    ) {
        match (momentum, x.map(StridedMut::write_only)) {
            (Some(m), Some(x)) => access::fold(
                team,
                ([input], [m], [x]),
                #[inline(always)]
                |largest, [g], [m], [x]| self.accumulate::<T>(largest, g, m, x),
                finish,
            ),
            (None, Some(x)) => access::fold(
                team,
                ([input], [], [x]),
                #[inline(always)]
                |largest, [direction], []: [&mut [S]; 0], [x]| {
                    self.write::<T>(largest, direction.iter().copied(), x)
                },
                finish,
            ),
            (Some(m), None) => access::for_each(
                team,
                [input],
                [m],
                #[inline(always)]
                |[g], [m]| self.advance(g, m).for_each(drop),
            ),
            (None, None) => {}
        }
    }

    #[inline(always)]
    fn accumulate<T: Real>(self, largest: S::Bits, g: &[S], m: &mut [S], x: &mut [T]) -> S::Bits {
        self.write(largest, self.advance(g, m), x)
    }

    /// Updates the momentum, and yields the direction.
    #[inline(always)]
    fn advance(self, g: &[S], m: &mut [S]) -> impl Iterator<Item = S> {
        g.iter().zip(m).map(move |(&g, m)| {
            *m = self.advanced(g, *m);
            self.direction(g, *m)
        })
    }

    #[inline(always)]
    fn write<T: Real>(
        self,
        mut largest: S::Bits,
        direction: impl Iterator<Item = S>,
        x: &mut [T],
    ) -> S::Bits {
        for (x, direction) in x.iter_mut().zip(direction) {
            largest = largest.max(direction.magnitude_bits());
            *x = (self.factor * direction).cast();
        }
        largest
    }
}
