#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]
#![warn(missing_docs)]

mod config;
mod in_place;
mod operations;
mod optimizer;
mod types;

pub use config::Config;
pub use muon_adamw;
pub use muon_adamw::routing::{Override, Parts, Role, WeightLayout};
pub use muon_adamw::{OnNonFinite, Options, Outcome, Report};
pub use optimizer::MuonAdamW;
