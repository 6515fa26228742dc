//! Whether this replica may work on a primary. Caches run regardless.

use tokio::sync::watch;

use crate::{cluster::Permit, key::Name};

#[derive(Default)]
pub(crate) struct Gate(watch::Sender<Option<Permit>>);

impl Gate {
    pub(crate) fn permit(&self, _primary: &Name) -> Option<Permit> {
        self.0.borrow().clone().filter(|permit| permit.check().is_ok())
    }

    /// Replaces the permit, and returns the one before.
    pub(crate) fn set(&self, permit: Option<Permit>) -> Option<Permit> {
        self.0.send_replace(permit)
    }

    /// Tells of each time that the gate opens or shuts.
    pub(crate) fn changes(&self) -> watch::Receiver<Option<Permit>> {
        self.0.subscribe()
    }
}
