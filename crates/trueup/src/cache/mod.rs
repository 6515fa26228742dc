//! What the operator knows of its clusters. Users open [`View`]s; the cache runs the fewest watches that serve them
//! all, and stops each when its last view goes.
//!
//! No lock is held while a view's listener runs, so a listener may read the cache.

mod entry;
mod frames;
#[cfg(test)]
mod fuzz;
pub(crate) mod json;
mod offline;
mod scan;
mod scope;
mod shards;
mod shelf;
#[cfg(test)]
pub(crate) mod simulation;
mod store;
mod view;
mod watch_loop;
mod watcher;

use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

pub use self::scope::Scope;
pub(crate) use self::{
    entry::{Decoded, Entry, Text},
    scan::{MANAGER_PREFIX, OWNER},
    scope::{LiveScope, Rule},
    shards::{ShardKey, Shards},
    shelf::Shelf,
    store::{Change, Index, KeysOf},
    view::{Listing, Notice, Origin, View, ViewSpec},
    watcher::{Filter, WatchHealth},
};
use crate::{Error, cluster::Cluster, key::KindId, metrics::Metrics};

pub(crate) struct Cache {
    clusters: HashMap<String, Arc<Cluster>>,
    /// The operator's own namespace.
    pub(crate) namespace: String,
    pub(crate) metrics: Arc<Metrics>,
    pub(crate) shards: Arc<Shards>,
    shelves: Mutex<HashMap<KindId, Arc<Shelf>>>,
    /// Told whenever a view or a scope changes.
    unsettled: Arc<Notify>,
    stop: CancellationToken,
}

impl Cache {
    /// The operator's own cluster has the empty name. Nothing is watched until [`run`](Self::run).
    pub(crate) fn new(
        clusters: HashMap<String, Arc<Cluster>>,
        namespace: String,
        metrics: Arc<Metrics>,
        shards: usize,
        stop: CancellationToken,
    ) -> Arc<Self> {
        let shards = Arc::new(Shards::new(shards));
        Arc::new(Self {
            clusters,
            namespace,
            metrics,
            shards,
            shelves: Mutex::default(),
            unsettled: Arc::default(),
            stop,
        })
    }

    pub(crate) fn cluster(&self, name: &str) -> Result<&Arc<Cluster>, Error> {
        let unknown = || {
            Error::config(format_args!(
                "there is no cluster {name:?}: add `.cluster({name:?}, config)` to the operator"
            ))
        };
        self.clusters.get(name).ok_or_else(unknown)
    }

    pub(crate) fn open(
        &self,
        spec: ViewSpec,
        listener: impl Fn(Notice<'_>) + Send + Sync + 'static,
    ) -> Result<Arc<View>, Error> {
        let cluster = self.cluster(&spec.kind.cluster)?;
        let mut shelves = self.shelves.lock();
        let shelf =
            shelves.entry(spec.kind.clone()).or_insert_with(|| Shelf::new(spec.kind.clone(), cluster.clone(), self));
        let view = View::new(shelf.clone(), spec, Box::new(listener), self.unsettled.clone());
        shelf.add(&view, &self.unsettled);
        drop(shelves);
        if cluster.is_offline() {
            view.settle_offline();
        }
        Ok(view)
    }

    fn shelves(&self) -> Vec<Arc<Shelf>> {
        self.shelves.lock().values().cloned().collect()
    }

    /// Keeps the watches in step with the views. Those opened before this is called are settled together, so that no
    /// watch starts only to give way to a wider one.
    pub(crate) fn run(self: &Arc<Self>) {
        let cache = self.clone();
        spawn(&self.stop, async move {
            loop {
                cache.shelves().iter().for_each(Shelf::settle);
                cache.shelves.lock().retain(|_, shelf| shelf.is_used_else_stop());
                cache.unsettled.notified().await;
            }
        });
    }

    pub(crate) fn watches(&self) -> Vec<WatchHealth> {
        self.shelves().iter().flat_map(|shelf| shelf.health()).collect()
    }
}

/// Runs a task until `stop` is cancelled.
pub(crate) fn spawn(stop: &CancellationToken, task: impl Future<Output = ()> + Send + 'static) {
    tokio::spawn(stop.clone().run_until_cancelled_owned(Box::pin(task)));
}
