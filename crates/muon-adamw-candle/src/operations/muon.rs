//! Muon on a batch of parameters of one shape.

use candle_core::{Result, Tensor};
use muon_adamw::cpu::NORMUON_EPS;
use muon_adamw::geometry::{Geometry, Part};
use muon_adamw::state::{GRAFT, MOMENTUM, ROW_MOMENT};
use muon_adamw::{Options, State};

use super::batch::Operands;
use super::{graft, iteration};
use crate::types::OrCandle;

pub(super) fn step(options: &Options, batch: &mut [Operands]) -> Result<()> {
    let directions = batch.iter_mut().map(|each| accumulate(options, each));
    let directions = Tensor::stack(&directions.collect::<Result<Vec<_>>>()?, 0)?;
    let updates = orthogonalize(options, directions, batch)?;
    for (index, Operands { weight, .. }) in batch.iter_mut().enumerate() {
        let (update, decay) = (updates.get(index)?, options.lr * options.weight_decay);
        let mut kept = (&*weight * (1.0 - decay))?;
        if options.cautious_decay {
            kept = (&update * &*weight)?.ge(0.0)?.where_cond(&kept, weight)?;
        }
        *weight = (kept - (update * options.lr)?)?;
    }
    Ok(())
}

/// Updates the momentum, and returns the direction.
fn accumulate(
    options: &Options,
    Operands { gradient, state, .. }: &mut Operands,
) -> Result<Tensor> {
    let momentum = ((&state[MOMENTUM] * options.momentum)? + &*gradient)?;
    state.insert(MOMENTUM, momentum.clone());
    if options.nesterov { &*gradient + (momentum * options.momentum)? } else { Ok(momentum) }
}

/// The scaled updates of a stack of directions.
fn orthogonalize(options: &Options, directions: Tensor, batch: &mut [Operands]) -> Result<Tensor> {
    let geometry = Geometry::new(&directions.dims()[1..], options).or_candle()?;
    let Geometry { transposed, repeats, period, columns, .. } = geometry;
    let transpose = |stack: Tensor| if transposed { stack.t() } else { Ok(stack) };
    let (logical, count) = (transpose(directions)?, batch.len() * geometry.count);
    let shape = logical.shape().clone();

    let cut = |stack: &Tensor, width: usize, Part { start, size }| {
        let rows = stack.reshape((count, repeats, period, width))?;
        rows.narrow(2, start, size)?.reshape((count, repeats * size, width))
    };
    let stacked = |name| {
        let each: Vec<_> = batch.iter().filter_map(|it| it.state.get(name)).collect();
        (!each.is_empty()).then(|| Tensor::cat(&each, 0)).transpose()
    };
    let (moments, statistics, logical) =
        (stacked(ROW_MOMENT)?, stacked(GRAFT)?, logical.contiguous()?);
    let gradients: Vec<_> = batch.iter().map(|each| &each.gradient).collect();
    let gradients =
        options.grafts().then(|| transpose(Tensor::stack(&gradients, 0)?)?.contiguous());
    let grafted = statistics.zip(gradients.transpose()?);

    let (mut updates, mut new_state) = (Vec::new(), State::<Vec<Tensor>>::new());
    for (index, &part) in geometry.parts.iter().enumerate() {
        let directions = cut(&logical, columns, part)?;
        let mut matrices = iteration::orthogonalize(options, &directions)?;
        if let Some((beta, moments)) = options.normuon_beta2.zip(moments.as_ref()) {
            let new = normalize_rows(&mut matrices, &cut(moments, 1, part)?, beta)?;
            new_state.entry(ROW_MOMENT).or_default().push(new.reshape((count, repeats, ()))?);
        }
        if let Some((statistics, gradients)) = &grafted {
            let old = statistics.reshape((count, (), 3))?.narrow(1, index, 1)?;
            let gradients = cut(gradients, columns, part)?;
            let new = graft::rescale(options, &mut matrices, &directions, &gradients, &old)?;
            new_state.entry(GRAFT).or_default().push(new);
        }
        let scaled = (matrices * options.lr_scale.factor(repeats * part.size, columns))?;
        updates.push(scaled.reshape((count, repeats, (), columns))?);
    }
    for (name, parts) in new_state {
        let all = Tensor::cat(&parts, 2)?.reshape((batch.len(), ()))?;
        for (index, Operands { state, .. }) in batch.iter_mut().enumerate() {
            let new = all.get(index)?.force_contiguous()?.reshape(state[name].shape())?;
            state.insert(name, new);
        }
    }
    transpose(Tensor::cat(&updates, 2)?.reshape(shape)?)
}

/// NorMuon: evens out the rows of each matrix and keeps its norm. Returns the new moments.
fn normalize_rows(matrices: &mut Tensor, moments: &Tensor, beta: f64) -> Result<Tensor> {
    let squares = matrices.sqr()?.sum_keepdim(2)?;
    let moments = ((moments * beta)? + (&squares * ((1.0 - beta) / matrices.dim(2)? as f64))?)?;
    let factors = (moments.sqrt()? + NORMUON_EPS)?.recip()?;
    let after = (&squares * factors.sqr()?)?.sum_keepdim(1)?.maximum(f32::MIN_POSITIVE as f64)?;
    let restore = (squares.sum_keepdim(1)? / after)?.sqrt()?;
    *matrices = matrices.broadcast_mul(&factors.broadcast_mul(&restore)?)?;
    Ok(moments)
}
