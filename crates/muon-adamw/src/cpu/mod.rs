//! The native CPU back end: runs Muon jobs on tensors in host memory.
//!
//! The bits of a result depend on neither the threads, the batch limits nor the memory layout.

pub(crate) mod adamw;
mod ends;
mod engine;
mod float;
mod int16;
mod job;
mod lines;
mod load;
mod masters;
mod movement;
mod normuon;
mod plane;
pub(crate) mod real;
mod route;
mod rules;
mod scan;
mod scratch;
mod sharing;
mod spans;
mod store;
mod team;
mod threads;
mod triangle;

use std::collections::HashMap;

pub use adamw::AdamWFactors;
pub use ends::{accumulate, apply};
pub use int16::InstructionSet;
pub use job::MuonJob;
pub use masters::Mastered;
pub use movement::Movement;
pub use normuon::NORMUON_EPS;
#[doc(hidden)]
pub use real::prefetch;
pub use scan::peaks;
pub use threads::{Pool, Threads};

use self::int16::Kernel;
use self::movement::Totals;
use self::route::{Item, Route};
use self::scratch::Arena;
use crate::batching::Limits;
use crate::{Error, Result};

/// The back end. It keeps its scratch memory from one run to the next.
#[derive(Debug)]
pub struct Cpu {
    instruction_set: InstructionSet,
    kernel: Option<Kernel>,
    arena: Arena,
}

impl Cpu {
    /// Uses the instruction set that `MUON_ADAMW_ISA` names, or else the fastest that there is.
    pub fn new() -> Result<Self> {
        let Ok(name) = std::env::var("MUON_ADAMW_ISA") else {
            return Self::with_instruction_set(InstructionSet::available()[0]);
        };
        let set = InstructionSet::from_name(&name).ok_or_else(|| unavailable(&name))?;
        Self::with_instruction_set(set)
    }

    /// Uses this instruction set, if the CPU has it.
    pub fn with_instruction_set(instruction_set: InstructionSet) -> Result<Self> {
        let kernel = instruction_set.kernel();
        if kernel.is_none() && instruction_set != InstructionSet::Float32 {
            return Err(unavailable(instruction_set.name()));
        }
        Ok(Self { instruction_set, kernel, arena: Arena::default() })
    }

    /// What the default precision runs on.
    pub fn instruction_set(&self) -> InstructionSet {
        self.instruction_set
    }

    /// The scratch memory that is held now.
    pub fn scratch_bytes(&self) -> usize {
        self.arena.len()
    }

    /// Runs the jobs within the tightest of their batch limits. If `measure`, returns how far each
    /// weight moved; otherwise nothing. On an error, no tensor has changed.
    pub fn run(
        &mut self,
        jobs: &mut [MuonJob<'_>],
        measure: bool,
        threads: &dyn Threads,
    ) -> Result<Vec<Movement>> {
        let totals = Totals::new(jobs.len(), measure);
        let Some(Schedule { routes, items, limits }) = self.schedule(jobs, &totals)? else {
            return Ok(Vec::new());
        };

        // A wave is a stretch of matrices of which equally many fit at once.
        let bytes = |&(route, _): &(usize, Item<'_>)| routes[route].scratch_bytes;
        let fitting =
            |item: &(usize, Item<'_>)| limits.capacity(bytes(item)).min(threads.count().max(1));
        let waves: Vec<_> = items
            .chunk_by(|first, second| fitting(first) == fitting(second))
            .map(|wave| (wave, fitting(&wave[0]).min(wave.len()), bytes(&wave[0])))
            .collect();
        let needed = waves.iter().map(|(_, owners, bytes)| owners * bytes).max().unwrap_or(0);
        let arena = self.arena.reserve(needed, limits.bytes)?;
        for (wave, owners, bytes) in waves {
            let lanes = arena.chunks_mut(bytes).take(owners).collect();
            let costs: Vec<f64> = wave.iter().map(|&(route, _)| routes[route].cost).collect();
            sharing::share_out(threads, lanes, &costs, |index, scratch, team| {
                let (route, item) = &wave[index];
                routes[*route].run(item, scratch, team);
            });
        }
        Ok(totals.finish())
    }

    fn schedule<'a>(
        &self,
        jobs: &'a [MuonJob<'a>],
        totals: &'a Totals,
    ) -> Result<Option<Schedule<'a>>> {
        let (mut routes, mut items, mut known) = (Vec::new(), Vec::new(), HashMap::new());
        let mut previous = None;
        for (index, job) in jobs.iter().enumerate() {
            for matrix in job.geometry.matrices() {
                let key = (std::ptr::from_ref(job.options), matrix.rows, matrix.columns);
                let route = match previous {
                    Some((same, route)) if same == key => route,
                    _ => *known.entry(key).or_insert(routes.len()),
                };
                previous = Some((key, route));
                if route == routes.len() {
                    job.options.check()?;
                    routes.push(Route::new(job.options, matrix, self.kernel));
                }
                items.push((route, Item { job, matrix, total: totals.of(index) }));
            }
        }
        items.sort_by_key(|&(route, _)| std::cmp::Reverse(routes[route].scratch_bytes));
        let limits = jobs.iter().map(|job| Limits::of(job.options)).reduce(Limits::tightest);
        Ok(limits.map(|limits| Schedule { routes, items, limits }))
    }
}

/// Every matrix with the index of its route, largest first.
struct Schedule<'a> {
    routes: Vec<Route>,
    items: Vec<(usize, Item<'a>)>,
    limits: Limits,
}

fn unavailable(name: &str) -> Error {
    let names: Vec<&str> =
        InstructionSet::available().into_iter().map(InstructionSet::name).collect();
    Error::Unsupported(format!(
        "this CPU cannot run the instruction set {name:?}; unset MUON_ADAMW_ISA or choose from {}",
        names.join(", ")
    ))
}
