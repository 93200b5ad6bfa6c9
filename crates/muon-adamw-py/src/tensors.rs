//! PyTorch CPU tensors as the core's views, checked against the size of their storage.

use std::fmt::Display;

use muon_adamw::cpu::prefetch;
use muon_adamw::tensor::{View, ViewMut, overlap};
use pyo3::PyClass;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::pyclass::boolean_struct::True;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyType;

use crate::dlpack::{Description, Exchange};
use crate::errors::exception;
use crate::memory::{objects, with_warm_capacity};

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
        #[pyo3(from_py_with = objects)] tensors: Vec<Bound<'_, PyAny>>,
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
                .map_err(|problem| all.own_refusal(py, index, problem))?;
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

    /// # Safety
    /// While a call uses the result, nothing else may use the tensor's memory. [`check_disjoint`]
    /// rules out the call's other views. Other threads are the user's to keep away, as in PyTorch.
    #[inline(always)]
    pub unsafe fn writable(&self, py: Python<'_>, index: usize) -> PyResult<ViewMut<'_>> {
        // SAFETY: PyTorch's memory is writable, and the caller promises exclusive access.
        unsafe { ViewMut::from_view(self.views[index].reborrow()) }
            .map_err(|error| self.own_refusal(py, index, error))
    }

    fn label(&self, py: Python<'_>, index: usize) -> String {
        self.label
            .call1(py, (index,))
            .map_or_else(|_| format!("tensor {index}"), |text| text.to_string())
    }

    /// An error about the parameter at `index`.
    pub fn refusal(&self, py: Python<'_>, index: usize, problem: impl Display) -> PyErr {
        PyValueError::new_err(format!("{}: {problem}", self.label(py, index)))
    }

    fn own_refusal(&self, py: Python<'_>, index: usize, problem: impl Display) -> PyErr {
        self.refusal(py, index, format_args!("its {} {problem}", self.role))
    }
}

/// Fails unless the lists pair up.
pub fn check_lengths<'a>(lists: impl Iterator<Item = &'a Tensors>) -> PyResult<()> {
    let mut lengths = lists.map(|list| list.views.len());
    match lengths.next().is_none_or(|first| lengths.all(|length| length == first)) {
        true => Ok(()),
        false => Err(PyValueError::new_err("the lists of tensors differ in length")),
    }
}

/// Takes lists, each with whether it is written. Fails if a written tensor shares memory.
pub fn check_disjoint<'a>(
    py: Python<'_>,
    lists: impl Iterator<Item = (&'a Tensors, bool)> + Clone,
) -> PyResult<()> {
    let mut regions = with_warm_capacity(lists.clone().map(|(list, _)| list.views.len()).sum())?;
    for (list, written) in lists.clone() {
        regions.extend(list.views.iter().map(|view| view.region(written)));
    }
    let Some(pair) = overlap::find(&regions).map_err(exception)? else { return Ok(()) };
    let all = lists.flat_map(|(list, _)| (0..list.views.len()).map(move |index| (list, index)));
    let [first, second] = <[usize; 2]>::from(pair).map(|at| {
        all.clone().nth(at).map(|(list, index)| list.label(py, index)).unwrap_or_default()
    });
    Err(PyValueError::new_err(format!(
        "a tensor of {first} shares memory with one of {second}; weights, gradients and state \
         each need their own, so clone one of them"
    )))
}

/// Borrows a frozen object, which never moves or changes, for any time.
///
/// # Safety
/// A reference to the object must outlive everything that borrows from the result.
pub unsafe fn keep_borrowed<T: PyClass<Frozen = True> + Sync>(object: &Py<T>) -> &'static T {
    // SAFETY: the caller's promise.
    unsafe { &*std::ptr::from_ref(object.get()) }
}
