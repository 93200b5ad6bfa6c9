//! A step as candle's own operations, which run on any device.

mod adamw;
mod iteration;
mod muon;

use std::collections::HashMap;

use candle_core::{DType, Result, Tensor, Var};
use muon_adamw::Outcome;
use muon_adamw::batching::{self, Limits, Member};
use muon_adamw::cpu::UpdateNorms;
use muon_adamw::geometry::Geometry;
use muon_adamw::optimizer::{Ledger, State};
use muon_adamw::options::Algorithm;
use muon_adamw::state::MASTER;

use crate::optimizer::Active;
use crate::types::{OrCandle, download, squared_norm, upload, widened};

/// The state of each parameter, on its device.
#[derive(Debug)]
pub(crate) struct Operations(Vec<State<Tensor>>);

/// One parameter's part of a step, in the type of its state. Operations replace its tensors.
struct Work {
    weight: Tensor,
    /// Negated under `maximize`.
    gradient: Tensor,
    state: State<Tensor>,
}

impl Operations {
    pub(crate) fn new(parameters: usize) -> Self {
        Self(vec![State::default(); parameters])
    }

    pub(crate) fn upload(states: &[State], vars: &[Var]) -> Result<Self> {
        let states = states.iter().zip(vars);
        let moved = states.map(|(state, var)| state.try_map(|buffer| upload(buffer, var.device())));
        moved.collect::<Result<_>>().map(Self)
    }

    pub(crate) fn download(&self) -> Result<Vec<State>> {
        self.0.iter().map(|state| state.try_map(download)).collect()
    }

    pub(crate) fn step(&mut self, ledger: &mut Ledger, active: &[Active<'_>]) -> Result<Outcome> {
        ledger.begin().or_candle()?;
        let spoiled = find_spoiled(ledger, active)?;
        if !spoiled.is_empty() {
            return ledger.skip(&spoiled).or_candle();
        }
        let mut movements = Vec::new();
        for batch in batches(ledger, active)? {
            let works = batch.iter().map(|each| self.prepare(ledger, each));
            let mut works = works.collect::<Result<Vec<_>>>()?;
            let before: Vec<Tensor> = works.iter().map(|work| work.weight.clone()).collect();
            let options = ledger.parameter(batch[0].number).1;
            match options.algorithm {
                Algorithm::Muon => muon::step(options, &mut works)?,
                Algorithm::AdamW => works.iter_mut().try_for_each(|it| adamw::step(options, it))?,
            }
            for ((each, Work { weight, mut state, .. }), old) in batch.iter().zip(works).zip(before)
            {
                if ledger.measures() {
                    let change_squared = squared_norm(&(&weight - &old)?)?;
                    let weight_squared = squared_norm(&old)?;
                    movements.push((each.number, UpdateNorms { change_squared, weight_squared }));
                }
                // An operation on an empty tensor returns that tensor, which `set` refuses.
                if weight.elem_count() > 0 {
                    each.var.set(&weight.to_dtype(each.var.dtype())?)?;
                }
                state.tensors.entry(MASTER).and_modify(|master| *master = weight);
                self.0[each.number] = state;
            }
        }
        let numbers: Vec<usize> = active.iter().map(|each| each.number).collect();
        Ok(ledger.commit(&numbers, &movements))
    }

    fn prepare(
        &self,
        ledger: &Ledger,
        Active { number, var, gradient }: &Active<'_>,
    ) -> Result<Work> {
        let (parameter, options) = ledger.parameter(*number);
        let (dtype, mut state) = (widened(parameter.dtype), self.0[*number].clone());
        let shapes = ledger.state_shapes(*number).or_candle()?;
        state.complete(&shapes, |_, shape| Tensor::zeros(shape, dtype, var.device()))?;
        let mut weight = var.as_detached_tensor().to_dtype(dtype)?;
        if let Some(master) = state.tensors.get(MASTER) {
            // An entry that is no longer its rounded master was written by the user.
            let unwritten = master.to_dtype(var.dtype())?.to_dtype(dtype)?.eq(&weight)?;
            weight = unwritten.where_cond(master, &weight)?;
        }
        let gradient = gradient.to_dtype(dtype)?;
        let gradient = if options.maximize { gradient.neg()? } else { gradient };
        Ok(Work { weight, gradient, state })
    }
}

fn find_spoiled(ledger: &Ledger, active: &[Active<'_>]) -> Result<Vec<usize>> {
    // All are launched before the first is read, so that the device is waited for once.
    let mut verdicts = Vec::new();
    for each in active.iter().filter(|each| each.gradient.elem_count() > 0) {
        if let Some(limit) = ledger.gradient_limit(each.number) {
            let gradient =
                each.gradient.to_dtype(widened(ledger.parameter(each.number).0.dtype))?;
            // candle's maximum passes over a NaN, but a comparison does not.
            let fits = gradient.abs()?.le(limit)?.to_dtype(DType::F32)?;
            verdicts.push((each.number, fits.flatten_all()?.min(0)?));
        }
    }
    let mut spoiled = Vec::new();
    for (number, fits) in verdicts {
        spoiled.extend((fits.to_scalar::<f32>()? == 0.0).then_some(number));
    }
    Ok(spoiled)
}

/// Stacks of like Muon parameters within their group's limits, and AdamW's one by one.
fn batches<'a>(ledger: &Ledger, active: &'a [Active<'a>]) -> Result<Vec<Vec<&'a Active<'a>>>> {
    let options = |each: &Active<'_>| ledger.parameter(each.number).1;
    let mut batches = Vec::new();
    for group in active.chunk_by(|first, second| std::ptr::eq(options(first), options(second))) {
        let options = options(&group[0]);
        if options.algorithm == Algorithm::AdamW {
            batches.extend(group.iter().map(|each| vec![each]));
            continue;
        }
        let mut buckets = HashMap::new();
        let members = group.iter().enumerate().map(|(index, Active { number, var, .. })| {
            let (state, shape) = (ledger.parameter(*number).0.dtype.widened(), var.dims());
            let geometry = Geometry::new(shape, options).or_candle()?;
            let working = iteration::working_dtype(options);
            Ok(Member {
                bucket: *buckets.entry((shape, state, var.device().location())).or_insert(index),
                scratch_bytes: batching::stacked_scratch_bytes(&geometry, state, working),
                active: true,
            })
        });
        let planned = batching::batches(&members.collect::<Result<Vec<_>>>()?, Limits::of(options));
        let pick =
            |batch: batching::Batch| batch.members.iter().map(|&index| &group[index]).collect();
        batches.extend(planned.into_iter().map(pick));
    }
    Ok(batches)
}
