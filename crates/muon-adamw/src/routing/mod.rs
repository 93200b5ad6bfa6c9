//! Decides which parameters go to Muon and which to AdamW, and audits optimizers.
//!
//! A framework describes each trainable parameter. Muon takes only hidden linear maps, cut into
//! the matrices that an unfused model would have; the rest go to AdamW, each with a reason.
//!
//! ```
//! use muon_adamw::options::{Algorithm, Options};
//! use muon_adamw::routing::{Description, Parts, Role, Routing, WeightLayout};
//!
//! let qkv = WeightLayout::fused(Parts::Equal(3));
//! let routing = Routing::new(&[
//!     Description::new(0, "embed.weight", &[100, 8], Role::Embedding),
//!     Description::new(1, "qkv.weight", &[24, 8], Role::Hidden).with_layout(qkv),
//!     Description::new(2, "qkv.bias", &[24], Role::Bias),
//!     Description::new(0, "head.weight", &[100, 8], Role::Head), // tied: the same id
//! ])?;
//! assert_eq!(routing.numel(Algorithm::AdamW), 800 + 24);
//!
//! let group = &routing.groups()[0];
//! assert_eq!(routing.routes()[group.members[0]].id, 1);
//! assert_eq!(group.options(&Options::default()).muon_shape, Some(vec![3, 8, 8]));
//! # Ok::<(), muon_adamw::Error>(())
//! ```

mod advice;
mod audit;
mod decide;
mod describe;
mod summary;
#[cfg(test)]
mod tests;
mod view;

use std::collections::HashMap;

pub use audit::{HeldGroup, HeldParameter, ModelParameter, audit};
pub use decide::{Reason, Route};
pub use describe::{CustomView, Description, Override, Parts, Role, WeightLayout};
pub use summary::{Matrices, Row};
pub use view::View;

use crate::options::{Algorithm, Options};
use crate::{Error, Result};

/// Parameters that can share one set of options. It is never empty.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Group {
    /// `muon_decay`, `muon_no_decay`, `adamw_decay` or `adamw_no_decay`. Groups may share a name.
    pub name: &'static str,
    /// The side that updates it.
    pub algorithm: Algorithm,
    /// Whether it decays.
    pub decay: bool,
    /// Its geometry options.
    pub view: View,
    /// The positions of the overrides with [`Override::own_group`] that apply to it.
    pub overrides: Vec<usize>,
    /// Positions in [`Routing::routes`].
    pub members: Vec<usize>,
}

impl Group {
    /// `defaults` with this group's algorithm and geometry, and without decay if it has none.
    pub fn options(&self, defaults: &Options) -> Options {
        let weight_decay = if self.decay { defaults.weight_decay } else { 0.0 };
        self.view.apply(Options { algorithm: self.algorithm, weight_decay, ..defaults.clone() })
    }
}

/// One route for each distinct parameter, and the groups that they form.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Routing {
    routes: Vec<Route>,
    groups: Vec<Group>,
}

/// A parameter under all its names.
struct Tied<'a> {
    strongest: &'a Description,
    names: Vec<String>,
    overrides: Vec<usize>,
}

impl Routing {
    /// Routes by role alone. Leave frozen parameters out.
    pub fn new(parameters: &[Description]) -> Result<Self> {
        Self::with_overrides(parameters, &[], false)
    }

    /// Routes by role and `overrides`. With `per_head`, weights with a
    /// [`WeightLayout::head_dim`] are cut by head. The error lists every fault.
    pub fn with_overrides(
        parameters: &[Description],
        overrides: &[Override],
        per_head: bool,
    ) -> Result<Self> {
        if parameters.is_empty() {
            let fault = "the model has no trainable parameter; unfreeze some, or add an adapter";
            return Err(Error::Routing(vec![fault.into()]));
        }
        let mut routing = Self { routes: Vec::new(), groups: Vec::new() };
        let (mut faults, mut places) = (Vec::new(), HashMap::new());
        for Tied { strongest, names, overrides: mut applied } in tie(parameters, overrides)? {
            let choices = applied.iter().map(|&index| &overrides[index]);
            match decide::decide(strongest, names, choices, per_head) {
                Ok(route) => {
                    applied.retain(|&index| overrides[index].own_group);
                    let key = (route.group(), route.view.clone(), applied.clone());
                    let place = *places.entry(key).or_insert(routing.groups.len());
                    routing.add(route, place, applied);
                }
                Err(fault) => faults.push(fault),
            }
        }
        routing.groups.sort_by_key(|group| (group.algorithm, !group.decay));
        if faults.is_empty() { Ok(routing) } else { Err(Error::Routing(faults)) }
    }

    fn add(&mut self, route: Route, place: usize, overrides: Vec<usize>) {
        if place == self.groups.len() {
            let Route { algorithm, decay, .. } = route;
            let (name, view) = (route.group(), route.view.clone());
            self.groups.push(Group { name, algorithm, decay, view, overrides, members: vec![] });
        }
        self.groups[place].members.push(self.routes.len());
        self.routes.push(route);
    }

    /// The routes, in the order in which their parameters were first described.
    pub fn routes(&self) -> &[Route] {
        &self.routes
    }

    /// The groups: Muon's before AdamW's, and those that decay first.
    pub fn groups(&self) -> &[Group] {
        &self.groups
    }

    /// How many values one side updates.
    pub fn numel(&self, algorithm: Algorithm) -> usize {
        let routes = self.routes.iter().filter(|route| route.algorithm == algorithm);
        routes.fold(0, |sum, route| sum.saturating_add(route.numel))
    }
}

fn tie<'a>(parameters: &'a [Description], overrides: &[Override]) -> Result<Vec<Tied<'a>>> {
    let (mut tied, mut places) = (Vec::<Tied>::new(), HashMap::new());
    for parameter in parameters {
        let place = *places.entry(parameter.id).or_insert_with(|| {
            tied.push(Tied { strongest: parameter, names: Vec::new(), overrides: Vec::new() });
            tied.len() - 1
        });
        let known = &mut tied[place];
        if known.strongest.shape != parameter.shape {
            return Err(Error::Routing(vec![format!(
                "{:?} and {:?} have one id but two shapes; give each tensor its own id",
                known.strongest.name, parameter.name
            )]));
        }
        known.names.push(parameter.name.clone());
        if parameter.role < known.strongest.role {
            known.strongest = parameter;
        }
    }
    for (index, choice) in overrides.iter().enumerate() {
        let mut targets: Vec<usize> =
            choice.ids.iter().filter_map(|id| places.get(id).copied()).collect();
        targets.sort_unstable();
        targets.dedup();
        let is_map = |place: &usize| !tied[*place].strongest.is_elementwise();
        if choice.side() == Some(Algorithm::Muon) && targets.iter().any(is_map) {
            targets.retain(is_map);
        }
        for place in targets {
            tied[place].overrides.push(index);
        }
    }
    Ok(tied)
}
