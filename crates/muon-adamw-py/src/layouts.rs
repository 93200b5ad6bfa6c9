//! Questions about strides, for tensors on any device.

use muon_adamw::layout::Layout;
use muon_adamw::overlap::{self, Region};
use pyo3::prelude::*;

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
