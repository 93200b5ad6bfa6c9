//! The state schema: which tensors an optimizer keeps for a parameter.
//!
//! Steps, checkpoints, sharding and memory estimates all read it, and state travels as a map by
//! name. A new entry therefore needs one row in this file, and the kernels that use it.

use smallvec::SmallVec;

use crate::geometry::{Geometry, numel};
use crate::options::{Algorithm, CompactMaster, Dtype, Options, StateDtype};
use crate::{Error, Result};

/// Muon's summed momentum.
pub const MOMENTUM: &str = "momentum_buffer";
/// NorMuon's mean square of each row, over all matrices of the parameter.
pub const ROW_MOMENT: &str = "row_second_moment";
/// The graft's row for each matrix: the second moment v, the number t of steps, and the average
/// size of its updates.
pub const GRAFT: &str = "graft_statistics";
/// No state, but given with it where the gradient is not at hand: each matrix's mean(G²).
pub const GRADIENT_MEAN_SQUARE: &str = "gradient_mean_square";
/// How many steps AdamW has taken on the parameter.
pub const STEP: &str = "step";
/// AdamW's two moments, and the largest second moment of `amsgrad`.
pub const ADAMW_MOMENTS: [&str; 3] = ["exp_avg", "exp_avg_sq", "max_exp_avg_sq"];
/// The float32 copy of a half-precision parameter.
pub const MASTER: &str = "master_weight";
/// What the float32 value of a bfloat16 parameter has beyond it, in units of its last bit.
pub const REMAINDER: &str = "master_remainder";
/// Seeds random rounding. It starts at [`rounding_seed`], and each step adds one.
pub const ROUNDING_COUNTER: &str = "rounding_counter";

/// How many codes share a scale. Blocks run through all axes but the first, and never cross that.
pub const BLOCK: usize = 32;
/// The moments of a parameter with fewer elements ignore `state_dtype`.
pub const SMALLEST_COMPACT: usize = 4096;

/// A running average of the parameter's shape, which `state_dtype` applies to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Moment {
    /// Its entry in a floating-point type.
    pub name: &'static str,
    /// Its first entry in 8 bits. A name of its own keeps a cast from passing for a conversion.
    pub codes: &'static str,
    /// Its second entry in 8 bits: the largest magnitude in each [`BLOCK`].
    pub scales: &'static str,
    /// `Int8` for scale·c·|c| / 127², or `UInt8` for scale·(c / 255)⁴.
    pub code_dtype: Dtype,
}

macro_rules! moment {
    ($name:literal, $code_dtype:ident) => {
        Moment {
            name: $name,
            codes: concat!($name, "_codes"),
            scales: concat!($name, "_scales"),
            code_dtype: Dtype::$code_dtype,
        }
    };
}

/// [`MOMENTUM`], and then the [`ADAMW_MOMENTS`].
pub const MOMENTS: [Moment; 4] = [
    moment!("momentum_buffer", Int8),
    moment!("exp_avg", Int8),
    moment!("exp_avg_sq", UInt8),
    moment!("max_exp_avg_sq", UInt8),
];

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
    /// The [`first_graft_row`] for each matrix.
    Graft,
    /// The parameter's [`rounding_seed`].
    Seed,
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
    /// It has a row for each index of the parameter's first axis, is sharded like that axis, and
    /// has a column for each [`BLOCK`].
    PerBlock,
}

/// An [`Entry`] apart from any parameter.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Rule {
    pub name: &'static str,
    pub sharding: Placement,
    /// The shape of what it has for each row or matrix.
    each: &'static [usize],
    /// `None` for the type that the parameter is computed in.
    dtype: Option<Dtype>,
    initial: Initial,
    essential: bool,
}

const fn optional(name: &'static str, sharding: Placement) -> Rule {
    Rule { name, sharding, each: &[], dtype: None, initial: Initial::Zeros, essential: false }
}

const fn typed(name: &'static str, sharding: Placement, dtype: Dtype) -> Rule {
    Rule { dtype: Some(dtype), ..optional(name, sharding) }
}

