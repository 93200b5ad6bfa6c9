//! Half-precision parameters with their float32 copies.

use muon_adamw::cpu::Mastered;
use muon_adamw::tensor::overlap::{self, Region};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::cpu::detached;
use crate::errors::{exception, shared_memory};
use crate::tensors::{Tensors, common_length};
use crate::threads::TorchThreads;

/// Lists of parameters, each with the list of their masters. No two tensors share memory.
#[pyclass(frozen, module = "muon_adamw._core")]
pub struct Masters(Vec<(Py<Tensors>, Py<Tensors>)>);

#[pymethods]
impl Masters {
    #[new]
    fn new(py: Python<'_>, lists: Vec<(Py<Tensors>, Py<Tensors>)>) -> PyResult<Self> {
        for (parameters, masters) in &lists {
            common_length(&[parameters.get(), masters.get()])?;
        }
        let all = Self(lists);
        let places: Vec<_> = all.places().collect();
        let both = places.iter().flat_map(|&(lists, index)| lists.map(|list| &list.views()[index]));
        let regions: Vec<Region<'_>> = both.map(|view| view.region(true)).collect();
        if let Some(pair) = overlap::find(&regions).map_err(exception)? {
            let owners = <[usize; 2]>::from(pair).map(|region| places[region / 2]);
            return Err(shared_memory(owners.map(|([list, _], index)| list.label(py, index))));
        }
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
    fn places(&self) -> impl Iterator<Item = ([&Tensors; 2], usize)> {
        let lists = self.0.iter().map(|(parameters, masters)| [parameters.get(), masters.get()]);
        lists.flat_map(|lists| (0..lists[0].views().len()).map(move |index| (lists, index)))
    }

    fn pairs(&self, py: Python<'_>) -> PyResult<Vec<Mastered<'_>>> {
        self.places()
            .map(|([parameters, masters], index)| {
                Mastered::new(parameters.writable(py, index)?, masters.writable(py, index)?)
                    .map_err(|error| {
                        PyValueError::new_err(format!("{}: {error}", parameters.label(py, index)))
                    })
            })
            .collect()
    }
}
