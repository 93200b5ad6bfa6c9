//! Measures how far weights move, a piece at a time.

use std::ops::AddAssign;
use std::sync::Mutex;

use super::real::{Real, sum_of_squares, vectorized};
use super::threads::lock;
use crate::{Result, memory};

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

/// The movement of each tensor, which tasks add to. It has none if nothing is measured.
pub(super) struct Totals(Vec<Mutex<UpdateNorms>>);

impl Totals {
    pub(super) fn new(tensors: usize) -> Result<Self> {
        memory::collect((0..tensors).map(|_| Mutex::default())).map(Self)
    }

    pub(super) fn of(&self, tensor: usize) -> Total<'_> {
        self.0.get(tensor)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = UpdateNorms> {
        self.0.iter().map(|total| *lock(total))
    }
}

pub(super) type Total<'a> = Option<&'a Mutex<UpdateNorms>>;

/// One task's share of a total, which it adds when it is dropped.
pub(super) struct Meter<'a, S> {
    total: Total<'a>,
    moved: UpdateNorms,
    before: Vec<S>,
}

impl<'a, S: Real> Meter<'a, S> {
    pub(super) fn new(total: Total<'a>) -> Self {
        Self { total, moved: UpdateNorms::default(), before: Vec::new() }
    }

    /// Runs `change`, and measures its effect if there is a total.
    #[inline(always)]
    pub(super) fn watch(&mut self, weights: &mut [S], change: impl FnOnce(&mut [S])) {
        if self.total.is_some() {
            weights.clone_into(&mut self.before);
        }
        change(weights);
        if self.total.is_some() {
            self.compare(weights);
        }
    }

    /// Inlined into its callers, the sums lose their vectors.
    #[inline(never)]
    fn compare(&mut self, weights: &[S]) {
        let before = &mut self.before[..];
        self.moved += vectorized(
            #[inline(always)]
            || {
                let weight_squared = sum_of_squares(before);
                before.iter_mut().zip(weights).for_each(|(old, &new)| *old = new - *old);
                UpdateNorms { change_squared: sum_of_squares(before), weight_squared }
            },
        );
    }
}

impl<S> Drop for Meter<'_, S> {
    fn drop(&mut self) {
        if let Some(total) = self.total {
            *lock(total) += self.moved;
        }
    }
}
