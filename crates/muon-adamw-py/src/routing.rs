//! Routing and audit: descriptions come in as tuples, and decisions go out.

use std::sync::Arc;

use itertools::Itertools;
use muon_adamw::options::{Algorithm, Options};
use muon_adamw::routing::{
    self, Description, GeometryOptions, HeldGroup, ModelParameter, Override, Parts, Role, Routing,
    WeightLayout,
};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict};

use crate::values::to_python;

pyo3::create_exception!(
    muon_adamw,
    RoutingError,
    PyValueError,
    "A model cannot be routed as asked, or an optimizer does not match its model."
);

fn refusal(error: muon_adamw::Error) -> PyErr {
    RoutingError::new_err(error.to_string())
}

/// Reads a `Layout`, which has checked its own fields.
fn weight_layout(layout: &Bound<'_, PyAny>) -> PyResult<WeightLayout> {
    let parts = layout.getattr("parts")?;
    Ok(WeightLayout {
        parts: match (parts.extract(), layout.getattr("interleaved")?.extract()?) {
            (Ok(count), _) => Parts::Equal(count),
            (Err(_), false) => Parts::Sizes(parts.extract()?),
            (Err(_), true) => Parts::Interleaved(parts.extract()?),
        },
        stack: layout.getattr("stack")?.extract()?,
        transposed: layout.getattr("transposed")?.extract()?,
        kernel: layout.getattr("kernel")?.extract()?,
        head_dim: layout.getattr("head_dim")?.extract()?,
    })
}

type DescriptionIn<'py> =
    (usize, String, Vec<usize>, String, Option<Bound<'py, PyAny>>, bool, usize);

fn description(parameter: DescriptionIn<'_>) -> PyResult<Description> {
    let (id, name, shape, role, layout, no_decay, element_size) = parameter;
    let Some(role) = Role::from_name(&role) else {
        let roles: Vec<&str> = Role::ALL.iter().map(|role| role.name()).collect();
        let message = format!("a rule gives {name:?} the role {role:?}; use one of {roles:?}");
        return Err(RoutingError::new_err(message));
    };
    let layout = layout.as_ref().map(weight_layout).transpose()?.unwrap_or_default();
    Ok(Description { id, name, shape, role, layout, no_decay, element_size })
}

#[derive(FromPyObject)]
pub struct OverrideIn<'py> {
    ids: Vec<usize>,
    algorithm: Option<String>,
    decay: Option<bool>,
    geometry: Bound<'py, PyDict>,
    options: Bound<'py, PyDict>,
}

fn entry<'py, T: FromPyObjectOwned<'py>>(
    options: &Bound<'py, PyDict>,
    name: &str,
    accepted: &str,
) -> PyResult<Option<T>> {
    let Some(value) = options.get_item(name)? else { return Ok(None) };
    let invalid = |_| RoutingError::new_err(format!("{name}={value:?} is invalid: use {accepted}"));
    value.extract::<Option<T>>().map_err(invalid)
}

impl OverrideIn<'_> {
    fn convert(self) -> PyResult<Override> {
        let (sizes, flag) = ("a sequence of positive integers", "True or False");
        let geometry = GeometryOptions {
            shape: entry(&self.geometry, "muon_shape", sizes)?,
            split_sizes: entry(&self.geometry, "muon_split_sizes", sizes)?,
            interleaved: entry(&self.geometry, "muon_interleaved", flag)?.unwrap_or(false),
            transposed: entry(&self.geometry, "muon_transposed", flag)?,
        };
        Ok(Override {
            ids: self.ids,
            algorithm: self.algorithm.as_deref().and_then(Algorithm::from_name),
            decay: self.decay,
            geometry: (!self.geometry.is_empty()).then_some(geometry),
            own_group: !self.options.is_empty(),
        })
    }
}

/// Where one parameter goes, and why.
#[pyclass(frozen, module = "muon_adamw")]
pub struct Route {
    routing: Arc<Routing>,
    index: usize,
}

impl Route {
    fn inner(&self) -> &routing::Route {
        &self.routing.routes()[self.index]
    }
}

#[pymethods]
impl Route {
    #[getter]
    fn id(&self) -> usize {
        self.inner().parameter.id
    }

    #[getter]
    fn name(&self) -> &str {
        &self.inner().names[0]
    }

    #[getter]
    fn names(&self) -> Vec<String> {
        self.inner().names.clone()
    }

