//! The state schema: which tensors an optimizer keeps for a parameter.
//!
//! Steps, checkpoints, sharding and memory estimates all read it, and state travels as a map by
//! name. A new entry therefore needs one row in this file, and the kernels that use it.

use crate::Result;
use crate::geometry::Geometry;
use crate::options::{Algorithm, Dtype, Options};

/// Muon's summed momentum.
pub const MOMENTUM: &str = "momentum_buffer";
/// NorMuon's mean square of each row, over all matrices of the parameter.
pub const ROW_MOMENT: &str = "row_second_moment";
/// How many steps AdamW has taken on the parameter.
pub const STEP: &str = "step";
/// AdamW's two moments, and the largest second moment of `amsgrad`.
pub const ADAMW_MOMENTS: [&str; 3] = ["exp_avg", "exp_avg_sq", "max_exp_avg_sq"];
/// The float32 copy of a half-precision parameter.
pub const MASTER: &str = "master_weight";

/// A group's step counters: steps in which it had a gradient, steps in which it had a non-finite
/// one, and two counters of the whole optimizer, which every group repeats.
pub const COUNTERS: [&str; 4] =
    ["steps_taken", "nonfinite_steps", "skipped_steps", "skips_in_a_row"];
/// This many skipped steps in a row are an error.
pub const MOST_SKIPS_IN_A_ROW: usize = 50;

/// One tensor of a parameter's state.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Entry {
    /// Its key in the state.
    pub name: &'static str,
    /// Its shape.
    pub shape: Vec<usize>,
    /// Its element type.
    pub dtype: Dtype,
    /// Its value before the first step that uses it.
    pub initial: Initial,
    /// How it is spread over the ranks when the parameter is sharded.
    pub sharding: Placement,
    /// Whether every saved state has it. Others depend on what may change during a run.
    pub essential: bool,
}

/// The initial value of an [`Entry`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Initial {
    /// All zeros.
    Zeros,
    /// A copy of the parameter.
    Parameter,
}

/// How an [`Entry`] is spread over the ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placement {
    /// It has the parameter's shape, memory layout and shards.
    LikeParameter,
    /// It is whole, and equal, on every rank.
    Replicated,
    /// It has an element for each row of the parameter's matrices. Every rank holds all of it, and
    /// the rank that orthogonalises a matrix updates that matrix's rows.
    PerRow,
}

/// An [`Entry`] for any parameter.
struct Definition {
    name: &'static str,
    /// Whether a parameter with these options and this type has it.
    is_used: fn(&Options, Dtype) -> bool,
    shape: fn(&[usize], Option<&Geometry>) -> Vec<usize>,
    dtype: fn(Dtype) -> Dtype,
    initial: Initial,
    sharding: Placement,
    essential: bool,
}

/// Zeros like the parameter, in at least float32.
const fn moment(name: &'static str, is_used: fn(&Options, Dtype) -> bool) -> Definition {
    Definition {
        name,
        is_used,
        shape: |shape, _| shape.to_vec(),
        dtype: Dtype::widened,
        initial: Initial::Zeros,
        sharding: Placement::LikeParameter,
        essential: true,
    }
}

fn is_muon(options: &Options, _: Dtype) -> bool {
    options.algorithm == Algorithm::Muon
}

fn is_adamw(options: &Options, _: Dtype) -> bool {
    options.algorithm == Algorithm::AdamW
}

const DEFINITIONS: &[Definition] = &[
    moment(MOMENTUM, is_muon),
    Definition {
        shape: |_, geometry| geometry.iter().map(|geometry| geometry.total_rows()).collect(),
        sharding: Placement::PerRow,
        essential: false,
        ..moment(ROW_MOMENT, |it, dtype| is_muon(it, dtype) && it.normuon_beta2.is_some())
    },
    Definition {
        shape: |_, _| Vec::new(),
        dtype: |_| Dtype::Float32, // As in PyTorch, whose fused kernel accepts no other.
        sharding: Placement::Replicated,
        ..moment(STEP, is_adamw)
    },
    moment(ADAMW_MOMENTS[0], is_adamw),
    moment(ADAMW_MOMENTS[1], is_adamw),
    Definition {
        essential: false,
        ..moment(ADAMW_MOMENTS[2], |it, dtype| is_adamw(it, dtype) && it.amsgrad)
    },
    Definition {
        initial: Initial::Parameter,
        essential: false,
        ..moment(MASTER, |_, dtype| dtype != dtype.widened())
    },
];

/// The name of every entry that any options can ask for. A step drops those that its [`schema`]
/// lacks, so an option that is turned off loses its state, and starts afresh if it is turned on.
pub fn names() -> impl Iterator<Item = &'static str> {
    DEFINITIONS.iter().map(|definition| definition.name)
}

/// The state of a parameter of this shape and type. It is an error if Muon cannot take the shape.
pub fn schema(options: &Options, shape: &[usize], dtype: Dtype) -> Result<Vec<Entry>> {
    let geometry = is_muon(options, dtype).then(|| Geometry::new(shape, options)).transpose()?;
    let used = DEFINITIONS.iter().filter(|definition| (definition.is_used)(options, dtype));
    let entries = used.map(|definition| Entry {
        name: definition.name,
        shape: (definition.shape)(shape, geometry.as_ref()),
        dtype: (definition.dtype)(dtype),
        initial: definition.initial,
        sharding: definition.sharding,
        essential: definition.essential,
    });
    Ok(entries.collect())
}

impl Entry {
    /// Its size in bytes, or `usize::MAX` if that is larger.
    pub fn bytes(&self) -> usize {
        self.shape.iter().fold(self.dtype.size(), |bytes, &size| bytes.saturating_mul(size))
    }
}

/// The size in bytes of a parameter's [`schema`], or `usize::MAX` if that is larger.
pub fn bytes(options: &Options, shape: &[usize], dtype: Dtype) -> Result<usize> {
    Ok(schema(options, shape, dtype)?.iter().map(Entry::bytes).fold(0, usize::saturating_add))
}
