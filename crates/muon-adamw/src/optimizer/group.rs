//! What an optimizer is built from.

use std::collections::HashSet;

use crate::cpu::InstructionSet;
use crate::error::{quoted, tuple};
use crate::options::{Algorithm, Backend, Dtype, Options};
use crate::routing::{Description, Route, Routing};
use crate::{Error, Result, state};

/// A trainable tensor, as the optimizer knows it. Its elements stay with the caller.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Parameter {
    /// Identifies it in steps, checkpoints and messages.
    pub name: String,
    /// Its shape.
    pub shape: Vec<usize>,
    /// Its element type. Half precision needs [`Options::master_weights`] or
    /// [`Options::compact_master`].
    pub dtype: Dtype,
}

impl Parameter {
    /// An `f32` parameter.
    pub fn new(name: impl Into<String>, shape: &[usize]) -> Self {
        Self { name: name.into(), shape: shape.to_vec(), dtype: Dtype::Float32 }
    }

    /// The same parameter with another element type.
    pub fn with_dtype(self, dtype: Dtype) -> Self {
        Self { dtype, ..self }
    }

    fn is_half_precision(&self) -> bool {
        self.dtype.is_half()
    }

    pub(super) fn schema(&self, options: &Options) -> Result<Vec<state::Entry>> {
        state::schema(options, &self.shape, self.dtype)
    }

    /// Checks the shape of its weight or its gradient.
    #[doc(hidden)]
    pub fn check_shape(&self, role: &str, found: &[usize], expected: &[usize]) -> Result<()> {
        if found == expected {
            return Ok(());
        }
        let (found, expected) = (tuple(found), tuple(expected));
        let fix = "pass the tensor that belongs to this name";
        Err(self.refusal(&format!("its {role} has shape {found}, not {expected}; {fix}")))
    }

    pub(super) fn refusal(&self, problem: &str) -> Error {
        Error::Tensor(format!("parameter {}: {problem}", quoted(&self.name)))
    }
}

/// Parameters that share one set of options.
#[derive(Clone, Debug, PartialEq)]
pub struct Group {
    /// Labels it in reports and messages. Groups may share a name.
    pub name: String,
    /// Its options.
    pub options: Options,
    /// Its parameters.
    pub parameters: Vec<Parameter>,
}

impl Group {
    /// A group for Muon, whatever algorithm `options` names.
    pub fn muon(options: Options, parameters: impl IntoIterator<Item = Parameter>) -> Self {
        let options = Options { algorithm: Algorithm::Muon, ..options };
        Self { name: "muon".into(), options, parameters: Vec::from_iter(parameters) }
    }

    /// A group for AdamW, whatever algorithm `options` names.
    pub fn adamw(options: Options, parameters: impl IntoIterator<Item = Parameter>) -> Self {
        let options = Options { algorithm: Algorithm::AdamW, ..options };
        Self { name: "adamw".into(), options, parameters: Vec::from_iter(parameters) }
    }

    /// The same group under another name.
    pub fn named(self, name: impl Into<String>) -> Self {
        Self { name: name.into(), ..self }
    }

    /// The groups of a routing of `model`. A tied parameter goes by its first name. Groups with
    /// half-precision parameters get `master_weights`, unless `defaults` has a `compact_master`.
    pub fn routed(
        model: &[Description],
        routing: &Routing,
        defaults: &Options,
        dtype_of: impl Fn(&Route) -> Dtype,
    ) -> Result<Vec<Self>> {
        let ids: HashSet<usize> = model.iter().map(|parameter| parameter.id).collect();
        if let Some(route) = routing.routes().iter().find(|it| !ids.contains(&it.parameter.id)) {
            let name = quoted(&route.names[0]);
            return Err(Error::Routing(vec![format!(
                "{name} is not in this model; route it anew"
            )]));
        }
        let parameter = |&member: &usize| {
            let route = &routing.routes()[member];
            Parameter::new(&route.names[0], &route.parameter.shape).with_dtype(dtype_of(route))
        };
        let group = |members: Vec<usize>| {
            let first = &routing.routes()[members[0]];
            let parameters: Vec<_> = members.iter().map(parameter).collect();
            let mut options = first.options(defaults);
            options.master_weights |= options.compact_master.is_none()
                && parameters.iter().any(Parameter::is_half_precision);
            Self { name: first.logical_group().into(), options, parameters }
        };
        Ok(routing.groups().into_iter().map(group).collect())
    }

