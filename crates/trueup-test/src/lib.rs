//! Test Kubernetes operators on a real control plane.
#![deny(missing_docs)]

mod access;
mod background;
mod control_plane;
mod identity;
mod manifest;
mod namespace;
mod process;
mod programs;
mod proxy;
mod wait;

pub use access::Access;
pub use control_plane::{ControlPlane, ControlPlaneBuilder, EtcdSnapshot, SharedControlPlane};
pub use identity::{Identity, rule};
pub use manifest::{Manifest, condition};
pub use namespace::{Object, TestNamespace};
pub use process::{Process, ScratchDir, free_port};
pub use programs::Package;
pub use proxy::{Fault, Match, Proxy, Request, ScriptedFault};
pub use rustix::process::Signal;
pub use wait::{eventually, eventually_some};
