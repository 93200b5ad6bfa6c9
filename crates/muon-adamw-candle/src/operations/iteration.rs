//! Interprets the core's Newton-Schulz recipe on a stack of matrices.

use candle_core::{DType, Result, Tensor};
use muon_adamw::Options;
use muon_adamw::options::Dtype;
use muon_adamw::recipe::{self, Arithmetic, Product, Recipe, Slot};

use crate::types::candle_dtype;

/// The type of the products. It is never a 16-bit one: candle has no product that adds a term, so
/// each would be rounded several times.
pub(super) fn working_dtype(options: &Options) -> Dtype {
    recipe::working_dtype(options, false)
}

/// Takes and returns (matrices, rows, columns).
pub(super) fn orthogonalize(options: &Options, stack: &Tensor) -> Result<Tensor> {
    let (_, rows, columns) = stack.dims3()?;
    let (short, long, working) = (rows.min(columns), rows.max(columns), working_dtype(options));
    let recipe = Recipe::new(options, Arithmetic::General, short, long);
    let turned = |x: Tensor| if rows > columns { x.t() } else { Ok(x) };

    let dtype = candle_dtype(working.widened());
    let precise = stack.to_dtype(if dtype == DType::F64 { dtype } else { stack.dtype() })?;
    let mut x = turned(normalize(&precise, &recipe)?.to_dtype(dtype)?)?.contiguous()?;
    let identity = Tensor::eye(short, dtype, stack.device())?;
    for run in &recipe.runs {
        let gram = x.matmul(&x.t()?)?;
        let mut slots = [gram.clone(), gram.clone(), gram];
        for &Product { target, left, right, alpha, beta, gamma } in &run.products {
            let left = &slots[left as usize];
            let mut result = left.matmul(&slots[right as usize])?;
            if (alpha, beta, gamma) != (1.0, 0.0, 0.0) {
                result =
                    ((result * alpha)? + (left * beta)?)?.broadcast_add(&(&identity * gamma)?)?;
            }
            slots[target as usize] = result;
        }
        x = slots[Slot::Q as usize].matmul(&x)?;
    }
    turned(x)?.to_dtype(stack.dtype())
}

/// X / (margin·‖X‖ + eps), by way of X / max|X|, whose squares can neither overflow nor vanish.
fn normalize(stack: &Tensor, recipe: &Recipe) -> Result<Tensor> {
    let tiny =
        if stack.dtype() == DType::F64 { f64::MIN_POSITIVE } else { f32::MIN_POSITIVE.into() };
    let peak = stack.abs()?.max_keepdim(2)?.max_keepdim(1)?.maximum(tiny)?;
    let unit = stack.broadcast_div(&peak)?;
    let norm = unit.sqr()?.sum_keepdim(2)?.sum_keepdim(1)?.sqrt()?;
    let divisor = ((norm * recipe.norm_margin)? + (peak.recip()? * recipe.eps)?)?;
    unit.broadcast_div(&divisor.maximum(tiny)?)
}
