//! The element-wise parts of a step: the two ends of Muon's, and master weights.

use muon_adamw::cpu::{self, Mastered, Movement};
use muon_adamw::overlap::{self, Region};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::cpu::detached;
use crate::errors::exception;
use crate::options::PyOptions;
use crate::tensors::Tensors;
use crate::threads::TorchThreads;

/// Checks that the lists pair up, and that no tensor shares memory with its partners. Only those
/// of the first list are not written.
fn check_partners(lists: &[&Tensors]) -> PyResult<usize> {
    let count = lists[0].views().len();
    if lists.iter().any(|list| list.views().len() != count) {
        return Err(PyValueError::new_err("the lists of tensors differ in length"));
    }
    for index in 0..count {
        let regions: Vec<Region<'_>> =
            lists.iter().enumerate().map(|(at, list)| list.views()[index].region(at > 0)).collect();
        if overlap::find(&regions).is_some() {
            let label = Python::attach(|py| lists[0].label(py, index));
            return Err(PyValueError::new_err(format!(
                "{label}: two of its tensors share memory; clone one"
            )));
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
    let mut total = Movement::default();
    for index in 0..check_partners(&[updates, weights])? {
        let (update, mut weight) = (&updates.views()[index], weights.writable(py, index)?);
        let run = || cpu::apply(&options.0, update, &mut weight, measure, &TorchThreads(threads));
        total += detached(py, run)?.map_err(exception)?;
    }
    Ok((total.change_squared, total.weight_squared))
}

/// Half-precision parameters with their float32 copies.
#[pyclass(frozen, module = "muon_adamw._core")]
pub struct Masters {
    parameters: Py<Tensors>,
    masters: Py<Tensors>,
}

#[pymethods]
impl Masters {
    #[new]
    fn new(py: Python<'_>, parameters: Py<Tensors>, masters: Py<Tensors>) -> PyResult<Self> {
        check_partners(&[parameters.get(), masters.get()])?;
        let all = Self { parameters, masters };
        all.pairs(py)?;
        Ok(all)
    }

    fn take_outside_writes(&self, py: Python<'_>, threads: usize) -> PyResult<()> {
        let mut pairs = self.pairs(py)?;
        detached(py, || Mastered::take_outside_writes(&mut pairs, &TorchThreads(threads)))
    }

    fn round_into_parameters(&self, py: Python<'_>, threads: usize) -> PyResult<()> {
        let mut pairs = self.pairs(py)?;
        detached(py, || Mastered::round_into_parameters(&mut pairs, &TorchThreads(threads)))
    }
}

impl Masters {
    fn pairs(&self, py: Python<'_>) -> PyResult<Vec<Mastered<'_>>> {
        let (parameters, masters) = (self.parameters.get(), self.masters.get());
        let pair = |index| {
            Mastered::new(parameters.writable(py, index)?, masters.writable(py, index)?)
                .map_err(exception)
        };
        (0..parameters.views().len()).map(pair).collect()
    }
}
