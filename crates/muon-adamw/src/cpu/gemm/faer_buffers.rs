//! faer allocates a packing buffer for each thread at its first product, and aborts if it cannot.
//! So a thread makes that product while a step is prepared, once it has seen that there is room.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{LazyLock, Mutex};

use faer::{Accum, MatMut, MatRef, Par};

use crate::cpu::parallel::{Threads, lock};
use crate::{Result, memory};

/// faer takes twice the level-3 cache of all cores.
static BUFFER_BYTES: LazyLock<usize> = LazyLock::new(|| {
    let share_of_core = |core: usize| {
        let path = |file| format!("/sys/devices/system/cpu/cpu{core}/cache/index3/{file}");
        let read = |file| std::fs::read_to_string(path(file)).ok();
        let kibibytes: usize = read("size")?.trim().strip_suffix('K')?.parse().ok()?;
        let mask = read("shared_cpu_map")?;
        let sharers = mask.chars().filter_map(|digit| digit.to_digit(16)).map(u32::count_ones);
        (kibibytes << 10).checked_div(sharers.sum::<u32>() as usize)
    };
    2 * (0..).map_while(share_of_core).sum::<usize>().max(16 << 20) + SLACK_BYTES
});
/// For the small allocations around it.
const SLACK_BYTES: usize = 4 << 20;

fn reserve_for_this_thread() -> Result<()> {
    thread_local!(static IS_RESERVED: Cell<bool> = const { Cell::new(false) });
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    if !IS_RESERVED.get() {
        let _turn = lock(&ONE_AT_A_TIME);
        memory::probe(SLACK_BYTES)?;
        // The allocator may first take a heap for this thread, which must not come after the probe.
        memory::headroom()?;
        memory::probe(*BUFFER_BYTES)?;
        // Smaller products are not packed.
        const SIDE: usize = 24;
        let (zeros, mut product) = ([0.0_f32; SIDE * SIDE], [0.0; SIDE * SIDE]);
        let zeros = MatRef::from_column_major_slice(&zeros, SIDE, SIDE);
        let product = MatMut::from_column_major_slice_mut(&mut product, SIDE, SIDE);
        faer::linalg::matmul::matmul(product, Accum::Replace, zeros, zeros, 1.0, Par::Seq);
        IS_RESERVED.set(true);
    }
    Ok(())
}

/// Only those of some threads that have a packing buffer.
pub(in crate::cpu) struct FaerThreads<'a>(pub &'a dyn Threads);

impl FaerThreads<'_> {
    /// Fails only if the calling thread gets no buffer.
    pub fn reserve(&self) -> Result<()> {
        reserve_for_this_thread().map(|()| self.run(&|| ()))
    }
}

impl Threads for FaerThreads<'_> {
    fn count(&self) -> usize {
        self.0.count()
    }

    fn run(&self, work: &(dyn Fn() + Sync)) {
        let has_run = AtomicBool::new(false);
        self.0.run(&|| {
            if reserve_for_this_thread().is_ok() {
                has_run.store(true, Relaxed);
                work();
            }
        });
        if !has_run.into_inner() {
            work();
        }
    }
}
