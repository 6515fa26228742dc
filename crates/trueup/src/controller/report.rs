//! What a pass leaves for `plan` and the inspection page.

use std::{sync::Arc, time::Duration};

use crate::{Failure, context::Visited, key::Name, owned::Planned, schedule::Cause};

pub(crate) struct PassReport {
    pub(crate) causes: Vec<Cause>,
    pub(crate) attempt: u32,
    pub(crate) took: Duration,
    pub(crate) failure: Option<Failure>,
    /// The first 50 reads, in words.
    pub(crate) reads: Vec<String>,
    pub(crate) dependents: Vec<Visited>,
    /// Empty but in a dry run.
    pub(crate) planned: Vec<Planned>,
}

pub(crate) trait Observer: Send + Sync {
    fn passed(&self, controller: &Arc<str>, primary: &Name, report: PassReport);

    /// The primary is gone, or no longer this replica's to work on.
    fn forgot(&self, controller: &Arc<str>, primary: &Name);
}
