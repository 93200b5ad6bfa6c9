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

#[inline(always)]
pub(super) fn transposed<T: Real>(square: &Square<T>) -> Square<T> {
    let mut result = [[T::ZERO; SIDE]; SIDE];
    for (at, row) in square.iter().enumerate() {
        unrolled!(column => result[column][at] = row[column]);
    }
    result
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
        for pivot in 0..rows.min(SIDE) {
            let (mut row, value) = (upper[pivot], upper[pivot][pivot]);
            let value = if value > least_pivot { value } else { least_pivot };
            reciprocals[pivot] = T::from_f64(1.0) / value.root();
            row.iter_mut().for_each(|value| *value *= reciprocals[pivot]);
            upper[pivot] = row;
            for r in pivot + 1..rows.min(SIDE) {
                let multiplier = upper[pivot][r];
                subtract_multiple(&mut upper[r], multiplier, &row);
            }
        }
        Self { upper, reciprocals }
    }

    /// `square` ← L⁻¹·`square`, by forward substitution.
    #[inline(always)]
    pub fn solve(&self, square: &mut Square<T>) {
        let mut rows = *square;
        unrolled!(pivot => {
            let mut solved = rows[pivot];
            solved.iter_mut().for_each(|value| *value *= self.reciprocals[pivot]);
            square[pivot] = solved;
            unrolled!(r => if r > pivot {
                subtract_multiple(&mut rows[r], self.upper[pivot][r], &solved);
            });
        });
    }
}
