//! The three kinds of product in a recipe, cut into tasks.

use std::ops::Range;

use super::PANEL;
use super::arch::{Vector, load, store};
use super::microkernel;
use super::pack::{Line, Packed, SQUARES, Square};
use super::symmetric::{SQUARE, Symmetric, trace_of_product};
use crate::cpu::gemm::{Engine, Iteration, Workspace, inverse, triangle};
use crate::cpu::parallel::{Team, chunk};
use crate::cpu::scratch::{Buffer, bytes_for};
use crate::geometry::Matrix;
use crate::recipe::{Precision, Product, Rational, Shortcut, Slot};

const TASKS_PER_THREAD: usize = 12;

struct Int16<'a, 'b, V> {
    v: V,
    x: Buffer<'a, f32>,
    ld: usize,
    is_wide: bool,
    /// X packed by its rows, or by its columns: the two take turns in one buffer.
    by_rows: Packed<'a>,
    by_columns: Packed<'a>,
    slots: [Symmetric<'a>; 3],
    team: Team<'b>,
}

fn packed_x_lines(first: usize, second: usize) -> usize {
    Packed::lines_for(first, second).max(Packed::lines_for(second, first))
}

/// The scratch that [`orthogonalize`] needs beside the workspace.
pub(in crate::cpu) fn scratch_bytes(matrix: Matrix) -> usize {
    let (short, long) = matrix.sides();
    bytes_for::<Line>(packed_x_lines(short, long)) + 3 * Symmetric::scratch_bytes(short)
}

pub(super) fn orthogonalize<'a, V: Vector>(
    v: V,
    x: &'a mut Workspace<'_, f32>,
    iteration: &mut Iteration<'_>,
    mut scratch: &'a mut [u8],
    team: Team<'_>,
) {
    let (count, length, ld, is_wide) = (x.rows, x.columns, x.ld, x.is_wide());
    let side = count.min(length);
    let lines = Buffer::carve(&mut scratch, packed_x_lines(count, length));
    let by_rows = Packed { lines, rows: count, depth: length };
    let by_columns = Packed { lines, rows: length, depth: count };
    let mut slot = || Symmetric::carve(&mut scratch, side);
    let slots = [slot(), slot(), slot()];
    let mut engine =
        Int16 { v, x: Buffer::new(x.data), ld, is_wide, by_rows, by_columns, slots, team };
    iteration.advance(&mut engine, Precision::Sixteen);
}

