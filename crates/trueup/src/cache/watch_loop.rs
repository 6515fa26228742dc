//! Keeps one store current: list, watch, resume, list again when that is the only safe way on. It survives every error.

use std::{sync::Arc, time::Duration};

use futures::StreamExt;
use tokio::time::{Instant, sleep};

use super::{
    Change, Origin, Shelf,
    frames::{Items, Lines, malformed},
    json::{self, Cursor},
    scan::Scanned,
    watcher::Watcher,
};
use crate::{
    Error, ErrorKind,
    cluster::{Request, Verb},
    key::Name,
};

/// Items are digested as they arrive, so the page size bounds only the server's memory.
const PAGE: &str = "1000";
/// A longer outage may have been an etcd restore, which no version shows once new writes have passed ours again.
const BLIP: Duration = Duration::from_secs(1);

/// How long to wait before trying again: in proportion to how long it has been failing, so that it heals quickly after
/// a short outage and asks little during a long one.
pub(super) fn pause(failing_since: Instant, longest: Duration) -> Duration {
    (failing_since.elapsed() / 4).clamp(Duration::from_millis(200), longest).mul_f64(0.5 + fastrand::f64() / 2.0)
}

pub(super) struct WatchLoop {
    pub(super) shelf: Arc<Shelf>,
    pub(super) watcher: Arc<Watcher>,
}

#[derive(Default)]
struct Progress {
    /// The version to watch from. `None` calls for a list.
    resume: Option<String>,
    /// The last watch did not end in its own time, so the server may be another.
    broken: bool,
    failing_since: Option<Instant>,
}

impl WatchLoop {
    pub(super) async fn run(self) {
        tokio::join!(self.keep_watching(), self.keep_fetching());
    }

    async fn keep_watching(&self) {
        let mut progress = Progress::default();
        // There can be hundreds of forbidden namespaces.
        let longest_pause = Duration::from_secs(if self.watcher.namespace.is_empty() { 10 } else { 30 });
        loop {
            let ended = tokio::select! {
                ended = self.follow(&mut progress) => ended,
                () = self.watcher.relist.notified() => {
                    progress = Progress::default();
                    Ok(())
                }
            };
            if let Err(error) = ended {
                progress.broken = true;
                if matches!(error.kind(), ErrorKind::Conflict | ErrorKind::Forbidden | ErrorKind::NoSuchKind)
                    || progress.failing_since.is_some_and(|since| since.elapsed() > BLIP)
                {
                    progress.resume = None;
                }
                if error.kind() != ErrorKind::Conflict {
                    self.fail(error);
                }
            }
            if progress.broken {
                sleep(pause(*progress.failing_since.get_or_insert_with(Instant::now), longest_pause)).await;
            }
        }
    }

