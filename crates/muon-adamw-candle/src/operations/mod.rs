//! The back end for any device: a step as candle's own operations.
//!
//! Every operation allocates its result, so nothing can be reserved. `prepare` instead computes
//! new weights and state beside the old ones, as far as the memory limit allows.

mod adamw;
mod batch;
mod graft;
mod iteration;
mod muon;
mod nonfinite;
#[cfg(test)]
mod tests;

use std::borrow::Cow;
use std::cmp::Reverse;

use candle_core::{DType, Device, Tensor, Var};
use muon_adamw::backend::{PreparedStep, StepBackend};
use muon_adamw::batching::Limits;
use muon_adamw::cpu::UpdateNorms;
use muon_adamw::options::Backend;
use muon_adamw::state::STEP;
use muon_adamw::{Buffer, Error, Result};

use self::batch::Output;
use crate::types;

/// Holds the device of each variable, by its index in the optimizer.
#[derive(Debug)]
pub(crate) struct Operations(pub Vec<Device>);

type Job<'a, 'input> = muon_adamw::backend::Job<'a, 'input, Operations>;

impl StepBackend for Operations {
    const NAME: &'static str = "candle";
    const CHOICE: Backend = Backend::Torch;
    const HAS_COMPACT_STORAGE: bool = false;
    type Tensor = Tensor;
    /// A variable, and its gradient.
    type Input<'a> = (&'a Var, Tensor);

    fn validate(&self, jobs: &[Job<'_, '_>]) -> Result<Vec<usize>> {
        nonfinite::find(jobs).map_err(nothing_changed)
    }

    fn prepare(&mut self, jobs: &mut [Job<'_, '_>], measure: bool) -> Result<impl PreparedStep> {
        let limit = jobs.iter().map(|job| Limits::of(job.options).bytes).min().unwrap_or(0);
        let mut batches = batch::form(jobs)?;
        // The largest batch is always computed here, and is the likeliest to run out of memory.
        batches.sort_by_cached_key(|batch| Reverse(batch::output_bytes(batch)));
        let (mut computed, mut bytes) = (Vec::new(), 0_usize);
        for batch in &mut batches {
            bytes = bytes.saturating_add(batch::output_bytes(batch));
            if bytes > limit && !computed.is_empty() {
                break;
            }
            computed.push(batch::compute(batch, measure).map_err(nothing_changed)?);
        }
        Ok(Prepared { batches, computed, measure })
    }

    fn download(tensor: &Tensor) -> Result<Cow<'_, Buffer>> {
        types::download(tensor).map(Cow::Owned).map_err(nothing_changed)
    }

    fn download_weight((var, _): &Self::Input<'_>) -> Result<Buffer> {
        var.to_dtype(DType::F32).and_then(|it| types::download(&it)).map_err(nothing_changed)
    }

    fn upload(&self, index: usize, name: &str, buffer: Buffer) -> Result<Tensor> {
        // AdamW's step count stays on the host, where its bias correction is computed.
        let device = if name == STEP { &Device::Cpu } else { &self.0[index] };
        types::upload(buffer, device).map_err(nothing_changed)
    }
}

struct Prepared<'jobs, 'a, 'input> {
    batches: Vec<&'jobs mut [Job<'a, 'input>]>,
    /// The outputs of the first batches.
    computed: Vec<Vec<Output>>,
    measure: bool,
}

impl PreparedStep for Prepared<'_, '_, '_> {
    type Error = Error;

    fn run(self, mut record: impl FnMut(usize, UpdateNorms)) -> Result<()> {
        let mut computed = self.computed.into_iter();
        let written = self.batches.into_iter().try_for_each(|batch| {
            let outputs =
                computed.next().map_or_else(|| batch::compute(batch, self.measure), Ok)?;
            batch::assign(batch, outputs, &mut record)
        });
        written.map_err(|error| Error::PartialStep(error.to_string()))
    }
}

fn nothing_changed(error: candle_core::Error) -> Error {
    Error::Device(error.to_string())
}
