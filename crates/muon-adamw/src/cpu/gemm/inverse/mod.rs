//! Rational functions of a Gram matrix, in place on a lower triangle of 16×16 squares.
//!
//! Each element is one chain of fused multiply-adds whose order follows from the side alone. So the
//! bits depend on neither the threads nor the vector width.

mod kernels;
mod sweep;

use self::kernels::{SIDE, Square};
use super::{Workspace, triangle};
use crate::cpu::parallel::{Team, chunk};
use crate::cpu::real::{Real, vectorized};
use crate::cpu::scratch::Buffer;
use crate::recipe::{Fraction, Rational};

/// The padding that a side needs.
pub(super) const PADDING: usize = SIDE;

/// The elements of the triangle of a matrix of this side.
pub(in crate::cpu) fn triangle_len(side: usize) -> usize {
    triangle::count(side.div_ceil(SIDE)) * SIDE * SIDE
}

/// Where an element lies in a triangle. Squares on the diagonal hold both of their halves.
#[inline(always)]
fn position(row: usize, column: usize) -> usize {
    (triangle::count(row / SIDE) + column / SIDE) * SIDE * SIDE + row % SIDE * SIDE + column % SIDE
}

/// Copies a whole symmetric matrix into a triangle.
pub(in crate::cpu) fn to_triangle<T: Real>(matrix: &Workspace<'_, T>, triangle: &mut [T]) {
    triangle[..triangle_len(matrix.rows)].fill(T::ZERO);
    for (row, values) in matrix.data.chunks(matrix.ld).take(matrix.rows).enumerate() {
        for (square, values) in
            values[..matrix.columns].chunks(SIDE).take(row / SIDE + 1).enumerate()
        {
            triangle[position(row, square * SIDE)..][..values.len()].copy_from_slice(values);
        }
    }
}

/// The reverse of [`to_triangle`].
pub(in crate::cpu) fn from_triangle<T: Real>(triangle: &[T], matrix: &mut Workspace<'_, T>) {
    for (row, values) in matrix.data.chunks_mut(matrix.ld).take(matrix.rows).enumerate() {
        for (column, value) in values[..matrix.columns].iter_mut().enumerate() {
            *value = triangle[position(row.max(column), row.min(column))];
        }
    }
}

/// Replaces R, which is padded with zeros, by the function's Q, and returns the trace of QR. The
/// other two triangles are scratch.
pub(in crate::cpu) fn evaluate<T: Real>(
    rational: &Rational,
    triangles: [&mut [T]; 3],
    side: usize,
    team: Team<'_>,
) -> f64 {
    let [matrix, copy, factors] = triangles.map(|all| &mut all[..triangle_len(side)]);
    let diagonal = || (0..side).map(|at| position(at, at));
    let trace = |matrix: &[T]| diagonal().map(|at| matrix[at].cast::<f64>()).sum::<f64>();
    let mut trace_with_gram = rational.constant * trace(matrix);
    let mut invert = |matrix: &mut [T], &Fraction { weight, shift }: &Fraction| {
        diagonal().for_each(|at| matrix[at] += T::from_f64(shift));
        sweep::negated_inverse(squares(matrix), squares(factors), side, T::from_f64(shift), team);
        // (R + gI)⁻¹R = I − g(R + gI)⁻¹
        trace_with_gram += weight * (side as f64 + shift * trace(matrix));
        T::from_f64(-weight)
    };
    match rational.fractions {
        [only] => {
            let factor = invert(matrix, only);
            update(matrix, copy, team, move |value, _| *value *= factor);
        }
        [first, second] => {
            update(matrix, copy, team, |value, copy| *copy = *value);
            let [first, second] = [invert(matrix, first), invert(copy, second)];
            update(matrix, copy, team, move |value, copy| *value = first * *value + second * *copy);
        }
        _ => unreachable!("a rational function has one or two fractions"),
    }
    diagonal().for_each(|at| matrix[at] += T::from_f64(rational.constant));
    trace_with_gram
}

fn squares<T: Real>(triangle: &mut [T]) -> Buffer<'_, Square<T>> {
    Buffer::new(bytemuck::cast_slice_mut(triangle))
}

/// Calls `change` on each pair of elements of two triangles.
fn update<T: Real>(
    first: &mut [T],
    second: &mut [T],
    team: Team<'_>,
    change: impl Fn(&mut T, &mut T) + Sync + Copy,
) {
    const ELEMENTS_PER_TASK: usize = 1 << 15;
    let (count, buffers) = (first.len(), [Buffer::new(first), Buffer::new(second)]);
    team.for_each(count.div_ceil(ELEMENTS_PER_TASK), |task| {
        let range = chunk(task, ELEMENTS_PER_TASK, count);
        // SAFETY: each task has its own range.
        let [first, second] = buffers.map(|buffer| unsafe { buffer.get_mut(range.clone()) });
        vectorized(
            #[inline(always)]
            move || first.iter_mut().zip(second).for_each(|(first, second)| change(first, second)),
        );
    });
}
