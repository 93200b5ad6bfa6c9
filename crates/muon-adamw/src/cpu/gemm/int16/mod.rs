//! The 16-bit integer engine: as fast as bfloat16 hardware, far more precise, and on every x86 CPU.
//!
//! Matrices live in float32. Before a product, each operand is cut into *panels* of [`PANEL`] rows
//! and [`KC`] columns, and each row of a panel is rounded to integers with a scale of its
//! own (`pack`). Products of panels are exact (`microkernel`), so all instruction sets give the same bits.

mod arch;
mod microkernel;
mod pack;
mod padding;
mod products;
mod symmetric;

pub(in crate::cpu) use products::scratch_bytes;

use super::{Iteration, Workspace};
use crate::cpu::parallel::Team;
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

/// An int16 instruction set. Holding one proves that the CPU can run it.
#[derive(Clone, Copy, Debug)]
pub(in crate::cpu) struct Kernel(InstructionSet);

/// Evaluates `$body` with `$vector` bound to the set's [`arch::Vector`], if this CPU has one.
macro_rules! with_vector {
    ($set:expr, $vector:pat => $body:expr) => {
        match $set {
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx512Vnni => arch::Avx512Vnni::detect().map(|$vector| $body),
            #[cfg(target_arch = "x86_64")]
            InstructionSet::AvxVnni => arch::AvxVnni::detect().map(|$vector| $body),
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx2 => arch::Avx2::detect().map(|$vector| $body),
            InstructionSet::Portable => Some(arch::Portable::<16>).map(|$vector| $body),
            _ => None,
        }
    };
}

impl InstructionSet {
    /// Those that this CPU can run, fastest first.
    pub fn available() -> Vec<Self> {
        let runs = |set: &Self| *set == Self::Float32 || set.kernel().is_some();
        Self::ALL.iter().copied().filter(runs).collect()
    }

    pub(in crate::cpu) fn kernel(self) -> Option<Kernel> {
        with_vector!(self, _ => Kernel(self))
    }
}

impl Kernel {
    /// Takes the 16-bit runs, in place.
    pub fn orthogonalize(
        self,
        x: &mut Workspace<'_, f32>,
        iteration: &mut Iteration<'_>,
        scratch: &mut [u8],
        team: Team<'_>,
    ) {
        padding::with_padding(x, |x| {
            with_vector!(self.0, v => products::orthogonalize(v, x, iteration, scratch, team));
        });
    }
}

#[cfg(test)]
mod tests;
