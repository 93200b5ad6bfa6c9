//! Both of the adapter's back ends, on the CPU device, against the slice API.

mod model;

use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Result, Tensor, Var};
use candle_nn::Optimizer;
use model::{BACKENDS, Model, SHAPES, distance, noise, values};
use muon_adamw::Update;
use muon_adamw::options::{
    Algorithm, Backend, Coefficients, CompactMaster, Dtype, LrScale, Method, StateDtype,
};
use muon_adamw_candle::{Config, MuonAdamW, Options, Outcome, Override, Role};

#[test]
fn both_back_ends_take_the_steps_of_the_slice_api() -> Result<()> {
    let exact = || Options { ns_dtype: Dtype::Float64, ..Options::default() };
    let grafted = || Options { lr_scale: LrScale::GraftAdamW, ..exact() };
    let variants = [
        Options { betas: [0.9, 0.999], eps: 0.1, ns_eps: 0.5, ..grafted() },
        Options { betas: [0.9, 0.0], nesterov: false, maximize: true, ..grafted() },
        Options { normuon_beta2: Some(0.9), cautious_decay: true, ..grafted() },
        exact(),
        Options { ns_method: Method::Halley, ..grafted() },
        Options { ns_method: Method::Zolotarev, ..exact() },
        Options { ns_coefficients: Coefficients::Cubic5, ..exact() },
        Options { ns_batch_max_bytes: Some(1), ..exact() },
        Options { nesterov: false, maximize: true, amsgrad: true, ns_batched: false, ..exact() },
        Options { normuon_beta2: Some(0.9), cautious_decay: true, ns_eps: 0.5, ..exact() },
        Options {
            ns_coefficients: Coefficients::PolarExpress,
            lr_scale: LrScale::Spectral,
            ..exact()
        },
    ];
    for (options, backend) in
        variants.iter().flat_map(|options| BACKENDS.map(|backend| (options, backend)))
    {
        let model = Model::new(&SHAPES, DType::F64)?;
        let groups = model.optimizer(Backend::Native, options)?.groups().to_vec();
        let mut slices = muon_adamw::MuonAdamW::new(groups, Default::default()).unwrap();
        let (mut optimizer, mut expected) = (model.optimizer(backend, options)?, model.values());
        for step in 0..4 {
            let grads = model.gradients(step)?;
            let flat: Vec<_> = model.vars.iter().map(|var| grads.get(var).map(values)).collect();
            let all = SHAPES.iter().zip(&mut expected).zip(&flat);
            let updates =
                all.filter_map(|(((name, _), w), g)| Some(Update::new(name, w, g.as_ref()?)));
            assert_eq!(slices.step(updates).unwrap(), optimizer.try_step(&grads)?);
            let allowed = if backend == Backend::Native { 0.0 } else { 1e-12 };
            assert!(distance(&model.values(), &expected) <= allowed, "{options:?} {backend:?}");
        }
        assert_eq!(optimizer.report().metrics(), slices.report().metrics());
    }
    Ok(())
}

#[test]
fn the_back_ends_agree_on_other_types_and_on_update_ratios() -> Result<()> {
    let options = Options { ns_dtype: Dtype::Float32, ..Options::default() };
    // A half-precision weight near a tie may round either way.
    for (dtype, allowed) in [(DType::F32, 1e-5), (DType::F16, 1e-3), (DType::BF16, 8e-3)] {
        let [native, operations] = BACKENDS.map(|backend| {
            let model = Model::new(&SHAPES, dtype)?;
            let settings = muon_adamw::Config { track_updates: true, ..Default::default() };
            let config = model.config(backend, &options).settings(settings);
            let mut optimizer = MuonAdamW::new(model.vars.clone(), config)?;
            model.train(&mut optimizer, 0..2)?;
            model.vars[2].set(&model.vars[2].ones_like()?)?;
            let before = model.values();
            model.train(&mut optimizer, 2..3)?;
            Result::Ok((before, model.values(), optimizer.report().metrics()))
        });
        let ((before, after, metrics), (_, other, other_metrics)) = (native?, operations?);
        assert!(distance(&after, &other) < allowed);
        assert!(after[2].iter().all(|value| (value - 1.0).abs() < 0.02));
        assert!(metrics.iter().all(|(key, value)| (other_metrics[key] - value).abs() < 1e-6));
        if dtype == DType::F32 {
            // "hidden.0" had no gradient, and counts in the norm of its group.
            let ratio =
                distance(&before[5..8], &after[5..8]) / distance(&before[5..8], &[vec![0.0; 480]]);
            assert!((metrics["muon_decay.2/update_ratio"] / ratio - 1.0).abs() < 1e-5);
        }
    }
    Ok(())
}

