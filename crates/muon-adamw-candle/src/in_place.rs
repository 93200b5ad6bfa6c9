//! Lends CPU variables to the core, which steps them where they lie.

use std::cell::Cell;
use std::collections::HashSet;

use candle_core::{CpuStorage, InplaceOp1, Layout, Result, Storage, Tensor, bail};
use muon_adamw::optimizer::{Host, Ledger};
use muon_adamw::tensor::{View, ViewMut};
use muon_adamw::{Outcome, Update, tensor};

use crate::optimizer::Active;
use crate::types::OrCandle;

/// Each variable takes some stack. More of them than this get a thread whose stack has the room.
const MOST_ON_CALLERS_STACK: usize = 128;
const STACK_PER_VARIABLE: usize = 16 << 10;
const STACK_FOR_KERNELS: usize = 8 << 20;

pub(crate) fn step(
    host: &mut Host,
    ledger: &mut Ledger,
    active: Vec<Active<'_>>,
) -> Result<Outcome> {
    if active.len() <= MOST_ON_CALLERS_STACK {
        return step_here(host, ledger, active);
    }
    let stack = STACK_FOR_KERNELS + STACK_PER_VARIABLE * active.len();
    std::thread::scope(|scope| {
        let builder = std::thread::Builder::new().stack_size(stack);
        let thread = builder.spawn_scoped(scope, || step_here(host, ledger, active))?;
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

fn step_here(host: &mut Host, ledger: &mut Ledger, mut active: Vec<Active<'_>>) -> Result<Outcome> {
    // A gradient in a weight's own storage would hold the lock that the weight needs.
    let address = |tensor: &Tensor| std::ptr::from_ref(&*tensor.storage_and_layout().0).addr();
    let weights: HashSet<usize> = active.iter().map(|each| address(each.var)).collect();
    for each in active.iter_mut().filter(|each| weights.contains(&address(&each.gradient))) {
        each.gradient = each.gradient.copy()?;
    }
    let names: Vec<_> =
        active.iter().map(|each| ledger.parameter(each.number).0.name.clone()).collect();
    let locks: Vec<_> = active.iter().map(|each| each.gradient.storage_and_layout()).collect();
    let gradients = locks.iter().map(|(storage, layout)| view(storage, layout));
    let gradients = gradients.collect::<Result<Vec<_>>>()?;
    with_weights(&active, Vec::new(), &mut |weights| {
        let lent = names.iter().zip(weights).zip(&gradients);
        let updates =
            lent.map(|((name, weight), view)| Update::strided(name, weight, view.reborrow()));
        host.step(ledger, updates.collect()).or_candle()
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

/// Calls `run` with every weight at once. candle lends a storage only inside a callback, under
/// its write lock, so the callbacks nest.
fn with_weights(
    active: &[Active<'_>],
    lent: Vec<ViewMut<'_>>,
    run: &mut dyn FnMut(Vec<ViewMut<'_>>) -> Result<Outcome>,
) -> Result<Outcome> {
    let Some((first, rest)) = active.split_first() else { return run(lent) };
    let mut outcome = Outcome::Taken;
    first.var.inplace_op1(&Once::new(|storage, layout| {
        let mut lent: Vec<ViewMut<'_>> = lent;
        lent.push(view_mut(storage, layout)?);
        outcome = with_weights(rest, lent, run)?;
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
