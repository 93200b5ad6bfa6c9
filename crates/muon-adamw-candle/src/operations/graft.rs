//! `lr_scale="graft_adamw"` on a stack of matrices. What each matrix has once is (matrices, 1, 1).

use candle_core::{Result, Tensor};
use muon_adamw::Options;
use muon_adamw::cpu::{GRAFT_FACTOR, GRAFT_MIN_DAMPING};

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
    let v = ((old(0)? * beta)? + (mean_square * (1.0 - beta))?)?;
    let new = [v, (old(1)? + 1.0)?, old(2)?.affine(options.momentum, 1.0)?];

    let [unit, peak, norm] = factored(directions)?;
    let alignment = ((unit * &*updates)?.sum_keepdim(2)?.sum_keepdim(1)? / &norm)?;
    let factor = rule(options, &new, [rows, columns], &(peak * norm)?, &alignment)?;
    // A product would keep a NaN.
    let moves = factor.gt(0.0)?.broadcast_as(updates.shape())?;
    *updates = moves.where_cond(&updates.broadcast_mul(&factor)?, &updates.zeros_like()?)?;
    Tensor::cat(&new, 2)
}

/// The factor on O that makes its first-order descent about Adam's, with one second moment for the
/// matrix. This is grafting (Agarwal et al.), and the floor on √v̂ is Adafactor's update clipping
/// (Shazeer and Stern). `norm` is ‖U‖, and `alignment` is ⟨X, O⟩.
fn rule(
    options: &Options,
    [v, t, w]: &[Tensor; 3],
    [rows, columns]: [usize; 2],
    norm: &Tensor,
    alignment: &Tensor,
) -> Result<Tensor> {
    let weight = if options.nesterov { &w.affine(options.momentum, 1.0)? } else { w };
    let norm = (norm / weight)?;
    let rms = (&norm / ((rows * columns) as f64).sqrt())?;
    // 1 − β₂ᵗ = 2h / (1 + h), which keeps its digits near 0. candle has no expm1.
    let h = (t * (-0.5 * options.betas[1].ln()))?.tanh()?;
    let root = (v.sqrt()? * ((&h + 1.0)? / (&h * 2.0)?)?.sqrt()?)?.maximum(&rms)?;
    let noise = ((1.0 - options.momentum) / (1.0 + options.momentum)).sqrt();
    let damping = ((rms / &root)? / noise)?.clamp(GRAFT_MIN_DAMPING, 1.0)?;
    let factor = (((norm * GRAFT_FACTOR)? * damping)? / ((root + options.eps)? * alignment)?)?;
    let limit = (t * rows.max(columns) as f64)?.sqrt()?;
    let is_valid = (alignment.gt(0.0)? * factor.lt(f64::INFINITY)?)?;
    is_valid.where_cond(&factor.minimum(&limit)?, &factor.zeros_like()?)
}
