#![doc = include_str!("../README.md")]
//!
//! ## Modules
//!
//! | To | See |
//! |---|---|
//! | Train | [`MuonAdamW`], [`Group`], [`Options`], [`Update`] |
//! | Let roles decide which side gets what | [`routing`] |
//! | Step tensors with strides | [`tensor`] |
//! | See what is kept for each parameter | [`state`], [`MuonAdamW::state`] |
//! | Run Newton-Schulz alone | [`cpu::MuonJob::orthogonalize`] |

#![warn(missing_docs)]

pub mod cpu;
mod error;
pub mod geometry;
mod grouping;
mod optimizer;
pub mod options;
pub mod routing;
pub mod state;
pub mod tensor;

// Public only for the Python binding and the candle adapter. They may change in any release.
#[doc(hidden)]
pub mod batching;
#[doc(hidden)]
pub mod checkpoint;
#[doc(hidden)]
pub mod memory;
#[doc(hidden)]
pub mod recipe;
#[doc(hidden)]
pub mod sharding;
#[doc(hidden)]
pub use optimizer::backend;

pub use error::{Error, NonFinite, Result};
pub use optimizer::{
    Buffer, Config, Group, GroupReport, MuonAdamW, OnNonFinite, Outcome, Parameter, Report, State,
    Update, Values,
};
pub use options::Options;
