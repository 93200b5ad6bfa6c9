//! Finds the gradients that are not finite, with one read from each device.

use candle_core::{DType, Result, Tensor};

use super::Job;
use crate::types::{candle_dtype, sum_in_stages};

/// The positions of the jobs whose gradient has an element that is NaN or beyond its limit.
pub(super) fn find(jobs: &[Job<'_, '_>]) -> Result<Vec<usize>> {
    let mut counts = Vec::new();
    for (position, Job { input: (_, gradient), parameter, gradient_limit, .. }) in
        jobs.iter().enumerate()
    {
        if let Some(limit) = gradient_limit.filter(|_| gradient.elem_count() > 0) {
            let gradient = gradient.to_dtype(candle_dtype(parameter.dtype.widened()))?;
            counts.push((position, count_beyond(&gradient, limit)?));
        }
    }
    let mut nonfinite = Vec::new();
    while let Some((_, first)) = counts.first() {
        let device = first.device().clone();
        let (here, elsewhere): (Vec<_>, _) =
            counts.into_iter().partition(|(_, count)| count.device().same_device(&device));
        let (positions, tensors): (Vec<usize>, Vec<Tensor>) = here.into_iter().unzip();
        let read = positions.into_iter().zip(Tensor::stack(&tensors, 0)?.to_vec1::<f32>()?);
        nonfinite.extend(read.filter(|&(_, count)| count > 0.0).map(|(position, _)| position));
        counts = elsewhere;
    }
    nonfinite.sort_unstable();
    Ok(nonfinite)
}

fn count_beyond(gradient: &Tensor, limit: f64) -> Result<Tensor> {
    // candle's maximum passes over a NaN, but a comparison does not.
    sum_in_stages(&gradient.abs()?.le(limit)?.eq(0_u8)?.to_dtype(DType::F32)?)
}

#[cfg(test)]
mod tests {
    use candle_core::Device;

    use super::*;

    #[test]
    fn one_bad_element_is_found_in_any_row_and_after_the_last() {
        for length in [1, 4096, 4097, 3 * 4096 + 5] {
            let count = |values: Vec<f32>| {
                let gradient = Tensor::from_vec(values, length, &Device::Cpu).unwrap();
                count_beyond(&gradient, 9.0).unwrap().to_scalar::<f32>().unwrap()
            };
            assert_eq!(count(vec![-9.0; length]), 0.0);
            for (at, bad) in [(0, f32::NAN), (length / 2, -10.0), (length - 1, f32::INFINITY)] {
                let mut values = vec![1.0; length];
                values[at] = bad;
                assert_eq!(count(values), 1.0);
            }
        }
    }
}
