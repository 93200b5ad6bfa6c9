//! The decision for one parameter.

use std::fmt;

use indexmap::IndexMap;
use itertools::Itertools;

use super::{Description, GeometryOptions, Override, Parts, Role};
use crate::Error;
use crate::geometry::{Geometry, numel};
use crate::options::{Algorithm, Options};

/// Why a parameter went where it did.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Reason {
    /// Its role says so.
    Role(Role),
    /// It has at most one axis longer than 1.
    Vector,
    /// A convolution that does not mix channels.
    Depthwise,
    /// A hidden convolution.
    Convolution,
    /// Several hidden projections in one weight.
    Fused,
    /// A stack of hidden matrices.
    Stack,
    /// An attention projection, cut by head.
    PerHead,
    /// The user chose its side.
    Override,
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Role(Role::Embedding) => "embedding",
            Self::Role(Role::Head) => "output head",
            Self::Role(Role::Router) => "expert router",
            Self::Role(Role::Input) => "input layer",
            Self::Role(Role::Bias) => "bias",
            Self::Role(Role::Gain) => "gain",
            Self::Role(Role::GuessedHead) => "output head (a guess)",
            Self::Role(Role::GuessedRouter) => "router or gate (a guess)",
            Self::Role(Role::Complex) => "complex numbers",
            Self::Role(Role::Hidden) => "hidden matrix",
            Self::Role(Role::Unknown) => "unknown role",
            Self::Vector => "vector",
            Self::Depthwise => "depthwise convolution",
            Self::Convolution => "hidden convolution",
            Self::Fused => "fused hidden matrices",
            Self::Stack => "stacked hidden matrices",
            Self::PerHead => "attention heads",
            Self::Override => "override",
        })
    }
}

/// Where one parameter goes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Route {
    /// Its description under its strongest role.
    pub parameter: Description,
    /// All its names, in the order given. There is at least one.
    pub names: Vec<String>,
    /// The side that updates it.
    pub algorithm: Algorithm,
    /// Whether it decays.
    pub decay: bool,
    /// Why.
    pub reason: Reason,
    /// Its geometry options: the defaults, under AdamW.
    pub geometry_options: GeometryOptions,
    /// Its matrices, under Muon.
    pub geometry: Option<Geometry>,
    /// The positions of the overrides with [`Override::own_group`] that apply to it.
    pub overrides: Vec<usize>,
}

impl Route {
    /// The name of its logical group.
    pub fn logical_group(&self) -> &'static str {
        match (self.algorithm, self.decay) {
            (Algorithm::Muon, true) => "muon_decay",
            (Algorithm::Muon, false) => "muon_no_decay",
            (Algorithm::AdamW, true) => "adamw_decay",
            (Algorithm::AdamW, false) => "adamw_no_decay",
        }
    }

    /// Sorts Muon's before AdamW's, and those that decay first.
    pub(super) fn order(&self) -> (Algorithm, bool) {
        (self.algorithm, !self.decay)
    }

    /// `defaults` with its algorithm and geometry, and without decay if it has none.
    pub fn options(&self, defaults: &Options) -> Options {
        let weight_decay = if self.decay { defaults.weight_decay } else { 0.0 };
        let options = Options { algorithm: self.algorithm, weight_decay, ..defaults.clone() };
        self.geometry_options.apply(options)
    }

    /// Its number of elements.
    pub fn numel(&self) -> usize {
        numel(&self.parameter.shape)
    }

    /// The (outputs, inputs) of each independent matrix. AdamW has none.
    pub fn matrices(&self) -> impl Iterator<Item = (usize, usize)> + '_ {
        self.geometry.iter().flat_map(Geometry::matrices).map(|each| (each.rows, each.columns))
    }
}

impl Description {
    fn is_vector(&self) -> bool {
        self.shape.iter().filter(|&&size| size > 1).count() < 2 || self.shape.contains(&0)
    }

    /// Whether its elements act one by one, so that it is no linear map of any kind.
    fn is_elementwise(&self) -> bool {
        matches!(self.role, Role::Bias | Role::Gain) || self.is_vector()
    }

    fn decays(&self) -> bool {
        match self.role {
            _ if self.no_decay => false,
            Role::Bias | Role::Gain => false,
            Role::Unknown => !self.is_vector(),
            _ => self.shape.len() > 1,
        }
    }

