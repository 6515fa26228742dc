//! The two error types: [`Error`] for what an SDK call refuses, [`Failure`] for how a reconciler ends early.
//! Neither holds a value from an object, so both are safe in a log, an Event or a condition.

use std::{any::Any, borrow::Cow, fmt, sync::Arc, time::Duration};

use crate::redact;

/// What a reconciler or a desired function returns. `?` takes any error.
pub type Result<T, E = Failure> = std::result::Result<T, E>;

/// Why an SDK call failed. The message says what happened, to what, and what to do.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: Arc<str>,
    retry_after: Option<Duration>,
}

/// The class of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A required object does not exist. The pass waits for it.
    Missing,
    /// The answer is on its way. The pass ends quietly and runs again once it is there.
    NotSynced,
    /// The object does not fit the Rust type.
    Undecodable,
    /// The operator lacks a right, or admission denied the request.
    Forbidden,
    /// The namespace is not watched.
    OutOfScope,
    /// The cluster does not serve the kind.
    NoSuchKind,
    /// The object exists and belongs to somebody else.
    NotOurs,
    /// The object changed or vanished since it was read. The pass runs again.
    Conflict,
    /// The server found nothing at that address.
    NotFound,
    /// The server refused to change a field that cannot change.
    Immutable,
    /// The server found the object invalid.
    Rejected,
    /// Writes to the object are held back, because it keeps changing.
    Flapping,
    /// The server or a source did not answer, or answered with an error of its own.
    Unavailable,
    /// This replica may no longer write.
    NotLeader,
    /// The operator's code, flags or kubeconfig are wrong.
    Config,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self { kind, message: message.to_string().into(), retry_after: None }
    }

    /// For a wait whose end no pass is told of.
    pub(crate) fn retry_after(self, delay: Duration) -> Self {
        Self { retry_after: Some(delay), ..self }
    }

    pub(crate) fn config(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Config, message)
    }

    /// The class of this error.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

/// What follows a pass that ended with a [`Failure`], from the mildest to the gravest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Severity {
    Waiting,
    /// Nothing is reported, and a read wakes the primary.
    Pending,
    /// Nothing is reported, and the pass runs again at once.
    Stale,
    Terminal,
    Retry,
}

/// How a pass ends early: any error through `?`, which is retried with backoff, or [`waiting`](Self::waiting), or
/// [`terminal`](Self::terminal).
#[derive(Clone, Debug)]
#[must_use]
pub struct Failure(pub(crate) Box<Details>);

#[derive(Clone, Debug)]
pub(crate) struct Details {
    pub(crate) severity: Severity,
    pub(crate) kind: Option<ErrorKind>,
    pub(crate) reason: Cow<'static, str>,
    pub(crate) message: String,
    /// Whether a wait is for something that no watch shows, so that it is retried with backoff.
    pub(crate) unwatched: bool,
    /// Whether it is only that a dependent is not ready yet, which is worth no Event.
    pub(crate) routine: bool,
    pub(crate) retry_after: Option<Duration>,
    pub(crate) within: Option<Duration>,
}

/// A refusal can depend on the cluster (a taken port, an older CRD), so it is tried again, though seldom.
const REFUSAL_RETRY: Duration = Duration::from_mins(5);

impl Failure {
    fn of(severity: Severity, reason: &'static str, message: String) -> Self {
        let reason = reason.into();
        let (kind, retry_after, within) = (None, None, None);
        Self(Box::new(Details {
            severity,
            kind,
            reason,
            message,
            unwatched: false,
            routine: false,
            retry_after,
            within,
        }))
    }

    /// Not an error: the primary shows `Ready=False`, and runs again when anything that the pass read changes.
    pub fn waiting(message: impl fmt::Display) -> Self {
        Self::of(Severity::Waiting, "Waiting", message.to_string())
    }

    /// An error that retrying cannot mend: the primary shows `Stalled=True`, and runs again only on a change.
    pub fn terminal(message: impl fmt::Display) -> Self {
        Self::of(Severity::Terminal, "Invalid", message.to_string())
    }

    /// Sets the CamelCase reason of the condition or Event. Default: `Waiting`, `Invalid` or `Failed`.
    pub fn reason(mut self, reason: impl Into<Cow<'static, str>>) -> Self {
        self.0.reason = reason.into();
        self
    }

    /// Runs again after this long, instead of backing off or waiting for a change alone.
    pub fn retry_after(mut self, delay: Duration) -> Self {
        self.0.retry_after = Some(delay);
        self
    }

    /// Ends a wait at a deadline: once passes have waited with this reason for so long, the primary shows
    /// `Stalled=True` with the reason `TimedOut`. It still recovers when the wait is over.
    pub fn within(mut self, limit: Duration) -> Self {
        self.0.within = Some(limit);
        self
    }

    /// Whether this is a wait and not an error.
    pub fn is_waiting(&self) -> bool {
        self.0.severity <= Severity::Stale
    }

    /// The class of the SDK [`Error`] behind this failure, if there is one.
    pub fn kind(&self) -> Option<ErrorKind> {
        self.0.kind
    }

