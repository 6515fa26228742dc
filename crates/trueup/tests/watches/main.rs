//! Watches, the cache, scopes, global reconcilers, run-time kinds and other clusters, on a real control plane.

#[path = "../fixture/mod.rs"]
mod fixture;

mod api_server;
mod cache;
mod clusters;
mod connections;
mod global;
mod kinds;
mod leaving;
mod outages;
mod scopes;
mod stage;
