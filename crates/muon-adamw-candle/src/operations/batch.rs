//! Parameters that are updated together: computes their new values, and later assigns them.

use std::collections::HashMap;

use candle_core::{Result, Tensor};
use muon_adamw::State;
use muon_adamw::batching::{self, Limits, Member};
use muon_adamw::cpu::UpdateNorms;
use muon_adamw::geometry::Geometry;
use muon_adamw::options::Algorithm;
use muon_adamw::state::{Entry, MASTER};

use super::{Job, adamw, iteration, muon};
use crate::types::{candle_dtype, squared_norm};

/// Like-shaped Muon parameters of one group, or one AdamW parameter.
pub(super) struct Batch<'jobs, 'a, 'input>(Vec<&'jobs mut Job<'a, 'input>>);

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

/// Forms batches within each group's limits.
pub(super) fn form<'jobs, 'a, 'input>(
    jobs: &'jobs mut [Job<'a, 'input>],
) -> muon_adamw::Result<Vec<Batch<'jobs, 'a, 'input>>> {
    let mut batches = Vec::new();
    for group in jobs.chunk_by_mut(|first, second| first.group == second.group) {
        let options = group[0].options;
        if options.algorithm == Algorithm::AdamW {
            batches.extend(group.iter_mut().map(|job| Batch(vec![job])));
            continue;
        }
        let (mut buckets, working) = (HashMap::new(), iteration::working_dtype(options));
        let members = group.iter().enumerate().map(|(position, Job { parameter, input, .. })| {
            let (shape, dtype) = (&parameter.shape, parameter.dtype.widened());
            let geometry = Geometry::new(shape, options)?;
            let key = (shape, dtype, input.0.device().location());
            let scratch_bytes = batching::stacked_scratch_bytes(&geometry, dtype, working);
            Ok(Member {
                bucket: *buckets.entry(key).or_insert(position),
                scratch_bytes,
                active: true,
            })
        });
        let members = members.collect::<muon_adamw::Result<Vec<_>>>()?;
        let mut unclaimed: Vec<_> = group.iter_mut().map(Some).collect();
        for batch in batching::batches(&members, Limits::of(options)) {
            batches
                .push(Batch(batch.members.iter().flat_map(|&at| unclaimed[at].take()).collect()));
        }
    }
    Ok(batches)
}

impl Batch<'_, '_, '_> {
    /// The memory that the result of [`Batch::compute`] holds.
    pub(super) fn output_bytes(&self) -> usize {
        let state = self.0.iter().flat_map(|job| &job.state.schema).map(Entry::bytes);
        let values = self.0.iter().map(|it| it.input.0.elem_count() * it.parameter.dtype.size());
        state.chain(values).sum()
    }

    /// It changes no variable and no state.
    pub(super) fn compute(&mut self, measure: bool) -> Result<Vec<Output>> {
        let mut all = self.0.iter_mut().map(|job| operands(job)).collect::<Result<Vec<_>>>()?;
        let before: Vec<Tensor> = all.iter().map(|each| each.weight.clone()).collect();
        let options = self.0[0].options;
        match options.algorithm {
            Algorithm::Muon => muon::step(options, &mut all)?,
            Algorithm::AdamW => all.iter_mut().try_for_each(|each| adamw::step(options, each))?,
        }
        let mut outputs = Vec::new();
        for ((job, Operands { weight, mut state, .. }), old) in self.0.iter().zip(all).zip(before) {
            let norms = measure.then(|| update_norms(&old, &weight)).transpose()?;
            let value = weight.to_dtype(job.input.0.dtype())?;
            state.entry(MASTER).and_modify(|master| *master = weight);
            outputs.push(Output { value, state, norms });
        }
        Ok(outputs)
    }

    /// Copies into the variables, and moves the state in. It allocates no tensor.
    pub(super) fn assign(
        self,
        outputs: Vec<Output>,
        record: &mut impl FnMut(usize, UpdateNorms),
    ) -> Result<()> {
        for (job, Output { value, state, norms }) in self.0.into_iter().zip(outputs) {
            // An operation on an empty tensor returns that tensor, which `set` refuses.
            if value.elem_count() > 0 {
                job.input.0.set(&value)?;
            }
            job.state.iter_mut().for_each(|(name, tensor)| *tensor = state[name].clone());
            norms.into_iter().for_each(|norms| record(job.group, norms));
        }
        Ok(())
    }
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
