//! One parameter's state.

use std::collections::BTreeMap;

use crate::Result;
use crate::options::Dtype;
use crate::tensor::{Layout, ViewMut};

/// The state of one parameter, in tensors of type `T`. It is empty until its first gradient.
#[derive(Clone, Debug, PartialEq)]
pub struct State<T = Buffer> {
    /// The steps that AdamW has taken on it.
    pub step: f64,
    /// Its tensors, under the keys of [`crate::state`].
    pub tensors: BTreeMap<&'static str, T>,
}

impl<T> Default for State<T> {
    fn default() -> Self {
        Self { step: 0.0, tensors: BTreeMap::new() }
    }
}

impl<T> State<T> {
    /// Makes the tensors that `shapes` lists and this state lacks, and drops any others.
    pub fn complete<E>(
        &mut self,
        shapes: &[(&'static str, Vec<usize>)],
        mut make: impl FnMut(&str, &[usize]) -> std::result::Result<T, E>,
    ) -> std::result::Result<(), E> {
        let missing = shapes.iter().filter(|(name, _)| !self.tensors.contains_key(name));
        let made = missing.map(|(name, shape)| Ok((*name, make(name, shape)?)));
        let made: Vec<_> = made.collect::<std::result::Result<_, E>>()?;
        self.tensors.extend(made);
        self.tensors.retain(|name, _| shapes.iter().any(|(wanted, _)| wanted == name));
        Ok(())
    }

    /// The same state in tensors of another kind.
    pub fn try_map<U, E>(
        &self,
        mut convert: impl FnMut(&T) -> std::result::Result<U, E>,
    ) -> std::result::Result<State<U>, E> {
        let tensors = self.tensors.iter().map(|(&name, tensor)| Ok((name, convert(tensor)?)));
        Ok(State { step: self.step, tensors: tensors.collect::<std::result::Result<_, E>>()? })
    }
}

/// A row-major tensor of state in host memory.
#[derive(Clone, Debug, PartialEq)]
pub struct Buffer {
    /// Its shape.
    pub shape: Vec<usize>,
    /// Its elements.
    pub values: Values,
}

/// State is `f64` for `f64` parameters, and `f32` for all others.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs)]
pub enum Values {
    F32(Vec<f32>),
    F64(Vec<f64>),
}

impl Buffer {
    /// Zeros, as state for a parameter of type `parameter`.
    pub(super) fn zeros(shape: &[usize], parameter: Dtype) -> Self {
        let count = Layout::contiguous(shape).elements();
        let values = match parameter {
            Dtype::Float64 => Values::F64(vec![0.0; count]),
            _ => Values::F32(vec![0.0; count]),
        };
        Self { shape: shape.to_vec(), values }
    }

    pub(super) fn view(&mut self) -> Result<ViewMut<'_>> {
        let layout = Layout::contiguous(&self.shape);
        match &mut self.values {
            Values::F32(values) => ViewMut::new(values, layout),
            Values::F64(values) => ViewMut::new(values, layout),
        }
    }
}
