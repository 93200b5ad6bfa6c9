//! Finds the largest magnitude in each gradient, before a step changes anything.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::access::{self, MemoryOrder, Strided};
use super::parallel::{Team, Threads};
use crate::options::Dtype;
use crate::tensor::{Element, View, with_element};
use crate::{Result, memory};

/// A running maximum of magnitudes that threads share. Their bits sort as they do.
#[derive(Default)]
pub(super) struct Amax(AtomicU64);

impl Amax {
    /// Takes some [`Element::magnitude_bits`]. NaN counts as infinity.
    pub(super) fn raise<E: Element>(&self, bits: E::Bits) {
        let bits = bytemuck::cast::<E::Bits, E>(bits).cast::<f64>().min(f64::INFINITY).to_bits();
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
    tensors.iter().try_for_each(|it| it.expect("gradient", &it.layout().shape(), Dtype::FLOATS))?;
    let mut items = memory::collect(tensors.iter().map(|&view| (view, 0.0)))?;
    let elements = |(view, _): &(&View<'_>, f64)| view.layout().elements();
    access::for_each_tensor(threads, &mut items, elements, |(view, amax), team| {
        let view = view.distinct_elements();
        let operand = MemoryOrder::of(view.layout()).operand(view);
        *amax = with_element!(operand.dtype(), E => scan::<E>(&operand.whole(), team));
    });
    memory::collect(items.iter().map(|&(_, amax)| amax))
}

fn scan<E: Element>(matrix: &Strided<'_>, team: Team<'_>) -> f64 {
    let amax = Amax::default();
    access::fold::<E, E, E, _, 1, 0, 0>(
        team,
        ([matrix], [], []),
        #[inline(always)]
        |largest, [values], [], []| {
            values.iter().map(|x| x.magnitude_bits()).fold(largest, Ord::max)
        },
        |largest| amax.raise::<E>(largest),
    );
    amax.get()
}
