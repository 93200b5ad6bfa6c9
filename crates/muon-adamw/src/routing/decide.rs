//! The decision for one parameter.

use std::fmt;

use super::{Description, Override, Parts, Role, View};
use crate::geometry::Geometry;
use crate::options::Algorithm;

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
    /// Its [`Description::id`].
    pub id: usize,
    /// All its names, in the order given. There is at least one.
    pub names: Vec<String>,
    /// Its shape as stored.
    pub shape: Vec<usize>,
    /// Its number of elements.
    pub numel: usize,
    /// The bytes of one stored value.
    pub value_bytes: usize,
    /// The side that updates it.
    pub algorithm: Algorithm,
    /// Whether it decays.
    pub decay: bool,
    /// Why.
    pub reason: Reason,
    /// Its geometry options: the defaults, under AdamW.
    pub view: View,
    /// Its matrices, under Muon.
    pub geometry: Option<Geometry>,
}

impl Route {
    /// The name of its logical group.
    pub fn group(&self) -> &'static str {
        match (self.algorithm, self.decay) {
            (Algorithm::Muon, true) => "muon_decay",
            (Algorithm::Muon, false) => "muon_no_decay",
            (Algorithm::AdamW, true) => "adamw_decay",
            (Algorithm::AdamW, false) => "adamw_no_decay",
        }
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

    /// Whether its values act one by one, so that it is no linear map of any kind.
    pub(super) fn is_elementwise(&self) -> bool {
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

    fn view(&self, per_head: bool) -> Result<(View, Reason), String> {
        let view = View::of(&self.shape, &self.layout)?;
        Ok(match self.layout.head_dim {
            Some(size) if per_head => (view.by_head(&self.shape, size)?, Reason::PerHead),
            _ if self.layout.kernel => (view, Reason::Convolution),
            _ if self.shape.len() > 2 || self.layout.stack > 1 => (view, Reason::Stack),
            _ if self.layout.parts != Parts::Equal(1) => (view, Reason::Fused),
            _ => (view, Reason::Role(Role::Hidden)),
        })
    }
}

/// Decides from a parameter's strongest role and the overrides that apply to it, in order.
pub(super) fn decide<'a>(
    parameter: &Description,
    names: Vec<String>,
    overrides: impl DoubleEndedIterator<Item = &'a Override> + Clone,
    per_head: bool,
) -> Result<Route, String> {
    let latest = || overrides.clone().rev();
    let side = latest().find_map(Override::side);
    let decay = latest().find_map(|each| each.decay).unwrap_or(parameter.decays());
    let shape = &parameter.shape;
    let numel = shape.iter().fold(1_usize, |count, &size| count.saturating_mul(size));
    let adamw = |reason| Route {
        id: parameter.id,
        names,
        shape: shape.clone(),
        numel,
        value_bytes: parameter.value_bytes,
        algorithm: Algorithm::AdamW,
        decay,
        reason,
        view: View::default(),
        geometry: None,
    };
    match (side, parameter.obstacle()) {
        (Some(Algorithm::AdamW), _) => return Ok(adamw(Reason::Override)),
        (None, Some(obstacle)) => return Ok(adamw(obstacle)),
        _ => {}
    }

    let misfit = |problem| {
        format!(
            "the layout of {:?} does not fit its weight: {problem}. Correct the rule or override \
             that declares it, or override this parameter with 'adamw' or another muon_shape",
            parameter.name
        )
    };
    let (view, reason) = match latest().find_map(|each| each.view.as_ref()) {
        Some(custom) => {
            View::custom(shape, &parameter.layout, custom).map(|v| (v, Reason::Override))
        }
        None => parameter.view(per_head),
    }
    .map_err(misfit)?;
    let geometry = view.geometry(shape).map_err(misfit)?;
    let is_thin = geometry.matrices().take(geometry.parts.len()).all(|each| each.sides().0 == 1);
    if is_thin && side.is_none() {
        return Ok(adamw(Reason::Vector));
    }
    let reason = if side.is_some() { Reason::Override } else { reason };
    Ok(Route { algorithm: Algorithm::Muon, view, geometry: Some(geometry), ..adamw(reason) })
}
