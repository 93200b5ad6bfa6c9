//! A step in two halves: one that may fail and changes nothing, and one that writes.

use super::muon::Schedule;
use super::parallel::{Threads, threads_for};
use super::{ElementwiseJob, MasterWeight, MuonJob, UpdateNorms, access};
use crate::options::Options;
use crate::state::{ADAMW_MOMENTS, MASTER};
use crate::tensor::{View, ViewMut};
use crate::{Result, memory};

/// The work of one step, for [`Cpu::prepare`](super::Cpu::prepare).
#[derive(Default)]
pub struct Jobs<'a> {
    pub(super) muon: Vec<MuonJob<'a>>,
    elementwise: Vec<ElementwiseJob<'a>>,
    masters: Vec<MasterWeight<'a>>,
}

impl<'a> Jobs<'a> {
    /// Jobs that need no master weights.
    pub fn new(muon: Vec<MuonJob<'a>>, elementwise: Vec<ElementwiseJob<'a>>) -> Self {
        Self { muon, elementwise, masters: Vec::new() }
    }

    /// Adds a [`MuonJob::step`]. If `state` has a master weight, the step updates that and
    /// rounds it into the parameter.
    pub fn add_muon(
        &mut self,
        options: &'a Options,
        parameter: ViewMut<'a>,
        gradient: View<'a>,
        mut state: impl FnMut(&str) -> Option<ViewMut<'a>>,
    ) -> Result<()> {
        let weight = self.weight(parameter, state(MASTER))?;
        let job = MuonJob::step(options, weight, gradient, state)?;
        memory::push(&mut self.muon, job)
    }

    /// Adds a parameter's `step`-th AdamW step, counted from 1. `state` gives its moments, and any
    /// master weight, by name.
    pub fn add_adamw(
        &mut self,
        options: &'a Options,
        step: f64,
        parameter: ViewMut<'a>,
        gradient: View<'a>,
        mut state: impl FnMut(&str) -> Option<ViewMut<'a>>,
    ) -> Result<()> {
        let weight = self.weight(parameter, state(MASTER))?;
        let moments = ADAMW_MOMENTS.into_iter().map_while(state);
        let job = ElementwiseJob::adamw(options, step, weight, gradient, moments)?;
        memory::push(&mut self.elementwise, job)
    }

    /// The tensor that a job updates.
    fn weight(
        &mut self,
        parameter: ViewMut<'a>,
        master: Option<ViewMut<'a>>,
    ) -> Result<ViewMut<'a>> {
        let Some(master) = master else { return Ok(parameter) };
        // SAFETY: both views stay private to `self`, and `Prepared::run` uses one at a time.
        let alias = unsafe { master.alias() };
        memory::push(&mut self.masters, MasterWeight::new(parameter, alias)?)?;
        Ok(master)
    }
}

/// A step that has passed its checks and holds all the memory that it needs. Several may be alive
/// at once, and run in any order. Dropping one changes nothing.
pub struct Prepared<'a> {
    jobs: Jobs<'a>,
    schedule: Schedule,
    measure: bool,
    /// A zero for each job, or nothing unless `measure`.
    norms: Vec<UpdateNorms>,
}

impl<'a> Prepared<'a> {
    pub(super) fn new(
        jobs: Jobs<'a>,
        schedule: Schedule,
        measure: bool,
        threads: &dyn Threads,
    ) -> Result<Self> {
        let count = if measure { jobs.muon.len() + jobs.elementwise.len() } else { 0 };
        let norms = memory::collect(std::iter::repeat_n(UpdateNorms::default(), count))?;
        let sizes = jobs.elementwise.iter().map(ElementwiseJob::elements);
        let sizes = sizes.chain(jobs.masters.iter().map(MasterWeight::elements));
        threads_for(threads, sizes.map(access::pass_cost).sum()).start();
        Ok(Self { jobs, schedule, measure, norms })
    }

    /// Takes the step. On the thread that prepared it, with the same `threads`, it allocates
    /// nothing. If it measures, it returns the norms of Muon's jobs and then of the others, each in
    /// the order of their adding.
    pub fn run(self, threads: &dyn Threads) -> Vec<UpdateNorms> {
        let Self { jobs, schedule, measure, mut norms } = self;
        let Jobs { mut muon, mut elementwise, mut masters } = jobs;
        MasterWeight::take_outside_writes(&mut masters, threads);
        schedule.run(&mut muon, &mut norms, threads);
        access::for_each_tensor(
            threads,
            &mut elementwise,
            ElementwiseJob::elements,
            |job, team| {
                job.run(measure, team);
            },
        );
        MasterWeight::round_into_parameters(&mut masters, threads);
        let others = norms.iter_mut().skip(muon.len()).zip(&elementwise);
        others.for_each(|(norms, job)| *norms = job.norms);
        norms
    }
}
