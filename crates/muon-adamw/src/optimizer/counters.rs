//! Counts the steps that were taken and skipped, and keeps the last step's update norms.

use itertools::Itertools;

use crate::cpu::UpdateNorms;

#[derive(Debug, Default)]
pub(super) struct Counters {
    pub groups: Vec<GroupCounters>,
    pub skipped_steps: usize,
    pub skips_in_a_row: usize,
    /// Whether no step has been taken since a checkpoint was loaded.
    pub just_loaded: bool,
}

#[derive(Debug, Default)]
pub(super) struct GroupCounters {
    pub steps: usize,
    pub nonfinite: usize,
    pub norms: Option<UpdateNorms>,
}

impl Counters {
    /// Takes the group of each updated parameter, in order.
    pub(super) fn count_step(&mut self, groups: impl Iterator<Item = usize>) {
        for group in groups.dedup() {
            self.groups[group].steps += 1;
            (self.skips_in_a_row, self.just_loaded) = (0, false);
        }
    }

    /// Takes the group of each non-finite gradient, in order. Returns the skips in a row.
    pub(super) fn count_skip(&mut self, groups: impl Iterator<Item = usize>) -> usize {
        self.clear_norms();
        groups.dedup().for_each(|group| self.groups[group].nonfinite += 1);
        self.skipped_steps += 1;
        self.skips_in_a_row += 1;
        self.skips_in_a_row
    }

    pub(super) fn clear_norms(&mut self) {
        self.groups.iter_mut().for_each(|group| group.norms = None);
    }

    pub(super) fn add_norms(&mut self, group: usize, norms: UpdateNorms) {
        *self.groups[group].norms.get_or_insert_default() += norms;
    }
}
