//! A step reserves its memory before it writes. The allocator is global, so there is one test.

use std::alloc::{GlobalAlloc, Layout as Block, System};
use std::sync::atomic::{AtomicIsize, AtomicUsize, Ordering::SeqCst};

use half::bf16;
use muon_adamw::cpu::{Cpu, ElementwiseJob, Jobs, MuonJob, Pool, Prepared, StateViews};
use muon_adamw::options::{Algorithm, Dtype, LrScale, Method};
use muon_adamw::state::{ADAMW_MOMENTS, GRAFT, MASTER, MOMENTUM, ROW_MOMENT};
use muon_adamw::tensor::{Element, Layout, View, ViewMut};
use muon_adamw::{Error, Options, Result, memory};

static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);
/// The bytes that were freed and not yet taken again. As in a real heap, those can always be had.
static FREED: AtomicUsize = AtomicUsize::new(0);
/// How many allocations of fresh memory succeed before one fails.
static UNTIL_FAILURE: AtomicIsize = AtomicIsize::new(-1);

struct Failing;

#[global_allocator]
static ALLOCATOR: Failing = Failing;

// SAFETY: it passes calls on to the system's allocator, or refuses them.
unsafe impl GlobalAlloc for Failing {
    unsafe fn alloc(&self, block: Block) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, SeqCst);
        let reused = FREED.fetch_update(SeqCst, SeqCst, |freed| freed.checked_sub(block.size()));
        if reused.is_err() && UNTIL_FAILURE.fetch_sub(1, SeqCst) == 0 {
            return std::ptr::null_mut();
        }
        // SAFETY: the caller's promise.
        unsafe { System.alloc(block) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, block: Block) {
        FREED.fetch_max(block.size(), SeqCst);
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, block) }
    }
}

/// The tensors of one half-precision parameter. Their axes run backwards, unlike the gradient's.
#[derive(Clone, PartialEq)]
struct Parameter {
    options: Options,
    shape: Vec<usize>,
    weight: Vec<bf16>,
    gradient: Vec<bf16>,
    state: [Vec<f32>; 4],
}

impl Parameter {
    fn new(shape: &[usize], options: Options) -> Self {
        let count = shape.iter().product();
        let gradient: Vec<bf16> = (0..count).map(|at| bf16::from_f32((at as f32).sin())).collect();
        let state = std::array::from_fn(|_| vec![0.5; count]);
        Self { options, shape: shape.to_vec(), weight: gradient.clone(), gradient, state }
    }
}

fn reversed<'a, E: Element>(data: &'a mut [E], shape: &[usize]) -> Result<ViewMut<'a>> {
    let mut layout = Layout::contiguous(shape);
    layout.0.iter_mut().fold(1, |stride, axis| {
        axis.stride = stride;
        stride * axis.size
    });
    ViewMut::new(data, layout)
}

fn model() -> Vec<Parameter> {
    let muon = Options::default;
    let stack = |view: &[usize]| Options { muon_shape: Some(view.to_vec()), ..muon() };
    let adamw = |amsgrad| Options { algorithm: Algorithm::AdamW, amsgrad, ..muon() };
    vec![
        Parameter::new(&[200, 300], Options { normuon_beta2: Some(0.9), ..muon() }),
        Parameter::new(&[300, 200], Options { lr_scale: LrScale::GraftAdamW, ..muon() }),
        Parameter::new(&[400, 400], Options { ns_dtype: Dtype::Float32, ..muon() }),
        Parameter::new(&[300, 400], Options { ns_method: Method::Zolotarev, ..muon() }),
        Parameter::new(&[3, 40], Options { ns_method: Method::Halley, ..muon() }),
        Parameter::new(&[40, 50], Options { ns_steps: 100, ..muon() }),
        Parameter::new(&[3000, 5, 5], stack(&[3000, 5, 5])),
        Parameter::new(&[8, 4, 3, 3], stack(&[8, 36])),
        Parameter::new(&[12, 10], stack(&[8, 15])),
        Parameter::new(&[300, 300], adamw(false)),
        Parameter::new(&[7], adamw(true)),
    ]
}

