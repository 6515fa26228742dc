//! All that is cached of one kind: which watch serves which view, and the requests about single objects, whose answers
//! enter every store before the caller sees them.

use std::{
    collections::BTreeMap,
    sync::{Arc, OnceLock, Weak},
    time::Duration,
};

use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::{
    sync::{Notify, Semaphore},
    time::Instant,
};
use tokio_util::sync::CancellationToken;

use super::{
    Cache, Change, Decoded, Entry, Filter, Origin, Shards, View, WatchHealth,
    entry::Packer,
    frames::malformed,
    scan::Scanned,
    spawn,
    watch_loop::{WatchLoop, pause},
    watcher::{State, Watcher},
};
use crate::{
    Error, ErrorKind,
    cluster::{Account, Cluster, Request, Verb},
    key::{KindId, Name},
};

type Watchers = BTreeMap<Arc<str>, Vec<Arc<Watcher>>>;

pub(crate) struct Shelf {
    asked: KindId,
    resolved: OnceLock<KindId>,
    /// Why discovery has not resolved the kind.
    unresolved: Mutex<Option<Error>>,
    pub(crate) cluster: Arc<Cluster>,
    packer: Packer,
    shards: Arc<Shards>,
    decodes: Counter,
    views: Mutex<Vec<Weak<View>>>,
    watchers: Mutex<Watchers>,
    /// Lets watches begin a few at a time. Hundreds of lists at once would wait in the server until their deadlines.
    pub(super) openings: Semaphore,
    stop: CancellationToken,
}

/// The server's answer about one object.
pub(crate) struct Answer {
    pub(crate) entry: Arc<Entry>,
    /// The write ended the object's life.
    pub(crate) gone: bool,
}

impl Shelf {
    pub(super) fn new(kind: KindId, cluster: Arc<Cluster>, cache: &Cache) -> Arc<Self> {
        let (shards, stop) = (cache.shards.clone(), cache.stop.child_token());
        let decodes = cache.metrics.decodes.get_or_create_owned(&vec![("kind", kind.to_string())]);
        let (resolved, unresolved, packer, views, watchers) = Default::default();
        let shelf = Self {
            asked: kind,
            resolved,
            unresolved,
            cluster,
            packer,
            shards,
            decodes,
            views,
            watchers,
            openings: Semaphore::new(16),
            stop,
        };
        if shelf.cluster.is_offline() {
            _ = shelf.resolved.set(KindId { plural: shelf.asked.likely_plural().into(), ..shelf.asked.clone() });
            shelf.watchers.lock().insert("".into(), vec![Watcher::offline()]);
        }
        Arc::new(shelf)
    }

    pub(crate) fn kind(&self) -> &KindId {
        self.resolved.get().unwrap_or(&self.asked)
    }

    pub(super) fn add(self: &Arc<Self>, view: &Arc<View>, unsettled: &Arc<Notify>) {
        let mut views = self.views.lock();
        let kind = &view.spec.kind;
        if !kind.plural.is_empty() {
            self.resolved.get_or_init(|| kind.clone());
        } else if views.is_empty() && self.resolved.get().is_none() {
            spawn(&self.stop, self.clone().discover(unsettled.clone()));
        }
        views.push(Arc::downgrade(view));
        unsettled.notify_one();
    }

    async fn discover(self: Arc<Self>, unsettled: Arc<Notify>) {
        let since = Instant::now();
        while self.resolved.get().is_none() {
            match self.cluster.resolve(&self.asked).await {
                Ok(kind) => _ = self.resolved.set(kind),
                Err(error) => {
                    if self.unresolved.lock().replace(error.clone()).is_none_or(|before| before.kind() != error.kind())
                    {
                        self.report(&error);
                        self.views().iter().for_each(|view| view.restate());
                    }
                    tokio::time::sleep(pause(since, Duration::from_secs(10))).await;
                }
            }
        }
        unsettled.notify_one();
    }

    pub(super) fn unresolved(&self) -> Option<Error> {
        self.unresolved.lock().clone().filter(|_| self.resolved.get().is_none())
    }

    pub(super) fn views(&self) -> Vec<Arc<View>> {
        self.views.lock().iter().filter_map(Weak::upgrade).collect()
    }

    fn is_optional(&self) -> bool {
        self.views().iter().all(|view| view.spec.optional)
    }

    pub(super) fn report(&self, error: &Error) {
        if error.kind() == ErrorKind::NoSuchKind && self.is_optional() {
            tracing::debug!("the optional kind {} is not installed", self.kind());
        } else {
            tracing::warn!("{error}; trying again");
        }
    }

    pub(super) fn is_used_else_stop(&self) -> bool {
        let used = self.views.lock().iter().any(|view| view.strong_count() > 0);
        if !used {
            self.stop.cancel();
        }
        used
    }

