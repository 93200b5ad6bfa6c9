//! AdamW on one parameter.

use candle_core::Result;
use muon_adamw::Options;
use muon_adamw::cpu::AdamWFactors;
use muon_adamw::state::ADAMW_MOMENTS;

use super::Work;

pub(super) fn step(options: &Options, Work { weight, gradient, state }: &mut Work) -> Result<()> {
    let ([beta1, beta2], [first_key, second_key, largest_key]) = (options.betas, ADAMW_MOMENTS);
    state.step += 1.0;
    let AdamWFactors { kept, rate, correction } = AdamWFactors::new(options, state.step);

    let first = ((&state.tensors[first_key] * beta1)? + (&*gradient * (1.0 - beta1))?)?;
    let second = ((&state.tensors[second_key] * beta2)? + (gradient.sqr()? * (1.0 - beta2))?)?;
    let mut divisor = &second;
    if let Some(largest) = state.tensors.get_mut(largest_key) {
        *largest = largest.maximum(&second)?;
        divisor = largest;
    }
    let update = (&first / divisor.sqrt()?.affine(correction, options.eps)?)?;
    *weight = ((&*weight * kept)? - (update * rate)?)?;
    state.tensors.extend([(first_key, first), (second_key, second)]);
    Ok(())
}
