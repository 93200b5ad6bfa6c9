//! Orders the matrices of a step, and reserves the scratch memory for those in flight.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::ops::Range;

use super::int16::Kernel;
use super::job::MuonJob;
use super::norms::Totals;
use super::route::{Item, Route};
use super::scratch::Arena;
use super::sharing;
use super::threads::Threads;
use crate::batching::Limits;
use crate::geometry::Matrix;
use crate::{Error, Result, memory};

/// One matrix, with the indices of its job and its route.
struct Entry {
    job: usize,
    route: usize,
    matrix: Matrix,
}

/// Consecutive entries of which equally many fit in memory at once.
struct Wave {
    entries: Range<usize>,
    in_flight: usize,
    bytes_each: usize,
}

pub(super) struct Schedule {
    routes: Vec<Route>,
    /// Largest first.
    entries: Vec<Entry>,
    waves: Vec<Wave>,
    arena: Arena,
}

impl Schedule {
    pub(super) fn new(
        jobs: &[MuonJob<'_>],
        kernel: Option<Kernel>,
        arena: &Arena,
        threads: &dyn Threads,
    ) -> Result<Self> {
        let (routes, mut entries) = list_matrices(jobs, kernel)?;
        let bytes = |entry: &Entry| routes[entry.route].scratch_bytes;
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
        Ok(Self { routes, entries, waves, arena: arena.clone() })
    }

    pub(super) fn run(&self, jobs: &[MuonJob<'_>], totals: &Totals, threads: &dyn Threads) {
        self.arena.with(|arena| {
            for wave in &self.waves {
                let entries = &self.entries[wave.entries.clone()];
                let lanes = arena.chunks_mut(wave.bytes_each).take(wave.in_flight).collect();
                let costs: Vec<f64> = entries.iter().map(|e| self.routes[e.route].cost).collect();
                sharing::share_out(threads, lanes, &costs, |index, scratch, team| {
                    let Entry { job, route, matrix } = entries[index];
                    let item = Item { job: &jobs[job], matrix, total: totals.of(job) };
                    self.routes[route].run(&item, scratch, team);
                });
            }
        });
    }
}

/// Every matrix, and one route for each pair of options and shape.
fn list_matrices(jobs: &[MuonJob<'_>], kernel: Option<Kernel>) -> Result<(Vec<Route>, Vec<Entry>)> {
    let count = jobs.iter().map(|job| job.geometry.count * job.geometry.parts.len()).sum();
    let (mut routes, mut entries) = (Vec::new(), memory::with_capacity(count)?);
    let (mut known, mut previous) = (HashMap::new(), None);
    for (index, job) in jobs.iter().enumerate() {
        for matrix in job.geometry.matrices() {
            let key = (std::ptr::from_ref(job.options), matrix.rows, matrix.columns);
            let route = match previous {
                Some((same, route)) if same == key => route,
                _ => {
                    let bytes = (known.len() + 1) * size_of_val(&(key, index));
                    known.try_reserve(1).map_err(|_| Error::OutOfMemory { bytes })?;
                    *known.entry(key).or_insert(routes.len())
                }
            };
            previous = Some((key, route));
            if route == routes.len() {
                job.options.check()?;
                memory::push(&mut routes, Route::new(job.options, matrix, kernel))?;
            }
            entries.push(Entry { job: index, route, matrix });
        }
    }
    Ok((routes, entries))
}