impl<'a, V: Vector> Int16<'a, '_, V> {
    /// Calls `task` for each index below `count`, compiled for the instruction set.
    fn for_each(&self, team: Team<'_>, count: usize, task: impl Fn(usize) + Sync) {
        team.for_each(count, |index| {
            self.v.enable(
                #[inline(always)]
                || task(index),
            );
        });
    }

    /// The largest patch side that leaves every thread enough of `tasks(side)`.
    fn patch_side(team: Team<'_>, tasks: impl Fn(usize) -> usize) -> usize {
        let wanted = match team.grow(tasks(2)) {
            1 => 1,
            threads => threads * TASKS_PER_THREAD,
        };
        [V::LARGEST_PATCH, 8, 4].into_iter().find(|&side| tasks(side) >= wanted).unwrap_or(2)
    }

    /// The first of some squares of X in one row of them.
    #[inline(always)]
    fn x_squares(&self, row: usize, columns: Range<usize>) -> Square {
        let stride = self.ld;
        let start = row * PANEL * stride;
        let end = start + (PANEL - 1) * stride + columns.end * PANEL;
        Square { start: self.x.at(start + columns.start * PANEL..end), stride }
    }

    fn pack_x(&self, by_rows: bool) -> Packed<'a> {
        const PANELS_PER_TASK: usize = 4;
        let packed = if by_rows { self.by_rows } else { self.by_columns };
        let (count, blocks) = (packed.panels() * packed.blocks(), packed.blocks());
        self.for_each(
            self.team,
            count.div_ceil(PANELS_PER_TASK),
            #[inline(always)]
            |task| {
                for index in chunk(task, PANELS_PER_TASK, count) {
                    // Both orders walk along the rows of X.
                    let (panel, block) = match by_rows {
                        true => (index / blocks, index % blocks),
                        false => (index % packed.panels(), index / packed.panels()),
                    };
                    let source = |k: usize| match by_rows {
                        true => (self.x_squares(panel, k..k + 1), true),
                        false => (self.x_squares(k, panel..panel + 1), false),
                    };
                    // SAFETY: X is at rest, and each task has its own panels.
                    unsafe { packed.pack(self.v, block, panel, source) };
                }
            },
        );
        packed
    }

    /// `target` ← what `begin(row, column)` puts in each square, plus α·`left`·`right`ᵀ. It is
    /// not yet finished.
    fn symmetric_product(
        &self,
        target: Symmetric<'a>,
        [left, right]: [Packed<'a>; 2],
        alpha: f32,
        begin: impl Fn(usize, usize) + Sync,
    ) {
        let panels = left.panels();
        let team = self.team.for_elements(left.rows * left.depth);
        let side = Self::patch_side(team, |side| triangle::count(panels.div_ceil(side)));
        self.for_each(
            team,
            triangle::count(panels.div_ceil(side)),
            #[inline(always)]
            |task| {
                let (down, across) = triangle::cell(task);
                for block in 0..left.blocks() {
                    for row in chunk(down, side, panels) {
                        let columns = chunk(across, side, row + 1);
                        if block == 0 {
                            for column in columns.clone() {
                                begin(row, column);
                            }
                        }
                        if alpha == 0.0 {
                            continue;
                        }
                        let output = (target.square(row, columns.start), SQUARE);
                        // SAFETY: the operands are at rest, and each task has its own squares.
                        unsafe {
                            microkernel::multiply(
                                self.v,
                                (left, row),
                                (right, columns),
                                block,
                                row % side == 0,
                                alpha,
                                output,
                            )
                        };
                    }
                }
            },
        );
    }

    /// Packs a matrix whose squares have been computed.
    fn finish(&self, target: Symmetric<'a>) {
        self.for_each(
            self.team.for_elements(target.packed.rows.pow(2)),
            target.packed.panels(),
            #[inline(always)]
            |panel| {
                for block in 0..target.packed.blocks() {
                    // SAFETY: each task has its own panel.
                    unsafe { target.finish(self.v, block, panel) };
                }
            },
        );
    }

    fn unfinished_gram(&self, r: Symmetric<'a>, scale: impl FnOnce(f64) -> f64) {
        let x = self.pack_x(self.is_wide);
        let mut sums = [0.0; PANEL];
        for block in 0..x.blocks() {
            for panel in 0..x.panels() {
                // SAFETY: the panel is packed, and no task is running.
                let squares: [f32; PANEL] =
                    unsafe { load(x.at(block, panel..panel + 1).add(SQUARES)) };
                sums.iter_mut().zip(squares).for_each(|(sum, square)| *sum += f64::from(square));
            }
        }
        // SAFETY: the square belongs to the calling task.
        let clear = |row, column| unsafe { r.square(row, column).start.write_bytes(0, SQUARE) };
        self.symmetric_product(r, [x, x], scale(sums.iter().sum()) as f32, clear);
    }

    /// Multiplies one square of X by the diagonal of Q.
    #[inline(always)]
    unsafe fn scale_by_diagonal(&self, q: Symmetric<'a>, row: usize, column: usize) {
        let (v, square, wide) = (self.v, self.x_squares(row, column..column + 1), self.is_wide);
        let diagonal = q.diagonal_of(if wide { row } else { column });
        for r in 0..PANEL {
            for lane in (0..PANEL).step_by(V::LANES) {
                // SAFETY: offsets stay within the square, which the caller owns, and the panel.
                unsafe {
                    let factor =
                        if wide { v.splat(*diagonal.add(r)) } else { load(diagonal.add(lane)) };
                    let position = square.start.add(r * square.stride + lane);
                    store(position, v.mul(load(position), factor));
                }
            }
        }
    }
}

impl<V: Vector> Engine for Int16<'_, '_, V> {
    fn gram(&mut self, scale: impl FnOnce(f64) -> f64) {
        self.unfinished_gram(self.slots[Slot::R as usize], scale);
        self.finish(self.slots[Slot::R as usize]);
    }

