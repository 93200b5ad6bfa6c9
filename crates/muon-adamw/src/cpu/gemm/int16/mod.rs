//! The 16-bit integer engine: as fast as bfloat16 hardware, far more precise, and on every x86 CPU.
//!
//! Matrices live in float32. Before a product, each operand is cut into *panels* of [`PANEL`] rows
//! and [`KC`] columns, and each row of a panel is rounded to integers with a scale of its
//! own (`pack`). Products of panels are exact (`microkernel`), so all instruction sets give the same bits.
//! `engine` takes a recipe's products, and `products` shares each one among a team.

mod arch;
mod engine;
mod formula;
mod microkernel;
mod pack;
mod padding;
mod prefetcher;
mod products;
mod shift;
mod strip;
mod symmetric;

pub(in crate::cpu) use engine::{Extras, Int16, Tensors};

use crate::options::choice;

/// The rows of a panel. Workspaces are padded to multiples of it.
pub(in crate::cpu) const PANEL: usize = 16;
/// The depth of a block, as in BLIS: the columns that share a scale.
/// Two panels then take half of the smallest L1 cache.
const KC: usize = 256;

choice! {
    /// What the default precision runs on, fastest first. All int16 sets give the same bits.
    InstructionSet {
        /// int16 on AVX-512 VNNI.
        Avx512Vnni = "avx512-vnni",
        /// int16 on AVX-VNNI.
        AvxVnni = "avx-vnni",
        /// int16 on AVX2.
        Avx2 = "avx2",
        /// float32 products, for CPUs where int16 is no faster, such as Arm's.
        Float32 = "float32",
        /// int16 in plain Rust: slow, and a reference for the others.
        Portable = "portable",
    }
}

/// An int16 instruction set, with the proof that the CPU can run it.
#[derive(Clone, Copy, Debug)]
pub(in crate::cpu) enum Kernel {
    #[cfg(target_arch = "x86_64")]
    Avx512Vnni(arch::Avx512Vnni),
    #[cfg(target_arch = "x86_64")]
    AvxVnni(arch::AvxVnni),
    #[cfg(target_arch = "x86_64")]
    Avx2(arch::Avx2),
    Portable(arch::Portable<16>),
}

/// Evaluates `$body`, compiled for a kernel's instructions, with `$v` as its [`arch::Vector`].
macro_rules! with_vector {
    ($kernel:expr, $v:ident => $body:expr) => {{
        use $crate::cpu::gemm::int16::Kernel;
        match $kernel {
            #[cfg(target_arch = "x86_64")]
            Kernel::Avx512Vnni($v) => with_vector!(@enable $v => $body),
            #[cfg(target_arch = "x86_64")]
            Kernel::AvxVnni($v) => with_vector!(@enable $v => $body),
            #[cfg(target_arch = "x86_64")]
            Kernel::Avx2($v) => with_vector!(@enable $v => $body),
            Kernel::Portable($v) => with_vector!(@enable $v => $body),
        }
    }};
    (@enable $v:ident => $body:expr) => {
        $crate::cpu::gemm::int16::arch::Vector::enable($v, #[inline(always)] move || $body)
    };
}
use with_vector;

impl InstructionSet {
    /// Those that this CPU can run, fastest first.
    pub fn available() -> Vec<Self> {
        let runs = |set: &Self| *set == Self::Float32 || set.kernel().is_some();
        Self::ALL.iter().copied().filter(runs).collect()
    }

    pub(in crate::cpu) fn kernel(self) -> Option<Kernel> {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512Vnni => arch::Avx512Vnni::detect().map(Kernel::Avx512Vnni),
            #[cfg(target_arch = "x86_64")]
            Self::AvxVnni => arch::AvxVnni::detect().map(Kernel::AvxVnni),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => arch::Avx2::detect().map(Kernel::Avx2),
            Self::Portable => Some(Kernel::Portable(arch::Portable)),
            _ => None,
        }
    }
}

impl Kernel {
    /// The side, in panels, of the largest patch of output that fits in L2 with its operands.
    /// CPUs without VNNI have smaller caches.
    fn largest_patch(self) -> usize {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(_) => 8,
            _ => 16,
        }
    }
}

#[cfg(test)]
mod tests;
