//! The floating-point engine, on faer's products.
//!
//! Products are cut into tiles by their shape alone, so the bits do not depend on the threads.

use std::mem::{replace, swap, take};
use std::ops::Range;

use faer::linalg::matmul::matmul;
use faer::linalg::matmul::triangular::{self, BlockStructure};
use faer::reborrow::{Reborrow, ReborrowMut};
use faer::{Accum, MatMut, MatRef, Par};

use super::{Engine, Iteration, Workspace, inverse, triangle};
use crate::cpu::access::{self, Order};
use crate::cpu::parallel::{Team, chunk};
use crate::cpu::real::{Real, vectorized};
use crate::options::Dtype;
use crate::recipe::{Precision, Product, Rational, Slot};
use crate::tensor::convert;

const LARGEST_TILE: usize = 384;

struct Float<'a, 'b, T> {
    x: &'b mut Workspace<'a, T>,
    spare_x: &'a mut [T],
    slots: [Workspace<'a, T>; 3],
    spare_slot: Workspace<'a, T>,
    team: Team<'b>,
}

/// The scratch that [`orthogonalize`] needs beside the workspace.
pub(in crate::cpu) fn scratch_bytes<T: Real>(shape @ [rows, columns]: [usize; 2]) -> usize {
    let slot = Workspace::<T>::bytes([rows.min(columns); 2], inverse::PADDING);
    Workspace::<T>::bytes(shape, 1) + 4 * slot
}

/// Takes the runs of `T`'s precision. The products are always done in `order`, because their
/// rounding could depend on it.
pub(in crate::cpu) fn orthogonalize<'a, T: Real>(
    x: &mut Workspace<'a, T>,
    order: Order,
    iteration: &mut Iteration<'_>,
    mut scratch: &'a mut [u8],
    team: Team<'_>,
) {
    let (given, side) = (x.order, x.rows.min(x.columns));
    let spare_x = Workspace::carve(&mut scratch, x.shape(), order, 1).data;
    let mut slot = || {
        let room = Workspace::carve(&mut scratch, [side; 2], Order::ColumnMajor, inverse::PADDING);
        Workspace::new(room.data, [side; 2], Order::ColumnMajor, 1)
    };
    let mut engine =
        Float { x, spare_x, slots: [slot(), slot(), slot()], spare_slot: slot(), team };
    let is_double = T::DTYPE == Dtype::Float64;
    engine.reorder(order);
    iteration.advance(&mut engine, if is_double { Precision::Float64 } else { Precision::Float32 });
    engine.reorder(given);
}

/// As [`orthogonalize`] on a copy of type `T`, for early runs on a workspace that is laid out for a
/// later engine. It needs the scratch for that copy too.
pub(in crate::cpu) fn orthogonalize_copy<T: Real, S: Real>(
    x: &mut Workspace<'_, S>,
    order: Order,
    iteration: &mut Iteration<'_>,
    mut scratch: &mut [u8],
    team: Team<'_>,
) {
    fn cast<A: Real, B: Real>(
        from: &mut Workspace<'_, A>,
        to: &mut Workspace<'_, B>,
        team: Team<'_>,
    ) {
        access::for_each(
            team,
            [&from.strided()],
            [&mut to.strided()],
            #[inline(always)]
            |[from], [to]| convert::<A, B>(from, to),
        );
    }
    let mut copy = Workspace::<T>::carve(&mut scratch, x.shape(), x.order, 1);
    cast(x, &mut copy, team);
    orthogonalize(&mut copy, order, iteration, scratch, team);
    cast(&mut copy, x, team);
}

/// The matrix, with its short side as rows.
#[inline(always)]
fn wide<'a, T: Real>(x: &'a Workspace<'_, T>) -> MatRef<'a, T> {
    let stored = MatRef::from_column_major_slice_with_stride(x.data, x.columns, x.rows, x.ld);
    if x.is_wide() { stored.transpose() } else { stored }
}

/// The same, for tasks that each take their own tiles with `const_cast`.
#[inline(always)]
fn wide_for_writing<'a, T: Real>(x: &'a mut Workspace<'_, T>) -> MatRef<'a, T> {
    let is_wide = x.is_wide();
    let stored = MatMut::from_column_major_slice_with_stride_mut(x.data, x.columns, x.rows, x.ld);
    let stored = faer::reborrow::IntoConst::into_const(stored);
    if is_wide { stored.transpose() } else { stored }
}

fn tile_size(side: usize) -> usize {
    side.div_ceil(side.div_ceil(LARGEST_TILE)).next_multiple_of(24)
}

/// Copies in small squares, which suits any pair of orders.
fn copy<T: Real>(mut target: MatMut<'_, T>, source: MatRef<'_, T>) {
    const SQUARE: usize = 16;
    for row in (0..source.nrows()).step_by(SQUARE) {
        let rows = SQUARE.min(source.nrows() - row);
        for column in (0..source.ncols()).step_by(SQUARE) {
            let columns = SQUARE.min(source.ncols() - column);
            let square = source.submatrix(row, column, rows, columns);
            target.rb_mut().submatrix_mut(row, column, rows, columns).copy_from(square);
        }
    }
}

/// Writes or adds `factor`·`source` to `target`.
#[inline(always)]
fn scale_into<T: Real>(target: MatMut<'_, T>, accumulate: Accum, source: MatRef<'_, T>, factor: T) {
    let pairs = faer::zip!(target, source);
    match accumulate {
        Accum::Replace => pairs.for_each(|faer::unzip!(to, from)| *to = factor * *from),
        Accum::Add => pairs.for_each(|faer::unzip!(to, from)| *to += factor * *from),
    }
}

