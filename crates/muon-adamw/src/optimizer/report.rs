//! What an optimizer is doing, for people and for loggers.

use std::collections::BTreeMap;
use std::fmt;
use std::iter::zip;

use itertools::{Itertools, chain};

use super::backend::StepBackend;
use super::{Group, MuonAdamW, Parameter};
use crate::cpu::{InstructionSet, UpdateNorms};
use crate::geometry::numel;
use crate::options::{Algorithm, Dtype};
use crate::state;

/// One group of a [`Report`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct GroupReport {
    /// The group's name.
    pub name: String,
    /// The side that updates it.
    pub algorithm: Algorithm,
    /// Its learning rate now.
    pub lr: f64,
    /// Its weight decay now.
    pub weight_decay: f64,
    /// The number of elements in its parameters.
    pub numel: usize,
    /// The type of the momentum or the first moment of its largest parameter, or `None` if it has no parameter.
    pub state_dtype: Option<Dtype>,
    /// The size of its state, once all of its parameters have had a gradient.
    pub state_bytes: usize,
    /// Steps in which it was updated.
    pub steps: usize,
    /// What updates it.
    pub backend: &'static str,
    /// Skipped steps in which it had a non-finite gradient.
    pub nonfinite: usize,
    /// ‖ΔW‖/‖W‖ of the last step. It is measured under `track_updates`, and after a load.
    pub update_ratio: Option<f64>,
}

/// A snapshot of an optimizer. It displays as a table.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Report {
    /// One record for each group, in order.
    pub groups: Vec<GroupReport>,
    /// Steps that were skipped because of a non-finite gradient.
    pub skipped_steps: usize,
    /// What the native back end uses at the default precision, if it is in use.
    pub instruction_set: Option<InstructionSet>,
}

impl<B: StepBackend> MuonAdamW<B> {
    /// Each group's settings, size, step counters and last relative update.
    pub fn report(&self) -> Report {
        let groups = self.groups.iter().zip(&self.counters.groups);
        let groups = groups.map(|(group, counters)| GroupReport {
            name: group.name.clone(),
            algorithm: group.options.algorithm,
            lr: group.options.lr,
            weight_decay: group.options.weight_decay,
            numel: group
                .parameters
                .iter()
                .map(|it| numel(&it.shape))
                .fold(0, usize::saturating_add),
            state_dtype: state_dtype(group),
            state_bytes: state_bytes(group),
            steps: counters.steps,
            backend: B::NAME,
            nonfinite: counters.nonfinite,
            update_ratio: counters.norms.map(ratio),
        });
        Report {
            groups: groups.collect(),
            skipped_steps: self.counters.skipped_steps,
            instruction_set: self.backend.instruction_set(),
        }
    }
}

fn state_dtype(Group { parameters, options, .. }: &Group) -> Option<Dtype> {
    let moments =
        |it: &Parameter| (numel(&it.shape), state::moment_dtype(options, &it.shape, it.dtype));
    parameters.iter().map(moments).max().map(|(_, dtype)| dtype)
}

fn state_bytes(Group { parameters, options, .. }: &Group) -> usize {
    let bytes = |it: &Parameter| state::bytes(options, &it.shape, it.dtype).unwrap_or(0);
    parameters.iter().map(bytes).fold(0, usize::saturating_add)
}

fn ratio(UpdateNorms { change_squared, weight_squared }: UpdateNorms) -> f64 {
    if change_squared == 0.0 { 0.0 } else { (change_squared / weight_squared).sqrt() }
}

impl Report {
    /// The numbers, under keys like `muon_decay/lr`. A repeated name gets its group's index.
    pub fn metrics(&self) -> BTreeMap<String, f64> {
        let mut metrics = BTreeMap::from([("skipped_steps".into(), self.skipped_steps as f64)]);
        let uses = self.groups.iter().counts_by(|group| &group.name);
        for (index, group) in self.groups.iter().enumerate() {
            let suffix = if uses[&group.name] > 1 { format!(".{index}") } else { String::new() };
            let numbers = [
                ("lr", group.lr),
                ("weight_decay", group.weight_decay),
                ("numel", group.numel as f64),
                ("steps", group.steps as f64),
                ("nonfinite", group.nonfinite as f64),
            ];
            let measured = group.update_ratio.map(|ratio| ("update_ratio", ratio));
            for (key, value) in numbers.into_iter().chain(measured) {
                metrics.insert(format!("{}{suffix}/{key}", group.name), value);
            }
        }
        metrics
    }
}

type Cell = fn(&GroupReport) -> String;

const COLUMNS: [(&str, Cell); 10] = [
    ("name", |group| group.name.escape_debug().to_string()),
    ("algorithm", |group| group.algorithm.name().into()),
    ("lr", |group| format!("{:.2e}", group.lr)),
    ("weight_decay", |group| group.weight_decay.to_string()),
    ("numel", |group| group.numel.to_string()),
    ("state_dtype", |group| group.state_dtype.map_or("-", Dtype::name).into()),
    ("steps", |group| group.steps.to_string()),
    ("backend", |group| group.backend.into()),
    ("nonfinite", |group| group.nonfinite.to_string()),
    ("update_ratio", |group| group.update_ratio.map_or("-".into(), |it| format!("{it:.2e}"))),
];

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut lines = vec![String::new(); 1 + self.groups.len()];
        for (heading, cell) in COLUMNS {
            let cells = chain([heading.into()], self.groups.iter().map(cell)).collect_vec();
            let width = cells.iter().map(|cell| cell.chars().count()).max().unwrap_or(0);
            zip(&mut lines, cells).for_each(|(line, cell)| *line += &format!("{cell:width$}  "));
        }
        lines.iter().try_for_each(|line| writeln!(f, "{}", line.trim_end()))?;
        write!(f, "skipped steps: {}", self.skipped_steps)?;
        self.instruction_set.map_or(Ok(()), |set| write!(f, "; instruction set: {}", set.name()))
    }
}
