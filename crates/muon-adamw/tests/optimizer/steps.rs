//! Routing, audits, reports and master weights, as a training loop meets them.

use half::bf16;
use muon_adamw::options::Dtype;
use muon_adamw::routing::{Description, ModelParameter, Parts, Role, WeightLayout};
use muon_adamw::state::{self, ADAMW_MOMENTS, ROW_MOMENT, STEP};
use muon_adamw::{Config, Group, MuonAdamW, Options, Outcome, Parameter, Update, Values};

use crate::cases::{ALL, build, fixed_groups};
use crate::model::Model;
use crate::reference::norm;

fn routed() -> MuonAdamW {
    let qkv = WeightLayout::fused(Parts::Equal(3));
    let model = [
        Description::new(0, "embed", &[10, 4], Role::Embedding),
        Description::new(1, "qkv", &[12, 4], Role::Hidden).with_layout(qkv),
        Description::new(2, "out", &[4, 4], Role::Hidden),
        Description::new(3, "gain", &[4], Role::Gain),
        Description::new(0, "head", &[10, 4], Role::Head),
    ];
    MuonAdamW::from_model(&model, Dtype::BFloat16, &Options::default(), Config::default()).unwrap()
}

#[test]
fn a_routed_model_prints_as_a_table() {
    let (mut optimizer, mut model) = (routed(), Model::new(routed().groups(), None));
    model.train(&mut optimizer, 0, 0b1101);
    let table = "\
name            algorithm  lr       weight_decay  numel  state_dtype  steps  backend  nonfinite  update_ratio
muon_decay      muon       3.00e-4  0.1           48     float32      1      native   0          -
muon_decay      muon       3.00e-4  0.1           16     float32      0      native   0          -
adamw_decay     adamw      3.00e-4  0.1           40     float32      1      native   0          -
adamw_no_decay  adamw      3.00e-4  0             4      float32      1      native   0          -
skipped steps: 0; instruction set: ";
    assert!(optimizer.report().to_string().starts_with(table), "{}", optimizer.report());
    let metrics = optimizer.report().metrics();
    assert_eq!((metrics["muon_decay.1/numel"], metrics["adamw_decay/steps"]), (16.0, 1.0));
}

#[test]
fn an_audit_lists_every_fault() {
    let audit = |optimizer: &MuonAdamW, model: &[(usize, &str)]| {
        let each =
            |&(id, name): &(usize, &str)| ModelParameter { id, name: name.into(), trainable: true };
        optimizer.audit(&model.iter().map(each).collect::<Vec<_>>())
    };
    let mut optimizer = routed();
    let mut model = vec![(0, "embed"), (1, "qkv"), (2, "out"), (3, "gain"), (0, "head")];
    assert_eq!(audit(&optimizer, &model), Ok(vec![]));

    let changed = [(0, "embed"), (1, "qkv"), (1, "out"), (4, "head")];
    let message = audit(&optimizer, &changed).unwrap_err().to_string();
    for fault in ["missing from the optimizer: 'head'", "a step: 'qkv'", "in the model: 'gain'"] {
        assert!(message.contains(fault), "{message}");
    }

    model[4].0 = 4;
    optimizer
        .add_group(Group::adamw(Options::default(), [Parameter::new("head", &[10, 4])]))
        .unwrap();
    assert_eq!(audit(&optimizer, &model), Ok(vec![]));
    Model::new(optimizer.groups(), None).train(&mut optimizer, 0, ALL);
    assert_eq!(optimizer.state("head").unwrap()[STEP].values, Values::F32(vec![1.0]));
}

#[test]
fn state_follows_the_schema_and_an_option_that_was_off_starts_afresh() {
    let run = |switches: [bool; 3]| {
        let (mut optimizer, mut model) = (routed(), Model::new(routed().groups(), None));
        for (seed, is_on) in (0..).zip(switches) {
            let switch = |_: &str, options: &mut Options| {
                (options.amsgrad, options.normuon_beta2) = (is_on, is_on.then_some(0.9));
            };
            optimizer.change_options(switch).unwrap();
            model.train(&mut optimizer, seed, ALL);
            for Group { options, parameters, .. } in optimizer.groups() {
                for Parameter { name, shape, dtype } in parameters {
                    let schema = state::schema(options, shape, *dtype).unwrap();
                    let state = optimizer.state(name).unwrap();
                    assert_eq!(state.len(), schema.len());
                    assert!(schema.iter().all(|entry| state[entry.name].shape == *entry.shape));
                }
            }
        }
        let entries = [("qkv", ROW_MOMENT), ("embed", ADAMW_MOMENTS[2])];
        entries.map(|(name, entry)| optimizer.state(name).unwrap()[entry].clone())
    };
    assert_eq!(run([true, false, true]), run([false, false, true]));
    assert_ne!(run([true, true, true]), run([false, false, true]));
}

#[test]
fn the_update_ratio_is_that_of_the_weights() {
    let mut groups = fixed_groups();
    groups[2].parameters[0].dtype = Dtype::Float32;
    let config = Config { track_updates: true, ..Config::default() };
    let (mut optimizer, mut model) =
        (MuonAdamW::new(groups.clone(), config).unwrap(), Model::new(&groups, None));
    let before = model.values();
    model.train(&mut optimizer, 0, ALL);
    for (group, members) in optimizer.report().groups.iter().zip([0..2, 2..3, 3..5]) {
        let (old, new) = (before[members.clone()].concat(), model.values()[members].concat());
        let change: Vec<f64> = old.iter().zip(new).map(|(old, new)| new - old).collect();
        assert!((group.update_ratio.unwrap() * norm(&old) / norm(&change) - 1.0).abs() < 1e-6);
    }
}

#[test]
fn half_precision_keeps_small_updates_and_respects_writes() {
    let options =
        Options { lr: 1e-4, weight_decay: 0.0, master_weights: true, ..Options::default() };
    let parameter = Parameter::new("w", &[2]).with_dtype(Dtype::BFloat16);
    let (mut optimizer, mut weight) =
        (build(&[Group::adamw(options, [parameter])]), [bf16::ONE; 2]);
    for step in 0..1000 {
        if step == 500 {
            weight[1] = bf16::ZERO;
        }
        let outcome = optimizer.step([Update::new("w", &mut weight, &[3.0_f32; 2])]);
        assert_eq!(outcome, Ok(Outcome::Taken));
    }
    assert_eq!(weight, [0.9, -0.05].map(bf16::from_f32));
}

#[test]
fn two_optimizers_in_two_threads_do_not_disturb_each_other() {
    let matrices = (0..16).map(|index| Parameter::new(index.to_string(), &[24, 40]));
    let groups = [
        Group::muon(Options::default(), matrices),
        Group::adamw(Options::default(), [Parameter::new("table", &[70_000])]),
    ];
    let run = |threads| {
        let config = Config { threads: Some(threads), ..Config::default() };
        let mut optimizer = MuonAdamW::new(groups.clone(), config).unwrap();
        let mut model = Model::new(&groups, None);
        (0..20).for_each(|seed| model.train(&mut optimizer, seed, ALL));
        model.values()
    };
    let alone = run(1);
    std::thread::scope(|scope| {
        let runs = [3, 8].map(|threads| scope.spawn(move || run(threads)));
        assert!(runs.into_iter().all(|run| run.join().unwrap() == alone));
    });
}
