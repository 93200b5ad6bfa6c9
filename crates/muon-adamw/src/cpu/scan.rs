//! Finds the largest magnitude in each gradient, before a step changes anything.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::real::{magnitude, vectorized};
use super::team::share_out;
use super::threads::{Pool, Threads};
use crate::layout::Axis;
use crate::view::{Element, View, with_element};

const TASK_ELEMENTS: usize = 1 << 17;

/// A running maximum of magnitudes that threads share. Their bits sort as they do.
#[derive(Default)]
pub(super) struct Peak(AtomicU64);

impl Peak {
    pub(super) fn raise<E: Element>(&self, bits: E::Bits) {
        self.0.fetch_max(magnitude::<E>(bits).to_bits(), Relaxed);
    }

    pub(super) fn get(self) -> f64 {
        f64::from_bits(self.0.into_inner())
    }
}

/// The largest magnitude in each tensor: 0 if it is empty, and infinity if it holds a NaN.
pub fn peaks(tensors: &[&View<'_>], threads: &dyn Threads) -> Vec<f64> {
    let peaks: Vec<Peak> = tensors.iter().map(|_| Peak::default()).collect();
    let total = tensors.iter().map(|view| view.layout().elements()).fold(0, usize::saturating_add);
    let threads = if total > TASK_ELEMENTS { threads } else { &Pool::new(1) };
    share_out(threads, vec![(); threads.count()], tensors.len(), |index, (), team| {
        let view = tensors[index];
        let mut lines = view.layout().in_memory_order();
        if lines.elements() == 0 {
            return;
        }
        lines.0.retain(|axis| axis.stride > 0);
        let line = lines.0.pop().unwrap_or(Axis { size: 1, stride: 1 });
        let elements = lines.elements().saturating_mul(line.size);
        team.for_each(elements.div_ceil(TASK_ELEMENTS), |task| {
            let mut next = task * TASK_ELEMENTS;
            let end = elements.min(next + TASK_ELEMENTS);
            while next < end {
                let first = next % line.size;
                let places = first..line.size.min(first + end - next);
                let start = lines.offset(next / line.size);
                next += places.len();
                with_element!(view.dtype(), E => {
                    peaks[index].raise::<E>(line_peak::<E>(view, start, line.stride, places));
                });
            }
        });
    });
    peaks.into_iter().map(Peak::get).collect()
}

fn line_peak<E: Element>(
    view: &View<'_>,
    start: usize,
    stride: usize,
    places: Range<usize>,
) -> E::Bits {
    let line = view.pointer::<E>().wrapping_add(start);
    // SAFETY: these are offsets of the view's own layout.
    let bits = |offset| unsafe { line.add(offset).read() }.magnitude_bits();
    vectorized(
        #[inline(always)]
        || match stride {
            1 => places.map(bits).fold(E::Bits::default(), Ord::max),
            _ => places.map(|place| bits(place * stride)).fold(E::Bits::default(), Ord::max),
        },
    )
}
