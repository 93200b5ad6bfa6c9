//! The optimizer through its safe API. One binary, so that it is linked once.

mod cases;
mod checkpoints;
mod graft;
mod model;
mod out_of_memory;
mod properties;
mod reference;
mod refusals;
mod steps;
mod storage;