    /// Gives each view a watch for each of its namespaces, widest first so that narrower ones share, and stops the rest.
    pub(super) fn settle(self: &Arc<Self>) {
        let views = self.views();
        if !views.is_empty() {
            self.views.lock().retain(|view| view.strong_count() > 0);
        }
        if self.resolved.get().is_none() {
            return;
        }
        let mut wants: Vec<_> = views.iter().filter_map(|view| Some((view, view.wanted_namespaces()?))).collect();
        wants.sort_by_key(|(view, namespaces)| {
            let Filter { labels, on_demand, shard, .. } = &view.spec.filter;
            (!namespaces.contains(""), shard.is_some(), *on_demand, !labels.is_empty())
        });
        let (mut before, mut after) = (self.watchers.lock().clone(), Watchers::new());
        let mut parts = Vec::new();
        for (view, namespaces) in wants {
            let filter = &view.spec.filter;
            let choose = |namespace: Arc<str>| {
                // The rights may reach to this namespace and not to the whole cluster.
                let allowed = |watcher: &Watcher| watcher.namespace == namespace || !watcher.state.lock().denied;
                let shared = covering(&after, &namespace).find(|it| it.filter.serves(filter) && allowed(it)).cloned();
                let watcher = shared.unwrap_or_else(|| {
                    let kept = before
                        .get_mut(&namespace)
                        .and_then(|old| old.extract_if(.., |old| old.filter == *filter).next());
                    let watcher = kept.unwrap_or_else(|| self.start(namespace.clone(), filter.clone()));
                    after.entry(namespace.clone()).or_default().push(watcher.clone());
                    watcher
                });
                (namespace, watcher)
            };
            parts.push((view, namespaces.into_iter().map(choose).collect()));
        }
        parts.into_iter().for_each(|(view, parts)| view.attach(parts));
        before.values().flatten().for_each(|watcher| watcher.stop.cancel());
        *self.watchers.lock() = after;
    }

    fn start(self: &Arc<Self>, namespace: Arc<str>, filter: Filter) -> Arc<Watcher> {
        let watcher = Watcher::new(namespace.clone(), filter, self.stop.child_token());
        // Listed before it runs, so that it misses no answer that its own list is too early for.
        self.watchers.lock().entry(namespace).or_default().push(watcher.clone());
        spawn(&watcher.stop, WatchLoop { shelf: self.clone(), watcher: watcher.clone() }.run());
        watcher
    }

    pub(super) fn health(&self) -> Vec<WatchHealth> {
        let optional = self.is_optional();
        if self.resolved.get().is_none() {
            let waiting = Watcher::new("".into(), Filter::default(), self.stop.clone());
            return vec![WatchHealth { error: self.unresolved(), ..waiting.health(&self.asked, optional) }];
        }
        self.watchers.lock().values().flatten().map(|watcher| watcher.health(self.kind(), optional)).collect()
    }

