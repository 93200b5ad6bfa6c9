//! A step on the native CPU back end: its jobs, and the prepared step that runs them.

use std::collections::BTreeMap;

use muon_adamw::cpu::{self, Cpu, ElementwiseJob, MuonJob, Rounding, StateViews, UpdateNorms};
use muon_adamw::options::{Algorithm, Dtype};
use muon_adamw::state::{ROUNDING_COUNTER, STEP};
use muon_adamw::{Error, memory};
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

use crate::errors::{detached, exception};
use crate::memory::{collect, with_warm_capacity};
use crate::options::{PyOptions, dtype};
use crate::tensors::{Tensors, check_disjoint, check_lengths, keep_borrowed};
use crate::threads::TorchThreads;

type State = BTreeMap<String, Py<Tensors>>;

#[derive(Clone, Copy)]
enum Kind {
    Muon,
    AdamW,
    Orthogonalize,
    /// For parameters of this type.
    Accumulate(Dtype),
    Apply,
}

/// One kind of work on some parameters of one group, or on parts of them.
#[pyclass(frozen, module = "muon_adamw._core")]
pub struct Jobs {
    kind: Kind,
    options: Py<PyOptions>,
    inputs: Py<Tensors>,
    outputs: Option<Py<Tensors>>,
    state: Vec<(String, Py<Tensors>)>,
    /// The position of each part's first element in its parameter. Empty for zeros.
    offsets: Vec<usize>,
}

#[pymethods]
impl Jobs {
    /// A whole step of the options' algorithm.
    #[staticmethod]
    fn step(
        options: Py<PyOptions>,
        gradients: Py<Tensors>,
        parameters: Py<Tensors>,
        state: State,
        offsets: Vec<usize>,
    ) -> Self {
        let kind = match options.get().0.algorithm {
            Algorithm::Muon => Kind::Muon,
            Algorithm::AdamW => Kind::AdamW,
        };
        Self::new(kind, options, gradients, Some(parameters), state, offsets)
    }

    #[staticmethod]
    fn accumulate(
        options: Py<PyOptions>,
        dtype_name: &str,
        gradients: Py<Tensors>,
        directions: Option<Py<Tensors>>,
        state: State,
        offsets: Vec<usize>,
    ) -> PyResult<Self> {
        let kind = Kind::Accumulate(dtype(dtype_name)?);
        Ok(Self::new(kind, options, gradients, directions, state, offsets))
    }

    #[staticmethod]
    fn orthogonalize(
        options: Py<PyOptions>,
        directions: Py<Tensors>,
        updates: Py<Tensors>,
        state: State,
    ) -> Self {
        Self::new(Kind::Orthogonalize, options, directions, Some(updates), state, Vec::new())
    }

    #[staticmethod]
    fn apply(
        options: Py<PyOptions>,
        updates: Py<Tensors>,
        parameters: Py<Tensors>,
        state: State,
        offsets: Vec<usize>,
    ) -> Self {
        Self::new(Kind::Apply, options, updates, Some(parameters), state, offsets)
    }
}

impl Jobs {
    fn new(
        kind: Kind,
        options: Py<PyOptions>,
        inputs: Py<Tensors>,
        outputs: Option<Py<Tensors>>,
        state: State,
        offsets: Vec<usize>,
    ) -> Self {
        Self { kind, options, inputs, outputs, state: state.into_iter().collect(), offsets }
    }

    fn is_muon(&self) -> bool {
        matches!(self.kind, Kind::Muon | Kind::Orthogonalize)
    }

    fn len(&self) -> usize {
        self.inputs.get().views().len()
    }

    /// Each list, and whether it may be written. Parts of one parameter share their counter.
    fn tensors(&self) -> impl Iterator<Item = (&Tensors, bool)> + Clone {
        let state = self.state.iter().map(|(name, list)| (list.get(), name != ROUNDING_COUNTER));
        let outputs = self.outputs.iter().map(|list| (list.get(), true));
        outputs.chain(state).chain([(self.inputs.get(), false)])
    }

    fn entry(&self, name: &str) -> Option<&Tensors> {
        self.state.iter().find(|(key, _)| key == name).map(|(_, list)| list.get())
    }

