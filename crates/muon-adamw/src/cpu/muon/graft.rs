//! Gives a matrix's update the size of AdamW's step.

/// The update's first-order descent, as a share of ‖Û‖² / √v̂.
pub const GRAFT_FACTOR: f64 = 0.9;
