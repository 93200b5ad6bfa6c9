//! The matrix products of Newton-Schulz, in 16-bit integers or in floating point.

mod faer_buffers;
pub(super) mod float;
pub(super) mod int16;
pub(super) mod inverse;
mod iteration;
mod triangle;
mod workspace;

pub(super) use faer_buffers::FaerThreads;
use iteration::Engine;
pub(super) use iteration::Iteration;
pub(super) use workspace::Workspace;