    /// Adds its jobs, and AdamW's step counts.
    ///
    /// # Safety
    /// As for [`Tensors::writable`], for all written lists.
    unsafe fn add_to<'a>(
        &'a self,
        py: Python<'_>,
        jobs: &mut cpu::Jobs<'a>,
        steps: &mut Vec<&'a mut f32>,
    ) -> PyResult<()> {
        let (options, inputs) = (&self.options.get().0, self.inputs.get());
        let counters = self.entry(ROUNDING_COUNTER);
        for (index, input) in inputs.views().iter().enumerate() {
            // SAFETY: the caller's promise.
            let writable = |list: &'a Tensors| unsafe { list.writable(py, index) };
            let output = self.outputs.as_ref().map(|list| writable(list.get())).transpose()?;
            let mut refusal = Ok(());
            let mut find =
                |name: &str| writable(self.entry(name)?).map_err(|it| refusal = Err(it)).ok();
            let add = || {
                let offset = self.offsets.get(index).copied().unwrap_or(0);
                let counter = counters.map(|list| list.views()[index].counter()).transpose()?;
                let rounding = counter.map(|counter| Rounding { counter, offset });
                let step = matches!(self.kind, Kind::AdamW).then(|| find(STEP)).flatten();
                let (input, state) = (input.reborrow(), StateViews::new(&mut find, rounding));
                match (self.kind, output, step) {
                    (Kind::Muon, Some(parameter), _) => {
                        jobs.add_muon(options, parameter, input, state)
                    }
                    (Kind::AdamW, Some(parameter), Some(step)) => {
                        let step = step.into_step_count()?;
                        jobs.add_adamw(options, f64::from(*step) + 1.0, parameter, input, state)?;
                        memory::push(steps, step)
                    }
                    (Kind::Orthogonalize, Some(update), _) => {
                        jobs.push_muon(MuonJob::orthogonalize(options, input, update, find)?)
                    }
                    (Kind::Accumulate(dtype), direction, _) => jobs
                        .push(ElementwiseJob::accumulate(options, dtype, input, state, direction)?),
                    (Kind::Apply, Some(parameter), _) => {
                        jobs.push(ElementwiseJob::apply(options, input, parameter, state)?)
                    }
                    _ => Err(Error::Tensor(format!("its state has no {STEP}"))),
                }
            };
            let added = { add }();
            refusal?;
            added.map_err(|error| match error {
                Error::OutOfMemory { .. } => exception(error),
                _ => inputs.refusal(py, index, error),
            })?;
        }
        Ok(())
    }
}

/// A step that has passed its checks and holds its memory.
#[pyclass(module = "muon_adamw._core")]
pub struct Prepared {
    /// These two borrow from `lists`, so they come first and are dropped first.
    step: Option<cpu::Prepared<'static>>,
    step_counts: Vec<&'static mut f32>,
    lists: Vec<Py<Jobs>>,
    threads: TorchThreads,
    totals: Vec<(f64, f64)>,
}

impl Prepared {
    pub fn new(
        py: Python<'_>,
        cpu: &Cpu,
        lists: Vec<Py<Jobs>>,
        measure: bool,
        threads: TorchThreads,
    ) -> PyResult<Self> {
        // SAFETY: the result keeps `lists` for longer than the jobs that borrow from them.
        let all = || lists.iter().map(|list| unsafe { keep_borrowed(list) });
        all().try_for_each(|jobs| check_lengths(jobs.tensors().map(|(list, _)| list)))?;
        check_disjoint(py, all().flat_map(Jobs::tensors))?;

        let count = |is_muon| all().filter(|jobs| jobs.is_muon() == is_muon).map(Jobs::len).sum();
        let mut jobs =
            cpu::Jobs::new(with_warm_capacity(count(true))?, with_warm_capacity(count(false))?);
        let mut step_counts = Vec::new();
        // SAFETY: the tensors are disjoint, and only this step's `run` uses the views.
        all().try_for_each(|list| unsafe { list.add_to(py, &mut jobs, &mut step_counts) })?;
        let step = detached(py, || cpu.prepare(jobs, measure, &threads))?.map_err(exception)?;
        let totals = collect(all().map(|_| Ok((0.0, 0.0))))?;
        Ok(Self { step: Some(step), step_counts, lists, threads, totals })
    }
}

#[pymethods]
impl Prepared {
    /// Returns ‖ΔW‖² and ‖W‖² for each list, or zeros.
    fn run(&mut self, py: Python<'_>) -> PyResult<Vec<(f64, f64)>> {
        let again = || PyRuntimeError::new_err("this step has already run; prepare another");
        let step = self.step.take().ok_or_else(again)?;
        let mut norms = detached(py, || step.run(&self.threads))?.into_iter();
        self.step_counts.drain(..).for_each(|count| *count += 1.0);
        for is_muon in [true, false] {
            let lists = self.lists.iter().map(Py::get).zip(&mut self.totals);
            for (jobs, total) in lists.filter(|(jobs, _)| jobs.is_muon() == is_muon) {
                let mut sum = UpdateNorms::default();
                norms.by_ref().take(jobs.len()).for_each(|each| sum += each);
                *total = (sum.change_squared, sum.weight_squared);
            }
        }
        Ok(std::mem::take(&mut self.totals))
    }
}