    /// What keeps it from Muon, if anything does.
    fn obstacle(&self) -> Option<Reason> {
        let groups = self.layout.stack;
        let is_depthwise = matches!(self.shape[..], [outputs, inputs, ..]
            if self.layout.kernel && groups > 1 && (inputs == 1 || outputs == groups));
        match self.role {
            Role::Hidden if is_depthwise => Some(Reason::Depthwise),
            Role::Hidden | Role::Unknown if self.is_vector() => Some(Reason::Vector),
            Role::Hidden => None,
            role => Some(Reason::Role(role)),
        }
    }

    fn geometry_options(&self, per_head: bool) -> Result<(GeometryOptions, Reason), String> {
        let options = GeometryOptions::of(&self.shape, &self.layout)?;
        Ok(match self.layout.head_dim {
            Some(size) if per_head => (options.by_head(&self.shape, size)?, Reason::PerHead),
            _ if self.layout.kernel => (options, Reason::Convolution),
            _ if self.shape.len() > 2 || self.layout.stack > 1 => (options, Reason::Stack),
            _ if self.layout.parts != Parts::Equal(1) => (options, Reason::Fused),
            _ => (options, Reason::Role(Role::Hidden)),
        })
    }
}

/// A parameter under all its names, with the overrides that apply to it and their positions.
pub(super) struct Tied<'a> {
    strongest: &'a Description,
    names: Vec<String>,
    overrides: Vec<(usize, &'a Override)>,
}

/// The distinct parameters, by id.
pub(super) fn tie<'a>(
    parameters: &'a [Description],
    overrides: &'a [Override],
) -> Result<IndexMap<usize, Tied<'a>>, Error> {
    let mut tied = IndexMap::new();
    for parameter in parameters {
        let alone = Tied { strongest: parameter, names: Vec::new(), overrides: Vec::new() };
        let known = tied.entry(parameter.id).or_insert(alone);
        if known.strongest.shape != parameter.shape {
            return Err(Error::Routing(vec![format!(
                "{:?} and {:?} have one id but two shapes; give each tensor its own id",
                known.strongest.name, parameter.name
            )]));
        }
        known.names.push(parameter.name.clone());
        known.strongest = std::cmp::min_by_key(known.strongest, parameter, |each| each.role);
    }
    for (index, choice) in overrides.iter().enumerate() {
        let mut ids = choice.ids.iter().unique().filter(|&id| tied.contains_key(id)).collect_vec();
        let is_map = |&id: &&usize| !tied[id].strongest.is_elementwise();
        if choice.side() == Some(Algorithm::Muon) && ids.iter().any(is_map) {
            ids.retain(is_map);
        }
        ids.into_iter().for_each(|id| tied[id].overrides.push((index, choice)));
    }
    Ok(tied)
}

impl Tied<'_> {
    /// Decides from its strongest role and its overrides.
    pub(super) fn decide(self, per_head: bool) -> Result<Route, String> {
        let parameter @ Description { name, shape, layout, .. } = self.strongest;
        let latest = || self.overrides.iter().rev().map(|&(_, choice)| choice);
        let side = latest().find_map(Override::side);
        let adamw = |reason| Route {
            parameter: parameter.clone(),
            names: self.names,
            algorithm: Algorithm::AdamW,
            decay: latest().find_map(|each| each.decay).unwrap_or(parameter.decays()),
            reason,
            geometry_options: GeometryOptions::default(),
            geometry: None,
            overrides: self.overrides.iter().filter(|it| it.1.own_group).map(|it| it.0).collect(),
        };
        match (side, parameter.obstacle()) {
            (Some(Algorithm::AdamW), _) => return Ok(adamw(Reason::Override)),
            (None, Some(obstacle)) => return Ok(adamw(obstacle)),
            _ => {}
        }

        let misfit = |problem| {
            format!(
                "the layout of {name:?} does not fit its weight: {problem}. Correct the rule or \
                 override that declares it, or override this parameter with 'adamw' or another \
                 muon_shape"
            )
        };
        let (geometry_options, reason) = match latest().find_map(|each| each.geometry.as_ref()) {
            Some(own) => {
                (GeometryOptions::custom(shape, layout, own).map_err(misfit)?, Reason::Override)
            }
            None => parameter.geometry_options(per_head).map_err(misfit)?,
        };
        let geometry = geometry_options.geometry(shape).map_err(misfit)?;
        let is_thin = geometry.matrices().take(geometry.parts.len()).all(|it| it.sides().0 == 1);
        if is_thin && side.is_none() {
            return Ok(adamw(Reason::Vector));
        }
        let route = adamw(if side.is_some() { Reason::Override } else { reason });
        Ok(Route {
            algorithm: Algorithm::Muon,
            geometry_options,
            geometry: Some(geometry),
            ..route
        })
    }
}
