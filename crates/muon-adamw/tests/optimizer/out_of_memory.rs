//! Fails each large allocation of a call in turn. One that cannot fail aborts these tests.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use muon_adamw::options::Dtype;
use muon_adamw::{Config, Error, Group, MuonAdamW, Options, Outcome, Parameter, Result};

use crate::cases::ALL;
use crate::model::Model;

thread_local! {
    /// The size from which an allocation is large, and how many of those may still succeed.
    static BUDGET: Cell<Option<(usize, usize)>> = const { Cell::new(None) };
}

struct Failing;

#[global_allocator]
static ALLOCATOR: Failing = Failing;

// SAFETY: it passes each request on to the system's allocator, or refuses it.
unsafe impl GlobalAlloc for Failing {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if let Some((large, left)) = BUDGET.get().filter(|&(large, _)| layout.size() >= large) {
            let Some(left) = left.checked_sub(1) else { return std::ptr::null_mut() };
            BUDGET.set(Some((large, left)));
        }
        // SAFETY: the caller's contract is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the system's allocator made it.
        unsafe { System.dealloc(pointer, layout) }
    }
}

struct Run {
    optimizer: MuonAdamW,
    model: Model,
}

impl Run {
    /// It uses one thread, because only the caller's allocations fail.
    fn new(groups: &[Group]) -> Self {
        let config = Config { threads: Some(1), track_updates: true, ..Config::default() };
        let optimizer = MuonAdamW::new(groups.to_vec(), config).unwrap();
        Self { optimizer, model: Model::new(groups, None) }
    }

    fn snapshot(&self) -> impl PartialEq + use<> {
        (self.model.values(), self.optimizer.to_bytes().unwrap(), self.optimizer.report())
    }

    /// Allows `call` one more large allocation each time, until it succeeds. It must have failed
    /// at least `failures` times, and changed nothing then.
    fn starve<T>(
        &mut self,
        large: usize,
        failures: usize,
        call: impl Fn(&mut Self) -> Result<T>,
    ) -> T {
        let before = self.snapshot();
        let attempt = |allowed| {
            BUDGET.set(Some((large, allowed)));
            let result = call(self);
            BUDGET.set(None);
            match &result {
                Ok(_) => assert!(allowed >= failures, "it needed only {allowed} allocations"),
                Err(Error::OutOfMemory { .. }) => assert!(self.snapshot() == before, "{allowed}"),
                Err(error) => panic!("{error}"),
            }
            result.ok()
        };
        (0..).find_map(attempt).unwrap()
    }
}

/// A first step, a plain one, one that gains state entries, and one that loses and gains some.
/// Each must fail as often as `failures` says, and then give the bits of an undisturbed run.
fn starve_steps(groups: &[Group], large: usize, failures: [usize; 4]) -> Run {
    let (mut run, mut undisturbed) = (Run::new(groups), Run::new(groups));
    let switches = [(false, None), (false, None), (true, None), (false, Some(0.9))];
    for (seed, ((amsgrad, normuon), failures)) in (0..).zip(switches.into_iter().zip(failures)) {
        for Run { optimizer, .. } in [&mut run, &mut undisturbed] {
            let switch =
                |_: &str, it: &mut Options| (it.amsgrad, it.normuon_beta2) = (amsgrad, normuon);
            optimizer.change_options(switch).unwrap();
        }
        // This goes first: faer's buffer for each thread is reserved behind a probe of the address
        // space, which does not see this allocator's failures.
        undisturbed.model.train(&mut undisturbed.optimizer, seed, ALL);
        let gradients = run.model.gradients(seed, ALL);
        let outcome =
            run.starve(large, failures, |it| it.model.step(&mut it.optimizer, &gradients));
        assert!(outcome == Outcome::Taken && run.snapshot() == undisturbed.snapshot());
    }
    run
}

/// `count` parameters for each algorithm, of which half have master weights.
fn groups(count: usize, shape: &[usize]) -> [Group; 2] {
    let options = Options { master_weights: true, ..Options::default() };
    let parameters = |prefix| {
        let dtypes = [Dtype::BFloat16, Dtype::Float32].into_iter().cycle().take(count).enumerate();
        dtypes.map(move |(at, dtype)| {
            Parameter::new(format!("{prefix}{at}"), shape).with_dtype(dtype)
        })
    };
    [Group::muon(options.clone(), parameters("muon")), Group::adamw(options, parameters("adamw"))]
}

#[test]
fn with_large_parameters_a_step_a_save_and_a_load_are_whole_or_absent() {
    let (groups, state_bytes) = (groups(2, &[1 << 16, 2]), 4 << 17);
    let mut run = starve_steps(&groups, state_bytes, [8, 0, 2, 0]);
    let checkpoint = run.starve(state_bytes, 1, |it| it.optimizer.to_bytes());
    let mut resumed = Run::new(&groups);
    resumed.starve(state_bytes, 8, |it| it.optimizer.load_bytes(&checkpoint));
    assert!(resumed.optimizer.to_bytes().unwrap() == checkpoint);
}

#[test]
fn with_many_parameters_a_step_is_whole_or_absent() {
    const COUNT: usize = 1024;
    // This catches any list with a word for each parameter of one algorithm.
    starve_steps(&groups(COUNT, &[2, 2]), 8 * COUNT, [5; 4]);
}
