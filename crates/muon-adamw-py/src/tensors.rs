//! PyTorch CPU tensors as the core's views, checked against the size of their storage.

use muon_adamw::cpu::prefetch;
use muon_adamw::memory;
use muon_adamw::tensor::{View, ViewMut};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyType;

use crate::dlpack::{Description, Exchange};
use crate::errors::exception;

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

    #[inline(always)]
    fn is_tensor(&self, object: &Bound<'_, PyAny>) -> bool {
        // SAFETY: `class` is a type.
        unsafe { pyo3::ffi::PyObject_TypeCheck(object.as_ptr(), self.class.as_ptr().cast()) != 0 }
    }

    #[inline(always)]
    pub fn describe(&self, tensor: &Bound<'_, PyAny>) -> Option<Description> {
        // SAFETY: only instances of the class are described.
        if self.is_tensor(tensor) { unsafe { self.exchange.describe(tensor) } } else { None }
    }

    /// After a backward pass no tensor is in cache, so this hints at one that comes after `index`.
    /// PyTorch keeps the address of its `TensorImpl` right after the object's header. If that ever
    /// moves, the hint is merely useless.
    #[inline(always)]
    pub fn fetch_ahead(&self, tensors: &[Bound<'_, PyAny>], index: usize) {
        const TENSORS_AHEAD: usize = 4;
        const TENSOR_IMPL_BYTES: usize = 256;
        if let Some(tensor) = tensors.get(index + TENSORS_AHEAD).filter(|next| self.is_tensor(next))
        {
            // SAFETY: a tensor object has several fields after its header.
            prefetch(
                unsafe { tensor.as_ptr().add(1).cast::<*const u8>().read() },
                TENSOR_IMPL_BYTES,
            );
        }
    }

    /// Whether a tensor is not lazily negated, and on the host also fits its storage.
    pub fn is_plain(&self, tensor: &Bound<'_, PyAny>, described: Description) -> bool {
        match described.is_on_host() {
            true => matches!(self.view(tensor, Some(described)), Ok(Ok(_))),
            false => matches!(self.is_negated(tensor), Ok(false)),
        }
    }

    fn is_negated(&self, tensor: &Bound<'_, PyAny>) -> PyResult<bool> {
        call(&self.is_neg, tensor)?.is_truthy()
    }

    /// A view of a tensor and the storage that keeps it valid, or what is wrong with the tensor.
    #[inline(always)]
    fn view(
        &self,
        tensor: &Bound<'_, PyAny>,
        described: Option<Description>,
    ) -> PyResult<Result<(View<'static>, Py<PyAny>), String>> {
        let Some(Description { first, dtype, layout, .. }) =
            described.filter(Description::is_on_host)
        else {
            return Ok(Err("is not a dense floating-point tensor on the CPU; make it one".into()));
        };
        if self.is_negated(tensor)? {
            return Ok(Err("is a lazily negated view; use its resolve_neg()".into()));
        }
        let storage = call(&self.storage, tensor)?;
        let bytes = storage.len()?;
        let offset: usize = call(&self.storage_offset, tensor)?.extract()?;
        // A wrapper subclass reports a size, but its storage is a null pointer.
        let has_memory = first.addr() > offset.saturating_mul(dtype.size());
        let room = if has_memory { (bytes / dtype.size()).saturating_sub(offset) } else { 0 };
        // SAFETY: the storage has that room, and is kept for as long as the view.
        let view = unsafe { View::from_raw(first, room, dtype, layout) };
        Ok(view.map(|view| (view, storage.unbind())).map_err(|error| error.to_string()))
    }
}

/// `method(tensor)` without the tuple that PyO3 builds for the stable ABI of Python 3.10.
#[inline(always)]
fn call<'py>(method: &Py<PyAny>, tensor: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    let end = std::ptr::null_mut::<pyo3::ffi::PyObject>();
    // SAFETY: both objects are alive, null ends the arguments, and the result is a new reference.
    unsafe {
        let result = pyo3::ffi::PyObject_CallFunctionObjArgs(method.as_ptr(), tensor.as_ptr(), end);
        Bound::from_owned_ptr_or_err(tensor.py(), result)
    }
}

/// Room for thousands of views, brought into cache in one sweep. Each push would otherwise wait.
pub fn with_warm_capacity<T>(count: usize) -> PyResult<Vec<T>> {
    let mut list = memory::with_capacity(count).map_err(exception)?;
    list.spare_capacity_mut().fill_with(std::mem::MaybeUninit::zeroed);
    Ok(list)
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
        let (views, _storages) =
            (with_warm_capacity(tensors.len())?, with_warm_capacity(tensors.len())?);
        let mut all = Self { views, _storages, label, role };
        for (index, tensor) in tensors.iter().enumerate() {
            torch.fetch_ahead(&tensors, index);
            let (view, storage) = torch
                .view(tensor, torch.describe(tensor))?
                .map_err(|problem| all.own_fault(py, index, problem))?;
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

    #[inline(always)]
    pub fn writable(&self, py: Python<'_>, index: usize) -> PyResult<ViewMut<'_>> {
        // SAFETY: PyTorch's memory is writable, and each caller refuses views that conflict.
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

/// The length of lists that must pair up.
pub fn common_length(lists: &[&Tensors]) -> PyResult<usize> {
    let length = lists.first().map_or(0, |list| list.views.len());
    match lists.iter().all(|list| list.views.len() == length) {
        true => Ok(length),
        false => Err(PyValueError::new_err("the lists of tensors differ in length")),
    }
}
