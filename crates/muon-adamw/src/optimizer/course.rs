//! The bookkeeping of a step: `begin`, and then `skip` or `commit`.

use super::group::OnNonFinite;
use super::ledger::{Ledger, Record};
use crate::cpu::UpdateNorms;
use crate::state::MOST_SKIPS_IN_A_ROW;
use crate::{Error, NonFinite, Result};

/// What became of a step.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use = "the step may have been skipped because of a non-finite gradient"]
pub enum Outcome {
    /// Every parameter with a gradient was updated.
    Taken,
    /// A gradient was not finite, so no weight or state changed.
    Skipped(NonFinite),
}

impl Ledger {
    /// Checks the rates, which nothing has checked since they were set.
    pub fn begin(&self) -> Result<()> {
        let mut groups = self.groups.iter().enumerate();
        groups.try_for_each(|(index, group)| group.check_options(index, &group.options))
    }

    /// The largest magnitude that a parameter's gradient may have, or `None` if it is not checked.
    pub fn gradient_limit(&self, number: usize) -> Option<f64> {
        let (parameter, options) = self.parameter(number);
        let is_checked = self.config.on_nonfinite != OnNonFinite::Ignore;
        is_checked.then(|| options.gradient_limit(parameter.dtype))
    }

    /// Whether this step must measure how far it moves the weights.
    pub fn measures(&self) -> bool {
        self.config.track_updates || self.just_loaded
    }

    /// Counts a step that was not taken because the gradients of `spoiled` passed their limits.
    pub fn skip(&mut self, spoiled: &[usize]) -> Result<Outcome> {
        self.count(spoiled, |record| record.nonfinite += 1);
        self.skipped_steps += 1;
        self.skips_in_a_row += 1;
        let names = spoiled.iter().map(|&number| self.parameter(number).0.name.clone());
        let skip = NonFinite { parameters: names.collect(), in_a_row: self.skips_in_a_row };
        if self.config.on_nonfinite == OnNonFinite::Raise || skip.in_a_row >= MOST_SKIPS_IN_A_ROW {
            return Err(Error::NonFinite(skip));
        }
        Ok(Outcome::Skipped(skip))
    }

    /// Counts a step that updated the parameters `active`, with the movements that it measured.
    pub fn commit(&mut self, active: &[usize], movements: &[(usize, UpdateNorms)]) -> Outcome {
        self.count(active, |record| record.steps += 1);
        for &(number, moved) in movements {
            *self.records[self.places[number].0].movement.get_or_insert_default() += moved;
        }
        if !active.is_empty() {
            (self.skips_in_a_row, self.just_loaded) = (0, false);
        }
        Outcome::Taken
    }

    /// Adds ‖W‖² of a parameter that had no gradient to its group's last measurement, if any.
    pub fn measure_resting(&mut self, number: usize, weight_squared: f64) {
        if let Some(movement) = &mut self.records[self.places[number].0].movement {
            movement.weight_squared += weight_squared;
        }
    }

    /// Forgets the last measurements, and calls `add` once for each group of these parameters.
    fn count(&mut self, parameters: &[usize], add: impl Fn(&mut Record)) {
        let mut involved = vec![false; self.records.len()];
        parameters.iter().for_each(|&number| involved[self.places[number].0] = true);
        for (record, involved) in self.records.iter_mut().zip(involved) {
            record.movement = None;
            if involved {
                add(record);
            }
        }
    }
}
