//! The core's errors as Python exceptions.

use std::panic::{AssertUnwindSafe, catch_unwind};

use muon_adamw::Error;
use pyo3::exceptions::{PyMemoryError, PyRuntimeError, PyValueError};
use pyo3::prelude::*;

pub fn exception(error: Error) -> PyErr {
    match error {
        Error::OutOfMemory { .. } => PyMemoryError::new_err(error.to_string()),
        _ => PyValueError::new_err(error.to_string()),
    }
}

/// Runs `work` without the GIL. A panic becomes an ordinary exception.
pub fn detached<R: Send>(py: Python<'_>, work: impl FnOnce() -> R + Send) -> PyResult<R> {
    py.detach(|| catch_unwind(AssertUnwindSafe(work)).ok())
        .ok_or_else(|| PyRuntimeError::new_err("muon-adamw failed inside; please report this"))
}
