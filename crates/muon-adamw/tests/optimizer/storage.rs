//! Moments of 8 and 16 bits, and half-precision weights without a float32 copy.

use half::bf16;
use itertools::iproduct;
use muon_adamw::options::{CompactMaster, Dtype, LrScale, StateDtype};
use muon_adamw::state::{self, GRAFT, MASTER, MOMENTS, REMAINDER};
use muon_adamw::{Config, Group, MuonAdamW, Options, Parameter, State, Update, Values};

use crate::cases::{ALL, build};
use crate::model::{Model, Random};
use crate::reference::norm;

type Storage = (Option<StateDtype>, Option<CompactMaster>);

const WIDE: Storage = (None, None);
const COMPACT: [Storage; 4] = [
    (Some(StateDtype::BFloat16), None),
    (Some(StateDtype::Int8), Some(CompactMaster::Remainder)),
    (Some(StateDtype::Int8), Some(CompactMaster::Stochastic)),
    (Some(StateDtype::Auto), Some(CompactMaster::Auto)),
];

fn options((state_dtype, compact_master): Storage) -> Options {
    let master_weights = compact_master.is_none();
    Options { lr: 0.1, master_weights, state_dtype, compact_master, ..Options::default() }
}

/// Blocks end short, straddle matrices and run through several axes. Rows are short and long.
fn groups(storage: Storage) -> Vec<Group> {
    let half = |name, shape: &[usize]| Parameter::new(name, shape).with_dtype(Dtype::BFloat16);
    let plain = options(storage);
    let heads =
        Options { muon_shape: Some(vec![5, 20, 48]), muon_transposed: true, ..plain.clone() };
    let grafted =
        Options { lr_scale: LrScale::GraftAdamW, normuon_beta2: Some(0.9), ..plain.clone() };
    let convolution = Options { muon_shape: Some(vec![16, 270]), ..grafted };
    let rest = [half("embed", &[9, 2100]), half("long", &[5000]), half("bias", &[7])];
    vec![
        Group::muon(plain.clone(), [half("tall", &[300, 64]), half("thin", &[600, 8])]),
        Group::muon(heads, [half("heads", &[48, 100])]),
        Group::muon(convolution, [half("convolution", &[16, 30, 3, 3])]),
        Group::adamw(Options { amsgrad: true, ..plain }, rest),
    ]
}

fn trained(storage: Storage, layouts: Option<u64>, threads: usize) -> (MuonAdamW, Model) {
    let config = Config { threads: Some(threads), ..Config::default() };
    let mut optimizer = MuonAdamW::new(groups(storage), config).unwrap();
    let mut model = Model::new(&groups(storage), layouts);
    (0..3).for_each(|seed| model.train(&mut optimizer, seed, ALL));
    (optimizer, model)
}

fn numbers(state: &State, name: &str) -> Option<Vec<f64>> {
    fn widen<T: Copy + Into<f64>>(values: &[T]) -> Vec<f64> {
        values.iter().map(|&value| value.into()).collect()
    }
    Some(match &state.get(name)?.values {
        Values::F32(values) => widen(values),
        Values::BF16(values) => widen(values),
        Values::I8(values) => widen(values),
        Values::U8(values) => widen(values),
        Values::I16(values) => widen(values),
        other => panic!("{other:?}"),
    })
}

/// Every moment of every parameter, decoded as the schema's documentation says.
fn moments(optimizer: &MuonAdamW, model: &Model) -> Vec<Vec<f64>> {
    let decode = |(parameter, moment): (&Parameter, &state::Moment)| {
        let state = optimizer.state(&parameter.name).unwrap();
        let Some(codes) = numbers(state, moment.codes) else { return numbers(state, moment.name) };
        let (scales, length) = (numbers(state, moment.scales)?, codes.len() / parameter.shape[0]);
        let value = |(at, &code): (usize, &f64)| {
            let share = match moment.code_dtype {
                Dtype::Int8 => code * code.abs() / (127.0 * 127.0),
                _ => (code / 255.0).powi(4),
            };
            share * scales[at / length * length.div_ceil(32) + at % length / 32]
        };
        Some(codes.iter().enumerate().map(value).collect())
    };
    iproduct!(&model.parameters, &MOMENTS).filter_map(decode).collect()
}

/// Every weight, with all the digits that are kept of it.
fn weights(optimizer: &MuonAdamW, model: &Model) -> Vec<Vec<f64>> {
    let precise = |(parameter, values): (&Parameter, Vec<f64>)| {
        let state = optimizer.state(&parameter.name).unwrap();
        let join = |(&high, low): (&f64, f64)| {
            f64::from(f32::from_bits((high as f32).to_bits().wrapping_add_signed(low as i32)))
        };
        let joined =
            numbers(state, REMAINDER).map(|low| values.iter().zip(low).map(join).collect());
        joined.or(numbers(state, MASTER)).unwrap_or(values)
    };
    model.parameters.iter().zip(model.values()).map(precise).collect()
}

fn assert_near(found: &[Vec<f64>], expected: &[Vec<f64>], share: f64) {
    assert_eq!(found.len(), expected.len());
    for (at, (found, expected)) in found.iter().zip(expected).enumerate() {
        let errors: Vec<f64> = found.iter().zip(expected).map(|(a, b)| a - b).collect();
        assert!(
            norm(&errors) <= share * norm(expected),
            "{at}: {}",
            norm(&errors) / norm(expected)
        );
    }
}

