//! Where the back end's threads come from.

use std::num::NonZero;
use std::ptr::null_mut;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::{self, Thread};

use super::{Backoff, MAX_THREADS, PerThread, lock, wait_while};
use crate::memory;

const STACK_BYTES: usize = 2 << 20;
/// The passes of a step follow each other closely, so a thread waits this long before it sleeps.
const PAUSES_BEFORE_SLEEP: u32 = 600;

/// A source of threads. A framework can lend its own, so that two pools do not compete.
pub trait Threads: Sync {
    /// How many threads there are to use.
    fn count(&self) -> usize;

    /// Starts those of the threads that can be started, so that [`Threads::run`] need not.
    fn start(&self) {}

    /// Calls `work` on at least one thread, and at best on [`Threads::count`] threads at once.
    /// Returns when all calls have. `work` does not panic.
    fn run(&self, work: &(dyn Fn() + Sync));
}

/// Threads that all optimizers of the process share. Unlike rayon's, they take work without an
/// allocation, and those that cannot be started are done without.
#[derive(Clone, Copy, Debug)]
pub struct Pool {
    count: usize,
}

impl Pool {
    /// Uses `count` threads, or one if `count` is 0. None is started yet.
    pub const fn new(count: usize) -> Self {
        Self { count: if count == 0 { 1 } else { count } }
    }

    /// Takes idle threads to work beside the caller, and starts any that are missing.
    fn take(self) -> PerThread<PoolThread> {
        let (wanted, mut idle) = (self.count.min(MAX_THREADS) - 1, idle_threads());
        (0..wanted).map_while(|_| idle.1.pop().or_else(|| PoolThread::start(&mut idle.1))).collect()
    }
}

impl Default for Pool {
    /// One thread for each core.
    fn default() -> Self {
        Self::new(thread::available_parallelism().map_or(1, NonZero::get))
    }
}

impl Threads for Pool {
    fn count(&self) -> usize {
        self.count
    }

    fn start(&self) {
        if self.count > 1 {
            Busy(self.take());
        }
    }

    fn run(&self, work: &(dyn Fn() + Sync)) {
        if self.count == 1 {
            return work();
        }
        let busy = Busy(self.take());
        // SAFETY: `busy` waits for its threads when it is dropped, and `work` outlives it.
        busy.0.iter().for_each(|thread| unsafe { thread.send(&work) });
        work();
    }
}

/// The idle threads, and the process that they belong to: a fork leaves them behind.
fn idle_threads() -> MutexGuard<'static, (u32, Vec<PoolThread>)> {
    static IDLE: Mutex<(u32, Vec<PoolThread>)> = Mutex::new((0, Vec::new()));
    let (mut idle, process) = (lock(&IDLE), std::process::id());
    if idle.0 != process {
        *idle = (process, Vec::new());
    }
    idle
}

/// Threads that return to the idle ones when their work is done.
struct Busy(PerThread<PoolThread>);

impl Drop for Busy {
    fn drop(&mut self) {
        self.0.iter().for_each(PoolThread::wait);
        idle_threads().1.extend(self.0.drain(..).rev());
    }
}

struct PoolThread {
    thread: Thread,
    /// Null unless the thread has work.
    work: Arc<AtomicPtr<&'static (dyn Fn() + Sync)>>,
}

impl PoolThread {
    /// Also makes room for it among the `idle` ones, of which there are none now.
    fn start(idle: &mut Vec<Self>) -> Option<Self> {
        idle.try_reserve_exact(idle.capacity() + 1).ok()?;
        // The standard library makes a few small allocations that would abort.
        memory::probe(2 * STACK_BYTES).ok()?;
        let work = Arc::new(AtomicPtr::<&(dyn Fn() + Sync)>::default());
        let received = Arc::clone(&work);
        let serve = move || loop {
            let mut waiting = Backoff::default();
            while received.load(Acquire).is_null() {
                if waiting.0 < PAUSES_BEFORE_SLEEP { waiting.pause() } else { thread::park() }
            }
            // SAFETY: the sender keeps the work alive until the pointer is null again.
            unsafe { (*received.load(Acquire))() };
            received.store(null_mut(), Release);
        };
        let builder = thread::Builder::new().name("muon-adamw".into()).stack_size(STACK_BYTES);
        let started = Self { thread: builder.spawn(serve).ok()?.thread().clone(), work };
        const NOTHING: &&(dyn Fn() + Sync) = &(&(|| ()) as _);
        // SAFETY: the work is a constant. Once it has run, the thread has made its allocations.
        unsafe { started.send(NOTHING) };
        started.wait();
        Some(started)
    }

    /// # Safety
    /// Both references must stay valid until [`Self::wait`] returns.
    unsafe fn send(&self, work: &&(dyn Fn() + Sync)) {
        self.work.store(std::ptr::from_ref(work).cast_mut().cast(), Release);
        self.thread.unpark();
    }

    fn wait(&self) {
        wait_while(|| !self.work.load(Acquire).is_null());
    }
}
