//! Picks objects by class from millions, which takes Python several times as long.

use std::collections::HashMap;

use pyo3::prelude::*;
use pyo3::types::PyList;

/// The objects whose class is wanted. `is_wanted` is called once for each class.
#[pyfunction]
pub fn select_instances<'py>(
    objects: &Bound<'py, PyList>,
    is_wanted: &Bound<'py, PyAny>,
) -> PyResult<Bound<'py, PyList>> {
    let selected = PyList::empty(objects.py());
    let mut answers = HashMap::new();
    // Neighbours are mostly of one class.
    let (mut last_class, mut is_selected) = (std::ptr::null_mut(), false);
    for object in objects {
        if object.get_type_ptr() != last_class {
            last_class = object.get_type_ptr();
            is_selected = match answers.get(&last_class) {
                Some(&answer) => answer,
                None => is_wanted.call1((object.get_type(),))?.is_truthy()?,
            };
            answers.insert(last_class, is_selected);
        }
        if is_selected {
            selected.append(object)?;
        }
    }
    Ok(selected)
}
