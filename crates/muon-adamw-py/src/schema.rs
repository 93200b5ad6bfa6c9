//! The state schema.

use muon_adamw::state::{Entry, Initial, Placement};
use pyo3::prelude::*;

#[pyfunction]
pub fn rounding_seed(position: usize) -> i32 {
    muon_adamw::state::rounding_seed(position)
}

#[pyfunction]
pub fn first_graft_row(momentum: f64, has_momentum: bool) -> [f64; 3] {
    muon_adamw::state::first_graft_row(momentum, has_momentum)
}

#[pyclass(frozen, get_all, module = "muon_adamw._core")]
pub struct StateEntry {
    name: &'static str,
    shape: Vec<usize>,
    dtype: &'static str,
    initial: &'static str,
    sharding: &'static str,
    essential: bool,
}

impl From<Entry> for StateEntry {
    fn from(Entry { name, shape, dtype, initial, sharding, essential, .. }: Entry) -> Self {
        let initial = match initial {
            Initial::Zeros => "zeros",
            Initial::Parameter => "parameter",
            Initial::Graft => "graft",
            Initial::Seed => "seed",
        };
        let sharding = match sharding {
            Placement::LikeParameter => "like_parameter",
            Placement::Replicated => "replicated",
            Placement::PerRow => "per_row",
            Placement::PerMatrix => "per_matrix",
            Placement::PerBlock => "per_block",
        };
        Self { name, shape: shape.to_vec(), dtype: dtype.name(), initial, sharding, essential }
    }
}
