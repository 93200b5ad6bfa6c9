//! What a step is given, and its checks.

use super::group::{Parameter, quoted};
use super::ledger::Ledger;
use crate::error::tuple;
use crate::tensor::{Element, Layout, View, ViewMut, overlap};
use crate::{Error, Result};

/// One parameter's weight and gradient, lent for a step.
#[derive(Debug)]
pub struct Update<'a> {
    name: &'a str,
    views: Result<(ViewMut<'a>, View<'a>)>,
    /// Whether the views are slices, which take the parameter's shape.
    flat: bool,
}

impl<'a> Update<'a> {
    /// Row-major slices. The gradient may be of another type than the weight.
    pub fn new<W: Element, G: Element>(
        name: &'a str,
        weight: &'a mut [W],
        gradient: &'a [G],
    ) -> Self {
        let layouts = [weight.len(), gradient.len()].map(|count| Layout::contiguous(&[count]));
        let [for_weight, for_gradient] = layouts;
        let views = ViewMut::new(weight, for_weight)
            .and_then(|weight| Ok((weight, View::new(gradient, for_gradient)?)));
        Self { name, views, flat: true }
    }

    /// Tensors of the parameter's shape, with any strides.
    pub fn strided(name: &'a str, weight: ViewMut<'a>, gradient: View<'a>) -> Self {
        Self { name, views: Ok((weight, gradient)), flat: false }
    }
}

/// An update that fits its parameter.
pub(super) struct Active<'a> {
    pub number: usize,
    pub weight: ViewMut<'a>,
    pub gradient: View<'a>,
}

impl<'a> Active<'a> {
    /// Checks the updates, and puts them in the order of their parameters.
    pub(super) fn gather(ledger: &Ledger, updates: Vec<Update<'a>>) -> Result<Vec<Self>> {
        let checked = updates.into_iter().map(|update| Self::new(ledger, update));
        let mut active = checked.collect::<Result<Vec<_>>>()?;
        active.sort_unstable_by_key(|each| each.number);
        let name = |each: &Self| &ledger.parameter(each.number).0.name;
        if let Some(pair) = active.windows(2).find(|pair| pair[0].number == pair[1].number) {
            return Err(refusal(name(&pair[0]), "it is given twice; sum its gradients"));
        }
        let regions =
            active.iter().flat_map(|each| [each.weight.region(true), each.gradient.region(false)]);
        if let Some((first, second)) = overlap::find(&regions.collect::<Vec<_>>())? {
            let other = quoted(name(&active[second / 2]));
            let problem = format!("it shares memory with a tensor of {other}; copy one of them");
            return Err(refusal(name(&active[first / 2]), &problem));
        }
        Ok(active)
    }

    fn new(ledger: &Ledger, Update { name, views, flat }: Update<'a>) -> Result<Self> {
        let unknown = || refusal(name, "this optimizer does not have it; put it in a group");
        let number = ledger.number(name).ok_or_else(unknown)?;
        let (parameter, (mut weight, mut gradient)) = (ledger.parameter(number).0, views?);
        let shape = if flat { &[parameter.numel()] } else { &parameter.shape[..] };
        for (role, view) in [("weight", &*weight), ("gradient", &gradient)] {
            check_shape(name, role, &view.layout().shape(), shape)?;
        }
        if weight.dtype() != parameter.dtype {
            let (found, declared) = (weight.dtype().name(), parameter.dtype.name());
            let problem = format!("its weight is {found}, not {declared}; declare the type it has");
            return Err(refusal(name, &problem));
        }
        if flat {
            weight = weight.unflatten(&parameter.shape);
            gradient = gradient.unflatten(&parameter.shape);
        }
        Ok(Self { number, weight, gradient })
    }
}

impl Parameter {
    /// Checks the shape of a gradient for this parameter.
    pub fn check_gradient(&self, shape: &[usize]) -> Result<()> {
        check_shape(&self.name, "gradient", shape, &self.shape)
    }
}

fn check_shape(name: &str, role: &str, found: &[usize], declared: &[usize]) -> Result<()> {
    if found == declared {
        return Ok(());
    }
    let (found, declared) = (tuple(found), tuple(declared));
    let fix = "pass the tensor that belongs to this name";
    Err(refusal(name, &format!("its {role} has shape {found}, not {declared}; {fix}")))
}

fn refusal(name: &str, problem: &str) -> Error {
    Error::Tensor(format!("parameter {}: {problem}", quoted(name)))
}
