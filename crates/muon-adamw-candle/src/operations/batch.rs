//! Parameters that are updated together: computes their new values, and later assigns them.

use candle_core::{Result, Tensor};
use muon_adamw::State;
use muon_adamw::batching::{Limits, stacked_scratch_bytes};
use muon_adamw::cpu::UpdateNorms;
use muon_adamw::geometry::Geometry;
use muon_adamw::options::Algorithm;
use muon_adamw::state::{Entry, MASTER};

use super::iteration::working_dtype;
use super::{Job, adamw, muon};
use crate::types::{candle_dtype, squared_norm};

/// One parameter's tensors, in at least float32. An update rule replaces them with new ones.
pub(super) struct Operands {
    pub weight: Tensor,
    /// Negated under `maximize`.
    pub gradient: Tensor,
    pub state: State<Tensor>,
}

/// One parameter after the step.
pub(super) struct Output {
    value: Tensor,
    state: State<Tensor>,
    norms: Option<UpdateNorms>,
}

/// Stacks like Muon parameters within their group's limits. AdamW's go one by one.
pub(super) fn form<'jobs, 'a, 'input>(
    jobs: &'jobs mut [Job<'a, 'input>],
) -> muon_adamw::Result<Vec<&'jobs mut [Job<'a, 'input>]>> {
    let key = |job: &Job<'a, '_>| (job.group, &job.parameter.shape, job.parameter.dtype.widened());
    let device = |job: &Job<'_, '_>| job.input.0.device().location();
    jobs.sort_by_key(key);
    let mut batches = Vec::new();
    for bucket in jobs.chunk_by_mut(|a, b| key(a) == key(b) && device(a) == device(b)) {
        let (options, (_, shape, dtype)) = (bucket[0].options, key(&bucket[0]));
        let mut size = 1;
        if options.algorithm == Algorithm::Muon {
            let (geometry, working) = (Geometry::new(shape, options)?, working_dtype(options));
            size = Limits::of(options).capacity(stacked_scratch_bytes(&geometry, dtype, working));
        }
        batches.extend(bucket.chunks_mut(size));
    }
    Ok(batches)
}

/// The memory that the result of [`compute`] holds.
pub(super) fn output_bytes(batch: &[Job<'_, '_>]) -> usize {
    let state = batch.iter().flat_map(|job| &job.state.schema).map(Entry::bytes);
    let values = batch.iter().map(|it| it.input.0.elem_count() * it.parameter.dtype.size());
    state.chain(values).sum()
}

/// The batch after the step. It changes no variable and no state.
pub(super) fn compute(batch: &mut [Job<'_, '_>], measure: bool) -> Result<Vec<Output>> {
    let mut all = batch.iter_mut().map(operands).collect::<Result<Vec<_>>>()?;
    let before: Vec<Tensor> = all.iter().map(|each| each.weight.clone()).collect();
    let options = batch[0].options;
    match options.algorithm {
        Algorithm::Muon => muon::step(options, &mut all)?,
        Algorithm::AdamW => all.iter_mut().try_for_each(|each| adamw::step(options, each))?,
    }
    let mut outputs = Vec::new();
    for ((job, Operands { weight, mut state, .. }), old) in batch.iter().zip(all).zip(before) {
        let norms = measure.then(|| update_norms(&old, &weight)).transpose()?;
        let value = weight.to_dtype(job.input.0.dtype())?;
        state.entry(MASTER).and_modify(|master| *master = weight);
        outputs.push(Output { value, state, norms });
    }
    Ok(outputs)
}

/// Copies into the variables, and moves the state in. It allocates no tensor.
pub(super) fn assign(
    batch: &mut [Job<'_, '_>],
    outputs: Vec<Output>,
    record: &mut impl FnMut(usize, UpdateNorms),
) -> Result<()> {
    for (job, Output { value, state, norms }) in batch.iter_mut().zip(outputs) {
        // An operation on an empty tensor returns that tensor, which `set` refuses.
        if value.elem_count() > 0 {
            job.input.0.set(&value)?;
        }
        job.state.iter_mut().for_each(|(name, tensor)| *tensor = state[name].clone());
        norms.into_iter().for_each(|norms| record(job.group, norms));
    }
    Ok(())
}

fn operands(job: &mut Job<'_, '_>) -> Result<Operands> {
    let ((var, gradient), dtype) = (&job.input, candle_dtype(job.parameter.dtype.widened()));
    let state: State<Tensor> = job.state.iter_mut().map(|(name, it)| (name, it.clone())).collect();
    let mut weight = var.as_detached_tensor().to_dtype(dtype)?;
    if let Some(master) = state.get(MASTER) {
        // An element that is no longer its rounded master was written by the user.
        let unwritten = master.to_dtype(var.dtype())?.to_dtype(dtype)?.eq(&weight)?;
        weight = unwritten.where_cond(master, &weight)?;
    }
    let gradient = gradient.to_dtype(dtype)?;
    let gradient = if job.options.maximize { gradient.neg()? } else { gradient };
    Ok(Operands { weight, gradient, state })
}

fn update_norms(old: &Tensor, new: &Tensor) -> Result<UpdateNorms> {
    let change_squared = squared_norm(&(new - old)?)?;
    Ok(UpdateNorms { change_squared, weight_squared: squared_norm(old)? })
}
