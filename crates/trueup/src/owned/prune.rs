//! Finds the objects that a primary owns and this pass did not yield, and deletes those that it is told to.

use std::sync::Arc;

use super::{
    Writer, fields,
    identity::PRUNE,
    stamp::{Marking, Removal, Title},
    verdict::Found,
};
use crate::{
    Error,
    cache::{Entry, Index, View},
};

/// An object that this primary made, that the pass did not yield, and that nothing protects.
pub(crate) struct Doomed {
    pub(crate) view: Arc<View>,
    pub(crate) entry: Arc<Entry>,
    pub(crate) dependent: String,
    pub(crate) rank: u32,
    /// It has no owner reference, so only we would remove it.
    pub(crate) unreferenced: bool,
}

impl Writer {
    /// The keys under which the index of owners has this primary's objects.
    pub(crate) fn owner_topics(&self) -> Vec<u64> {
        self.identity.owners(&self.name).map(|owner| Index::Owner.topic(Some(&owner))).collect()
    }

    /// Includes the retained objects of the dependents in `undecided`, whose retention the caller decides afresh.
    pub(crate) fn unclaimed(&self, view: &Arc<View>, mut entries: Vec<Arc<Entry>>, undecided: &[&str]) -> Vec<Doomed> {
        let kind = view.kind();
        let state = self.state.lock();
        entries.retain(|entry| !state.claimed.contains_key(&kind.object(&entry.name)));
        drop(state);
        let doomed = |entry: Arc<Entry>| {
            let text = entry.text();
            let mut found = Found {
                title: Title::of(kind, &entry, &text),
                has_our_manager: self
                    .identity
                    .managers
                    .iter()
                    .any(|manager| fields::entry_of(&text, manager).is_some()),
                exempt: text.annotation(PRUNE).is_some_and(|value| value == "disabled"),
            };
            if let Marking::Stamped(stamp) = &mut found.title.marking
                && stamp.removal == Removal::Never
                && undecided.contains(&stamp.dependent.as_str())
            {
                stamp.removal = Removal::Teardown;
            }
            let stamp = self.claimant().deletable(&found)?;
            let (dependent, rank, unreferenced) =
                (stamp.dependent.clone(), stamp.rank, stamp.removal == Removal::Teardown);
            Some(Doomed { view: view.clone(), entry, dependent, rank, unreferenced })
        };
        entries.into_iter().filter_map(doomed).collect()
    }

    /// For an object that is yielded and not applied: keeps the finalizer, if only teardown would remove it.
    pub(crate) async fn keep(&self, view: &View, entry: &Entry) -> Result<(), Error> {
        let removal = Title::of(view.kind(), entry, &entry.text()).stamp().map(|stamp| stamp.removal);
        if removal == Some(Removal::Teardown) { self.hold_for_teardown().await } else { Ok(()) }
    }

    /// Deletes an object, if it is still in the state that it was judged in. Returns whether it is gone.
    pub(crate) async fn prune(&self, doomed: &Doomed, with_children: bool) -> Result<bool, Error> {
        let Doomed { view, entry, .. } = doomed;
        if entry.deleting {
            return Ok(self.is_dry_run());
        }
        // A workload is not really gone while its Pods run.
        let foreground = with_children && matches!(&*view.kind().group, "apps" | "batch");
        let gone = self.delete(&view.shelf, entry, true, if foreground { "Foreground" } else { "Background" }).await?;
        self.schedule.metrics.pruned.inc();
        tracing::info!("pruned {} {}", view.kind(), entry.name);
        Ok(gone)
    }
}
