//! Numbers the cells of a lower triangle.

/// The cells in `rows` rows, which is also the number of the first cell of the next.
#[inline(always)]
pub(super) fn count(rows: usize) -> usize {
    rows * (rows + 1) / 2
}

/// The row and column of a task. Cells on the diagonal are half the work, so they come last.
pub(super) fn largest_first(task: usize, rows: usize) -> (usize, usize) {
    match task.checked_sub(count(rows - 1)) {
        Some(diagonal) => (diagonal, diagonal),
        None => {
            let row = ((8 * task + 1).isqrt() - 1) / 2;
            (row + 1, task - count(row))
        }
    }
}
