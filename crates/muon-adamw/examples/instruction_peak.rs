//! Prints int16 operations per second on registers alone, for the benchmarks to compare with: those
//! of the CPU's best multiply-add, then those of its best use of Winograd's form. Takes a number of
//! threads. Prints 0 for what the CPU lacks.

use std::time::Instant;

/// Repeats instructions for twelve independent sums, and returns the operations done.
#[cfg(target_arch = "x86_64")]
macro_rules! burst {
    ($operations_per_sum:expr, $($instruction:literal),+) => {{
        const ROUNDS: u64 = 2_000_000;
        // SAFETY: it touches only the registers that it declares, and callers check the features.
        unsafe {
            std::arch::asm!(
                "2:", ".irp sum, 0,1,2,3,4,5,6,7,8,9,10,11", $($instruction,)+ ".endr",
                "dec rcx", "jnz 2b", "vzeroupper",
                inout("rcx") ROUNDS => _, clobber_abi("sysv64"), options(nostack, nomem),
            );
        }
        (ROUNDS * 12 * $operations_per_sum) as f64
    }};
}

/// The plain multiply-adds that this CPU has, and then the forms with Winograd's inner product.
fn bursts() -> [Vec<fn() -> f64>; 2] {
    #[cfg(target_arch = "x86_64")]
    {
        let avx2 = is_x86_feature_detected!("avx2");
        let plain: [(bool, fn() -> f64); 3] = [
            (is_x86_feature_detected!("avx512vnni"), || {
                burst!(64, r"vpdpwssd zmm\sum, zmm14, zmm15")
            }),
            (is_x86_feature_detected!("avxvnni"), || {
                burst!(32, r"{{vex}} vpdpwssd ymm\sum, ymm14, ymm15")
            }),
            (avx2, || {
                burst!(32, "vpmaddwd ymm12, ymm14, ymm15", r"vpaddd ymm\sum, ymm\sum, ymm12")
            }),
        ];
        // Winograd's form does the work of two multiply-adds. With VNNI a plain one runs beside it.
        let winograd: [(bool, fn() -> f64); 2] = [
            (is_x86_feature_detected!("avx512vnni"), || {
                burst!(
                    192,
                    "vpaddw zmm12, zmm14, zmm15",
                    "vpaddw zmm13, zmm15, zmm14",
                    r"vpdpwssd zmm\sum, zmm12, zmm13",
                    r"vpdpwssd zmm\sum, zmm14, zmm15"
                )
            }),
            (avx2, || {
                burst!(
                    64,
                    "vpaddw ymm12, ymm14, ymm15",
                    "vpaddw ymm13, ymm15, ymm14",
                    "vpmaddwd ymm12, ymm12, ymm13",
                    r"vpaddd ymm\sum, ymm\sum, ymm12"
                )
            }),
        ];
        [&plain[..], &winograd].map(|all| {
            all.iter().filter_map(|&(present, burst)| present.then_some(burst)).collect()
        })
    }
    #[cfg(not(target_arch = "x86_64"))]
    Default::default()
}

fn main() {
    let threads: usize = std::env::args().nth(1).and_then(|text| text.parse().ok()).unwrap_or(1);
    let rate = |burst: fn() -> f64| {
        let start = Instant::now();
        let operations: f64 = std::thread::scope(|scope| {
            let running: Vec<_> = (0..threads).map(|_| scope.spawn(burst)).collect();
            running.into_iter().filter_map(|thread| thread.join().ok()).sum()
        });
        operations / start.elapsed().as_secs_f64()
    };
    let best = |bursts: &[fn() -> f64]| bursts.repeat(20).into_iter().map(rate).fold(0.0, f64::max);
    let [multiply_adds, winograd] = bursts();
    println!("{} {}", best(&multiply_adds), best(&winograd));
}
