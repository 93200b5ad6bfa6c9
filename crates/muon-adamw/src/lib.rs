//! The hybrid Muon + AdamW optimizer.

#![warn(missing_docs)]

pub mod checkpoint;
pub mod cpu;
mod error;
pub mod geometry;
pub mod layout;
pub mod options;
pub mod overlap;
pub mod plan;
pub mod recipe;
pub mod routing;
pub mod state;
pub mod view;

pub use error::{Error, Result};
