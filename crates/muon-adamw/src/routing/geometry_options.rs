//! Turns a weight's layout into the geometry options of a group.

use super::{Parts, WeightLayout};
use crate::error::tuple;
use crate::geometry::{Geometry, numel};
use crate::options::Options;

/// The four `muon_*` options. An [`Override`](super::Override) may leave `shape` and `transposed`
/// as `None`, for the matrices as the layer stores them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct GeometryOptions<Flag = bool> {
    /// `muon_shape`.
    pub shape: Option<Vec<usize>>,
    /// `muon_split_sizes`.
    pub split_sizes: Option<Vec<usize>>,
    /// `muon_interleaved`.
    pub interleaved: bool,
    /// `muon_transposed`.
    pub transposed: Flag,
}

/// A weight as (`leading`…, `rows`, `columns`), before its rows are cut.
struct Stored {
    leading: Vec<usize>,
    rows: usize,
    columns: usize,
}

impl Stored {
    fn new(shape: &[usize], kernel: bool, transposed: bool) -> Result<Self, String> {
        let (leading, rows, columns) = match *shape {
            [] | [_] => return Err(format!("shape {} is not a matrix", tuple(shape))),
            [rows, ref rest @ ..] if kernel => (&[][..], rows, numel(rest)),
            [ref leading @ .., rows, columns] => (leading, rows, columns),
        };
        let (rows, columns) = if transposed { (columns, rows) } else { (rows, columns) };
        Ok(Self { leading: leading.to_vec(), rows, columns })
    }

    /// Makes `count` equal blocks of the rows independent.
    fn cut(&mut self, count: usize) -> Result<(), String> {
        self.rows = divide(self.rows, count)?;
        self.leading.extend((count > 1).then_some(count));
        Ok(())
    }

    /// The `muon_shape` that a parameter of this shape needs, if any.
    fn muon_shape(self, shape: &[usize]) -> Option<Vec<usize>> {
        let is_plain = shape.len() == 2 && self.leading.is_empty();
        (!is_plain).then(|| [&self.leading[..], &[self.rows, self.columns]].concat())
    }
}

fn divide(rows: usize, by: usize) -> Result<usize, String> {
    let fits = by > 0 && rows.is_multiple_of(by);
    fits.then(|| rows / by).ok_or_else(|| format!("{rows} rows do not divide by {by}"))
}

impl GeometryOptions {
    /// `options` with these four.
    pub fn apply(&self, options: Options) -> Options {
        Options {
            muon_shape: self.shape.clone(),
            muon_split_sizes: self.split_sizes.clone(),
            muon_interleaved: self.interleaved,
            muon_transposed: self.transposed,
            ..options
        }
    }

    pub(super) fn geometry(&self, shape: &[usize]) -> Result<Geometry, String> {
        Geometry::new(shape, &self.apply(Options::default())).map_err(|error| error.to_string())
    }

    pub(super) fn of(shape: &[usize], layout: &WeightLayout) -> Result<Self, String> {
        let mut stored = Stored::new(shape, layout.kernel, layout.transposed)?;
        if layout.transposed && layout.stack != 1 {
            return Self::of_transposed_stack(stored, layout);
        }
        stored.cut(layout.stack)?;
        let split_sizes = match &layout.parts {
            Parts::Equal(count) => stored.cut(*count).map(|()| None)?,
            Parts::Sizes(sizes) | Parts::Interleaved(sizes) => Some(sizes.clone()),
        };
        let (shape, transposed) = (stored.muon_shape(shape), layout.transposed);
        let interleaved = matches!(layout.parts, Parts::Interleaved(_));
        Ok(Self { shape, split_sizes, interleaved, transposed })
    }

    /// The swap has put the blocks side by side, which is the same as taking turns by row.
    fn of_transposed_stack(stored: Stored, layout: &WeightLayout) -> Result<Self, String> {
        if layout.parts != Parts::Equal(1) {
            return Err("a transposed stack cannot also have parts".into());
        }
        let columns = divide(stored.columns, layout.stack)?;
        let matrix = [stored.rows.saturating_mul(layout.stack), columns];
        Ok(Self {
            shape: Some([&stored.leading[..], &matrix].concat()),
            split_sizes: Some(vec![1; layout.stack.min(stored.columns)]),
            interleaved: true,
            transposed: true,
        })
    }

    /// Every head alone. Parts are made of whole heads, so their order no longer matters.
    pub(super) fn by_head(self, shape: &[usize], head_dim: usize) -> Result<Self, String> {
        let geometry = self.geometry(shape)?;
        for part in &geometry.parts {
            divide(part.size, head_dim)?;
        }
        let heads = vec![geometry.total_rows() / head_dim, head_dim, geometry.columns];
        Ok(Self { shape: Some(heads), transposed: self.transposed, ..Self::default() })
    }

    pub(super) fn custom(
        shape: &[usize],
        layout: &WeightLayout,
        custom: &GeometryOptions<Option<bool>>,
    ) -> Result<Self, String> {
        let transposed = custom.transposed.unwrap_or(layout.transposed);
        let mut stored = Stored::new(shape, layout.kernel, transposed)?;
        if layout.kernel {
            stored.cut(layout.stack)?;
        }
        Ok(Self {
            shape: custom.shape.clone().or_else(|| stored.muon_shape(shape)),
            split_sizes: custom.split_sizes.clone(),
            interleaved: custom.interleaved,
            transposed,
        })
    }
}