#[test]
fn a_resume_is_exact_and_a_truncated_file_changes_nothing() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let [path, cut] = ["whole", "cut"].map(|name| folder.path().join(name));
    let options = Options { normuon_beta2: Some(0.9), amsgrad: true, ..Options::default() };
    let options = Options { lr_scale: LrScale::GraftAdamW, ..options };
    for backend in BACKENDS {
        let [unbroken, model] =
            [Model::new(&SHAPES, DType::BF16)?, Model::new(&SHAPES, DType::BF16)?];
        unbroken.train(&mut unbroken.optimizer(backend, &options)?, 0..4)?;
        let mut optimizer = model.optimizer(backend, &options)?;
        model.train(&mut optimizer, 0..2)?;
        optimizer.save(&path)?;
        std::fs::write(&cut, std::fs::read(&path)?.split_last().unwrap().1)?;

        let mut optimizer = model.optimizer(backend, &options)?;
        optimizer.load(&path)?;
        model.train(&mut optimizer, 2..3)?;
        assert!(optimizer.load(&cut).unwrap_err().to_string().contains("truncated"));
        model.train(&mut optimizer, 3..4)?;
        assert_eq!(model.values(), unbroken.values());
    }
    Ok(())
}

#[test]
fn bad_gradients_change_nothing() -> Result<()> {
    for backend in BACKENDS {
        let model = Model::new(&SHAPES, DType::F32)?;
        let (mut optimizer, before) =
            (model.optimizer(backend, &Options::default())?, model.values());
        let mut step = |bias: Tensor| {
            let mut grads = model.gradients(0)?;
            grads.insert(&model.vars[0], bias);
            optimizer.try_step(&grads)
        };
        for poison in [f32::NAN, f32::NEG_INFINITY, 1e20] {
            let outcome =
                step(Tensor::new(&[1.0, 1.0, poison, 1.0, 1.0, 1.0, 1.0], &Device::Cpu)?)?;
            assert!(matches!(outcome, Outcome::Skipped(skip) if skip.parameters == ["bias"]));
        }
        let mut refusal =
            |count, dtype| step(Tensor::ones(count, dtype, &Device::Cpu).unwrap()).unwrap_err();
        assert!(refusal(6, DType::F32).to_string().contains("has shape (6,), not (7,)"));
        assert!(refusal(7, DType::U8).to_string().contains("\"bias\" is U8"));
        assert_eq!((model.values(), optimizer.report().skipped_steps), (before, 3));
    }
    Ok(())
}

#[test]
fn the_size_of_a_muon_gradient_does_not_matter() -> Result<()> {
    for backend in BACKENDS {
        let after = |scale: f64| {
            let model = Model::new(&SHAPES, DType::F32)?;
            let options = Options { ns_dtype: Dtype::Float32, ns_eps: 0.0, ..Options::default() };
            let mut grads = GradStore::default();
            grads.insert(&model.vars[5], (noise(&[8, 20], 9)? * scale)?.to_dtype(DType::F32)?);
            model.optimizer(backend, &options)?.step(&grads)?;
            Result::Ok(model.values())
        };
        assert!(distance(&after(1.0)?, &after(1e30)?) < 1e-5);
        assert!(distance(&after(1.0)?, &after(1e-30)?) < 1e-5);
        let untrained = Model::new(&SHAPES, DType::F32)?.values();
        assert!((after(0.0)?[5][0] / untrained[5][0] - 0.998).abs() < 1e-6);
    }
    Ok(())
}

#[test]
fn the_back_ends_graft_alike_at_any_size_of_gradient() -> Result<()> {
    let options = Options { lr: 1.0, ns_dtype: Dtype::Float32, ..Options::default() };
    let options = Options { lr_scale: LrScale::GraftAdamW, betas: [0.9, 0.999], ..options };
    for scale in [0.0, 1e-30, 1e-8, 1.0, 1.8e19] {
        let [native, operations] = BACKENDS.map(|backend| {
            let (model, mut grads) = (Model::new(&SHAPES, DType::F32)?, GradStore::default());
            let (var, mut optimizer) = (&model.vars[5], model.optimizer(backend, &options)?);
            var.set(&var.zeros_like()?)?;
            for seed in 0..3 {
                let gradient = (noise(&[8, 20], seed)? * scale)?;
                grads.insert(var, gradient.to_dtype(DType::F32)?);
                assert_eq!(optimizer.try_step(&grads)?, Outcome::Taken);
            }
            Result::Ok([values(var)])
        });
        let (native, operations) = (native?, operations?);
        let moved = distance(&native, &[vec![0.0; 160]]);
        assert!((moved > 0.0) == (scale > 0.0) && distance(&native, &operations) <= 2e-5 * moved);
    }
    Ok(())
}

