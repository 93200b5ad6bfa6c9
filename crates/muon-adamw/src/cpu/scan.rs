//! Finds the largest magnitude in each gradient, before a step changes anything.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::real::{magnitude, vectorized};
use super::spans::{for_each_span, runs};
use super::threads::Threads;
use crate::tensor::{Element, View, with_element};
use crate::{Result, memory};

/// A running maximum of magnitudes that threads share. Their bits sort as they do.
#[derive(Default)]
pub(super) struct Peak(AtomicU64);

impl Peak {
    pub(super) fn raise<E: Element>(&self, bits: E::Bits) {
        let bits = magnitude::<E>(bits).to_bits();
        // Reading first leaves the cache line shared.
        if bits > self.0.load(Relaxed) {
            self.0.fetch_max(bits, Relaxed);
        }
    }

    pub(super) fn get(self) -> f64 {
        f64::from_bits(self.0.into_inner())
    }
}

/// The largest magnitude in each tensor: 0 if it is empty, and infinity if it holds a NaN.
pub fn amax(tensors: &[&View<'_>], threads: &dyn Threads) -> Result<Vec<f64>> {
    let peaks = memory::collect(tensors.iter().map(|_| Peak::default()))?;
    let views = memory::collect(tensors.iter().map(|view| view.distinct_elements()))?;
    let sizes = memory::collect(views.iter().map(|view| view.layout().elements()))?;
    for_each_span(&sizes, threads, |index, span| {
        let view = &views[index];
        with_element!(view.dtype(), E => peaks[index].raise::<E>(span_peak::<E>(view, &span)));
    });
    memory::collect(peaks.into_iter().map(Peak::get))
}

fn span_peak<E: Element>(view: &View<'_>, span: &Range<usize>) -> E::Bits {
    let mut peak = E::Bits::default();
    for (places, start, stride) in runs::<E>(view, span) {
        // SAFETY: a run is made of elements of the view.
        let bits = |offset| unsafe { start.add(offset).read() }.magnitude_bits();
        peak = vectorized(
            #[inline(always)]
            || match stride {
                1 => (0..places.len()).map(bits).fold(peak, Ord::max),
                _ => (0..places.len()).map(|at| bits(at * stride)).fold(peak, Ord::max),
            },
        );
    }
    peak
}
