//! The one walk over matrices: it covers them with disjoint patches, shares those among a team, and
//! hands a kernel their rows as slices.

use std::ops::Range;
use std::ptr::{null_mut, slice_from_raw_parts_mut};

use super::cursor::{Cursor, MAX_WIDTH, Patch, Staging};
use super::encoded::Encoding;
use super::{Strided, StridedMut, for_each_tile};
use crate::cpu::parallel::{Team, chunk};
use crate::cpu::real::vectorized;
use crate::state::BLOCK;
use crate::tensor::Element;

const PATCH_ELEMENTS: usize = 1 << 15;
/// No team would split this much.
const SMALL_PATCH: usize = 1 << 13;

/// Calls `kernel` on matching slices of matrices of one shape, until it has seen every element.
/// It gets the inputs as type `A` and the outputs as type `B`, and must be `#[inline(always)]`.
pub(in crate::cpu) fn for_each<A: Element, B: Element, const R: usize, const W: usize>(
    team: Team<'_>,
    inputs: [&Strided<'_>; R],
    mut outputs: [&mut StridedMut<'_>; W],
    kernel: impl Fn([&[A]; R], [&mut [B]; W]) + Sync + Copy,
) {
    let rest = for_each_tile(team, inputs, outputs.each_mut().map(|it| &mut **it), kernel);
    let inputs = inputs.map(|it| rest.as_ref().map_or_else(|| it.clone(), |rest| it.within(rest)));
    fold(
        team,
        (inputs.each_ref(), outputs, []),
        #[inline(always)]
        |(), inputs, outputs, []: [&mut [B]; 0]| kernel(inputs, outputs),
        drop,
    );
}

/// As [`for_each`], with further outputs of type `C`, and with a value that is carried through each
/// patch and then given to `finish`.
pub(in crate::cpu) fn fold<A, B, C, T, const R: usize, const W: usize, const X: usize>(
    team: Team<'_>,
    (a, b, c): ([&Strided<'_>; R], [&mut StridedMut<'_>; W], [&mut StridedMut<'_>; X]),
    kernel: impl Fn(T, [&[A]; R], [&mut [B]; W], [&mut [C]; X]) -> T + Sync,
    finish: impl Fn(T) + Sync,
) where
    A: Element,
    B: Element,
    C: Element,
    T: Default,
{
    let (b, c) = (b.map(|output| &**output), c.map(|output| &**output));
    let converts = a.iter().any(|matrix| matrix.dtype != A::DTYPE)
        || b.iter().any(|matrix| matrix.dtype != B::DTYPE)
        || c.iter().any(|matrix| matrix.dtype != C::DTYPE);
    for_each_patch(team, a.into_iter().chain(b).chain(c), converts, &|patch| {
        let mut rooms = (Staging::uninit(), Staging::uninit(), Staging::uninit());
        let mut a = Cursor::all(a, patch, &mut rooms.0);
        let mut b = Cursor::all(b, patch, &mut rooms.1);
        let mut c = Cursor::all(c, patch, &mut rooms.2);
        vectorized(
            #[inline(always)]
            || {
                let mut value = T::default();
                for row in patch.rows.clone() {
                    let width = patch.width(row);
                    // SAFETY: the row lies within every matrix, no other patch has it, and the
                    // outputs are borrowed exclusively. The slices end with the kernel's call.
                    unsafe {
                        let inputs = load(&mut a, row, width).map(|slice| &*slice);
                        let first = load(&mut b, row, width).map(|slice| &mut *slice);
                        let second = load(&mut c, row, width).map(|slice| &mut *slice);
                        value = kernel(value, inputs, first, second);
                        b.iter_mut().for_each(|cursor| cursor.store(row));
                        c.iter_mut().for_each(|cursor| cursor.store(row));
                    }
                }
                finish(value);
            },
        );
    });
}

/// # Safety
/// As for [`Cursor::load`].
#[inline(always)]
unsafe fn load<S: Element, const N: usize>(
    cursors: &mut [Cursor<'_, S>; N],
    row: usize,
    width: usize,
) -> [*mut [S]; N] {
    let mut slices = [slice_from_raw_parts_mut(null_mut(), 0); N];
    for (slice, cursor) in slices.iter_mut().zip(cursors) {
        // SAFETY: the caller's promise.
        *slice = slice_from_raw_parts_mut(unsafe { cursor.load(row) }, width);
    }
    slices
}

fn for_each_patch<'a>(
    team: Team<'_>,
    mut matrices: impl Iterator<Item = &'a Strided<'a>> + Clone,
    converts: bool,
    task: &(dyn Fn(&Patch) + Sync),
) {
    let shape = matrices.clone().next().map_or([0; 2], |first| first.shape);
    assert!(matrices.clone().all(|matrix| matrix.shape == shape));
    let window = matrices.clone().find_map(|matrix| matrix.window.cloned());
    let [rows, columns] = window.unwrap_or(shape.map(|size| 0..size));
    assert!(rows.end <= shape[0] && columns.end <= shape[1]);
    let elements = rows.len() * columns.len();
    let (start, end) = (rows.start * shape[1], rows.end * shape[1]);
    let is_contiguous = columns.len() == shape[1]
        && start.is_multiple_of(SMALL_PATCH)
        && matrices.all(|matrix| {
            matrix.is_contiguous() && matrix.encoding.is_none_or(Encoding::may_flatten)
        });
    let flattened = is_contiguous.then_some(end);
    let max_width = if is_contiguous && !converts { SMALL_PATCH } else { MAX_WIDTH };
    let [rows, columns] = match is_contiguous {
        true => [start / max_width..end.div_ceil(max_width), 0..end.min(max_width)],
        false => [rows, columns],
    };
    match elements {
        0 => {}
        ..=SMALL_PATCH if columns.len() <= max_width => task(&Patch { rows, columns, flattened }),
        _ => {
            let team = team.for_elements(elements);
            let across = columns.len().div_ceil(max_width);
            let width = columns.len().div_ceil(across).next_multiple_of(BLOCK);
            let height = (PATCH_ELEMENTS / width).min(rows.len().div_ceil(team.grow(rows.len())));
            let across = columns.len().div_ceil(width);
            let part = |all: &Range<usize>, index: usize, size: usize| {
                let part = chunk(index, size, all.len());
                all.start + part.start..all.start + part.end
            };
            team.for_each(rows.len().div_ceil(height) * across, |index| {
                let rows = part(&rows, index / across, height);
                task(&Patch { rows, columns: part(&columns, index % across, width), flattened });
            });
        }
    }
}
