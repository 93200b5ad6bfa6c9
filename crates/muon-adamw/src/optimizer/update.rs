//! What a step is given for one parameter, and its checks.

use super::MuonAdamW;
use crate::error::quoted;
use crate::geometry::numel;
use crate::tensor::{Element, Layout, View, ViewMut};
use crate::{Error, Result};

/// One parameter's weight and gradient, borrowed for a step.
#[derive(Debug)]
pub struct Update<'a> {
    name: &'a str,
    views: Result<Views<'a>>,
    /// Whether the views are slices, which take the parameter's shape.
    flat: bool,
}

/// A weight and its gradient.
pub(super) type Views<'a> = (ViewMut<'a>, View<'a>);

impl<'a> Update<'a> {
    /// Row-major slices. The gradient may be of another type than the weight.
    pub fn new<W: Element, G: Element>(
        name: &'a str,
        weight: &'a mut [W],
        gradient: &'a [G],
    ) -> Self {
        let flat = |count| Layout::contiguous(&[count]);
        let views = ViewMut::new(weight, flat(weight.len()))
            .and_then(|weight| Ok((weight, View::new(gradient, flat(gradient.len()))?)));
        Self { name, views, flat: true }
    }

    /// Tensors of the parameter's shape, with any strides.
    pub fn strided(name: &'a str, weight: ViewMut<'a>, gradient: View<'a>) -> Self {
        Self { name, views: Ok((weight, gradient)), flat: false }
    }

    /// Checks it against its parameter, and returns that parameter's index.
    pub(super) fn check(self, optimizer: &MuonAdamW) -> Result<(usize, Views<'a>)> {
        let Some(&index) = optimizer.indices.get(self.name) else {
            let problem = "this optimizer does not have it; put it in a group";
            return Err(Error::Tensor(format!("parameter {}: {problem}", quoted(self.name))));
        };
        let (parameter, (weight, gradient)) = (optimizer.parameter(index), self.views?);
        let shape = if self.flat { &[numel(&parameter.shape)] } else { &parameter.shape[..] };
        parameter.check_shape("weight", &weight.layout().shape(), shape)?;
        parameter.check_shape("gradient", &gradient.layout().shape(), shape)?;
        if weight.dtype() != parameter.dtype {
            let (found, declared) = (weight.dtype().name(), parameter.dtype.name());
            let problem = format!("its weight is {found}, not {declared}; declare the type it has");
            return Err(parameter.refusal(&problem));
        }
        let shape = &parameter.shape;
        match self.flat {
            true => Ok((index, (weight.unflatten(shape), gradient.unflatten(shape)))),
            false => Ok((index, (weight, gradient))),
        }
    }
}
