//! Muon on a batch of parameters of one shape.

use candle_core::{Result, Tensor};
use muon_adamw::Options;
use muon_adamw::cpu::NORMUON_EPS;
use muon_adamw::geometry::{Geometry, Part};
use muon_adamw::state::{MOMENTUM, ROW_MOMENT};

use super::batch::Operands;
use super::iteration;
use crate::types::OrCandle;

pub(super) fn step(options: &Options, batch: &mut [Operands]) -> Result<()> {
    if options.grafts() {
        candle_core::bail!("candle's operations have no 'graft_adamw' yet");
    }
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
    let join = |parts: Vec<Tensor>, width: usize| {
        let blocks = parts.iter().map(|part| part.reshape((count, repeats, (), width)));
        Tensor::cat(&blocks.collect::<Result<Vec<_>>>()?, 2)
    };
    let moments: Vec<_> = batch.iter().filter_map(|it| it.state.get(ROW_MOMENT)).collect();
    let normuon = options.normuon_beta2.map(|beta| Tensor::cat(&moments, 0).map(|all| (beta, all)));
    let (normuon, logical) = (normuon.transpose()?, logical.contiguous()?);

    let (mut updates, mut new_moments) = (Vec::new(), Vec::new());
    for &part in &geometry.parts {
        let mut matrices = iteration::orthogonalize(options, &cut(&logical, columns, part)?)?;
        if let Some((beta, moments)) = &normuon {
            new_moments.push(normalize_rows(&mut matrices, &cut(moments, 1, part)?, *beta)?);
        }
        updates.push((matrices * options.lr_scale.factor(repeats * part.size, columns))?);
    }
    if normuon.is_some() {
        let moments = join(new_moments, 1)?.reshape((batch.len(), ()))?;
        for (index, each) in batch.iter_mut().enumerate() {
            each.state.insert(ROW_MOMENT, moments.get(index)?.force_contiguous()?);
        }
    }
    transpose(join(updates, columns)?.reshape(shape)?)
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
