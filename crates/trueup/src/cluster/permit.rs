//! The right to work and write, which ends at a deadline on the local monotonic clock.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::{Error, ErrorKind};

/// One term of leadership. It can be extended, but once it has ended it never holds again.
#[derive(Clone, Default)]
pub(crate) struct Permit(Arc<Term>);

#[derive(Default)]
struct Term {
    /// `None` when no Lease bounds it.
    deadline: Mutex<Option<Instant>>,
    ended: CancellationToken,
    /// The permit that this one does not outlast.
    within: Option<Permit>,
    passes: TaskTracker,
}

impl Permit {
    pub(crate) fn until(deadline: Instant, within: Option<&Self>) -> Self {
        let ended = within.map_or_else(CancellationToken::new, |within| within.0.ended.child_token());
        let (deadline, within) = (Mutex::new(Some(deadline)), within.cloned());
        Self(Arc::new(Term { deadline, ended, within, passes: TaskTracker::new() }))
    }

    pub(crate) fn extend_to(&self, deadline: Instant) {
        if self.check().is_ok() {
            *self.0.deadline.lock() = Some(deadline);
        }
    }

    /// Reads the clock itself, so that a process that was frozen past the deadline sends nothing on waking.
    pub(crate) fn check(&self) -> Result<(), Error> {
        self.0.within.iter().try_for_each(Self::check)?;
        if self.0.deadline.lock().is_some_and(|deadline| deadline <= Instant::now()) {
            self.end();
        }
        match self.0.ended.is_cancelled() {
            true => Err(Error::new(ErrorKind::NotLeader, "this replica no longer holds the Lease, and may not write")),
            false => Ok(()),
        }
    }

    /// Returns once it has ended.
    pub(crate) async fn expired(&self) {
        while self.check().is_ok() {
            let Some(deadline) = *self.0.deadline.lock() else { return self.0.ended.cancelled().await };
            _ = tokio::time::timeout_at(deadline, self.0.ended.cancelled()).await;
        }
    }

    pub(crate) fn end(&self) {
        self.0.ended.cancel();
    }

    /// Runs a pass, and drops it where it stands if the permit ends first.
    pub(crate) async fn run<T>(&self, pass: impl Future<Output = T>) -> Option<T> {
        // Counted before the check, so that `drain` cannot miss a pass that is just starting.
        let _running = self.0.passes.token();
        if self.0.passes.is_closed() {
            return None;
        }
        self.0.ended.run_until_cancelled(pass).await
    }

    /// Admits no more passes, and waits for those that run.
    pub(crate) async fn drain(&self) {
        self.0.passes.close();
        self.0.passes.wait().await;
    }
}
