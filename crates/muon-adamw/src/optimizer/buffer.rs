//! State in host memory.

use std::collections::BTreeMap;

use crate::geometry::numel;
use crate::options::Dtype;
use crate::state::Entry;
use crate::tensor::{Layout, ViewMut};
use crate::{Result, memory};

/// The state of one parameter, under the names of its [schema](crate::state::schema).
pub type State<T = Buffer> = BTreeMap<&'static str, T>;

/// A row-major tensor of state in host memory.
#[derive(Clone, Debug, PartialEq)]
pub struct Buffer {
    /// Its shape.
    pub shape: Vec<usize>,
    /// Its elements.
    pub values: Values,
}

/// The elements of a [`Buffer`], in the type that the [schema](crate::state::schema) gives.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs)]
pub enum Values {
    F32(Vec<f32>),
    F64(Vec<f64>),
}

impl Buffer {
    /// A state entry, filled from the start of `elements`.
    pub(super) fn new(entry: &Entry, elements: impl Iterator<Item = f64>) -> Result<Self> {
        fn fill<T>(count: usize, elements: impl Iterator<Item = T>) -> Result<Vec<T>> {
            let mut values = memory::with_capacity(count)?;
            values.extend(elements.take(count));
            Ok(values)
        }
        let count = numel(&entry.shape);
        let values = match entry.dtype {
            Dtype::Float64 => Values::F64(fill(count, elements)?),
            _ => Values::F32(fill(count, elements.map(|element| element as f32))?),
        };
        Ok(Self { shape: entry.shape.to_vec(), values })
    }

    pub(super) fn view(&mut self) -> Result<ViewMut<'_>> {
        let layout = Layout::contiguous(&self.shape);
        match &mut self.values {
            Values::F32(values) => ViewMut::new(values, layout),
            Values::F64(values) => ViewMut::new(values, layout),
        }
    }
}
