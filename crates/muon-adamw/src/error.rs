//! The one error type of the crate.

use std::convert::Infallible;
use std::fmt::{self, Display};

use itertools::Itertools;

/// Why a call failed. Except after [`Error::PartialStep`], it has changed no weight and no state.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Options that are missing, misspelt or out of range: one message for each.
    #[error("{}", .0.join("; "))]
    Options(Vec<String>),
    /// A parameter that cannot be cut into matrices as declared.
    #[error("{0}")]
    Geometry(String),
    /// A tensor with the wrong shape, type or memory.
    #[error("{0}")]
    Tensor(String),
    /// A checkpoint that does not fit this optimizer: one message for each fault.
    #[error("cannot load this checkpoint, and nothing was changed:\n- {}", .0.join("\n- "))]
    Checkpoint(Vec<String>),
    /// A model that cannot be routed, or an optimizer that fails its audit: one message a fault.
    #[error("{}", .0.join("\n"))]
    Routing(Vec<String>),
    /// A step that was not taken because of a gradient. It counts as skipped.
    #[error("{0}; check the data and the loss, or lower the learning rate")]
    NonFinite(NonFinite),
    /// A file that could not be read or written.
    #[error("{message}")]
    Io {
        /// The kind of failure.
        kind: std::io::ErrorKind,
        /// What failed on which file, and why.
        message: String,
    },
    /// Something that this machine cannot run.
    #[error("{0}")]
    Unsupported(String),
    /// An operation on a device failed.
    #[error("the device failed, and nothing was changed: {0}")]
    Device(String),
    /// An operation on a device failed after the step had begun to write. The CPU back end never
    /// returns this.
    #[error("the device failed with the step partly taken; reload weights and optimizer: {0}")]
    PartialStep(String),
    /// Memory could not be had.
    #[error("cannot allocate {bytes} bytes; free some memory, or lower ns_batch_max_bytes")]
    OutOfMemory {
        /// The size of the request.
        bytes: usize,
    },
}

impl From<Infallible> for Error {
    fn from(never: Infallible) -> Self {
        match never {}
    }
}

/// Gradients that were NaN, infinite, or large enough to overflow the state.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NonFinite {
    /// The names of their parameters.
    pub parameters: Vec<String>,
    /// How many steps in a row have now been skipped.
    pub in_a_row: usize,
}

impl Display for NonFinite {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const MOST_NAMED: usize = 3;
        let (named, others) = self.parameters.split_at(self.parameters.len().min(MOST_NAMED));
        let more =
            if others.is_empty() { "".into() } else { format!(" and {} more", others.len()) };
        write!(
            f,
            "MuonAdamW skipped a step ({} in a row) and changed nothing: non-finite gradient (NaN, \
             infinite or too large) in {named:?}{more}",
            self.in_a_row
        )
    }
}

/// A result with this crate's [`Error`].
pub type Result<T> = std::result::Result<T, Error>;

/// Writes a shape, or another sequence, as Python does: `(4, 8)`.
pub(crate) fn tuple(items: &[impl Display]) -> String {
    format!("({}{})", items.iter().format(", "), if items.len() == 1 { "," } else { "" })
}

/// Writes a name as Python does: `'weight'`.
pub(crate) fn quoted(name: &str) -> String {
    format!("'{}'", name.escape_debug())
}
