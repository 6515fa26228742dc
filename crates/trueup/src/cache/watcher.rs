//! One watch's shared state: its store, and whether that can be trusted.

use std::{sync::Arc, time::Duration};

use foldhash::{HashMap, HashSet};
use parking_lot::Mutex;
use tokio::{sync::Notify, time::Instant};
use tokio_util::sync::CancellationToken;

use super::{Entry, ShardKey, scan::Scanned, store::Store};
use crate::{
    Error, ErrorKind,
    key::{KindId, Name},
    selector::Selector,
};

/// How long readers are given a failed fetch's error before the body is asked for again.
const FETCH_PAUSE: Duration = Duration::from_secs(2);

/// Which objects of a kind are wanted, and how much of each.
#[derive(Clone, Debug, Default, PartialEq, Hash)]
pub(crate) struct Filter {
    pub(crate) labels: Selector,
    pub(crate) fields: String,
    /// Watch the metadata, and fetch a body when it is read.
    pub(crate) on_demand: bool,
    /// Keep only what goes with this replica's shards.
    pub(crate) shard: Option<ShardKey>,
}

impl Filter {
    /// Whether a change to an object can take it out of the watch.
    pub(crate) fn selects(&self) -> bool {
        !self.labels.is_empty() || !self.fields.is_empty()
    }

    /// Whether a watch with this filter has all that one with `other` would. Labels can be tested here; fields are
    /// left to the server.
    pub(super) fn serves(&self, other: &Self) -> bool {
        (self.labels.is_empty() || self.labels == other.labels)
            && self.fields == other.fields
            && (!self.on_demand || other.on_demand)
            && (self.shard.is_none() || self.shard == other.shard)
    }

    pub(super) fn admits(&self, object: &Scanned<'_>) -> bool {
        self.labels.matches(|key| object.label(key)) && object.has_fields(&self.fields)
    }
}

pub(super) struct Watcher {
    /// Empty for the whole cluster.
    pub(super) namespace: Arc<str>,
    pub(super) filter: Filter,
    pub(super) state: Mutex<State>,
    pub(super) relist: Notify,
    pub(super) fetch: Notify,
    pub(super) stop: CancellationToken,
}

pub(super) struct State {
    pub(super) store: Store,
    /// Once true, it stays so through an outage: an old answer serves better than none.
    pub(super) synced: bool,
    /// The last list that began passed over objects that are wanted now.
    pub(super) behind: bool,
    pub(super) error: Option<Error>,
    /// It was forbidden, and has not worked since.
    pub(super) denied: bool,
    pub(super) heard: Instant,
    pub(super) wanted: HashSet<Name>,
    pub(super) refused: HashMap<Name, (Instant, Error)>,
}

impl State {
    pub(super) fn readable(&self, kind: &KindId) -> Result<(), Error> {
        if self.synced { Ok(()) } else { Err(self.error.clone().unwrap_or_else(|| not_synced(kind))) }
    }
}

pub(super) fn not_synced(kind: &KindId) -> Error {
    Error::new(ErrorKind::NotSynced, format_args!("the cache of {kind} is still filling"))
}

/// What probes, metrics and the inspection page show of a watch.
pub(crate) struct WatchHealth {
    pub(crate) kind: KindId,
    pub(crate) namespace: Arc<str>,
    pub(crate) filter: Filter,
    /// Every user can do without the kind.
    pub(crate) optional: bool,
    pub(crate) synced: bool,
    pub(crate) error: Option<Error>,
    pub(crate) silent_for: Duration,
    pub(crate) objects: usize,
    pub(crate) bytes: usize,
}

impl Watcher {
    pub(super) fn new(namespace: Arc<str>, filter: Filter, stop: CancellationToken) -> Arc<Self> {
        let (store, wanted, refused) = Default::default();
        let state = Mutex::new(State {
            store,
            synced: false,
            behind: false,
            error: None,
            denied: false,
            heard: Instant::now(),
            wanted,
            refused,
        });
        Arc::new(Self { namespace, filter, state, relist: Notify::new(), fetch: Notify::new(), stop })
    }

    /// Answers no read until it has listed again.
    pub(super) fn fall_behind(&self) {
        let mut state = self.state.lock();
        (state.synced, state.behind) = (false, true);
        self.relist.notify_one();
    }

    /// Asks for the body of a partial entry, and says why the reader cannot have it yet.
    pub(super) fn demand(&self, kind: &KindId, entry: &Entry) -> Error {
        let mut state = self.state.lock();
        if let Some((_, error)) = state.refused.get(&entry.name).filter(|(at, _)| at.elapsed() < FETCH_PAUSE) {
            return error.clone();
        }
        state.wanted.insert(entry.name.clone());
        self.fetch.notify_one();
        Error::new(ErrorKind::NotSynced, format_args!("{kind} {} is being fetched", entry.name))
    }

    pub(super) fn refuse(&self, name: Name, error: Error) {
        let refused = &mut self.state.lock().refused;
        if refused.len().is_power_of_two() {
            refused.retain(|_, (at, _)| at.elapsed() < FETCH_PAUSE);
        }
        refused.insert(name, (Instant::now(), error));
    }

    pub(super) fn health(&self, kind: &KindId, optional: bool) -> WatchHealth {
        let state = self.state.lock();
        WatchHealth {
            kind: kind.clone(),
            namespace: self.namespace.clone(),
            filter: self.filter.clone(),
            optional,
            synced: state.synced,
            error: state.error.clone(),
            silent_for: state.heard.elapsed(),
            objects: state.store.len(),
            bytes: state.store.bytes,
        }
    }
}
