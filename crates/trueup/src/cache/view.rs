//! One user's window on a kind: its namespaces and its filter, over watches that it may share.
//! A read answers present, absent, or why it cannot tell.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use parking_lot::RwLock;
use tokio::sync::Notify;

use super::{
    Change, Entry, Filter, Index, LiveScope, Shelf,
    watcher::{Watcher, not_synced},
};
use crate::{
    Error, ErrorKind,
    key::{KindId, Name, token},
};

pub(crate) struct ViewSpec {
    pub(crate) kind: KindId,
    pub(crate) filter: Filter,
    /// The view covers their union.
    pub(crate) scopes: Vec<Arc<LiveScope>>,
    /// It is no fault if the kind is not installed.
    pub(crate) optional: bool,
}

/// Why a view's content changed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Origin {
    /// The object changed in the cluster.
    Live,
    /// The view came to cover the object, or ceased to.
    Coverage,
}

pub(crate) enum Notice<'a> {
    Changed {
        old: Option<&'a Arc<Entry>>,
        new: Option<&'a Arc<Entry>>,
        topics: &'a [u64],
        origin: Origin,
    },
    /// A read that failed may now give another answer.
    State,
}

/// A watch for each namespace, or one under the empty name for the whole cluster.
type Parts = BTreeMap<Arc<str>, Arc<Watcher>>;

