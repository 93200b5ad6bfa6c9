//! Packing and the two kinds of product, cut into tasks for a team.

use std::ops::Range;
use std::sync::Mutex;

use super::arch::{Vector, load, store};
use super::pack::{Packed, Square};
use super::prefetcher::Prefetcher;
use super::strip::Strip;
use super::symmetric::{SQUARE, Symmetric, Terms};
use super::{KC, Kernel, PANEL, microkernel, shift, with_vector};
use crate::cpu::gemm::triangle;
use crate::cpu::parallel::{Team, chunk};

const TASKS_PER_THREAD: usize = 12;
/// A task packs panels of about this many columns in all.
const COLUMNS_PER_TASK: usize = 512;

/// What a symmetric product adds α·left·rightᵀ to.
#[derive(Clone, Copy)]
pub(super) enum Start<'a> {
    Zero,
    /// What the target holds.
    Target,
    /// The other terms of a sum. Most have no addends, and are quicker without.
    Terms(&'a Terms<'a, 0>),
    MoreTerms(&'a Terms<'a, 2>),
}

pub(super) struct Products<'t> {
    pub kernel: Kernel,
    pub team: Team<'t>,
    /// What the next products fetch.
    pub prefetcher: Prefetcher,
}

impl Products<'_> {
    /// The largest patch side that leaves every thread enough of `tasks(side)`.
    #[inline(always)]
    fn patch_side(&self, team: Team<'_>, tasks: impl Fn(usize) -> usize) -> usize {
        let wanted = match team.grow(tasks(2)) {
            1 => 1,
            threads => threads * TASKS_PER_THREAD,
        };
        let sides = [self.kernel.largest_patch(), 8, 4];
        sides.into_iter().find(|&side| tasks(side) >= wanted).unwrap_or(2)
    }

    /// Packs the panels that `place` gives as (block, panel) for the numbers below `count`.
    /// `source(panel, k)` is as for [`Packed::pack`].
    #[inline(always)]
    unsafe fn pack(
        &self,
        (team, packed): (Team<'_>, &Packed<'_>),
        count: usize,
        place: impl Fn(usize) -> (usize, usize) + Sync,
        source: impl Fn(usize, usize) -> (Square, bool) + Sync,
    ) {
        let (per_task, place, source) =
            (COLUMNS_PER_TASK >> packed.depth.min(KC).ilog2(), &place, &source);
        team.for_each(count.div_ceil(per_task), |task| {
            with_vector!(self.kernel, v => for number in chunk(task, per_task, count) {
                let (block, panel) = place(number);
                if panel < packed.panels() {
                    // SAFETY: the source is at rest, and each task has its own panels.
                    unsafe { packed.pack(v, block, panel, #[inline(always)] |k| source(panel, k)) };
                }
            });
        });
    }

    /// Packs the rows of a strip in memory, or its columns.
    ///
    /// # Safety
    /// Nothing else may be using the strip or `packed`.
    pub unsafe fn pack_strip(&self, strip: Strip<'_>, by_rows: bool, packed: &Packed<'_>) {
        let (panels, blocks) = (packed.panels(), packed.blocks());
        // Both orders walk along the rows in memory.
        let place = |number: usize| match (blocks, by_rows) {
            (1, _) => (0, number),
            (_, true) => (number % blocks, number / blocks),
            (_, false) => (number / panels, number % panels),
        };
        // SAFETY: the caller's promise.
        unsafe {
            self.pack(
                (self.team, packed),
                panels * blocks,
                place,
                #[inline(always)]
                |panel, k| match by_rows {
                    true => (strip.squares(panel, k..k + 1), true),
                    false => (strip.squares(k, panel..panel + 1), false),
                },
            );
        }
    }

    /// Packs whole rows of a symmetric matrix, without its diagonal.
    ///
    /// # Safety
    /// Nothing else may be using the matrix or `packed`.
    pub unsafe fn pack_symmetric(&self, matrix: &Symmetric<'_>, packed: &Packed<'_>) {
        const PER_BLOCK: usize = KC / PANEL;
        let team = self.team.for_elements(packed.rows * packed.rows);
        let count = packed.blocks().pow(2) * matrix.panels.min(PER_BLOCK);
        // A block and its mirror image follow each other, because they read the same squares.
        let place = |number: usize| {
            let (pair, within) = (number / PER_BLOCK, number % PER_BLOCK);
            let outer = pair.isqrt();
            let (inner, is_mirrored) = ((pair - outer * outer) / 2, (pair - outer) % 2 == 1);
            let (rows, block) = if is_mirrored { (inner, outer) } else { (outer, inner) };
            (block, rows * PER_BLOCK + within)
        };
        // SAFETY: the caller's promise.
        unsafe {
            self.pack(
                (team, packed),
                count,
                place,
                #[inline(always)]
                |panel, k| (matrix.square(k.max(panel), k.min(panel)), k < panel),
            );
        }
    }

    /// `target` ← `start` + α·`left`·`right`ᵀ, with the diagonal inside the squares.
    ///
    /// # Safety
    /// The operands must be packed unless α is 0, and nothing else may be using them or the matrices.
    pub unsafe fn symmetric(
        &mut self,
        target: &Symmetric<'_>,
        operands: &[Packed<'_>; 2],
        start: Start<'_>,
    ) {
        let (panels, team) =
            (target.panels, self.team.for_elements(operands[0].rows * operands[0].depth));
        let tasks = |side: usize| triangle::count(panels.div_ceil(side));
        let (side, kernel) = (self.patch_side(team, tasks), self.kernel);
        for_each(team, tasks(side), &mut self.prefetcher, |task, prefetcher| {
            let (down, across) = triangle::cell(task);
            let patch = [chunk(down, side, panels), chunk(across, side, panels)];
            // SAFETY: the operands are at rest, and each task has its own squares.
            with_vector!(kernel, v => unsafe {
                symmetric_patch(v, *target, *operands, start, patch, prefetcher)
            });
        });
    }

    /// Multiplies a strip by Q + `shift`·I: from the left if it `is_wide`, and else from the right.
    ///
    /// # Safety
    /// Both must be packed, and nothing else may be using them.
    pub unsafe fn apply(
        &mut self,
        (q, packed_q, shift): (Symmetric<'_>, Packed<'_>, f32),
        (strip, packed_strip): (Strip<'_>, Packed<'_>),
        is_wide: bool,
    ) {
        let operands = if is_wide { [packed_q, packed_strip] } else { [packed_strip, packed_q] };
        let [down, across] = operands.map(Packed::panels);
        let tasks = |side: usize| down.div_ceil(side) * across.div_ceil(side);
        let (side, kernel) = (self.patch_side(self.team, tasks), self.kernel);
        let per_row = across.div_ceil(side);
        for_each(self.team, tasks(side), &mut self.prefetcher, |task, prefetcher| {
            let patch = [chunk(task / per_row, side, down), chunk(task % per_row, side, across)];
            // SAFETY: the operands are at rest, and each task has its own squares.
            with_vector!(kernel, v => unsafe {
                apply_patch(v, (q, shift), (strip, is_wide), operands, patch, prefetcher)
            });
        });
    }
}

/// Gives each task the prefetcher, or an idle one while another thread has it.
#[inline(always)]
fn for_each(
    team: Team<'_>,
    count: usize,
    prefetcher: &mut Prefetcher,
    task: impl Fn(usize, &mut Prefetcher) + Sync,
) {
    if count == 1 {
        return task(0, prefetcher);
    }
    let shared = Mutex::new(prefetcher);
    team.for_each(count, |index| match shared.try_lock() {
        Ok(mut prefetcher) => task(index, &mut prefetcher),
        Err(_) => task(index, &mut Prefetcher::default()),
    });
}

/// The part of [`Products::symmetric`] in some rows and columns of squares.
#[inline(always)]
unsafe fn symmetric_patch<V: Vector>(
    v: V,
    target: Symmetric<'_>,
    [left, right]: [Packed<'_>; 2],
    start: Start<'_>,
    [rows, columns]: [Range<usize>; 2],
    prefetcher: &mut Prefetcher,
) {
    let alpha = match start {
        Start::Terms(Terms { factors, .. }) | Start::MoreTerms(Terms { factors, .. }) => factors[0],
        Start::Zero | Start::Target => 1.0,
    };
    for block in 0..if alpha == 0.0 { 1 } else { left.blocks() } {
        for row in rows.clone() {
            let columns = columns.start..columns.end.min(row + 1);
            let output = (target.squares(row, columns.clone()), SQUARE);
            // SAFETY: the caller's promise.
            unsafe {
                for column in if block == 0 { columns.clone() } else { 0..0 } {
                    match start {
                        Start::Zero => target.square(row, column).start.write_bytes(0, SQUARE),
                        Start::Target => {}
                        Start::Terms(terms) => target.begin(v, (row, column), terms),
                        Start::MoreTerms(terms) => target.begin(v, (row, column), terms),
                    }
                }
                if alpha != 0.0 {
                    let panels = ((left, row), (right, columns), block);
                    microkernel::multiply(v, panels, row == rows.start, alpha, output, prefetcher);
                }
            }
        }
    }
}

/// The part of [`Products::apply`] in some rows and columns of squares.
#[inline(always)]
unsafe fn apply_patch<V: Vector>(
    v: V,
    (q, shift): (Symmetric<'_>, f32),
    (strip, is_wide): (Strip<'_>, bool),
    [left, right]: [Packed<'_>; 2],
    [rows, columns]: [Range<usize>; 2],
    prefetcher: &mut Prefetcher,
) {
    for block in 0..left.blocks() {
        for row in rows.clone() {
            let output = (strip.squares(row, columns.clone()), PANEL);
            let panels = ((left, row), (right, columns.clone()), block);
            // SAFETY: the caller's promise.
            unsafe {
                for column in if block == 0 { columns.clone() } else { 0..0 } {
                    let diagonal = q.diagonal_of(if is_wide { row } else { column });
                    let square = strip.squares(row, column..column + 1);
                    if shift == 0.0 {
                        scale(v, square, diagonal, is_wide);
                    } else {
                        let (packed, factors) =
                            (if is_wide { right } else { left }, (&*diagonal.cast(), shift));
                        shift::begin(v, (square, [row, column]), packed, factors, is_wide);
                    }
                }
                microkernel::multiply(v, panels, row == rows.start, 1.0, output, prefetcher);
            }
        }
    }
}

/// Multiplies each row of a square by its factor, or else each column.
#[inline(always)]
unsafe fn scale<V: Vector>(v: V, square: Square, factors: *const f32, by_rows: bool) {
    for r in 0..PANEL {
        for lane in (0..PANEL).step_by(V::LANES) {
            // SAFETY: offsets stay within the square, which the caller owns, and the factors.
            unsafe {
                let factor =
                    if by_rows { v.splat(*factors.add(r)) } else { load(factors.add(lane)) };
                let position = square.start.add(r * square.stride + lane);
                store(position, v.mul(load(position), factor));
            }
        }
    }
}
