//! Rounds float32 rows to int16, in the layout that the microkernel reads.
//!
//! A panel is a sequence of [`Line`]s with one lane per row: a header, then the columns in pairs.

use std::mem::MaybeUninit;
use std::ops::Range;

use super::arch::{Vector, load, store, unrolled};
use super::{KC, PANEL};
use crate::cpu::parallel::chunk;
use crate::cpu::scratch::Buffer;

/// A cache line: four bytes for each row of a panel.
pub(super) type Line = [i32; PANEL];

/// Header line: what one integer unit is worth, as `f32`.
pub(super) const SCALE: usize = 0;
/// Header line: what Winograd's form must add to every product with this row.
pub(super) const CORRECTION: usize = 1;
pub(super) const HEADER: usize = 2;

/// By Cauchy-Schwarz, the product of two rows of this norm fits in an `i32`.
const ROW_NORM: f32 = 46_300.0;
/// The sum of two such elements fits in an `i16`, as Winograd's form needs.
const LARGEST_ENTRY: f32 = 16_380.0;
/// Smaller rows are negligible beside a loaded matrix, and may round to zero.
const LEAST_SQUARES: f32 = 1e-30;
/// Adding 1.5·2²³ rounds to an integer and leaves it in the low bits.
const ROUNDER: f32 = 12_582_912.0;

/// A 16×16 square of float32s in scratch memory.
#[derive(Clone, Copy)]
pub(super) struct Square {
    pub start: *mut f32,
    pub stride: usize,
}

/// A packed operand: panels, by depth block and then by row.
#[derive(Clone, Copy)]
pub(super) struct Packed<'a> {
    pub lines: Buffer<'a, Line>,
    pub rows: usize,
    pub depth: usize,
}

impl Packed<'_> {
    /// The lines that `rows` × `depth` numbers take.
    pub(super) fn lines_for(rows: usize, depth: usize) -> usize {
        rows.div_ceil(PANEL) * (depth.div_ceil(KC) * HEADER + depth.next_multiple_of(PANEL) / 2)
    }

    #[inline(always)]
    pub(super) fn panels(self) -> usize {
        self.rows.div_ceil(PANEL)
    }

    /// The rows of a panel that are not padding.
    #[inline(always)]
    pub(super) fn rows_of(self, panel: usize) -> usize {
        chunk(panel, PANEL, self.rows).len()
    }

    pub(super) fn blocks(self) -> usize {
        self.depth.div_ceil(KC)
    }

    /// The columns of a depth block.
    #[inline(always)]
    pub(super) fn columns(self, block: usize) -> Range<usize> {
        chunk(block, KC, self.depth)
    }

    /// The lines from one panel of a depth block to the next.
    #[inline(always)]
    pub(super) fn panel_lines(self, block: usize) -> usize {
        HEADER + self.columns(block).len().next_multiple_of(PANEL) / 2
    }

    /// The first of some panels of a depth block.
    #[inline(always)]
    pub(super) fn at(self, block: usize, panels: Range<usize>) -> *mut Line {
        let (start, each) = (block * self.panels() * (HEADER + KC / 2), self.panel_lines(block));
        self.lines.at(start + panels.start * each..start + panels.end * each)
    }

    /// Packs one panel. `source(k)` gives the square with columns 16k onwards, and whether the
    /// panel's rows run along its rows, so that it must be transposed.
    ///
    /// # Safety
    /// The squares must be valid and at rest, and nothing else may touch this panel.
    #[inline(always)]
    pub(super) unsafe fn pack<V: Vector>(
        self,
        v: V,
        block: usize,
        panel: usize,
        source: impl Fn(usize) -> (Square, bool),
    ) {
        #[repr(align(64))]
        struct Staging(#[allow(dead_code)] [f32; PANEL * KC]);
        let mut staging = MaybeUninit::<Staging>::uninit();
        let staging = staging.as_mut_ptr().cast::<f32>();
        let mut squares = [Square { start: staging, stride: PANEL }; KC / PANEL];

        let columns = self.columns(block);
        let squares = &mut squares[..columns.len().div_ceil(PANEL)];
        for (index, square) in squares.iter_mut().enumerate() {
            let (given, transposed) = source(columns.start / PANEL + index);
            if transposed {
                square.start = staging.wrapping_add(index * PANEL * PANEL);
                // SAFETY: the caller vouches for `given`, and the staging area has room.
                unsafe { v.transpose(given.start, given.stride, square.start) };
            } else {
                *square = given;
            }
        }
        for lane in (0..PANEL).step_by(V::LANES) {
            // Padding needs only the header of a row without columns: its scale is zero.
            let squares = if lane < self.rows_of(panel) { &*squares } else { &[] };
            // SAFETY: the squares are valid, and `at` checked the room for their columns.
            unsafe { round_rows(v, squares, lane, self.at(block, panel..panel + 1)) };
        }
    }
}

