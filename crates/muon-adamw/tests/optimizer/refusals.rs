//! Bad input gets an error that names its cause, and changes nothing.

use muon_adamw::options::{Backend, Dtype};
use muon_adamw::tensor::{Layout, View, ViewMut};
use muon_adamw::{
    Config, Error, Group, MuonAdamW, OnNonFinite, Options, Outcome, Parameter, Update,
};

use crate::cases::{build, fixed_groups};

fn assert_mentions(error: Error, cause: &str) {
    assert!(error.to_string().contains(cause), "{error}");
}

#[test]
fn groups_that_could_not_be_stepped() {
    let (options, matrix) = (Options::default, || Parameter::new("w", &[4, 4]));
    let muon = |shape| Group::muon(options(), [Parameter::new("w", shape)]);
    let cases = [
        (muon(&[4]), "('muon'), parameter 'w': shape (4,) is not a matrix"),
        (muon(&[2, 3, 4]), "muon_shape=(2, 12)"),
        (muon(&[0, 4]), "is empty"),
        (Group::adamw(options(), [matrix(), matrix()]), "'w': it is given twice"),
        (Group::adamw(options(), [matrix().with_dtype(Dtype::Float16)]), "set master_weights"),
        (Group::adamw(Options { lr: -1.0, ..options() }, [matrix()]), "('adamw'): lr=-1.0"),
        (Group::muon(Options { ns_backend: Backend::Plain, ..options() }, [matrix()]), "'plain'"),
    ];
    let mut optimizer = build(&fixed_groups());
    let before = optimizer.to_bytes();
    for (group, cause) in cases {
        assert_mentions(MuonAdamW::new([group.clone()], Config::default()).unwrap_err(), cause);
        assert_mentions(optimizer.add_group(group).unwrap_err(), cause);
        assert!(optimizer.to_bytes() == before && optimizer.state("w").is_none());
    }
    assert_mentions(optimizer.add_group(fixed_groups().remove(0)).unwrap_err(), "given twice");
    assert_mentions(MuonAdamW::new([], Config::default()).unwrap_err(), "at least one parameter");
}

#[test]
fn updates_that_do_not_fit() {
    let mut optimizer = build(&fixed_groups());
    let before = optimizer.to_bytes();
    let mut refuse = |update: Update<'_>, cause| {
        let mut weight = [1.0_f32; 9];
        let error = optimizer.step([Update::new("idle", &mut weight, &[1.0_f32; 9]), update]);
        assert_mentions(error.unwrap_err(), cause);
        assert!(weight == [1.0; 9] && optimizer.to_bytes() == before);
    };
    let (mut weight, gradient) = ([1.0_f32; 32], [1.0_f32; 32]);
    refuse(Update::new("down", &mut weight, &gradient), "'down': this optimizer does not have it");
    refuse(Update::new("idle", &mut weight[..9], &gradient[..9]), "'idle': it is given twice");
    refuse(Update::new("up", &mut weight[1..], &gradient), "weight has shape (31,), not (32,)");
    refuse(Update::new("up", &mut weight, &gradient[..0]), "gradient has shape (0,), not (32,)");
    refuse(Update::new("up", &mut [1.0_f64; 32], &gradient), "is float64, not float32");

    let turned = View::new(&gradient, Layout::contiguous(&[8, 4])).unwrap();
    let mut view = ViewMut::new(&mut weight, Layout::contiguous(&[4, 8])).unwrap();
    refuse(Update::strided("up", view.reborrow(), turned), "has shape (8, 4), not (4, 8)");
    let address = std::ptr::with_exposed_provenance_mut(view.region(true).address);
    // SAFETY: the step refuses this alias before it reads anything.
    let itself =
        unsafe { View::from_raw(address, 32, view.dtype(), view.layout().clone()) }.unwrap();
    refuse(Update::strided("up", view, itself), "shares memory");
}

#[test]
fn options_that_cannot_change_or_are_out_of_range() {
    let mut optimizer = build(&fixed_groups());
    let error = optimizer.change_options(|name, options| {
        options.lr = 0.5;
        options.master_weights &= name != "rest";
    });
    assert_mentions(error.unwrap_err(), "set master_weights");
    let error = optimizer.change_options(|_, options| options.muon_transposed = true);
    assert_mentions(error.unwrap_err(), "muon_transposed cannot change");
    assert_eq!(optimizer.groups(), fixed_groups());

    optimizer.set_lr(f64::INFINITY);
    assert_mentions(optimizer.step([]).unwrap_err(), "lr=inf");
}

#[test]
fn each_policy_for_gradients_that_overflow() {
    let step = |optimizer: &mut MuonAdamW, gradient: f32| {
        optimizer.step([Update::new("block/bias", &mut [0.0_f32; 4], &[gradient; 4])])
    };
    let with = |on_nonfinite| {
        MuonAdamW::new(fixed_groups(), Config { on_nonfinite, ..Config::default() }).unwrap()
    };
    assert_eq!(step(&mut with(OnNonFinite::Ignore), 1e20), Ok(Outcome::Taken));
    assert_mentions(step(&mut with(OnNonFinite::Raise), 1e20).unwrap_err(), "block/bias");

    let mut optimizer = with(OnNonFinite::Skip);
    for last in [1e19, 1e20] {
        assert!((0..49).all(|_| matches!(step(&mut optimizer, 1e20), Ok(Outcome::Skipped(_)))));
        match step(&mut optimizer, last) {
            Ok(outcome) => assert_eq!((outcome, last), (Outcome::Taken, 1e19)),
            Err(error) => assert_mentions(error, "50 in a row"),
        }
    }
    let report = optimizer.report();
    let counts: Vec<_> = report.groups.iter().map(|group| (group.steps, group.nonfinite)).collect();
    assert_eq!((report.skipped_steps, counts), (99, vec![(0, 0), (0, 0), (1, 99)]));
}
