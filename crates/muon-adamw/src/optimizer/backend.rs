//! What a step asks of a back end.

use std::borrow::Cow;

use super::{Buffer, Parameter, State};
use crate::cpu::{InstructionSet, UpdateNorms};
use crate::options::{Backend, Options};
use crate::state::Entry;
use crate::{Error, Result};

/// Holds tensors and runs kernels. A step calls `validate`, `upload` for missing state, and
/// `prepare`, which may fail and change nothing, and then [`PreparedStep::run`].
pub trait StepBackend: Sized {
    /// Its name in reports.
    const NAME: &'static str;
    /// The `ns_backend` that asks for it, besides [`Backend::Auto`].
    const CHOICE: Backend;
    /// Whether it has `state_dtype` and `compact_master`.
    const HAS_COMPACT_STORAGE: bool;
    /// A tensor of state.
    type Tensor;
    /// What the caller gives for one parameter in a step.
    type Input<'a>;

    /// Checks the inputs against each other. Returns the positions, in order, of the jobs with a
    /// gradient element that is NaN or above its [`Job::gradient_limit`] in magnitude.
    fn validate(&self, jobs: &[Job<'_, '_, Self>]) -> Result<Vec<usize>>;

    /// Reserves all else that the step needs. If `measure`, the step gives its update norms. It may
    /// reorder the jobs within each group.
    fn prepare(
        &mut self,
        jobs: &mut [Job<'_, '_, Self>],
        measure: bool,
    ) -> Result<impl PreparedStep>;

    /// A tensor of state in host memory, for a checkpoint.
    fn download(tensor: &Self::Tensor) -> Result<Cow<'_, Buffer>>;

    /// A parameter's elements in host memory, as float32.
    fn download_weight(input: &Self::Input<'_>) -> Result<Buffer>;

    /// Turns a buffer into the state entry `name` of the parameter with this index.
    fn upload(&self, index: usize, name: &str, buffer: Buffer) -> Result<Self::Tensor>;

    /// What the default precision runs on, if that is the host.
    fn instruction_set(&self) -> Option<InstructionSet> {
        None
    }
}

/// A step that has all it needs. Dropping it changes nothing.
pub trait PreparedStep {
    /// `Infallible`, unless the device allocates for every operation.
    type Error: Into<Error>;

    /// Writes the weights and the state. If it measures, it calls `record` with each job's
    /// [`Job::group`] and update norms.
    fn run(self, record: impl FnMut(usize, UpdateNorms)) -> std::result::Result<(), Self::Error>;
}

/// One active parameter of a step. Jobs come in the order of their indices.
pub struct Job<'a, 'input, B: StepBackend> {
    /// The parameter's index, which counts through all groups in order.
    pub index: usize,
    /// The index of its group.
    pub group: usize,
    /// Its name, shape and type.
    pub parameter: &'a Parameter,
    /// Its group's options.
    pub options: &'a Options,
    /// The largest magnitude that its gradient may have, or `None` if that is not checked.
    pub gradient_limit: Option<f64>,
    /// What the caller gave for it.
    pub input: B::Input<'input>,
    /// Its state, which is complete when [`StepBackend::prepare`] is called.
    pub state: StepState<'a, B::Tensor>,
}

/// A parameter's state during a step. The optimizer gains or loses entries only after the write.
pub struct StepState<'a, T> {
    /// The entries that this step uses.
    pub schema: Vec<Entry>,
    pub(super) stored: &'a mut State<T>,
    pub(super) added: State<T>,
}

impl<T> StepState<'_, T> {
    /// The tensors of the schema, by name.
    pub fn iter_mut(&mut self) -> impl Iterator<Item = (&'static str, &mut T)> {
        let all = self.stored.iter_mut().chain(&mut self.added);
        all.filter(|(name, _)| lists(&self.schema, name)).map(|(&name, tensor)| (name, tensor))
    }

    /// Leaves the optimizer with exactly the entries of the schema.
    pub(super) fn commit(mut self) {
        self.stored.retain(|name, _| lists(&self.schema, name));
        if self.stored.is_empty() {
            std::mem::swap(self.stored, &mut self.added); // A first insertion would allocate.
        }
        self.stored.extend(self.added);
    }
}

fn lists(schema: &[Entry], name: &str) -> bool {
    schema.iter().any(|entry| entry.name == name)
}
