//! Writing, dependents, pruning, external resources and the stored formats, on a real control plane.

#[path = "../fixture/mod.rs"]
mod fixture;

mod dns;
mod externals;
mod formats;
mod graph;
mod matching;
mod ownership;
mod policies;
mod pruning;
mod sets;
mod stage;
mod teardown;
mod upgrades;
mod webhook;