    pub(super) fn label(&self, index: usize) -> String {
        format!("group {index} ({})", quoted(&self.name))
    }

    /// Checks the options of group `index` alone.
    pub(super) fn check_options(&self, index: usize, options: &Options) -> Result<()> {
        let located = |error| Error::Options(vec![format!("{}: {error}", self.label(index))]);
        options.check().map_err(located)
    }

    /// Checks that group `index` can run on the back end that `available` names.
    pub(super) fn check_backend(&self, index: usize, available: Backend) -> Result<()> {
        let Options { algorithm, ns_backend, .. } = self.options;
        if algorithm == Algorithm::AdamW || [Backend::Auto, available].contains(&ns_backend) {
            return Ok(());
        }
        let [asked, available] = [ns_backend, available].map(|backend| quoted(backend.name()));
        Err(Error::Unsupported(format!(
            "{}: ns_backend={asked} is not available here; use 'auto' or {available}",
            self.label(index)
        )))
    }

    /// For a back end that keeps all state in float32 or float64.
    pub(super) fn refuse_compact_storage(&self, index: usize) -> Result<()> {
        for parameter in &self.parameters {
            if parameter.schema(&self.options)?.iter().any(|entry| entry.dtype < Dtype::Float32) {
                return Err(Error::Unsupported(format!(
                    "{}: only the native CPU back end has state_dtype and compact_master; leave \
                     both None, or train on the CPU with ns_backend='auto'",
                    self.label(index)
                )));
            }
        }
        Ok(())
    }

    /// Checks that group `index` could be stepped with `options`.
    pub(super) fn check(&self, index: usize, options: &Options) -> Result<()> {
        self.check_options(index, options)?;
        self.parameters.iter().try_for_each(|parameter| {
            let label = || format!("{}, parameter {}", self.label(index), quoted(&parameter.name));
            if !parameter.dtype.is_float() {
                let dtype = parameter.dtype.name();
                return Err(Error::Tensor(format!("{}: it is {dtype}; use a float type", label())));
            }
            if parameter.is_half_precision() && !options.keeps_small_updates() {
                return Err(Error::Tensor(format!(
                    "{}: it is {}, in which small updates round away; set master_weights, or \
                     convert the model to float32",
                    label(),
                    parameter.dtype.name()
                )));
            }
            let located = |error| match error {
                Error::Tensor(problem) => Error::Tensor(format!("{}: {problem}", label())),
                other => Error::Geometry(format!("{}: {other}", label())),
            };
            parameter.schema(options).map(drop).map_err(located)
        })
    }
}

/// What a step does about a gradient that is NaN, infinite, or large enough to overflow the state.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum OnNonFinite {
    /// Change nothing, and return [`Outcome::Skipped`](super::Outcome::Skipped). The 50th skip in
    /// a row is an error.
    #[default]
    Skip,
    /// Change nothing, and return [`Error::NonFinite`].
    Raise,
    /// Do not check the gradients.
    Ignore,
}

/// The settings of the whole optimizer. Checkpoints do not hold them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Config {
    /// What to do about a non-finite gradient.
    pub on_nonfinite: OnNonFinite,
    /// Measure ‖ΔW‖/‖W‖ at every step, for the report.
    pub track_updates: bool,
    /// Keep this optimizer's `ns_backend`, `ns_compile` and `ns_batch*` when a checkpoint has
    /// others, instead of refusing it.
    pub keep_execution_options: bool,
    /// The threads of a step, or `None` for one for each core. Results do not depend on it.
    pub threads: Option<usize>,
    /// The instruction set of the default precision, or `None` for the one that `MUON_ADAMW_ISA`
    /// names, or else the fastest.
    pub instruction_set: Option<InstructionSet>,
}
