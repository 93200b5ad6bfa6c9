//! The start of X ← QX + gX in a run with a shift g, where Q must multiply the rounded X throughout.
//!
//! Q's diagonal is not rounded with the rest of its row, whose bits it would take. So its product
//! with the rounded X is made here, from the packed strip.

use super::arch::Vector;
use super::pack::{HEADER, Line, Packed, SCALE, Square};
use super::symmetric::SQUARE;
use super::{KC, PANEL};

/// Multiplies the square at `row` and `column` of a strip by the shift, and adds its rounded form
/// times Q's `diagonal`: from the left if it `is_wide`, and else from the right.
///
/// # Safety
/// The square must be the caller's, and `packed` its strip, packed across the short side.
#[inline(always)]
pub(super) unsafe fn begin<V: Vector>(
    v: V,
    (square, [row, column]): (Square, [usize; 2]),
    packed: Packed<'_>,
    (diagonal, shift): (&[f32; PANEL], f32),
    is_wide: bool,
) {
    let (panel, depth) = if is_wide { (column, row * PANEL) } else { (row, column * PANEL) };
    let lines = packed.at(depth / KC, panel..panel + 1);
    // SAFETY: the panel has a header, and these columns.
    let (scales, pairs): (&[f32; PANEL], &[Line; PANEL / 2]) =
        unsafe { (&*lines.add(SCALE).cast(), &*lines.add(HEADER + depth % KC / 2).cast()) };
    let mut whole = [[0.0_f32; PANEL]; PANEL];
    for ([even, odd], pairs) in whole.as_chunks_mut().0.iter_mut().zip(pairs) {
        *even = pairs.map(|pair| (pair << 16 >> 16) as f32);
        *odd = pairs.map(|pair| (pair >> 16) as f32);
    }
    if !is_wide {
        let source: [f32; SQUARE] = bytemuck::cast(whole);
        // SAFETY: both are whole squares.
        unsafe { v.transpose(source.as_ptr(), PANEL, whole.as_mut_ptr().cast()) };
    }
    for (r, whole) in whole.iter().enumerate() {
        let (factors, scales) = match is_wide {
            true => ([diagonal[r]; PANEL], *scales),
            false => (*diagonal, [scales[r]; PANEL]),
        };
        // SAFETY: the row lies within the caller's square.
        let x = unsafe { &mut *square.start.add(r * square.stride).cast::<[f32; PANEL]>() };
        for at in 0..PANEL {
            // In this form the large terms cancel before they are rounded.
            let excess = whole[at].mul_add(scales[at], -x[at]);
            x[at] = x[at].mul_add(factors[at] + shift, factors[at] * excess);
        }
    }
}
