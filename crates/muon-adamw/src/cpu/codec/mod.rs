//! The compact forms of weights and moments, as conversions of slices to and from float32.
//! Every function is inlined, so that it takes the vector width of its caller.

pub mod blocks;
pub mod flat;
mod noise;
pub mod rounding;

pub use noise::{Noise, Stream};
