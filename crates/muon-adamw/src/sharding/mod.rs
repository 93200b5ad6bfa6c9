//! Shares Muon's work among the ranks of a group.
//!
//! Each matrix gets one *owner* among the ranks that hold a part of it. Holders send their parts
//! of the direction to the owner, and get their parts of the update back. That happens one
//! *round* of matrices at a time. Replicas hold everything, so they only gather the updates. Every
//! rank computes the same plan.

mod shards;
mod tasks;
#[cfg(test)]
mod tests;

use std::collections::HashMap;

pub use shards::{Block, Shard, Sharding};
pub use tasks::Task;

use crate::batching::Limits;
use crate::options::{Backend, Dtype, Options};
use crate::recipe::allows_sixteen_bits;
use crate::{Error, Result};

/// The buffers of a round's size that a rank has: directions sent, received and assembled, and
/// updates sent and received, each for two rounds in flight; and the updates being computed.
pub const BUFFERS: usize = 11;
/// A replica has three of those buffers, and two for the updates of others, each of this fraction
/// of the limit.
const GATHER_FRACTION: usize = 4;
/// Small matrices travel together in tasks of up to this fraction of a rank's share of the work.
const COARSEST_SHARE: f64 = 1.0 / 32.0;

/// A parameter on Muon: the options of its group, and where its elements are.
pub type Parameter<'a> = (&'a Options, &'a Sharding);

