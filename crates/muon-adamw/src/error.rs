//! The one error type of the crate.

/// Why a call was refused. A refused call has changed nothing.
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
    /// Something that this machine cannot run.
    #[error("{0}")]
    Unsupported(String),
    /// Scratch memory could not be had.
    #[error("cannot allocate {bytes} bytes of scratch memory; lower ns_batch_max_bytes")]
    OutOfMemory {
        /// The size of the request.
        bytes: usize,
    },
}

/// A result with this crate's [`Error`].
pub type Result<T> = std::result::Result<T, Error>;

/// Writes a shape as users do: `(4, 8)`.
pub(crate) fn tuple(shape: &[usize]) -> String {
    let sizes: Vec<String> = shape.iter().map(usize::to_string).collect();
    format!("({}{})", sizes.join(", "), if shape.len() == 1 { "," } else { "" })
}
