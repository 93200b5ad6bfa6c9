//! PyTorch CPU tensors as the core's views, checked against the size of their storage.

use muon_adamw::view::{View, ViewMut};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyTuple, PyType};

use crate::dlpack::{Description, Exchange};

/// `torch.Tensor`'s own methods, so that a subclass or an attribute cannot misreport a size.
pub struct Torch {
    class: Py<PyType>,
    exchange: Exchange,
    storage: Py<PyAny>,
    storage_offset: Py<PyAny>,
    is_neg: Py<PyAny>,
}

impl Torch {
    pub fn get(py: Python<'_>) -> PyResult<&'static Self> {
        static TORCH: PyOnceLock<Torch> = PyOnceLock::new();
        TORCH.get_or_try_init(py, || {
            let class = py.import("torch")?.getattr("Tensor")?.cast_into::<PyType>()?;
            Ok(Self {
                exchange: Exchange::of(&class)?,
                storage: class.getattr("untyped_storage")?.unbind(),
                storage_offset: class.getattr("storage_offset")?.unbind(),
                is_neg: class.getattr("is_neg")?.unbind(),
                class: class.unbind(),
            })
        })
    }

    pub fn describe(&self, tensor: &Bound<'_, PyAny>) -> Option<Description> {
        let class = self.class.as_ptr().cast();
        // SAFETY: `class` is a type, and only its instances are described.
        unsafe {
            let is_tensor = pyo3::ffi::PyObject_TypeCheck(tensor.as_ptr(), class) != 0;
            is_tensor.then(|| self.exchange.describe(tensor)).flatten()
        }
    }

    /// A view of a tensor and the storage that keeps it valid, or what is wrong with the tensor.
    fn view(
        &self,
        tensor: &Bound<'_, PyAny>,
    ) -> PyResult<Result<(View<'static>, Py<PyAny>), String>> {
        let py = tensor.py();
        let described = self.describe(tensor).filter(Description::is_on_host);
        let Some(Description { first, dtype, layout, .. }) = described else {
            return Ok(Err("is not a dense floating-point tensor on the CPU; make it one".into()));
        };
        let arguments = PyTuple::new(py, [tensor])?;
        if self.is_neg.bind(py).call1(&arguments)?.is_truthy()? {
            return Ok(Err("is a lazily negated view; use its resolve_neg()".into()));
        }
        let storage = self.storage.bind(py).call1(&arguments)?;
        let bytes = storage.len()?;
        let offset: usize = self.storage_offset.bind(py).call1(&arguments)?.extract()?;
        // A wrapper subclass reports a size, but its storage is a null pointer.
        let has_memory = first.addr() > offset.saturating_mul(dtype.size());
        let room = if has_memory { (bytes / dtype.size()).saturating_sub(offset) } else { 0 };
        // SAFETY: the storage has that room, and is kept for as long as the view.
        let view = unsafe { View::from_raw(first, room, dtype, layout) };
        Ok(view.map(|view| (view, storage.unbind())).map_err(|error| error.to_string()))
    }
}

/// Views of a list of tensors. Make them just before use: resizing a storage outdates them.
#[pyclass(frozen, module = "muon_adamw._core")]
pub struct Tensors {
    views: Vec<View<'static>>,
    _storages: Vec<Py<PyAny>>,
    /// Gives the name of the parameter at an index, for messages.
    label: Py<PyAny>,
    role: String,
}

#[pymethods]
impl Tensors {
    #[new]
    fn new(
        py: Python<'_>,
        tensors: Vec<Bound<'_, PyAny>>,
        role: String,
        label: Py<PyAny>,
    ) -> PyResult<Self> {
        let torch = Torch::get(py)?;
        let mut all =
            Self { views: Vec::with_capacity(tensors.len()), _storages: Vec::new(), label, role };
        for (index, tensor) in tensors.iter().enumerate() {
            let (view, storage) =
                torch.view(tensor)?.map_err(|problem| all.own_fault(py, index, problem))?;
            all.views.push(view);
            all._storages.push(storage);
        }
        Ok(all)
    }
}

impl Tensors {
    pub fn views(&self) -> &[View<'_>] {
        &self.views
    }

    pub fn writable(&self, py: Python<'_>, index: usize) -> PyResult<ViewMut<'_>> {
        // SAFETY: PyTorch's memory is writable, and `Cpu.run` refuses views that conflict.
        unsafe { ViewMut::from_view(self.views[index].reborrow()) }
            .map_err(|error| self.own_fault(py, index, error))
    }

    pub fn label(&self, py: Python<'_>, index: usize) -> String {
        self.label
            .call1(py, (index,))
            .map_or_else(|_| format!("tensor {index}"), |text| text.to_string())
    }

    fn own_fault(&self, py: Python<'_>, index: usize, problem: impl std::fmt::Display) -> PyErr {
        PyValueError::new_err(format!("{}: its {} {problem}", self.label(py, index), self.role))
    }
}
