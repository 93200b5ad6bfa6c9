//! Runs the core on PyTorch's own OpenMP threads where it can. They spin for milliseconds after
//! each operation, and would take the cores from a second pool.

use std::cell::Cell;
use std::ffi::{c_uint, c_void};
use std::sync::OnceLock;
use std::thread;

use muon_adamw::cpu::{Pool, Threads};
use muon_adamw::memory;

/// What glibc usually gives each of OpenMP's threads.
const STACK_BYTES: usize = 8 << 20;

type Parallel = unsafe extern "C" fn(extern "C" fn(*mut c_void), *mut c_void, c_uint, c_uint);

/// `GOMP_parallel`, and the process that found it: OpenMP's threads do not survive a fork.
static OPENMP: OnceLock<(u32, Parallel)> = OnceLock::new();

/// Looks for the OpenMP runtime that importing PyTorch loaded.
pub fn find_openmp() {
    #[cfg(target_os = "linux")]
    // SAFETY: the name is a C string, and this is the symbol's signature in GCC's stable ABI.
    unsafe {
        let symbol = libc::dlsym(libc::RTLD_DEFAULT, c"GOMP_parallel".as_ptr());
        if let Some(parallel) = std::mem::transmute::<*mut c_void, Option<Parallel>>(symbol) {
            OPENMP.get_or_init(|| (std::process::id(), parallel));
        }
    }
}

pub struct TorchThreads(pub usize);

impl TorchThreads {
    /// `None` where OpenMP cannot serve. It ends the process if it fails to start a thread.
    fn openmp(&self) -> Option<(Parallel, c_uint)> {
        // Each thread that begins parallel regions has OpenMP threads of its own.
        thread_local!(static STARTED: Cell<usize> = const { Cell::new(1) });
        let count = c_uint::try_from(self.0).ok().filter(|&count| count > 1)?;
        let &(_, parallel) = OPENMP.get().filter(|(process, _)| *process == std::process::id())?;
        if STARTED.get() < self.0 {
            can_start(self.0 - 1).then(|| run_openmp(parallel, count, &|| ()))?;
            STARTED.set(self.0);
        }
        Some((parallel, count))
    }
}

/// Whether this many more threads can be alive at once.
fn can_start(count: usize) -> bool {
    let start = || {
        memory::probe(2 * STACK_BYTES).ok()?;
        thread::Builder::new().stack_size(STACK_BYTES).spawn(move || can_start(count - 1)).ok()
    };
    count == 0 || start().is_some_and(|thread| thread.join().unwrap_or(false))
}

fn run_openmp(parallel: Parallel, count: c_uint, mut work: &(dyn Fn() + Sync)) {
    extern "C" fn call(work: *mut c_void) {
        // SAFETY: this is the pointer below, which outlives the parallel region.
        unsafe { (*work.cast::<&(dyn Fn() + Sync)>())() }
    }
    // SAFETY: it calls `call` on each thread, and returns when all have finished.
    unsafe { parallel(call, (&raw mut work).cast(), count, 0) }
}

impl Threads for TorchThreads {
    fn count(&self) -> usize {
        self.0.max(1)
    }

    fn start(&self) {
        if self.openmp().is_none() {
            Pool::new(self.0).start();
        }
    }

    fn run(&self, work: &(dyn Fn() + Sync)) {
        match self.openmp() {
            Some((parallel, count)) => run_openmp(parallel, count, work),
            None => Pool::new(self.0).run(work),
        }
    }
}
