//! Test Kubernetes operators on a real control plane.
#![deny(missing_docs)]

mod access;
mod background;
mod control_plane;
mod manifest;
mod process;
mod programs;
mod wait;

pub use access::Access;
pub use control_plane::{ControlPlane, ControlPlaneBuilder, EtcdSnapshot};
pub use manifest::Manifest;
pub use process::{Process, ScratchDir, free_port};
pub use programs::Package;
pub use rustix::process::Signal;
pub use wait::{eventually, eventually_some};
