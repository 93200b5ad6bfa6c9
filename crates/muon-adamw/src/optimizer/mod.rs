//! The whole optimizer, on tensors in host memory.
//!
//! [`MuonAdamW`] is a [`Ledger`], which has the groups and counts and writes checkpoints, and a
//! [`Host`], which has the state and the kernels. An adapter for a framework can pair a ledger with
//! tensors on a device instead.

mod archive;
mod course;
mod group;
mod host;
mod ledger;
mod report;
mod saving;
mod state;
mod update;

use std::collections::HashMap;
use std::path::Path;

pub use course::Outcome;
pub use group::{Config, Group, OnNonFinite, Parameter};
pub use host::Host;
pub use ledger::Ledger;
pub use report::{GroupReport, Report};
pub use state::{Buffer, State, Values};
pub use update::Update;

use crate::Result;
use crate::options::{Dtype, Options};
use crate::routing::{Description, ModelParameter, Routing};

/// Muon for hidden matrices and AdamW for everything else. It owns the state, and borrows weights
/// and gradients for each step. A call that returns an error has changed no weight and no state.
#[derive(Debug)]
pub struct MuonAdamW {
    ledger: Ledger,
    host: Host,
}

impl MuonAdamW {
    /// An optimizer for groups that are spelled out. Either side may be absent.
    pub fn new(groups: impl IntoIterator<Item = Group>, config: Config) -> Result<Self> {
        let ledger = Ledger::new(groups, config)?;
        Ok(Self { host: Host::new(&ledger)?, ledger })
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

    /// Adds a group, for instance after unfreezing.
    pub fn add_group(&mut self, group: Group) -> Result<()> {
        host::check_backend(self.groups().len(), &group)?;
        self.ledger.add_group(group)?;
        self.host.states.resize_with(self.ledger.places.len(), State::default);
        Ok(())
    }

    /// Updates the given parameters, in any order. One that is left out is inactive: it gets no
    /// state, no decay and no step count. A zero gradient is a real update.
    pub fn step<'a>(&mut self, updates: impl IntoIterator<Item = Update<'a>>) -> Result<Outcome> {
        self.host.step(&mut self.ledger, updates.into_iter().collect())
    }

    /// The groups, with their options as they are now.
    pub fn groups(&self) -> &[Group] {
        self.ledger.groups()
    }

    /// The state of a parameter, if the optimizer has a parameter of this name.
    pub fn state(&self, name: &str) -> Option<&State> {
        self.ledger.number(name).map(|number| &self.host.states[number])
    }

    /// The rate of the first group that was built with a positive one.
    pub fn lr(&self) -> f64 {
        self.ledger.lr()
    }

    /// Sets [`MuonAdamW::lr`], and the other groups' rates in the proportions that they were built
    /// with. A rate that is out of range is an error at the next step.
    pub fn set_lr(&mut self, lr: f64) {
        self.ledger.set_lr(lr);
    }

    /// Calls `change` with each group's name and options, and keeps all changes or none. The
    /// algorithm, the geometry and the back end are fixed.
    pub fn change_options(&mut self, change: impl FnMut(&str, &mut Options)) -> Result<()> {
        self.ledger.change_options(change)
    }

    /// Each group's settings, size, counts and last relative update.
    pub fn report(&self) -> Report {
        self.ledger.report("native", Some(self.host.instruction_set()))
    }

    /// Checks, by name, that this optimizer holds each trainable parameter of `model` once, and
    /// nothing that the model lacks. The error lists every fault; otherwise there may be notes.
    pub fn audit(&self, model: &[ModelParameter]) -> Result<Vec<String>> {
        let ids: HashMap<&str, usize> = model.iter().map(|each| (&*each.name, each.id)).collect();
        self.ledger.audit(model, |number| ids.get(&*self.ledger.parameter(number).0.name).copied())
    }

    /// Writes the state, options and counts to a safetensors file. An old file is replaced only
    /// when the new one is complete and on the disk.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        self.ledger.save(&self.host.states, path.as_ref())
    }

    /// The bytes that [`MuonAdamW::save`] writes.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        self.ledger.to_bytes(&self.host.states)
    }

    /// Loads a checkpoint, or says all that does not fit. The next step then has the same bits as
    /// the one that the saved optimizer would have taken.
    pub fn load(&mut self, path: impl AsRef<Path>) -> Result<()> {
        (self.ledger, self.host.states) = self.ledger.loaded(path.as_ref())?;
        Ok(())
    }

    /// [`MuonAdamW::load`] from memory.
    pub fn load_bytes(&mut self, bytes: &[u8]) -> Result<()> {
        (self.ledger, self.host.states) = self.ledger.loaded_from_bytes(bytes)?;
        Ok(())
    }
}
