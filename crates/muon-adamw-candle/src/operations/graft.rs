//! `lr_scale="graft_adamw"` on a stack of matrices. What each matrix has once is (matrices, 1, 1).

use candle_core::{Result, Tensor};
use muon_adamw::Options;
use muon_adamw::cpu::{
    GRAFT_AVERAGING, GRAFT_GROWTH, GRAFT_MIN_DAMPING, GRAFT_SIGNAL, GRAFT_SLACK,
};

use super::iteration::factored;

/// Scales the orthogonalised `updates`. Takes and returns statistics of shape (matrices, 1, 3).
pub(super) fn rescale(
    options: &Options,
    updates: &mut Tensor,
    directions: &Tensor,
    gradients: &Tensor,
    statistics: &Tensor,
) -> Result<Tensor> {
    let (beta, (_, rows, columns)) = (options.betas[1], updates.dims3()?);
    let [_, peak, norm] = factored(gradients)?;
    let mean_square = (peak * (norm / ((rows * columns) as f64).sqrt())?)?.sqr()?;
    let old = |column| statistics.narrow(2, column, 1);
    let (v, t, usual) = (old(0)?, (old(1)? + 1.0)?, old(2)?);
    // The first gradient stands for all steps so far.
    let first = (&mean_square * one_less_power(beta, &t)?)?;
    let v = v.eq(0.0)?.where_cond(&first, &((&v * beta)? + (&mean_square * (1.0 - beta))?)?)?;

    let [short, long] = [rows.min(columns), rows.max(columns)].map(|side| (side as f64).sqrt());
    let [unit, peak, norm] = factored(directions)?;
    let alignment = ((unit * &*updates)?.sum_keepdim(2)?.sum_keepdim(1)? / &norm)?;
    let rms = (peak * (norm / (short * long))?)?;
    let size = size(options, [&v, &t, &usual], &rms, &(alignment / short)?)?;
    let averaged = (&usual + ((&size - &usual)? * GRAFT_AVERAGING)?)?;
    // A zero gradient, as of an expert without tokens, says nothing about the usual size.
    let new = [v, t, mean_square.eq(0.0)?.where_cond(&usual, &averaged)?];
    let factor = (size * long)?;
    // A product would keep a NaN.
    let moves = factor.gt(0.0)?.broadcast_as(updates.shape())?;
    *updates = moves.where_cond(&updates.broadcast_mul(&factor)?, &updates.zeros_like()?)?;
    Tensor::cat(&new, 2)
}

/// 1 − baseᵗ, as 2h / (1 + h), which keeps its digits near 0. candle has no expm1.
fn one_less_power(base: f64, t: &Tensor) -> Result<Tensor> {
    let h = (t * (-0.5 * base.ln()))?.tanh()?;
    (&h * 2.0)? / (&h + 1.0)?
}

/// The factor on O over the root of the longer side, by the formulas of docs/auto.md. `rms` is that
/// of U, and `alignment` is ⟨X, O⟩ over the root of the shorter side.
fn size(
    options: &Options,
    [v, t, usual]: [&Tensor; 3],
    rms: &Tensor,
    alignment: &Tensor,
) -> Result<Tensor> {
    let mu = options.momentum;
    // The sums of the weights that U gives the gradients, and of their squares.
    let sum_of_powers = |base: f64| one_less_power(base, t)? / (1.0 - base);
    let (mut weight, mut squares) = (sum_of_powers(mu)?, sum_of_powers(mu * mu)?);
    if options.nesterov {
        (weight, squares) = (weight.affine(mu, 1.0)?, squares.affine(mu * mu, 1.0 + 2.0 * mu)?);
    }
    let average = (rms / weight)?;
    let root = (v.sqrt()? / one_less_power(options.betas[1], t)?.sqrt()?)?.maximum(&average)?;
    let root = (root + options.eps)?;
    let signal = ((rms / &root)? / (squares.sqrt()? * GRAFT_SIGNAL)?)?;
    let damping = signal.powf(3.0)?.clamp(GRAFT_MIN_DAMPING, 1.0)?;
    let size = ((damping * average)? / (root * alignment)?)?;
    let limit = usual.affine(GRAFT_GROWTH, GRAFT_SLACK)?;
    let is_valid = (alignment.gt(0.0)? * size.lt(f64::INFINITY)?)?;
    is_valid.where_cond(&size.minimum(&limit)?, &size.zeros_like()?)
}