/// The entries that a moment can have, and whether it has them when stored in `dtype`.
fn moment_rules(moment: Moment, dtype: Dtype) -> [(bool, Rule); 3] {
    let is_coded = dtype == Dtype::Int8;
    [
        (!is_coded, typed(moment.name, Placement::LikeParameter, dtype)),
        (is_coded, typed(moment.codes, Placement::LikeParameter, moment.code_dtype)),
        (is_coded, typed(moment.scales, Placement::PerBlock, Dtype::Float32)),
    ]
}

/// What Muon keeps for each row or matrix, and whether the options ask for it.
#[inline(always)]
fn matrix_rules(options: &Options) -> [(bool, Rule); 2] {
    let normalizes = options.algorithm == Algorithm::Muon && options.normuon_beta2.is_some();
    let graft = optional(GRAFT, Placement::PerMatrix);
    [
        (normalizes, optional(ROW_MOMENT, Placement::PerRow)),
        (options.grafts(), Rule { each: &[3], initial: Initial::Graft, ..graft }),
    ]
}

/// Every entry that exists, and whether a parameter and its moments of these types have it.
fn rules(
    options: &Options,
    [dtype, moments]: [Dtype; 2],
    compact: Option<CompactMaster>,
) -> impl Iterator<Item = (bool, Rule)> + use<> {
    use Placement::{LikeParameter, Replicated};
    let muon = options.algorithm == Algorithm::Muon;
    let moment = move |at: usize, is_used: bool, essential: bool| {
        moment_rules(MOMENTS[at], moments)
            .map(|(is_stored, rule)| (is_used && is_stored, Rule { essential, ..rule }))
    };
    // PyTorch's fused kernel takes the step count in no other type.
    let step = Rule { essential: true, ..typed(STEP, Replicated, Dtype::Float32) };
    let master = Rule { initial: Initial::Parameter, ..optional(MASTER, LikeParameter) };
    let counter = typed(ROUNDING_COUNTER, Replicated, Dtype::Int32);
    let is_random = moments < Dtype::Float32 || compact == Some(CompactMaster::Stochastic);
    let rest = [
        (dtype.is_half() && compact.is_none(), master),
        (compact == Some(CompactMaster::Remainder), typed(REMAINDER, LikeParameter, Dtype::Int16)),
        (is_random, Rule { initial: Initial::Seed, ..counter }),
    ];
    itertools::chain!(
        moment(0, muon, true),
        matrix_rules(options),
        [(!muon, step)],
        moment(1, !muon, true),
        moment(2, !muon, true),
        moment(3, !muon && options.amsgrad, false),
        rest,
    )
}

/// What Muon's kernels need beside the momentum: for a whole step, or for finished directions.
#[inline(always)]
pub(crate) fn muon_operands(options: &Options, is_step: bool) -> impl Iterator<Item = Rule> {
    let mean_square = optional(GRADIENT_MEAN_SQUARE, Placement::PerMatrix);
    let all = matrix_rules(options).into_iter();
    let all = all.chain([(options.grafts() && !is_step, mean_square)]);
    all.filter_map(|(is_used, rule)| is_used.then_some(rule))
}

impl Rule {
    /// Its shape for a parameter of this shape. The AdamW side has no geometry.
    pub fn shape(&self, parameter: &[usize], geometry: Option<&Geometry>) -> SmallVec<[usize; 4]> {
        let count = match self.sharding {
            Placement::LikeParameter => return parameter.into(),
            Placement::PerBlock => return scales_shape(parameter)[..].into(),
            Placement::Replicated => None,
            Placement::PerRow => geometry.map(Geometry::total_rows),
            Placement::PerMatrix => geometry.map(Geometry::matrix_count),
        };
        count.iter().chain(self.each).copied().collect()
    }
}

/// A parameter as the rows that blocks lie in: its first axis, and all the others.
pub(crate) fn block_rows(parameter: &[usize]) -> [usize; 2] {
    parameter.split_first().map_or([1, 1], |(&first, rest)| [first, numel(rest)])
}

