//! Shares Muon's work among the ranks of a group.
//!
//! Each matrix gets one *owner* among the ranks that hold a part of it. Holders send their parts
//! of the direction to the owner, and get their parts of the update back. That happens one
//! *round* of matrices at a time. Every rank computes the same plan.

mod shards;
mod tasks;
#[cfg(test)]
mod tests;

pub use shards::{Block, Shard, Sharding};
pub use tasks::Task;

use crate::batching::Limits;
use crate::options::{Backend, Dtype, Options};
use crate::recipe::allows_sixteen_bits;
use crate::{Error, Result};

/// The buffers of a round's size that a rank has: directions sent, received and assembled, and
/// updates sent and received, each for two rounds in flight; and the updates being computed.
pub const BUFFERS: usize = 11;
/// Small matrices travel together in tasks of up to this fraction of a rank's share of the work.
const COARSEST_SHARE: f64 = 1.0 / 32.0;

/// A parameter on Muon.
#[derive(Clone, Copy, Debug)]
pub struct Parameter<'a> {
    /// The options of its group.
    pub options: &'a Options,
    /// Where its elements are.
    pub sharding: &'a Sharding,
}

/// Who does what, and when.
#[derive(Clone, Debug, PartialEq)]
pub struct Plan {
    /// Tasks that lie on one rank, which steps them without communication.
    pub local: Vec<Task>,
    /// The other tasks, each with its owner.
    pub rounds: Vec<Vec<(Task, usize)>>,
    /// The operations of each rank.
    pub loads: Vec<f64>,
}

/// The type in which updates travel, for state of type `state`. Directions travel unrounded,
/// because the iteration would amplify their rounding errors.
pub fn update_dtype(options: &Options, state: Dtype) -> Dtype {
    let is_plain = options.ns_backend == Backend::Plain;
    if allows_sixteen_bits(options) && !is_plain { Dtype::BFloat16 } else { state }
}

