//! `lr_scale="graft_adamw"` on gradients that random cases do not reach.

use muon_adamw::options::{Dtype, LrScale};
use muon_adamw::tensor::Layout;
use muon_adamw::{Group, Options, Outcome, Parameter, Update};

use crate::cases::build;
use crate::model::{Model, Random, Tensor};
use crate::properties::check_step;
use crate::reference::{Reference, norm};

const SHAPE: [usize; 2] = [16, 24];
const COUNT: usize = SHAPE[0] * SHAPE[1];

fn grafted() -> Options {
    let options = Options { lr: 1.0, weight_decay: 0.0, betas: [0.9, 0.999], ..Options::default() };
    Options { lr_scale: LrScale::GraftAdamW, muon_split_sizes: Some(vec![10, 6]), ..options }
}

/// Takes a step from zero weights for each size of gradient and `lr_scale`, with a resume after
/// each of the first. Returns the RMS of each update, and holds those above `least` to the reference.
fn run(options: &Options, dtype: Dtype, steps: &[(f64, LrScale)], least: f64) -> Vec<f64> {
    let groups = [Group::muon(options.clone(), [Parameter::new("w", &SHAPE).with_dtype(dtype)])];
    let (mut optimizer, mut model) = (build(&groups), Model::new(&groups, None));
    let (mut reference, mut random) = (Reference::new(&SHAPE), Random(0));
    let tensor = |values: &[f64]| Tensor::new(values, dtype, Layout::contiguous(&SHAPE));
    let step = |(index, &(size, lr_scale)): (usize, &(f64, LrScale))| {
        optimizer.change_options(|_, options| options.lr_scale = lr_scale).unwrap();
        let gradient = tensor(&random.values(COUNT).iter().map(|g| size * g).collect::<Vec<_>>());
        let options = Options { lr_scale, ..options.clone() };
        let expected = reference.update(&gradient.values(), &options);
        model.weights[0] = tensor(&[0.0; COUNT]);
        assert_eq!(model.step(&mut optimizer, &[Some(gradient)]), Ok(Outcome::Taken));
        let after = model.weights[0].values();
        if norm(&after).max(norm(&expected)) > least {
            check_step(&options, dtype, &[0.0; COUNT], &after, &expected);
        }
        if index < 10 {
            let checkpoint = optimizer.to_bytes().unwrap();
            optimizer = build(&groups);
            optimizer.load_bytes(&checkpoint).unwrap();
        }
        assert!(after.iter().all(|weight| weight.is_finite()));
        norm(&after) / (COUNT as f64).sqrt()
    };
    steps.iter().enumerate().map(step).collect()
}

/// As [`run`], in every precision. Each phase is a size of gradient and a number of steps.
fn run_phases(options: &Options, phases: &[(f64, usize)], least: f64) -> Vec<Vec<f64>> {
    let phase = |&(size, count): &(f64, usize)| vec![(size, LrScale::GraftAdamW); count];
    let steps: Vec<_> = phases.iter().flat_map(phase).collect();
    let (coarse, single, double) = (Dtype::BFloat16, Dtype::Float32, Dtype::Float64);
    let types = [(single, coarse), (single, single), (double, coarse), (double, double)];
    let each =
        |(dtype, ns_dtype)| run(&Options { ns_dtype, ..options.clone() }, dtype, &steps, least);
    types.map(each).into()
}

#[test]
fn an_idle_matrix_comes_to_rest_and_starts_again() {
    // At the lower momentum, float64 too decays to its smallest numbers.
    for (momentum, normuon_beta2) in [(0.95, None), (0.6, Some(0.0))] {
        let options = Options { momentum, normuon_beta2, ..grafted() };
        for sizes in run_phases(&options, &[(0.0, 2), (1.0, 3), (0.0, 5000), (1.0, 1)], 1e-25) {
            assert!(sizes[..2] == [0.0; 2] && sizes[5004] < 1e-30 && sizes[5005] > 0.1);
        }
    }
}

#[test]
fn neither_a_spike_nor_a_short_second_moment_makes_a_large_update() {
    let short = Options { betas: [0.9, 0.5], nesterov: false, ..grafted() };
    for options in [grafted(), short] {
        let sizes = run_phases(&options, &[(1e-3, 20), (1e6, 1), (1e-3, 100)], 0.0).concat();
        assert!(sizes.iter().all(|&rms| rms < 1.1), "{sizes:?}");
    }
}

#[test]
fn gradients_of_any_size_follow_the_formulas() {
    for size in [1e-30, 1e-18, 1e-8, 1e12, 1.8e19] {
        run_phases(&grafted(), &[(size, 4)], 0.0);
    }
    run_phases(&Options { eps: 0.0, ..grafted() }, &[(1e-15, 4), (1e15, 2), (1e-15, 2)], 0.0);
    run(&grafted(), Dtype::Float64, &[(1.3e154, LrScale::GraftAdamW); 3], 0.0);
}

/// The descent is known whatever the error of O, so this holds ⟨X, O⟩ to far less than that.
#[test]
fn a_first_step_descends_by_the_same_share_of_any_gradient() {
    for [rows, columns] in [[64, 768], [768, 8], [100, 333], [70, 70], [3, 50]] {
        let noise = Random(1).values(rows * columns);
        let of_rank_one = (0..noise.len()).map(|at| noise[at / columns] * noise[at % columns]);
        let with_outlier = [&[1e4], &noise[1..]].concat();
        for gradient in [of_rank_one.collect(), with_outlier, noise] {
            // This makes the update a hundredth as long, which is damped to half, and below its limit.
            let eps = 99.0 * norm(&gradient) / (gradient.len() as f64).sqrt();
            let options = Options { muon_split_sizes: None, eps, ..grafted() };
            let groups = [Group::muon(options, [Parameter::new("w", &[rows, columns])])];
            let mut weight = vec![0.0_f32; gradient.len()];
            let outcome = build(&groups).step([Update::new("w", &mut weight, &gradient)]);
            assert_eq!(outcome, Ok(Outcome::Taken));
            let descent: f64 = weight.iter().zip(&gradient).map(|(&w, g)| -f64::from(w) * g).sum();
            let share = descent / norm(&gradient) / (gradient.len() as f64).sqrt();
            assert!((share / 0.005 - 1.0).abs() < 2e-3, "{rows}x{columns}: {share}");
        }
    }
}

#[test]
fn it_can_be_switched_on_and_off() {
    let (on, off) = ((1.0, LrScale::GraftAdamW), (1.0, LrScale::MatchRmsAdamW));
    let options = Options { ns_dtype: Dtype::Float64, ..grafted() };
    run(&options, Dtype::Float64, &[off, off, on, on, off, on, on], 0.0);
}

#[test]
fn a_gradient_whose_square_overflows_skips_the_step() {
    let mut optimizer = build(&[Group::muon(grafted(), [Parameter::new("w", &SHAPE)])]);
    let outcome = optimizer.step([Update::new("w", &mut [0.0_f32; COUNT], &[2e19_f32; COUNT])]);
    assert!(matches!(outcome, Ok(Outcome::Skipped(_))));
}
