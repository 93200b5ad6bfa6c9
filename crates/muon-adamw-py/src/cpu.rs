//! The native CPU back end.

use std::panic::{AssertUnwindSafe, catch_unwind};

use muon_adamw::cpu::{self, Cpu, InstructionSet, MuonJob, UpdateNorms};
use muon_adamw::memory;
use muon_adamw::options::Options;
use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::prelude::*;

use crate::errors::{exception, shared_memory};
use crate::options::PyOptions;
use crate::tensors::{Tensors, common_length, with_warm_capacity};
use crate::threads::TorchThreads;

/// Runs `work` without the GIL. A panic becomes an ordinary exception.
pub fn detached<R: Send>(py: Python<'_>, work: impl FnOnce() -> R + Send) -> PyResult<R> {
    py.detach(|| catch_unwind(AssertUnwindSafe(work)).ok())
        .ok_or_else(|| PyRuntimeError::new_err("muon-adamw failed inside; please report this"))
}

/// The Muon work on some parameters of one group. Without `momenta`, the inputs are finished
/// directions and the outputs receive the updates.
#[pyclass(frozen, module = "muon_adamw._core")]
pub struct Jobs {
    options: Options,
    inputs: Py<Tensors>,
    outputs: Py<Tensors>,
    momenta: Option<Py<Tensors>>,
    row_moments: Option<Py<Tensors>>,
}

#[pymethods]
impl Jobs {
    #[new]
    fn new(
        options: &PyOptions,
        inputs: Py<Tensors>,
        outputs: Py<Tensors>,
        momenta: Option<Py<Tensors>>,
        row_moments: Option<Py<Tensors>>,
    ) -> PyResult<Self> {
        let jobs = Self { options: options.0.clone(), inputs, outputs, momenta, row_moments };
        let lists = jobs.momenta.iter().chain(&jobs.row_moments).chain([&jobs.outputs]);
        common_length(&lists.chain([&jobs.inputs]).map(Py::get).collect::<Vec<_>>())?;
        Ok(jobs)
    }
}

impl Jobs {
    fn len(&self) -> usize {
        self.inputs.get().views().len()
    }

    fn label(&self, py: Python<'_>, index: usize) -> String {
        self.outputs.get().label(py, index)
    }

    #[inline(always)]
    fn job(&self, py: Python<'_>, index: usize) -> PyResult<MuonJob<'_>> {
        let row_moment = match &self.row_moments {
            Some(list) => Some(list.get().writable(py, index)?),
            None => None,
        };
        let input = self.inputs.get().views()[index].reborrow();
        let output = self.outputs.get().writable(py, index)?;
        match &self.momenta {
            Some(momenta) => {
                let momentum = momenta.get().writable(py, index)?;
                MuonJob::step(&self.options, output, input, momentum, row_moment)
            }
            None => MuonJob::orthogonalize(&self.options, input, output, row_moment),
        }
        .map_err(|error| PyValueError::new_err(format!("{}: {error}", self.label(py, index))))
    }
}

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
        let places = || {
            // SAFETY: a frozen object never moves or changes, and `Prepared` keeps it alive for
            // longer than the jobs that borrow it.
            let lists = lists.iter().map(|list| unsafe { &*std::ptr::from_ref(list.get()) });
            lists.flat_map(|list: &'static Jobs| (0..list.len()).map(move |index| (list, index)))
        };
        let mut jobs = with_warm_capacity(lists.iter().map(|list| list.get().len()).sum())?;
        for (list, index) in places() {
            jobs.push(list.job(py, index)?);
        }
        if let Some(pair) = MuonJob::find_conflict(&jobs).map_err(exception)? {
            let label = |job| {
                places().nth(job).map(|(list, index)| list.label(py, index)).unwrap_or_default()
            };
            return Err(shared_memory(<[usize; 2]>::from(pair).map(label)));
        }
        let threads = TorchThreads(threads);
        let step = detached(py, || self.0.prepare(jobs, measure, &threads))?.map_err(exception)?;
        let totals = memory::with_capacity(lists.len()).map_err(exception)?;
        Ok(Prepared { step: Some(step), lists, threads, totals })
    }

    fn run(
        &self,
        py: Python<'_>,
        lists: Vec<Py<Jobs>>,
        measure: bool,
        threads: usize,
    ) -> PyResult<Vec<(f64, f64)>> {
        self.prepare(py, lists, measure, threads)?.run(py)
    }
}

/// A step that has passed its checks and holds its memory.
#[pyclass(module = "muon_adamw._core")]
pub struct Prepared {
    /// It borrows from `lists`, so it comes first and is dropped first.
    step: Option<cpu::Prepared<'static>>,
    lists: Vec<Py<Jobs>>,
    threads: TorchThreads,
    totals: Vec<(f64, f64)>,
}

#[pymethods]
impl Prepared {
    /// Returns ‖ΔW‖² and ‖W‖² for each list, or zeros.
    fn run(&mut self, py: Python<'_>) -> PyResult<Vec<(f64, f64)>> {
        let step = self.step.take().ok_or_else(|| PyRuntimeError::new_err("it has already run"))?;
        let mut norms = detached(py, || step.run(&self.threads))?.into_iter();
        for list in &self.lists {
            let mut total = UpdateNorms::default();
            norms.by_ref().take(list.get().len()).for_each(|each| total += each);
            self.totals.push((total.change_squared, total.weight_squared));
        }
        Ok(std::mem::take(&mut self.totals))
    }
}

/// The largest magnitude in each tensor of each list, with infinity for NaN.
#[pyfunction]
pub fn peaks(py: Python<'_>, lists: Vec<Py<Tensors>>, threads: usize) -> PyResult<Vec<Vec<f64>>> {
    let views: Vec<_> = lists.iter().flat_map(|list| list.get().views()).collect();
    let mut peaks =
        detached(py, || cpu::amax(&views, &TorchThreads(threads)))?.map_err(exception)?.into_iter();
    Ok(lists.iter().map(|list| peaks.by_ref().take(list.get().views().len()).collect()).collect())
}
