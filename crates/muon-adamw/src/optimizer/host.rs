//! Steps tensors in host memory, in place: everything that can be refused, then all that writes.

use super::course::Outcome;
use super::group::quoted;
use super::ledger::Ledger;
use super::state::{Buffer, State};
use super::update::{Active, Update};
use crate::cpu::{self, Cpu, InstructionSet, Jobs, Pool, UpdateNorms};
use crate::options::{Algorithm, Backend};
use crate::state::{ADAMW_MOMENTS, MASTER, MOMENTUM, ROW_MOMENT};
use crate::{Error, Result};

/// The state of a [`Ledger`]'s parameters in host memory, and the kernels that step them.
#[derive(Debug)]
pub struct Host {
    /// The state of each parameter, by its number.
    pub(super) states: Vec<State>,
    cpu: Cpu,
    pool: Pool,
}

impl Host {
    /// The kernels that the ledger's [`Config`](super::Config) asks for, with no state yet.
    pub fn new(ledger: &Ledger) -> Result<Self> {
        ledger.groups.iter().enumerate().try_for_each(|(at, group)| check_backend(at, group))?;
        Ok(Self {
            states: ledger.parameters().map(|_| State::default()).collect(),
            cpu: ledger.config.instruction_set.map_or_else(Cpu::new, Cpu::with_instruction_set)?,
            pool: ledger.config.threads.map_or_else(Pool::default, Pool::new),
        })
    }

    /// What the default precision runs on.
    pub fn instruction_set(&self) -> InstructionSet {
        self.cpu.instruction_set()
    }

    /// The state of each parameter, by its number.
    pub fn states(&self) -> &[State] {
        &self.states
    }

    /// The same, to be replaced by the states of a checkpoint.
    pub fn states_mut(&mut self) -> &mut [State] {
        &mut self.states
    }

    /// Takes a whole step or none, and counts it in the ledger that this host was built from.
    pub fn step(&mut self, ledger: &mut Ledger, updates: Vec<Update<'_>>) -> Result<Outcome> {
        ledger.begin()?;
        let mut active = Active::gather(ledger, updates)?;
        let spoiled = self.find_spoiled(ledger, &active)?;
        if !spoiled.is_empty() {
            return ledger.skip(&spoiled);
        }
        let numbers: Vec<usize> = active.iter().map(|each| each.number).collect();
        for &number in &numbers {
            // A master of zeros is overwritten just below, as if by the user.
            let dtype = ledger.parameter(number).0.dtype;
            let zeros = |_: &str, shape: &[usize]| Ok(Buffer::zeros(shape, dtype));
            self.states[number].complete(&ledger.state_shapes(number)?, zeros)?;
        }
        let movements = self.update(ledger, &mut active)?;
        Ok(ledger.commit(&numbers, &movements))
    }

    fn find_spoiled(&self, ledger: &Ledger, active: &[Active<'_>]) -> Result<Vec<usize>> {
        let limited = active.iter().filter_map(|each| {
            ledger.gradient_limit(each.number).map(|limit| (&each.gradient, (each.number, limit)))
        });
        let (gradients, limits): (Vec<_>, Vec<_>) = limited.unzip();
        let peaks = cpu::amax(&gradients, &self.pool)?.into_iter().zip(limits);
        Ok(peaks.filter_map(|(peak, (number, limit))| (peak > limit).then_some(number)).collect())
    }

    fn update(
        &mut self,
        ledger: &Ledger,
        active: &mut [Active<'_>],
    ) -> Result<Vec<(usize, UpdateNorms)>> {
        let (mut jobs, mut muon_numbers) = (Jobs::default(), Vec::new());
        let (mut adamw_numbers, mut steps) = (Vec::new(), Vec::new());
        for (each, State { step, tensors }) in with_states(&mut self.states, active) {
            let views = tensors.iter_mut().map(|(&name, buffer)| Ok((name, buffer.view()?)));
            let mut views: std::collections::BTreeMap<_, _> = views.collect::<Result<_>>()?;
            let (weight, master) = (each.weight.reborrow(), views.remove(MASTER));
            let (options, gradient) = (ledger.parameter(each.number).1, each.gradient.reborrow());
            if let Some(momentum) = views.remove(MOMENTUM) {
                let rows = views.remove(ROW_MOMENT);
                jobs.add_muon(options, weight, master, gradient, momentum, rows)?;
                muon_numbers.push(each.number);
            } else {
                let moments = ADAMW_MOMENTS.iter().filter_map(|name| views.remove(name));
                jobs.add_adamw(options, *step + 1.0, weight, master, gradient, moments)?;
                adamw_numbers.push(each.number);
                steps.push(step);
            }
        }
        let moved = self.cpu.prepare(jobs, ledger.measures(), &self.pool)?.run(&self.pool);
        steps.into_iter().for_each(|step| *step += 1.0);
        Ok(muon_numbers.into_iter().chain(adamw_numbers).zip(moved).collect())
    }
}

pub(super) fn check_backend(index: usize, group: &super::Group) -> Result<()> {
    let backend = group.options.ns_backend;
    if group.options.algorithm == Algorithm::AdamW
        || [Backend::Auto, Backend::Native].contains(&backend)
    {
        return Ok(());
    }
    Err(Error::Unsupported(format!(
        "{}: ns_backend={} is not available here; use 'auto' or 'native'",
        group.label(index),
        quoted(backend.name())
    )))
}

/// Pairs the active parameters, which are in the order of their numbers, with their states.
fn with_states<'a, 'b>(
    states: &'b mut [State],
    active: &'b mut [Active<'a>],
) -> impl Iterator<Item = (&'b mut Active<'a>, &'b mut State)> {
    let mut active = active.iter_mut().peekable();
    states.iter_mut().enumerate().filter_map(move |(number, state)| {
        active.next_if(|each| each.number == number).map(|each| (each, state))
    })
}