    fn rational(&mut self, scale: impl FnOnce(f64) -> f64, rational: &Rational) -> f64 {
        let [r, p, q] = self.slots;
        self.unfinished_gram(q, scale);
        // SAFETY: no task is running, and these are the only borrows.
        let triangles = [q, p, r].map(|slot| unsafe { slot.squares.all_mut() });
        let trace = inverse::evaluate(rational, triangles, q.packed.rows, self.team);
        self.finish(q);
        trace
    }

    fn multiply(&mut self, product: &Product) {
        let [target, left, right] =
            [product.target, product.left, product.right].map(|slot| self.slots[slot as usize]);
        debug_assert_eq!(product.delta, 0.0);
        let factors = [product.alpha, product.beta, product.gamma].map(|factor| factor as f32);
        self.symmetric_product(
            target,
            [left.packed, right.packed],
            factors[0],
            // SAFETY: the square belongs to the calling task, and diagonals change only afterwards.
            #[inline(always)]
            |row, column| unsafe { target.begin(self.v, (row, column), [left, right], factors) },
        );
        self.finish(target);
    }

    fn trace(&self) -> f64 {
        let r = self.slots[Slot::R as usize];
        // SAFETY: no task is running.
        unsafe { r.diagonal.get(0..r.packed.depth) }.iter().copied().map(f64::from).sum()
    }

    fn has_parallel_rows(&self) -> bool {
        // SAFETY: no task is running.
        self.v.enable(
            #[inline(always)]
            || unsafe {
                self.slots[Slot::R as usize].has_correlation_above(self.v, Shortcut::PARALLEL)
            },
        )
    }

    /// Until `apply`, the buffer of the packed X is free.
    fn keep_gram(&mut self) -> bool {
        // SAFETY: no task is running, and these are the only borrows.
        let (parts, room) =
            unsafe { (self.slots[Slot::R as usize].parts(), self.by_rows.lines.all_mut()) };
        let room = bytemuck::cast_slice_mut::<Line, f32>(room);
        room.get_mut(..parts[0].len() + parts[1].len()).is_some_and(|room| {
            let (squares, diagonal) = room.split_at_mut(parts[0].len());
            squares.copy_from_slice(parts[0]);
            diagonal.copy_from_slice(parts[1]);
            true
        })
    }

    fn trace_with_gram(&self) -> f64 {
        // SAFETY: no task is running, and these are the only borrows.
        let (q, kept) =
            unsafe { (self.slots[Slot::Q as usize].parts(), self.by_rows.lines.all_mut()) };
        let kept = bytemuck::cast_slice::<Line, f32>(kept).split_at(q[0].len());
        self.v.enable(
            #[inline(always)]
            || trace_of_product(q, kept.into()),
        )
    }

    fn apply(&mut self, shift: f64) {
        let (q, wide) = (self.slots[Slot::Q as usize], self.is_wide);
        if shift != 0.0 {
            self.for_each(
                self.team.for_elements(q.packed.rows.pow(2)),
                q.packed.panels(),
                // SAFETY: each task has its own panel.
                #[inline(always)]
                |panel| unsafe { q.add_shift(self.v, panel, shift as f32) },
            );
        }
        let x = self.pack_x(!wide);
        let (left, right) = if wide { (q.packed, x) } else { (x, q.packed) };
        let tasks = |side: usize| left.panels().div_ceil(side) * right.panels().div_ceil(side);
        let side = Self::patch_side(self.team, tasks);
        let patches_across = right.panels().div_ceil(side);
        self.for_each(
            self.team,
            tasks(side),
            #[inline(always)]
            |task| {
                let columns = chunk(task % patches_across, side, right.panels());
                for block in 0..left.blocks() {
                    for row in chunk(task / patches_across, side, left.panels()) {
                        let output = (self.x_squares(row, columns.clone()), PANEL);
                        // SAFETY: the operands are at rest, and each task has its own squares.
                        unsafe {
                            for column in columns.clone().filter(|_| block == 0) {
                                self.scale_by_diagonal(q, row, column);
                            }
                            microkernel::multiply(
                                self.v,
                                (left, row),
                                (right, columns.clone()),
                                block,
                                row % side == 0,
                                1.0,
                                output,
                            );
                        }
                    }
                }
            },
        );
    }
}
