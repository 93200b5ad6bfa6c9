//! Element-wise work: cuts tensors into spans of their row-major order, and shares those out.
//!
//! A contiguous span of the right type is used where it lies. Any other goes through a buffer.

use std::borrow::Cow;
use std::ops::{Deref, DerefMut, Range};
use std::slice;

use super::plane::span;
use super::real::{Real, vectorized};
use super::sharing::share_out;
use super::threads::Threads;
use crate::tensor::{Axis, Element, View, ViewMut, convert, with_element};

/// Long enough for the prefetchers, and short enough that its buffers stay in the L2 cache.
const SPAN_ELEMENTS: usize = 1 << 15;
/// The time of a pass over memory, counted in operations of the tile loop.
const OPERATIONS_PER_TENSOR: f64 = 1e4;
const OPERATIONS_PER_ELEMENT: f64 = 30.0;

/// Calls `work(tensor, span)` once for each span of each tensor, given their element counts.
pub(super) fn for_each_span(
    sizes: &[usize],
    threads: &dyn Threads,
    work: impl Fn(usize, Range<usize>) + Sync,
) {
    let costs: Vec<f64> = sizes
        .iter()
        .map(|&size| OPERATIONS_PER_TENSOR + OPERATIONS_PER_ELEMENT * size as f64)
        .collect();
    share_out(threads, vec![(); threads.count().max(1)], &costs, |tensor, (), team| {
        let spans = sizes[tensor].div_ceil(SPAN_ELEMENTS);
        team.for_each(spans, |task| work(tensor, span(task, SPAN_ELEMENTS, sizes[tensor])));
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

/// Cuts a span into runs of evenly spaced elements: the places of each within the span, a pointer
/// to its first element, and its stride.
#[inline(always)]
pub(super) fn runs<E: Element>(
    view: &View<'_>,
    span: &Range<usize>,
) -> impl Iterator<Item = (Range<usize>, *mut E, usize)> {
    let (layout, origin, mut left) = (view.layout().merged(), span.start, span.clone());
    let line = layout.0.last().copied().unwrap_or(Axis { size: 1, stride: 1 });
    std::iter::from_fn(move || {
        let first = left.next()?;
        left.start = left.end.min(left.start.next_multiple_of(line.size));
        let start = view.pointer::<E>().wrapping_add(layout.offset(first));
        Some((first - origin..left.start - origin, start, line.stride))
    })
}

/// # Safety
/// As for [`read`].
#[inline(always)]
unsafe fn gather<E: Element, S: Real>(view: &View<'_>, span: &Range<usize>, values: &mut [S]) {
    for (places, start, stride) in runs::<E>(view, span) {
        let run = &mut values[places];
        // SAFETY: a run is made of elements of the view.
        unsafe {
            match stride {
                1 => convert(slice::from_raw_parts(start, run.len()), run),
                _ => (0..run.len()).for_each(|at| run[at] = start.add(at * stride).read().cast()),
            }
        }
    }
}

/// # Safety
/// As for [`write`].
#[inline(always)]
unsafe fn scatter<E: Element, S: Real>(view: &ViewMut<'_>, span: &Range<usize>, values: &[S]) {
    for (places, start, stride) in runs::<E>(view, span) {
        let run = &values[places];
        // SAFETY: a run is made of elements of a writable view that only the caller uses.
        unsafe {
            match stride {
                1 => convert(run, slice::from_raw_parts_mut(start, run.len())),
                _ => (0..run.len()).for_each(|at| start.add(at * stride).write(run[at].cast())),
            }
        }
    }
}

/// The values of a span, as numbers of type `S`.
///
/// # Safety
/// The span must lie within the tensor, and nothing may write to it while the result lives.
#[inline(always)]
pub(super) unsafe fn read<'a, S: Real>(view: &'a View<'_>, span: &Range<usize>) -> Cow<'a, [S]> {
    if let Some(values) = in_place(view, span) {
        // SAFETY: these are elements of the view.
        return Cow::Borrowed(unsafe { &*values });
    }
    let mut buffer = vec![S::ZERO; span.len()];
    // SAFETY: passed on from the caller.
    with_element!(view.dtype(), E => unsafe { gather::<E, S>(view, span, &mut buffer) });
    Cow::Owned(buffer)
}

/// Sets the span that starts at `first` to `values`.
///
/// # Safety
/// The span must lie within the tensor, and nothing else may use it during the call.
pub(super) unsafe fn write<S: Real>(view: &ViewMut<'_>, first: usize, values: &[S]) {
    let span = &(first..first + values.len());
    vectorized(
        #[inline(always)]
        // SAFETY: passed on from the caller.
        || with_element!(view.dtype(), E => unsafe { scatter::<E, S>(view, span, values) }),
    );
}

/// The values of a span, to be changed. They are in the tensor once the result is dropped.
///
/// # Safety
/// The span must lie within the tensor, and nothing else may use it while the result lives.
#[inline(always)]
pub(super) unsafe fn rewrite<'a, S: Real>(
    view: &'a ViewMut<'a>,
    span: &Range<usize>,
) -> Rewritten<'a, S> {
    // SAFETY: these are elements of a writable view that only the caller uses.
    unsafe {
        match in_place(view, span) {
            Some(values) => Rewritten::InPlace(&mut *values),
            None => Rewritten::Buffered {
                view,
                first: span.start,
                buffer: read(view, span).into_owned(),
            },
        }
    }
}

pub(super) enum Rewritten<'a, S: Real> {
    InPlace(&'a mut [S]),
    Buffered { view: &'a ViewMut<'a>, first: usize, buffer: Vec<S> },
}

impl<S: Real> Deref for Rewritten<'_, S> {
    type Target = [S];

    #[inline(always)]
    fn deref(&self) -> &[S] {
        match self {
            Self::InPlace(values) => values,
            Self::Buffered { buffer, .. } => buffer,
        }
    }
}

impl<S: Real> DerefMut for Rewritten<'_, S> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [S] {
        match self {
            Self::InPlace(values) => values,
            Self::Buffered { buffer, .. } => buffer,
        }
    }
}

impl<S: Real> Drop for Rewritten<'_, S> {
    fn drop(&mut self) {
        if let Self::Buffered { view, first, buffer } = self {
            // SAFETY: this is the span that `rewrite` was given.
            unsafe { write(view, *first, buffer) }
        }
    }
}