pub(crate) struct View {
    pub(crate) shelf: Arc<Shelf>,
    pub(crate) spec: ViewSpec,
    /// `None` until the kind and the scopes are known.
    parts: RwLock<Option<Parts>>,
    listener: Box<dyn Fn(Notice<'_>) + Send + Sync>,
    unsettled: Arc<Notify>,
}

/// The answer to a list.
#[derive(Default)]
pub(crate) struct Listing {
    pub(crate) entries: Vec<Arc<Entry>>,
    /// Why some namespaces are left out.
    pub(crate) gaps: Vec<Error>,
}

impl View {
    pub(super) fn new(
        shelf: Arc<Shelf>,
        spec: ViewSpec,
        listener: Box<dyn Fn(Notice<'_>) + Send + Sync>,
        unsettled: Arc<Notify>,
    ) -> Arc<Self> {
        Arc::new(Self { shelf, spec, parts: RwLock::default(), listener, unsettled })
    }

    pub(crate) fn kind(&self) -> &KindId {
        self.shelf.kind()
    }

    pub(super) fn wanted_namespaces(&self) -> Option<BTreeSet<Arc<str>>> {
        let mut wanted = BTreeSet::new();
        if self.kind().namespaced {
            self.spec.scopes.iter().try_for_each(|scope| scope.add_to(&mut wanted))?;
        }
        Some(if !self.kind().namespaced || wanted.contains("") { ["".into()].into() } else { wanted })
    }

    pub(super) fn attach(&self, parts: Parts) {
        let before = self.parts.write().replace(parts.clone());
        let only_in = |one: &Parts, other: &Parts| {
            let differs = |(namespace, watcher): &(&Arc<str>, &Arc<Watcher>)| {
                other.get(*namespace).is_none_or(|other| !Arc::ptr_eq(other, watcher))
            };
            one.iter()
                .filter(differs)
                .map(|(namespace, watcher)| (namespace.clone(), watcher.clone()))
                .collect::<Vec<_>>()
        };
        let (first, before) = (before.is_none(), before.unwrap_or_default());
        let (left, came) = (only_in(&before, &parts), only_in(&parts, &before));
        // A list that found nothing is not woken now, and will be only if the new watch has the index that it used.
        let indexes: Vec<_> = left.iter().flat_map(|(_, watcher)| watcher.state.lock().store.indexes()).collect();
        for (_, watcher) in &came {
            let store = &mut watcher.state.lock().store;
            indexes.iter().for_each(|index| store.ensure(index));
        }
        left.iter().for_each(|(namespace, watcher)| self.replay(namespace, watcher, false));
        came.iter().for_each(|(namespace, watcher)| self.replay(namespace, watcher, true));
        if first || !left.is_empty() || !came.is_empty() {
            self.restate();
        }
    }

    pub(super) fn synced(&self, watcher: &Arc<Watcher>) {
        let served =
            |(namespace, part): (&Arc<str>, &Arc<Watcher>)| Arc::ptr_eq(part, watcher).then(|| namespace.clone());
        let namespaces: Vec<_> = self.parts.read().iter().flatten().filter_map(served).collect();
        if !namespaces.is_empty() {
            namespaces.iter().for_each(|namespace| self.replay(namespace, watcher, true));
            self.restate();
        }
    }

    fn replay(&self, namespace: &str, watcher: &Watcher, coming: bool) {
        let entries: Vec<_> = {
            let state = watcher.state.lock();
            let entries = state.store.all(namespace).filter(|entry| (state.synced || !coming) && self.admits(entry));
            entries.map(|entry| (entry.clone(), state.store.topics(entry))).collect()
        };
        for (entry, topics) in &entries {
            let (old, new) = if coming { (None, Some(entry)) } else { (Some(entry), None) };
            (self.listener)(Notice::Changed { old, new, topics, origin: Origin::Coverage });
        }
    }

    /// Has the cache look again at which watch serves which view.
    pub(super) fn unsettle(&self) {
        self.unsettled.notify_one();
    }

    /// Stands for the namespaces that reads cover now.
    pub(crate) fn coverage(&self) -> u64 {
        token(self.parts.read().iter().flat_map(Parts::keys).collect::<Vec<_>>())
    }

    /// Whether a [`coverage`](Self::coverage) is still what the scopes call for.
    pub(crate) fn is_current(&self, coverage: u64) -> bool {
        token(self.wanted_namespaces().iter().flatten().collect::<Vec<_>>()) == coverage
    }

    /// Whether a namespace is in its scopes, which its watches follow a moment later.
    pub(crate) fn wants(&self, namespace: &str) -> bool {
        self.spec.scopes.iter().any(|scope| scope.contains(namespace))
    }

    pub(super) fn restate(&self) {
        (self.listener)(Notice::State);
    }

    pub(super) fn changed(&self, watcher: &Arc<Watcher>, change: &Change, origin: Origin) {
        let [old, new] = [&change.old, &change.new].map(|entry| entry.as_ref().filter(|entry| self.admits(entry)));
        if let Some(entry) = new.or(old)
            && self.part(entry.name.namespace()).is_some_and(|part| Arc::ptr_eq(&part, watcher))
        {
            (self.listener)(Notice::Changed { old, new, topics: &change.topics, origin });
        }
    }

    fn admits(&self, entry: &Entry) -> bool {
        entry.matches(&self.spec.filter.labels)
    }

    fn part(&self, namespace: &str) -> Option<Arc<Watcher>> {
        let parts = self.parts.read();
        let parts = parts.as_ref()?;
        parts.get("").or_else(|| parts.get(namespace)).cloned()
    }

    /// Why there is no watch for a namespace.
    fn uncovered(&self, namespace: &str) -> Error {
        let kind = self.kind();
        if self.parts.read().is_none() || self.wants(namespace) {
            return self.shelf.unresolved().unwrap_or_else(|| not_synced(kind));
        }
        let remedy = "add it to the scope, or give this kind a scope of its own with `Watch::scope`";
        Error::new(ErrorKind::OutOfScope, format_args!("{kind} is not watched in the namespace {namespace}: {remedy}"))
    }

    /// Whether the kind is resolved, so that names can be made for it.
    pub(crate) fn check_attached(&self) -> Result<(), Error> {
        if self.parts.read().is_some() { Ok(()) } else { Err(self.uncovered("")) }
    }

    /// Fails if the cluster lacks the kind.
    pub(crate) fn check_installed(&self) -> Result<(), Error> {
        let lacking = |watcher: &Arc<Watcher>| {
            watcher.state.lock().error.clone().filter(|error| error.kind() == ErrorKind::NoSuchKind)
        };
        self.check_attached()?;
        self.parts.read().iter().flat_map(Parts::values).find_map(lacking).map_or(Ok(()), Err)
    }

    /// Whether every watch has either synced or failed.
    pub(crate) fn is_settled(&self) -> bool {
        let settled = |watcher: &Arc<Watcher>| {
            let state = watcher.state.lock();
            state.synced || state.error.is_some()
        };
        self.parts
            .read()
            .as_ref()
            .map_or_else(|| self.shelf.unresolved().is_some(), |parts| parts.values().all(settled))
    }

    pub(crate) fn covers_cluster(&self) -> bool {
        self.part("").is_some()
    }

    /// The object, of which only the metadata may be here: see [`whole`](Self::whole).
    pub(crate) fn get(&self, name: &Name) -> Result<Option<Arc<Entry>>, Error> {
        let watcher = self.part(name.namespace()).ok_or_else(|| self.uncovered(name.namespace()))?;
        let state = watcher.state.lock();
        state.readable(self.kind())?;
        Ok(state.store.get(name).filter(|entry| self.admits(entry)).cloned())
    }

    /// Checks that an entry has its body, and asks for it if not.
    pub(crate) fn whole(&self, entry: &Entry) -> Result<(), Error> {
        if !entry.partial {
            return Ok(());
        }
        let namespace = entry.name.namespace();
        Err(self
            .part(namespace)
            .map_or_else(|| self.uncovered(namespace), |watcher| watcher.demand(self.kind(), entry)))
    }

    /// The objects of every watch that has synced, whatever the others do.
    pub(crate) fn readable_entries(&self) -> Vec<Arc<Entry>> {
        let parts = self.parts.read().clone().unwrap_or_default();
        let readable =
            |namespace: Arc<str>| self.list(&namespace, None).map(|listing| listing.entries).unwrap_or_default();
        parts.into_keys().flat_map(readable).collect()
    }

    /// The objects in one namespace, or in all if it is empty; with an index, only those under one of its topics.
    /// A namespace that failed is left out of a list of all, and named, unless no other is left.
    pub(crate) fn list(&self, namespace: &str, by: Option<(&Index, &[u64])>) -> Result<Listing, Error> {
        let parts: Vec<(Arc<str>, _)> = match namespace {
            "" => self.parts.read().as_ref().map(|parts| parts.clone().into_iter().collect()),
            one => self.part(one).map(|watcher| vec![(one.into(), watcher)]),
        }
        .ok_or_else(|| self.uncovered(namespace))?;
        let mut listing = Listing::default();
        for (namespace, watcher) in &parts {
            let mut state = watcher.state.lock();
            match state.readable(self.kind()) {
                Ok(()) => {}
                Err(error) if error.kind() == ErrorKind::Forbidden && listing.gaps.len() + 1 < parts.len() => {
                    listing.gaps.push(error);
                    continue;
                }
                Err(error) => return Err(error),
            }
            let admitted = |entry: &&Arc<Entry>| self.admits(entry);
            if let Some((index, topics)) = by {
                state.store.ensure(index);
                let found = topics.iter().flat_map(|topic| state.store.by_topic(*topic, namespace));
                listing.entries.extend(found.filter(admitted).cloned());
            } else {
                listing.entries.extend(state.store.all(namespace).filter(admitted).cloned());
            }
        }
        Ok(listing)
    }
}

impl Drop for View {
    fn drop(&mut self) {
        self.unsettle();
    }
}
