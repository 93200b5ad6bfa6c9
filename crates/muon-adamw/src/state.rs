//! What an optimizer keeps for each parameter and group.

use crate::Result;
use crate::geometry::Geometry;
use crate::options::{Algorithm, Options};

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

/// A group's running counts: steps in which it had a gradient, steps that it spoiled, and two
/// counts of the whole optimizer, which every group repeats.
pub const COUNTERS: [&str; 4] =
    ["steps_taken", "nonfinite_steps", "skipped_steps", "skips_in_a_row"];
/// This many skipped steps in a row are an error.
pub const MOST_SKIPS_IN_A_ROW: usize = 50;

/// One tensor of a parameter's state.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    /// Its key.
    pub name: &'static str,
    /// Its shape.
    pub shape: Vec<usize>,
    /// Whether all state has it. Others belong to options that may be turned on during a run.
    pub essential: bool,
}

/// The state tensors, zero at first, that these options need for a parameter of this shape.
pub fn entries(options: &Options, shape: &[usize]) -> Result<Vec<Entry>> {
    let entry = |name, shape: &[usize], essential| Entry { name, shape: shape.to_vec(), essential };
    let (mut entries, extra) = match options.algorithm {
        Algorithm::Muon => {
            let rows = Geometry::new(shape, options)?.total_rows();
            let row_moment = options.normuon_beta2.map(|_| entry(ROW_MOMENT, &[rows], false));
            (vec![entry(MOMENTUM, shape, true)], row_moment)
        }
        Algorithm::AdamW => {
            let [first, second, largest] = ADAMW_MOMENTS;
            let moments = [first, second].map(|name| entry(name, shape, true));
            let largest = options.amsgrad.then(|| entry(largest, shape, false));
            ([&[entry(STEP, &[], true)], &moments[..]].concat(), largest)
        }
    };
    entries.extend(extra);
    Ok(entries)
}
