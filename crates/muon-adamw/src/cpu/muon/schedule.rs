//! Orders the matrices of a step, and reserves the scratch memory for those in flight.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::ops::Range;

use super::MuonJob;
use super::passes::inputs;
use super::plan::MatrixPlan;
use crate::batching::Limits;
use crate::cpu::UpdateNorms;
use crate::cpu::access::Span;
use crate::cpu::gemm::FaerThreads;
use crate::cpu::gemm::int16::{Int16, Kernel};
use crate::cpu::parallel::{self, Team, Threads, threads_for};
use crate::cpu::scratch::Arena;
use crate::geometry::Matrix;
use crate::{Error, Result, memory};

/// Smaller matrices are not worth prefetching.
const FEWEST_PREFETCHED: usize = 2048;

/// One matrix, with the indices of its job and its plan.
struct Entry {
    job: usize,
    plan: usize,
    matrix: Matrix,
    /// The memory that the next entry reads first.
    upcoming: [Span; 2],
    norms: UpdateNorms,
}

/// Consecutive entries of which equally many fit in memory at once.
struct Wave {
    entries: Range<usize>,
    in_flight: usize,
    bytes_each: usize,
}

pub(in crate::cpu) struct Schedule {
    plans: Vec<MatrixPlan>,
    /// Largest first.
    entries: Vec<Entry>,
    waves: Vec<Wave>,
    uses_faer: bool,
    arena: Arena,
}

impl Schedule {
    pub fn new(
        jobs: &[MuonJob<'_>],
        kernel: Option<Kernel>,
        arena: &Arena,
        threads: &dyn Threads,
    ) -> Result<Self> {
        let (plans, mut entries) = list_matrices(jobs, kernel)?;
        let bytes = |entry: &Entry| plans[entry.plan].scratch_bytes;
        entries.sort_unstable_by_key(|entry| {
            (Reverse(bytes(entry)), entry.job, entry.matrix.parameter_row(0))
        });

        let mut waves: Vec<Wave> = Vec::new();
        let limits = jobs.iter().map(|job| Limits::of(job.options)).reduce(Limits::tightest);
        if let Some(limits) = limits {
            let fitting = |entry: &Entry| limits.capacity(bytes(entry)).min(threads.count().max(1));
            let mut start = 0;
            while let Some(first) = entries.get(start) {
                let count =
                    entries[start..].partition_point(|next| fitting(next) == fitting(first));
                let (in_flight, bytes_each) = (fitting(first).min(count), bytes(first));
                let wave = Wave { entries: start..start + count, in_flight, bytes_each };
                memory::push(&mut waves, wave)?;
                start += count;
            }
            let needed = waves.iter().map(|wave| wave.in_flight * wave.bytes_each).max();
            arena.reserve(needed.unwrap_or(0), limits.bytes)?;
        }
        let threads = threads_for(threads, entries.iter().map(|each| plans[each.plan].cost).sum());
        let uses_faer = plans.iter().any(MatrixPlan::uses_faer);
        if uses_faer {
            FaerThreads(threads).reserve()?
        } else {
            threads.start()
        }
        Ok(Self { plans, entries, waves, uses_faer, arena: arena.clone() })
    }

    /// Takes the jobs that it was made from. Adds each one's norms to `norms`, unless that is empty.
    pub fn run(
        mut self,
        jobs: &mut [MuonJob<'_>],
        norms: &mut [UpdateNorms],
        threads: &dyn Threads,
    ) {
        let threads = if self.uses_faer { &FaerThreads(threads) } else { threads };
        let (plans, measure) = (&self.plans, !norms.is_empty());
        let mut upcoming = Default::default();
        for entry in self.entries.iter_mut().rev() {
            entry.upcoming = std::mem::take(&mut upcoming);
            let Matrix { rows, columns, .. } = entry.matrix;
            if rows * columns >= FEWEST_PREFETCHED {
                // SAFETY: the jobs are borrowed exclusively, and this is the only part that lives.
                let job = unsafe { jobs[entry.job].part(entry.matrix, measure) };
                upcoming = inputs(&job, &Int16::first_window(job.order.arrange([rows, columns])));
            }
        }
        let run = |entry: &mut Entry, scratch: &mut &mut [u8], team: Team<'_>| {
            // SAFETY: the jobs are borrowed exclusively, and each matrix is in one entry.
            let job = unsafe { jobs[entry.job].part(entry.matrix, measure) };
            entry.norms = plans[entry.plan].run(job, entry.upcoming, scratch, team);
        };
        self.arena.with(|arena| {
            for Wave { entries, in_flight, bytes_each } in self.waves {
                let scratch = arena.chunks_mut(bytes_each).take(in_flight);
                let cost = |entry: &Entry| plans[entry.plan].cost;
                parallel::for_each(threads, &mut self.entries[entries], cost, scratch, run);
            }
        });
        for entry in self.entries.iter().filter(|_| measure) {
            norms[entry.job] += entry.norms;
        }
    }
}

/// Every matrix, and one plan for each pair of options and shape.
fn list_matrices(
    jobs: &[MuonJob<'_>],
    kernel: Option<Kernel>,
) -> Result<(Vec<MatrixPlan>, Vec<Entry>)> {
    let count = jobs.iter().map(|job| job.geometry.matrix_count()).sum();
    let (mut plans, mut entries) = (Vec::new(), memory::with_capacity(count)?);
    let (mut known, mut previous) = (HashMap::new(), None);
    for (index, job) in jobs.iter().enumerate() {
        for matrix in job.geometry.matrices() {
            let key = (std::ptr::from_ref(job.options), matrix.rows, matrix.columns);
            let plan = match previous {
                Some((same, plan)) if same == key => plan,
                _ => {
                    let bytes = (known.len() + 1) * size_of_val(&(key, index));
                    known.try_reserve(1).map_err(|_| Error::OutOfMemory { bytes })?;
                    *known.entry(key).or_insert(plans.len())
                }
            };
            previous = Some((key, plan));
            if plan == plans.len() {
                memory::headroom()?;
                job.options.check()?;
                memory::push(&mut plans, MatrixPlan::new(job.options, matrix, kernel))?;
            }
            let (upcoming, norms) = Default::default();
            entries.push(Entry { job: index, plan, matrix, upcoming, norms });
        }
    }
    Ok((plans, entries))
}
