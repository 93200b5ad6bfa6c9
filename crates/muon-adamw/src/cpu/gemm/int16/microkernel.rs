//! The product of two packed panels: the loop that takes most of a step.
//!
//! ```text
//! for each MR × NR tile of the output, which fits in registers:
//!     for each four columns k:            sum[r][c] += left[r][k..] · right[c][k..]   (i16 → i32)
//!     output[r][c] += sum[r][c] · (left.scale[r] · right.scale[c] · alpha)            (f32)
//! ```
//!
//! Many CPUs have fewer ports for multiplications than for additions. Winograd's inner product
//! (1968) halves them: a₀b₀ + a₁b₁ = (a₀ + b₁)(a₁ + b₀) − a₀a₁ − b₀b₁, where the last two terms
//! belong to one row each and are summed when it is packed. Integers wrap, so it is still exact.
//! Some rows of a tile can take that form and the rest the plain one, which keeps every port busy.

use std::ops::Range;

use super::PANEL;
use super::arch::{Vector, load, store, unrolled};
use super::pack::{CORRECTION, HEADER, Line, Packed, SCALE, Square};
use super::prefetcher::{Prefetcher, Stream};
use crate::cpu::real::prefetch;

/// What a tile prefetches as it goes.
type Fetch = u8;
const NOTHING: Fetch = 0;
const UPCOMING_PANEL: Fetch = 1;
const STREAM: Fetch = 2;

/// One left panel, times some right panels, into a row of squares.
#[derive(Clone, Copy)]
struct Operands {
    left: *const Line,
    right: *const Line,
    /// From one right panel to the next, and from one output square to the next.
    right_step: usize,
    output_step: usize,
    output: Square,
    rounds: usize,
    alpha: f32,
    /// The panel to prefetch.
    upcoming: *const Line,
}

