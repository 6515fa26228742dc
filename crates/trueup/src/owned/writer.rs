//! The writing side of one pass: who writes, under which permit, and what has been claimed and seen so far.

use std::sync::{Arc, OnceLock};

use foldhash::{HashMap, HashSet};
use parking_lot::Mutex;
use serde_json::Value;
use tokio::time::Instant;

use super::{Identity, Ledger, Note, churn::Churn, verdict::Claimant};
use crate::{
    Error, ErrorKind,
    cache::{Entry, LiveScope, Shelf},
    cluster::{Account, Permit, Request},
    key::{KindId, Name, token},
    schedule::{Cause, Schedule},
};

/// What is remembered of one primary's writes from pass to pass.
#[derive(Default)]
pub(crate) struct Written {
    /// By object.
    pub(super) applied: HashMap<u64, Applied>,
    pub(super) rare: Option<Box<Rare>>,
}

#[derive(Default)]
pub(super) struct Rare {
    /// Objects in our way or to be taken over, which the watch of owned objects does not show.
    pub(super) found: HashMap<u64, Found>,
    pub(super) churn: HashMap<u64, Churn>,
    /// The Events that the last pass called for.
    pub(super) notes: HashSet<u64>,
}

#[derive(Clone)]
pub(super) enum Found {
    Ours(Arc<Entry>),
    NotOurs,
}

#[derive(Clone)]
pub(super) struct Applied {
    pub(super) hash: u64,
    /// A state in which all that we own was as we wanted it.
    pub(super) baseline: Arc<Entry>,
}

impl Written {
    pub(super) fn rare(&mut self) -> &mut Rare {
        self.rare.get_or_insert_default()
    }
}

pub(crate) struct Primary {
    pub(crate) shelf: Arc<Shelf>,
    /// As the pass found it.
    pub(crate) entry: Arc<Entry>,
}

/// A write that `plan` would make. An object that would be created has no `before`, and one to be deleted no `after`.
pub(crate) struct Planned {
    /// `None` for something outside Kubernetes.
    pub(crate) kind: Option<KindId>,
    pub(crate) name: String,
    pub(crate) before: Option<Value>,
    pub(crate) after: Option<Value>,
}

pub(crate) struct Writer {
    pub(crate) identity: Arc<Identity>,
    pub(crate) ledger: Arc<Ledger>,
    pub(crate) schedule: Arc<Schedule>,
    /// The controller's.
    pub(crate) scope: Arc<LiveScope>,
    pub(crate) permit: Permit,
    /// Who the pass acts as, if not as the operator. It is set before any of the user's code has a context.
    pub(crate) account: OnceLock<Account>,
    pub(crate) name: Name,
    /// `None` for a global reconciler.
    pub(crate) primary: Option<Primary>,
    pub(crate) causes: Vec<Cause>,
    /// No pass of this process has worked on the primary before.
    pub(crate) first: bool,
    pub(crate) state: Mutex<State>,
    /// Taken to edit the primary, so that concurrent dependents do not conflict with each other.
    pub(crate) editing: tokio::sync::Mutex<()>,
}

#[derive(Default)]
pub(crate) struct State {
    pub(crate) written: Written,
    /// The primary after our own edits of it.
    pub(crate) edited: Option<Arc<Entry>>,
    /// The objects yielded in this pass, and by which dependent.
    pub(super) claimed: HashMap<u64, Arc<str>>,
    /// The objects, and the kinds as a whole, that the user's code has read.
    pub(crate) looked_at: HashSet<u64>,
    /// The states whose wake-ups can be dropped.
    pub(crate) seen: HashSet<u64>,
    pub(crate) notes: Vec<Note>,
    pub(crate) planned: Vec<Planned>,
    /// When a write that was held back may go.
    pub(crate) held_until: Option<Instant>,
    /// Something was yielded that only teardown would remove.
    pub(crate) needs_teardown: bool,
}

impl State {
    pub(crate) fn new(written: Written) -> Self {
        Self { written, ..Self::default() }
    }

    /// Ends a pass. One that yielded all there is lets go of the rest.
    pub(crate) fn remember(&mut self, complete: bool) -> Written {
        let mut written = std::mem::take(&mut self.written);
        if complete {
            written.applied.retain(|object, _| self.claimed.contains_key(object));
        }
        written.rare.take_if(|rare| {
            rare.found.retain(|object, _| !complete || self.claimed.contains_key(object));
            rare.churn.retain(|_, churn| !churn.is_over());
            rare.found.is_empty() && rare.churn.is_empty() && rare.notes.is_empty()
        });
        written
    }
}

