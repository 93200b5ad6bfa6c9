//! Which elements of a parameter each rank holds.

use std::ops::Range;

/// What one axis of a device mesh does to a tensor, as DTensor's placement of this name. They apply
/// in order, each to what the ones before left, and follow `torch.chunk`: the last parts may be
/// short or empty.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shard {
    /// The axis of the tensor that is sharded.
    pub axis: usize,
    /// The size of the mesh axis.
    pub parts: usize,
    /// The axis is first divided into this many chunks, and a rank takes its part of each.
    pub split_factor: usize,
}

/// Ascending ranges along one axis, none empty and no two adjacent.
type Ranges = Vec<Range<usize>>;

/// A box of elements that one rank holds.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Block {
    /// Where it lies in the rank's shard.
    pub local: Vec<Range<usize>>,
    /// Where it lies in the slice of the parameter that was asked about.
    pub within: Vec<Range<usize>>,
}

/// A parameter's spread over the ranks of a group.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sharding {
    /// The shape of the whole parameter.
    pub shape: Vec<usize>,
    /// Whether every rank holds everything.
    pub is_replicated: bool,
    /// For each rank and axis.
    runs: Vec<Vec<Ranges>>,
}

fn length(runs: &Ranges) -> usize {
    runs.iter().map(Range::len).sum()
}

fn chunk(whole: Range<usize>, parts: usize, part: usize) -> Range<usize> {
    let size = whole.len().div_ceil(parts);
    let edge = |part: usize| (whole.start + part * size).min(whole.end);
    edge(part)..edge(part + 1)
}

/// Each run with its position in the shard, where the runs lie end to end.
fn placed(runs: &Ranges) -> impl Iterator<Item = (usize, &Range<usize>)> {
    runs.iter().scan(0, |end, run| {
        *end += run.len();
        Some((*end - run.len(), run))
    })
}

impl Shard {
    fn apply(self, runs: &Ranges, part: usize) -> Ranges {
        let mut kept = Ranges::new();
        for split in 0..self.split_factor {
            let taken = chunk(chunk(0..length(runs), self.split_factor, split), self.parts, part);
            for (position, run) in placed(runs) {
                let edge = |at: usize| run.start + at.saturating_sub(position).min(run.len());
                let piece = edge(taken.start)..edge(taken.end);
                match kept.last_mut() {
                    _ if piece.is_empty() => {}
                    Some(last) if last.end == piece.start => last.end = piece.end,
                    _ => kept.push(piece),
                }
            }
        }
        kept
    }
}

impl Sharding {
    /// `mesh_indices` gives each rank's place in the mesh that the placements span, in
    /// row-major order. Without placements, every rank holds everything.
    ///
    /// # Panics
    /// If a placement has no parts, or an axis that the shape lacks.
    pub fn new(shape: &[usize], placements: &[Shard], mesh_indices: &[usize]) -> Self {
        let held = |&mesh_index: &usize| {
            let mut runs: Vec<Ranges> =
                shape.iter().map(|&size| std::iter::once(0..size).collect()).collect();
            let mut stride: usize = placements.iter().map(|shard| shard.parts).product();
            for shard in placements {
                stride /= shard.parts;
                runs[shard.axis] =
                    shard.apply(&runs[shard.axis], mesh_index / stride % shard.parts);
            }
            runs
        };
        let runs = mesh_indices.iter().map(held).collect();
        Self { shape: shape.to_vec(), runs, is_replicated: placements.is_empty() }
    }

    /// The size of the group.
    pub fn ranks(&self) -> usize {
        self.runs.len()
    }

    /// The shape of one rank's shard.
    pub fn local_shape(&self, rank: usize) -> Vec<usize> {
        self.runs[rank].iter().map(length).collect()
    }

    /// The row-major index, in the whole parameter, of a rank's first element.
    pub fn first_index(&self, rank: usize) -> usize {
        self.index_of(self.runs[rank].iter().map(|runs| runs.first().map_or(0, |run| run.start)))
    }

    /// The row-major index of the element with these coordinates.
    pub fn index_of(&self, coordinates: impl Iterator<Item = usize>) -> usize {
        coordinates.zip(&self.shape).fold(0, |index, (at, size)| index * size + at)
    }

    /// The ranges along `axis` that a rank holds, and its elements at each index of them.
    pub(super) fn along(&self, rank: usize, axis: usize) -> (&[Range<usize>], usize) {
        let others = self.runs[rank].iter().enumerate().filter(|&(other, _)| other != axis);
        (&self.runs[rank][axis], others.map(|(_, runs)| length(runs)).product())
    }

    /// What a rank holds of the slice `range` along `axis`.
    pub fn blocks(&self, rank: usize, axis: usize, range: &Range<usize>) -> Vec<Block> {
        let mut blocks = vec![Block::default()];
        for (index, runs) in self.runs[rank].iter().enumerate() {
            let wanted = if index == axis { range.clone() } else { 0..self.shape[index] };
            let mut longer = Vec::new();
            for (position, run) in placed(runs) {
                let (start, end) = (run.start.max(wanted.start), run.end.min(wanted.end));
                for mut block in blocks.iter().filter(|_| start < end).cloned() {
                    block.local.push(position + start - run.start..position + end - run.start);
                    block.within.push(start - wanted.start..end - wanted.start);
                    longer.push(block);
                }
            }
            blocks = longer;
        }
        blocks
    }
}
