//! The optimizer: its groups, its state and its step counters, on any back end.

mod archive;
pub mod backend;
mod buffer;
mod conversion;
mod counters;
mod cpu;
mod group;
mod report;
mod saving;
mod step;
mod update;

use std::collections::{HashMap, HashSet};

pub use buffer::{Buffer, State, Values};
pub use group::{Config, Group, OnNonFinite, Parameter};
pub use report::{GroupReport, Report};
pub use step::Outcome;
pub use update::Update;

use self::backend::StepBackend;
use self::counters::Counters;
use self::cpu::CpuBackend;
use crate::checkpoint::STRUCTURE;
use crate::error::quoted;
use crate::memory::try_collect;
use crate::options::{Dtype, Options};
use crate::routing::{self, Description, HeldGroup, ModelParameter, Routing};
use crate::{Error, Result};

/// Muon for hidden matrices and AdamW for everything else. It owns the state, and borrows weights
/// and gradients for each step. A call that returns an error has changed no weight and no state.
#[derive(Debug)]
pub struct MuonAdamW<B: StepBackend = CpuBackend> {
    groups: Vec<Group>,
    /// The learning rate that each group was built with.
    initial_lrs: Vec<f64>,
    /// The index of each parameter, which counts through all groups in order.
    indices: HashMap<String, usize>,
    /// By index, each parameter's group and its position there.
    positions: Vec<(usize, usize)>,
    /// By index, each parameter's state.
    states: Vec<State<B::Tensor>>,
    counters: Counters,
    config: Config,
    backend: B,
}

impl MuonAdamW {
    /// An optimizer for groups that are spelled out. Either side may be absent.
    pub fn new(groups: impl IntoIterator<Item = Group>, config: Config) -> Result<Self> {
        Self::with_backend(groups, config, CpuBackend::new(config)?)
    }

    /// Routes a model whose parameters are all of type `dtype`. For overrides or mixed types, see
    /// [`Group::routed`].
    pub fn from_model(
        model: &[Description],
        dtype: Dtype,
        defaults: &Options,
        config: Config,
    ) -> Result<Self> {
        Self::new(Group::routed(model, &Routing::new(model)?, defaults, |_| dtype)?, config)
    }

    /// Updates the given parameters, in any order. One that is left out is inactive: it gets no
    /// state, no decay and no step count. A zero gradient is a real update.
    pub fn step<'a>(&mut self, updates: impl IntoIterator<Item = Update<'a>>) -> Result<Outcome> {
        let inputs = try_collect(updates.into_iter().map(|update| update.check(self)))?;
        self.step_by_index(inputs)
    }
}

impl<B: StepBackend> MuonAdamW<B> {
    #[doc(hidden)]
    pub fn with_backend(
        groups: impl IntoIterator<Item = Group>,
        config: Config,
        backend: B,
    ) -> Result<Self> {
        let mut optimizer = Self {
            groups: Vec::new(),
            initial_lrs: Vec::new(),
            indices: HashMap::new(),
            positions: Vec::new(),
            states: Vec::new(),
            counters: Counters::default(),
            config,
            backend,
        };
        groups.into_iter().try_for_each(|group| optimizer.add_group(group))?;
        if optimizer.states.is_empty() {
            let problem = "every group is empty; pass at least one parameter";
            return Err(Error::Options(vec![problem.into()]));
        }
        Ok(optimizer)
    }

    /// Adds a group, for instance after unfreezing.
    pub fn add_group(&mut self, group: Group) -> Result<()> {
        let index = self.groups.len();
        group.check(index, &group.options)?;
        group.check_backend(index, B::CHOICE)?;
        if !B::HAS_COMPACT_STORAGE {
            group.refuse_compact_storage(index)?;
        }
        let mut indices = HashMap::new();
        for (next, Parameter { name, .. }) in (self.states.len()..).zip(&group.parameters) {
            if self.indices.contains_key(name) || indices.insert(name.clone(), next).is_some() {
                let (label, name) = (group.label(index), quoted(name));
                let problem = format!("{label}, parameter {name}: it is given twice; list it once");
                return Err(Error::Tensor(problem));
            }
        }
        self.indices.extend(indices);
        self.positions.extend((0..group.parameters.len()).map(|position| (index, position)));
        self.states.resize_with(self.positions.len(), State::new);
        self.counters.groups.push(Default::default());
        self.initial_lrs.push(group.options.lr);
        self.groups.push(group);
        Ok(())
    }