    fn request(&self, verb: Verb) -> Request<'_> {
        let filter = &self.watcher.filter;
        Request::new(verb, self.shelf.kind(), &self.watcher.namespace, "")
            .param("labelSelector", &filter.labels.to_string())
            .param("fieldSelector", &filter.fields)
            .metadata_only(filter.on_demand)
    }

    /// One watch request from start to end, with what must come before it.
    async fn follow(&self, progress: &mut Progress) -> Result<(), Error> {
        let opening = self.shelf.openings.acquire().await;
        if progress.broken && progress.resume.is_some() && self.went_backwards().await? {
            progress.resume = None;
        }
        let resume = match &mut progress.resume {
            Some(resume) => resume,
            None => progress.resume.insert(self.relist().await?),
        };
        let (opened, seconds) = (Instant::now(), fastrand::u64(900..1800));
        let request = self.request(Verb::Watch).param("watch", "true").param("allowWatchBookmarks", "true");
        let request = request.param("resourceVersion", resume).param("timeoutSeconds", &seconds.to_string());
        let mut chunks = self.shelf.cluster.open(request).await?;
        drop(opening);
        self.recover();
        self.set_denied(false);
        let mut lines = Lines::default();
        let ended = async {
            while let Some(chunk) = chunks.next().await? {
                lines.feed(&chunk, |line| self.event(line, resume))?;
            }
            Ok(())
        };
        let ended = ended.await;
        progress.broken = opened.elapsed().as_secs() + 5 < seconds;
        if opened.elapsed() > Duration::from_secs(2) {
            progress.failing_since = None;
        }
        ended
    }

    /// After an etcd restore, a watch from a version that the server has not reached gets silence and no error.
    async fn went_backwards(&self) -> Result<bool, Error> {
        let probe = Request::new(Verb::List, self.shelf.kind(), &self.watcher.namespace, "");
        let probe = probe.param("fieldSelector", &self.watcher.filter.fields).param("limit", "1").metadata_only(true);
        let version = json::decode::<String>(&self.shelf.cluster.send(probe).await?, &["metadata", "resourceVersion"]);
        let version = version.and_then(|version| version.parse::<u64>().ok());
        Ok(version.is_none_or(|version| version < self.watcher.state.lock().store.position))
    }

    /// A consistent, paged list. Returns its version.
    async fn list(&self, metadata_only: bool, mut each: impl FnMut(&Scanned<'_>)) -> Result<String, Error> {
        let mut next = String::new();
        loop {
            let request =
                self.request(Verb::List).metadata_only(metadata_only).param("limit", PAGE).param("continue", &next);
            let (mut chunks, mut items) = (self.shelf.cluster.open(request).await?, Items::default());
            while let Some(chunk) = chunks.next().await? {
                items.feed(&chunk, |item| Shelf::scan(item).map(|object| each(&object)))?;
            }
            match items.finish()? {
                (version, token) if token.is_empty() => return Ok(version),
                (_, token) => next = token,
            }
        }
    }

    async fn relist(&self) -> Result<String, Error> {
        let partial = self.watcher.filter.on_demand;
        {
            let mut state = self.watcher.state.lock();
            state.behind = false;
            state.store.begin_list();
        }
        let listed = self.list(partial, |object| {
            if !self.shelf.keeps(&self.watcher, object) {
                return;
            }
            let entry = || self.shelf.entry(object, partial);
            self.shelf
                .change(&self.watcher, |state| state.store.listed(&object.name, object.uid, object.version, entry));
        });
        let version = listed.await?;
        self.shelf.change(&self.watcher, |state| state.store.end_list(version.parse().unwrap_or(0)));
        Ok(version)
    }

    pub(super) fn event(&self, line: &[u8], resume: &mut String) -> Result<(), Error> {
        // The object is the event's last member, so its end need not be searched for.
        let mut cursor = Cursor::new(line);
        let body = cursor.seek("object").and_then(|()| cursor.peek()).and_then(|_| line.get(cursor.at..line.len() - 1));
        let (Some(kind), Some(body)) = (json::at(line, &["type"]).and_then(json::plain), body) else {
            return Err(malformed("a malformed watch event"));
        };
        if kind == "ERROR" {
            return Err(self.request(Verb::Watch).refused(json::decode(body, &["code"]).unwrap_or(500), body));
        }
        let object = Shelf::scan(body)?;
        let Scanned { name, uid, version, .. } = &object;
        self.shelf.change(&self.watcher, |state| {
            state.heard = Instant::now();
            match kind {
                "DELETED" => state.store.watched_removal(name, uid, *version),
                "BOOKMARK" => {
                    state.store.advance(*version);
                    state.store.forget_old_tombstones();
                    None
                }
                _ if !self.shelf.keeps(&self.watcher, &object) => state.store.watched_removal(name, uid, *version),
                _ => state
                    .store
                    .watched(name, uid, *version, || self.shelf.entry(&object, self.watcher.filter.on_demand)),
            }
        });
        object.version_text.clone_into(resume);
        Ok(())
    }

    fn set_denied(&self, denied: bool) {
        let changed = std::mem::replace(&mut self.watcher.state.lock().denied, denied) != denied;
        if changed && self.watcher.namespace.is_empty() {
            self.shelf.views().iter().for_each(|view| view.unsettle());
        }
    }

    fn recover(&self) {
        let mut state = self.watcher.state.lock();
        state.heard = Instant::now();
        state.store.forget_old_tombstones();
        if state.error.take().is_some() {
            tracing::info!(kind = %self.shelf.kind(), namespace = &*self.watcher.namespace, "watching again");
        }
        if !state.behind && !std::mem::replace(&mut state.synced, true) {
            drop(state);
            self.shelf.views().iter().for_each(|view| view.synced(&self.watcher));
        }
    }

    fn fail(&self, error: Error) {
        if error.kind() == ErrorKind::Forbidden {
            self.set_denied(true);
        }
        let absent = error.kind() == ErrorKind::NoSuchKind;
        if absent {
            self.shelf.change(&self.watcher, |state| {
                state.store.begin_list();
                state.store.end_list(0)
            });
        }
        let mut state = self.watcher.state.lock();
        state.synced &= !absent && error.kind() != ErrorKind::Forbidden;
        let (before, synced) = (state.error.replace(error.clone()), state.synced);
        drop(state);
        if before.map(|before| before.kind()) != Some(error.kind()) {
            self.shelf.report(&error);
            if !synced {
                self.shelf.views().iter().for_each(|view| view.restate());
            }
        }
    }

    /// Fetches the bodies that readers of an on-demand watch asked for.
    async fn keep_fetching(&self) {
        loop {
            self.watcher.fetch.notified().await;
            let (mut wanted, known) = {
                let mut state = self.watcher.state.lock();
                let mut wanted = std::mem::take(&mut state.wanted);
                wanted.retain(|name| state.store.get(name).is_some_and(|entry| entry.partial));
                (wanted, state.store.len())
            };
            // One list is cheaper than many gets only if little of it is thrown away. What it leaves is fetched below.
            if wanted.len() >= 20 && wanted.len() * 2 >= known {
                let keep = |object: &Scanned<'_>| {
                    if wanted.remove(&object.name) {
                        self.shelf
                            .change(&self.watcher, |state| state.store.answered(&self.shelf.entry(object, false)));
                    }
                };
                _ = self.list(false, keep).await;
            }
            futures::stream::iter(wanted).for_each_concurrent(16, |name| self.fetch(name)).await;
        }
    }

    async fn fetch(&self, name: Name) {
        let Err(error) = self.shelf.fetch(&name).await else { return };
        self.watcher.refuse(name.clone(), error);
        // Its readers wait for a change, and must hear of the refusal instead.
        let state = self.watcher.state.lock();
        let change = state.store.get(&name).map(|entry| Change {
            old: None,
            new: Some(entry.clone()),
            topics: state.store.topics(entry),
        });
        drop(state);
        self.shelf.announce(&self.watcher, change, Origin::Live);
    }
}
