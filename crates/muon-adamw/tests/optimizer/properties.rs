//! Random groups, views, layouts and active sets, on every instruction set that the CPU has.

use muon_adamw::Values;
use muon_adamw::cpu::InstructionSet;
use muon_adamw::options::{Algorithm, Dtype, LrScale};
use muon_adamw::state::MASTER;
use muon_adamw::tensor::Layout;
use muon_adamw::{Config, Group, MuonAdamW, Options, Outcome, Parameter};
use proptest::prelude::*;

use crate::cases::{ALL, build, groups, schedules, seeded};
use crate::model::{Model, Tensor};
use crate::reference::{Reference, norm};

const MANY_THREADS: usize = 37;

/// The weights that steps apply to: the masters, where there are some.
fn precise_values(model: &Model, optimizer: &MuonAdamW) -> Vec<Vec<f64>> {
    let precise = |(parameter, values): (&Parameter, Vec<f64>)| {
        let master = optimizer.state(&parameter.name).unwrap().get(MASTER);
        let Some(Values::F32(master)) = master.map(|buffer| &buffer.values) else { return values };
        let master: Vec<f64> = master.iter().map(|&value| value.into()).collect();
        let rounded = Tensor::new(&master, parameter.dtype, Layout::contiguous(&parameter.shape));
        assert_eq!(rounded.values(), values);
        master
    };
    model.parameters.iter().zip(model.values()).map(precise).collect()
}

/// Holds one step to the accuracy contract, plus the rounding of the weight's own type.
pub fn check_step(options: &Options, dtype: Dtype, before: &[f64], after: &[f64], update: &[f64]) {
    let is_muon = options.algorithm == Algorithm::Muon;
    let precision = if is_muon { options.ns_dtype.min(dtype.widened()) } else { dtype.widened() };
    let relative = match precision {
        Dtype::BFloat16 => 5e-2,
        Dtype::Float16 => 5e-3,
        Dtype::Float32 if is_muon => 5e-4,
        Dtype::Float32 => 1e-5,
        _ => 1e-10,
    };
    let allowed = relative * norm(update);
    let errors = before.iter().zip(after).zip(update).map(|((old, new), u)| {
        let error = |decay: f64| (old * (1.0 - options.lr * decay) - options.lr * u - new).abs();
        let (decayed, kept) = (error(options.weight_decay), error(0.0));
        match is_muon && options.cautious_decay {
            true if u.abs() <= allowed => decayed.min(kept), // Its sign is within the error.
            true if u * old < 0.0 => kept,
            _ => decayed,
        }
    });
    let epsilon = if dtype == Dtype::Float64 { f64::EPSILON } else { f32::EPSILON.into() };
    let (error, rounding) = (norm(&errors.collect::<Vec<_>>()), 2.0 * epsilon * norm(before));
    assert!(error <= options.lr * allowed + rounding, "{}", error / options.lr / norm(update));
}

fn follow_the_reference(groups: &[Group], schedule: &[(u64, u32)], layouts: Option<u64>) {
    for set in InstructionSet::available() {
        let config =
            Config { instruction_set: Some(set), threads: Some(MANY_THREADS), ..Config::default() };
        let mut optimizer = MuonAdamW::new(groups.to_vec(), config).unwrap();
        let mut model = Model::new(groups, layouts);
        let members = groups.iter().flat_map(|it| it.parameters.iter().map(|p| (p, &it.options)));
        let mut members: Vec<_> =
            members.map(|(p, options)| (p, options, Reference::new(&p.shape))).collect();
        for &(seed, active) in schedule {
            let (before, gradients) =
                (precise_values(&model, &optimizer), model.gradients(seed, active));
            assert_eq!(model.step(&mut optimizer, &gradients), Ok(Outcome::Taken));
            let after = precise_values(&model, &optimizer);
            for (at, (parameter, options, reference)) in members.iter_mut().enumerate() {
                let Some(gradient) = &gradients[at] else {
                    assert_eq!(after[at], before[at]);
                    continue;
                };
                let update = reference.update(&gradient.values(), options);
                check_step(options, parameter.dtype, &before[at], &after[at], &update);
            }
        }
    }
}

