//! Work that needs no matrices: AdamW, and the pre- and post-processing of matrices that another
//! rank orthogonalises. It takes any part of a parameter that cuts no block of codes.

use super::access::{MemoryOrder, Operand, StateViews, Stored, StoredViews};
use super::codec::Stream;
use super::muon::{self, Momentum};
use super::parallel::Team;
use super::real::with_real;
use super::{UpdateNorms, adamw};
use crate::Result;
use crate::options::{Dtype, Options};
use crate::state::{MOMENTS, Moment};
use crate::tensor::{View, ViewMut};

pub(super) const MOMENTUM: (&Moment, Stream) = (&MOMENTS[0], Stream::FirstMoment);

#[derive(Clone, Copy, Debug)]
enum Rule {
    AdamW { step: f64 },
    Accumulate,
    Apply,
}

/// Element-wise work on tensors of one shape.
#[derive(Debug)]
pub struct ElementwiseJob<'a> {
    options: &'a Options,
    rule: Rule,
    input: Operand<View<'a>>,
    outputs: [Option<Stored<'a>>; 4],
    pub(super) norms: UpdateNorms,
}

impl<'a> ElementwiseJob<'a> {
    /// M ← μM + G for a parameter of type `dtype`, and writes the direction if there is a tensor
    /// for it.
    pub fn accumulate(
        options: &'a Options,
        dtype: Dtype,
        gradient: View<'a>,
        mut state: StateViews<impl FnMut(&str) -> Option<ViewMut<'a>>>,
        direction: Option<ViewMut<'a>>,
    ) -> Result<Self> {
        let (shape, dtype) = (gradient.layout().shape(), dtype.widened());
        gradient.expect("gradient", &shape, Dtype::FLOATS)?;
        direction.iter().try_for_each(|view| view.expect("direction", &shape, &[dtype]))?;
        let momentum = state.moment(options, MOMENTUM, &shape, dtype)?;
        Self::advance(options, gradient, momentum, direction)
    }

    /// [`Self::accumulate`], on tensors that have been checked.
    pub(super) fn advance(
        options: &'a Options,
        gradient: View<'a>,
        momentum: StoredViews<'a>,
        direction: Option<ViewMut<'a>>,
    ) -> Result<Self> {
        let order = MemoryOrder::for_walk(&momentum.own, momentum.rounds_at_random());
        let arrange = |view| order.operand(view);
        let direction = direction.map(arrange).map(Stored::plain);
        let outputs = [Some(momentum.arranged(arrange)?), direction, None, None];
        Ok(Self::new(options, Rule::Accumulate, order.operand(gradient), outputs))
    }

    /// Decays the parameter and subtracts `lr` times a finished update.
    pub fn apply(
        options: &'a Options,
        update: View<'a>,
        parameter: ViewMut<'a>,
        mut state: StateViews<impl FnMut(&str) -> Option<ViewMut<'a>>>,
    ) -> Result<Self> {
        update.expect("update", &parameter.layout().shape(), Dtype::FLOATS)?;
        let weight = state.weight(options, parameter)?;
        let order = MemoryOrder::for_walk(&weight.own, weight.rounds_at_random());
        let weight = weight.arranged(|view| order.operand(view))?;
        Ok(Self::new(options, Rule::Apply, order.operand(update), [Some(weight), None, None, None]))
    }

    pub(super) fn adamw(
        options: &'a Options,
        step: f64,
        parameter: ViewMut<'a>,
        gradient: View<'a>,
        mut state: StateViews<impl FnMut(&str) -> Option<ViewMut<'a>>>,
    ) -> Result<Self> {
        let (shape, dtype) = (parameter.layout().shape(), parameter.dtype().widened());
        gradient.expect("gradient", &shape, Dtype::FLOATS)?;
        let mut moment =
            |at: usize, stream| state.moment(options, (&MOMENTS[at], stream), &shape, dtype);
        let (first, second) = (moment(1, Stream::FirstMoment)?, moment(2, Stream::SecondMoment)?);
        let largest = options.amsgrad.then(|| moment(3, Stream::LargestMoment)).transpose()?;
        let weight = state.weight(options, parameter)?;
        let is_random = [&weight, &first, &second]
            .into_iter()
            .chain(&largest)
            .any(StoredViews::rounds_at_random);
        let order = MemoryOrder::for_walk(&weight.own, is_random);
        let arrange = |view| order.operand(view);
        let outputs = [
            Some(weight.arranged(arrange)?),
            Some(first.arranged(arrange)?),
            Some(second.arranged(arrange)?),
            largest.map(|views| views.arranged(arrange)).transpose()?,
        ];
        Ok(Self::new(options, Rule::AdamW { step }, order.operand(gradient), outputs))
    }

    fn new(
        options: &'a Options,
        rule: Rule,
        input: Operand<View<'a>>,
        outputs: [Option<Stored<'a>>; 4],
    ) -> Self {
        Self { options, rule, input, outputs, norms: UpdateNorms::default() }
    }

    pub(super) fn elements(&self) -> usize {
        self.input.elements()
    }

    pub(super) fn run(&mut self, measure: bool, team: Team<'_>) {
        let (options, input) = (self.options, &self.input.whole());
        let mut outputs = self.outputs.each_mut().map(|each| each.as_mut().map(Stored::whole_mut));
        match (self.rule, &mut outputs) {
            (Rule::AdamW { step }, [Some(weight), Some(first), Some(second), largest]) => {
                let (outputs, largest) = ([weight, first, second], largest.as_mut());
                self.norms = adamw::step(options, step, input, outputs, largest, measure, team);
            }
            (Rule::Accumulate, [Some(momentum), direction, ..]) => {
                with_real!(momentum.dtype, S => {
                    let rule = Momentum::<S>::new(options);
                    rule.run::<S>(input, Some(momentum), direction.as_mut(), team, drop);
                })
            }
            (Rule::Apply, [Some(weight), ..]) => {
                with_real!(weight.dtype, S => {
                    self.norms = muon::apply::<S>(options, 1.0, input, weight, measure, team);
                });
            }
            _ => unreachable!("each constructor fills the outputs of its rule"),
        }
    }
}
