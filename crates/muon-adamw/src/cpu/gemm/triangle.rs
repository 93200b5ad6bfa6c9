//! Numbers the cells of a lower triangle, row by row.

/// The cells in `rows` rows, which is also the number of the first cell of the next.
#[inline(always)]
pub(super) fn count(rows: usize) -> usize {
    rows * (rows + 1) / 2
}

/// The row and column of a cell.
pub(super) fn cell(number: usize) -> (usize, usize) {
    let row = ((8 * number + 1).isqrt() - 1) / 2;
    (row, number - count(row))
}