    pub(super) fn scan(json: &[u8]) -> Result<Scanned<'_>, Error> {
        Scanned::new(json).ok_or_else(|| malformed("an object without readable metadata"))
    }

    pub(super) fn entry(&self, object: &Scanned<'_>, partial: bool) -> Arc<Entry> {
        Entry::new(object, self.kind(), partial, &self.packer)
    }

    pub(crate) fn decode<K: DeserializeOwned + Send + Sync + 'static>(
        &self,
        entry: &Entry,
    ) -> Result<(Arc<K>, Arc<Decoded>), Error> {
        entry.decode(self.kind(), || _ = self.decodes.inc())
    }

    /// Edits a store and tells the views. Until it has synced they hear of removals only, and of the rest then.
    pub(super) fn change<C: IntoIterator<Item = Change>>(
        &self,
        watcher: &Arc<Watcher>,
        edit: impl FnOnce(&mut State) -> C,
    ) {
        let mut state = watcher.state.lock();
        let (changes, synced) = (edit(&mut state), state.synced);
        drop(state);
        self.announce(watcher, changes.into_iter().filter(|change| synced || change.new.is_none()), Origin::Live);
    }

    pub(super) fn announce(&self, watcher: &Arc<Watcher>, changes: impl IntoIterator<Item = Change>, origin: Origin) {
        for change in changes {
            self.views().iter().for_each(|view| view.changed(watcher, &change, origin));
        }
    }

    pub(super) fn watchers(&self) -> Vec<Arc<Watcher>> {
        self.watchers.lock().values().flatten().cloned().collect()
    }

    /// Whether an object goes with a shard that a watch keeps.
    pub(super) fn keeps(&self, watcher: &Watcher, object: &Scanned<'_>) -> bool {
        self.shards.keeps(watcher.filter.shard, &object.name, || object.owner())
    }

    fn admits(&self, watcher: &Watcher, object: &Scanned<'_>) -> bool {
        watcher.filter.admits(object) && self.keeps(watcher, object)
    }

    pub(super) fn watchers_of(&self, name: &Name) -> Vec<Arc<Watcher>> {
        covering(&self.watchers.lock(), name.namespace()).cloned().collect()
    }

    /// Sends a request that is answered with the object, and stores the answer.
    pub(crate) async fn exchange(&self, name: &Name, request: Request<'_>) -> Result<Answer, Error> {
        if self.cluster.is_offline() {
            return self.pretend(name, &request);
        }
        let known = |watcher: Arc<Watcher>| {
            let state = watcher.state.lock();
            let known = (state.store.position, state.store.get(name).map(|entry| entry.version));
            drop(state);
            (watcher, known)
        };
        let before: Vec<_> = self.watchers_of(name).into_iter().map(known).collect();
        let pretended = self.cluster.dry_run && request.verb != Verb::Get;
        let bytes = self.cluster.send(request).await?;
        let object = Self::scan(&bytes)?;
        if pretended {
            return Ok(Answer { entry: self.assume(&object), gone: object.is_gone() });
        }
        for (watcher, (position, held)) in before {
            // The watch had passed this version before we asked, yet never showed it: etcd was restored.
            if (1..=position).contains(&object.version)
                && held != Some(object.version)
                && self.admits(&watcher, &object)
                && !object.is_gone()
            {
                watcher.relist.notify_one();
            }
        }
        Ok(self.absorb(&object))
    }

    /// Stores an object that a dry run could not show.
    pub(crate) fn imagine(&self, body: &Value) -> Result<Arc<Entry>, Error> {
        Ok(self.assume(&Self::scan(body.to_string().as_bytes())?))
    }

    fn assume(&self, object: &Scanned<'_>) -> Arc<Entry> {
        let entry = self.entry(object, false);
        let watchers = self.watchers_of(&object.name).into_iter().filter(|watcher| watcher.filter.admits(object));
        watchers.for_each(|watcher| watcher.state.lock().store.assume(&entry));
        entry
    }

    pub(super) fn absorb(&self, object: &Scanned<'_>) -> Answer {
        let (watchers, gone) = (self.watchers_of(&object.name), object.is_gone());
        // The watch is often quicker than the answer, and has packed this very state already.
        let same = |entry: &&Arc<Entry>| {
            entry.version == object.version && object.version != 0 && !entry.partial && *entry.uid == *object.uid
        };
        let packed =
            watchers.iter().find_map(|watcher| watcher.state.lock().store.get(&object.name).filter(same).cloned());
        let entry = packed.unwrap_or_else(|| self.entry(object, false));
        for watcher in &watchers {
            self.change(watcher, |state| match (gone, self.admits(watcher, object)) {
                (false, true) => state.store.answered(&entry),
                _ => state.store.answered_removal(&object.name, object.uid, (!gone).then_some(object.version)),
            });
        }
        Answer { entry, gone }
    }

    pub(super) fn bury(&self, name: &Name, uid: &str) {
        for watcher in self.watchers_of(name) {
            self.change(&watcher, |state| state.store.answered_removal(name, uid, None));
        }
    }

    /// Reads an object from the server, and brings the stores up to date with what it finds.
    pub(crate) async fn fetch(&self, name: &Name) -> Result<Option<Arc<Entry>>, Error> {
        self.fetch_as(None, name).await
    }

    pub(crate) async fn fetch_as(&self, account: Option<&Account>, name: &Name) -> Result<Option<Arc<Entry>>, Error> {
        let cached = self.watchers_of(name).iter().find_map(|watcher| watcher.state.lock().store.get(name).cloned());
        match self.exchange(name, Request::on(Verb::Get, self.kind(), name).acting_as(account)).await {
            Ok(answer) => Ok(Some(answer.entry)),
            Err(error) if error.kind() == ErrorKind::NotFound => {
                cached.inspect(|cached| self.bury(name, &cached.uid));
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }

    /// Deletes this very object, and with `unchanged` only in this very state. Returns whether it is gone already.
    pub(crate) async fn delete(
        &self,
        account: Option<&Account>,
        entry: &Entry,
        unchanged: bool,
        propagation: &str,
    ) -> Result<bool, Error> {
        let mut options = json!({"propagationPolicy": propagation, "preconditions": {"uid": entry.uid}});
        if unchanged && entry.version != 0 {
            options["preconditions"]["resourceVersion"] = entry.version.to_string().into();
        }
        if self.cluster.dry_run {
            // The server ignores the query of a DELETE that has a body.
            options["dryRun"] = Value::from(["All"]);
        }
        let request = Request::on(Verb::Delete, self.kind(), &entry.name).body(&options).acting_as(account);
        let answer = match self.cluster.send(request).await {
            Err(error) if error.kind() != ErrorKind::NotFound && !self.cluster.is_offline() => return Err(error),
            _ if self.cluster.dry_run => return Ok(true),
            answer => answer.unwrap_or_default(),
        };
        // The answer is the object if something still holds it, and either that or a Status if not.
        if let Some(held) = Scanned::new(&answer).filter(|object| object.deleting) {
            return Ok(self.absorb(&held).gone);
        }
        self.bury(&entry.name, &entry.uid);
        Ok(true)
    }
}

fn covering<'a>(watchers: &'a Watchers, namespace: &str) -> impl Iterator<Item = &'a Arc<Watcher>> + use<'a> {
    let own = watchers.get(namespace).filter(|_| !namespace.is_empty());
    watchers.get("").into_iter().chain(own).flatten()
}
