//! Passes CPU variables to the core's CPU back end, which updates them in place.

use std::cell::Cell;

use candle_core::{CpuStorage, InplaceOp1, Layout, Result, Storage, Tensor, Var, bail};
use muon_adamw::tensor::{View, ViewMut};
use muon_adamw::{MuonAdamW, Outcome, memory, tensor};

use crate::types::OrCandle;

/// Each variable takes some stack. More of them than this get a thread whose stack has the room.
const MOST_ON_CALLERS_STACK: usize = 128;
const STACK_PER_VARIABLE: usize = 16 << 10;
const STACK_FOR_KERNELS: usize = 8 << 20;

/// A variable's index in the optimizer, the variable, and a gradient in storage of its own.
type Active<'a> = (usize, (&'a Var, Tensor));

pub(crate) fn step(core: &mut MuonAdamW, active: &[Active<'_>]) -> Result<Outcome> {
    if active.len() <= MOST_ON_CALLERS_STACK {
        return step_here(core, active);
    }
    let stack = STACK_FOR_KERNELS + STACK_PER_VARIABLE * active.len();
    std::thread::scope(|scope| {
        let builder = std::thread::Builder::new().stack_size(stack);
        let thread = builder.spawn_scoped(scope, || step_here(core, active))?;
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

fn step_here(core: &mut MuonAdamW, active: &[Active<'_>]) -> Result<Outcome> {
    let locks = active.iter().map(|(_, (_, gradient))| gradient.storage_and_layout());
    let locks = memory::collect(locks).or_candle()?;
    with_weights(active, memory::with_capacity(active.len()).or_candle()?, &mut |weights| {
        let mut inputs = memory::with_capacity(active.len()).or_candle()?;
        for (((index, _), weight), (storage, layout)) in active.iter().zip(weights).zip(&locks) {
            inputs.push((*index, (weight, view(storage, layout)?)));
        }
        core.step_by_index(inputs).or_candle()
    })
}

/// Evaluates `$body` with `$values` as the vector in a floating-point storage.
macro_rules! with_values {
    ($storage:expr, $values:ident => $body:expr) => {
        match $storage {
            CpuStorage::BF16($values) => $body.or_candle(),
            CpuStorage::F16($values) => $body.or_candle(),
            CpuStorage::F32($values) => $body.or_candle(),
            CpuStorage::F64($values) => $body.or_candle(),
            _ => bail!("a tensor is not of a floating-point type"),
        }
    };
}

fn view<'a>(storage: &'a Storage, layout: &Layout) -> Result<View<'a>> {
    let Storage::Cpu(storage) = storage else { bail!("a gradient is not on the CPU") };
    let (start, axes) =
        (layout.start_offset(), tensor::Layout::new(layout.dims(), layout.stride()));
    with_values!(storage, values => View::new(values.get(start..).unwrap_or_default(), axes))
}

fn view_mut<'a>(storage: &'a mut CpuStorage, layout: &Layout) -> Result<ViewMut<'a>> {
    let (start, axes) =
        (layout.start_offset(), tensor::Layout::new(layout.dims(), layout.stride()));
    with_values!(storage, values => ViewMut::new(values.get_mut(start..).unwrap_or_default(), axes))
}

/// Calls `run` with every weight at once. candle gives access to a storage only inside a callback, under
/// its write lock, so the callbacks nest.
fn with_weights(
    active: &[Active<'_>],
    borrowed: Vec<ViewMut<'_>>,
    run: &mut dyn FnMut(Vec<ViewMut<'_>>) -> Result<Outcome>,
) -> Result<Outcome> {
    let Some(((_, (var, _)), rest)) = active.split_first() else { return run(borrowed) };
    let mut outcome = Outcome::Taken;
    var.inplace_op1(&Once::new(|storage, layout| {
        let mut borrowed: Vec<ViewMut<'_>> = borrowed;
        borrowed.push(view_mut(storage, layout)?);
        outcome = with_weights(rest, borrowed, run)?;
        Ok(())
    }))?;
    Ok(outcome)
}

/// A closure as an in-place operation.
struct Once<F>(Cell<Option<F>>);

impl<F: FnOnce(&mut CpuStorage, &Layout) -> Result<()>> Once<F> {
    fn new(body: F) -> Self {
        Self(Cell::new(Some(body)))
    }
}

impl<F: FnOnce(&mut CpuStorage, &Layout) -> Result<()>> InplaceOp1 for Once<F> {
    fn name(&self) -> &'static str {
        "muon-adamw"
    }

    fn cpu_fwd(&self, storage: &mut CpuStorage, layout: &Layout) -> Result<()> {
        self.0.take().map_or(Ok(()), |body| body(storage, layout))
    }
}
