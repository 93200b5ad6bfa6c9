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
//! let first = &routing.routes()[routing.groups()[0][0]];
//! assert_eq!(first.parameter.id, 1);
//! assert_eq!(first.options(&Options::default()).muon_shape, Some(vec![3, 8, 8]));
//! # Ok::<(), muon_adamw::Error>(())
//! ```

mod advice;
mod audit;
mod decide;
mod describe;
mod geometry_options;
mod summary;
#[cfg(test)]
mod tests;

use itertools::Itertools;

pub use audit::{HeldGroup, ModelParameter, audit};
pub use decide::{Reason, Route};
pub use describe::{Description, Override, Parts, Role, WeightLayout};
pub use geometry_options::GeometryOptions;
pub use summary::{Matrices, Row};

use crate::grouping::group_by;
use crate::options::Algorithm;
use crate::{Error, Result};

/// One route for each distinct parameter.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Routing {
    routes: Vec<Route>,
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
        let tied = decide::tie(parameters, overrides)?.into_values();
        let (routes, faults): (_, Vec<_>) = tied.map(|it| it.decide(per_head)).partition_result();
        if faults.is_empty() { Ok(Self { routes }) } else { Err(Error::Routing(faults)) }
    }

    /// The routes, in the order in which their parameters were first described.
    pub fn routes(&self) -> &[Route] {
        &self.routes
    }

    /// The positions in [`Routing::routes`] of the parameters that can share one set of options.
    /// Muon's groups come before AdamW's, and those that decay first. None is empty.
    pub fn groups(&self) -> Vec<Vec<usize>> {
        let sorted = (0..self.routes.len()).sorted_by_key(|&at| self.routes[at].order());
        group_by(sorted, |&at| {
            let route = &self.routes[at];
            (route.logical_group(), &route.geometry_options, &route.overrides)
        })
    }

    /// How many elements one side updates.
    pub fn numel(&self, algorithm: Algorithm) -> usize {
        self.sum(|route| if route.algorithm == algorithm { route.numel() } else { 0 })
    }

    fn sum(&self, term: impl Fn(&Route) -> usize) -> usize {
        self.routes.iter().map(term).fold(0, usize::saturating_add)
    }
}
