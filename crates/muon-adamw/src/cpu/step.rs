//! A step in two halves: one that may fail and changes nothing, and one that writes.

use super::adamw::AdamWJob;
use super::job::MuonJob;
use super::masters::Mastered;
use super::norms::{Totals, UpdateNorms};
use super::schedule::Schedule;
use super::threads::Threads;
use crate::options::Options;
use crate::tensor::{View, ViewMut};
use crate::{Result, memory};

/// The work of one step, for [`Cpu::prepare`](super::Cpu::prepare).
#[derive(Default)]
pub struct Jobs<'a> {
    pub(super) muon: Vec<MuonJob<'a>>,
    pub(super) adamw: Vec<AdamWJob<'a>>,
    masters: Vec<Mastered<'a>>,
}

impl<'a> From<Vec<MuonJob<'a>>> for Jobs<'a> {
    fn from(muon: Vec<MuonJob<'a>>) -> Self {
        Self { muon, ..Self::default() }
    }
}

impl<'a> Jobs<'a> {
    /// Adds a [`MuonJob::step`]. If the parameter has a `master` copy, the step updates that and
    /// rounds it into the parameter.
    pub fn add_muon(
        &mut self,
        options: &'a Options,
        parameter: ViewMut<'a>,
        master: Option<ViewMut<'a>>,
        gradient: View<'a>,
        momentum: ViewMut<'a>,
        row_moment: Option<ViewMut<'a>>,
    ) -> Result<()> {
        let weight = self.weight(parameter, master)?;
        let job = MuonJob::step(options, weight, gradient, momentum, row_moment)?;
        memory::push(&mut self.muon, job)
    }

    /// Adds a parameter's `step`-th AdamW step, counted from 1. `moments` are the first and the
    /// second moment, and under `amsgrad` the largest second one.
    pub fn add_adamw(
        &mut self,
        options: &'a Options,
        step: f64,
        parameter: ViewMut<'a>,
        master: Option<ViewMut<'a>>,
        gradient: View<'a>,
        moments: impl IntoIterator<Item = ViewMut<'a>>,
    ) -> Result<()> {
        let weight = self.weight(parameter, master)?;
        let job = AdamWJob::new(options, step, weight, gradient, memory::collect(moments)?);
        memory::push(&mut self.adamw, job)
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
        memory::push(&mut self.masters, Mastered::new(parameter, alias)?)?;
        Ok(master)
    }
}

/// A step that has passed its checks and holds all the memory that it needs. Several may be alive
/// at once, and run in any order. Dropping one changes nothing.
pub struct Prepared<'a> {
    jobs: Jobs<'a>,
    schedule: Schedule,
    totals: [Totals; 2],
    norms: Vec<UpdateNorms>,
}

impl<'a> Prepared<'a> {
    pub(super) fn new(jobs: Jobs<'a>, schedule: Schedule, measure: bool) -> Result<Self> {
        let [muon, adamw] = [jobs.muon.len(), jobs.adamw.len()].map(|n| n * usize::from(measure));
        let totals = [Totals::new(muon)?, Totals::new(adamw)?];
        Ok(Self { jobs, schedule, totals, norms: memory::with_capacity(muon + adamw)? })
    }

    /// Takes the step, on the threads that it was prepared for. If it was asked to measure, it
    /// returns the norms of Muon's jobs and then of AdamW's, each in the order of their adding.
    pub fn run(self, threads: &dyn Threads) -> Vec<UpdateNorms> {
        let Self { mut jobs, schedule, totals, mut norms } = self;
        Mastered::take_outside_writes(&mut jobs.masters, threads);
        schedule.run(&jobs.muon, &totals[0], threads);
        AdamWJob::run(&mut jobs.adamw, &totals[1], threads);
        Mastered::round_into_parameters(&mut jobs.masters, threads);
        norms.extend(totals.iter().flat_map(Totals::iter));
        norms
    }
}
