//! When to try again after a failure.

use std::time::Duration;

use tokio::time::Instant;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Backoff {
    pub(crate) first: Duration,
    pub(crate) longest: Duration,
}

impl Backoff {
    /// The delay after this many failures in a row. Jitter keeps those that failed together from returning together.
    pub(crate) fn delay(self, failures: u32) -> Duration {
        let doubled = self.first.saturating_mul(2_u32.saturating_pow(failures.saturating_sub(1)));
        doubled.min(self.longest).mul_f64(1.0 + fastrand::f64() / 10.0)
    }
}

/// One primary's failures in a row.
#[derive(Default)]
pub(crate) struct Attempts {
    failures: u32,
    retry_at: Option<Instant>,
}

impl Attempts {
    /// The number of the attempt that a pass starting now makes. An event during the wait uses none up.
    pub(crate) fn number(&self, now: Instant) -> u32 {
        self.failures.saturating_add(u32::from(self.retry_at.is_none_or(|retry_at| retry_at <= now)))
    }

    /// Notes that attempt `number` failed, and says when the next is due.
    pub(crate) fn fail(&mut self, number: u32, backoff: Backoff, now: Instant) -> Instant {
        let kept = self.retry_at.filter(|_| number == self.failures);
        self.failures = number;
        *self.retry_at.insert(kept.unwrap_or_else(|| now + backoff.delay(number)))
    }

    /// Notes that attempt `number` failed, and that its author chose when to try again.
    pub(crate) fn fail_until(&mut self, number: u32, retry_at: Instant) -> Instant {
        self.failures = number;
        *self.retry_at.insert(retry_at)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BACKOFF: Backoff = Backoff { first: Duration::from_secs(1), longest: Duration::from_secs(60) };

    #[test]
    fn delays_double_up_to_the_cap_for_ever() {
        assert_eq!([1, 2, 3].map(|failures| BACKOFF.delay(failures).as_secs()), [1, 2, 4]);
        assert!((60..=66).contains(&BACKOFF.delay(u32::MAX).as_secs()));
    }

    #[test]
    fn an_event_during_the_wait_neither_uses_an_attempt_nor_moves_the_retry() {
        let (mut attempts, now) = (Attempts::default(), Instant::now());
        let retry_at = attempts.fail(attempts.number(now), BACKOFF, now);
        let early = now + Duration::from_millis(10);
        assert_eq!(attempts.number(early), 1);
        assert_eq!(attempts.fail(1, BACKOFF, early), retry_at);
        assert_eq!(attempts.number(retry_at), 2);
    }
}