#[test]
fn steps_follow_float32_state_and_depend_on_neither_threads_nor_layouts() {
    let (wide, wide_model) = trained(WIDE, None, 1);
    for storage in COMPACT {
        let (optimizer, model) = trained(storage, None, 1);
        assert_near(&moments(&optimizer, &model), &moments(&wide, &wide_model), 0.015);
        assert_near(&weights(&optimizer, &model), &weights(&wide, &wide_model), 0.01);
        for seed in 0..8 {
            let (other, strided) = trained(storage, (seed > 0).then_some(seed), 3);
            assert!(other.to_bytes() == optimizer.to_bytes(), "{storage:?}, layout {seed}");
            assert!(strided.values() == model.values(), "{storage:?}, layout {seed}");
        }
    }
}

#[test]
fn a_checkpoint_resumes_exactly_in_its_own_storage_and_loads_into_any_other() {
    let all = || COMPACT.into_iter().chain([WIDE]);
    for (old, new) in iproduct!(all(), all()) {
        let (mut saved, mut expected) = trained(old, None, 1);
        let (mut resumed, mut model) = (build(&groups(new)), Model::new(&groups(new), None));
        resumed.load_bytes(&saved.to_bytes().unwrap()).unwrap();
        assert_eq!(resumed.groups(), groups(new));
        model.weights = expected.weights.clone();
        assert_near(&moments(&resumed, &model), &moments(&saved, &expected), 0.01);

        // A step that moves no weight shows which digits came along.
        let lr = if old == new { 0.1 } else { 0.0 };
        saved.set_lr(lr);
        resumed.set_lr(lr);
        expected.train(&mut saved, 3, ALL);
        model.train(&mut resumed, 3, ALL);
        assert!(old != new || resumed.to_bytes() == saved.to_bytes());
        if matches!(new.1, None | Some(CompactMaster::Remainder)) {
            assert_near(&weights(&resumed, &model), &weights(&saved, &expected), 1e-8);
        }
        for (group, parameter) in groups(new).iter().map(|it| (it, &it.parameters[0])) {
            let schema = state::schema(&group.options, &parameter.shape, parameter.dtype).unwrap();
            let held = resumed.state(&parameter.name).unwrap();
            assert_eq!(held.len(), schema.len());
            assert!(schema.iter().all(|entry| held[entry.name].values.dtype() == entry.dtype));
        }
    }
}

#[test]
fn a_graft_that_is_switched_on_finds_the_momentum_in_any_storage() {
    for storage in COMPACT {
        let (mut optimizer, mut model) = trained(storage, None, 1);
        optimizer.change_options(|_, options| options.lr_scale = LrScale::GraftAdamW).unwrap();
        model.train(&mut optimizer, 3, ALL);
        // It starts at 10 / (1 − μ), and has taken one step.
        let steps = numbers(optimizer.state("tall").unwrap(), GRAFT).unwrap()[1];
        assert_eq!(steps, 201.0, "{storage:?}");
    }
}

/// Each update is 1% of a bfloat16 unit, the second moment moves by 0.1% in a step, and columns
/// differ in size by up to 30 times. All but every fourth row of the table is rarely used.
#[test]
fn no_small_update_is_lost() {
    let progress = |storage, size: f64| {
        let options =
            Options { lr: 2e-5, weight_decay: 0.0, betas: [0.9, 0.999], ..options(storage) };
        let parameter = |name| [Parameter::new(name, &[16, 512]).with_dtype(Dtype::BFloat16)];
        let groups =
            [Group::muon(options.clone(), parameter("0")), Group::adamw(options, parameter("1"))];
        let (mut optimizer, mut random) = (build(&groups), Random(0));
        let (signal, mut all) =
            (random.values(8192), [(); 2].map(|()| [bf16::from_f32(0.2); 8192]));
        for step in 0..2000 {
            let noise = random.values(8192);
            let element = |at: usize| {
                let is_used = (at / 512).is_multiple_of(4) || step % 50 == 0;
                let column = [1.0, 0.6, 0.3, 0.2, 0.1, 0.06, 0.033][at % 7];
                (size * column * (signal[at] + noise[at]) * f64::from(is_used)) as f32
            };
            let gradient: Vec<f32> = (0..8192).map(element).collect();
            let updates = all.iter_mut().zip(["0", "1"]);
            drop(optimizer.step(updates.map(|(w, name)| Update::new(name, w, &gradient))).unwrap());
        }
        let start = bf16::from_f32(0.2).to_f64();
        let descent = |weights: [bf16; 8192]| {
            weights.iter().zip(&signal).map(|(w, g)| (start - w.to_f64()) * g).sum::<f64>()
        };
        all.map(descent)
    };
    for size in [1e-6, 1e4] {
        let expected = progress(WIDE, size);
        for storage in COMPACT {
            for (found, expected) in progress(storage, size).into_iter().zip(expected) {
                assert!((found / expected - 1.0).abs() < 0.03, "{storage:?}: {}", found / expected);
            }
        }
    }
}

#[test]
fn storage_that_cannot_work_or_would_change_is_refused() {
    let float16 = [Parameter::new("table", &[4]).with_dtype(Dtype::Float16)];
    let error = MuonAdamW::new([Group::adamw(options(COMPACT[1]), float16)], Config::default());
    assert!(error.unwrap_err().to_string().contains("master_weights=True or 'stochastic'"));

    let mut optimizer = build(&groups(COMPACT[1]));
    let changes: [fn(&str, &mut Options); 2] =
        [|_, options| options.state_dtype = None, |_, options| options.compact_master = None];
    for change in changes {
        assert!(
            optimizer.change_options(change).unwrap_err().to_string().contains("cannot change")
        );
    }
}