impl Writer {
    /// Stands for one state of one object.
    pub(crate) fn state_of(kind: &KindId, entry: &Entry) -> u64 {
        if entry.version == 0 { 0 } else { token((kind.identity(), &entry.name, entry.version)) }
    }

    pub(crate) fn is_dry_run(&self) -> bool {
        self.ledger.is_dry_run()
    }

    pub(crate) fn account(&self) -> Option<&Account> {
        self.account.get()
    }

    pub(crate) fn uid(&self) -> &str {
        self.primary.as_ref().map_or("", |primary| &primary.entry.uid)
    }

    /// The primary with our own edits.
    pub(crate) fn latest(&self, primary: &Primary) -> Arc<Entry> {
        self.state.lock().edited.clone().unwrap_or_else(|| primary.entry.clone())
    }

    /// Whether the primary has any of these finalizers.
    pub(crate) fn holds(&self, finalizers: &[String]) -> bool {
        self.primary.as_ref().is_some_and(|primary| {
            self.latest(primary).finalizers().any(|held| finalizers.iter().any(|name| name == held))
        })
    }

    pub(crate) fn forget_claims(&self) {
        self.state.lock().claimed.clear();
    }

    /// Where a bare name is looked for.
    pub(crate) fn default_namespace(&self) -> &str {
        Some(self.name.namespace()).filter(|namespace| !namespace.is_empty()).unwrap_or(self.ledger.namespace())
    }

    pub(super) fn claimant(&self) -> Claimant<'_> {
        let kind = self.primary.as_ref().map(|primary| primary.shelf.kind());
        Claimant {
            installation: &self.identity.installation.name,
            owners: self.identity.owners(&self.name).collect(),
            kind: kind.map(|kind| [&*kind.group, &kind.kind].join("/")).unwrap_or_default(),
            name: self.name.name(),
            uid: self.uid(),
        }
    }

    /// An object of ours that was found without our label.
    pub(crate) fn found(&self, kind: &KindId, name: &Name) -> Option<Arc<Entry>> {
        match self.state.lock().written.rare.as_ref()?.found.get(&kind.object(name))? {
            Found::Ours(entry) => Some(entry.clone()),
            Found::NotOurs => None,
        }
    }

    /// Sends a write. Under a version precondition, its answer holds nobody else's edit.
    pub(super) async fn write(
        &self,
        account: Option<&Account>,
        shelf: &Shelf,
        name: &Name,
        before: Option<&Entry>,
        request: Request<'_>,
        guarded: bool,
    ) -> Result<Arc<Entry>, Error> {
        self.permit.check()?;
        let (kind, request) = (shelf.kind(), request.param("fieldManager", self.identity.manager()));
        tracing::debug!("{request}");
        let answer = Box::pin(shelf.exchange(name, request.acting_as(account))).await?;
        self.plan(kind, name, before, (!answer.gone).then_some(&answer.entry));
        let mut state = self.state.lock();
        if guarded || !(state.looked_at.contains(&kind.object(name)) || state.looked_at.contains(&kind.identity())) {
            state.seen.extend(Some(Self::state_of(kind, &answer.entry)).filter(|state| *state != 0));
        }
        Ok(answer.entry)
    }

    pub(super) fn plan(&self, kind: &KindId, name: &Name, before: Option<&Entry>, after: Option<&Entry>) {
        if self.is_dry_run() {
            let [before, after] = [before, after].map(|entry| entry.map(|entry| entry.value(kind).unwrap_or_default()));
            self.state.lock().planned.push(Planned { kind: Some(kind.clone()), name: name.to_string(), before, after });
        }
    }

    /// Asks the server whether the primary is still this very object, and is being deleted or not as the pass believes.
    pub(crate) async fn confirm_primary(&self) -> Result<(), Error> {
        let Some(Primary { shelf, entry }) = &self.primary else { return Ok(()) };
        match Box::pin(shelf.fetch(&self.name)).await? {
            Some(live) if live.uid == entry.uid && live.deleting == entry.deleting => Ok(()),
            _ => Err(gone(shelf.kind(), &self.name)),
        }
    }
}

pub(super) fn gone(kind: &KindId, name: &Name) -> Error {
    Error::new(ErrorKind::Conflict, format_args!("{kind} {name} was deleted or replaced during the pass"))
}
