//! A step on the native CPU back end: its jobs, and the prepared step that runs them.

use std::collections::BTreeMap;

use muon_adamw::cpu::{self, Cpu, ElementwiseJob, MuonJob, UpdateNorms};
use muon_adamw::state::MOMENTUM;
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

use crate::errors::{detached, exception};
use crate::memory::{collect, with_warm_capacity};
use crate::options::PyOptions;
use crate::tensors::{Tensors, check_disjoint, check_lengths, keep_borrowed};
use crate::threads::TorchThreads;

const DIRECTION: &str = "direction";

#[derive(Clone, Copy)]
enum Kind {
    Step,
    Orthogonalize,
    Accumulate,
    Apply,
}

/// One kind of work on some parameters of one group.
#[pyclass(frozen, module = "muon_adamw._core")]
pub struct Jobs {
    kind: Kind,
    options: Py<PyOptions>,
    inputs: Py<Tensors>,
    outputs: Py<Tensors>,
    /// Further tensors, which may be written.
    others: Vec<(String, Py<Tensors>)>,
}

#[pymethods]
impl Jobs {
    /// Muon's step. Without momentum in `state`, the inputs are finished directions and the outputs
    /// receive the updates.
    #[new]
    fn new(
        options: Py<PyOptions>,
        inputs: Py<Tensors>,
        outputs: Py<Tensors>,
        state: BTreeMap<String, Py<Tensors>>,
    ) -> Self {
        let kind = if state.contains_key(MOMENTUM) { Kind::Step } else { Kind::Orthogonalize };
        let others = state.into_iter().collect();
        Self { kind, options, inputs, outputs, others }
    }

    #[staticmethod]
    fn accumulate(
        options: Py<PyOptions>,
        gradients: Py<Tensors>,
        momenta: Py<Tensors>,
        directions: Option<Py<Tensors>>,
    ) -> Self {
        let others = directions.map(|list| (DIRECTION.into(), list)).into_iter().collect();
        Self { kind: Kind::Accumulate, options, inputs: gradients, outputs: momenta, others }
    }

    #[staticmethod]
    fn apply(options: Py<PyOptions>, updates: Py<Tensors>, weights: Py<Tensors>) -> Self {
        Self { kind: Kind::Apply, options, inputs: updates, outputs: weights, others: vec![] }
    }
}

impl Jobs {
    fn is_muon(&self) -> bool {
        matches!(self.kind, Kind::Step | Kind::Orthogonalize)
    }

    fn len(&self) -> usize {
        self.inputs.get().views().len()
    }

    /// Each list, and whether it may be written.
    fn tensors(&self) -> impl Iterator<Item = (&Tensors, bool)> + Clone {
        let written = [&self.outputs].into_iter().chain(self.others.iter().map(|(_, list)| list));
        written.map(|list| (list.get(), true)).chain([(self.inputs.get(), false)])
    }

    /// # Safety
    /// As for [`Tensors::writable`], for all written lists.
    unsafe fn add_to<'a>(
        &'a self,
        py: Python<'_>,
        muon: &mut Vec<MuonJob<'a>>,
        elementwise: &mut Vec<ElementwiseJob<'a>>,
    ) -> PyResult<()> {
        let (options, outputs) = (&self.options.get().0, self.outputs.get());
        for (index, input) in self.inputs.get().views().iter().enumerate() {
            // SAFETY: the caller's promise.
            let writable = |list: &'a Py<Tensors>| unsafe { list.get().writable(py, index) };
            let (input, output) = (input.reborrow(), writable(&self.outputs)?);
            let mut refusal = Ok(());
            let mut other = |name: &str| {
                let (_, list) = self.others.iter().find(|(key, _)| key == name)?;
                writable(list).map_err(|error| refusal = Err(error)).ok()
            };
            let added =
                match self.kind {
                    Kind::Step => {
                        MuonJob::step(options, output, input, other).map(|job| muon.push(job))
                    }
                    Kind::Orthogonalize => MuonJob::orthogonalize(options, input, output, other)
                        .map(|job| muon.push(job)),
                    Kind::Accumulate => {
                        ElementwiseJob::accumulate(options, input, output, other(DIRECTION))
                            .map(|job| elementwise.push(job))
                    }
                    Kind::Apply => ElementwiseJob::apply(options, input, output)
                        .map(|job| elementwise.push(job)),
                };
            refusal?;
            added.map_err(|error| outputs.refusal(py, index, error))?;
        }
        Ok(())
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
        let mut muon = with_warm_capacity(count(true))?;
        let mut elementwise = with_warm_capacity(count(false))?;
        // SAFETY: the tensors are disjoint, and only this step's `run` uses the views.
        all().try_for_each(|jobs| unsafe { jobs.add_to(py, &mut muon, &mut elementwise) })?;
        let jobs = cpu::Jobs::new(muon, elementwise);
        let step = detached(py, || cpu.prepare(jobs, measure, &threads))?.map_err(exception)?;
        let totals = collect(all().map(|_| Ok((0.0, 0.0))))?;
        Ok(Self { step: Some(step), lists, threads, totals })
    }
}

#[pymethods]
impl Prepared {
    /// Returns ‖ΔW‖² and ‖W‖² for each list, or zeros.
    fn run(&mut self, py: Python<'_>) -> PyResult<Vec<(f64, f64)>> {
        let again = || PyRuntimeError::new_err("this step has already run; prepare another");
        let step = self.step.take().ok_or_else(again)?;
        let mut norms = detached(py, || step.run(&self.threads))?.into_iter();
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
