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

/// Gives each task the prefetcher, or an idle one while another task has it.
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

impl Products<'_> {
    /// The largest patch side that leaves every thread enough of `tasks(side)`.
    fn patch_side(&self, team: Team<'_>, tasks: impl Fn(usize) -> usize) -> usize {
        let wanted = match team.grow(tasks(2)) {
            1 => 1,
            threads => threads * TASKS_PER_THREAD,
        };
        let largest = self.kernel.largest_patch();
        [largest, 8, 4].into_iter().find(|&side| tasks(side) >= wanted).unwrap_or(2)
    }

    /// Packs the rows of a strip in memory, or its columns.
    ///
    /// # Safety
    /// Nothing else may be using the strip or `packed`.
    pub unsafe fn pack_strip(&self, strip: Strip<'_>, by_rows: bool, packed: Packed<'_>) {
        let (panels, blocks) = (packed.panels(), packed.blocks());
        self.team.for_each(panels * blocks, |task| {
            // Both orders walk along the rows in memory.
            let (panel, block) = if by_rows {
                (task / blocks, task % blocks)
            } else {
                (task % panels, task / panels)
            };
            let source = |k: usize| match by_rows {
                true => (strip.squares(panel, k..k + 1), true),
                false => (strip.squares(k, panel..panel + 1), false),
            };
            // SAFETY: the strip is at rest, and each task has its own panel.
            with_vector!(self.kernel, v => unsafe { packed.pack(v, block, panel, source) });
        });
    }

    /// Packs whole rows of a symmetric matrix, without its diagonal.
    ///
    /// # Safety
    /// Nothing else may be using the matrix or `packed`.
    pub unsafe fn pack_symmetric(&self, matrix: Symmetric<'_>, packed: Packed<'_>) {
        let (per_block, blocks) = (matrix.panels.min(KC / PANEL), packed.blocks());
        let team = self.team.for_elements(packed.rows * packed.rows);
        team.for_each(blocks * blocks * per_block, |task| {
            // A block and its mirror image follow each other, because they read the same squares.
            let (outer, pair) = ((task / per_block).isqrt(), task / per_block);
            let (inner, is_mirrored) = ((pair - outer * outer) / 2, (pair - outer) % 2 == 1);
            let (rows, block) = if is_mirrored { (inner, outer) } else { (outer, inner) };
            let panel = rows * per_block + task % per_block;
            let source = |k: usize| (matrix.square(k.max(panel), k.min(panel)), k < panel);
            if panel < matrix.panels {
                // SAFETY: the matrix is at rest, and each task has its own panel.
                with_vector!(self.kernel, v => unsafe { packed.pack(v, block, panel, source) });
            }
        });
    }

    /// `target` ← `start` + α·`left`·`right`ᵀ, with the diagonal inside the squares.
    ///
    /// # Safety
    /// The operands must be packed unless α is 0, and nothing else may be using them or the matrices.
    pub unsafe fn symmetric(
        &mut self,
        target: Symmetric<'_>,
        [left, right]: [Packed<'_>; 2],
        start: Start<'_>,
    ) {
        let (panels, team) = (target.panels, self.team.for_elements(left.rows * left.depth));
        let tasks = |side: usize| triangle::count(panels.div_ceil(side));
        let side = self.patch_side(team, tasks);
        let alpha = match start {
            Start::Terms(Terms { factors, .. }) | Start::MoreTerms(Terms { factors, .. }) => {
                factors[0]
            }
            Start::Zero | Start::Target => 1.0,
        };
        let kernel = self.kernel;
        for_each(team, tasks(side), &mut self.prefetcher, |task, prefetcher| {
            let (down, across) = triangle::cell(task);
            let (rows, columns) = (chunk(down, side, panels), |row| chunk(across, side, row + 1));
            for block in 0..left.blocks() {
                for row in rows.clone() {
                    if block == 0 {
                        // SAFETY: each task has its own squares.
                        unsafe { begin(kernel, target, row, columns(row), start) };
                    }
                    if alpha == 0.0 {
                        continue;
                    }
                    let output = (target.squares(row, columns(row)), SQUARE);
                    let operands = ((left, row), (right, columns(row)), block);
                    // SAFETY: the operands are at rest, and each task has its own squares.
                    unsafe {
                        let is_first = row == rows.start;
                        microkernel::run(kernel, operands, is_first, alpha, output, prefetcher)
                    };
                }
            }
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
        let (left, right) =
            if is_wide { (packed_q, packed_strip) } else { (packed_strip, packed_q) };
        let tasks = |side: usize| left.panels().div_ceil(side) * right.panels().div_ceil(side);
        let side = self.patch_side(self.team, tasks);
        let patches_across = right.panels().div_ceil(side);
        let kernel = self.kernel;
        for_each(self.team, tasks(side), &mut self.prefetcher, |task, prefetcher| {
            let rows = chunk(task / patches_across, side, left.panels());
            let columns = chunk(task % patches_across, side, right.panels());
            for block in 0..left.blocks() {
                for row in rows.clone() {
                    let output = (strip.squares(row, columns.clone()), PANEL);
                    let operands = ((left, row), (right, columns.clone()), block);
                    // SAFETY: the operands are at rest, and each task has its own squares.
                    unsafe {
                        if block == 0 {
                            let columns = columns.clone();
                            with_vector!(kernel, v => for column in columns {
                                let diagonal = q.diagonal_of(if is_wide { row } else { column });
                                let square = strip.squares(row, column..column + 1);
                                if shift == 0.0 {
                                    scale(v, square, diagonal, is_wide);
                                } else {
                                    let (at, factors) = ([row, column], (&*diagonal.cast(), shift));
                                    shift::begin(v, (square, at), packed_strip, factors, is_wide);
                                }
                            });
                        }
                        let is_first = row == rows.start;
                        microkernel::run(kernel, operands, is_first, 1.0, output, prefetcher);
                    }
                }
            }
        });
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

/// # Safety
/// As for [`Symmetric::begin`].
unsafe fn begin(
    kernel: Kernel,
    target: Symmetric<'_>,
    row: usize,
    columns: Range<usize>,
    start: Start<'_>,
) {
    // SAFETY: the caller's promise.
    unsafe {
        match start {
            Start::Zero => {
                target.squares(row, columns.clone()).start.write_bytes(0, columns.len() * SQUARE);
            }
            Start::Target => {}
            Start::Terms(terms) => with_vector!(kernel, v => for column in columns {
                target.begin(v, (row, column), terms);
            }),
            Start::MoreTerms(terms) => with_vector!(kernel, v => for column in columns {
                target.begin(v, (row, column), terms);
            }),
        }
    }
}
