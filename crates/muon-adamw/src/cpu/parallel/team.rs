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
use std::sync::atomic::{AtomicPtr, AtomicU64, AtomicUsize};
use std::sync::{Mutex, PoisonError};

use super::{Backoff, PerThread, lock};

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
    queues: &'a [&'a WorkQueue],
    unfinished: AtomicUsize,
    panic: FirstPanic,
}

impl ParallelLoop<'_> {
    /// Runs tasks until no queue has one left, starting at `own`. Returns how many it ran.
    fn run_tasks(&self, own: &WorkQueue, taken: Option<usize>) -> usize {
        let worker = self.queues.iter().position(|queue| std::ptr::eq(*queue, own)).unwrap_or(0);
        let queues = self.queues[worker..].iter().chain(&self.queues[..worker]).enumerate();
        let tasks =
            queues.flat_map(|(turn, queue)| std::iter::from_fn(move || queue.pop(turn == 0)));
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

    /// Works on the loop that this queue was filled from. Returns whether it had a task.
    fn work(&self) -> bool {
        let Some(first) = self.pop(true) else { return false };
        // SAFETY: the leader keeps a loop, and its queues, until every task of it is reported done.
        // This thread has taken one, and reports last of all.
        let source = unsafe { &*self.source.load(Relaxed) };
        let done = source.run_tasks(self, Some(first));
        source.unfinished.fetch_sub(done, Release);
        true
    }
}

/// What all threads share.
#[derive(Default)]
pub(super) struct Workers<'a> {
    count: usize,
    /// How many are still working through items.
    pub leaders: AtomicUsize,
    idle: Mutex<PerThread<&'a WorkQueue>>,
    idle_count: AtomicUsize,
}

impl<'a> Workers<'a> {
    pub(super) fn new(queues: &'a [WorkQueue]) -> Self {
        Self { count: queues.len(), ..Self::default() }
    }

    /// Lends this queue's thread to the leaders, until they have all finished.
    pub(super) fn serve(&self, queue: &'a WorkQueue) {
        self.change_idle(|idle| idle.push(queue));
        let mut waiting = Backoff::default();
        while self.leaders.load(Relaxed) > 0 {
            if queue.work() { waiting = Backoff::default() } else { waiting.pause() }
        }
    }

    fn change_idle(&self, change: impl FnOnce(&mut PerThread<&'a WorkQueue>)) {
        let mut idle = lock(&self.idle);
        change(&mut idle);
        self.idle_count.store(idle.len(), Relaxed);
    }
}

/// A thread that works through items, with the workers that have joined it for the current one.
pub(super) struct Leader<'a, 'b> {
    workers: &'b Workers<'a>,
    /// Its own comes first.
    queues: Mutex<PerThread<&'a WorkQueue>>,
}

impl<'a, 'b> Leader<'a, 'b> {
    pub(super) fn new(workers: &'b Workers<'a>, own: &'a WorkQueue) -> Self {
        Self { workers, queues: Mutex::new(PerThread::from_slice(&[own])) }
    }

    pub(super) fn team(&self) -> Team<'_> {
        Team { leader: self, max_size: usize::MAX }
    }

    pub(super) fn release_team(&mut self) {
        let queues = self.queues.get_mut().unwrap_or_else(PoisonError::into_inner);
        if queues.len() > 1 {
            self.workers.change_idle(|idle| idle.extend(queues.drain(1..).rev()));
        }
    }
}

/// Hides the lifetime of the queues from the users of a [`Team`].
trait Lead: Sync {
    /// Takes on idle workers, within a fair share of all, and returns how many of `wanted` it has.
    fn grow(&self, wanted: usize) -> usize;
    fn run(&self, size: usize, tasks: Range<usize>, task: &(dyn Fn(usize) + Sync));
}

impl Lead for Leader<'_, '_> {
    fn grow(&self, wanted: usize) -> usize {
        let (workers, mut queues) = (self.workers, lock(&self.queues));
        if queues.len() < wanted && workers.idle_count.load(Relaxed) > 0 {
            let fair = workers.count.div_ceil(workers.leaders.load(Relaxed).max(1));
            if let more @ 1.. = wanted.min(fair).saturating_sub(queues.len()) {
                workers.change_idle(|idle| queues.extend((0..more).map_while(|_| idle.pop())));
            }
        }
        wanted.min(queues.len())
    }

    fn run(&self, size: usize, tasks: Range<usize>, task: &(dyn Fn(usize) + Sync)) {
        let (queues, unfinished) = (&lock(&self.queues)[..size], AtomicUsize::new(tasks.len()));
        let source = ParallelLoop { task, queues, unfinished, panic: FirstPanic::default() };
        let start = |worker: usize| tasks.start + (tasks.len() * worker).div_ceil(size);
        for (worker, queue) in queues.iter().enumerate() {
            queue.fill(&source, start(worker)..start(worker + 1));
        }
        let done = source.run_tasks(queues[0], None);
        let mut waiting = Backoff::default();
        while source.unfinished.load(Acquire) > done {
            waiting.pause();
        }
        source.panic.resume();
    }
}

/// A leader's way to split its item. A task must not use the team that runs it.
#[derive(Clone, Copy)]
pub(in crate::cpu) struct Team<'a> {
    leader: &'a dyn Lead,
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

    /// Takes on idle workers for this many tasks, and returns how many threads would run them.
    pub fn grow(self, tasks: usize) -> usize {
        match self.max_size.min(tasks) {
            ..=1 => 1,
            wanted => self.leader.grow(wanted),
        }
    }

    /// Calls `task` once for each index below `count`, in any order and on any threads.
    pub fn for_each(self, count: usize, task: impl Fn(usize) + Sync) {
        for index in 0..count {
            let size = self.grow(count - index);
            if size > 1 && count <= WorkQueue::MAX_TASKS {
                return self.leader.run(size, index..count, &task);
            }
            task(index);
        }
    }
}
