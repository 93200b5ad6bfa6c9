//! AdamW on one parameter.

use candle_core::Result;
use muon_adamw::Options;
use muon_adamw::cpu::AdamWFactors;
use muon_adamw::state::{ADAMW_MOMENTS, STEP};

use super::batch::Operands;

pub(super) fn step(options: &Options, operands: &mut Operands) -> Result<()> {
    let Operands { weight, gradient, state } = operands;
    let ([beta1, beta2], [first_key, second_key, largest_key]) = (options.betas, ADAMW_MOMENTS);
    let step = f64::from(state[STEP].to_scalar::<f32>()?) + 1.0;
    let AdamWFactors { kept, step_size, correction } = AdamWFactors::new(options, step);

    let first = ((&state[first_key] * beta1)? + (&*gradient * (1.0 - beta1))?)?;
    let second = ((&state[second_key] * beta2)? + (gradient.sqr()? * (1.0 - beta2))?)?;
    let mut divisor = &second;
    if let Some(largest) = state.get_mut(largest_key) {
        *largest = largest.maximum(&second)?;
        divisor = largest;
    }
    let update = (&first / divisor.sqrt()?.affine(correction, options.eps)?)?;
    *weight = ((&*weight * kept)? - (update * step_size)?)?;
    state.extend([(first_key, first), (second_key, second), (STEP, (&state[STEP] + 1.0)?)]);
    Ok(())
}
