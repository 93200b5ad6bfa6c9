//! Splits one item, such as a matrix, between its leader and idle workers.
//!
//! The leader puts consecutive tasks of a loop on each work queue of its team. A worker always gets
//! the same ones, so from one product to the next it meets the data that it wrote. Whoever is done
//! steals from the far end of the other queues. Idle workers watch only their own queue, so they
//! cost the busy ones nothing, however many there are.

use std::any::Any;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
use std::sync::{Mutex, PoisonError};

use super::{Backoff, PerThread, lock, wait_while};

/// With less of a matrix than this, a thread spends longer fetching the others' results than
/// computing its own.
const MIN_ELEMENTS_PER_THREAD: usize = 8192;

/// Holds a panic back until all threads are done. Unwinding at once would leave them waiting.
#[derive(Default)]
pub(super) struct FirstPanic(Mutex<Option<Box<dyn Any + Send>>>);

impl FirstPanic {
    pub(super) fn catch(&self, body: impl FnOnce()) {
        if let Err(payload) = catch_unwind(AssertUnwindSafe(body)) {
            lock(&self.0).get_or_insert(payload);
        }
    }

    pub(super) fn resume(&self) {
        if let Some(payload) = lock(&self.0).take() {
            resume_unwind(payload);
        }
    }
}

/// Tasks that are all done before their leader goes on.
struct ParallelLoop<'a> {
    task: &'a (dyn Fn(usize) + Sync),
    indices: &'a [usize],
    unfinished: AtomicUsize,
    panic: FirstPanic,
}

impl ParallelLoop<'_> {
    /// Runs tasks until no worker of the team has one left, starting at `worker`. Returns how many it ran.
    fn run_tasks(&self, queues: &[WorkQueue], worker: usize, taken: Option<usize>) -> usize {
        let own = self.indices.iter().position(|&each| each == worker).unwrap_or(0);
        let team = self.indices[own..].iter().chain(&self.indices[..own]);
        let tasks = team.flat_map(|&at| std::iter::from_fn(move || queues[at].pop(at == worker)));
        taken.into_iter().chain(tasks).fold(0, |done, index| {
            self.panic.catch(|| (self.task)(index));
            done + 1
        })
    }
}

/// One worker's tasks, on a cache line of its own.
#[derive(Default)]
#[repr(align(128))]
pub(super) struct WorkQueue {
    /// The start of their range in the low half, and its end in the high half.
    tasks: AtomicU64,
    source: AtomicPtr<ParallelLoop<'static>>,
}

impl WorkQueue {
    const MAX_TASKS: usize = u32::MAX as usize;

    fn fill(&self, source: &ParallelLoop<'_>, tasks: Range<usize>) {
        self.source.store(std::ptr::from_ref(source).cast_mut().cast(), Relaxed);
        self.tasks.store((tasks.end as u64) << 32 | tasks.start as u64, Release);
    }

    fn pop(&self, from_front: bool) -> Option<usize> {
        let range = |tasks: u64| tasks as u32 as usize..(tasks >> 32) as usize;
        let shorten = |tasks: u64| {
            (!range(tasks).is_empty())
                .then(|| if from_front { tasks + 1 } else { tasks - (1 << 32) })
        };
        let before = range(self.tasks.fetch_update(Acquire, Relaxed, shorten).ok()?);
        Some(if from_front { before.start } else { before.end - 1 })
    }
}

/// What all threads share. A worker is known by the index of its queue.
#[derive(Default)]
pub(super) struct Workers<'a> {
    queues: &'a [WorkQueue],
    /// How many are still working through items.
    pub leaders: AtomicUsize,
    idle: Mutex<PerThread<usize>>,
    idle_count: AtomicUsize,
}

impl<'a> Workers<'a> {
    pub(super) fn new(queues: &'a [WorkQueue]) -> Self {
        Self { queues, ..Self::default() }
    }

    /// Lends a worker to the leaders, until they have all finished.
    pub(super) fn serve(&self, worker: usize) {
        self.change_idle(|idle| idle.push(worker));
        let mut waiting = Backoff::default();
        while self.leaders.load(Relaxed) > 0 {
            if self.work(worker) { waiting = Backoff::default() } else { waiting.pause() }
        }
    }

