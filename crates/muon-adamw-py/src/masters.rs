//! Half-precision parameters with their float32 copies.

use muon_adamw::cpu::MasterWeight;
use pyo3::prelude::*;

use crate::errors::detached;
use crate::memory::push;
use crate::tensors::{Tensors, check_disjoint, check_lengths, keep_borrowed};
use crate::threads::TorchThreads;

/// Making one does all checks and allocations, so its methods cannot fail.
#[pyclass(module = "muon_adamw._core")]
pub struct Masters {
    /// They borrow from `_lists`, so they come first and are dropped first.
    weights: Vec<MasterWeight<'static>>,
    _lists: Vec<[Py<Tensors>; 2]>,
}

#[pymethods]
impl Masters {
    /// Takes lists of parameters, each with the list of their masters.
    #[new]
    fn new(py: Python<'_>, lists: Vec<[Py<Tensors>; 2]>) -> PyResult<Self> {
        check_disjoint(py, lists.iter().flatten().map(|list| (list.get(), true)))?;
        let mut weights = Vec::new();
        for pair in &lists {
            // SAFETY: the result keeps `lists` for longer than the weights that borrow from them.
            let [parameters, masters] = pair.each_ref().map(|list| unsafe { keep_borrowed(list) });
            check_lengths([parameters, masters].into_iter())?;
            for index in 0..parameters.views().len() {
                // SAFETY: the tensors are disjoint, and only the methods below use the views.
                let weight = unsafe {
                    MasterWeight::new(parameters.writable(py, index)?, masters.writable(py, index)?)
                };
                push(&mut weights, weight.map_err(|error| parameters.refusal(py, index, error))?)?;
            }
        }
        Ok(Self { weights, _lists: lists })
    }

    fn take_outside_writes(&mut self, py: Python<'_>, threads: usize) -> PyResult<()> {
        let weights = &mut self.weights;
        detached(py, || MasterWeight::take_outside_writes(weights, &TorchThreads(threads)))
    }

    fn round_into_parameters(&mut self, py: Python<'_>, threads: usize) -> PyResult<()> {
        let weights = &mut self.weights;
        detached(py, || MasterWeight::round_into_parameters(weights, &TorchThreads(threads)))
    }
}
