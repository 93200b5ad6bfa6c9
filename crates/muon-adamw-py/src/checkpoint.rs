//! The checkpoint checks.

use std::collections::BTreeMap;

use muon_adamw::checkpoint::{self, LiveGroup, SavedGroup, SavedParameter};
use muon_adamw::state;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::errors::exception;
use crate::options::{PyOptions, is_option};
use crate::values::settings;

type Live<'py> = (Bound<'py, PyOptions>, Vec<(Option<String>, Vec<usize>)>);
type Saved<'py> = (Bound<'py, PyDict>, Vec<(Option<String>, BTreeMap<String, Option<Vec<usize>>>)>);

#[pyfunction]
pub fn check_checkpoint(
    live: Vec<Live<'_>>,
    saved: Vec<Saved<'_>>,
    keep_execution_options: bool,
) -> PyResult<Vec<Vec<&'static str>>> {
    let is_checked = |key: &str| {
        is_option(key) || key == checkpoint::FORMAT_KEY || state::COUNTERS.contains(&key)
    };
    let live_group = |(options, parameters): Live<'_>| LiveGroup {
        options: options.get().0.clone(),
        parameters,
    };
    let saved_group = |(group, parameters): Saved<'_>| {
        let parameters = parameters.into_iter().map(|(name, state)| SavedParameter { name, state });
        Ok(SavedGroup { settings: settings(&group, is_checked)?, parameters: parameters.collect() })
    };
    let live: Vec<LiveGroup> = live.into_iter().map(live_group).collect();
    let saved: Vec<SavedGroup> = saved.into_iter().map(saved_group).collect::<PyResult<_>>()?;
    checkpoint::check(&live, &saved, keep_execution_options).map_err(exception)
}
