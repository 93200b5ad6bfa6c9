//! The floating-point engine, on faer's products.
//!
//! Products are cut into tiles by their shape alone, so the bits do not depend on the threads.

use std::ops::Range;

use faer::linalg::matmul::matmul;
use faer::linalg::matmul::triangular::{self, BlockStructure};
use faer::reborrow::{Reborrow, ReborrowMut};
use faer::{Accum, MatMut, MatRef, Par};

use super::engine::{Engine, Iteration};
use super::lines::Orientation;
use super::plane::{Extent, Plane, span};
use super::real::{Real, vectorized};
use super::scratch::{Buffer, bytes_for};
use super::team::Team;
use crate::geometry::Matrix;
use crate::recipe::{Precision, Product, Shortcut, Slot};

const LARGEST_TILE: usize = 384;

/// A matrix in scratch memory, from which tasks take disjoint tiles.
#[derive(Clone, Copy)]
struct Tiled<'a, T> {
    data: Buffer<'a, T>,
    shape: [usize; 2],
    strides: [usize; 2],
}

impl<'a, T: Real> Tiled<'a, T> {
    /// The plane with its short side as rows.
    fn of_plane(Plane { data, extent }: Plane<'a, T>) -> Self {
        let lines =
            Self { data, shape: [extent.lines, extent.length], strides: [extent.stride, 1] };
        if extent.wide { lines } else { lines.transposed() }
    }

    fn transposed(mut self) -> Self {
        self.shape.reverse();
        self.strides.reverse();
        self
    }

    /// # Safety
    /// Nothing else may touch the tile while the result lives.
    unsafe fn tile(self, rows: Range<usize>, columns: Range<usize>) -> MatMut<'a, T> {
        let [down, across] = self.strides;
        let first = rows.start * down + columns.start * across;
        let last = (rows.end - 1) * down + (columns.end - 1) * across;
        let (start, down, across) = (self.data.at(first..last + 1), down as isize, across as isize);
        // SAFETY: `at` checked the bounds, and the caller rules out other users.
        unsafe { MatMut::from_raw_parts_mut(start, rows.len(), columns.len(), down, across) }
    }

    /// # Safety
    /// Nothing may write to the matrix while the result lives.
    unsafe fn whole(self) -> MatRef<'a, T> {
        // SAFETY: the caller rules out writers, and the tile is only read.
        unsafe {
            faer::reborrow::IntoConst::into_const(self.tile(0..self.shape[0], 0..self.shape[1]))
        }
    }
}

struct Float<'a, 'b, T> {
    x: Plane<'a, T>,
    spare_x: Buffer<'a, T>,
    slots: [Tiled<'a, T>; 3],
    spare_slot: Tiled<'a, T>,
    team: Team<'b>,
}

fn slot_stride(side: usize) -> usize {
    if side.is_multiple_of(128) { side + 16 } else { side }
}

/// The scratch that [`orthogonalize`] needs beside the plane.
pub(super) fn scratch_bytes<T: Real>(matrix: Matrix) -> usize {
    let side = matrix.sides().0;
    bytes_for::<T>(Extent::most_elements(matrix, 1)) + 4 * bytes_for::<T>(side * slot_stride(side))
}

/// The scratch that [`orthogonalize_copy`] needs beside the plane.
pub(super) fn copy_scratch_bytes<T: Real>(matrix: Matrix) -> usize {
    bytes_for::<T>(Extent::most_elements(matrix, 1)) + scratch_bytes::<T>(matrix)
}

/// Takes the runs of `T`'s precision, and returns the plane that holds the result. The products
/// are always done in `orientation`, because their rounding could depend on it.
pub(super) fn orthogonalize<'a, T: Real>(
    matrix: Matrix,
    plane: Plane<'a, T>,
    orientation: Orientation,
    iteration: &mut Iteration<'_>,
    mut scratch: &'a mut [u8],
    team: Team<'_>,
) -> Plane<'a, T> {
    let side = matrix.sides().0;
    let spare_x = Buffer::carve(&mut scratch, Extent::most_elements(matrix, 1));
    let [r, p, q, spare_slot] = std::array::from_fn(|_| {
        let data = Buffer::carve(&mut scratch, side * slot_stride(side));
        Tiled { data, shape: [side; 2], strides: [1, slot_stride(side)] }
    });
    let mut engine = Float { x: plane, spare_x, slots: [r, p, q], spare_slot, team };
    engine.turn(Extent::new(matrix, orientation, 1));
    let is_double = size_of::<T>() == size_of::<f64>();
    iteration.advance(&mut engine, if is_double { Precision::Float64 } else { Precision::Float32 });
    engine.turn(plane.extent);
    engine.x
}

