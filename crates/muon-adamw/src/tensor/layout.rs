//! Shapes and strides: where the elements of a tensor lie.

use smallvec::SmallVec;

/// One axis of a tensor. Strides count elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Axis {
    /// The number of positions.
    pub size: usize,
    /// The distance between two neighbours.
    pub stride: usize,
}

impl Axis {
    /// The offset of the last position.
    fn reach(&self) -> usize {
        self.size.saturating_sub(1).saturating_mul(self.stride)
    }
}

/// The axes of a tensor, outermost first.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Layout(pub SmallVec<[Axis; 4]>);

impl Clone for Layout {
    #[inline(always)]
    fn clone(&self) -> Self {
        Self::from_fn(self.0.len(), |at| self.0[at])
    }
}

impl Layout {
    /// A layout from its sizes and strides.
    pub fn new(shape: &[usize], strides: &[usize]) -> Self {
        Self(shape.iter().zip(strides).map(|(&size, &stride)| Axis { size, stride }).collect())
    }

    /// A layout with `rank` axes. The usual ranks are built in registers.
    #[inline(always)]
    pub fn from_fn(rank: usize, axis: impl Fn(usize) -> Axis) -> Self {
        let unused = Axis { size: 0, stride: 0 };
        Self(match rank {
            1 => SmallVec::from_buf_and_len([axis(0), unused, unused, unused], 1),
            2 => SmallVec::from_buf_and_len([axis(0), axis(1), unused, unused], 2),
            _ => (0..rank).map(axis).collect(),
        })
    }

    /// The row-major layout of a shape.
    pub fn contiguous(shape: &[usize]) -> Self {
        let mut layout = Self::new(shape, shape);
        let mut stride = 1_usize;
        for axis in layout.0.iter_mut().rev() {
            axis.stride = stride;
            stride = stride.saturating_mul(axis.size);
        }
        layout
    }

    /// The size of each axis.
    #[inline]
    pub fn shape(&self) -> SmallVec<[usize; 4]> {
        self.0.iter().map(|axis| axis.size).collect()
    }

    /// The number of elements.
    #[inline]
    pub fn elements(&self) -> usize {
        self.0.iter().fold(1, |count, axis| count.saturating_mul(axis.size))
    }

    /// One more than the largest offset: the room that the tensor needs.
    #[inline]
    pub fn span(&self) -> usize {
        if self.elements() == 0 {
            return 0;
        }
        self.0.iter().map(Axis::reach).fold(1, usize::saturating_add)
    }

    /// Whether there are several elements, and they follow one another in row-major order.
    #[inline]
    fn is_contiguous(&self) -> bool {
        let next = |stride: usize, axis: &Axis| {
            (axis.stride == stride).then(|| stride.saturating_mul(axis.size))
        };
        self.0.iter().rev().try_fold(1, next).is_some_and(|elements| elements > 1)
    }

    /// Puts the same elements, in the same order, on the fewest axes.
    fn merge(&mut self) {
        self.0.retain(|axis| axis.size != 1);
        self.0.dedup_by(|inner, outer| {
            let is_adjacent = inner.size.checked_mul(inner.stride) == Some(outer.stride);
            if is_adjacent {
                *outer = Axis { size: outer.size.saturating_mul(inner.size), stride: inner.stride };
            }
            is_adjacent
        });
    }

    /// Whether the elements fill a stretch of memory, each once.
    pub fn is_dense(&self) -> bool {
        self.is_contiguous() || {
            let mut sorted = self.clone();
            sorted.0.sort_unstable_by_key(|axis| std::cmp::Reverse(axis.stride));
            sorted.merge();
            matches!(sorted.0[..], [] | [Axis { stride: 1, .. }])
        }
    }

    /// Whether two elements may lie at one offset, as in an expanded tensor.
    #[inline]
    pub fn may_overlap_itself(&self) -> bool {
        // An axis is safe if its stride clears everything that the smaller strides reach.
        let long = || self.0.iter().enumerate().filter(|(_, axis)| axis.size > 1);
        !self.is_contiguous()
            && self.elements() > 0
            && long().any(|(position, axis)| {
                let inner =
                    long().filter(|(at, other)| (other.stride, *at) < (axis.stride, position));
                axis.stride <= inner.map(|(_, other)| other.reach()).fold(0, usize::saturating_add)
            })
    }

    /// Regroups the axes for reading the elements in rows of `columns`, and returns how many then
    /// index the rows. `None` if rows end at varying points within an axis.
    #[inline]
    pub(crate) fn split(&mut self, columns: usize) -> Option<usize> {
        self.merge();
        let (mut row_axes, mut left) = (self.0.len(), columns);
        while left > 1 {
            let Axis { size, stride } = *self.0[..row_axes].last()?;
            if size > left && size.is_multiple_of(left) {
                self.0[row_axes - 1] = Axis { size: size / left, stride: stride * left };
                self.0.insert(row_axes, Axis { size: left, stride });
                break;
            }
            left = left.is_multiple_of(size).then(|| left / size)?;
            row_axes -= 1;
        }
        Some(row_axes)
    }
}

/// The offset of the element that comes `index`-th in the row-major order of some axes.
#[inline]
pub(crate) fn offset(axes: &[Axis], mut index: usize) -> usize {
    let Some((outermost, inner)) = axes.split_first() else { return 0 };
    let mut offset = 0;
    for axis in inner.iter().rev() {
        offset += index % axis.size * axis.stride;
        index /= axis.size;
    }
    offset + index * outermost.stride
}

#[cfg(test)]
pub(crate) mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    pub(crate) fn layouts() -> impl Strategy<Value = Layout> {
        let axis = (1_usize..5, 0_usize..13).prop_map(|(size, stride)| Axis { size, stride });
        prop::collection::vec(axis, 0..4).prop_map(|axes| Layout(axes.into()))
    }

    pub(crate) fn offsets(layout: &Layout) -> Vec<usize> {
        layout.0.iter().fold(vec![0], |outer, axis| {
            outer
                .iter()
                .flat_map(|base| (0..axis.size).map(move |i| base + i * axis.stride))
                .collect()
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(0), cases: 2000, ..Default::default() })]
        #[test]
        fn agrees_with_listing_every_offset(layout in layouts(), columns in 1_usize..13) {
            let mut listed = offsets(&layout);
            let mut regrouped = layout.clone();
            let row_axes = regrouped.split(columns);
            for (index, &expected) in listed.iter().enumerate() {
                prop_assert_eq!(offset(&regrouped.0, index), expected);
                if let Some((rows, inner)) = row_axes.map(|count| regrouped.0.split_at(count)) {
                    prop_assert_eq!(offset(rows, index / columns) + offset(inner, index % columns), expected);
                }
            }
            listed.sort_unstable();
            prop_assert_eq!(layout.span(), listed[listed.len() - 1] + 1);
            prop_assert_eq!(layout.is_dense(), listed.iter().copied().eq(0..listed.len()));
            prop_assert!(layout.may_overlap_itself() || listed.windows(2).all(|pair| pair[0] != pair[1]));
        }
    }
}
