//! The native CPU back end.

use muon_adamw::cpu::{self, Cpu, InstructionSet};
use pyo3::prelude::*;
use pyo3::types::PyList;

use crate::errors::{detached, exception};
use crate::memory::{collect, to_list};
use crate::step::{Jobs, Prepared};
use crate::tensors::Tensors;
use crate::threads::TorchThreads;

#[pyclass(name = "Cpu", module = "muon_adamw._core")]
pub struct PyCpu(Cpu);

#[pymethods]
impl PyCpu {
    #[new]
    fn new() -> PyResult<Self> {
        Cpu::new().map(Self).map_err(exception)
    }

    #[staticmethod]
    fn instruction_sets() -> Vec<&'static str> {
        InstructionSet::available().into_iter().map(InstructionSet::name).collect()
    }

    #[getter]
    fn instruction_set(&self) -> &'static str {
        self.0.instruction_set().name()
    }

    #[getter]
    fn scratch_bytes(&self) -> usize {
        self.0.scratch_bytes()
    }

    /// Checks all jobs and reserves their memory. It changes no tensor.
    fn prepare(
        &self,
        py: Python<'_>,
        lists: Vec<Py<Jobs>>,
        measure: bool,
        threads: usize,
    ) -> PyResult<Prepared> {
        Prepared::new(py, &self.0, lists, measure, TorchThreads(threads))
    }
}

/// The largest magnitude in each tensor of each list, with infinity for NaN.
#[pyfunction]
pub fn amax(
    py: Python<'_>,
    lists: Vec<Py<Tensors>>,
    threads: usize,
) -> PyResult<Vec<Bound<'_, PyList>>> {
    let views = collect(lists.iter().flat_map(|list| list.get().views()).map(Ok))?;
    let amax = detached(py, || cpu::amax(&views, &TorchThreads(threads)))?.map_err(exception)?;
    let mut floats = amax.into_iter().map(|value| {
        // SAFETY: it returns a new reference or an error. PyO3's own conversion would panic.
        unsafe { Bound::from_owned_ptr_or_err(py, pyo3::ffi::PyFloat_FromDouble(value)) }
    });
    collect(lists.iter().map(|list| to_list(py, floats.by_ref().take(list.get().views().len()))))
}
