//! Backs off writes to an object that keeps changing though nothing that the pass depends on does: a rival controller,
//! a timestamp in the desired state, a list in a `HashMap`'s order.

use std::time::Duration;

use tokio::time::Instant;

use super::Writer;
use crate::{
    Error, ErrorKind,
    key::{KindId, Name},
    schedule::Why,
};

/// So many writes in a row pass freely: a few quick hand edits are no fight.
const FREE_WRITES: u32 = 5;

pub(super) struct Churn {
    writes: u32,
    last: Instant,
}

impl Churn {
    fn pause(&self) -> Duration {
        self.writes.checked_sub(FREE_WRITES).map_or(Duration::ZERO, |over| Duration::from_secs(1 << over.min(8)))
    }

    pub(super) fn is_over(&self) -> bool {
        self.last.elapsed() > 2 * self.pause() + Duration::from_secs(10)
    }
}

impl Writer {
    /// Whether the pass was woken by anything but this object, the primary's other objects, and its own retries.
    fn has_news(&self, name: &Name) -> bool {
        self.causes.iter().any(|cause| match cause.why {
            Why::Owned | Why::Retry => false,
            Why::Read | Why::Listed => cause.subject.as_ref().is_none_or(|(_, subject)| subject != name),
            _ => true,
        })
    }

    /// Refuses a write that comes too soon after too many. `field` names what it would change.
    pub(super) fn check_churn(
        &self,
        kind: &KindId,
        name: &Name,
        field: impl FnOnce() -> Option<String>,
    ) -> Result<(), Error> {
        let mut state = self.state.lock();
        let churn = state.written.rare.as_ref().and_then(|rare| rare.churn.get(&kind.object(name)));
        let Some(until) = churn
            .map(|churn| churn.last + churn.pause())
            .filter(|until| *until > Instant::now() && !self.has_news(name))
        else {
            return Ok(());
        };
        state.held_until = Some(state.held_until.map_or(until, |other| other.min(until)));
        drop(state);
        let field = field().unwrap_or_else(|| "a field".into());
        let advice =
            "look for another controller that sets it, or for a timestamp or a HashMap's order in the desired state";
        let error = Error::new(
            ErrorKind::Flapping,
            format_args!("{field} of {kind} {name} keeps changing, so writes are slowed: {advice}"),
        );
        self.warn("Flapping", &error);
        Err(error)
    }

    pub(super) fn count_write(&self, kind: &KindId, name: &Name) {
        let (written, object) = (&mut self.state.lock().written, kind.object(name));
        let before = written.rare.as_mut().and_then(|rare| rare.churn.remove(&object)).filter(|churn| !churn.is_over());
        if !self.has_news(name) {
            written
                .rare()
                .churn
                .insert(object, Churn { writes: before.map_or(1, |churn| churn.writes + 1), last: Instant::now() });
        }
    }
}
