//! A gradient of the wrong shape stands in for a device that fails in the middle of a step.

use muon_adamw::{Config, Group, MuonAdamW, Options, Parameter};

use super::*;

/// Steps a small and a large variable, of which `failing` has the bad gradient. Returns the error,
/// and whether any weight or state changed.
fn fail(failing: usize, ns_batch_max_bytes: Option<usize>) -> (Error, bool) {
    let ones = |size| Tensor::ones((4, size), DType::F32, &Device::Cpu).unwrap();
    let sizes = [("small", 4), ("large", 8)];
    let vars = sizes.map(|(_, size)| Var::from_tensor(&ones(size)).unwrap());
    let parameters = sizes.map(|(name, size)| Parameter::new(name, &[4, size]));
    let group = Group::muon(Options { ns_batch_max_bytes, ..Options::default() }, parameters);
    let backend = Operations(vec![Device::Cpu; 2]);
    let mut optimizer = MuonAdamW::with_backend([group], Config::default(), backend).unwrap();
    let snapshot = |optimizer: &MuonAdamW<Operations>| {
        (vars.each_ref().map(|var| var.to_vec2::<f32>().unwrap()), optimizer.to_bytes().unwrap())
    };

    let before = snapshot(&optimizer);
    let gradient = |index: usize| ones(if index == failing { 3 } else { sizes[index].1 });
    let inputs = [0, 1].map(|index| (index, (&vars[index], gradient(index))));
    (optimizer.step_by_index(inputs.into()).unwrap_err(), snapshot(&optimizer) != before)
}

#[test]
fn within_the_memory_limit_a_failure_changes_nothing() {
    assert!(matches!(fail(0, None), (Error::Device(_), false)));
    assert!(matches!(fail(1, None), (Error::Device(_), false)));
}

#[test]
fn beyond_it_the_largest_batch_comes_first_and_a_partial_step_is_reported() {
    assert!(matches!(fail(1, Some(1)), (Error::Device(_), false)));
    assert!(matches!(fail(0, Some(1)), (Error::PartialStep(_), true)));
}
