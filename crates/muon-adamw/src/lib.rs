#![doc = include_str!("../README.md")]
//!
//! ## Modules
//!
//! | To | See |
//! |---|---|
//! | Train | [`MuonAdamW`], [`Group`], [`Options`], [`Update`] |
//! | Let roles decide which side gets what | [`routing`] |
//! | Step tensors with strides | [`tensor`] |
//! | Adapt a framework | [`optimizer::Ledger`], and [`geometry`], [`recipe`] and [`batching`] for a device |
//! | Run Newton-Schulz alone | [`cpu::MuonJob::orthogonalize`] |

#![warn(missing_docs)]

pub mod batching;
pub mod checkpoint;
pub mod cpu;
mod error;
pub mod geometry;
pub mod memory;
pub mod optimizer;
pub mod options;
pub mod recipe;
pub mod routing;
pub mod sharding;
pub mod state;
pub mod tensor;

pub use error::{Error, NonFinite, Result};
pub use optimizer::{Config, Group, MuonAdamW, OnNonFinite, Outcome, Parameter, Report, Update};
pub use options::Options;