/// Who does what, and when.
#[derive(Clone, Debug, PartialEq)]
pub struct Plan {
    /// Tasks that lie on one rank, which steps them without communication.
    pub local: Vec<Task>,
    /// The other tasks, by round.
    pub rounds: Vec<Vec<Task>>,
    /// The operations of each rank.
    pub loads: Vec<f64>,
    /// The limits of a round.
    pub room: Room,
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
    /// The [`BUFFERS`] of a rank stay within the tightest of the parameters' batch limits, unless a
    /// single matrix is too large for that. If the parameters are `offloaded` from the device that
    /// computes, tasks that lie on one rank need those buffers too, and so join the rounds.
    pub fn new(parameters: &[Parameter<'_>], state: Dtype, offloaded: bool) -> Result<Self> {
        let ranks = parameters.first().map_or(0, |(_, sharding)| sharding.ranks());
        let mut tasks = Vec::new();
        for (index, (options, sharding)) in parameters.iter().enumerate() {
            if sharding.ranks() != ranks {
                let problem = "the parameters lie on groups of different sizes";
                return Err(Error::Tensor(problem.into()));
            }
            tasks.extend(tasks::thinnest(index, options, sharding)?);
        }
        let are_replicas = ranks > 1 && parameters[0].1.is_replicated;
        let limits = parameters.iter().map(|(options, _)| Limits::of(options));
        let room = limits.reduce(Limits::tightest).map_or(Room::default(), |limits| {
            let owned = limits.bytes / BUFFERS / state.size();
            let gathered =
                limits.bytes / GATHER_FRACTION / update_dtype(parameters[0].0, state).size();
            Room {
                tasks: limits.parameters,
                owned,
                held: if are_replicas { gathered } else { owned },
            }
        });

        let stays = |task: &Task| task.is_local() && !offloaded;
        let share = tasks.iter().map(|task| task.cost).sum::<f64>() / ranks as f64;
        tasks.dedup_by(|next, task| {
            let is_small = task.cost + next.cost <= share * COARSEST_SHARE
                && task.elements + next.elements <= room.owned;
            (is_small || stays(task)) && task.absorb(next)
        });
        let (mut local, shared): (Vec<Task>, _) = tasks.into_iter().partition(stays);
        local.iter_mut().for_each(|task| task.owner = task.holders[0].0);
        let mut loads = loads(&local, ranks);
        let idles_no_rank = are_replicas || shared.iter().any(|task| task.elements > room.owned);
        let rounds = fill_rounds(assign(shared, &mut loads), room, ranks, idles_no_rank);
        Ok(Self { local, rounds, loads, room })
    }

    /// By holder and owner, the elements that travel between two ranks in a round.
    pub fn messages(&self, round: usize) -> HashMap<(usize, usize), usize> {
        let mut messages = HashMap::new();
        for task in &self.rounds[round] {
            for &(holder, elements) in task.holders.iter().filter(|holder| holder.0 != task.owner) {
                *messages.entry((holder, task.owner)).or_default() += elements;
            }
        }
        messages
    }

    /// The operations on the longest path if all ranks waited for each other after every round.
    pub fn lockstep_load(&self) -> f64 {
        let stages = self.rounds.iter().chain([&self.local]);
        stages.map(|tasks| loads(tasks, self.loads.len()).into_iter().fold(0.0, f64::max)).sum()
    }

    /// For each rank, the elements of directions and the elements of updates that it sends in a step.
    pub fn traffic(&self, parameters: &[Parameter<'_>]) -> Vec<(usize, usize)> {
        let mut sent = vec![(0, 0); self.loads.len()];
        for task in self.rounds.iter().flatten() {
            let replicated = parameters[task.parameter].1.is_replicated;
            for &(holder, elements) in task.holders.iter().filter(|holder| holder.0 != task.owner) {
                sent[holder].0 += if replicated { 0 } else { elements };
                sent[task.owner].1 += elements;
            }
        }
        sent
    }
}

/// The operations that these tasks give each rank.
fn loads(tasks: &[Task], ranks: usize) -> Vec<f64> {
    let mut loads = vec![0.0; ranks];
    tasks.iter().for_each(|task| loads[task.owner] += task.cost);
    loads
}

/// Graham's rule: the costliest task goes to its least loaded holder, and so on. Returns the tasks
/// in the order in which their owners would start them.
fn assign(mut tasks: Vec<Task>, loads: &mut [f64]) -> Vec<Task> {
    tasks.sort_by(|first, second| second.cost.total_cmp(&first.cost));
    let turns = scattered_turns(loads.len());
    let mut clocks = vec![0.0; loads.len()];
    let mut timed: Vec<(f64, Task)> = Vec::with_capacity(tasks.len());
    for task in tasks {
        let holders = task.holders.iter().map(|holder| holder.0);
        let lighter =
            |&a: &usize, &b: &usize| loads[a].total_cmp(&loads[b]).then(turns[a].cmp(&turns[b]));
        let Some(owner) = holders.min_by(lighter) else { continue };
        let start = clocks[owner];
        clocks[owner] += task.cost;
        loads[owner] += task.cost;
        timed.push((start, Task { owner, ..task }));
    }
    timed.sort_by(|first, second| first.0.total_cmp(&second.0));
    timed.into_iter().map(|(_, task)| task).collect()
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

/// What one rank may have in a round.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Room {
    /// The tasks that it owns.
    pub tasks: usize,
    /// The elements of those.
    pub owned: usize,
    /// The elements that it holds of all tasks. Replicas gather a larger round in several parts.
    pub held: usize,
}

/// With `idles_no_rank`, a round always takes an owner's first task.
fn fill_rounds(tasks: Vec<Task>, room: Room, ranks: usize, idles_no_rank: bool) -> Vec<Vec<Task>> {
    let mut rounds = Vec::new();
    let mut round = Vec::new();
    let mut used = vec![Room::default(); ranks];
    for task @ Task { owner, .. } in tasks {
        let fits = used[owner].tasks < room.tasks
            && used[owner].owned + task.elements <= room.owned
            && task.holders.iter().all(|&(rank, elements)| used[rank].held + elements <= room.held);
        if !(fits || idles_no_rank && used[owner].tasks == 0) {
            rounds.push(std::mem::take(&mut round));
            used.fill(Room::default());
        }
        used[owner].tasks += 1;
        used[owner].owned += task.elements;
        task.holders.iter().for_each(|&(rank, elements)| used[rank].held += elements);
        round.push(task);
    }
    rounds.extend((!round.is_empty()).then_some(round));
    rounds
}
