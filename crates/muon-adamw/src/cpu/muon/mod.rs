//! Muon's step: momentum, Newton-Schulz and the update, one matrix at a time.

mod graft;
mod job;
mod momentum;
mod normuon;
mod passes;
mod plan;
mod schedule;
mod update;

pub use graft::{GRAFT_AVERAGING, GRAFT_GROWTH, GRAFT_MIN_DAMPING, GRAFT_SIGNAL, GRAFT_SLACK};
pub use job::MuonJob;
pub(super) use momentum::Momentum;
pub use normuon::NORMUON_EPS;
pub(super) use schedule::Schedule;
pub(super) use update::apply;
