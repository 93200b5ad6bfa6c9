//! The native CPU back end: runs Muon jobs on tensors in host memory.
//!
//! The bits of a result depend on neither the threads, the batch limits nor the memory layout.

mod access;
mod adamw;
mod amax;
pub(crate) mod codec;
mod elementwise;
mod fixed_point;
mod gemm;
mod muon;
mod norms;
mod parallel;
mod rational;
pub(crate) mod real;
mod scratch;
mod step;

pub use access::{Rounding, StateViews};
pub use adamw::AdamWFactors;
pub use amax::amax;
pub use elementwise::ElementwiseJob;
pub use gemm::int16::InstructionSet;
pub use muon::{
    GRAFT_AVERAGING, GRAFT_GROWTH, GRAFT_MIN_DAMPING, GRAFT_SIGNAL, GRAFT_SLACK, MuonJob,
    NORMUON_EPS,
};
pub use norms::UpdateNorms;
pub use parallel::{Pool, Threads};
pub use rational::rational_of_grams;
#[doc(hidden)]
pub use real::prefetch;
pub use step::{Jobs, Prepared};

use self::gemm::int16::Kernel;
use self::muon::Schedule;
use self::scratch::Arena;
use crate::{Error, Result};

/// The back end. It keeps its scratch memory from one run to the next.
#[derive(Debug)]
pub struct Cpu {
    instruction_set: InstructionSet,
    kernel: Option<Kernel>,
    arena: Arena,
}

impl Cpu {
    /// Uses the instruction set that `MUON_ADAMW_ISA` names, or else the fastest that there is.
    pub fn new() -> Result<Self> {
        let Ok(name) = std::env::var("MUON_ADAMW_ISA") else {
            return Self::with_instruction_set(InstructionSet::available()[0]);
        };
        let set = InstructionSet::from_name(&name).ok_or_else(|| unavailable(&name))?;
        Self::with_instruction_set(set)
    }

    /// Uses this instruction set, if the CPU has it.
    pub fn with_instruction_set(instruction_set: InstructionSet) -> Result<Self> {
        let kernel = instruction_set.kernel();
        if kernel.is_none() && instruction_set != InstructionSet::Float32 {
            return Err(unavailable(instruction_set.name()));
        }
        Ok(Self { instruction_set, kernel, arena: Arena::default() })
    }

    /// What the default precision runs on.
    pub fn instruction_set(&self) -> InstructionSet {
        self.instruction_set
    }

    /// The scratch memory that is held now.
    pub fn scratch_bytes(&self) -> usize {
        self.arena.len()
    }

    /// Checks the jobs and reserves all that they need, within the tightest of their batch limits.
    /// It changes no tensor. If `measure`, the step will return its update norms.
    pub fn prepare<'a>(
        &self,
        jobs: Jobs<'a>,
        measure: bool,
        threads: &dyn Threads,
    ) -> Result<Prepared<'a>> {
        let schedule = Schedule::new(&jobs.muon, self.kernel, &self.arena, threads)?;
        Prepared::new(jobs, schedule, measure, threads)
    }
}

fn unavailable(name: &str) -> Error {
    let names: Vec<&str> =
        InstructionSet::available().into_iter().map(InstructionSet::name).collect();
    Error::Unsupported(format!(
        "this CPU cannot run the instruction set {name:?}; unset MUON_ADAMW_ISA or choose from {}",
        names.join(", ")
    ))
}