/// Rounds the `V::LANES` rows from `lane` on. Row k of each square holds one column.
#[inline(always)]
unsafe fn round_rows<V: Vector>(v: V, squares: &[Square], lane: usize, panel: *mut Line) {
    // SAFETY: the caller vouches for the squares and the panel.
    unsafe {
        let column = |square: Square, k: usize| square.start.add(k * square.stride + lane);
        let line = |index: usize| panel.add(index).cast::<i32>().add(lane);

        let (mut sums, mut maxima) = ([v.splat(0.0); 8], [v.splat(0.0); 4]);
        for &square in squares {
            unrolled!(k in 0..PANEL, of [0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15] => {
                let x: V::Float = load(column(square, k));
                sums[k % 8] = v.mul_add(x, x, sums[k % 8]);
                maxima[k % 4] = v.max_magnitude(maxima[k % 4], x);
            });
        }
        let [a, b, c, d, e, f, g, h] = sums;
        let sum = v.add(v.add(v.add(a, b), v.add(c, d)), v.add(v.add(e, f), v.add(g, h)));
        let amax = v.max(v.max(maxima[0], maxima[1]), v.max(maxima[2], maxima[3]));
        let amax_as_sum = v.mul(v.mul(amax, amax), v.splat((ROW_NORM / LARGEST_ENTRY).powi(2)));
        let bound = v.max(v.max(sum, amax_as_sum), v.splat(LEAST_SQUARES));
        let units = v.div(v.splat(ROW_NORM), v.sqrt(bound));

        let (mut rounded_sums, mut surpluses) = ([v.splat_int(0); 4], [v.splat_int(0); 2]);
        for (index, &square) in squares.iter().enumerate() {
            unrolled!(quad in 0..PANEL / 4, of [0 1 2 3] => {
                let mut pairs = [v.splat_int(0); 2];
                unrolled!(half in 0..2, of [0 1] => {
                    let k = 4 * quad + 2 * half;
                    let first = v.mul_add(load(column(square, k)), units, v.splat(ROUNDER));
                    let second = v.mul_add(load(column(square, k + 1)), units, v.splat(ROUNDER));
                    let pair = v.pair(bytemuck::cast(first), bytemuck::cast(second));
                    store(line(HEADER + (index * PANEL + k) / 2), pair);
                    rounded_sums[k / 2 % 4] = v.dot(rounded_sums[k / 2 % 4], pair, pair);
                    pairs[half] = pair;
                });
                if V::WINOGRAD_ROWS != 0 {
                    surpluses[quad % 2] = v.dot(surpluses[quad % 2], pairs[0], pairs[1]);
                }
            });
        }
        let [a, b, c, d] = rounded_sums;
        let rounded_sum = v.add_int(v.add_int(a, b), v.add_int(c, d));
        let surplus = v.add_int(surpluses[0], surpluses[1]);
        // The scale gives the rounded row its true norm. With 1 / `units`, the errors of a row of
        // equal elements would all point one way, and five steps would blow that up.
        let rounded_norm = v.sqrt(v.max(v.to_float(rounded_sum), v.splat(1.0)));
        store(line(SCALE), v.div(v.sqrt(sum), rounded_norm));
        store(line(CORRECTION), v.sub_int(v.splat_int(0), surplus));
    }
}
