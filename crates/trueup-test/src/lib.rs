#![doc = include_str!("../README.md")]
#![deny(missing_docs)]

mod access;
mod background;
mod control_plane;
mod identity;
mod manifest;
mod namespace;
mod operator;
mod process;
mod programs;
mod proxy;
mod sweep;
mod wait;

pub use access::Access;
pub use control_plane::{ControlPlane, ControlPlaneBuilder, EtcdSnapshot, SharedControlPlane};
pub use identity::{Identity, rule};
pub use manifest::{Manifest, condition};
pub use namespace::{Object, TestNamespace};
pub use operator::{Launcher, TestOperator};
pub use process::{Process, ScratchDir, free_port};
pub use programs::Package;
pub use proxy::{Fault, Match, Proxy, Request, ScriptedFault};
pub use rustix::process::Signal;
pub use sweep::{CrashSweep, SweepReport};
pub use wait::{eventually, eventually_some};
