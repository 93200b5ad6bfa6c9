//! Finds tensors that share memory. Interleaved slices of one buffer do not.

use smallvec::SmallVec;

use super::Layout;
use crate::{Result, memory};

/// Slices of one buffer are told apart in a few probes. Past this many, overlap is assumed.
const MOST_PROBES: usize = 100_000;

/// The memory of one tensor.
#[derive(Clone, Copy, Debug)]
pub struct Region<'a> {
    /// The address of its first element.
    pub address: usize,
    /// Bytes per element.
    pub element_size: usize,
    /// Where its elements lie.
    pub layout: &'a Layout,
    /// Tensors that are only read may share memory with each other.
    pub written: bool,
}

/// The indices of two regions that share a byte, of which at least one is written.
pub fn find(regions: &[Region<'_>]) -> Result<Option<(usize, usize)>> {
    let span = |(index, region): (usize, &Region<'_>)| {
        let bytes = region.layout.span().saturating_mul(region.element_size);
        (bytes > 0).then_some((region.address, region.address.saturating_add(bytes), index))
    };
    let mut spans = memory::with_capacity(regions.len())?;
    spans.extend(regions.iter().enumerate().filter_map(span));
    spans.sort_unstable_by_key(|&(start, ..)| start);
    // Regions that are only read never meet, so one gradient for all parameters costs linear time.
    let written = memory::collect(spans.iter().copied().filter(|span| regions[span.2].written))?;
    let mut passed = 0;
    Ok(spans.iter().enumerate().find_map(|(position, &(_, end, first))| {
        passed += usize::from(regions[first].written);
        let later =
            if regions[first].written { &spans[position + 1..] } else { &written[passed..] };
        let reached = later.iter().take_while(|(start, ..)| *start < end);
        reached
            .map(|&(.., second)| (first.min(second), first.max(second)))
            .find(|&(a, b)| share_a_byte(&regions[a], &regions[b]))
    }))
}

/// `stride`·k for any k in `least..=most`.
struct Term {
    stride: i128,
    least: i128,
    most: i128,
}

/// Solves first.address + Σ stride·i = second.address + Σ stride·j over the bytes of both.
fn share_a_byte(first: &Region<'_>, second: &Region<'_>) -> bool {
    let mut terms: SmallVec<[Term; 16]> = SmallVec::new();
    for (region, sign) in [(first, 1), (second, -1)] {
        let bytes = region.element_size as i128;
        let axes =
            region.layout.0.iter().map(|axis| (axis.stride as i128 * bytes, axis.size as i128));
        for (stride, size) in axes.chain([(1, bytes)]).filter(|(stride, _)| *stride > 0) {
            let reach = sign * (size - 1);
            let position = terms.partition_point(|term| term.stride > stride);
            if terms.get(position).is_none_or(|term| term.stride != stride) {
                terms.insert(position, Term { stride, least: 0, most: 0 });
            }
            terms[position].least += reach.min(0);
            terms[position].most += reach.max(0);
        }
    }
    can_sum_to(&terms, second.address as i128 - first.address as i128, &mut { MOST_PROBES })
}

fn can_sum_to(terms: &[Term], target: i128, probes_left: &mut usize) -> bool {
    let Some((term, rest)) = terms.split_first() else { return target == 0 };
    let rest_least: i128 = rest.iter().map(|term| term.least * term.stride).sum();
    let rest_most: i128 = rest.iter().map(|term| term.most * term.stride).sum();
    let least = term.least.max(-(rest_most - target).div_euclid(term.stride));
    let most = term.most.min((target - rest_least).div_euclid(term.stride));
    (least..=most).any(|count| {
        *probes_left = probes_left.saturating_sub(1);
        *probes_left == 0 || can_sum_to(rest, target - count * term.stride, probes_left)
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::tensor::layout::tests::{layouts, offsets};

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(0), cases: 2000, ..Default::default() })]
        #[test]
        fn agrees_with_comparing_every_byte(a in layouts(), b in layouts(), shift in 0_usize..40) {
            let regions = [
                Region { address: 40, element_size: 4, layout: &a, written: true },
                Region { address: 2 * shift, element_size: 2, layout: &b, written: false },
            ];
            let [first, second] = regions.map(|region| {
                let starts = offsets(region.layout).into_iter().map(|o| region.address + o * region.element_size);
                starts.flat_map(|start| start..start + region.element_size).collect::<Vec<_>>()
            });
            prop_assert_eq!(find(&regions).unwrap().is_some(), first.iter().any(|byte| second.contains(byte)));
        }
    }
}
