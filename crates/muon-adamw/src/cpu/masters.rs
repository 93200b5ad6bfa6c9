//! Keeps half-precision parameters and their float32 master weights in step.

use super::access::{self, MemoryOrder, Operand};
use super::parallel::{Team, Threads};
use crate::options::Dtype;
use crate::tensor::{Element, ViewMut, convert, with_element};
use crate::{Result, state};

/// A half-precision parameter and its float32 copy. Once it is made, nothing allocates or fails.
#[derive(Debug)]
pub struct MasterWeight<'a> {
    parameter: Operand<ViewMut<'a>>,
    master: Operand<ViewMut<'a>>,
}

impl<'a> MasterWeight<'a> {
    /// Fails unless the master is float32 and has the parameter's shape.
    pub fn new(parameter: ViewMut<'a>, master: ViewMut<'a>) -> Result<Self> {
        master.expect(state::MASTER, &parameter.layout().shape(), &[Dtype::Float32])?;
        let order = MemoryOrder::of(parameter.layout());
        Ok(Self { parameter: order.operand(parameter), master: order.operand(master) })
    }

    /// An element that is no longer its rounded master was written by the user, and replaces it.
    pub fn take_outside_writes(all: &mut [Self], threads: &dyn Threads) {
        access::for_each_tensor(
            threads,
            all,
            Self::elements,
            |Self { parameter, master }, team| {
                let dtype = parameter.dtype();
                access::for_each(
                    team,
                    [&parameter.whole()],
                    [&mut master.whole_mut()],
                    #[inline(always)]
                    |[values], [master]| with_element!(dtype, E => keep_unwritten::<E>(master, values)),
                );
            },
        );
    }

    /// Sets each parameter to its rounded master.
    pub fn round_into_parameters(all: &mut [Self], threads: &dyn Threads) {
        access::for_each_tensor(threads, all, Self::elements, |each, team| {
            with_element!(each.parameter.dtype(), E => each.round::<E>(team));
        });
    }

    pub(super) fn elements(&self) -> usize {
        self.master.elements()
    }

    fn round<E: Element>(&mut self, team: Team<'_>) {
        access::for_each(
            team,
            [&self.master.whole()],
            [self.parameter.whole_mut().write_only()],
            #[inline(always)]
            |[master], [parameter]| convert::<f32, E>(master, parameter),
        );
    }
}

#[inline(always)]
fn keep_unwritten<E: Element>(master: &mut [f32], values: &[f32]) {
    const PIECE: usize = 256;
    let (mut rounded, mut widened) = ([E::zeroed(); PIECE], [0.0_f32; PIECE]);
    for (master, values) in master.chunks_mut(PIECE).zip(values.chunks(PIECE)) {
        convert(master, &mut rounded[..values.len()]);
        convert(&rounded[..values.len()], &mut widened[..values.len()]);
        for ((precise, &value), expected) in master.iter_mut().zip(values).zip(&widened) {
            *precise = if *expected == value { *precise } else { value };
        }
    }
}
