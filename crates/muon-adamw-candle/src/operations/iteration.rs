//! Interprets the core's Newton-Schulz recipe on a stack of matrices.

use candle_core::{DType, Device, Error, Result, Tensor};
use muon_adamw::Options;
use muon_adamw::cpu::{Pool, rational_of_grams};
use muon_adamw::options::Dtype;
use muon_adamw::recipe::{Arithmetic, Precision, Product, Rational, Recipe, Run, Slot};

/// It has no 16-bit runs: candle has no product that adds a term, so each would be rounded
/// several times.
fn recipe(options: &Options, short: usize, long: usize) -> Recipe {
    Recipe::new(options, Arithmetic::General, short, long)
}

/// The widest type of the products, which does not depend on the shape.
pub(super) fn working_dtype(options: &Options) -> Dtype {
    recipe(options, 1, 1).runs[0].precision.dtype()
}

/// Takes and returns (matrices, rows, columns).
pub(super) fn orthogonalize(options: &Options, stack: &Tensor) -> Result<Tensor> {
    let (_, rows, columns) = stack.dims3()?;
    let recipe = recipe(options, rows.min(columns), rows.max(columns));
    let turned = |x: Tensor| if rows > columns { x.t() } else { Ok(x) };
    // Metal has no float64 products, so they are tried there only if they were asked for.
    let has_float64 = !stack.device().is_metal() || options.ns_dtype == Dtype::Float64;
    let dtype = |run: &Run| match run.precision {
        Precision::Float64 if has_float64 => DType::F64,
        _ => DType::F32,
    };

    let first = dtype(&recipe.runs[0]);
    let precise = stack.to_dtype(if first == DType::F64 { first } else { stack.dtype() })?;
    let mut x = turned(normalize(&precise, &recipe)?.to_dtype(first)?)?.contiguous()?;
    for run in &recipe.runs {
        x = x.to_dtype(dtype(run))?;
        let gram = x.matmul(&x.t()?)?;
        let q = match &recipe.rational {
            Some(rational) => on_the_host(rational, &gram)?,
            None => polynomial(gram, run)?,
        };
        x = add_scaled(q.matmul(&x)?, &x, run.shift)?;
    }
    turned(x)?.to_dtype(stack.dtype())
}

/// The function's Q for a stack of Gram matrices. candle has no factorisation on any device.
fn on_the_host(rational: &Rational, gram: &Tensor) -> Result<Tensor> {
    let mut values =
        gram.to_device(&Device::Cpu)?.to_dtype(DType::F64)?.flatten_all()?.to_vec1()?;
    rational_of_grams(rational, &mut values, gram.dim(1)?, &Pool::default())
        .map_err(Error::wrap)?;
    let q = Tensor::from_vec(values, gram.shape(), &Device::Cpu)?;
    q.to_dtype(gram.dtype())?.to_device(gram.device())
}

/// The run's Q for a stack of Gram matrices.
fn polynomial(gram: Tensor, run: &Run) -> Result<Tensor> {
    let identity = Tensor::eye(gram.dim(1)?, gram.dtype(), gram.device())?;
    let mut slots = [gram.clone(), gram.clone(), gram];
    for &Product { target, left, right, alpha, beta, gamma, delta } in &run.products {
        let (left, right) = (&slots[left as usize], &slots[right as usize]);
        let mut sum = match alpha {
            0.0 => left.zeros_like()?,
            1.0 => left.matmul(right)?,
            _ => (left.matmul(right)? * alpha)?,
        };
        for (term, factor) in [(left, beta), (right, delta), (&identity, gamma)] {
            sum = add_scaled(sum, term, factor)?;
        }
        slots[target as usize] = sum;
    }
    Ok(slots[Slot::Q as usize].clone())
}

fn add_scaled(sum: Tensor, term: &Tensor, factor: f64) -> Result<Tensor> {
    if factor == 0.0 { Ok(sum) } else { sum.broadcast_add(&(term * factor)?) }
}

/// X / (margin·‖X‖ + eps).
fn normalize(stack: &Tensor, recipe: &Recipe) -> Result<Tensor> {
    let [unit, peak, norm] = factored(stack)?;
    let divisor = ((norm * recipe.norm_margin)? + (peak.recip()? * recipe.eps)?)?;
    unit.broadcast_div(&divisor.maximum(tiny(stack))?)
}

/// X / max|X|, whose squares can neither overflow nor vanish; max|X|; and the norm of the first.
pub(super) fn factored(stack: &Tensor) -> Result<[Tensor; 3]> {
    let peak = stack.abs()?.max_keepdim(2)?.max_keepdim(1)?.maximum(tiny(stack))?;
    let unit = stack.broadcast_div(&peak)?;
    let norm = unit.sqr()?.sum_keepdim(2)?.sum_keepdim(1)?.sqrt()?;
    Ok([unit, peak, norm])
}

fn tiny(stack: &Tensor) -> f64 {
    if stack.dtype() == DType::F64 { f64::MIN_POSITIVE } else { f32::MIN_POSITIVE.into() }
}
