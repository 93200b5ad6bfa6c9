//! Splits one item, such as a matrix, between its owner thread and idle threads.
//!
//! The owner deals the tasks of a phase onto its members' desks, in consecutive stretches. A member
//! always gets the same stretch, so from one product to the next it meets the data that it wrote.
//! Whoever is done takes tasks from the far end of the others' desks. Idle threads watch only their
//! own desk, so they cost the busy ones nothing, however many there are.

use std::any::Any;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Mutex;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU64, AtomicUsize};

use super::threads::lock;

/// With less of a matrix than this, a thread spends longer fetching the others' results than
/// computing its own.
const FEWEST_ENTRIES_PER_THREAD: usize = 8192;

/// Waits are short, so sleeping would cost more than it saves. Yielding serves surplus threads.
#[derive(Default)]
struct Backoff(u32);

impl Backoff {
    fn pause(&mut self) {
        self.0 = self.0.saturating_add(1);
        if self.0 < 512 { std::hint::spin_loop() } else { std::thread::yield_now() }
    }
}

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

/// Tasks that are all done before their owner goes on.
struct Phase<'a> {
    task: &'a (dyn Fn(usize) + Sync),
    desks: &'a [&'a Desk],
    unfinished: AtomicUsize,
    panic: FirstPanic,
}

impl Phase<'_> {
    /// Runs tasks until no desk has one left, starting at `own`. Returns how many it ran.
    fn run_tasks(&self, own: &Desk, taken: Option<usize>) -> usize {
        let seat = self.desks.iter().position(|desk| std::ptr::eq(*desk, own)).unwrap_or(0);
        let desks = self.desks[seat..].iter().chain(&self.desks[..seat]).enumerate();
        let tasks = desks.flat_map(|(turn, desk)| std::iter::from_fn(move || desk.take(turn == 0)));
        taken.into_iter().chain(tasks).fold(0, |done, index| {
            self.panic.catch(|| (self.task)(index));
            done + 1
        })
    }
}

/// One thread's tasks, on a cache line of its own.
#[derive(Default)]
#[repr(align(128))]
pub(super) struct Desk {
    /// The start of their range in the low half, and its end in the high half.
    tasks: AtomicU64,
    phase: AtomicPtr<Phase<'static>>,
}

impl Desk {
    const MOST_TASKS: usize = u32::MAX as usize;

    fn deal(&self, phase: &Phase<'_>, tasks: Range<usize>) {
        self.phase.store(std::ptr::from_ref(phase).cast_mut().cast(), Relaxed);
        self.tasks.store((tasks.end as u64) << 32 | tasks.start as u64, Release);
    }

    fn take(&self, from_front: bool) -> Option<usize> {
        let range = |tasks: u64| tasks as u32 as usize..(tasks >> 32) as usize;
        let shorten = |tasks: u64| {
            (!range(tasks).is_empty())
                .then(|| if from_front { tasks + 1 } else { tasks - (1 << 32) })
        };
        let before = range(self.tasks.fetch_update(Acquire, Relaxed, shorten).ok()?);
        Some(if from_front { before.start } else { before.end - 1 })
    }

    /// Works on the phase that this desk was dealt. Returns whether it had a task.
    fn work(&self) -> bool {
        let Some(first) = self.take(true) else { return false };
        // SAFETY: the owner keeps a phase, and its desks, until every task of it is reported done.
        // This thread has taken one, and reports last of all.
        let phase = unsafe { &*self.phase.load(Relaxed) };
        let done = phase.run_tasks(self, Some(first));
        phase.unfinished.fetch_sub(done, Release);
        true
    }
}

/// What the threads of one run share.
#[derive(Default)]
pub(super) struct Staff<'a> {
    threads: usize,
    /// The threads that are still working through items.
    pub owners: AtomicUsize,
    idle: Mutex<Vec<&'a Desk>>,
    idle_count: AtomicUsize,
}

impl<'a> Staff<'a> {
    pub(super) fn new(threads: usize) -> Self {
        Self { threads, ..Self::default() }
    }

    /// Lends this desk's thread to the owners, until they have all finished.
    pub(super) fn help(&self, desk: &'a Desk) {
        self.change_idle(|idle| idle.push(desk));
        let mut waiting = Backoff::default();
        while self.owners.load(Relaxed) > 0 {
            if desk.work() { waiting = Backoff::default() } else { waiting.pause() }
        }
    }

