//! The options of an optimizer, and the roles that a user declares for a model's variables.

use std::collections::{HashMap, HashSet};
use std::sync::PoisonError;

use candle_core::{Result, Var, bail};
use candle_nn::VarMap;
use itertools::Itertools;
use muon_adamw::options::Algorithm;
use muon_adamw::routing::{Description, Override, Role, Routing, WeightLayout};
use muon_adamw::{Group, Options};
use wildmatch::WildMatch;

use crate::types::{OrCandle, dtype_of};

/// How to build a [`MuonAdamW`](crate::MuonAdamW).
///
/// Patterns match whole names of the `VarMap`. In them, `*` stands for any text and `?` for one
/// character. Where two match, the later one wins, and one that matches nothing is an error.
/// Every variable with two or more axes needs a role. Others go to AdamW without decay.
#[derive(Clone)]
pub struct Config {
    varmap: VarMap,
    pub(crate) options: Options,
    adamw_lr: Option<f64>,
    per_head: bool,
    roles: Vec<(String, Role, WeightLayout)>,
    overrides: Vec<(String, Override)>,
    pub(crate) settings: muon_adamw::Config,
}

/// A model's variables under their names, sorted, each with an id that tied ones share.
pub(crate) fn named_variables(varmap: &VarMap) -> Vec<(usize, String, Var)> {
    let map = varmap.data().lock().unwrap_or_else(PoisonError::into_inner);
    let (sorted, mut ids) = (map.iter().sorted_by_key(|(name, _)| *name), HashMap::new());
    let identified = sorted.enumerate().map(|(index, (name, var))| {
        (*ids.entry(var.id()).or_insert(index), name.clone(), var.clone())
    });
    identified.collect()
}

impl Config {
    /// For variables of `varmap`, with `options` as the defaults of every group.
    pub fn new(varmap: &VarMap, options: Options) -> Self {
        Self {
            varmap: varmap.clone(),
            options,
            adamw_lr: None,
            per_head: false,
            roles: Vec::new(),
            overrides: Vec::new(),
            settings: muon_adamw::Config::default(),
        }
    }

    /// Declares what the matching variables do. Muon takes the matrices of [`Role::Hidden`].
    pub fn role(mut self, pattern: &str, role: Role) -> Self {
        self.roles.push((pattern.into(), role, WeightLayout::default()));
        self
    }

    /// Declares hidden weights that are not one plain matrix: fused ones, convolutions and so on.
    pub fn hidden(mut self, pattern: &str, layout: WeightLayout) -> Self {
        self.roles.push((pattern.into(), Role::Hidden, layout));
        self
    }

    /// Overrules the side, the decay or the matrices of the matching variables. The pattern takes
    /// the place of [`Override::ids`].
    pub fn overriding(mut self, pattern: &str, choice: Override) -> Self {
        self.overrides.push((pattern.into(), choice));
        self
    }

    /// Cuts weights with a [`WeightLayout::head_dim`] by attention head.
    pub fn per_head(self, per_head: bool) -> Self {
        Self { per_head, ..self }
    }

    /// Gives the AdamW side its own learning rate. `set_learning_rate` keeps the ratio of the two.
    pub fn adamw_lr(self, lr: f64) -> Self {
        Self { adamw_lr: Some(lr), ..self }
    }

    /// Sets what applies to the whole optimizer, such as `on_nonfinite` and `threads`.
    pub fn settings(self, settings: muon_adamw::Config) -> Self {
        Self { settings, ..self }
    }

    /// The routing of `vars`, its groups, and the variables in the order of those groups.
    pub(crate) fn route(&self, vars: &[Var]) -> Result<(Routing, Vec<Group>, Vec<Var>)> {
        if self.adamw_lr.is_some() && self.options.lr == 0.0 {
            bail!(
                "lr=0 has no ratio to adamw_lr; give the peak values, then set_learning_rate(0.0)"
            )
        }
        let named = named_variables(&self.varmap);
        let model = self.describe(&named, vars)?;
        let overrides = self.overrides.iter().map(|(pattern, choice)| {
            let ids = matching(pattern, &named)?.into_iter().map(|index| named[index].0).collect();
            Ok(Override { ids, ..choice.clone() })
        });
        let overrides = overrides.collect::<Result<Vec<_>>>()?;
        let routing = Routing::with_overrides(&model, &overrides, self.per_head).or_candle()?;

        let dtype = |it: &Description| Ok((it.id, dtype_of(&it.name, "value", &named[it.id].2)?));
        let dtypes = model.iter().map(dtype).collect::<Result<HashMap<_, _>>>()?;
        let mut groups =
            Group::routed(&model, &routing, &self.options, |it| dtypes[&it.parameter.id])
                .or_candle()?;
        for group in groups.iter_mut().filter(|group| group.options.algorithm == Algorithm::AdamW) {
            group.options.lr = self.adamw_lr.unwrap_or(self.options.lr);
        }
        let var = |member: usize| named[routing.routes()[member].parameter.id].2.clone();
        let vars = routing.groups().into_iter().flatten().map(var).collect();
        Ok((routing, groups, vars))
    }

    fn describe(&self, named: &[(usize, String, Var)], vars: &[Var]) -> Result<Vec<Description>> {
        let mut declared = HashMap::new();
        for (pattern, role, layout) in &self.roles {
            declared.extend(matching(pattern, named)?.into_iter().map(|at| (at, (*role, layout))));
        }
        let known: HashSet<_> = named.iter().map(|(.., var)| var.id()).collect();
        if let Some(at) = vars.iter().position(|var| !known.contains(&var.id())) {
            bail!("variable {at} is not in the config's VarMap; insert it there under a name")
        }
        let trained: HashSet<_> = vars.iter().map(|var| var.id()).collect();
        let (mut model, mut undeclared) = (Vec::new(), Vec::new());
        for (at, (id, name, var)) in named.iter().enumerate() {
            let with_role = |role| Description::new(*id, name, var.dims(), role);
            match declared.get(&at) {
                _ if !trained.contains(&var.id()) => {}
                Some(&(role, layout)) => model.push(with_role(role).with_layout(layout.clone())),
                None if var.rank() < 2 => model.push(with_role(Role::Unknown)),
                None => undeclared.push(name),
            }
        }
        if !undeclared.is_empty() {
            bail!(
                "{undeclared:?} have no role; declare one with Config::role: Role::Hidden for a \
                 hidden linear map, or Role::Embedding, Role::Head and so on for AdamW"
            )
        }
        Ok(model)
    }
}

/// The positions of the names that match.
fn matching(pattern: &str, named: &[(usize, String, Var)]) -> Result<Vec<usize>> {
    const NAMES_SHOWN: usize = 3;
    let glob = WildMatch::new(pattern);
    let found: Vec<usize> = named.iter().positions(|(_, name, _)| glob.matches(name)).collect();
    if found.is_empty() {
        let mut names: Vec<&String> = named.iter().map(|(_, name, _)| name).collect();
        names.sort_by_cached_key(|name| strsim::levenshtein(pattern, name));
        names.truncate(NAMES_SHOWN);
        bail!("the pattern {pattern:?} matches no variable; the nearest names are {names:?}")
    }
    Ok(found)
}
