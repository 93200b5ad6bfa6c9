use std::collections::HashSet;
use std::iter::repeat_n;
use std::sync::Barrier;
use std::sync::atomic::AtomicUsize;
use std::thread;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

/// Runs `work` on each of some costly items, and checks that none was left out.
fn run(threads: &dyn Threads, leaders: usize, items: usize, work: impl Fn(Team<'_>) + Sync) {
    let mut visits = vec![0; items];
    let visit = |visits: &mut i32, (): &mut (), team: Team<'_>| {
        *visits += 1;
        work(team);
    };
    for_each(threads, &mut visits, |_| 1e9, repeat_n((), leaders), visit);
    assert!(visits.iter().all(|&count| count == 1));
}

fn check_that_each_task_runs_once(team: Team<'_>) {
    for count in 0..40 {
        let runs: Vec<AtomicUsize> = (0..count).map(|_| AtomicUsize::new(0)).collect();
        team.at_most(count * 7 % 12).for_each(count, |task| {
            thread::yield_now();
            runs[task].fetch_add(1, Relaxed);
        });
        assert!(runs.iter().all(|count| count.load(Relaxed) == 1));
    }
}

#[test]
fn every_task_has_run_once_when_its_loop_ends() {
    for (threads, leaders) in [(1, 3), (2, 1), (9, 2), (9, 9), (40, 3)] {
        run(&Pool::new(threads), leaders, 7, check_that_each_task_runs_once);
    }
}

#[test]
fn all_work_is_done_when_the_pool_gives_fewer_threads_than_it_counts() {
    struct Overstated(Pool);
    impl Threads for Overstated {
        fn count(&self) -> usize {
            1000
        }
        fn run(&self, work: &(dyn Fn() + Sync)) {
            self.0.run(work);
        }
    }
    for (given, leaders) in [(1, 1), (1, 1000), (3, 2), (3, 1000)] {
        run(&Overstated(Pool::new(given)), leaders, 7, check_that_each_task_runs_once);
    }
}

#[test]
fn one_item_gets_all_threads_but_no_more_than_it_asks_for() {
    run(&Pool::new(6), 1, 1, |team| {
        while team.grow(100) < 6 {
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
    run(&Pool::new(4), 1, 3, |team| {
        team.for_each(9, |task| assert!(task != 5, "task 5"));
        panic!("the leader went on");
    });
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(0), ..Default::default() })]
    #[test]
    fn chunks_cover_the_items_and_none_holds_up_the_end(
        mut costs in prop::collection::vec((0_i32..20).prop_map(|power| 2_f64.powi(power)), 0..300),
        leaders in 1_usize..130,
    ) {
        let mut remaining: f64 = costs.iter().sum();
        for chunk in guided_chunks(&mut costs, |&cost| cost, remaining, leaders) {
            let cost: f64 = chunk.iter().sum();
            prop_assert!(chunk.len() == 1 || cost * 4.0 * leaders as f64 <= remaining);
            remaining -= cost;
        }
        prop_assert_eq!(remaining, 0.0);
    }
}
