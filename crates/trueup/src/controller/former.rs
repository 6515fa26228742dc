//! Watches what the ledger has and the controller does not declare, for as long as there is anything to prune: whole
//! kinds, and the namespaces that a declared kind no longer reaches.

use std::{sync::Arc, time::Duration};

use tokio::time::Instant;

use super::Running;
use crate::{
    Error, ErrorKind, Scope,
    cache::{Entry, Listing, LiveScope},
    cluster::Permit,
    context::{Declared, Input, Role},
    key::KindId,
    owned::OwnedKind,
};

/// How often discovery is asked for another version of a kind that is not served.
const SEEK_EVERY: Duration = Duration::from_mins(1);

pub(super) struct Former {
    /// Of a kind that is still declared, only the places that it no longer reaches.
    entry: OwnedKind,
    /// `None` once it is known to have no objects in scope.
    input: Option<Arc<Input>>,
    /// When another version was last looked for.
    sought: Option<Instant>,
}

impl Former {
    pub(super) fn is_watched(&self) -> bool {
        self.input.is_some()
    }

    /// Whether passes may start: one that missed its objects would let their primary go. Another cluster may be
    /// unreachable for long, so it is not waited for.
    pub(super) fn is_settled(&self) -> bool {
        let here = self.input.as_ref().filter(|input| input.kind().cluster.is_empty());
        here.is_none_or(|input| input.view.is_settled() && (self.sought.is_some() || !self.is_unserved()))
    }

    fn is_unserved(&self) -> bool {
        let refusal = self.input.as_ref().and_then(|input| input.view.check_installed().err());
        refusal.is_some_and(|error| error.kind() == ErrorKind::NoSuchKind)
    }
}

impl Running {
    /// The controller's own watches of a kind, in any version.
    fn declared_as(&self, kind: &KindId) -> impl Iterator<Item = &Arc<Input>> + use<'_> {
        let kind = kind.identity();
        let owned = self.inputs.declared.iter().filter(|input| input.declared.role == Role::Owned);
        owned.filter(move |input| input.kind().identity() == kind)
    }

    /// A kind's own scope that follows the cluster or the operator's reaches everywhere: leaving it deletes nothing.
    fn reaches(&self, kind: &KindId, namespace: &str) -> bool {
        let reaches = |scope: &Arc<LiveScope>| {
            let changes = !scope.is_fixed() || Arc::ptr_eq(scope, &self.inputs.operator_scope);
            let follows = changes && !Arc::ptr_eq(scope, &self.inputs.scopes[0]);
            follows || if namespace.is_empty() { scope.is_cluster() } else { scope.contains(namespace) }
        };
        self.declared_as(kind).any(|input| !input.kind().namespaced || input.view.spec.scopes.iter().any(reaches))
    }

    pub(super) async fn watch_former(&self, all: &mut Vec<Former>, ledger: &[(u64, OwnedKind)]) {
        let mut before = std::mem::take(all);
        for (_, entry) in ledger.iter().filter(|(_, entry)| self.inputs.identity.names.contains(&entry.controller)) {
            let (mut entry, kind) = (entry.clone(), entry.kind());
            let declared = self.declared_as(&kind).next().map(|input| input.declared.kind.clone());
            entry.namespaces.retain(|namespace| !self.reaches(&kind, namespace));
            let has_scope = |input: &Arc<Input>| input.declared.scopes.iter().any(Option::is_none);
            entry.in_scope &= !self.reaches(&kind, "") && !self.declared_as(&kind).any(has_scope);
            if declared.is_none() || entry.in_scope || !entry.namespaces.is_empty() {
                // A pass that takes up a retired kind may let go of it before its objects are pruned.
                let is_held = |input: &Arc<Input>| input.kind().identity() == kind.identity();
                let is_back = || declared.is_none() && self.inputs.owned().iter().any(is_held);
                let known = before.extract_if(.., |known| known.entry == entry).next();
                let known = known.filter(|known| known.is_watched() || !is_back());
                let open = || self.open_former(&entry, declared.unwrap_or(kind));
                all.push(known.unwrap_or_else(|| Former { input: open(), entry: entry.clone(), sought: None }));
            }
        }
        for former in all {
            let is_due = former.is_unserved() && former.sought.is_none_or(|then| then.elapsed() > SEEK_EVERY);
            let Some(input) = former.input.as_ref().filter(|_| is_due) else { continue };
            let served = input.view.shelf.cluster.served(input.kind()).await;
            if let Some(kind) = served.filter(|served| served != input.kind()) {
                former.input = self.open_former(&former.entry, kind);
            }
            former.sought = Some(Instant::now());
        }
    }

    fn open_former(&self, entry: &OwnedKind, kind: KindId) -> Option<Arc<Input>> {
        let mut declared = Declared { optional: true, ..Declared::new(kind, Role::Owned) };
        if !entry.in_scope && self.declared_as(&declared.kind).next().is_some() {
            declared.scopes.clear();
        }
        if !entry.namespaces.is_empty() {
            let anywhere = entry.namespaces.contains("");
            declared.scopes.push(Some(if anywhere { Scope::cluster() } else { Scope::namespaces(&entry.namespaces) }));
        }
        let complain = |error: &Error| {
            tracing::warn!(controller = &*self.name, "objects of {} cannot be pruned: {error}", declared.kind);
        };
        self.inputs.at_run_time(&declared).inspect_err(complain).ok()
    }

    /// Stops each watch that has no objects left. A kind, or its mark for the scope, is struck only if none can be hiding in a
    /// namespace that is out of scope today.
    pub(super) async fn retire_former(&self, all: &mut [Former], permit: &Permit) -> Result<(), Error> {
        for Former { entry, input: slot, .. } in all {
            let Some(input) = slot.as_ref() else { continue };
            let kind = input.kind();
            let is_left = |entry: &Arc<Entry>| {
                self.inputs.identity.primary_of(&entry.owner).is_some() && !self.reaches(kind, entry.name.namespace())
            };
            let is_unused = || {
                let is_empty = |listing: Listing| listing.gaps.is_empty() && !listing.entries.iter().any(is_left);
                let opened = self.inputs.owned();
                let same =
                    |other: &&Arc<Input>| other.kind().identity() == kind.identity() && !self.inputs.is_declared(other);
                // Held by the slot and by the list alone, and so by no pass.
                opened.iter().filter(same).map(Arc::strong_count).sum::<usize>() <= 2
                    && input.view.list("", None).is_ok_and(is_empty)
            };
            if is_unused() {
                if self.declared_as(kind).next().is_some() {
                    let mut places = entry.clone();
                    places.in_scope &= input.view.covers_cluster();
                    self.around.ledger.strike_places(permit, &places, is_unused).await?;
                } else if input.view.covers_cluster() {
                    self.around.ledger.strike_kind(permit, entry, is_unused).await?;
                }
                *slot = None;
            }
        }
        Ok(())
    }
}
