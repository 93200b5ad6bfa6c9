//! Saving and loading, and checkpoints that must be refused.

use std::io::ErrorKind;

use muon_adamw::options::{Algorithm, Dtype};
use muon_adamw::state::STEP;
use muon_adamw::{Config, Error, Group, MuonAdamW, Values};
use proptest::prelude::*;
use proptest::sample::Index;

use crate::cases::{ALL, build, fixed_groups, groups, seeded};
use crate::model::Model;
use crate::reference::norm;

/// Every parameter of the fixed groups but "idle".
const ACTIVE: u32 = !0b10;

fn trained(groups: &[Group], steps: u64, active: u32) -> (MuonAdamW, Model) {
    let (mut optimizer, mut model) = (build(groups), Model::new(groups, None));
    (0..steps).for_each(|seed| model.train(&mut optimizer, seed, active));
    (optimizer, model)
}

/// The message with which `checkpoint` is refused, after checking that nothing changed.
fn refusal(groups: &[Group], checkpoint: &[u8]) -> String {
    let (mut optimizer, _) = trained(groups, 1, ALL);
    let before = optimizer.to_bytes();
    let error = optimizer.load_bytes(checkpoint).unwrap_err();
    assert!(matches!(error, Error::Checkpoint(_)), "{error:?}");
    assert!(optimizer.to_bytes() == before);
    error.to_string()
}

/// The file is what `trained(&fixed_groups(), 3, ACTIVE)` saved in format 1. Never rewrite it.
#[test]
fn a_checkpoint_of_format_1_resumes() {
    let (mut unbroken, mut expected) = trained(&fixed_groups(), 3, ACTIVE);
    let (mut resumed, mut model) = (build(&fixed_groups()), Model::new(&fixed_groups(), None));
    resumed.load_bytes(include_bytes!("../fixtures/format_1.safetensors")).unwrap();
    assert_eq!(resumed.report().metrics(), unbroken.report().metrics());
    assert!(resumed.state("idle").unwrap().is_empty());

    model.weights = expected.weights.clone();
    expected.train(&mut unbroken, 3, ALL);
    model.train(&mut resumed, 3, ALL);
    let pairs = model.values().concat().into_iter().zip(expected.values().concat());
    assert!(norm(&pairs.map(|(ours, theirs)| ours - theirs).collect::<Vec<_>>()) < 1e-6);
}

#[test]
fn a_file_restores_options_and_the_proportions_of_learning_rates() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("optimizer.safetensors");
    let (mut saved, mut model) = trained(&fixed_groups(), 2, ALL);
    saved.save(&path).unwrap();
    saved.change_options(|_, options| options.momentum = 0.1 + 0.2).unwrap();
    saved.set_lr(0.0);
    saved.save(&path).unwrap();
    assert_eq!(std::fs::read_dir(folder.path()).unwrap().count(), 1);

    let mut others = fixed_groups();
    others.iter_mut().for_each(|group| group.options.lr = 1.0);
    let mut resumed = build(&others);
    resumed.load(&path).unwrap();
    assert_eq!(resumed.groups(), saved.groups());
    resumed.set_lr(0.04);
    assert_eq!(resumed.groups()[2].options.lr, 0.01);

    for is_measured in [true, false] {
        model.train(&mut resumed, 2, ALL);
        assert_eq!(resumed.report().groups[0].update_ratio.is_some(), is_measured);
    }
}

#[test]
fn a_failed_save_or_load_names_the_file_and_leaves_the_old_one() {
    let folder = tempfile::tempdir().unwrap();
    let (path, missing) = (folder.path().join("good"), folder.path().join("no/such"));
    let (mut optimizer, _) = trained(&fixed_groups(), 1, ALL);
    optimizer.save(&path).unwrap();
    for result in [optimizer.save(&missing), optimizer.load(&missing)] {
        let Err(Error::Io { kind: ErrorKind::NotFound, message }) = result else { panic!() };
        assert!(message.contains("such"));
    }
    let before = optimizer.to_bytes().unwrap();
    optimizer.set_lr(f64::NAN);
    assert!(optimizer.save(&path).unwrap_err().to_string().contains("lr=nan"));
    assert_eq!(std::fs::read(&path).unwrap(), before);
}