    /// The groups, with their options as they are now.
    pub fn groups(&self) -> &[Group] {
        &self.groups
    }

    #[doc(hidden)]
    pub fn parameter(&self, index: usize) -> &Parameter {
        let (group, position) = self.positions[index];
        &self.groups[group].parameters[position]
    }

    /// The state of the parameter with this name, if there is one: a tensor for each entry of its
    /// [schema](crate::state::schema), or nothing before its first gradient.
    pub fn state(&self, name: &str) -> Option<&State<B::Tensor>> {
        self.indices.get(name).map(|&index| &self.states[index])
    }

    /// The group whose learning rate stands for the whole optimizer.
    fn reference_group(&self) -> usize {
        self.initial_lrs.iter().position(|&lr| lr > 0.0).unwrap_or(0)
    }

    /// The learning rate of the first group that was built with a positive one.
    pub fn lr(&self) -> f64 {
        self.groups[self.reference_group()].options.lr
    }

    /// Sets [`MuonAdamW::lr`], and the other groups' learning rates in the proportions that they
    /// were built with. One that is out of range is an error at the next step.
    pub fn set_lr(&mut self, lr: f64) {
        let reference = self.initial_lrs[self.reference_group()];
        for (group, initial) in self.groups.iter_mut().zip(&self.initial_lrs) {
            group.options.lr = if reference > 0.0 { lr * (initial / reference) } else { lr };
        }
    }

    /// Checks the options, because [`MuonAdamW::set_lr`] does not.
    fn check_options(&self) -> Result<()> {
        let mut groups = self.groups.iter().enumerate();
        groups.try_for_each(|(index, group)| group.check_options(index, &group.options))
    }

    /// Calls `change` with each group's name and options, and keeps all changes or none. The
    /// algorithm, the geometry, the storage and the back end are fixed. An option that is off during a step,
    /// such as `amsgrad`, loses its state.
    pub fn change_options(&mut self, mut change: impl FnMut(&str, &mut Options)) -> Result<()> {
        let changed = self.groups.iter().enumerate().map(|(index, group)| {
            let mut options = group.options.clone();
            change(&group.name, &mut options);
            let master = options.compact_master.or(group.options.compact_master);
            let storage = ["state_dtype"].into_iter().chain(master.map(|_| "master_weights"));
            let mut fixed = STRUCTURE.into_iter().chain(["ns_backend"]).chain(storage);
            if let Some(name) = fixed.find(|name| options.get(name) != group.options.get(name)) {
                let label = group.label(index);
                let problem = format!("{label}: {name} cannot change; build a new optimizer");
                return Err(Error::Options(vec![problem]));
            }
            group.check(index, &options).map(|()| options)
        });
        let changed = changed.collect::<Result<Vec<_>>>()?;
        self.groups.iter_mut().zip(changed).for_each(|(group, options)| group.options = options);
        Ok(())
    }

    /// Checks, by name, that this optimizer holds each trainable parameter of `model` once, and
    /// nothing that the model lacks. The error lists every fault; otherwise there may be notes.
    pub fn audit(&self, model: &[ModelParameter]) -> Result<Vec<String>> {
        let ids: HashMap<&str, usize> = model.iter().map(|each| (&*each.name, each.id)).collect();
        self.audit_by_index(model, |index| ids.get(&*self.parameter(index).name).copied())
    }

    /// `id_of` gives the id in `model` of the parameter with an index, if it has one.
    #[doc(hidden)]
    pub fn audit_by_index(
        &self,
        model: &[ModelParameter],
        id_of: impl Fn(usize) -> Option<usize>,
    ) -> Result<Vec<String>> {
        let ids: HashSet<usize> = model.iter().map(|parameter| parameter.id).collect();
        let unused = (0..).find(|id| !ids.contains(id)).unwrap_or(usize::MAX);
        let member = |Parameter { name, .. }: &Parameter| {
            (id_of(self.indices[name]).unwrap_or(unused), vec![name.clone()])
        };
        let groups = self.groups.iter().map(|group| HeldGroup {
            algorithm: Some(group.options.algorithm),
            routed: false,
            members: group.parameters.iter().map(member).collect(),
        });
        routing::audit(model, &groups.collect::<Vec<_>>())
    }
}
