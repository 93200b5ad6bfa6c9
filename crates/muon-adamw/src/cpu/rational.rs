//! The rational methods' Q on the host, for frameworks that have products but no factorisation.

use super::gemm::{Workspace, inverse};
use super::parallel::{self, Team, Threads};
use crate::cpu::access::Order;
use crate::recipe::Rational;
use crate::{Error, Result, memory};

/// Replaces each R in `grams`, a contiguous stack of Gram matrices of this side, by the function's
/// Q. The matrices that they came from must have a norm of at most 1.
pub fn rational_of_grams(
    rational: &Rational,
    grams: &mut [f64],
    side: usize,
    threads: &dyn Threads,
) -> Result<()> {
    let Some(size) =
        side.checked_mul(side).filter(|&size| size > 0 && grams.len().is_multiple_of(size))
    else {
        let count = grams.len();
        return Err(Error::Tensor(format!(
            "{count} numbers are no stack of matrices of side {side}"
        )));
    };
    let (mut grams, len) = (memory::collect(grams.chunks_mut(size))?, inverse::triangle_len(side));
    let in_flight = threads.count().clamp(1, grams.len().max(1));
    let mut scratch = memory::collect(std::iter::repeat_n(0.0, in_flight * 3 * len))?;
    let work = |data: &mut &mut [f64], scratch: &mut &mut [f64], team: Team<'_>| {
        let mut matrix =
            Workspace { data, order: Order::RowMajor, rows: side, columns: side, ld: side };
        let (triangle, rest) = scratch.split_at_mut(len);
        let (copy, factors) = rest.split_at_mut(len);
        inverse::to_triangle(&matrix, triangle);
        inverse::evaluate(rational, [triangle, copy, factors], side, team);
        inverse::from_triangle(triangle, &mut matrix);
    };
    let cost = |_: &&mut [f64]| 4.0 * (side as f64).powi(3);
    parallel::for_each(threads, &mut grams, cost, scratch.chunks_mut(3 * len), work);
    Ok(())
}
