//! What wakes a reconciler from outside Kubernetes, or holds state for it: polls, streams and triggers.

mod poll;
mod source;
mod trigger;

pub(crate) use self::{
    poll::Poller,
    source::{AnySource, Reader, SourceHealth},
};
pub use self::{source::Source, trigger::Trigger};