/// A left operand and one of its panels, a right one and some of its panels, and a depth block.
pub(super) type Panels<'a> = ((Packed<'a>, usize), (Packed<'a>, Range<usize>), usize);

/// Adds α·left·rightᵀ over one depth block to
/// squares that start at `output` and lie `output_step` apart. Panels that a task has not used yet
/// are prefetched, as they may lie in another core's cache: the right ones if `is_first_row`.
///
/// # Safety
/// The panels must be packed and at rest. The squares must be valid and used by nothing else.
#[inline(always)]
pub(super) unsafe fn multiply<V: Vector>(
    v: V,
    ((left, row), (right, columns), block): Panels<'_>,
    is_first_row: bool,
    alpha: f32,
    (output, output_step): (Square, usize),
    prefetcher: &mut Prefetcher,
) {
    let (mut remaining, rows) = (columns.len(), left.rows_of(row));
    let mut operands = Operands {
        left: left.at(block, row..row + 1),
        right: right.at(block, columns),
        right_step: right.panel_lines(block),
        output_step,
        output,
        rounds: left.columns(block).len().div_ceil(4 * V::QUADS_PER_ROUND),
        alpha,
        upcoming: std::ptr::null(),
    };
    while remaining > 0 {
        // A tile that is one vector wide would be bound by its loads.
        let takes_three = V::MR == 8 && remaining == 3 && v.uses_winograd();
        let panels = if takes_three { 3 } else { remaining.min(2 * V::LANES / PANEL) };
        let is_last = remaining == panels;
        operands.upcoming = match is_last {
            true => operands.left.wrapping_add(operands.right_step),
            false => operands.right.wrapping_add(panels * operands.right_step),
        };
        let multiplications = rows * panels * PANEL * 4 * V::QUADS_PER_ROUND * operands.rounds;
        let steps = rows.div_ceil(if takes_three { 4 } else { V::MR }) * operands.rounds;
        // On eight lanes the loop is bound by dispatch, and the requests cost what they save.
        let stream = if V::LANES == 16 { prefetcher.due(multiplications, steps) } else { None };
        let idle = &mut Stream::default();
        // SAFETY: the caller's promise.
        unsafe {
            match stream {
                Some(stream) => squares::<V, STREAM>(v, operands, stream, rows, panels),
                None if is_last || is_first_row => {
                    squares::<V, UPCOMING_PANEL>(v, operands, idle, rows, panels)
                }
                None => squares::<V, NOTHING>(v, operands, idle, rows, panels),
            }
        }
        operands.right = operands.right.wrapping_add(panels * operands.right_step);
        operands.output.start = operands.output.start.wrapping_add(panels * output_step);
        remaining -= panels;
    }
}

#[inline(always)]
unsafe fn squares<V: Vector, const FETCH: Fetch>(
    v: V,
    operands: Operands,
    stream: &mut Stream,
    rows: usize,
    panels: usize,
) {
    // SAFETY: each arm stays within the left panel and `panels` right ones.
    unsafe {
        match V::MR {
            4 => tiles::<V, 4, 2, FETCH, true>(v, operands, stream, 0..rows),
            6 => {
                tiles::<V, 6, 2, FETCH, false>(v, operands, stream, 0..rows.min(12));
                tiles::<V, 4, 2, FETCH, false>(v, operands, stream, 12..rows);
            }
            _ if panels == 1 => tiles::<V, 8, 1, FETCH, false>(v, operands, stream, 0..rows),
            _ if panels == 3 => tiles::<V, 4, 3, FETCH, true>(v, operands, stream, 0..rows),
            _ if v.uses_winograd() => tiles::<V, 8, 2, FETCH, true>(v, operands, stream, 0..rows),
            _ => tiles::<V, 8, 2, FETCH, false>(v, operands, stream, 0..rows),
        }
    }
}

#[inline(always)]
// The loops are unrolled into registers by index.
#[allow(clippy::needless_range_loop, unconditional_panic)]
unsafe fn tiles<
    V: Vector,
    const MR: usize,
    const VECTORS: usize,
    const FETCH: Fetch,
    const WINOGRAD: bool,
>(
    v: V,
    operands: Operands,
    stream: &mut Stream,
    rows: Range<usize>,
) {
    let Operands { right_step, output_step, output, rounds, alpha, upcoming, .. } = operands;
    let quads = rounds * V::QUADS_PER_ROUND;
    // The panel and the lane at which output vector `c` starts.
    let position = |c: usize| (c * V::LANES / PANEL, c * V::LANES % PANEL);
    let is_winograd = |r: usize| WINOGRAD && V::WINOGRAD_ROWS >> r & 1 == 1;
    for first in rows.step_by(MR) {
        // SAFETY: lines stay within the panels, and lanes within a line.
        unsafe {
            let (left_rows, output_rows) =
                (operands.left.cast::<i32>().add(first), output.start.add(first * output.stride));
            let left = |line: usize, r: usize| left_rows.add(line * PANEL + r);
            let right = |line: usize, c: usize| {
                operands
                    .right
                    .add(position(c).0 * right_step + line)
                    .cast::<i32>()
                    .add(position(c).1)
            };

            let mut sums = [[v.splat_int(0); VECTORS]; MR];
            for r in 0..MR {
                if is_winograd(r) {
                    for c in 0..VECTORS {
                        sums[r][c] = v
                            .add_int(v.splat_int(*left(CORRECTION, r)), load(right(CORRECTION, c)));
                    }
                }
            }
            let mut place = *stream;
            for round in 0..rounds {
                if FETCH == STREAM {
                    place.step();
                }
                unrolled!(part in 0..V::QUADS_PER_ROUND, of [0 1] => {
                    let quad = round * V::QUADS_PER_ROUND + part;
                    let line = HEADER + 2 * quad;
                    if FETCH == UPCOMING_PANEL {
                        // Each tile fetches its share of the upcoming panel.
                        prefetch(upcoming.wrapping_byte_add((first * quads + MR * quad) * 8), 1);
                    }
                    unrolled!(r in 0..MR, of [0 1 2 3 4 5 6 7] => {
                        let a0 = v.splat_int(*left(line, r));
                        let a1 = v.splat_int(*left(line + 1, r));
                        for c in 0..VECTORS {
                            let (b0, b1) = (load(right(line, c)), load(right(line + 1, c)));
                            sums[r][c] = match is_winograd(r) {
                                true => v.dot(sums[r][c], v.add_pairs(a0, b1), v.add_pairs(a1, b0)),
                                false => v.dot(v.dot(sums[r][c], a0, b0), a1, b1),
                            };
                        }
                    });
                });
            }
            *stream = place;
            for c in 0..VECTORS {
                let (panel, lane) = position(c);
                let right_scale = v.mul(load(right(SCALE, c)), v.splat(alpha));
                for r in 0..MR {
                    let scale = v.mul(v.splat(*left(SCALE, r).cast::<f32>()), right_scale);
                    let target = output_rows.add(panel * output_step + r * output.stride + lane);
                    store(target, v.mul_add(v.to_float(sums[r][c]), scale, load(target)));
                }
            }
        }
    }
}