/// Row-major on one thread, against any layouts on many threads with a resume after each step.
fn keep_the_same_bits(groups: &[Group], schedule: &[(u64, u32)], layouts: u64, batch: usize) {
    let mut limited = groups.to_vec();
    limited.iter_mut().for_each(|group| group.options.ns_batch_size = Some(batch));
    for set in InstructionSet::available() {
        let config = |threads| Config {
            instruction_set: Some(set),
            threads: Some(threads),
            ..Config::default()
        };
        let fresh = || MuonAdamW::new(limited.clone(), config(MANY_THREADS)).unwrap();
        let (mut plain, mut varied) =
            (MuonAdamW::new(groups.to_vec(), config(1)).unwrap(), fresh());
        let (mut expected, mut model) =
            (Model::new(groups, None), Model::new(groups, Some(layouts)));
        for &(seed, active) in schedule {
            expected.train(&mut plain, seed, active);
            model.train(&mut varied, seed, active);
            assert!(model.values() == expected.values(), "on {}", set.name());
            let checkpoint = varied.to_bytes().unwrap();
            varied = fresh();
            varied.load_bytes(&checkpoint).unwrap();
        }
        let names = model.parameters.iter().map(|parameter| &parameter.name);
        assert!(names.into_iter().all(|name| plain.state(name) == varied.state(name)));
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn steps_follow_the_formulas(groups in groups(), schedule in schedules(), layouts: Option<u64>) {
        follow_the_reference(&groups, &schedule, layouts);
    }

    #[test]
    fn layouts_threads_batches_and_resumes_change_no_bit(
        groups in groups(), schedule in schedules(), layouts: u64, batch in 1_usize..50,
    ) {
        keep_the_same_bits(&groups, &schedule, layouts, batch);
    }

    #[test]
    fn one_bad_entry_anywhere_skips_the_whole_step(
        groups in groups(),
        victim: prop::sample::Index,
        entry: prop::sample::Index,
        poison in prop::sample::select(&[f64::NAN, f64::INFINITY, f64::NEG_INFINITY][..]),
    ) {
        let (mut optimizer, mut model) = (build(&groups), Model::new(&groups, Some(1)));
        model.train(&mut optimizer, 0, 0b0101_0101);
        let (victim, mut gradients) = (victim.index(model.parameters.len()), model.gradients(1, ALL));
        let Parameter { name, shape, dtype } = model.parameters[victim].clone();
        let mut values = gradients[victim].as_ref().unwrap().values();
        prop_assume!(!values.is_empty());
        *entry.get_mut(&mut values) = poison;
        gradients[victim] = Some(Tensor::new(&values, dtype, Layout::contiguous(&shape)));

        let snapshot = |model: &Model, optimizer: &MuonAdamW| {
            let states = model.parameters.iter().map(|each| optimizer.state(&each.name).cloned());
            (model.values(), states.collect::<Vec<_>>())
        };
        let before = snapshot(&model, &optimizer);
        let outcome = model.step(&mut optimizer, &gradients);
        prop_assert!(matches!(outcome, Ok(Outcome::Skipped(skip)) if skip.parameters == [name]));
        prop_assert!(snapshot(&model, &optimizer) == before);
    }
}

#[test]
fn tensors_that_are_split_over_threads_are_right_too() {
    let options = Options { lr: 0.02, amsgrad: true, master_weights: true, ..Options::default() };
    let graft = Options { lr_scale: LrScale::GraftAdamW, ..options.clone() };
    let table = |name, dtype| Parameter::new(name, &[3, 211, 67]).with_dtype(dtype);
    let groups = [
        Group::muon(options.clone(), [Parameter::new("matrix", &[130, 300])]),
        Group::muon(graft, [Parameter::new("grafted", &[40, 1100])]),
        Group::adamw(options, Dtype::FLOATS.iter().map(|&dtype| table(dtype.name(), dtype))),
    ];
    let schedule = [(1, ALL), (2, 0b101110), (3, ALL)];
    println!("instruction sets: {:?}", InstructionSet::available());
    follow_the_reference(&groups, &schedule, None);
    (0..3).for_each(|layouts| keep_the_same_bits(&groups, &schedule, layouts, 2));
}