fn prepare<'a>(cpu: &Cpu, model: &'a mut [Parameter], pool: &Pool) -> Result<Prepared<'a>> {
    let mut jobs = Jobs::default();
    for Parameter { options, shape, weight, gradient, state: [master, first, second, third] } in
        model
    {
        let is_muon = options.algorithm == Algorithm::Muon;
        let [one, two, three] = if is_muon { [MOMENTUM, ROW_MOMENT, GRAFT] } else { ADAMW_MOMENTS };
        let mut state = [
            (MASTER, Some(reversed(master, shape)?)),
            (one, Some(reversed(first, shape)?)),
            (two, Some(reversed(second, if is_muon { &shape[..1] } else { shape })?)),
            (
                three,
                Some(reversed(third, if is_muon { &[1, 3] } else { shape })?)
                    .filter(|_| is_muon || options.amsgrad),
            ),
        ];
        let state = |name: &str| state.iter_mut().find(|entry| entry.0 == name)?.1.take();
        let state = StateViews::new(state, None);
        let (weight, gradient) =
            (reversed(weight, shape)?, View::new(gradient, Layout::contiguous(shape))?);
        match is_muon {
            true => jobs.add_muon(options, weight, gradient, state)?,
            false => jobs.add_adamw(options, 1.0, weight, gradient, state)?,
        }
    }
    cpu.prepare(jobs, true, pool)
}

/// The three parts of a sharded step, side by side, on a parameter with many axes.
fn prepare_parts<'a>(cpu: &Cpu, parameter: &'a mut Parameter, pool: &Pool) -> Result<Prepared<'a>> {
    let Parameter { options, shape, weight, gradient, state: [momentum, direction, master, _] } =
        parameter;
    let input = || View::new(gradient, Layout::contiguous(shape));
    let (momentum, direction) = (reversed(momentum, shape)?, reversed(direction, shape)?);
    let middle = MuonJob::orthogonalize(options, input()?, reversed(weight, shape)?, |_| None)?;
    let mut momentum = Some(momentum);
    let state = StateViews::new(|_| momentum.take(), None);
    let before =
        ElementwiseJob::accumulate(options, Dtype::Float32, input()?, state, Some(direction))?;
    let after = ElementwiseJob::apply(
        options,
        input()?,
        reversed(master, shape)?,
        StateViews::new(|_| None, None),
    )?;
    cpu.prepare(
        Jobs::new(memory::collect([middle])?, memory::collect([before, after])?),
        true,
        pool,
    )
}

#[test]
fn only_prepare_allocates_and_it_survives_each_failure() {
    let (cpu, before) = (Cpu::new().unwrap(), model());
    for pool in [1, 4].map(Pool::new) {
        let options = Options { muon_shape: Some(vec![40, 720]), ..Options::default() };
        let (mut model, mut sharded) = (model(), Parameter::new(&[40, 6, 5, 4, 3, 2], options));
        // The larger step is prepared first and run last.
        let steps = [prepare(&cpu, &mut model, &pool), prepare_parts(&cpu, &mut sharded, &pool)];
        let allocations = ALLOCATIONS.load(SeqCst);
        for step in steps.into_iter().rev() {
            assert!(step.unwrap().run(&pool).iter().any(|norms| norms.change_squared > 0.0));
        }
        assert_eq!(ALLOCATIONS.load(SeqCst), allocations);
        assert!(model.iter().zip(&before).all(|(after, before)| after.state != before.state));
    }

    let mut model = model();
    let failures = (0..).take_while(|&nth| {
        FREED.store(0, SeqCst);
        UNTIL_FAILURE.store(nth, SeqCst);
        let error = prepare(&cpu, &mut model, &Pool::new(4)).err();
        let has_failed = UNTIL_FAILURE.swap(-1, SeqCst) < 0;
        assert_eq!(
            matches!(error, Some(Error::OutOfMemory { .. })),
            has_failed,
            "{nth}: {error:?}"
        );
        has_failed
    });
    assert!(failures.count() >= 10);
    assert!(model == before);
}
