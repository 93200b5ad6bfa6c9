//! The operations on 16×16 squares that an inverse is made of, as loops that vectorise.

use crate::cpu::real::Real;
use crate::options::Dtype;

pub(super) const SIDE: usize = 16;
pub(super) type Square<T> = [[T; SIDE]; SIDE];

/// How many bytes all vector registers hold, which sets the size of a tile.
#[derive(Clone, Copy)]
pub(super) struct Registers(usize);

/// Compiles `body`, which must be `#[inline(always)]`, for each vector width, and runs the widest.
#[inline(always)]
pub(super) fn with_registers<R>(body: impl FnOnce(Registers) -> R) -> R {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx512f") {
        #[target_feature(enable = "avx512f")]
        fn enabled<R>(body: impl FnOnce(Registers) -> R) -> R {
            body(Registers(32 * 64))
        }
        // SAFETY: the CPU has the instructions.
        return unsafe { enabled(body) };
    }
    crate::cpu::real::vectorized(
        #[inline(always)]
        || body(Registers(16 * 32)),
    )
}

#[inline(always)]
fn scaled<T: Real>(mut row: [T; SIDE], factor: T) -> [T; SIDE] {
    row.iter_mut().for_each(|value| *value *= factor);
    row
}

/// `row` ← `row` − `factor`·`other`, rounded once.
#[inline(always)]
fn subtract_multiple<T: Real, const N: usize>(row: &mut [T; N], factor: T, other: &[T; N]) {
    for (value, other) in row.iter_mut().zip(other) {
        *value = match T::DTYPE {
            Dtype::Float64 => {
                T::from_f64((-factor.cast::<f64>()).mul_add(other.cast(), value.cast()))
            }
            _ => T::from_f32((-factor.cast::<f32>()).mul_add(other.cast(), value.cast())),
        };
    }
}

/// `target` ← `target` − `left`ᵀ·`right`, where each operand is a column of squares.
#[inline(always)]
pub(super) fn subtract_product<T: Real>(
    Registers(bytes): Registers,
    target: &mut Square<T>,
    left: &[Square<T>],
    right: &[Square<T>],
) {
    let operands = [left.as_flattened(), right.as_flattened()];
    // The sums take half of the registers.
    match bytes / 2 / size_of::<T>() {
        _ if left.is_empty() => {}
        256 => tiles::<T, 16, 16>(target, operands),
        128 => tiles::<T, 8, 16>(target, operands),
        64 => tiles::<T, 4, 16>(target, operands),
        _ => tiles::<T, 4, 8>(target, operands),
    }
}

/// Evaluates `$body` for each row of a square. The compiler does not unroll such long loops.
macro_rules! unrolled {
    ($row:ident => $body:expr) => {
        unrolled!($row => $body, 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15)
    };
    ($row:ident => $body:expr, $($index:literal)+) => {
        $({
            let $row: usize = $index;
            $body;
        })+
    };
}

#[inline(always)]
fn tiles<T: Real, const ROWS: usize, const COLUMNS: usize>(
    target: &mut Square<T>,
    [left, right]: [&[[T; SIDE]]; 2],
) {
    for (down, rows) in target.as_chunks_mut::<ROWS>().0.iter_mut().enumerate() {
        for across in 0..SIDE / COLUMNS {
            let mut sums = [[T::ZERO; COLUMNS]; SIDE];
            unrolled!(r => if r < ROWS {
                sums[r] = rows[r].as_chunks().0[across];
            });
            for (left, right) in left.iter().zip(right) {
                let (left, right) =
                    (&left.as_chunks::<ROWS>().0[down], right.as_chunks().0[across]);
                unrolled!(r => if r < ROWS {
                    subtract_multiple(&mut sums[r], left[r], &right);
                });
            }
            unrolled!(r => if r < ROWS {
                rows[r].as_chunks_mut().0[across] = sums[r];
            });
        }
    }
}

/// The Cholesky factor L of one square.
#[repr(align(64))]
pub(super) struct Cholesky<T> {
    /// Lᵀ, of which only the part above the diagonal counts.
    upper: Square<T>,
    /// One over L's diagonal, and zero in the padding.
    reciprocals: [T; SIDE],
}

impl<T: Real> Cholesky<T> {
    /// Factors the first `rows` rows. No pivot of the exact matrix is below `least_pivot`, so
    /// one that rounding has taken there is raised, and the factorisation cannot fail.
    #[inline(always)]
    pub fn new(square: &Square<T>, rows: usize, least_pivot: T) -> Self {
        let (mut upper, mut reciprocals) = (*square, [T::ZERO; SIDE]);
        unrolled!(pivot => if pivot < rows {
            let row = upper[pivot];
            let value = if row[pivot] > least_pivot { row[pivot] } else { least_pivot };
            // The next pivot waits for this division, but not for the root.
            let multipliers = scaled(row, T::from_f64(1.0) / value);
            unrolled!(r => if r > pivot {
                subtract_multiple(&mut upper[r], row[r], &multipliers);
            });
            reciprocals[pivot] = T::from_f64(1.0) / value.root();
            upper[pivot] = scaled(row, reciprocals[pivot]);
        });
        Self { upper, reciprocals }
    }

    /// `square` ← L⁻¹·`square`, by forward substitution.
    #[inline(always)]
    pub fn solve(&self, square: &mut Square<T>) {
        let mut rows = *square;
        unrolled!(pivot => {
            let solved = scaled(rows[pivot], self.reciprocals[pivot]);
            square[pivot] = solved;
            unrolled!(r => if r > pivot {
                subtract_multiple(&mut rows[r], self.upper[pivot][r], &solved);
            });
        });
    }
}

#[cfg(test)]
mod tests {
    use std::array::from_fn;

    use super::*;

    fn every_tile_gives_the_bits_of_the_definition<T: Real>(fused: fn(T, T, T) -> T) {
        let square = |seed: usize| -> Square<T> {
            from_fn(|r| {
                from_fn(|c| T::from_f64(((seed * 256 + r * SIDE + c) as f64).powi(2).sin()))
            })
        };
        let (start, left, right) = (square(0), [square(1), square(2)], [square(3), square(4)]);
        let depth = || left.as_flattened().iter().zip(right.as_flattened());
        let expected: Square<T> = from_fn(|r| {
            from_fn(|c| depth().fold(start[r][c], |sum, (a, b)| fused(-a[r], b[c], sum)))
        });
        for registers in [Registers(32 * 64), Registers(16 * 32)] {
            let mut found = start;
            subtract_product(registers, &mut found, &left, &right);
            assert_eq!(found, expected);
        }
    }

    #[test]
    fn the_bits_do_not_depend_on_the_registers() {
        every_tile_gives_the_bits_of_the_definition(f32::mul_add);
        every_tile_gives_the_bits_of_the_definition(f64::mul_add);
    }

    #[test]
    fn a_pivot_that_is_not_positive_is_raised() {
        let mut square = [[1.0_f32; SIDE]; SIDE];
        Cholesky::new(&square, SIDE, 0.25).solve(&mut square);
        assert_eq!(square, from_fn(|r| [if r == 0 { 1.0 } else { 0.0 }; SIDE]));
    }
}
