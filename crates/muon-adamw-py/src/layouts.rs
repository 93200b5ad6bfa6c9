//! Questions about strides, for tensors on any device.

use muon_adamw::layout::Layout;
use muon_adamw::options::Dtype;
use muon_adamw::overlap::{self, Region};
use pyo3::prelude::*;

use crate::tensors::Torch;

/// The indices of the parameters that need a closer look. The others are dense, their gradient
/// and `states` have their device, shape and strides, and their state has the right type.
#[pyfunction]
pub fn find_irregular<'py>(
    py: Python<'py>,
    params: Vec<Bound<'py, PyAny>>,
    grads: Vec<Bound<'py, PyAny>>,
    states: Vec<Vec<Bound<'py, PyAny>>>,
    step_counts: Option<Vec<Bound<'py, PyAny>>>,
) -> PyResult<Vec<usize>> {
    let torch = Torch::get(py)?;
    let is_regular = |index: usize| {
        let parameter = torch.describe(&params[index])?;
        let fits = |list: &Vec<Bound<'py, PyAny>>, dtype, layout: &Layout| {
            let found = list.get(index).and_then(|tensor| torch.describe(tensor));
            found.is_some_and(|t| {
                (t.device, t.dtype, &t.layout) == (parameter.device, dtype, layout)
            })
        };
        let (dtype, layout) = (parameter.dtype, &parameter.layout);
        let regular = layout.is_dense()
            && fits(&grads, dtype, layout)
            && states.iter().all(|list| fits(list, dtype.widened(), layout))
            && step_counts.iter().all(|list| fits(list, Dtype::Float32, &Layout::default()));
        regular.then_some(())
    };
    Ok((0..params.len()).filter(|&index| is_regular(index).is_none()).collect())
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
) -> Option<(usize, usize)> {
    let layouts: Vec<Layout> =
        tensors.iter().map(|(.., shape, strides)| Layout::new(shape, strides)).collect();
    let regions = tensors.iter().zip(&layouts).map(|(&(address, element_size, ..), layout)| {
        Region { address, element_size, layout, written: true }
    });
    overlap::find(&regions.collect::<Vec<_>>())
}
