//! The two ends of a Muon step, on blocks of parameters.

use muon_adamw::cpu::{self, UpdateNorms};
use muon_adamw::tensor::overlap::{self, Region};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::cpu::detached;
use crate::errors::exception;
use crate::options::PyOptions;
use crate::tensors::{Tensors, common_length};
use crate::threads::TorchThreads;

/// Checks that the lists pair up, and that no tensor shares memory with its partners. Only those
/// of the first list are not written.
fn check_partners(lists: &[&Tensors]) -> PyResult<usize> {
    let count = common_length(lists)?;
    for index in 0..count {
        let regions: Vec<Region<'_>> =
            lists.iter().enumerate().map(|(at, list)| list.views()[index].region(at > 0)).collect();
        if overlap::find(&regions).map_err(exception)?.is_some() {
            return Err(PyValueError::new_err("a gradient shares memory with its state; clone it"));
        }
    }
    Ok(count)
}

#[pyfunction]
pub fn accumulate(
    py: Python<'_>,
    options: &PyOptions,
    gradients: &Tensors,
    momenta: &Tensors,
    directions: Option<&Tensors>,
    threads: usize,
) -> PyResult<()> {
    let lists: Vec<&Tensors> = [gradients, momenta].into_iter().chain(directions).collect();
    for index in 0..check_partners(&lists)? {
        let (gradient, mut momentum) = (&gradients.views()[index], momenta.writable(py, index)?);
        let mut direction = directions.map(|list| list.writable(py, index)).transpose()?;
        let threads = &TorchThreads(threads);
        let run =
            || cpu::accumulate(&options.0, gradient, &mut momentum, direction.as_mut(), threads);
        detached(py, run)?.map_err(exception)?;
    }
    Ok(())
}

/// Returns ‖ΔW‖² and ‖W‖², or zeros.
#[pyfunction]
pub fn apply(
    py: Python<'_>,
    options: &PyOptions,
    updates: &Tensors,
    weights: &Tensors,
    measure: bool,
    threads: usize,
) -> PyResult<(f64, f64)> {
    let mut total = UpdateNorms::default();
    for index in 0..check_partners(&[updates, weights])? {
        let (update, mut weight) = (&updates.views()[index], weights.writable(py, index)?);
        let run = || cpu::apply(&options.0, update, &mut weight, measure, &TorchThreads(threads));
        total += detached(py, run)?.map_err(exception)?;
    }
    Ok((total.change_squared, total.weight_squared))
}
