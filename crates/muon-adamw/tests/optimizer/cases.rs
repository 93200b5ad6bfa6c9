//! Random groups, and one fixed set of them.

use muon_adamw::options::{Coefficients, Dtype, LrScale};
use muon_adamw::{Config, Group, MuonAdamW, Options, Parameter};
use proptest::collection::vec;
use proptest::option;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

pub const ALL: u32 = u32::MAX;

/// The same cases at every run. `PROPTEST_CASES` and `PROPTEST_RNG_SEED` choose others.
pub fn seeded() -> ProptestConfig {
    let rng_seed = RngSeed::Fixed(0);
    ProptestConfig { rng_seed, failure_persistence: None, ..ProptestConfig::default() }
}

/// Groups that have every kind of state. The checkpoint in `fixtures` belongs to them.
pub fn fixed_groups() -> Vec<Group> {
    let options = Options { lr: 0.02, ns_dtype: Dtype::Float64, ..Options::default() };
    let fused =
        Options { muon_split_sizes: Some(vec![4, 2]), normuon_beta2: Some(0.9), ..options.clone() };
    let rest = Options { lr: 0.005, amsgrad: true, master_weights: true, ..options.clone() };
    let half = Parameter::new("embed", &[5, 3]).with_dtype(Dtype::BFloat16);
    vec![
        Group::muon(options, [Parameter::new("up", &[4, 8]), Parameter::new("idle", &[3, 3])]),
        Group::muon(fused, [Parameter::new("qk", &[6, 5]).with_dtype(Dtype::Float64)]),
        Group::adamw(rest, [half, Parameter::new("block/bias", &[4])]).named("rest"),
    ]
}

pub fn build(groups: &[Group]) -> MuonAdamW {
    MuonAdamW::new(groups.to_vec(), Config::default()).unwrap()
}

/// A stored shape, and the geometry options that cut it up.
fn views() -> impl Strategy<Value = (Vec<usize>, Options)> {
    let sizes = (1_usize..4, 1_usize..3, vec(1_usize..11, 1..4), 1_usize..48);
    (sizes, any::<bool>(), 0..4).prop_map(
        |((count, repeats, splits, columns), transposed, form)| {
            let rows = repeats * splits.iter().sum::<usize>();
            let mut shape = match form {
                0 => vec![count * rows, columns],
                1 => vec![count, rows, columns],
                2 => vec![rows, count, 1, columns],
                _ => vec![columns, rows * count], // Its rows do not end where the view's do.
            };
            let options = Options {
                muon_shape: (count > 1 || form > 0).then(|| vec![count, rows, columns]),
                muon_split_sizes: (splits.len() > 1).then_some(splits),
                muon_interleaved: repeats > 1,
                muon_transposed: transposed,
                ..Options::default()
            };
            if transposed {
                let rank = shape.len();
                shape.swap(rank - 2, rank - 1);
            }
            (shape, options)
        },
    )
}

fn muon() -> impl Strategy<Value = (Vec<usize>, Options)> {
    let tables = vec![
        (Coefficients::Jordan, 5),
        (Coefficients::Jordan, 2),
        (Coefficients::Jordan, 7),
        (Coefficients::PolarExpress, 5),
        (Coefficients::You, 5),
        (Coefficients::Repeated([1.5, -0.5, 0.0]), 9),
    ];
    let iteration = (select(tables), select(Dtype::FLOATS), select(LrScale::ALL));
    let update = (0.0..0.99, any::<[bool; 2]>(), option::weighted(0.3, 0.0..0.99));
    (views(), iteration, update).prop_map(|((shape, view), iteration, update)| {
        let ((ns_coefficients, ns_steps), ns_dtype, lr_scale) = iteration;
        let (momentum, [nesterov, cautious_decay], normuon_beta2) = update;
        let view = Options { ns_coefficients, ns_steps, ns_dtype, lr_scale, ..view };
        (shape, Options { momentum, nesterov, cautious_decay, normuon_beta2, ..view })
    })
}

fn adamw() -> impl Strategy<Value = (Vec<usize>, Options)> {
    let options = ([0.0..0.99, 0.5..0.999], select(&[1e-8, 0.1][..]), any::<bool>());
    let options = options.prop_map(|(betas, eps, amsgrad)| {
        Group::adamw(Options { betas, eps, amsgrad, ..Options::default() }, []).options
    });
    (vec(0_usize..12, 0..4), options)
}

pub fn groups() -> impl Strategy<Value = Vec<Group>> {
    let common = (0.001..0.1, 0.0..0.5, any::<bool>());
    let group = (prop_oneof![muon(), adamw()], common, vec(select(Dtype::FLOATS), 1..4));
    vec(group, 1..5).prop_map(|drawn| {
        let groups = drawn.into_iter().enumerate().map(|(index, (side, common, dtypes))| {
            let ((shape, side), (lr, weight_decay, maximize)) = (side, common);
            let parameter =
                |(at, dtype)| Parameter::new(format!("{index}.{at}"), &shape).with_dtype(dtype);
            Group {
                name: format!("group {index}"),
                options: Options { lr, weight_decay, maximize, master_weights: true, ..side },
                parameters: dtypes.into_iter().enumerate().map(parameter).collect(),
            }
        });
        groups.collect()
    })
}

/// Each step's seed and active set.
pub fn schedules() -> impl Strategy<Value = Vec<(u64, u32)>> {
    vec((any::<u64>(), prop_oneof![Just(ALL), any::<u32>()]), 1..5)
}
