//! The core's errors as Python exceptions.

use muon_adamw::Error;
use pyo3::PyErr;
use pyo3::exceptions::{PyMemoryError, PyValueError};

pub fn exception(error: Error) -> PyErr {
    match error {
        Error::OutOfMemory { .. } => PyMemoryError::new_err(error.to_string()),
        _ => PyValueError::new_err(error.to_string()),
    }
}