impl Plan {
    /// Plans for parameters of one group of ranks, whose state is of type `state`.
    ///
    /// The [`BUFFERS`] of a rank stay within the tightest of the parameters' batch limits, except
    /// that a round always has room for one task per owner.
    pub fn new(parameters: &[Parameter<'_>], state: Dtype) -> Result<Self> {
        let ranks = parameters.first().map_or(0, |first| first.sharding.ranks());
        let mut tasks = Vec::new();
        for (index, parameter) in parameters.iter().enumerate() {
            if parameter.sharding.ranks() != ranks {
                return Err(Error::Tensor(
                    "the parameters lie on groups of different sizes".into(),
                ));
            }
            tasks.extend(tasks::thinnest(index, parameter)?);
        }
        let limits = parameters.iter().map(|each| Limits::of(each.options));
        let room = limits.reduce(Limits::tightest).map_or(Room::default(), |limits| Room {
            tasks: limits.parameters,
            elements: limits.bytes / BUFFERS / state.size(),
        });

        let share = tasks.iter().map(|task| task.cost).sum::<f64>() / ranks as f64;
        tasks.dedup_by(|next, task| {
            let is_small = task.cost + next.cost <= share * COARSEST_SHARE
                && task.elements + next.elements <= room.elements;
            (is_small || task.is_local()) && task.absorb(next)
        });
        let (local, shared): (Vec<Task>, Vec<Task>) = tasks.into_iter().partition(Task::is_local);
        let mut loads = vec![0.0; ranks];
        local.iter().for_each(|task| loads[task.holders[0].0] += task.cost);
        let rounds = fill_rounds(assign(shared, &mut loads), room, ranks);
        Ok(Self { local, rounds, loads })
    }

    /// The operations on the longest path if all ranks waited for each other after every round.
    pub fn lockstep_load(&self) -> f64 {
        let busiest = |tasks: &mut dyn Iterator<Item = (&Task, usize)>| {
            let mut loads = vec![0.0; self.loads.len()];
            tasks.for_each(|(task, owner)| loads[owner] += task.cost);
            loads.into_iter().fold(0.0, f64::max)
        };
        let rounds = self
            .rounds
            .iter()
            .map(|all| busiest(&mut all.iter().map(|(task, owner)| (task, *owner))));
        rounds.sum::<f64>() + busiest(&mut self.local.iter().map(|task| (task, task.holders[0].0)))
    }

    /// For each rank, the elements of directions and the elements of updates that it sends in a step.
    pub fn traffic(&self, parameters: &[Parameter<'_>]) -> Vec<(usize, usize)> {
        let mut sent = vec![(0, 0); self.loads.len()];
        for (task, owner) in self.rounds.iter().flatten() {
            let replicated = parameters[task.parameter].sharding.is_replicated();
            for &(holder, elements) in task.holders.iter().filter(|holder| holder.0 != *owner) {
                sent[holder].0 += if replicated { 0 } else { elements };
                sent[*owner].1 += elements;
            }
        }
        sent
    }
}

/// Graham's rule: the costliest task goes to its least loaded holder, and so on. Returns the tasks
/// in the order in which their owners would start them.
fn assign(mut tasks: Vec<Task>, loads: &mut [f64]) -> Vec<(Task, usize)> {
    tasks.sort_by(|first, second| second.cost.total_cmp(&first.cost));
    let turns = scattered_turns(loads.len());
    let mut clocks = vec![0.0; loads.len()];
    let mut timed: Vec<(f64, Task, usize)> = Vec::with_capacity(tasks.len());
    for task in tasks {
        let holders = task.holders.iter().map(|holder| holder.0);
        let lighter =
            |&a: &usize, &b: &usize| loads[a].total_cmp(&loads[b]).then(turns[a].cmp(&turns[b]));
        let Some(owner) = holders.min_by(lighter) else { continue };
        let start = clocks[owner];
        clocks[owner] += task.cost;
        loads[owner] += task.cost;
        timed.push((start, task, owner));
    }
    timed.sort_by(|first, second| first.0.total_cmp(&second.0));
    timed.into_iter().map(|(_, task, owner)| (task, owner)).collect()
}

/// Each rank's turn among equally loaded ones. Steps of the golden ratio spread the costliest tasks
/// evenly along both axes of a mesh, so that no set of ranks that shares some experts gets many.
fn scattered_turns(ranks: usize) -> Vec<usize> {
    let is_coprime = |&step: &usize| tasks::greatest_common_divisor(step, ranks) == 1;
    let step = (ranks * 618 / 1000..=ranks).find(is_coprime).unwrap_or(1);
    let mut turns = vec![0; ranks];
    (0..ranks).for_each(|turn| turns[turn * step % ranks] = turn);
    turns
}

/// What one rank may own in a round. It may hold as many elements.
#[derive(Clone, Copy, Debug, Default)]
struct Room {
    tasks: usize,
    elements: usize,
}

fn fill_rounds(tasks: Vec<(Task, usize)>, room: Room, ranks: usize) -> Vec<Vec<(Task, usize)>> {
    let mut rounds = Vec::new();
    let mut round = Vec::new();
    let (mut owned, mut held) = (vec![Room::default(); ranks], vec![0; ranks]);
    for (task, owner) in tasks {
        let fits = owned[owner].tasks < room.tasks
            && owned[owner].elements + task.elements <= room.elements
            && task.holders.iter().all(|&(rank, elements)| held[rank] + elements <= room.elements);
        if !fits && owned[owner].tasks > 0 {
            rounds.push(std::mem::take(&mut round));
            owned.fill(Room::default());
            held.fill(0);
        }
        owned[owner].tasks += 1;
        owned[owner].elements += task.elements;
        task.holders.iter().for_each(|&(rank, elements)| held[rank] += elements);
        round.push((task, owner));
    }
    rounds.extend((!round.is_empty()).then_some(round));
    rounds
}
