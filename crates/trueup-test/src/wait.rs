//! Waiting on a condition by polling it, with one deadline for the whole kit.

use std::{env, time::Duration};

use tokio::time::{Instant, sleep};

/// How long any wait lasts before it fails. Generous, since a passing test never pays for it.
pub(crate) fn patience() -> Duration {
    Duration::from_secs(env::var("TRUEUP_TEST_TIMEOUT").map_or(60, |seconds| {
        seconds.parse().unwrap_or_else(|_| panic!("TRUEUP_TEST_TIMEOUT is {seconds:?}: give a number of seconds"))
    }))
}

/// Paces a polling loop: quick at first, then gentle on a busy API server.
pub(crate) struct Pace {
    deadline: Instant,
    pause: Duration,
}

impl Pace {
    pub(crate) fn new() -> Self {
        Self::lasting(patience())
    }

    pub(crate) fn lasting(limit: Duration) -> Self {
        Self { deadline: Instant::now() + limit, pause: Duration::from_millis(10) }
    }

    /// Pauses before the next look, or returns false when time is up.
    pub(crate) async fn again(&mut self) -> bool {
        if Instant::now() >= self.deadline {
            return false;
        }
        sleep(self.pause).await;
        self.pause = (self.pause * 3 / 2).min(Duration::from_millis(200));
        true
    }
}

/// Polls `check` until it is true.
///
/// # Panics
/// After 60 seconds (or `TRUEUP_TEST_TIMEOUT` seconds), naming `what` was awaited.
pub async fn eventually(what: &str, mut check: impl AsyncFnMut() -> bool) {
    eventually_some(what, async || check().await.then_some(())).await;
}

/// Polls `look` until it finds something, and returns that.
///
/// # Panics
/// As [`eventually`] does.
pub async fn eventually_some<T>(what: &str, mut look: impl AsyncFnMut() -> Option<T>) -> T {
    let mut pace = Pace::new();
    loop {
        if let Some(found) = look().await {
            return found;
        }
        assert!(pace.again().await, "timed out after {:?} waiting until {what}", patience());
    }
}
