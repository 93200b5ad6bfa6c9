//! The state schema: which tensors an optimizer keeps for a parameter.
//!
//! Steps, checkpoints, sharding and memory estimates all read it, and state travels as a map by
//! name. A new entry therefore needs one row in this file, and the kernels that use it.

use smallvec::SmallVec;

use crate::Result;
use crate::geometry::Geometry;
use crate::options::{Algorithm, Dtype, Options};

/// Muon's summed momentum.
pub const MOMENTUM: &str = "momentum_buffer";
/// NorMuon's mean square of each row, over all matrices of the parameter.
pub const ROW_MOMENT: &str = "row_second_moment";
/// The graft's row for each matrix: the second moment v, the number t of its updates, and the
/// weight w of the momentum sum.
pub const GRAFT: &str = "graft_statistics";
/// No state, but given with it where the gradient is not at hand: each matrix's mean(G²).
pub const GRADIENT_MEAN_SQUARE: &str = "gradient_mean_square";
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
    pub shape: SmallVec<[usize; 4]>,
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
    /// Zeros, but for a last column of 1 / (1 − μ) if the parameter has momentum already.
    Graft,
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
    /// As [`Self::PerRow`], with a row for each matrix, in the order of [`Geometry::matrices`].
    PerMatrix,
}

/// An [`Entry`] apart from any parameter.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Rule {
    pub name: &'static str,
    pub sharding: Placement,
    /// The shape of what it has for each row or matrix.
    each: &'static [usize],
    initial: Initial,
    essential: bool,
}

const fn optional(name: &'static str, sharding: Placement) -> Rule {
    Rule { name, sharding, each: &[], initial: Initial::Zeros, essential: false }
}

/// Every entry that exists, and whether a parameter of this type has it.
#[inline(always)]
fn rules(options: &Options, dtype: Dtype) -> impl Iterator<Item = (bool, Rule)> + use<> {
    use Placement::{LikeParameter, PerMatrix, PerRow, Replicated};
    let (muon, [first, second, largest]) = (options.algorithm == Algorithm::Muon, ADAMW_MOMENTS);
    let essential = |name, sharding| Rule { essential: true, ..optional(name, sharding) };
    let master = Rule { initial: Initial::Parameter, ..optional(MASTER, LikeParameter) };
    let graft = Rule { each: &[3], initial: Initial::Graft, ..optional(GRAFT, PerMatrix) };
    [
        (muon, essential(MOMENTUM, LikeParameter)),
        (muon && options.normuon_beta2.is_some(), optional(ROW_MOMENT, PerRow)),
        (options.grafts(), graft),
        (!muon, essential(STEP, Replicated)),
        (!muon, essential(first, LikeParameter)),
        (!muon, essential(second, LikeParameter)),
        (!muon && options.amsgrad, optional(largest, LikeParameter)),
        (dtype != dtype.widened(), master),
    ]
    .into_iter()
}

/// What Muon's kernels need beside the momentum: for a whole step, or for finished directions.
#[inline(always)]
pub(crate) fn muon_operands(options: &Options, is_step: bool) -> impl Iterator<Item = Rule> {
    let mean_square = optional(GRADIENT_MEAN_SQUARE, Placement::PerMatrix);
    let all = rules(options, Dtype::Float32).chain([(options.grafts() && !is_step, mean_square)]);
    let is_needed = move |rule: &Rule| match rule.sharding {
        Placement::LikeParameter => is_step && rule.name != MOMENTUM,
        Placement::Replicated => false,
        Placement::PerRow | Placement::PerMatrix => true,
    };
    all.filter_map(|(is_used, rule)| is_used.then_some(rule)).filter(is_needed)
}

impl Rule {
    /// Its shape for a parameter of this shape. The AdamW side has no geometry.
    pub fn shape(&self, parameter: &[usize], geometry: Option<&Geometry>) -> SmallVec<[usize; 4]> {
        let count = match self.sharding {
            Placement::LikeParameter => return parameter.into(),
            Placement::Replicated => None,
            Placement::PerRow => geometry.map(Geometry::total_rows),
            Placement::PerMatrix => geometry.map(Geometry::matrix_count),
        };
        count.iter().chain(self.each).copied().collect()
    }
}

/// The name of every entry that any options can ask for. A step drops those that its [`schema`]
/// lacks, so an option that is turned off loses its state, and starts afresh if it is turned on.
pub fn names() -> impl Iterator<Item = &'static str> {
    rules(&Options::default(), Dtype::Float32).map(|(_, rule)| rule.name)
}

/// The state of a parameter of this shape and type. It is an error if Muon cannot take the shape.
pub fn schema(options: &Options, shape: &[usize], dtype: Dtype) -> Result<Vec<Entry>> {
    let geometry = (options.algorithm == Algorithm::Muon).then(|| Geometry::new(shape, options));
    let geometry = geometry.transpose()?;
    let entry = |rule @ Rule { name, sharding, initial, essential, .. }| {
        // PyTorch's fused kernel takes the step count in no other type.
        let dtype = if name == STEP { Dtype::Float32 } else { dtype.widened() };
        let shape = rule.shape(shape, geometry.as_ref());
        Entry { name, shape, dtype, initial, sharding, essential }
    };
    Ok(rules(options, dtype).filter(|(is_used, _)| *is_used).map(|(_, rule)| entry(rule)).collect())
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
