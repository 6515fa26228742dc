//! The one polling loop: jitter, a deadline, backoff, bounded concurrency, and a record of its health.

use std::{
    panic::AssertUnwindSafe,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use futures::{FutureExt, future::BoxFuture};
use parking_lot::Mutex;
use tokio::{
    sync::Semaphore,
    time::{sleep, timeout},
};

use crate::{Error, ErrorKind, Failure, schedule::Backoff};

/// How a source's polls are doing.
#[derive(Default)]
pub(crate) struct Health {
    pub(crate) polls: AtomicUsize,
    pub(crate) failing: AtomicUsize,
    pub(crate) last_error: Mutex<Option<Error>>,
}

/// Counts one loop, or one failing loop, for as long as it lives.
struct Counted<'a>(&'a AtomicUsize);

impl<'a> Counted<'a> {
    fn new(count: &'a AtomicUsize) -> Self {
        count.fetch_add(1, Relaxed);
        Self(count)
    }
}

impl Drop for Counted<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

/// The settings and the limit that all polls of one source share.
#[derive(Clone)]
pub(crate) struct Poller {
    pub(crate) name: Arc<str>,
    pub(crate) interval: Duration,
    pub(crate) deadline: Duration,
    pub(crate) slots: Arc<Semaphore>,
    pub(crate) health: Arc<Health>,
}

impl Poller {
    pub(crate) fn new(name: &str, interval: Duration) -> Self {
        let (deadline, slots) = (Duration::from_secs(30), Arc::new(Semaphore::new(16)));
        // With none, failures would never back off; jitter overflows the longest.
        let interval = interval.clamp(Duration::from_millis(1), Duration::from_hours(24 * 365));
        Self { name: name.into(), interval, deadline, slots, health: Arc::default() }
    }

    /// The interval, give or take a tenth, so that polls that began together drift apart.
    pub(crate) fn jittered(&self) -> Duration {
        self.interval.mul_f64(0.9 + fastrand::f64() / 5.0)
    }

    /// Polls now, and then for ever.
    pub(crate) async fn run<'a, T>(
        &self,
        poll: impl Fn() -> BoxFuture<'a, Result<T, Failure>>,
        mut report: impl FnMut(Result<T, Error>),
    ) {
        let backoff = Backoff {
            first: self.interval.min(Duration::from_secs(1)),
            longest: self.interval.max(Duration::from_mins(1)),
        };
        let (_running, mut failing, mut failures) = (Counted::new(&self.health.polls), None, 0_u32);
        loop {
            let result = Box::pin(self.once(poll())).await;
            match &result {
                Ok(_) => (failing, failures) = (None, 0),
                Err(error) => {
                    if failing.is_none() && self.health.failing.load(Relaxed) == 0 {
                        tracing::warn!("{error}; trying again");
                    }
                    failing.get_or_insert_with(|| Counted::new(&self.health.failing));
                    failures = failures.saturating_add(1);
                    *self.health.last_error.lock() = Some(error.clone());
                }
            }
            report(result);
            sleep(if failures == 0 { self.jittered() } else { backoff.delay(failures) }).await;
        }
    }

    /// Records a failure that nothing will try to mend.
    pub(super) fn give_up(&self, error: &Error) {
        tracing::error!("{error}");
        self.health.failing.store(1, Relaxed);
        *self.health.last_error.lock() = Some(error.clone());
    }

    async fn once<T>(&self, poll: BoxFuture<'_, Result<T, Failure>>) -> Result<T, Error> {
        let _slot = self.slots.acquire().await;
        let failure = match timeout(self.deadline, AssertUnwindSafe(poll).catch_unwind()).await {
            Ok(Ok(Ok(value))) => return Ok(value),
            Ok(Ok(Err(failure))) => failure,
            Ok(Err(panic)) => Failure::from_panic(&*panic),
            Err(_) => format!("no answer within {}", humantime::format_duration(self.deadline)).into(),
        };
        Err(Error::new(ErrorKind::Unavailable, format_args!("polling {:?} failed: {failure}", self.name)))
    }
}
