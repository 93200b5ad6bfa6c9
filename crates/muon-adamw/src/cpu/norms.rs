//! Measures how far a step moves the weights.

use std::ops::AddAssign;
use std::sync::Mutex;

use smallvec::SmallVec;

use super::access::{self, Strided, StridedMut};
use super::parallel::{Team, lock};
use super::real::{Real, sum_of_squares, vectorized};

/// The old weights are copied to the stack this many at a time.
const PIECE: usize = 1024;

/// How far a step moved some weights.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct UpdateNorms {
    /// ‖ΔW‖².
    pub change_squared: f64,
    /// ‖W‖² before the step.
    pub weight_squared: f64,
}

impl AddAssign for UpdateNorms {
    fn add_assign(&mut self, other: Self) {
        self.change_squared += other.change_squared;
        self.weight_squared += other.weight_squared;
    }
}

/// [`access::for_each`] for a kernel whose first output is a weight. Returns zeros unless `measure`.
pub(super) fn for_each_measured<A: Real, S: Real, const W: usize>(
    team: Team<'_>,
    measure: bool,
    input: &Strided<'_>,
    outputs: [&mut StridedMut<'_>; W],
    kernel: impl Fn(&[A], [&mut [S]; W]) + Sync,
) -> UpdateNorms {
    let total = Mutex::new(UpdateNorms::default());
    access::fold(
        team,
        ([input], outputs, []),
        #[inline(always)]
        |mut norms, [input], mut outputs: [&mut [S]; W], []: [&mut [S]; 0]| {
            let step = if measure { PIECE } else { input.len() };
            let mut start = 0;
            while start < input.len() {
                let piece = start..input.len().min(start + step);
                let mut before = SmallVec::<[S; PIECE]>::new();
                if measure {
                    before.extend_from_slice(&outputs[0][piece.clone()]);
                }
                kernel(
                    &input[piece.clone()],
                    outputs.each_mut().map(|all| &mut all[piece.clone()]),
                );
                if measure {
                    norms += compare(&mut before, &outputs[0][piece]);
                }
                start += step;
            }
            norms
        },
        |norms| {
            if measure {
                *lock(&total) += norms;
            }
        },
    );
    total.into_inner().unwrap_or_default()
}

/// Inlined into its caller, the sums lose their vectors.
#[inline(never)]
fn compare<S: Real>(before: &mut [S], after: &[S]) -> UpdateNorms {
    vectorized(
        #[inline(always)]
        || {
            let weight_squared = sum_of_squares(before);
            before.iter_mut().zip(after).for_each(|(old, &new)| *old = new - *old);
            UpdateNorms { change_squared: sum_of_squares(before), weight_squared }
        },
    )
}
