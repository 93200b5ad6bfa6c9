//! Cuts a parameter into independent matrices.

use smallvec::SmallVec;

use crate::error::tuple;
use crate::options::Options;
use crate::{Error, Result};

/// How a parameter is viewed: as (`count`, `repeats`, `period`, `columns`), after a swap of its
/// last two axes if it is `transposed`. Each [`Part`] takes some of the `period` rows from every
/// repeat, and so gives `count` independent matrices.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Geometry {
    /// Whether the last two axes of the storage are swapped first.
    pub transposed: bool,
    /// The product of the view's leading axes.
    pub count: usize,
    /// How often the split pattern repeats down the rows: 1 unless it is interleaved.
    pub repeats: usize,
    /// The rows in one repeat of the split pattern.
    pub period: usize,
    /// The columns (inputs) of every matrix.
    pub columns: usize,
    /// The blocks of the split pattern.
    pub parts: SmallVec<[Part; 3]>,
}

/// One block of the split pattern.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Part {
    /// Its first row within the period.
    pub start: usize,
    /// Its rows within the period.
    pub size: usize,
}

/// One independent matrix: some rows of the parameter viewed as (everything, `columns`).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Matrix {
    /// Outputs.
    pub rows: usize,
    /// Inputs.
    pub columns: usize,
    /// Its place among [`Geometry::matrices`].
    pub index: usize,
    first_row: usize,
    run: usize,
    period: usize,
}

impl Matrix {
    /// A matrix that is all of its tensor.
    pub(crate) fn whole(rows: usize, columns: usize) -> Self {
        Self { rows, columns, index: 0, first_row: 0, run: rows, period: rows }
    }

    /// One row of a tensor.
    pub(crate) fn row(row: usize, columns: usize) -> Self {
        Self { first_row: row, ..Self::whole(1, columns) }
    }

    /// Where this matrix's row `row` lies among all rows of the parameter.
    #[inline]
    pub fn parameter_row(&self, row: usize) -> usize {
        if self.is_consecutive() {
            self.first_row + row
        } else {
            self.first_row + row / self.run * self.period + row % self.run
        }
    }

    /// Whether its rows follow one another in the parameter.
    #[inline]
    pub fn is_consecutive(&self) -> bool {
        self.run == self.rows
    }

    /// The smaller and the larger side.
    pub fn sides(&self) -> (usize, usize) {
        (self.rows.min(self.columns), self.rows.max(self.columns))
    }
}

/// The number of elements in a shape, or `usize::MAX` if that is larger.
pub(crate) fn numel(shape: &[usize]) -> usize {
    shape.iter().fold(1, |count, &size| count.saturating_mul(size))
}

fn checked_numel(shape: &[usize]) -> Option<usize> {
    shape.iter().try_fold(1_usize, |count, &size| count.checked_mul(size))
}

impl Geometry {
    /// The geometry that the `muon_*` options give a parameter of this shape.
    pub fn new(shape: &[usize], options: &Options) -> Result<Self> {
        let refuse = |problem| Err(Error::Geometry(format!("shape {} {problem}", tuple(shape))));
        let Some(elements @ 1..) = checked_numel(shape) else {
            return refuse("is empty, so Muon cannot update it; use algorithm='adamw'".into());
        };
        let view = match (shape, &options.muon_shape) {
            ([] | [_], _) => {
                return refuse("is not a matrix, which Muon needs; use algorithm='adamw'".into());
            }
            (_, Some(view)) => view.as_slice(),
            (&[inputs, outputs], None) if options.muon_transposed => &[outputs, inputs],
            ([_, _], None) => shape,
            (_, None) => {
                return refuse(format!(
                    "has more than two axes; say which matrices it holds: muon_shape={} for one \
                     matrix (a convolution), or muon_shape={} for a stack (experts)",
                    tuple(&[shape[0], elements / shape[0]]),
                    tuple(shape)
                ));
            }
        };
        let (&[.., rows, columns], true) = (view, checked_numel(view) == Some(elements)) else {
            return refuse(format!(
                "has {elements} elements, which muon_shape={} does not; give a view of the same \
                 elements, and put parameters of other sizes in other groups",
                tuple(view)
            ));
        };

        let whole = [rows];
        let sizes = options.muon_split_sizes.as_deref().unwrap_or(&whole);
        let period = sizes.iter().fold(0_usize, |sum, &size| sum.saturating_add(size));
        let (fits, demand) = match options.muon_interleaved {
            true => (rows.is_multiple_of(period), "a divisor of "),
            false => (rows == period, ""),
        };
        if !fits || sizes.contains(&0) {
            return refuse(format!(
                "has matrices of {rows} rows, but muon_split_sizes={} sums to {period}; give \
                 positive sizes that sum to {demand}{rows}",
                tuple(sizes)
            ));
        }
        let parts = sizes.iter().scan(0, |end, &size| {
            *end += size;
            Some(Part { start: *end - size, size })
        });
        Ok(Self {
            transposed: options.muon_transposed,
            count: elements / (rows * columns),
            repeats: rows / period,
            period,
            columns,
            parts: parts.collect(),
        })
    }

    /// The rows of all matrices together.
    pub fn total_rows(&self) -> usize {
        self.count * self.repeats * self.period
    }

    /// The number of independent matrices.
    pub fn matrix_count(&self) -> usize {
        self.count * self.parts.len()
    }

    /// Every independent matrix, in the order of their first rows.
    pub fn matrices(&self) -> impl Iterator<Item = Matrix> + '_ {
        (0..self.count).flat_map(move |index| {
            self.parts.iter().enumerate().map(move |(at, part)| Matrix {
                rows: self.repeats * part.size,
                columns: self.columns,
                index: index * self.parts.len() + at,
                first_row: index * self.repeats * self.period + part.start,
                run: part.size,
                period: self.period,
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rows_of(shape: &[usize], options: &Options) -> Vec<Vec<usize>> {
        let geometry = Geometry::new(shape, options).unwrap();
        let rows = |matrix: Matrix| (0..matrix.rows).map(|r| matrix.parameter_row(r)).collect();
        geometry.matrices().map(rows).collect()
    }

    #[test]
    fn splits_cut_every_matrix_of_a_stack() {
        let options = Options {
            muon_shape: Some(vec![2, 3, 5]),
            muon_split_sizes: Some(vec![2, 1]),
            ..Options::default()
        };
        assert_eq!(rows_of(&[6, 5], &options), [vec![0, 1], vec![2], vec![3, 4], vec![5]]);
    }

    #[test]
    fn interleaved_blocks_are_joined() {
        let options = Options {
            muon_split_sizes: Some(vec![2, 1]),
            muon_interleaved: true,
            muon_transposed: true,
            ..Options::default()
        };
        assert_eq!(rows_of(&[5, 6], &options), [vec![0, 1, 3, 4], vec![2, 5]]);
    }

    #[test]
    fn a_view_whose_size_wraps_around_is_refused() {
        let view = vec![(usize::MAX >> 1) + 3, 2];
        let options = Options { muon_shape: Some(view), ..Options::default() };
        assert!(matches!(Geometry::new(&[2, 2], &options), Err(Error::Geometry(_))));
    }
}