    /// Works on the loop that a worker's queue was filled from. Returns whether it had a task.
    fn work(&self, worker: usize) -> bool {
        let Some(first) = self.queues[worker].pop(true) else { return false };
        // SAFETY: the leader keeps a loop until every task of it is reported done. This thread has
        // taken one, and reports last of all.
        let source = unsafe { &*self.queues[worker].source.load(Relaxed) };
        let done = source.run_tasks(self.queues, worker, Some(first));
        source.unfinished.fetch_sub(done, Release);
        true
    }

    fn change_idle(&self, change: impl FnOnce(&mut PerThread<usize>)) {
        let mut idle = lock(&self.idle);
        change(&mut idle);
        self.idle_count.store(idle.len(), Relaxed);
    }

    /// Calls `work` with a team, which is the leader alone before and after.
    pub(super) fn lead(&self, team: &mut Mutex<PerThread<usize>>, work: impl FnOnce(Team<'_>)) {
        let has_grown = &AtomicBool::new(false);
        work(Team { workers: self, indices: team, has_grown, max_size: self.queues.len() });
        let team = team.get_mut().unwrap_or_else(PoisonError::into_inner);
        if team.len() > 1 {
            self.change_idle(|idle| idle.extend(team.drain(1..).rev()));
        }
    }
}

/// A leader's way to split its item. A task must not use the team that runs it.
#[derive(Clone, Copy)]
pub(in crate::cpu) struct Team<'a> {
    workers: &'a Workers<'a>,
    /// The leader, and the workers that have joined it for this item.
    indices: &'a Mutex<PerThread<usize>>,
    /// Spares a lone leader the lock, which would wait for all its stores at every task.
    has_grown: &'a AtomicBool,
    max_size: usize,
}

impl Team<'_> {
    /// The same team, for work that more than this many threads would only slow down.
    pub(super) fn at_most(self, threads: usize) -> Self {
        Self { max_size: threads.clamp(1, self.max_size), ..self }
    }

    /// The same team, for work on a matrix of this many elements.
    pub fn for_elements(self, elements: usize) -> Self {
        self.at_most(elements / MIN_ELEMENTS_PER_THREAD)
    }

    /// Takes on idle workers for this many tasks, within a fair share of all, and returns how many
    /// threads would run the tasks.
    #[inline(always)]
    pub fn grow(self, tasks: usize) -> usize {
        match self.max_size.min(tasks) {
            ..=1 => 1,
            _ if !self.has_grown.load(Relaxed) && self.workers.idle_count.load(Relaxed) == 0 => 1,
            wanted => self.grow_to(wanted),
        }
    }

    fn grow_to(self, wanted: usize) -> usize {
        let (workers, mut team) = (self.workers, lock(self.indices));
        if team.len() < wanted && workers.idle_count.load(Relaxed) > 0 {
            let fair = workers.queues.len().div_ceil(workers.leaders.load(Relaxed).max(1));
            if let more @ 1.. = wanted.min(fair).saturating_sub(team.len()) {
                workers.change_idle(|idle| team.extend((0..more).map_while(|_| idle.pop())));
                self.has_grown.store(true, Relaxed);
            }
        }
        wanted.min(team.len())
    }

    /// Calls `task` once for each index below `count`, in any order and on any threads.
    #[inline(always)]
    pub fn for_each(self, count: usize, task: impl Fn(usize) + Sync) {
        for index in 0..count {
            let size = self.grow(count - index);
            if size > 1 && count <= WorkQueue::MAX_TASKS {
                return self.run(size, index..count, &task);
            }
            task(index);
        }
    }

    fn run(self, size: usize, tasks: Range<usize>, task: &(dyn Fn(usize) + Sync)) {
        let (team, unfinished) = (&lock(self.indices)[..size], AtomicUsize::new(tasks.len()));
        let source = ParallelLoop { task, indices: team, unfinished, panic: FirstPanic::default() };
        let start = |position: usize| tasks.start + (tasks.len() * position).div_ceil(size);
        for (position, &worker) in team.iter().enumerate() {
            self.workers.queues[worker].fill(&source, start(position)..start(position + 1));
        }
        let done = source.run_tasks(self.workers.queues, team[0], None);
        wait_while(|| source.unfinished.load(Acquire) > done);
        source.panic.resume();
    }
}
