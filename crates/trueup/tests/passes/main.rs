//! What starts a pass, what it may read and write, and how it ends, on a real control plane.

#[path = "../fixture/mod.rs"]
mod fixture;

mod cleanup;
mod primaries;
mod process;
mod queue;
mod races;
mod reads;
mod refusals;
mod retries;
mod sources;
mod stage;
mod status;
mod writes;