pub(crate) fn scales_shape(parameter: &[usize]) -> [usize; 2] {
    let [rows, length] = block_rows(parameter);
    [rows, length.div_ceil(BLOCK)]
}

/// The first [`ROUNDING_COUNTER`] of the parameter at this position in its optimizer.
pub fn rounding_seed(position: usize) -> i32 {
    // Multiples of 2³² / φ keep the counters of all parameters far apart.
    (position as u32).wrapping_mul(0x9E37_79B9) as i32
}

/// What [`GRAFT`] starts with. Momentum that a parameter has already counts as a long sum.
pub fn first_graft_row(momentum: f64, has_momentum: bool) -> [f64; 3] {
    let steps = if has_momentum { (10.0 / (1.0 - momentum)).round() } else { 0.0 };
    // Fine-tuning at a low rate needs first updates of about three times Adam's size.
    [0.0, steps, 3.0]
}

/// The name of every entry that any options can ask for. A step drops those that its [`schema`]
/// lacks, so an option that is turned off loses its state, and starts afresh if it is turned on.
pub fn names() -> impl Iterator<Item = &'static str> {
    rules(&Options::default(), [Dtype::Float32; 2], None).map(|(_, rule)| rule.name)
}

/// The type that the moments of a parameter of this shape and type are stored in.
pub fn moment_dtype(options: &Options, shape: &[usize], dtype: Dtype) -> Dtype {
    let has_blocks = block_rows(shape)[1] >= BLOCK;
    match options.state_dtype {
        _ if dtype == Dtype::Float64 || numel(shape) < SMALLEST_COMPACT => dtype.widened(),
        Some(StateDtype::Int8) if has_blocks => Dtype::Int8,
        Some(StateDtype::Auto) if has_blocks && dtype == Dtype::BFloat16 => Dtype::Int8,
        Some(StateDtype::Int8 | StateDtype::BFloat16) => Dtype::BFloat16,
        Some(StateDtype::Auto) if dtype.is_half() => Dtype::BFloat16,
        _ => Dtype::Float32,
    }
}

/// What a parameter of this type has in place of a float32 copy. It is never `Auto`.
pub fn compact_master(options: &Options, dtype: Dtype) -> Option<CompactMaster> {
    Some(match options.compact_master.filter(|_| dtype.is_half())? {
        CompactMaster::Auto if dtype == Dtype::Float16 => CompactMaster::Stochastic,
        CompactMaster::Auto => CompactMaster::Remainder,
        asked => asked,
    })
}

/// The state of a parameter of this shape and type. It is an error if Muon cannot take the shape,
/// or the master weights the type.
pub fn schema(options: &Options, shape: &[usize], dtype: Dtype) -> Result<Vec<Entry>> {
    schema_in(options, shape, dtype, moment_dtype(options, shape, dtype))
}

/// The [`schema`], with the moments stored in `moments` whatever `state_dtype` says.
pub fn schema_in(
    options: &Options,
    shape: &[usize],
    dtype: Dtype,
    moments: Dtype,
) -> Result<Vec<Entry>> {
    let compact = compact_master(options, dtype);
    if dtype == Dtype::Float16 && compact == Some(CompactMaster::Remainder) {
        return Err(Error::Tensor(
            "it is float16, and master_weights='remainder' is for bfloat16; use \
             master_weights=True or 'stochastic'"
                .into(),
        ));
    }
    let geometry = (options.algorithm == Algorithm::Muon).then(|| Geometry::new(shape, options));
    let geometry = geometry.transpose()?;
    let entry = |rule @ Rule { name, sharding, initial, essential, .. }| {
        let (shape, dtype) =
            (rule.shape(shape, geometry.as_ref()), rule.dtype.unwrap_or(dtype.widened()));
        Entry { name, shape, dtype, initial, sharding, essential }
    };
    let used = rules(options, [dtype, moments], compact).filter(|(is_used, _)| *is_used);
    Ok(used.map(|(_, rule)| entry(rule)).collect())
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
