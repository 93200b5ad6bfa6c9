//! Shares items, such as matrices, among threads by their cost, without allocating.
//!
//! Each *leader* thread takes whole items, so that an item stays in one core's cache. Workers with
//! none left join the leaders' teams. So one large matrix, or the last of many, is split.

mod team;
#[cfg(test)]
mod tests;
mod threads;

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, PoisonError};

use smallvec::SmallVec;
pub(super) use team::Team;
use team::{FirstPanic, Workers};
pub use threads::{Pool, Threads};

/// A list with an entry for each thread lives on the stack, so further threads stay unused.
const MAX_THREADS: usize = 256;
type PerThread<T> = SmallVec<[T; MAX_THREADS]>;

/// Less work than this is done before other threads could wake.
const MIN_PARALLEL_COST: f64 = 2e6;
/// A leader takes at most this part of its share of what is left, as costs are only estimates.
const CHUNK_OF_SHARE: f64 = 0.25;

/// Panics are caught and passed on, so a poisoned lock tells nothing new.
pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Waits are short, so sleeping would cost more than it saves. Yielding serves surplus threads.
#[derive(Default)]
struct Backoff(u32);

impl Backoff {
    fn pause(&mut self) {
        self.0 = self.0.saturating_add(1);
        if self.0 < 512 { std::hint::spin_loop() } else { std::thread::yield_now() }
    }
}

fn wait_while(condition: impl Fn() -> bool) {
    let mut waiting = Backoff::default();
    while condition() {
        waiting.pause();
    }
}

/// The `index`-th chunk of `size` within `0..total`.
#[inline(always)]
pub(super) fn chunk(index: usize, size: usize, total: usize) -> Range<usize> {
    index * size..total.min((index + 1) * size)
}

/// The threads that are worth waking for work of this cost, in operations of the microkernel.
pub(super) fn threads_for(threads: &dyn Threads, cost: f64) -> &dyn Threads {
    if cost < MIN_PARALLEL_COST { &const { Pool::new(1) } } else { threads }
}

/// Cuts the items into chunks that get shorter towards the end (guided self-scheduling, by
/// Polychronopoulos and Kuck). Neighbours in memory, such as the heads of one weight, then go to
/// one core, and tiny items do not each take a turn at a lock.
fn guided_chunks<T>(
    mut items: &mut [T],
    cost: impl Fn(&T) -> f64,
    mut remaining: f64,
    leaders: usize,
) -> impl Iterator<Item = &mut [T]> {
    std::iter::from_fn(move || {
        let (mut count, mut taken) = (1, cost(items.first()?));
        let limit = CHUNK_OF_SHARE * remaining / leaders as f64;
        while let Some(next) = items.get(count).map(&cost).filter(|next| taken + next <= limit) {
            (count, taken) = (count + 1, taken + next);
        }
        remaining -= taken;
        items.split_off_mut(..count)
    })
}

/// Calls `work(item, resource, team)` for each item. Costly items should come first. There is one
/// leader for each resource.
pub(super) fn for_each<T: Send, R>(
    threads: &dyn Threads,
    items: &mut [T],
    cost: impl Fn(&T) -> f64 + Send,
    resources: impl ExactSizeIterator<Item = R> + Send,
    work: impl Fn(&mut T, &mut R, Team<'_>) + Sync,
) {
    let total = items.iter().map(&cost).sum();
    let threads = threads_for(threads, total);
    let mut queues = PerThread::new();
    queues.resize_with(threads.count().clamp(1, MAX_THREADS), Default::default);
    let (workers, panic) = (Workers::new(&queues), FirstPanic::default());
    let chunks = Mutex::new(guided_chunks(items, cost, total, resources.len()));
    let next_chunk = || lock(&chunks).next();
    let unclaimed = Mutex::new((0..queues.len(), resources));

    threads.run(&|| {
        let (worker, resource) = {
            let (indices, resources) = &mut *lock(&unclaimed);
            let Some(worker) = indices.next() else { return };
            let resource = resources.next();
            // Under the lock, so that a thread which finds no resource sees those who have one.
            workers.leaders.fetch_add(usize::from(resource.is_some()), Relaxed);
            (worker, resource)
        };
        if let Some(mut resource) = resource {
            let mut team = Mutex::new(PerThread::from_slice(&[worker]));
            for item in std::iter::from_fn(next_chunk).flatten() {
                workers.lead(&mut team, |team| panic.catch(|| work(item, &mut resource, team)));
            }
            workers.leaders.fetch_sub(1, Relaxed);
        }
        workers.serve(worker);
    });
    panic.resume();
}
