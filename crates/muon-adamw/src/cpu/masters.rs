//! Keeps half-precision parameters and their float32 master copies in step.

use super::job::expect;
use super::real::vectorized;
use super::spans::{self, for_each_span};
use super::threads::Threads;
use crate::options::Dtype;
use crate::tensor::{Element, ViewMut, convert, with_element};
use crate::{Result, state};

/// A half-precision parameter and its float32 copy.
#[derive(Debug)]
pub struct Mastered<'a> {
    parameter: ViewMut<'a>,
    master: ViewMut<'a>,
}

impl<'a> Mastered<'a> {
    /// Fails unless the master is float32 and has the parameter's shape.
    pub fn new(parameter: ViewMut<'a>, master: ViewMut<'a>) -> Result<Self> {
        expect(state::MASTER, &master, &parameter.layout().shape(), &[Dtype::Float32])?;
        let [parameter, master] = ViewMut::in_memory_order([parameter, master]);
        Ok(Self { parameter, master })
    }

    /// An entry that is no longer its rounded master was written by the user, and replaces it.
    pub fn take_outside_writes(pairs: &mut [Self], threads: &dyn Threads) {
        for_each_span(&Self::sizes(pairs), threads, |index, span| {
            let Self { parameter, master } = &pairs[index];
            vectorized(
                #[inline(always)]
                || {
                    // SAFETY: spans lie within both tensors, and each is given to one task.
                    let (values, mut master) =
                        unsafe { (spans::read(parameter, &span), spans::rewrite(master, &span)) };
                    with_element!(parameter.dtype(), E => keep_unwritten::<E>(&mut master, &values));
                },
            );
        });
    }

    /// Sets each parameter to its rounded master.
    pub fn round_into_parameters(pairs: &mut [Self], threads: &dyn Threads) {
        for_each_span(&Self::sizes(pairs), threads, |index, span| {
            let Self { parameter, master } = &pairs[index];
            // SAFETY: spans lie within both tensors, and each is given to one task.
            unsafe { spans::write::<f32>(parameter, span.start, &spans::read(master, &span)) };
        });
    }

    fn sizes(pairs: &[Self]) -> Vec<usize> {
        pairs.iter().map(|pair| pair.master.layout().elements()).collect()
    }
}

#[inline(always)]
fn keep_unwritten<E: Element>(master: &mut [f32], values: &[f32]) {
    const PIECE: usize = 512;
    let (mut rounded, mut widened) = ([E::zeroed(); PIECE], [0.0_f32; PIECE]);
    for (master, values) in master.chunks_mut(PIECE).zip(values.chunks(PIECE)) {
        convert(master, &mut rounded[..values.len()]);
        convert(&rounded[..values.len()], &mut widened[..values.len()]);
        for ((precise, &value), expected) in master.iter_mut().zip(values).zip(&widened) {
            *precise = if *expected == value { *precise } else { value };
        }
    }
}
