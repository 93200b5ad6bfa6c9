//! The planner that shares Muon's work among ranks.

use std::ops::Range;

use muon_adamw::sharding::{self, Block, Parameter, Plan, Shard, Sharding, Task};
use pyo3::prelude::*;
use pyo3::types::{PySlice, PyTuple};

use crate::errors::exception;
use crate::options::{PyOptions, dtype};

#[pyclass(frozen, name = "Sharding", module = "muon_adamw._core")]
pub struct PySharding(Sharding);

#[pymethods]
impl PySharding {
    /// A placement is (axis, parts, split_factor).
    #[new]
    fn new(
        shape: Vec<usize>,
        placements: Vec<(usize, usize, usize)>,
        mesh_indices: Vec<usize>,
    ) -> Self {
        let shard = |(axis, parts, split_factor)| Shard { axis, parts, split_factor };
        Self(Sharding::new(
            &shape,
            &placements.into_iter().map(shard).collect::<Vec<_>>(),
            &mesh_indices,
        ))
    }

    fn local_shape(&self, rank: usize) -> Vec<usize> {
        self.0.local_shape(rank)
    }
}

/// What one rank holds of a task. `local` indexes that rank's shard, and `within` the task.
#[pyclass(frozen, get_all, name = "Block", module = "muon_adamw._core")]
pub struct PyBlock {
    holder: usize,
    shape: Py<PyTuple>,
    local: Py<PyTuple>,
    within: Py<PyTuple>,
}

/// A task as one rank sees it: with all blocks if it is the owner, and else with its own.
#[pyclass(frozen, get_all, name = "Task", module = "muon_adamw._core")]
pub struct PyTask {
    parameter: usize,
    owner: usize,
    shape: Py<PyTuple>,
    count: usize,
    rows: Py<PySlice>,
    blocks: Py<PyTuple>,
}

fn slice<'py>(py: Python<'py>, range: &Range<usize>) -> Bound<'py, PySlice> {
    PySlice::new(py, range.start as isize, range.end as isize, 1)
}

#[pyclass(frozen, name = "Plan", module = "muon_adamw._core")]
pub struct PyPlan {
    plan: Plan,
    shardings: Vec<Py<PySharding>>,
    /// For each rank, the elements of directions and of updates that it sends.
    #[pyo3(get)]
    traffic: Vec<(usize, usize)>,
}

#[pymethods]
impl PyPlan {
    #[new]
    fn new(given: Vec<(Py<PyOptions>, Py<PySharding>)>, state: &str) -> PyResult<Self> {
        let parameters: Vec<Parameter<'_>> = given
            .iter()
            .map(|pair| Parameter { options: &pair.0.get().0, sharding: &pair.1.get().0 })
            .collect();
        let plan = Plan::new(&parameters, dtype(state)?).map_err(exception)?;
        let traffic = plan.traffic(&parameters);
        Ok(Self { plan, traffic, shardings: given.into_iter().map(|pair| pair.1).collect() })
    }

    #[getter]
    fn loads(&self) -> Vec<f64> {
        self.plan.loads.clone()
    }

    #[getter]
    fn lockstep_load(&self) -> f64 {
        self.plan.lockstep_load()
    }

    #[getter]
    fn round_count(&self) -> usize {
        self.plan.rounds.len()
    }

    fn local_tasks(&self, py: Python<'_>, rank: usize) -> PyResult<Vec<PyTask>> {
        self.seen_by(py, rank, self.plan.local.iter().map(|task| (task, task.holders[0].0)))
    }

    fn rounds(&self, py: Python<'_>, rank: usize) -> PyResult<Vec<Vec<PyTask>>> {
        let rounds = self.plan.rounds.iter();
        rounds
            .map(|all| self.seen_by(py, rank, all.iter().map(|(task, owner)| (task, *owner))))
            .collect()
    }
}

impl PyPlan {
    fn seen_by<'a>(
        &self,
        py: Python<'_>,
        rank: usize,
        tasks: impl Iterator<Item = (&'a Task, usize)>,
    ) -> PyResult<Vec<PyTask>> {
        let held = tasks.filter(|(task, _)| task.holders.iter().any(|holder| holder.0 == rank));
        held.map(|(task, owner)| self.describe(py, rank, task, owner)).collect()
    }

    fn describe(&self, py: Python<'_>, rank: usize, task: &Task, owner: usize) -> PyResult<PyTask> {
        let sharding = &self.shardings[task.parameter].get().0;
        let index = |ranges: &[Range<usize>]| {
            PyTuple::new(py, ranges.iter().map(|range| slice(py, range))).map(Bound::unbind)
        };
        let mut blocks = Vec::new();
        for &(holder, _) in task.holders.iter().filter(|holder| owner == rank || holder.0 == rank) {
            for Block { local, within } in sharding.blocks(holder, task.axis, &task.range) {
                let shape = PyTuple::new(py, local.iter().map(Range::len))?.unbind();
                blocks.push(PyBlock {
                    holder,
                    shape,
                    local: index(&local)?,
                    within: index(&within)?,
                });
            }
        }
        let mut shape = sharding.shape().to_vec();
        shape[task.axis] = task.range.len();
        Ok(PyTask {
            parameter: task.parameter,
            owner,
            shape: PyTuple::new(py, shape)?.unbind(),
            count: task.count,
            rows: slice(py, &task.rows).unbind(),
            blocks: PyTuple::new(py, blocks)?.unbind(),
        })
    }
}

/// The options for a task that covers `count` entries of the leading axes of `muon_shape`.
#[pyfunction]
pub fn task_options(options: &PyOptions, count: usize) -> PyOptions {
    let mut options = options.0.clone();
    if let Some(view) = &mut options.muon_shape {
        view.splice(..view.len() - 2, [count]);
    }
    PyOptions(options)
}

#[pyfunction]
pub fn update_dtype(options: &PyOptions, state: &str) -> PyResult<&'static str> {
    Ok(sharding::update_dtype(&options.0, dtype(state)?).name())
}
