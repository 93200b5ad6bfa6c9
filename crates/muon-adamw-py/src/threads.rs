//! Runs the core on PyTorch's own OpenMP threads where it can. They spin for milliseconds after
//! each operation, and would take the cores from a second pool.

use std::ffi::{c_uint, c_void};
use std::sync::OnceLock;

use muon_adamw::cpu::{Pool, Threads};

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

impl Threads for TorchThreads {
    fn count(&self) -> usize {
        self.0.max(1)
    }

    fn run(&self, mut work: &(dyn Fn() + Sync)) {
        extern "C" fn call(work: *mut c_void) {
            // SAFETY: this is the pointer below, which outlives the parallel region.
            unsafe { (*work.cast::<&(dyn Fn() + Sync)>())() }
        }
        match (OPENMP.get(), c_uint::try_from(self.0)) {
            (Some(&(process, parallel)), Ok(count @ 2..)) if process == std::process::id() => {
                // SAFETY: it calls `call` on each thread, and returns when all have finished.
                unsafe { parallel(call, (&raw mut work).cast(), count, 0) }
            }
            _ => Pool::new(self.0).run(work),
        }
    }
}
