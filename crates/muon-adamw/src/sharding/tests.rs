use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

fn shard(axis: usize, parts: usize) -> Shard {
    Shard { axis, parts, split_factor: 1 }
}

fn over(shape: &[usize], placements: &[Shard]) -> Sharding {
    let mesh_indices: Vec<usize> =
        (0..placements.iter().map(|shard| shard.parts).product()).collect();
    Sharding::new(shape, placements, &mesh_indices)
}

fn plan(options: &Options, shardings: &[Sharding]) -> Plan {
    let parameters: Vec<_> = shardings.iter().map(|sharding| (options, sharding)).collect();
    Plan::new(&parameters, Dtype::Float32, false).unwrap()
}

fn stack(view: &[usize]) -> Options {
    Options { muon_shape: Some(view.to_vec()), ..Options::default() }
}

#[test]
fn a_strided_cut_then_a_plain_one_is_the_two_cuts_in_reverse() {
    let sharding = over(&[7, 2], &[Shard { axis: 0, parts: 2, split_factor: 2 }, shard(0, 2)]);
    let rows = |rank| sharding.blocks(rank, 0, &(0..7))[0].within[0].clone();
    assert_eq!([0, 1, 2, 3].map(rows), [0..2, 4..6, 2..4, 6..7]);
}

#[test]
fn only_heads_that_straddle_ranks_travel() {
    let plan = plan(&stack(&[3, 4, 5]), &[over(&[12, 5], &[shard(0, 2)])]);
    let local: Vec<_> = plan.local.iter().map(|task| task.range.clone()).collect();
    assert_eq!(local, [0..4, 8..12]);
    assert_eq!(plan.rounds.concat().len(), 1);
    assert_eq!(plan.rounds[0][0].holders, [(0, 10), (1, 10)]);
}

#[test]
fn owners_are_balanced_by_cost_and_not_by_count() {
    let sides = [2048, 1024, 1024, 1024, 1024, 1024, 1024, 1024, 1024];
    let plan = plan(&Options::default(), &sides.map(|side| over(&[side, side], &[shard(0, 2)])));
    let owned = |rank| plan.rounds.concat().iter().filter(|task| task.owner == rank).count();
    assert_eq!([0, 1].map(owned), [1, 8]);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(0), ..Default::default() })]
    #[test]
    fn every_element_reaches_one_owner_within_the_limits(
        (count, rows, columns) in (1_usize..7, 1_usize..6, 1_usize..6),
        placements in prop::collection::vec((0_usize..2, 2_usize..5, 1_usize..3), 1..3),
        copies in 1_usize..9,
        room in 1_usize..200,
    ) {
        let placements: Vec<Shard> =
            placements.into_iter().map(|(axis, parts, split_factor)| Shard { axis, parts, split_factor }).collect();
        let sharding = over(&[count * rows, columns], &placements);
        let ns_batch_max_bytes = Some(room * 4 * BUFFERS);
        let options = Options { ns_batch_max_bytes, ..stack(&[count, rows, columns]) };
        let plan = plan(&options, &vec![sharding.clone(); copies]);

        let mut seen = vec![0; copies * count * rows * columns];
        for task in plan.local.iter().chain(plan.rounds.iter().flatten()) {
            prop_assert_eq!(task.range.start % rows + task.range.end % rows, 0);
            for &(rank, elements) in &task.holders {
                let mut found = 0;
                for Block { within, .. } in sharding.blocks(rank, 0, &task.range) {
                    for row in within[0].clone() {
                        let row = task.parameter * count * rows + task.range.start + row;
                        within[1].clone().for_each(|column| seen[row * columns + column] += 1);
                        found += within[1].len();
                    }
                }
                prop_assert_eq!(found, elements);
            }
        }
        prop_assert!(seen.iter().all(|&times| times == 1));
        for round in &plan.rounds {
            for rank in (0..sharding.ranks()).filter(|_| rows * columns <= room) {
                let held = round.iter().flat_map(|task| &task.holders).filter(|holder| holder.0 == rank);
                prop_assert!(held.map(|holder| holder.1).sum::<usize>() <= room);
            }
            for task in round {
                prop_assert!(task.holders.iter().any(|holder| holder.0 == task.owner));
                let sizes: Vec<usize> =
                    round.iter().filter(|other| other.owner == task.owner).map(|other| other.elements).collect();
                prop_assert!(sizes.len() == 1 || sizes.iter().sum::<usize>() <= room);
            }
        }
    }
}
