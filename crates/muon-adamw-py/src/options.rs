//! A group's checked options, and what follows from them.

use muon_adamw::batching::{self, Limits, Member};
use muon_adamw::geometry::Geometry;
use muon_adamw::options::{self, Dtype, Options};
use muon_adamw::recipe::{Arithmetic, Product, Rational, Recipe, Run};
use muon_adamw::state;
use pyo3::exceptions::{PyAttributeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::errors::exception;
use crate::schema::StateEntry;
use crate::values::{settings, to_python};

/// (target, left, right, α, β, γ, δ).
type ProductTuple = (usize, usize, usize, f64, f64, f64, f64);
/// (dtype, growth, shift, products).
type RunTuple = (&'static str, f64, f64, Vec<ProductTuple>);
/// (dtype, constant, each fraction's weight and shift).
type RationalTuple = (&'static str, f64, Vec<(f64, f64)>);

pub fn dtype(name: &str) -> PyResult<Dtype> {
    Dtype::from_name(name)
        .filter(|dtype| dtype.is_float())
        .ok_or_else(|| PyValueError::new_err(format!("{name} is no float type")))
}

pub fn is_option(key: &str) -> bool {
    Options::NAMES.contains(&key)
}

#[pyclass(frozen, from_py_object, name = "Options", module = "muon_adamw._core")]
#[derive(Clone)]
pub struct PyOptions(pub Options);

impl PyOptions {
    fn moments(&self, shape: &[usize], dtype: Dtype, blocks: bool) -> Dtype {
        match state::moment_dtype(&self.0, shape, dtype) {
            Dtype::Int8 if !blocks => Dtype::BFloat16,
            other => other,
        }
    }
}

#[pymethods]
impl PyOptions {
    #[new]
    fn new(group: &Bound<'_, PyDict>) -> PyResult<Self> {
        Options::from_settings(&settings(group, is_option)?).map(Self).map_err(exception)
    }

    fn __getattr__<'py>(&self, py: Python<'py>, name: &str) -> PyResult<Bound<'py, PyAny>> {
        to_python(py, &self.0.get(name).ok_or_else(|| PyAttributeError::new_err(name.to_owned()))?)
    }

    #[staticmethod]
    fn defaults(py: Python<'_>) -> PyResult<Vec<(String, Bound<'_, PyAny>)>> {
        let defaults = Options::default().settings().into_iter();
        defaults.map(|(name, value)| Ok((name, to_python(py, &value)?))).collect()
    }

    #[staticmethod]
    fn mistaken_name(key: &str) -> Option<String> {
        options::mistaken_name(key)
    }

    fn norm_eps(&self) -> f64 {
        self.0.norm_eps()
    }

    fn gradient_limit(&self, parameter: &str) -> PyResult<f64> {
        Ok(self.0.gradient_limit(dtype(parameter)?))
    }

    #[pyo3(signature = (shape, dtype_name, blocks = true))]
    fn moment_dtype(&self, shape: Vec<usize>, dtype_name: &str, blocks: bool) -> PyResult<&str> {
        Ok(self.moments(&shape, dtype(dtype_name)?, blocks).name())
    }

    #[pyo3(signature = (shape, dtype_name, blocks = true))]
    fn state_schema(
        &self,
        shape: Vec<usize>,
        dtype_name: &str,
        blocks: bool,
    ) -> PyResult<Vec<StateEntry>> {
        let dtype = dtype(dtype_name)?;
        let entries = state::schema_in(&self.0, &shape, dtype, self.moments(&shape, dtype, blocks));
        Ok(entries.map_err(exception)?.into_iter().map(StateEntry::from).collect())
    }

    fn geometry(&self, shape: Vec<usize>) -> PyResult<PyGeometry> {
        let geometry = Geometry::new(&shape, &self.0).map_err(exception)?;
        let Geometry { transposed, count, repeats, period, columns, .. } = geometry;
        let scale = |rows| self.0.lr_scale.factor(repeats * rows, columns);
        let parts = geometry.parts.iter().map(|part| (part.start, part.size, scale(part.size)));
        let view = (count, repeats, period, columns);
        Ok(PyGeometry { transposed, view, parts: parts.collect() })
    }

    fn coefficient_table(&self) -> (f64, Vec<(f64, f64, f64)>) {
        let table = self.0.ns_coefficients.table(self.0.ns_steps);
        (self.0.ns_coefficients.norm_margin(), table.into_iter().map(Into::into).collect())
    }

    fn rational(&self) -> Option<RationalTuple> {
        let Recipe { rational, runs, .. } = Recipe::new(&self.0, Arithmetic::General, 1, 1);
        rational.map(|Rational { constant, fractions }| {
            let fractions = fractions.iter().map(|each| (each.weight, each.shift)).collect();
            (runs[0].precision.dtype().name(), constant, fractions)
        })
    }

    fn runs(&self, short: usize, long: usize, fast_float16: bool) -> Vec<RunTuple> {
        let arithmetic = if fast_float16 { Arithmetic::Float16 } else { Arithmetic::General };
        let product = |&Product { target, left, right, alpha, beta, gamma, delta }: &Product| {
            (target as usize, left as usize, right as usize, alpha, beta, gamma, delta)
        };
        let run = |Run { precision, products, growth, shift }: &Run| {
            (precision.dtype().name(), *growth, *shift, products.iter().map(product).collect())
        };
        Recipe::new(&self.0, arithmetic, short, long).runs.iter().map(run).collect()
    }

    fn scratch_bytes(&self, shape: Vec<usize>, state: &str, working: &str) -> PyResult<usize> {
        let geometry = Geometry::new(&shape, &self.0).map_err(exception)?;
        Ok(batching::stacked_scratch_bytes(&geometry, dtype(state)?, dtype(working)?))
    }

    fn batches(&self, members: Vec<(usize, usize, bool)>) -> Vec<(Vec<usize>, usize)> {
        let member = |(kind, scratch_bytes, active)| Member { kind, scratch_bytes, active };
        let members: Vec<Member> = members.into_iter().map(member).collect();
        let batches = batching::batches(&members, Limits::of(&self.0));
        batches.into_iter().map(|batch| (batch.members, batch.padded_size)).collect()
    }
}

#[pyclass(frozen, get_all, name = "Geometry", module = "muon_adamw._core")]
pub struct PyGeometry {
    transposed: bool,
    view: (usize, usize, usize, usize),
    parts: Vec<(usize, usize, f64)>,
}
