//! The planner that shares Muon's work among ranks.

use std::ops::Range;

use itertools::Itertools;
use muon_adamw::sharding::{self, Block, Plan, Shard, Sharding, Task};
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
        let placements = placements.into_iter().map(shard).collect_vec();
        Self(Sharding::new(&shape, &placements, &mesh_indices))
    }

    fn local_shape(&self, rank: usize) -> Vec<usize> {
        self.0.local_shape(rank)
    }

    fn first_index(&self, rank: usize) -> usize {
        self.0.first_index(rank)
    }
}

/// What one rank holds of a task. `local` indexes that rank's shard, and `within` the task.
#[pyclass(frozen, get_all, name = "Block", module = "muon_adamw._core")]
pub struct PyBlock {
    holder: usize,
    first_index: usize,
    shape: Py<PyTuple>,
    local: Py<PyTuple>,
    within: Py<PyTuple>,
}

/// A task as one rank sees it: with all blocks if it is the owner of shards, and else with its own.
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
    #[pyo3(signature = (given, state, offloaded = false))]
    fn new(
        given: Vec<(Py<PyOptions>, Py<PySharding>)>,
        state: &str,
        offloaded: bool,
    ) -> PyResult<Self> {
        let parameters = given.iter().map(|it| (&it.0.get().0, &it.1.get().0)).collect_vec();
        let plan = Plan::new(&parameters, dtype(state)?, offloaded).map_err(exception)?;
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

    #[getter]
    fn room(&self) -> (usize, usize) {
        (self.plan.room.owned, self.plan.room.held)
    }

    fn message_sizes(&self, round: usize, pairs: Vec<(usize, usize)>) -> Option<Vec<usize>> {
        let messages = self.plan.messages(round);
        let sizes = pairs.iter().map(|pair| messages.get(pair).copied().unwrap_or(0));
        (!messages.is_empty()).then(|| sizes.collect())
    }

    fn local_tasks(&self, py: Python<'_>, rank: usize) -> PyResult<Vec<PyTask>> {
        self.seen_by(py, rank, &self.plan.local)
    }

    fn rounds(&self, py: Python<'_>, rank: usize) -> PyResult<Vec<Vec<PyTask>>> {
        self.plan.rounds.iter().map(|tasks| self.seen_by(py, rank, tasks)).collect()
    }
}

impl PyPlan {
    fn seen_by(&self, py: Python<'_>, rank: usize, tasks: &[Task]) -> PyResult<Vec<PyTask>> {
        let held = tasks.iter().filter(|task| task.holders.iter().any(|holder| holder.0 == rank));
        held.map(|task| self.describe(py, rank, task)).collect()
    }

    fn describe(&self, py: Python<'_>, rank: usize, task: &Task) -> PyResult<PyTask> {
        let &Task { parameter, owner, count, .. } = task;
        let sharding = &self.shardings[parameter].get().0;
        let index = |ranges: &[Range<usize>]| {
            PyTuple::new(py, ranges.iter().map(|range| slice(py, range))).map(Bound::unbind)
        };
        let mut blocks = Vec::new();
        let assembles = owner == rank && !sharding.is_replicated;
        for &(holder, _) in task.holders.iter().filter(|holder| assembles || holder.0 == rank) {
            for Block { local, within } in sharding.blocks(holder, task.axis, &task.range) {
                let shape = PyTuple::new(py, local.iter().map(Range::len))?.unbind();
                let mut corner = within.iter().map(|range| range.start).collect_vec();
                corner[task.axis] += task.range.start;
                let first_index = sharding.index_of(corner.into_iter());
                let (local, within) = (index(&local)?, index(&within)?);
                blocks.push(PyBlock { holder, first_index, shape, local, within });
            }
        }
        let mut shape = sharding.shape.clone();
        shape[task.axis] = task.range.len();
        let (shape, blocks) = (PyTuple::new(py, shape)?.into(), PyTuple::new(py, blocks)?.into());
        Ok(PyTask { parameter, owner, shape, count, rows: slice(py, &task.rows).unbind(), blocks })
    }
}

/// The options for a task that covers `count` entries of the leading axes of `muon_shape`.
#[pyfunction]
pub fn task_options(mut options: PyOptions, count: usize) -> PyOptions {
    if let Some(shape) = &mut options.0.muon_shape {
        shape.splice(..shape.len() - 2, [count]);
    }
    options
}

#[pyfunction]
pub fn update_dtype(options: &PyOptions, state: &str) -> PyResult<&'static str> {
    Ok(sharding::update_dtype(&options.0, dtype(state)?).name())
}