    pub(crate) fn severity(&self) -> Severity {
        self.0.severity
    }

    /// Whether the pass ends with nothing to report, because it is about to run again.
    pub(crate) fn is_quiet(&self) -> bool {
        matches!(self.0.severity, Severity::Pending | Severity::Stale)
    }

    pub(crate) fn unwatched(mut self) -> Self {
        self.0.unwatched = true;
        self
    }

    pub(crate) fn about(mut self, subject: impl fmt::Display) -> Self {
        self.0.message = format!("{subject}: {}", self.0.message);
        self
    }

    pub(crate) fn timed_out(self, limit: Duration) -> Self {
        let mut failure = self.about(format_args!("timed out after {}", humantime::format_duration(limit)));
        failure.0.severity = Severity::Terminal;
        failure.reason("TimedOut")
    }

    /// The graver of two failures, with the earlier of their timers.
    pub(crate) fn or_graver(self, other: Self) -> Self {
        let (mut graver, milder) = if other.severity() > self.severity() { (other, self) } else { (self, other) };
        graver.0.unwatched |= milder.0.unwatched || milder.severity() == Severity::Stale;
        graver.0.retry_after = match (graver.0.retry_after, milder.0.retry_after) {
            (Some(one), Some(other)) => Some(one.min(other)),
            // A slow timer must not replace the backoff of an error.
            (None, _) if graver.severity() == Severity::Retry => None,
            (one, other) => one.or(other),
        };
        graver
    }

    fn from_chain(error: &(dyn std::error::Error + 'static)) -> Self {
        let ours = std::iter::successors(Some(error), |error| error.source()).find_map(|error| error.downcast_ref());
        let kind = ours.map(Error::kind);
        let (severity, reason) = match kind {
            Some(ErrorKind::Missing) => (Severity::Waiting, "Missing"),
            Some(ErrorKind::NotOurs) => (Severity::Waiting, "NotOurs"),
            Some(ErrorKind::Flapping) => (Severity::Waiting, "Flapping"),
            Some(ErrorKind::NotSynced | ErrorKind::NotLeader) => (Severity::Pending, "NotSynced"),
            Some(ErrorKind::Conflict) => (Severity::Stale, "Conflict"),
            Some(ErrorKind::Immutable) => (Severity::Terminal, "Immutable"),
            Some(ErrorKind::Rejected) => (Severity::Terminal, "Rejected"),
            Some(ErrorKind::Config) => (Severity::Terminal, "Misconfigured"),
            Some(ErrorKind::Forbidden) => (Severity::Retry, "Forbidden"),
            Some(ErrorKind::Undecodable) => (Severity::Retry, "Undecodable"),
            Some(ErrorKind::OutOfScope) => (Severity::Retry, "OutOfScope"),
            Some(ErrorKind::NoSuchKind) => (Severity::Retry, "NoSuchKind"),
            Some(ErrorKind::NotFound | ErrorKind::Unavailable) | None => (Severity::Retry, "Failed"),
        };
        let mut failure = Self::of(severity, reason, redact::chain(error));
        failure.0.kind = kind;
        failure.0.unwatched = kind == Some(ErrorKind::NotOurs);
        let refused = matches!(kind, Some(ErrorKind::Immutable | ErrorKind::Rejected));
        failure.0.retry_after = ours.and_then(|ours| ours.retry_after).or(refused.then_some(REFUSAL_RETRY));
        failure
    }

    pub(crate) fn from_panic(panic: &(dyn Any + Send)) -> Self {
        let text = panic.downcast_ref::<&str>().copied().or(panic.downcast_ref::<String>().map(String::as_str));
        Self::of(Severity::Retry, "Panicked", format!("panicked: {}", redact::values(text.unwrap_or("no message"))))
    }
}

impl<E: Into<Box<dyn std::error::Error + Send + Sync>> + 'static> From<E> for Failure {
    fn from(error: E) -> Self {
        // Boxing an `anyhow::Error` would hide the type of the error inside it.
        match (&error as &dyn Any).downcast_ref::<anyhow::Error>() {
            Some(error) => Self::from_chain(error.as_ref()),
            None => Self::from_chain(&*error.into()),
        }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

#[cfg(test)]
mod tests {
    use anyhow::Context as _;

    use super::*;

    #[test]
    fn a_wrapped_sdk_error_keeps_its_meaning() {
        let missing = || Error::new(ErrorKind::Missing, "no theme");
        assert!(Failure::from(missing()).is_waiting());
        assert!(Failure::from(anyhow::Error::new(missing())).is_waiting());
        let wrapped = Failure::from(Err::<(), _>(missing()).context("rendering").unwrap_err());
        assert!(wrapped.is_waiting());
        assert_eq!(wrapped.to_string(), "rendering: no theme");
        assert_eq!(Failure::from("boom").severity(), Severity::Retry);
    }

    #[test]
    fn an_error_outweighs_a_wait_and_keeps_its_backoff() {
        let both = Failure::waiting("later").retry_after(Duration::from_hours(1)).or_graver("boom".into());
        assert_eq!((both.to_string().as_str(), both.0.retry_after), ("boom", None));
    }
}
