//! Everything that a pass writes: objects of ours, patches to others', finalizers, status, Events, deletions, and the
//! ledger. Decisions are pure functions (`fields`, `verdict`); the code that sends requests has no opinions.

mod adopt;
mod apply;
pub(crate) mod body;
mod churn;
mod cover;
mod edit;
mod events;
mod fields;
#[cfg(test)]
mod fuzz;
pub(crate) mod graft;
mod identity;
mod ledger;
mod prune;
mod record;
mod stamp;
mod verdict;
mod writer;

pub(crate) use self::{
    apply::{Desired, Policy, Recreate},
    events::Note,
    identity::{FORGET, Identity, Installation, PAUSED, SKIP_CLEANUP, digest},
    ledger::{Ledger, OwnedKind},
    prune::Doomed,
    record::Recorded,
    stamp::{CLEANUP, STAMP},
    verdict::Knowledge,
    writer::{Planned, Primary, State, Writer, Written},
};
