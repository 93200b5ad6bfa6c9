//! An optimizer without its tensors: groups, rates and counts.

use std::collections::HashMap;

use super::group::{Config, Group, Parameter, quoted};
use crate::checkpoint::STRUCTURE;
use crate::cpu::UpdateNorms;
use crate::options::Options;
use crate::routing::{self, HeldGroup, HeldParameter, ModelParameter};
use crate::{Error, Result};

/// What is kept for each group besides its options.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Record {
    pub initial_lr: f64,
    pub steps: usize,
    pub nonfinite: usize,
    pub movement: Option<UpdateNorms>,
}

/// Everything that an optimizer keeps but its tensors, which lets a framework keep those on any
/// device. Parameters are numbered through all groups, in order; another number is a panic.
#[derive(Clone, Debug)]
pub struct Ledger {
    pub(super) groups: Vec<Group>,
    pub(super) records: Vec<Record>,
    pub(super) config: Config,
    pub(super) skipped_steps: usize,
    pub(super) skips_in_a_row: usize,
    pub(super) just_loaded: bool,
    /// Each parameter's group, and its position there.
    pub(super) places: Vec<(usize, usize)>,
    numbers: HashMap<String, usize>,
}

impl Ledger {
    /// Checks the groups. There must be a parameter.
    pub fn new(groups: impl IntoIterator<Item = Group>, config: Config) -> Result<Self> {
        let mut ledger = Self {
            groups: Vec::new(),
            records: Vec::new(),
            config,
            skipped_steps: 0,
            skips_in_a_row: 0,
            just_loaded: false,
            places: Vec::new(),
            numbers: HashMap::new(),
        };
        groups.into_iter().try_for_each(|group| ledger.add_group(group))?;
        if ledger.places.is_empty() {
            let fault = "every group is empty; pass at least one parameter";
            return Err(Error::Options(vec![fault.into()]));
        }
        Ok(ledger)
    }

    pub(super) fn add_group(&mut self, group: Group) -> Result<()> {
        let index = self.groups.len();
        group.check(index, &group.options)?;
        let mut numbers = HashMap::new();
        for (number, Parameter { name, .. }) in (self.places.len()..).zip(&group.parameters) {
            if self.numbers.contains_key(name) || numbers.insert(name.clone(), number).is_some() {
                let (label, name) = (group.label(index), quoted(name));
                let fault = format!("{label}, parameter {name}: it is given twice; list it once");
                return Err(Error::Tensor(fault));
            }
        }
        self.numbers.extend(numbers);
        self.places.extend((0..group.parameters.len()).map(|position| (index, position)));
        self.records.push(Record { initial_lr: group.options.lr, ..Record::default() });
        self.groups.push(group);
        Ok(())
    }

    /// The groups, with their options as they are now.
    pub fn groups(&self) -> &[Group] {
        &self.groups
    }

    /// Every parameter, in the order of their numbers.
    pub fn parameters(&self) -> impl Iterator<Item = &Parameter> {
        self.groups.iter().flat_map(|group| &group.parameters)
    }

    /// A parameter and its group's options.
    pub fn parameter(&self, number: usize) -> (&Parameter, &Options) {
        let (group, position) = self.places[number];
        (&self.groups[group].parameters[position], &self.groups[group].options)
    }

    /// The name and shape of each tensor that a parameter's state needs now.
    pub fn state_shapes(&self, number: usize) -> Result<Vec<(&'static str, Vec<usize>)>> {
        let (parameter, options) = self.parameter(number);
        parameter.state_shapes(options)
    }

    pub(super) fn number(&self, name: &str) -> Option<usize> {
        self.numbers.get(name).copied()
    }

    /// The group that [`Ledger::lr`] reads: the first that was built with a positive rate.
    fn leader(&self) -> usize {
        self.records.iter().position(|record| record.initial_lr > 0.0).unwrap_or(0)
    }

    /// The rate of the first group that was built with a positive one.
    pub fn lr(&self) -> f64 {
        self.groups[self.leader()].options.lr
    }

    /// Sets [`Ledger::lr`], and the other groups' rates in the proportions that they were built
    /// with. A rate that is out of range is an error at the next step.
    pub fn set_lr(&mut self, lr: f64) {
        let unit = self.records[self.leader()].initial_lr;
        for (group, record) in self.groups.iter_mut().zip(&self.records) {
            group.options.lr = if unit > 0.0 { lr * (record.initial_lr / unit) } else { lr };
        }
    }

    /// Calls `change` with each group's name and options, and keeps all changes or none. The
    /// algorithm, the geometry and the back end are fixed.
    pub fn change_options(&mut self, mut change: impl FnMut(&str, &mut Options)) -> Result<()> {
        let changed = self.groups.iter().enumerate().map(|(index, group)| {
            let mut options = group.options.clone();
            change(&group.name, &mut options);
            let mut fixed = STRUCTURE.into_iter().chain(["ns_backend"]);
            if let Some(name) = fixed.find(|name| options.get(name) != group.options.get(name)) {
                let label = group.label(index);
                let fault = format!("{label}: {name} cannot change; build a new optimizer");
                return Err(Error::Options(vec![fault]));
            }
            group.check(index, &options).map(|()| options)
        });
        let changed = changed.collect::<Result<Vec<_>>>()?;
        self.groups.iter_mut().zip(changed).for_each(|(group, options)| group.options = options);
        Ok(())
    }

    /// Audits against `model`. `id_of` gives a parameter's id, if the model may have it.
    pub fn audit(
        &self,
        model: &[ModelParameter],
        id_of: impl Fn(usize) -> Option<usize>,
    ) -> Result<Vec<String>> {
        let held = |group: &Group| HeldGroup {
            algorithm: Some(group.options.algorithm),
            routed: false,
            members: Vec::new(),
        };
        let mut groups: Vec<HeldGroup> = self.groups.iter().map(held).collect();
        let mut ids: Vec<usize> = model.iter().map(|parameter| parameter.id).collect();
        ids.sort_unstable();
        let unused = (0..).find(|id| ids.binary_search(id).is_err()).unwrap_or(usize::MAX);
        for (number, parameter) in self.parameters().enumerate() {
            let (id, names) = (id_of(number).unwrap_or(unused), vec![parameter.name.clone()]);
            groups[self.places[number].0].members.push(HeldParameter { id, names });
        }
        routing::audit(model, &groups)
    }
}
