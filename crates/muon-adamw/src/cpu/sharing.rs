//! Shares items, such as matrices, among threads by their cost.
//!
//! Each *owner* thread takes whole items, so that an item stays in one core's cache. Threads with
//! none left help the owners (`team`). So one large matrix, or the last of many, is split.

use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::team::{Desk, FirstPanic, Members, Staff, Team};
use super::threads::{Pool, Threads, lock};

/// Less work than this is done before other threads could wake.
const FEWEST_SHARED_OPERATIONS: f64 = 2e6;
/// An owner takes at most this part of its share of what is left, as costs are only estimates.
const STRETCH_OF_SHARE: f64 = 0.25;

/// Cuts the items into stretches that get shorter towards the end (guided self-scheduling, by
/// Polychronopoulos and Kuck). Neighbours in memory, such as the heads of one weight, then go to
/// one core, and tiny items do not each take a turn at a shared counter.
fn stretches(operations: &[f64], owners: usize) -> Vec<Range<usize>> {
    let (mut left, mut room) = (operations.iter().sum::<f64>(), 0.0);
    let mut stretches: Vec<Range<usize>> = Vec::new();
    for (item, &cost) in operations.iter().enumerate() {
        match stretches.last_mut() {
            Some(last) if cost <= room => last.end += 1,
            _ => {
                room = STRETCH_OF_SHARE * left / owners as f64;
                stretches.push(item..item + 1);
            }
        }
        (left, room) = (left - cost, room - cost);
    }
    stretches
}

/// Calls `work(item, resource, team)` for each item, given the `operations` of each. Large items
/// should come first. There is one owner for each resource.
pub(super) fn share_out<R: Send>(
    threads: &dyn Threads,
    resources: Vec<R>,
    operations: &[f64],
    work: impl Fn(usize, &mut R, Team<'_>) + Sync,
) {
    if operations.is_empty() {
        return;
    }
    let is_small = operations.iter().sum::<f64>() < FEWEST_SHARED_OPERATIONS;
    let threads = if is_small { &Pool::new(1) } else { threads };
    let stretches = stretches(operations, resources.len());
    let desks: Vec<Desk> = (0..threads.count().max(1)).map(|_| Desk::default()).collect();
    let (staff, next, panic) =
        (Staff::new(desks.len()), AtomicUsize::new(0), FirstPanic::default());
    let places = Mutex::new((desks.iter(), resources.into_iter()));

    threads.run(&|| {
        let (desk, resource) = {
            let mut places = lock(&places);
            let Some(desk) = places.0.next() else { return };
            let resource = places.1.next();
            // Under the lock, so that a thread which finds no resource sees those who have one.
            staff.owners.fetch_add(usize::from(resource.is_some()), Relaxed);
            (desk, resource)
        };
        if let Some(mut resource) = resource {
            let members = Members::new(&staff, desk);
            while let Some(stretch) = stretches.get(next.fetch_add(1, Relaxed)) {
                for item in stretch.clone() {
                    panic.catch(|| work(item, &mut resource, members.team()));
                    members.dismiss();
                }
            }
            staff.owners.fetch_sub(1, Relaxed);
        }
        staff.help(desk);
    });
    panic.resume();
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;
    use std::sync::Barrier;
    use std::thread;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const LARGE: f64 = 1e9;

    #[test]
    fn every_task_has_run_once_when_its_phase_ends() {
        for (threads, owners) in [(1, 3), (2, 1), (9, 2), (9, 9), (40, 3)] {
            share_out(&Pool::new(threads), vec![(); owners], &[LARGE; 7], |_, (), team| {
                for count in 0..40 {
                    let runs: Vec<AtomicUsize> = (0..count).map(|_| AtomicUsize::new(0)).collect();
                    team.at_most(count * 7 % 12).for_each(count, |task| {
                        thread::yield_now();
                        runs[task].fetch_add(1, Relaxed);
                    });
                    assert!(runs.iter().all(|count| count.load(Relaxed) == 1));
                }
            });
        }
    }

    #[test]
    fn one_item_gets_all_threads_but_no_more_than_it_asks_for() {
        share_out(&Pool::new(6), vec![()], &[LARGE], |_, (), team| {
            while team.recruit(100) < 6 {
                thread::yield_now();
            }
            for most in [6, 3, 1] {
                let (seen, all_at_work) = (Mutex::new(HashSet::new()), Barrier::new(most));
                team.at_most(most).for_each(60, |_| {
                    let is_new = lock(&seen).insert(thread::current().id());
                    if is_new {
                        all_at_work.wait();
                    }
                });
                assert_eq!(lock(&seen).len(), most);
            }
        });
    }

    #[test]
    #[should_panic(expected = "task 5")]
    fn a_panic_reaches_the_caller_instead_of_hanging_the_team() {
        share_out(&Pool::new(4), vec![()], &[LARGE; 3], |_, (), team| {
            team.for_each(9, |task| assert!(task != 5, "task 5"));
            panic!("the owner went on");
        });
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(0), ..Default::default() })]
        #[test]
        fn stretches_cover_the_items_and_none_holds_up_the_end(
            costs in prop::collection::vec((0_i32..20).prop_map(|power| 2_f64.powi(power)), 0..300),
            owners in 1_usize..130,
        ) {
            let found = stretches(&costs, owners);
            prop_assert!(found.iter().cloned().flatten().eq(0..costs.len()));
            for stretch in found.into_iter().filter(|stretch| stretch.len() > 1) {
                let left: f64 = costs[stretch.start..].iter().sum();
                prop_assert!(costs[stretch].iter().sum::<f64>() * 4.0 * owners as f64 <= left);
            }
        }
    }
}
