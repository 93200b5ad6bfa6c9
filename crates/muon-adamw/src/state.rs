//! The state schema: which tensors an optimizer keeps for a parameter.
//!
//! Steps, checkpoints, sharding and memory estimates all read it, and state travels as a map by
//! name. A new entry therefore needs one row in this file, and the kernels that use it.

use smallvec::{SmallVec, smallvec};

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

/// Every entry that exists, and whether this parameter has it. The AdamW side has no geometry.
fn entries(
    options: &Options,
    shape: &[usize],
    dtype: Dtype,
    geometry: Option<&Geometry>,
) -> impl Iterator<Item = (bool, Entry)> + use<> {
    let (rows, matrices) = geometry.map_or((0, 0), |it| (it.total_rows(), it.matrix_count()));
    let (muon, [first, second, largest]) = (options.algorithm == Algorithm::Muon, ADAMW_MOMENTS);
    let moment = |name| Entry {
        name,
        shape: SmallVec::from_slice(shape),
        dtype: dtype.widened(),
        initial: Initial::Zeros,
        sharding: Placement::LikeParameter,
        essential: true,
    };
    let optional = |name| Entry { essential: false, ..moment(name) };
    let row_moment =
        Entry { shape: smallvec![rows], sharding: Placement::PerRow, ..optional(ROW_MOMENT) };
    let graft = Entry {
        shape: smallvec![matrices, 3],
        initial: Initial::Graft,
        sharding: Placement::PerMatrix,
        ..optional(GRAFT)
    };
    let scalar =
        |name| Entry { shape: smallvec![], sharding: Placement::Replicated, ..moment(name) };
    [
        (muon, moment(MOMENTUM)),
        (muon && options.normuon_beta2.is_some(), row_moment),
        (options.grafts(), graft),
        // PyTorch's fused kernel takes the step count in no other type.
        (!muon, Entry { dtype: Dtype::Float32, ..scalar(STEP) }),
        (!muon, moment(first)),
        (!muon, moment(second)),
        (!muon && options.amsgrad, optional(largest)),
        (dtype != dtype.widened(), Entry { initial: Initial::Parameter, ..optional(MASTER) }),
    ]
    .into_iter()
}

/// The name of every entry that any options can ask for. A step drops those that its [`schema`]
/// lacks, so an option that is turned off loses its state, and starts afresh if it is turned on.
pub fn names() -> impl Iterator<Item = &'static str> {
    entries(&Options::default(), &[], Dtype::Float32, None).map(|(_, entry)| entry.name)
}

/// The state of a parameter of this shape and type. It is an error if Muon cannot take the shape.
pub fn schema(options: &Options, shape: &[usize], dtype: Dtype) -> Result<Vec<Entry>> {
    let geometry = (options.algorithm == Algorithm::Muon).then(|| Geometry::new(shape, options));
    let all = entries(options, shape, dtype, geometry.transpose()?.as_ref());
    Ok(all.filter_map(|(is_used, entry)| is_used.then_some(entry)).collect())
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
