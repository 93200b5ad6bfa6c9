//! The step, on any back end: resolve, validate, reserve, write.

use super::backend::{Job, PreparedStep, StepBackend, StepState};
use super::{Buffer, Group, MuonAdamW, OnNonFinite, State, conversion};
use crate::memory::try_collect;
use crate::state::{
    Initial, MOMENTS, MOST_SKIPS_IN_A_ROW, REMAINDER, first_graft_row, rounding_seed,
};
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

#[doc(hidden)]
impl<B: StepBackend> MuonAdamW<B> {
    /// Takes a whole step or none. Each input comes with its parameter's index.
    pub fn step_by_index(&mut self, inputs: Vec<(usize, B::Input<'_>)>) -> Result<Outcome> {
        self.check_options()?;
        let (measure, policy) = (self.measures_updates(), self.config.on_nonfinite);
        let mut jobs = resolve(&self.groups, &self.positions, &mut self.states, inputs, policy)?;

        let nonfinite = self.backend.validate(&jobs)?;
        if !nonfinite.is_empty() {
            let names = nonfinite.iter().map(|&at| Ok(jobs[at].parameter.name.clone()));
            let parameters = try_collect(names)?;
            let in_a_row = self.counters.count_skip(nonfinite.iter().map(|&at| jobs[at].group));
            let skip = NonFinite { parameters, in_a_row };
            let is_error = policy == OnNonFinite::Raise || in_a_row >= MOST_SKIPS_IN_A_ROW;
            return if is_error { Err(Error::NonFinite(skip)) } else { Ok(Outcome::Skipped(skip)) };
        }

        jobs.iter_mut().try_for_each(|job| reserve_state(&self.backend, job))?;
        let prepared = self.backend.prepare(&mut jobs, measure)?;

        // Nothing has changed so far, and nothing is allocated from here on.
        self.counters.clear_norms();
        prepared.run(|group, norms| self.counters.add_norms(group, norms)).map_err(Into::into)?;
        self.counters.count_step(jobs.iter().map(|job| job.group));
        jobs.into_iter().for_each(|job| job.state.commit());
        Ok(Outcome::Taken)
    }

    /// Whether the next step measures its update norms.
    pub fn measures_updates(&self) -> bool {
        self.config.track_updates || self.counters.just_loaded
    }

    /// Adds ‖W‖² of an inactive parameter to its group's norms of the last step, if it has any.
    pub fn add_inactive_norm(&mut self, index: usize, weight_squared: f64) {
        if let Some(norms) = &mut self.counters.groups[self.positions[index].0].norms {
            norms.weight_squared += weight_squared;
        }
    }
}

/// Pairs each input with its parameter, options and state.
fn resolve<'a, 'input, B: StepBackend>(
    groups: &'a [Group],
    positions: &[(usize, usize)],
    states: &'a mut [State<B::Tensor>],
    mut inputs: Vec<(usize, B::Input<'input>)>,
    policy: OnNonFinite,
) -> Result<Vec<Job<'a, 'input, B>>> {
    inputs.sort_unstable_by_key(|&(index, _)| index);
    let mut states = states.iter_mut().enumerate();
    try_collect(inputs.into_iter().map(|(index, input)| {
        let (group, position) = positions[index];
        let (parameter, options) = (&groups[group].parameters[position], &groups[group].options);
        let Some((_, stored)) = states.find(|&(at, _)| at == index) else {
            return Err(parameter.refusal("it is given twice; sum its gradients"));
        };
        let state = StepState { schema: parameter.schema(options)?, stored, added: State::new() };
        let is_checked = policy != OnNonFinite::Ignore;
        let gradient_limit = is_checked.then(|| options.gradient_limit(parameter.dtype));
        Ok(Job { index, group, parameter, options, gradient_limit, input, state })
    }))
}

/// Zeros serve for a master weight too: a back end first copies each element of the parameter that
/// differs from its rounded master, because it takes that for a write by the user.
fn reserve_state<B: StepBackend>(backend: &B, job: &mut Job<'_, '_, B>) -> Result<()> {
    let has_momentum =
        [MOMENTS[0].name, MOMENTS[0].codes].iter().any(|name| job.state.stored.contains_key(name));
    for entry in &job.state.schema {
        if !job.state.stored.contains_key(entry.name) {
            let remainder = job.state.stored.get(REMAINDER);
            let buffer = match (entry.initial, remainder) {
                (Initial::Parameter, Some(remainder)) => {
                    let weight = B::download_weight(&job.input)?;
                    conversion::master(entry, &weight, &*B::download(remainder)?)?
                }
                (Initial::Seed, _) => Buffer::new(entry, |_| rounding_seed(job.index).into())?,
                (Initial::Graft, _) => {
                    let row = first_graft_row(job.options.momentum, has_momentum);
                    Buffer::new(entry, |at| row[at % 3])?
                }
                _ => Buffer::new(entry, |_| 0.0)?,
            };
            job.state.added.insert(entry.name, backend.upload(job.index, entry.name, buffer)?);
        }
    }
    Ok(())
}
