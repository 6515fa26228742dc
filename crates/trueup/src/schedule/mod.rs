//! Who runs when: what each primary read, the queue, backoff, and the gate of leadership. No I/O.

mod backoff;
mod cause;
mod gate;
mod queue;
mod reads;

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{sync::Notify, time::Instant};

pub(crate) use self::{
    backoff::{Attempts, Backoff},
    cause::{Cause, Why},
    gate::Gate,
    queue::{Finish, RateLimit, Turn},
    reads::{Interest, Reads},
};
use self::{queue::Queue, reads::Readers};
use crate::{key::Name, metrics::ControllerMetrics};

/// One controller's queue and readers, shared by all that wakes it and by its workers.
pub(crate) struct Schedule {
    queue: Mutex<Queue>,
    readers: Mutex<Readers>,
    work: Notify,
    timers: Notify,
    /// Asks the controller, which knows the primaries, to wake them all.
    pub(crate) all_wanted: Notify,
    pub(crate) metrics: ControllerMetrics,
}

impl Schedule {
    pub(crate) fn new(rate_limit: Option<RateLimit>, metrics: ControllerMetrics) -> Arc<Self> {
        let (readers, work, timers, all_wanted) = Default::default();
        Arc::new(Self { queue: Mutex::new(Queue::new(rate_limit)), readers, work, timers, all_wanted, metrics })
    }

    /// Changes the queue, and tells the workers and the clock what they need to know.
    fn edit<T>(&self, edit: impl FnOnce(&mut Queue, Instant) -> T) -> T {
        let mut queue = self.queue.lock();
        let (due, ready) = (queue.next_due(), queue.ready());
        let result = edit(&mut queue, Instant::now());
        self.metrics.adds.inc_by(queue.ready().saturating_sub(ready) as u64);
        self.metrics.depth.set(queue.ready() as i64);
        if queue.ready() > 0 && queue.ready() != ready {
            self.work.notify_one();
        }
        if queue.next_due().is_some_and(|next| due.is_none_or(|due| next < due)) {
            self.timers.notify_one();
        }
        result
    }

    pub(crate) fn wake(&self, name: &Name, cause: Cause) {
        self.edit(|queue, now| queue.wake(name, cause, now));
    }

    /// Fires timers and takes a turn, without waiting for either.
    #[cfg(test)]
    pub(crate) fn try_next(&self) -> Option<Turn> {
        self.edit(Queue::fire);
        self.edit(Queue::next)
    }

    pub(crate) async fn next(&self) -> Turn {
        loop {
            match self.edit(Queue::next) {
                Some(turn) => return turn,
                None => self.work.notified().await,
            }
        }
    }

    pub(crate) fn finish(&self, name: &Name, finish: Finish) {
        self.edit(|queue, now| queue.finish(name, finish, now));
    }

    /// Fires timers, for ever.
    pub(crate) async fn keep_time(&self) {
        loop {
            let due = self.edit(|queue, now| queue.fire(now));
            _ = tokio::time::timeout_at(
                due.unwrap_or_else(|| Instant::now() + Duration::from_hours(24)),
                self.timers.notified(),
            )
            .await;
        }
    }

    /// How many primaries are queued, how many are running, and how many wait for a timer.
    pub(crate) fn load(&self) -> (usize, usize, usize) {
        self.queue.lock().load()
    }
}