/// As [`orthogonalize`], for early runs on a plane that is laid out for a later engine. The
/// result returns to that plane.
pub(super) fn orthogonalize_copy<T: Real>(
    matrix: Matrix,
    plane: Plane<'_, f32>,
    orientation: Orientation,
    iteration: &mut Iteration<'_>,
    mut scratch: &mut [u8],
    team: Team<'_>,
) {
    let data = Buffer::<T>::carve(&mut scratch, Extent::most_elements(matrix, 1));
    let copy = Plane { data, extent: Extent::new(matrix, plane.extent.orientation, 1) };
    convert(copy, plane, team);
    convert(plane, orthogonalize(matrix, copy, orientation, iteration, scratch, team), team);
}

/// Copies between two planes of one orientation.
fn convert<T: Real, S: Real>(target: Plane<'_, T>, source: Plane<'_, S>, team: Team<'_>) {
    const LINES_PER_TASK: usize = 32;
    let Extent { lines, length, .. } = source.extent;
    team.for_each(lines.div_ceil(LINES_PER_TASK), |task| {
        for line in span(task, LINES_PER_TASK, lines) {
            // SAFETY: each task has its own lines of both planes.
            let (to, from) =
                unsafe { (target.line(line, 0..length), source.line(line, 0..length)) };
            to.iter_mut().zip(from).for_each(|(to, from)| *to = from.cast());
        }
    });
}

fn tile_size(side: usize) -> usize {
    side.div_ceil(side.div_ceil(LARGEST_TILE)).next_multiple_of(24)
}

/// Copies in small squares, which suits any pair of orientations.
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
fn scale_into<T: Real>(target: MatMut<'_, T>, accumulate: Accum, source: MatRef<'_, T>, factor: T) {
    let pairs = faer::zip!(target, source);
    match accumulate {
        Accum::Replace => pairs.for_each(|faer::unzip!(to, from)| *to = factor * *from),
        Accum::Add => pairs.for_each(|faer::unzip!(to, from)| *to += factor * *from),
    }
}

