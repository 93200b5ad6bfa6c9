//! A step in two halves: one that may fail and changes nothing, and one that writes.

use super::muon::Schedule;
use super::parallel::{Team, Threads, threads_for};
use super::{ElementwiseJob, MuonJob, StateViews, UpdateNorms, access};
use crate::options::Options;
use crate::tensor::{View, ViewMut};
use crate::{Result, memory};

/// The work of one step, for [`Cpu::prepare`](super::Cpu::prepare). It advances no counter.
#[derive(Default)]
pub struct Jobs<'a> {
    /// What must be done after Muon's matrices are.
    later: Vec<ElementwiseJob<'a>>,
    pub(super) muon: Vec<MuonJob<'a>>,
    elementwise: Vec<ElementwiseJob<'a>>,
}

impl<'a> Jobs<'a> {
    /// Starts with these jobs.
    pub fn new(muon: Vec<MuonJob<'a>>, elementwise: Vec<ElementwiseJob<'a>>) -> Self {
        Self { later: Vec::new(), muon, elementwise }
    }

    /// Adds a parameter's Muon step.
    #[inline(always)]
    pub fn add_muon(
        &mut self,
        options: &'a Options,
        parameter: ViewMut<'a>,
        gradient: View<'a>,
        state: StateViews<impl FnMut(&str) -> Option<ViewMut<'a>>>,
    ) -> Result<()> {
        // SAFETY: both jobs stay private to `self`, and `Prepared::run` keeps their order.
        let job = unsafe { MuonJob::step(options, parameter, gradient, state, &mut self.later) }?;
        self.push_muon(job)
    }

    /// Adds a parameter's `step`-th AdamW step, counted from 1.
    pub fn add_adamw(
        &mut self,
        options: &'a Options,
        step: f64,
        parameter: ViewMut<'a>,
        gradient: View<'a>,
        state: StateViews<impl FnMut(&str) -> Option<ViewMut<'a>>>,
    ) -> Result<()> {
        self.push(ElementwiseJob::adamw(options, step, parameter, gradient, state)?)
    }

    /// Adds a job on matrices.
    #[inline(always)]
    pub fn push_muon(&mut self, job: MuonJob<'a>) -> Result<()> {
        memory::push(&mut self.muon, job)
    }

    /// Adds an element-wise job.
    pub fn push(&mut self, job: ElementwiseJob<'a>) -> Result<()> {
        memory::push(&mut self.elementwise, job)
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
        let sizes = jobs.later.iter().chain(&jobs.elementwise).map(ElementwiseJob::elements);
        threads_for(threads, sizes.map(access::pass_cost).sum()).start();
        Ok(Self { jobs, schedule, measure, norms })
    }

    /// Takes the step. On the thread that prepared it, with the same `threads`, it allocates
    /// nothing. If it measures, it returns the norms of Muon's jobs and then of the others, each in
    /// the order of their adding.
    pub fn run(self, threads: &dyn Threads) -> Vec<UpdateNorms> {
        let Self { jobs, schedule, measure, mut norms } = self;
        let Jobs { mut later, mut muon, mut elementwise } = jobs;
        let run = |jobs: &mut [ElementwiseJob<'_>]| {
            let run = |job: &mut ElementwiseJob<'_>, team: Team<'_>| job.run(measure, team);
            access::for_each_tensor(threads, jobs, ElementwiseJob::elements, run);
        };
        schedule.run(&mut muon, &mut norms, threads);
        run(&mut later);
        run(&mut elementwise);
        let others = norms.iter_mut().skip(muon.len()).zip(&elementwise);
        others.for_each(|(norms, job)| *norms = job.norms);
        norms
    }
}
