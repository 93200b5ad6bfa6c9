//! Questions about the kinds and strides of tensors on any device.

use muon_adamw::options::Dtype;
use muon_adamw::tensor::Layout;
use muon_adamw::tensor::overlap::{self, Region};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyList;

use crate::errors::exception;
use crate::memory::{collect, objects};
use crate::tensors::Torch;

type Objects<'py> = Vec<Bound<'py, PyAny>>;

/// The parameters that have a gradient, and those gradients, by class, device and type.
#[pyfunction]
pub fn sort_active<'py>(
    py: Python<'py>,
    #[pyo3(from_py_with = objects)] params: Objects<'py>,
) -> PyResult<Vec<(Bound<'py, PyList>, Bound<'py, PyList>)>> {
    let mut kinds: Vec<(_, (Bound<'py, PyList>, Bound<'py, PyList>))> = Vec::new();
    let torch = Torch::get(py)?;
    for (index, parameter) in params.iter().enumerate() {
        torch.fetch_ahead(&params, index);
        let grad = parameter.getattr(intern!(py, "grad"))?;
        if grad.is_none() {
            continue;
        }
        // A flag is much cheaper to make and compare than a device object.
        let is_cpu = parameter.getattr(intern!(py, "is_cpu"))?;
        let place =
            if is_cpu.is_truthy()? { is_cpu } else { parameter.getattr(intern!(py, "device"))? };
        let kind =
            [parameter.get_type().into_any(), parameter.getattr(intern!(py, "dtype"))?, place];
        let is_same = |known: &[Bound<'py, PyAny>; 3]| {
            known.iter().zip(&kind).all(|(a, b)| a.is(b) || a.eq(b).unwrap_or(false))
        };
        let at = kinds.iter().position(|(known, _)| is_same(known)).unwrap_or(kinds.len());
        if at == kinds.len() {
            kinds.push((kind, (PyList::empty(py), PyList::empty(py))));
        }
        let (params, grads) = &kinds[at].1;
        params.append(parameter)?;
        grads.append(grad)?;
    }
    Ok(kinds.into_iter().map(|(_, lists)| lists).collect())
}

/// The indices of the parameters that need a closer look. The others are dense, their gradient
/// and `states` have their device, shape and strides, and their state has the right type. All
/// of their tensors are plain, as [`Torch::is_plain`] has it.
#[pyfunction]
pub fn find_irregular<'py>(
    py: Python<'py>,
    #[pyo3(from_py_with = objects)] params: Objects<'py>,
    #[pyo3(from_py_with = objects)] grads: Objects<'py>,
    states: Objects<'py>,
    step_counts: Option<Bound<'py, PyAny>>,
) -> PyResult<Vec<usize>> {
    let states = collect(states.iter().map(objects))?;
    let step_counts = step_counts.as_ref().map(objects).transpose()?;
    let torch = Torch::get(py)?;
    let is_regular = |index: usize| {
        let parameter = torch.describe(&params[index])?;
        let (device, dtype, layout) = (parameter.device, parameter.dtype, parameter.layout.clone());
        let fits = |list: &Objects<'py>, dtype, layout: &Layout| {
            torch.fetch_ahead(list, index);
            let Some(tensor) = list.get(index) else { return false };
            torch.describe(tensor).is_some_and(|found| {
                (found.device, found.dtype, &found.layout) == (device, dtype, layout)
                    && torch.is_plain(tensor, found)
            })
        };
        let regular = dtype.is_float()
            && layout.is_dense()
            && torch.is_plain(&params[index], parameter)
            && fits(&grads, dtype, &layout)
            && states.iter().all(|list| fits(list, dtype.widened(), &layout))
            && step_counts.iter().all(|list| fits(list, Dtype::Float32, &Layout::default()));
        regular.then_some(())
    };
    collect((0..params.len()).filter(|&index| is_regular(index).is_none()).map(Ok))
}

#[pyfunction]
pub fn is_dense(shape: Vec<usize>, strides: Vec<usize>) -> bool {
    Layout::new(&shape, &strides).is_dense()
}

#[pyfunction]
pub fn may_overlap_itself(shape: Vec<usize>, strides: Vec<usize>) -> bool {
    Layout::new(&shape, &strides).may_overlap_itself()
}

/// Takes the address, element size, shape and strides of each tensor.
#[pyfunction]
pub fn find_overlap(
    tensors: Vec<(usize, usize, Vec<usize>, Vec<usize>)>,
) -> PyResult<Option<(usize, usize)>> {
    let layouts: Vec<Layout> =
        tensors.iter().map(|(.., shape, strides)| Layout::new(shape, strides)).collect();
    let regions = tensors.iter().zip(&layouts).map(|(&(address, element_size, ..), layout)| {
        Region { address, element_size, layout, written: true }
    });
    overlap::find(&regions.collect::<Vec<_>>()).map_err(exception)
}