impl<T: Real> Float<'_, '_, T> {
    /// Replaces X by a plane of this extent. `fill(tile, rows, columns)` computes each tile.
    fn replace_x(
        &mut self,
        extent: Extent,
        fill: impl Fn(MatMut<'_, T>, Range<usize>, Range<usize>) + Sync,
    ) {
        let data = std::mem::replace(&mut self.spare_x, self.x.data);
        self.x = Plane { data, extent };
        let target = Tiled::of_plane(self.x);
        let [short, long] = target.shape;
        let height = tile_size(short);
        let width = (LARGEST_TILE * LARGEST_TILE / height).next_multiple_of(24);
        let down = short.div_ceil(height);
        self.team.for_each(down * long.div_ceil(width), |task| {
            let (rows, columns) =
                (span(task % down, height, short), span(task / down, width, long));
            // SAFETY: each task has its own tile.
            fill(unsafe { target.tile(rows.clone(), columns.clone()) }, rows, columns);
        });
    }

    fn turn(&mut self, extent: Extent) {
        if extent.orientation != self.x.extent.orientation {
            // SAFETY: `replace_x` writes to the other buffer.
            let x = unsafe { Tiled::of_plane(self.x).whole() };
            self.replace_x(extent, |tile, rows, columns| copy(tile, x.get(rows, columns)));
        }
    }

    /// `target` ← α·`left`·`right` + β·`left` + δ·`right` + γ·I, from the lower triangle.
    fn symmetric_product(
        &mut self,
        target: Slot,
        left: MatRef<'_, T>,
        right: MatRef<'_, T>,
        factors: [f64; 4],
    ) {
        let (output, side) = (self.spare_slot, left.nrows());
        let [alpha, beta, gamma, delta] = factors.map(T::from_f64);
        let size = tile_size(side);
        self.team.for_each(super::triangle::count(side.div_ceil(size)), |task| {
            let (row, column) = super::triangle::cell(task);
            let (rows, columns) = (span(row, size, side), span(column, size, side));
            // SAFETY: each task has its own tile and its mirror image, in the spare slot.
            let mut tile = unsafe { output.tile(rows.clone(), columns.clone()) };
            let mut accumulate = Accum::Replace;
            for (factor, term) in [(beta, left), (delta, right)] {
                if factor != T::ZERO {
                    let term = term.get(rows.clone(), columns.clone());
                    scale_into(tile.rb_mut(), accumulate, term, factor);
                    accumulate = Accum::Add;
                }
            }
            let (left, right) = (left.get(rows.clone(), ..), right.get(.., columns.clone()));
            if row == column {
                let (lower, full) = (BlockStructure::TriangularLower, BlockStructure::Rectangular);
                triangular::matmul(
                    tile.rb_mut(),
                    lower,
                    accumulate,
                    left,
                    full,
                    right,
                    full,
                    alpha,
                    Par::Seq,
                );
                for j in 0..rows.len() {
                    tile[(j, j)] += gamma;
                    (0..j).for_each(|i| tile[(i, j)] = tile[(j, i)]);
                }
            } else {
                matmul(tile.rb_mut(), accumulate, left, right, alpha, Par::Seq);
                // SAFETY: as above.
                copy(unsafe { output.tile(columns, rows) }, tile.rb().transpose());
            }
        });
        std::mem::swap(&mut self.slots[target as usize], &mut self.spare_slot);
    }
}

impl<T: Real> Engine for Float<'_, '_, T> {
    fn gram(&mut self, scale: impl FnOnce(f64) -> f64) {
        // SAFETY: the product writes to the spare slot.
        let x = unsafe { Tiled::of_plane(self.x).whole() };
        self.symmetric_product(Slot::R, x, x.transpose(), [1.0, 0.0, 0.0, 0.0]);
        let (r, scale) = (self.slots[Slot::R as usize], T::from_f64(scale(self.trace())));
        // SAFETY: no task is running.
        let values = unsafe { r.data.get_mut(0..r.shape[1] * r.strides[1]) };
        vectorized(
            #[inline(always)]
            || values.iter_mut().for_each(|value| *value *= scale),
        );
    }

    fn multiply(&mut self, product: &Product) {
        // SAFETY: the product writes to the spare slot.
        let [left, right] =
            [product.left, product.right].map(|slot| unsafe { self.slots[slot as usize].whole() });
        self.symmetric_product(
            product.target,
            left,
            right,
            [product.alpha, product.beta, product.gamma, product.delta],
        );
    }

    fn trace(&self) -> f64 {
        // SAFETY: no task is running.
        let r = unsafe { self.slots[Slot::R as usize].whole() };
        r.diagonal().column_vector().iter().map(|value| value.cast::<f64>()).sum()
    }

    fn has_parallel_rows(&self) -> bool {
        // SAFETY: no task is running.
        let r = unsafe { self.slots[Slot::R as usize].whole() };
        let at = |i, j| r[(i, j)].cast::<f32>();
        let are_parallel = |i, j| at(i, j).powi(2) > Shortcut::PARALLEL * at(i, i) * at(j, j);
        (0..r.nrows()).any(|i| (0..i).any(|j| are_parallel(i, j)))
    }

    fn apply(&mut self, shift: f64) {
        // SAFETY: `replace_x` writes to the other buffer.
        let (q, x) =
            unsafe { (self.slots[Slot::Q as usize].whole(), Tiled::of_plane(self.x).whole()) };
        self.replace_x(self.x.extent, |mut tile, rows, columns| {
            let (q_rows, x_columns) = (q.get(rows.clone(), ..), x.get(.., columns.clone()));
            matmul(tile.rb_mut(), Accum::Replace, q_rows, x_columns, T::from_f64(1.0), Par::Seq);
            if shift != 0.0 {
                scale_into(tile, Accum::Add, x.get(rows, columns), T::from_f64(shift));
            }
        });
    }
}
