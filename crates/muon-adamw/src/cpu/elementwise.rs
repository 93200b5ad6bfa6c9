//! Work that needs no matrices: AdamW, and the pre- and post-processing of matrices that another
//! rank orthogonalises. It takes any part of a parameter.

use super::access::{MemoryOrder, Operand};
use super::muon::{self, Momentum};
use super::parallel::Team;
use super::real::with_real;
use super::{UpdateNorms, adamw};
use crate::Result;
use crate::options::{Dtype, Options};
use crate::tensor::{View, ViewMut};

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
    outputs: [Option<Operand<ViewMut<'a>>>; 4],
    pub(super) norms: UpdateNorms,
}

impl<'a> ElementwiseJob<'a> {
    /// M ← μM + G, and writes the direction if there is a tensor for it.
    pub fn accumulate(
        options: &'a Options,
        gradient: View<'a>,
        momentum: ViewMut<'a>,
        direction: Option<ViewMut<'a>>,
    ) -> Result<Self> {
        let direction = direction.map(|view| ("direction", view));
        Self::new(
            options,
            Rule::Accumulate,
            ("gradient", gradient),
            ("momentum", momentum),
            direction,
        )
    }

    /// Decays the weight and subtracts `lr` times a finished update.
    pub fn apply(options: &'a Options, update: View<'a>, weight: ViewMut<'a>) -> Result<Self> {
        Self::new(options, Rule::Apply, ("update", update), ("weight", weight), None)
    }

    pub(super) fn adamw(
        options: &'a Options,
        step: f64,
        weight: ViewMut<'a>,
        gradient: View<'a>,
        moments: impl IntoIterator<Item = ViewMut<'a>>,
    ) -> Result<Self> {
        let (rule, moments) =
            (Rule::AdamW { step }, moments.into_iter().map(|view| ("moment", view)));
        let job = Self::new(options, rule, ("gradient", gradient), ("weight", weight), moments)?;
        match job.outputs.iter().flatten().count() == 3 + usize::from(options.amsgrad) {
            true => Ok(job),
            false => {
                Err(crate::Error::Tensor("it needs two moments, or three under amsgrad".into()))
            }
        }
    }

    /// Each tensor comes with its name for messages. The outputs are all `f32` or all `f64`.
    fn new(
        options: &'a Options,
        rule: Rule,
        (role, input): (&str, View<'a>),
        first: (&'static str, ViewMut<'a>),
        others: impl IntoIterator<Item = (&'static str, ViewMut<'a>)>,
    ) -> Result<Self> {
        let (shape, dtype) = (first.1.layout().shape(), first.1.dtype().widened());
        let (order, mut outputs) = (MemoryOrder::of(first.1.layout()), [const { None }; 4]);
        for (output, (role, view)) in outputs.iter_mut().zip([first].into_iter().chain(others)) {
            view.expect(role, &shape, &[dtype])?;
            *output = Some(order.operand(view));
        }
        input.expect(role, &shape, Dtype::FLOATS)?;
        Ok(Self { options, rule, input: order.operand(input), outputs, norms: Default::default() })
    }

    pub(super) fn elements(&self) -> usize {
        self.input.elements()
    }

    pub(super) fn run(&mut self, measure: bool, team: Team<'_>) {
        let (options, input) = (self.options, &self.input.whole());
        let mut outputs = self.outputs.each_mut().map(|each| each.as_mut().map(Operand::whole_mut));
        match (self.rule, &mut outputs) {
            (Rule::AdamW { step }, [Some(weight), Some(first), Some(second), largest]) => {
                let (outputs, largest) = ([weight, first, second], largest.as_mut());
                self.norms = adamw::step(options, step, input, outputs, largest, measure, team);
            }
            (Rule::Accumulate, [Some(momentum), direction, ..]) => {
                with_real!(momentum.dtype, S => {
                    let rule = Momentum::<S>::new(options, None);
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