/// `output` ← α·`left`·`right` + β·`left` + δ·`right` + γ·I, from the lower triangle.
#[inline(always)]
fn symmetric_product<T: Real>(
    output: &mut Workspace<'_, T>,
    [left, right]: [MatRef<'_, T>; 2],
    factors: [f64; 4],
    team: Team<'_>,
) {
    let (output, side) = (wide_for_writing(output), left.nrows());
    let [alpha, beta, gamma, delta] = factors.map(T::from_f64);
    let (size, depth) = (tile_size(side), if alpha == T::ZERO { 0 } else { left.ncols() });
    team.for_each(triangle::count(side.div_ceil(size)), |task| {
        let (row, column) = triangle::cell(task);
        let (rows, columns) = (chunk(row, size, side), chunk(column, size, side));
        // SAFETY: the output is borrowed exclusively, and each task has its own tile of it.
        let mut tile = unsafe { output.get(rows.clone(), columns.clone()).const_cast() };
        let mut accumulate = Accum::Replace;
        for (factor, term) in [(beta, left), (delta, right)] {
            if factor != T::ZERO {
                let term = term.get(rows.clone(), columns.clone());
                scale_into(tile.rb_mut(), accumulate, term, factor);
                accumulate = Accum::Add;
            }
        }
        let (a, b) = (left.get(rows.clone(), ..depth), right.get(..depth, columns.clone()));
        if row == column {
            let (lower, full) = (BlockStructure::TriangularLower, BlockStructure::Rectangular);
            triangular::matmul(tile.rb_mut(), lower, accumulate, a, full, b, full, alpha, Par::Seq);
            for j in 0..rows.len() {
                tile[(j, j)] += gamma;
                (0..j).for_each(|i| tile[(i, j)] = tile[(j, i)]);
            }
        } else {
            matmul(tile.rb_mut(), accumulate, a, b, alpha, Par::Seq);
            // SAFETY: the mirror image of the tile is this task's too.
            copy(unsafe { output.get(columns, rows).const_cast() }, tile.rb().transpose());
        }
    });
}

impl<T: Real> Float<'_, '_, T> {
    /// Replaces X by a matrix in this order. `fill(tile, q, x, rows, columns)` computes each tile.
    fn replace_x(
        &mut self,
        order: Order,
        fill: impl Fn(MatMut<'_, T>, MatRef<'_, T>, MatRef<'_, T>, Range<usize>, Range<usize>) + Sync,
    ) {
        let mut next = Workspace::new(take(&mut self.spare_x), self.x.shape(), order, 1);
        let (output, q, x) = (wide_for_writing(&mut next), self.slot(Slot::Q), wide(self.x));
        let (short, long) = x.shape();
        let height = tile_size(short);
        let width = (LARGEST_TILE * LARGEST_TILE / height).next_multiple_of(24);
        let down = short.div_ceil(height);
        self.team.for_each(down * long.div_ceil(width), |task| {
            let rows = chunk(task % down, height, short);
            let columns = chunk(task / down, width, long);
            // SAFETY: the output is borrowed exclusively, and each task has its own tile of it.
            let tile = unsafe { output.get(rows.clone(), columns.clone()).const_cast() };
            fill(tile, q, x, rows, columns);
        });
        self.spare_x = replace(self.x, next).data;
    }

    fn reorder(&mut self, order: Order) {
        if order != self.x.order {
            self.replace_x(order, |tile, _, x, rows, columns| copy(tile, x.get(rows, columns)));
        }
    }

    fn slot(&self, slot: Slot) -> MatRef<'_, T> {
        wide(&self.slots[slot as usize])
    }
}

impl<T: Real> Engine for Float<'_, '_, T> {
    fn gram(&mut self, scale: impl FnOnce(f64) -> f64) {
        let (x, r) = (wide(self.x), Slot::R as usize);
        symmetric_product(&mut self.slots[r], [x, x.transpose()], [1.0, 0.0, 0.0, 0.0], self.team);
        let scale = T::from_f64(scale(self.trace()));
        vectorized(
            #[inline(always)]
            || self.slots[r].data.iter_mut().for_each(move |value| *value *= scale),
        );
    }

    fn rational(&mut self, scale: impl FnOnce(f64) -> f64, rational: &Rational) -> f64 {
        self.gram(scale);
        let [r, p, q] = &mut self.slots;
        let side = r.rows;
        inverse::to_triangle(r, p.data);
        let trace = inverse::evaluate(rational, [p.data, r.data, q.data], side, self.team);
        inverse::from_triangle(p.data, q);
        trace
    }

    fn multiply(&mut self, &Product { target, left, right, alpha, beta, gamma, delta }: &Product) {
        let operands = [wide(&self.slots[left as usize]), wide(&self.slots[right as usize])];
        symmetric_product(&mut self.spare_slot, operands, [alpha, beta, gamma, delta], self.team);
        swap(&mut self.slots[target as usize].data, &mut self.spare_slot.data);
    }

    fn trace(&self) -> f64 {
        self.slot(Slot::R).diagonal().column_vector().iter().map(|value| value.cast::<f64>()).sum()
    }

    fn apply(&mut self, shift: f64) {
        self.replace_x(self.x.order, |mut tile, q, x, rows, columns| {
            let (q_rows, x_columns) = (q.get(rows.clone(), ..), x.get(.., columns.clone()));
            matmul(tile.rb_mut(), Accum::Replace, q_rows, x_columns, T::from_f64(1.0), Par::Seq);
            if shift != 0.0 {
                scale_into(tile, Accum::Add, x.get(rows, columns), T::from_f64(shift));
            }
        });
    }
}