#[test]
fn a_checkpoint_of_another_optimizer_is_refused_with_the_cause() {
    let checkpoint = trained(&fixed_groups(), 1, ALL).0.to_bytes().unwrap();
    type Change = fn(&mut Vec<Group>);
    let cases: [(Change, &str); 7] = [
        (|groups| groups.truncate(2), "it has 3 parameter groups and this optimizer has 2"),
        (|groups| groups[0].parameters.truncate(1), "2 parameters in the checkpoint and 1 here"),
        (|groups| groups[0].parameters.reverse(), "'idle': the checkpoint has 'up' in its place"),
        (|groups| groups[0].parameters[0].shape.reverse(), "has shape (4, 8), not (8, 4)"),
        (|groups| groups[0].options.algorithm = Algorithm::AdamW, "algorithm is 'muon' in the"),
        (|groups| groups[1].options.muon_split_sizes = None, "muon_split_sizes is (4, 2) in the"),
        (|groups| groups[1].options.ns_batched = false, "keep_execution_options"),
    ];
    for (change, cause) in cases {
        let mut groups = fixed_groups();
        change(&mut groups);
        let message = refusal(&groups, &checkpoint);
        assert!(message.contains(cause), "{message}");
    }
    let weights = safetensors::tensor::TensorView::new(safetensors::Dtype::F32, vec![1], &[0; 4]);
    let weights = safetensors::serialize([("up", weights.unwrap())], None).unwrap();
    assert!(refusal(&fixed_groups(), &weights).contains("holds no MuonAdamW state"));
}

#[test]
fn execution_options_and_types_may_change_across_a_resume() {
    let (saved, _) = trained(&fixed_groups(), 1, ALL);
    let mut groups = fixed_groups();
    groups[1].options.ns_batched = false;
    groups[1].parameters[0].dtype = Dtype::Float32;
    groups[2].parameters[0].dtype = Dtype::Float64;
    groups[2].parameters[1].dtype = Dtype::Float16;
    let config = Config { keep_execution_options: true, ..Config::default() };
    let mut optimizer = MuonAdamW::new(groups.clone(), config).unwrap();
    optimizer.load_bytes(&saved.to_bytes().unwrap()).unwrap();
    Model::new(&groups, None).train(&mut optimizer, 1, ALL);
    assert!(!optimizer.groups()[1].options.ns_batched);
    assert_eq!(optimizer.state("embed").unwrap()[STEP].values, Values::F32(vec![2.0]));
}

#[test]
fn every_truncation_is_refused() {
    let checkpoint = trained(&fixed_groups(), 1, ALL).0.to_bytes().unwrap();
    for length in 0..checkpoint.len() {
        assert!(refusal(&fixed_groups(), &checkpoint[..length]).contains("truncated or damaged"));
    }
}

proptest! {
    #![proptest_config(seeded())]

    /// Damage that is not noticed must be harmless, like one blank for another in the padding.
    #[test]
    fn damage_never_loads_anything_else(
        groups in groups(),
        damage in prop::collection::vec((any::<Index>(), any::<u8>(), any::<bool>()), 20),
    ) {
        let checkpoint = trained(&groups, 2, ALL).0.to_bytes().unwrap();
        let header = 8 + u64::from_le_bytes(checkpoint[..8].try_into().unwrap()) as usize;
        for (place, byte, in_header) in damage {
            let mut damaged = checkpoint.clone();
            damaged[place.index(if in_header { header } else { checkpoint.len() })] = byte;
            let mut optimizer = build(&groups);
            let untouched = optimizer.to_bytes().unwrap();
            let expected = optimizer.load_bytes(&damaged).map_or(&untouched, |()| &checkpoint);
            prop_assert!(optimizer.to_bytes().unwrap() == *expected);
        }
    }
}
