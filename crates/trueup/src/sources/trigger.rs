//! Wakes primaries on request.

use std::{
    any::Any,
    sync::{Arc, Weak},
};

use parking_lot::Mutex;

use super::{AnySource, SourceHealth};
use crate::{
    key::Name,
    schedule::{Schedule, Why},
};

/// Asks for a pass from anywhere: an HTTP handler, a message queue's consumer, a `Stream`'s `for_each`. Declare it with
/// [`Controller::trigger`](crate::Controller::trigger). Clones wake the same controllers.
///
/// A request never blocks, and those for one primary coalesce. One made before the controller starts is not needed,
/// since every primary then gets a pass.
#[derive(Clone, Default)]
pub struct Trigger(Arc<Mutex<Vec<Weak<Schedule>>>>);

impl Trigger {
    /// A trigger that no controller listens to yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Wakes one primary. The namespace of a cluster-scoped one is empty. An unknown name is ignored.
    pub fn wake(&self, namespace: &str, name: &str) {
        self.each(|schedule| schedule.wake(&Name::new(namespace, name), Why::Trigger.into()));
    }

    /// Wakes every primary, or a global reconciler.
    pub fn wake_all(&self) {
        self.each(|schedule| schedule.all_wanted.notify_one());
    }

    fn each(&self, wake: impl Fn(&Schedule)) {
        self.0.lock().retain(|schedule| schedule.upgrade().inspect(|schedule| wake(schedule)).is_some());
    }
}

impl AnySource for Trigger {
    fn connect(&self, schedule: &Arc<Schedule>) -> Box<dyn Any + Send + Sync> {
        self.0.lock().push(Arc::downgrade(schedule));
        Box::new(())
    }

    fn health(&self) -> Option<SourceHealth> {
        None
    }
}
