//! candle's `Optimizer` on the core.

use std::collections::HashMap;
use std::path::Path;

use candle_core::backprop::GradStore;
use candle_core::{Result, Tensor, Var, bail};
use candle_nn::{Optimizer, VarMap};
use muon_adamw::optimizer::{Host, Ledger};
use muon_adamw::options::Backend;
use muon_adamw::routing::{ModelParameter, Routing};
use muon_adamw::{Group, Options, Outcome, Report};

use crate::config::{Config, named_variables};
use crate::in_place;
use crate::operations::Operations;
use crate::types::{OrCandle, dtype_of, squared_norm};

/// Muon for hidden matrices and AdamW for everything else, as one [`Optimizer`].
#[derive(Debug)]
pub struct MuonAdamW {
    /// By their numbers in the ledger.
    vars: Vec<Var>,
    ledger: Ledger,
    engine: Engine,
    routing: Routing,
}

#[derive(Debug)]
enum Engine {
    InPlace(Host),
    Operations(Operations),
}

/// A variable that has a gradient.
pub(crate) struct Active<'a> {
    pub number: usize,
    pub var: &'a Var,
    pub gradient: Tensor,
}

impl Optimizer for MuonAdamW {
    type Config = Config;

    /// Trains `vars`, usually `varmap.all_vars()`, in any order. The map's others stay frozen.
    fn new(vars: Vec<Var>, config: Config) -> Result<Self> {
        let (routing, groups, vars) = config.route(&vars)?;
        let ledger = Ledger::new(groups, config.settings).or_candle()?;
        let on_cpu = vars.iter().all(|var| var.device().is_cpu());
        let engine = match (ledger.groups()[0].options.ns_backend, on_cpu) {
            (Backend::Auto | Backend::Native, true) => {
                Engine::InPlace(Host::new(&ledger).or_candle()?)
            }
            (Backend::Auto | Backend::Torch, _) => Engine::Operations(Operations::new(vars.len())),
            (backend, _) => bail!(
                "ns_backend='{}' is not available for these variables; use Backend::Auto",
                backend.name()
            ),
        };
        Ok(Self { vars, ledger, engine, routing })
    }

    /// [`MuonAdamW::try_step`], with a skipped step as a warning to the `log` crate.
    fn step(&mut self, grads: &GradStore) -> Result<()> {
        if let Outcome::Skipped(skip) = self.try_step(grads)? {
            log::warn!("{skip}");
        }
        Ok(())
    }

    fn learning_rate(&self) -> f64 {
        self.ledger.lr()
    }

    fn set_learning_rate(&mut self, lr: f64) {
        self.ledger.set_lr(lr);
    }
}

impl MuonAdamW {
    /// Updates every variable that has a gradient, or none, and says which it was.
    pub fn try_step(&mut self, grads: &GradStore) -> Result<Outcome> {
        let (mut active, mut resting) = (Vec::new(), Vec::new());
        for (number, (var, parameter)) in self.vars.iter().zip(self.ledger.parameters()).enumerate()
        {
            let Some(gradient) = grads.get(var) else {
                resting.push(number);
                continue;
            };
            parameter.check_gradient(gradient.dims()).or_candle()?;
            dtype_of(&parameter.name, "gradient", gradient)?;
            if !gradient.device().same_device(var.device()) {
                bail!("the gradient of {:?} is on another device; move it there", parameter.name)
            }
            active.push(Active { number, var, gradient: gradient.detach() });
        }
        let norms = resting.iter().filter(|_| self.ledger.measures());
        let norms = norms.map(|&number| Ok((number, squared_norm(&self.vars[number])?)));
        let norms = norms.collect::<Result<Vec<_>>>()?;
        let outcome = match &mut self.engine {
            Engine::InPlace(host) => in_place::step(host, &mut self.ledger, active)?,
            Engine::Operations(operations) => operations.step(&mut self.ledger, &active)?,
        };
        norms.into_iter().for_each(|(number, norm)| self.ledger.measure_resting(number, norm));
        Ok(outcome)
    }

    /// Where each variable went, and why.
    pub fn routing(&self) -> &Routing {
        &self.routing
    }

    /// The groups, with their options as they are now.
    pub fn groups(&self) -> &[Group] {
        self.ledger.groups()
    }

    /// See [`muon_adamw::MuonAdamW::change_options`].
    pub fn change_options(&mut self, change: impl FnMut(&str, &mut Options)) -> Result<()> {
        self.ledger.change_options(change).or_candle()
    }

    /// Each group's settings, size, counts and last relative update.
    pub fn report(&self) -> Report {
        match &self.engine {
            Engine::InPlace(host) => self.ledger.report("native", Some(host.instruction_set())),
            Engine::Operations(_) => self.ledger.report("candle", None),
        }
    }

    /// Checks that this optimizer holds exactly the variables of `varmap`, except those whose
    /// names are `frozen`. The error lists every fault; otherwise there may be notes.
    pub fn audit(&self, varmap: &VarMap, frozen: impl Fn(&str) -> bool) -> Result<Vec<String>> {
        let named = named_variables(varmap);
        let ids: HashMap<_, _> = named.iter().map(|(id, _, var)| (var.id(), *id)).collect();
        let describe =
            |(id, name, _): (_, String, _)| ModelParameter { id, trainable: !frozen(&name), name };
        let model: Vec<_> = named.into_iter().map(describe).collect();
        self.ledger.audit(&model, |number| ids.get(&self.vars[number].id()).copied()).or_candle()
    }

    /// Writes the state, options and counts, but not the weights, to a safetensors file. An old
    /// file is replaced only when the new one is complete and on the disk.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let saved = match &self.engine {
            Engine::InPlace(host) => self.ledger.save(host.states(), path.as_ref()),
            Engine::Operations(device) => self.ledger.save(&device.download()?, path.as_ref()),
        };
        saved.or_candle()
    }

    /// Loads a checkpoint from any device, or says all that does not fit and changes nothing.
    pub fn load(&mut self, path: impl AsRef<Path>) -> Result<()> {
        let (ledger, mut states) = self.ledger.loaded(path.as_ref()).or_candle()?;
        match &mut self.engine {
            Engine::InPlace(host) => host.states_mut().swap_with_slice(&mut states),
            Engine::Operations(device) => *device = Operations::upload(&states, &self.vars)?,
        }
        self.ledger = ledger;
        Ok(())
    }
}