#[test]
fn thousands_of_variables_that_are_their_own_gradients() -> Result<()> {
    let names: Vec<String> = (0..5000).map(|index| index.to_string()).collect();
    let shapes: Vec<(&str, &[usize])> = names.iter().map(|name| (&**name, &[2][..])).collect();
    let model = Model::new(&shapes, DType::F64)?;
    let config = Config::new(&model.varmap, Options { lr: 0.5, eps: 0.0, ..Options::default() });
    let (mut grads, before) = (GradStore::default(), model.values());
    model.vars.iter().for_each(|var| drop(grads.insert(var, var.as_tensor().clone())));
    MuonAdamW::new(model.vars.clone(), config)?.step(&grads)?;
    let expected = before.iter().flatten().map(|weight| weight - 0.5 * weight.signum()).collect();
    assert!(distance(&model.values(), &[expected]) < 1e-12);
    Ok(())
}

#[test]
fn roles_are_declared_and_audited() -> Result<()> {
    let model = Model::new(&SHAPES, DType::F32)?;
    let config = || model.config(Backend::Auto, &Options::default());
    let refusal = |vars, config| MuonAdamW::new(vars, config).unwrap_err().to_string();
    let bare = Config::new(&model.varmap, Options::default());
    assert!(refusal(model.vars[..3].into(), bare).contains(r#"["conv", "embed"] have no role"#));
    let typo = config().role("embde", Role::Head);
    assert!(refusal(model.vars.clone(), typo).contains(r#"the nearest names are ["embed""#));
    let stranger = vec![Var::zeros(2, DType::F32, &Device::Cpu)?];
    assert!(refusal(stranger, config()).contains("not in the config's VarMap"));

    model.varmap.data().lock().unwrap().insert("head".into(), model.vars[2].clone());
    let choice = Override { algorithm: Some(Algorithm::AdamW), ..Override::default() };
    let config = config().role("head", Role::Head).overriding("hidden.*", choice);
    let mut optimizer = MuonAdamW::new(model.vars[1..].into(), config)?;
    assert_eq!(optimizer.routing().numel(Algorithm::AdamW), 60 + 3 * 160 + 1);
    assert!(optimizer.audit(&model.varmap, |name| name == "bias")?[0].contains("1 frozen"));
    let error = optimizer.audit(&model.varmap, |_| false).unwrap_err();
    assert!(error.to_string().contains("missing from the optimizer: 'bias'"));

    for lr in [0.0, 0.04] {
        optimizer.set_learning_rate(lr);
        let adamw_lr = optimizer.groups().last().unwrap().options.lr;
        assert_eq!((optimizer.learning_rate(), adamw_lr), (lr, lr / 4.0));
    }
    Ok(())
}

#[test]
fn compact_storage_runs_natively_and_its_checkpoint_loads_where_it_is_refused() -> Result<()> {
    let shapes = SHAPES.map(|(name, shape)| match name {
        "embed" | "hidden.1" => (name, &[64, 80][..]),
        _ => (name, shape),
    });
    let (state_dtype, compact_master) = (Some(StateDtype::Int8), Some(CompactMaster::Remainder));
    let wide = Options { ns_dtype: Dtype::Float32, ..Options::default() };
    let compact = Options { state_dtype, compact_master, ..wide.clone() };
    let [model, twin] = [Model::new(&shapes, DType::BF16)?, Model::new(&shapes, DType::BF16)?];
    let refusal = model.optimizer(Backend::Torch, &compact).unwrap_err().to_string();
    assert!(refusal.contains("leave both None"), "{refusal}");

    let mut native = model.optimizer(Backend::Native, &compact)?;
    model.train(&mut native, 0..2)?;
    assert!(native.report().groups.iter().any(|group| group.state_dtype == Some(Dtype::Int8)));
    let folder = tempfile::tempdir()?;
    native.save(folder.path().join("optimizer"))?;

    let settings = muon_adamw::Config { keep_execution_options: true, ..Default::default() };
    let config = twin.config(Backend::Torch, &wide).settings(settings);
    let mut operations = MuonAdamW::new(twin.vars.clone(), config)?;
    operations.load(folder.path().join("optimizer"))?;
    twin.vars.iter().zip(&model.vars).try_for_each(|(to, from)| match from.elem_count() {
        0 => Ok(()),
        _ => to.set(from),
    })?;
    let before = model.values();
    model.train(&mut native, 2..3)?;
    twin.train(&mut operations, 2..3)?;
    assert!(distance(&twin.values(), &model.values()) < 0.1 * distance(&before, &model.values()));
    Ok(())
}
