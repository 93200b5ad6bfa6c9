//! The checkpoint checks.

use muon_adamw::checkpoint::{self, LiveGroup, SavedGroup, SavedState};
use muon_adamw::state;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::errors::exception;
use crate::options::{PyOptions, is_option};
use crate::values::settings;

type Live = (PyOptions, Vec<(Option<String>, Vec<usize>)>);
type Saved<'py> = (Bound<'py, PyDict>, Vec<(Option<String>, SavedState)>);

#[pyfunction]
pub fn check_checkpoint(
    live: Vec<Live>,
    saved: Vec<Saved<'_>>,
    keep_execution_options: bool,
) -> PyResult<Vec<Vec<&'static str>>> {
    let is_checked = |key: &str| {
        is_option(key) || key == checkpoint::FORMAT_KEY || state::COUNTERS.contains(&key)
    };
    let live_group = |(PyOptions(options), parameters)| LiveGroup { options, parameters };
    let saved_group = |(group, parameters)| {
        settings(&group, is_checked).map(|settings| SavedGroup { settings, parameters })
    };
    let live: Vec<_> = live.into_iter().map(live_group).collect();
    let saved: Vec<_> = saved.into_iter().map(saved_group).collect::<PyResult<_>>()?;
    checkpoint::check(&live, &saved, keep_execution_options).map_err(exception)
}
