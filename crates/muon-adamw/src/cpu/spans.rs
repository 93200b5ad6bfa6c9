//! Element-wise work: cuts tensors into spans of their row-major order, and shares those out.
//!
//! A contiguous span of the right type is used where it lies. Any other goes through a buffer.

use std::ops::Range;

use super::real::Real;
use super::team::share_out;
use super::threads::{Pool, Threads};
use crate::layout::Axis;
use crate::view::{Element, View, ViewMut, with_element};

/// Long enough for the prefetchers, and short enough that its buffers stay in the L2 cache.
const SPAN_ELEMENTS: usize = 1 << 14;
/// Fewer elements than this are done before other threads could wake.
const FEWEST_SHARED_ELEMENTS: usize = 1 << 16;

/// Calls `work(tensor, span)` once for each span of each tensor, given their element counts.
pub(super) fn for_each_span(
    sizes: &[usize],
    threads: &dyn Threads,
    work: impl Fn(usize, Range<usize>) + Sync,
) {
    let total: usize = sizes.iter().sum();
    let threads = if total < FEWEST_SHARED_ELEMENTS { &Pool::new(1) } else { threads };
    share_out(threads, vec![(); threads.count()], sizes.len(), |tensor, (), team| {
        let size = sizes[tensor];
        team.for_each(size.div_ceil(SPAN_ELEMENTS), |task| {
            work(tensor, task * SPAN_ELEMENTS..size.min((task + 1) * SPAN_ELEMENTS));
        });
    });
}

/// The span where it lies, if it is contiguous and of type `S`.
#[inline(always)]
fn in_place<S: Real>(view: &View<'_>, span: &Range<usize>) -> Option<*mut [S]> {
    let contiguous = matches!(view.layout().merged().0[..], [] | [Axis { stride: 1, .. }]);
    (contiguous && view.dtype() == S::DTYPE).then(|| {
        std::ptr::slice_from_raw_parts_mut(view.pointer::<S>().wrapping_add(span.start), span.len())
    })
}

/// Calls `transfer` with each value of `buffer` and the element that it stands for.
#[inline(always)]
fn pair_up<S, E: Element>(
    view: &View<'_>,
    mut first: usize,
    mut buffer: &mut [S],
    transfer: impl Fn(&mut S, *mut E),
) {
    let layout = view.layout().merged();
    let line = layout.0.last().copied().unwrap_or(Axis { size: 1, stride: 1 });
    while !buffer.is_empty() {
        let (run, rest) = buffer.split_at_mut(buffer.len().min(line.size - first % line.size));
        let start = view.pointer::<E>().wrapping_add(layout.offset(first));
        let places = run.iter_mut().enumerate();
        match line.stride {
            1 => places.for_each(|(at, value)| transfer(value, start.wrapping_add(at))),
            step => places.for_each(|(at, value)| transfer(value, start.wrapping_add(at * step))),
        }
        (first, buffer) = (first + run.len(), rest);
    }
}

/// The values of a span, as numbers of type `S`.
///
/// # Safety
/// The span must lie within the tensor, and nothing may write to it while the result lives.
#[inline(always)]
pub(super) unsafe fn read<'a, S: Real>(
    view: &'a View<'_>,
    span: &Range<usize>,
    buffer: &'a mut Vec<S>,
) -> &'a [S] {
    if let Some(values) = in_place(view, span) {
        // SAFETY: these are elements of the view.
        return unsafe { &*values };
    }
    buffer.resize(span.len(), S::ZERO);
    with_element!(view.dtype(), E => {
        // SAFETY: each pointer is to an element of the view.
        pair_up::<S, E>(view, span.start, buffer, |to, from| *to = unsafe { from.read() }.cast());
    });
    buffer
}

/// Lets `change` rewrite the values of a span.
///
/// # Safety
/// The span must lie within the tensor, and nothing else may use it during the call.
#[inline(always)]
pub(super) unsafe fn rewrite<S: Real>(
    view: &ViewMut<'_>,
    span: &Range<usize>,
    change: impl FnOnce(&mut [S]),
) {
    let mut buffer = Vec::new();
    // SAFETY: the pointers are to elements of a writable view that only this call uses.
    unsafe {
        let place = in_place::<S>(view, span);
        if place.is_none() {
            read(view, span, &mut buffer);
        }
        change(place.map_or(&mut buffer[..], |values| &mut *values));
        with_element!(view.dtype(), E => {
            pair_up::<S, E>(view, span.start, &mut buffer, |from, to| to.write(from.cast()));
        });
    }
}

/// A span of a contiguous tensor of type `S`.
///
/// # Safety
/// The span must lie within the tensor, and nothing else may use it while the result lives.
#[inline(always)]
pub(super) unsafe fn borrow<'a, S: Real>(view: &ViewMut<'a>, span: &Range<usize>) -> &'a mut [S] {
    let values = in_place(view, span).expect("state is contiguous and of the working type");
    // SAFETY: these are elements of a writable view that only the caller uses.
    unsafe { &mut *values }
}
