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

/// Takes the labels of two parameters, or twice that of one.
pub fn shared_memory([first, second]: [String; 2]) -> PyErr {
    PyValueError::new_err(format!(
        "a tensor of {first} shares memory with one of {second}; weights, gradients and state \
         each need their own, so clone one of them"
    ))
}
