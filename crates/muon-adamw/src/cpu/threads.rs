//! Where the back end's threads come from.

use std::num::NonZero;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// Panics are caught and passed on, so a poisoned lock tells nothing new.
pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A source of threads. A framework can lend its own, so that two pools do not compete.
pub trait Threads: Sync {
    /// How many threads there are to use.
    fn count(&self) -> usize;

    /// Calls `work` on at least one thread, and at best on [`Threads::count`] threads at once.
    /// Returns when all calls have. `work` does not panic.
    fn run(&self, work: &(dyn Fn() + Sync));
}

/// Threads of a rayon pool that all optimizers of the process share.
#[derive(Clone, Copy, Debug)]
pub struct Pool {
    count: usize,
}

impl Pool {
    /// Uses `count` threads, or one if `count` is 0. None is started yet.
    pub fn new(count: usize) -> Self {
        Self { count: count.max(1) }
    }

    fn shared(self) -> Option<Arc<rayon::ThreadPool>> {
        static SHARED: Mutex<Option<(u32, Arc<rayon::ThreadPool>)>> = Mutex::new(None);
        let mut shared = lock(&SHARED);
        let process = std::process::id();
        // A pool from before a fork has no threads here. Even dropping it would touch their locks.
        std::mem::forget(shared.take_if(|(owner, _)| *owner != process));
        if shared.as_ref().is_none_or(|(_, pool)| pool.current_num_threads() < self.count - 1) {
            let builder = rayon::ThreadPoolBuilder::new().num_threads(self.count - 1);
            let pool = builder.thread_name(|index| format!("muon-adamw-{index}")).build().ok()?;
            *shared = Some((process, Arc::new(pool)));
        }
        shared.as_ref().map(|(_, pool)| Arc::clone(pool))
    }
}

impl Default for Pool {
    /// One thread for each core.
    fn default() -> Self {
        Self::new(std::thread::available_parallelism().map_or(1, NonZero::get))
    }
}

impl Threads for Pool {
    fn count(&self) -> usize {
        self.count
    }

    fn run(&self, work: &(dyn Fn() + Sync)) {
        let Some(pool) = (self.count > 1).then(|| self.shared()).flatten() else { return work() };
        pool.in_place_scope(|scope| {
            (1..self.count).for_each(|_| scope.spawn(|_| work()));
            work();
        });
    }
}
