//! Decides which parameters are in flight together.

use crate::geometry::Geometry;
use crate::grouping::group_by;
use crate::options::{Dtype, Options};

/// The scratch limit when `ns_batch_max_bytes` is not set.
const DEFAULT_MAX_BYTES: usize = 1 << 30;

/// How much may be in flight.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// The most parameters.
    pub parameters: usize,
    /// The most scratch bytes.
    pub bytes: usize,
}

impl Limits {
    /// The limits that a group's options set.
    pub fn of(options: &Options) -> Self {
        let batch_size = options.ns_batch_size.unwrap_or(usize::MAX);
        Self {
            parameters: if options.ns_batched { batch_size } else { 1 },
            bytes: options.ns_batch_max_bytes.unwrap_or(DEFAULT_MAX_BYTES),
        }
    }

    /// The limits that satisfy both.
    pub fn tightest(self, other: Self) -> Self {
        Self {
            parameters: self.parameters.min(other.parameters),
            bytes: self.bytes.min(other.bytes),
        }
    }

    /// How many items of this size fit. One always does.
    pub fn capacity(self, bytes_each: usize) -> usize {
        (self.bytes / bytes_each.max(1)).min(self.parameters).max(1)
    }
}

/// A parameter, as a back end that stacks tensors sees it.
#[derive(Clone, Copy, Debug)]
pub struct Member {
    /// Equal for parameters that can be stacked: the same shape, type and device.
    pub kind: usize,
    /// See [`stacked_scratch_bytes`].
    pub scratch_bytes: usize,
    /// Whether it has a gradient.
    pub active: bool,
}

/// Parameters to stack.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Batch {
    /// Indices of active members, all of one kind.
    pub members: Vec<usize>,
    /// The size to pad to for a stable shape. It does not depend on which members are active.
    pub padded_size: usize,
}

/// Cuts each kind into the fewest batches within the limits, of nearly equal size.
pub fn batches(members: &[Member], limits: Limits) -> Vec<Batch> {
    let mut batches = Vec::new();
    for mut alike in group_by(0..members.len(), |&index| members[index].kind) {
        let capacity = limits.capacity(members[alike[0]].scratch_bytes);
        let padded_size = alike.len().div_ceil(alike.len().div_ceil(capacity));
        alike.retain(|&index| members[index].active);
        let chunks = alike.chunks(padded_size);
        batches.extend(chunks.map(|chunk| Batch { members: chunk.to_vec(), padded_size }));
    }
    batches
}

/// An upper bound on the scratch for one parameter in a back end that stacks tensors, with state
/// of type `state` and products in `working`.
pub fn stacked_scratch_bytes(geometry: &Geometry, state: Dtype, working: Dtype) -> usize {
    let elements = geometry.total_rows() * geometry.columns;
    let squares: usize = geometry.matrices().map(|matrix| matrix.sides().0.pow(2)).sum();
    // The direction, a reshaped copy and one temporary; two X; R, P, Q and two temporaries.
    3 * elements * state.max(working).size() + (2 * elements + 5 * squares) * working.size()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(0), ..Default::default() })]
        #[test]
        fn batches_cover_the_active_members_once_within_the_limits(
            draws in prop::collection::vec((0_usize..4, any::<bool>()), 0..40),
            parameters in 1_usize..9,
            bytes in 1_usize..200,
        ) {
            let member = |&(kind, active)| Member { kind, scratch_bytes: 10 << kind, active };
            let members: Vec<Member> = draws.iter().map(member).collect();
            let mut covered = Vec::new();
            for batch in batches(&members, Limits { parameters, bytes }) {
                let first = members[batch.members[0]];
                prop_assert!(batch.members.iter().all(|&i| members[i].kind == first.kind));
                prop_assert!(batch.members.len() <= batch.padded_size);
                prop_assert!(batch.padded_size <= parameters);
                prop_assert!(batch.padded_size == 1 || batch.padded_size * first.scratch_bytes <= bytes);
                covered.extend(batch.members);
            }
            covered.sort_unstable();
            let active: Vec<usize> = (0..members.len()).filter(|&i| members[i].active).collect();
            prop_assert_eq!(covered, active);
        }
    }
}
