//! Why a primary is woken.

use std::{fmt, sync::Arc};

use crate::key::Name;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Why {
    /// It was there when this replica began to work on it.
    Start,
    /// As `Start`, and its status is behind its spec.
    Unobserved,
    Primary,
    Owned,
    Read,
    Listed,
    /// A cache that could not answer now can, or the reverse.
    Cache,
    Source,
    Trigger,
    Retry,
    Timer,
    Resync,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Cause {
    pub(crate) why: Why,
    /// The kind and name of the object, or the name of the source and the key.
    pub(crate) subject: Option<(Arc<str>, Name)>,
    /// Stands for the very state that the object changed to, so that a pass can claim to have seen it. 0 for none.
    pub(crate) state: u64,
}

impl From<Why> for Cause {
    fn from(why: Why) -> Self {
        Self { why, subject: None, state: 0 }
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.why {
            Why::Start | Why::Unobserved => "start",
            Why::Primary => "primary changed",
            Why::Owned => "owned",
            Why::Read => "read",
            Why::Listed => "listed",
            Why::Cache => "cache",
            Why::Source => "source",
            Why::Trigger => "trigger",
            Why::Retry => "retry",
            Why::Timer => "timer",
            Why::Resync => "resync",
        })?;
        self.subject.as_ref().map_or(Ok(()), |(kind, name)| write!(f, " {kind} {name}"))
    }
}