    #[getter]
    fn algorithm(&self) -> &'static str {
        self.inner().algorithm.name()
    }

    #[getter]
    fn decay(&self) -> bool {
        self.inner().decay
    }

    #[getter]
    fn numel(&self) -> usize {
        self.inner().numel()
    }

    #[getter]
    fn matrices(&self) -> Vec<(usize, usize)> {
        self.inner().matrices().collect()
    }

    #[getter]
    fn reason(&self) -> String {
        self.inner().reason.to_string()
    }

    fn __repr__(&self) -> String {
        format!("<Route of {:?}: {}, {}>", self.name(), self.inner().logical_group(), self.reason())
    }
}

/// The core's routing of one model.
#[pyclass(frozen, module = "muon_adamw._core")]
pub struct Decisions(Arc<Routing>);

type GroupOut<'py> = (&'static str, Bound<'py, PyDict>, Vec<usize>, Vec<usize>);

#[pymethods]
impl Decisions {
    fn routes(&self) -> Vec<Route> {
        (0..self.0.routes().len()).map(|index| Route { routing: self.0.clone(), index }).collect()
    }

    fn groups<'py>(&self, py: Python<'py>) -> PyResult<Vec<GroupOut<'py>>> {
        let convert = |members: Vec<usize>| {
            let first = &self.0.routes()[members[0]];
            let geometry = changed_options(py, &first.geometry_options.apply(Options::default()))?;
            Ok((first.logical_group(), geometry, first.overrides.clone(), members))
        };
        self.0.groups().into_iter().map(convert).collect()
    }

    fn numel<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        Algorithm::ALL.iter().map(|&side| (side.name(), self.0.numel(side))).into_py_dict(py)
    }

    fn advice(&self) -> Option<String> {
        self.0.advice()
    }

    fn summary<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let rows = self.0.rows().into_iter().map(|row| row_entries(py, row));
        let summary = PyDict::new(py);
        summary.set_item("rows", rows.collect::<PyResult<Vec<_>>>()?)?;
        summary.set_item("numel", self.numel(py)?)?;
        summary.set_item("state_bytes", self.0.state_bytes())?;
        summary.set_item("adamw_only_state_bytes", self.0.adamw_only_state_bytes())?;
        summary.set_item("newton_schulz_flops", self.0.newton_schulz_operations())?;
        summary.set_item("advice", self.0.advice())?;
        Ok(summary)
    }
}

/// The options that differ from their defaults.
fn changed_options<'py>(py: Python<'py>, options: &Options) -> PyResult<Bound<'py, PyDict>> {
    let (defaults, changed) = (Options::default().settings(), PyDict::new(py));
    for (name, value) in options.settings().iter().filter(|&(name, it)| *it != defaults[name]) {
        changed.set_item(name, to_python(py, value)?)?;
    }
    Ok(changed)
}

fn row_entries(py: Python<'_>, row: routing::Row) -> PyResult<Bound<'_, PyDict>> {
    let matrices = row.matrices.iter().map(|each| {
        [("count", each.count), ("rows", each.rows), ("columns", each.columns)].into_py_dict(py)
    });
    let entries = PyDict::new(py);
    entries.set_item("group", row.group)?;
    entries.set_item("names", &row.names)?;
    entries.set_item("count", row.count)?;
    entries.set_item("numel", row.numel)?;
    entries.set_item("matrices", matrices.collect::<PyResult<Vec<_>>>()?)?;
    entries.set_item("reason", row.reason.to_string())?;
    Ok(entries)
}

#[pyfunction]
pub fn route(
    parameters: Vec<DescriptionIn<'_>>,
    overrides: Vec<OverrideIn<'_>>,
    per_head: bool,
) -> PyResult<Decisions> {
    let parameters = parameters.into_iter().map(description).collect::<PyResult<Vec<_>>>()?;
    let overrides = overrides.into_iter().map(OverrideIn::convert).collect::<PyResult<Vec<_>>>()?;
    let routing = Routing::with_overrides(&parameters, &overrides, per_head).map_err(refusal)?;
    Ok(Decisions(Arc::new(routing)))
}

type HeldGroupIn = (Option<String>, bool, Vec<(usize, Vec<String>)>);

#[pyfunction]
pub fn audit(model: Vec<(usize, String, bool)>, groups: Vec<HeldGroupIn>) -> PyResult<Vec<String>> {
    let parameter = |(id, name, trainable)| ModelParameter { id, name, trainable };
    let groups = groups.into_iter().map(|(algorithm, routed, members)| {
        let algorithm = algorithm.as_deref().and_then(Algorithm::from_name);
        HeldGroup { algorithm, routed, members }
    });
    let model = model.into_iter().map(parameter).collect_vec();
    routing::audit(&model, &groups.collect_vec()).map_err(refusal)
}
