//! candle's `Optimizer` on the core.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use candle_core::backprop::GradStore;
use candle_core::{Result, Tensor, Var, bail};
use candle_nn::{Optimizer, VarMap};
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
    /// By their indices in `core`.
    vars: Vec<Var>,
    core: Core,
    routing: Routing,
}

/// The core's optimizer, on one of two back ends.
#[derive(Debug)]
enum Core {
    Cpu(muon_adamw::MuonAdamW),
    Operations(muon_adamw::MuonAdamW<Operations>),
}

/// Evaluates `$body` with `$name` as the optimizer in a [`Core`].
macro_rules! with_core {
    ($core:expr, $name:ident => $body:expr) => {
        match $core {
            Core::Cpu($name) => $body,
            Core::Operations($name) => $body,
        }
    };
}

impl Optimizer for MuonAdamW {
    type Config = Config;

    /// Trains `vars`, usually `varmap.all_vars()`, in any order. The map's others stay frozen.
    fn new(vars: Vec<Var>, config: Config) -> Result<Self> {
        let (routing, groups, vars) = config.route(&vars)?;
        let on_cpu = vars.iter().all(|var| var.device().is_cpu());
        let core = if on_cpu && config.options.ns_backend != Backend::Torch {
            muon_adamw::MuonAdamW::new(groups, config.settings).map(Core::Cpu)
        } else {
            let backend = Operations(vars.iter().map(|var| var.device().clone()).collect());
            muon_adamw::MuonAdamW::with_backend(groups, config.settings, backend)
                .map(Core::Operations)
        };
        Ok(Self { vars, core: core.or_candle()?, routing })
    }

    /// [`MuonAdamW::try_step`], with a skipped step as a warning to the `log` crate.
    fn step(&mut self, grads: &GradStore) -> Result<()> {
        if let Outcome::Skipped(skip) = self.try_step(grads)? {
            log::warn!("{skip}");
        }
        Ok(())
    }

    fn learning_rate(&self) -> f64 {
        with_core!(&self.core, core => core.lr())
    }

    fn set_learning_rate(&mut self, lr: f64) {
        with_core!(&mut self.core, core => core.set_lr(lr));
    }
}

impl MuonAdamW {
    /// Updates every variable that has a gradient, or none, and says which it was.
    pub fn try_step(&mut self, grads: &GradStore) -> Result<Outcome> {
        let address = |tensor: &Tensor| std::ptr::from_ref(&*tensor.storage_and_layout().0).addr();
        let weights: HashSet<usize> = self.vars.iter().map(|var| address(var)).collect();
        let measure = with_core!(&self.core, core => core.measures_updates());
        let (mut active, mut inactive_norms) = (Vec::new(), Vec::new());
        for (index, var) in self.vars.iter().enumerate() {
            let Some(gradient) = grads.get(var).map(Tensor::detach) else {
                inactive_norms
                    .extend(measure.then(|| squared_norm(var)).transpose()?.zip(Some(index)));
                continue;
            };
            let parameter = with_core!(&self.core, core => core.parameter(index));
            parameter.check_shape("gradient", gradient.dims(), var.dims()).or_candle()?;
            dtype_of(&parameter.name, "gradient", &gradient)?;
            if !gradient.device().same_device(var.device()) {
                bail!("the gradient of {:?} is on another device; move it there", parameter.name)
            }
            // A gradient in a weight's own storage would change during the step.
            let is_shared = weights.contains(&address(&gradient));
            active.push((index, (var, if is_shared { gradient.copy()? } else { gradient })));
        }
        let outcome = match &mut self.core {
            Core::Cpu(core) => in_place::step(core, &active)?,
            Core::Operations(core) => core.step_by_index(active).or_candle()?,
        };
        for (norm, index) in inactive_norms {
            with_core!(&mut self.core, core => core.add_inactive_norm(index, norm));
        }
        Ok(outcome)
    }

    /// Where each variable went, and why.
    pub fn routing(&self) -> &Routing {
        &self.routing
    }

    /// The groups, with their options as they are now.
    pub fn groups(&self) -> &[Group] {
        with_core!(&self.core, core => core.groups())
    }

    /// See [`muon_adamw::MuonAdamW::change_options`].
    pub fn change_options(&mut self, change: impl FnMut(&str, &mut Options)) -> Result<()> {
        with_core!(&mut self.core, core => core.change_options(change)).or_candle()
    }

    /// Each group's settings, size, step counters and last relative update.
    pub fn report(&self) -> Report {
        with_core!(&self.core, core => core.report())
    }

    /// Checks that this optimizer holds exactly the variables of `varmap`, except those whose
    /// names are `frozen`. The error lists every fault; otherwise there may be notes.
    pub fn audit(&self, varmap: &VarMap, frozen: impl Fn(&str) -> bool) -> Result<Vec<String>> {
        let named = named_variables(varmap);
        let ids: HashMap<_, _> = named.iter().map(|(id, _, var)| (var.id(), *id)).collect();
        let describe =
            |(id, name, _): (_, String, _)| ModelParameter { id, trainable: !frozen(&name), name };
        let model: Vec<_> = named.into_iter().map(describe).collect();
        let id_of = |index: usize| ids.get(&self.vars[index].id()).copied();
        with_core!(&self.core, core => core.audit_by_index(&model, id_of)).or_candle()
    }

    /// Writes the state, options and step counters, but not the weights, to a safetensors file. An
    /// old file is replaced only when the new one is complete and on the disk.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        with_core!(&self.core, core => core.save(path)).or_candle()
    }

    /// Loads a checkpoint from any device, or says all that does not fit and changes nothing.
    pub fn load(&mut self, path: impl AsRef<Path>) -> Result<()> {
        with_core!(&mut self.core, core => core.load(path)).or_candle()
    }
}
