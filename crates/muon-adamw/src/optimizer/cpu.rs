//! The CPU back end, which steps tensors in host memory in place.

use std::borrow::Cow;
use std::convert::Infallible;

use super::backend::{Job, PreparedStep, StepBackend};
use super::update::Views;
use super::{Buffer, Config, State, Values};
use crate::cpu::{self, Cpu, InstructionSet, Jobs, Pool, Rounding, StateViews, UpdateNorms};
use crate::error::quoted;
use crate::options::Backend;
use crate::state::{ROUNDING_COUNTER, STEP};
use crate::tensor::overlap;
use crate::{Result, memory};

/// The kernels of [`crate::cpu`], and their threads.
#[derive(Debug)]
pub struct CpuBackend {
    cpu: Cpu,
    pool: Pool,
}

impl CpuBackend {
    pub(super) fn new(config: Config) -> Result<Self> {
        Ok(Self {
            cpu: config.instruction_set.map_or_else(Cpu::new, Cpu::with_instruction_set)?,
            pool: config.threads.map_or_else(Pool::default, Pool::new),
        })
    }
}

impl StepBackend for CpuBackend {
    const NAME: &'static str = "native";
    const CHOICE: Backend = Backend::Native;
    const HAS_COMPACT_STORAGE: bool = true;
    type Tensor = Buffer;
    type Input<'a> = Views<'a>;

    fn validate(&self, jobs: &[Job<'_, '_, Self>]) -> Result<Vec<usize>> {
        let regions =
            jobs.iter().flat_map(|it| [it.input.0.region(true), it.input.1.region(false)]);
        if let Some((first, second)) = overlap::find(&memory::collect(regions)?)? {
            let other = quoted(&jobs[second / 2].parameter.name);
            let problem = format!("it shares memory with a tensor of {other}; copy one of them");
            return Err(jobs[first / 2].parameter.refusal(&problem));
        }
        let checked = || jobs.iter().enumerate().filter(|(_, job)| job.gradient_limit.is_some());
        let amax = cpu::amax(&memory::collect(checked().map(|(_, it)| &it.input.1))?, &self.pool)?;
        let above = checked().zip(amax).filter(|((_, it), amax)| Some(*amax) > it.gradient_limit);
        memory::collect(above.map(|((position, _), _)| position))
    }

    fn prepare(
        &mut self,
        jobs: &mut [Job<'_, '_, Self>],
        measure: bool,
    ) -> Result<impl PreparedStep> {
        let (mut kernels, mut groups, mut steps) = (Jobs::default(), Vec::new(), Vec::new());
        let mut counters = Vec::new();
        for Job { group, options, input: (weight, gradient), state, .. } in jobs {
            let (mut views, mut step, mut counter) = (State::new(), None, None);
            for (name, buffer) in state.iter_mut() {
                match (name, buffer) {
                    (STEP, Buffer { values: Values::F32(count), .. }) => step = count.first_mut(),
                    (ROUNDING_COUNTER, Buffer { values: Values::I32(count), .. }) => {
                        counter = Some(count[0]);
                        memory::push(&mut counters, &mut count[0])?;
                    }
                    (_, buffer) => drop(views.insert(name, buffer.view()?)),
                }
            }
            let (weight, gradient) = (weight.reborrow(), gradient.reborrow());
            let rounding = counter.map(|counter| Rounding { counter, offset: 0 });
            let state = StateViews::new(|name| views.remove(name), rounding);
            if let Some(step) = step {
                kernels.add_adamw(options, f64::from(*step) + 1.0, weight, gradient, state)?;
                memory::push(&mut steps, (*group, step))?;
            } else {
                kernels.add_muon(options, weight, gradient, state)?;
                memory::push(&mut groups, *group)?;
            }
        }
        let kernels = self.cpu.prepare(kernels, measure, &self.pool)?;
        Ok(Prepared { kernels, pool: self.pool, muon_groups: groups, adamw_steps: steps, counters })
    }

    fn download(tensor: &Buffer) -> Result<Cow<'_, Buffer>> {
        Ok(Cow::Borrowed(tensor))
    }

    fn download_weight((weight, _): &Views<'_>) -> Result<Buffer> {
        let values = Values::F32(weight.to_f32()?);
        Ok(Buffer { shape: weight.layout().shape().to_vec(), values })
    }

    fn upload(&self, _: usize, _: &str, buffer: Buffer) -> Result<Buffer> {
        Ok(buffer)
    }

    fn instruction_set(&self) -> Option<InstructionSet> {
        Some(self.cpu.instruction_set())
    }
}

struct Prepared<'a> {
    kernels: cpu::Prepared<'a>,
    pool: Pool,
    /// The group of each Muon job.
    muon_groups: Vec<usize>,
    /// The group and the step count of each AdamW job.
    adamw_steps: Vec<(usize, &'a mut f32)>,
    counters: Vec<&'a mut i32>,
}

impl PreparedStep for Prepared<'_> {
    type Error = Infallible;

    fn run(
        self,
        mut record: impl FnMut(usize, UpdateNorms),
    ) -> std::result::Result<(), Infallible> {
        let norms = self.kernels.run(&self.pool);
        let groups = self.muon_groups.into_iter().chain(self.adamw_steps.iter().map(|it| it.0));
        groups.zip(norms).for_each(|(group, norms)| record(group, norms));
        self.adamw_steps.into_iter().for_each(|(_, step)| *step += 1.0);
        self.counters.into_iter().for_each(|counter| *counter = counter.wrapping_add(1));
        Ok(())
    }
}
