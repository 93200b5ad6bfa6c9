//! Python values as the core's untyped values, and back.

use muon_adamw::options::{Settings, Value};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyBytes, PyDict, PyFloat, PyInt, PySequence, PyString, PyTuple};

/// A table of coefficients is the deepest option. The limit also stops a list that holds itself.
const DEEPEST: usize = 2;

fn convert(object: &Bound<'_, PyAny>, depth: usize) -> PyResult<Value> {
    if object.is_none() {
        return Ok(Value::None);
    } else if let Ok(flag) = object.cast::<PyBool>() {
        return Ok(Value::Bool(flag.is_true()));
    } else if let Ok(number) = object.cast::<PyFloat>() {
        return Ok(Value::Float(number.value()));
    } else if let Ok(text) = object.cast::<PyString>() {
        return Ok(Value::Text(text.to_string_lossy().into_owned()));
    } else if object.is_instance_of::<PyInt>() {
        if let Ok(number) = object.extract() {
            return Ok(Value::Int(number));
        }
    } else if object.cast::<PySequence>().is_ok() && !object.is_instance_of::<PyBytes>() {
        if depth < DEEPEST {
            let items = object.try_iter()?.map(|item| convert(&item?, depth + 1));
            return items.collect::<PyResult<_>>().map(Value::List);
        }
    } else if let Some(plain) = unwrap_array(object) {
        return convert(&plain, depth);
    }
    let description = object.repr()?.to_string();
    Ok(match description.strip_prefix("torch.") {
        Some(dtype) => Value::Text(dtype.into()),
        None => Value::Other(description),
    })
}

/// A small tensor, array or NumPy scalar as plain Python. One element counts as a number.
fn unwrap_array<'py>(object: &Bound<'py, PyAny>) -> Option<Bound<'py, PyAny>> {
    let shape: Vec<usize> = object.getattr("shape").ok()?.extract().ok()?;
    match shape.iter().try_fold(1_usize, |count, &size| count.checked_mul(size))? {
        1 => object.call_method0("item").ok().filter(|item| !item.hasattr("shape").unwrap_or(true)),
        ..=1000 => object.call_method0("tolist").ok(),
        _ => None,
    }
}

/// The entries of `group` whose keys are `wanted`.
pub fn settings(group: &Bound<'_, PyDict>, wanted: impl Fn(&str) -> bool) -> PyResult<Settings> {
    let mut settings = Settings::new();
    // A copy, because converting a value can run Python code.
    for (key, value) in group.copy()? {
        if let Some(key) = key.extract::<String>().ok().filter(|key| wanted(key)) {
            settings.insert(key, convert(&value, 0)?);
        }
    }
    Ok(settings)
}

pub fn to_python<'py>(py: Python<'py>, value: &Value) -> PyResult<Bound<'py, PyAny>> {
    match value {
        Value::None => py.None().into_bound_py_any(py),
        Value::Bool(flag) => flag.into_bound_py_any(py),
        Value::Int(number) => number.into_bound_py_any(py),
        Value::Float(number) => number.into_bound_py_any(py),
        Value::Text(text) | Value::Other(text) => text.into_bound_py_any(py),
        Value::List(items) => {
            let items: PyResult<Vec<_>> = items.iter().map(|item| to_python(py, item)).collect();
            PyTuple::new(py, items?).map(Bound::into_any)
        }
    }
}