    fn change_idle(&self, change: impl FnOnce(&mut Vec<&'a Desk>)) {
        let mut idle = lock(&self.idle);
        change(&mut idle);
        self.idle_count.store(idle.len(), Relaxed);
    }
}

/// An owner, and the idle threads that it has taken on for its current item.
pub(super) struct Members<'a> {
    staff: &'a Staff<'a>,
    /// The owner's comes first.
    desks: Mutex<Vec<&'a Desk>>,
    count: AtomicUsize,
}

impl<'a> Members<'a> {
    pub(super) fn new(staff: &'a Staff<'a>, owner: &'a Desk) -> Self {
        Self { staff, desks: Mutex::new(vec![owner]), count: AtomicUsize::new(1) }
    }

    pub(super) fn team(&self) -> Team<'_> {
        Team { members: self, most: usize::MAX }
    }

    pub(super) fn dismiss(&self) {
        if self.count.load(Relaxed) > 1 {
            self.staff.change_idle(|idle| idle.extend(lock(&self.desks).drain(1..).rev()));
            self.count.store(1, Relaxed);
        }
    }
}

/// Hides the lifetime of the desks from the users of a [`Team`].
trait Share: Sync {
    /// Takes on idle threads, within a fair share of all, and returns how many of `wanted` it has.
    fn recruit(&self, wanted: usize) -> usize;
    fn share(&self, size: usize, tasks: Range<usize>, task: &(dyn Fn(usize) + Sync));
}

impl Share for Members<'_> {
    fn recruit(&self, wanted: usize) -> usize {
        let (staff, count) = (self.staff, self.count.load(Relaxed));
        if count < wanted && staff.idle_count.load(Relaxed) > 0 {
            let fair = staff.threads.div_ceil(staff.owners.load(Relaxed).max(1));
            if let more @ 1.. = wanted.min(fair).saturating_sub(count) {
                let mut desks = lock(&self.desks);
                staff
                    .change_idle(|idle| desks.extend(std::iter::from_fn(|| idle.pop()).take(more)));
                self.count.store(desks.len(), Relaxed);
            }
        }
        wanted.min(self.count.load(Relaxed))
    }

    fn share(&self, size: usize, tasks: Range<usize>, task: &(dyn Fn(usize) + Sync)) {
        let desks = &lock(&self.desks)[..size];
        let phase = Phase {
            task,
            desks,
            unfinished: AtomicUsize::new(tasks.len()),
            panic: FirstPanic::default(),
        };
        let start = |seat: usize| tasks.start + (tasks.len() * seat).div_ceil(size);
        for (seat, desk) in desks.iter().enumerate() {
            desk.deal(&phase, start(seat)..start(seat + 1));
        }
        let done = phase.run_tasks(desks[0], None);
        let mut waiting = Backoff::default();
        while phase.unfinished.load(Acquire) > done {
            waiting.pause();
        }
        phase.panic.resume();
    }
}

/// An owner's way to split its item. A task must not use the team that runs it.
#[derive(Clone, Copy)]
pub(super) struct Team<'a> {
    members: &'a dyn Share,
    most: usize,
}

impl Team<'_> {
    /// The same team, for work that more than this many threads would only slow down.
    pub(super) fn at_most(self, threads: usize) -> Self {
        Self { most: threads.clamp(1, self.most), ..self }
    }

    /// The same team, for products on a matrix of this many entries.
    pub(super) fn for_entries(self, entries: usize) -> Self {
        self.at_most(entries / FEWEST_ENTRIES_PER_THREAD)
    }

    /// Takes on idle threads for this many tasks, and returns how many threads would work on them.
    pub(super) fn recruit(self, tasks: usize) -> usize {
        match self.most.min(tasks) {
            ..=1 => 1,
            wanted => self.members.recruit(wanted),
        }
    }

    /// Calls `task` once for each index below `count`, in any order and on any threads.
    pub(super) fn for_each(self, count: usize, task: impl Fn(usize) + Sync) {
        for index in 0..count {
            let size = self.recruit(count - index);
            if size > 1 && count <= Desk::MOST_TASKS {
                return self.members.share(size, index..count, &task);
            }
            task(index);
        }
    }
}
