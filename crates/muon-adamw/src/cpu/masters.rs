//! Keeps half-precision parameters and their float32 master copies in step.

use super::real::vectorized;
use super::spans::{self, for_each_span};
use super::threads::Threads;
use crate::view::{Element, ViewMut, with_element};

/// A half-precision parameter and its contiguous float32 copy.
pub(crate) struct Mastered<'a> {
    pub parameter: ViewMut<'a>,
    pub master: ViewMut<'a>,
}

/// An entry that is no longer its rounded master was written by the user, and replaces it.
pub(crate) fn take_outside_writes(pairs: &mut [Mastered<'_>], threads: &dyn Threads) {
    for_each_span(&sizes(pairs), threads, |index, span| {
        let Mastered { parameter, master } = &pairs[index];
        let mut buffer = Vec::new();
        vectorized(
            #[inline(always)]
            || {
                // SAFETY: spans lie within both tensors, and each is given to one task.
                let (values, master) = unsafe {
                    (spans::read(parameter, &span, &mut buffer), spans::borrow(master, &span))
                };
                with_element!(parameter.dtype(), E => keep_unwritten::<E>(master, values));
            },
        );
    });
}

#[inline(always)]
fn keep_unwritten<E: Element>(master: &mut [f32], values: &[f32]) {
    for (precise, &value) in master.iter_mut().zip(values) {
        *precise = if precise.cast::<E>().cast::<f32>() == value { *precise } else { value };
    }
}

pub(crate) fn round_into_parameters(pairs: &mut [Mastered<'_>], threads: &dyn Threads) {
    for_each_span(&sizes(pairs), threads, |index, span| {
        let Mastered { parameter, master } = &pairs[index];
        vectorized(
            #[inline(always)]
            // SAFETY: spans lie within both tensors, and each is given to one task.
            || unsafe {
                let master = spans::borrow::<f32>(master, &span);
                spans::rewrite(parameter, &span, |values| values.copy_from_slice(master));
            },
        );
    });
}

fn sizes(pairs: &[Mastered<'_>]) -> Vec<usize> {
    let size = |Mastered { parameter, master }: &Mastered<'_>| {
        assert_eq!(parameter.layout().shape(), master.layout().shape());
        master.layout().elements()
    };
    pairs.iter().map(size).collect()
}
