//! The orders in which news of a kind can reach its store: a lagging watch, late answers to our writes, and paged
//! lists, each advanced one step at a time by a property test. It checks after each step that no read is older than a
//! write of ours.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
};

use serde_json::{Value, json};

use super::{Shelf, watch_loop::WatchLoop};
use crate::key::Name;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Truth {
    pub(crate) name: Name,
    pub(crate) version: u64,
    pub(crate) colour: &'static str,
    uid: u64,
}

pub(crate) struct Simulation {
    feed: WatchLoop,
    pub(crate) objects: BTreeMap<Name, Truth>,
    version: u64,
    /// What the watch has yet to show, and whether as a deletion.
    events: VecDeque<(Truth, bool)>,
    /// The answers on their way to us.
    answers: Vec<(Truth, bool)>,
    /// The rest of a list, and its version.
    listing: Option<(Vec<Truth>, u64)>,
    /// The latest write to each object that we have been answered.
    floors: BTreeMap<Name, (Truth, bool)>,
}

impl Truth {
    fn json(&self) -> Value {
        let Self { name, version, colour, uid } = self;
        let (uid, version) = (uid.to_string(), version.to_string());
        json!({"metadata": {"namespace": name.namespace(), "name": name.name(), "uid": uid, "resourceVersion": version, "labels": {"colour": colour}}})
    }
}

impl Simulation {
    pub(crate) fn new(shelf: &Arc<Shelf>) -> Self {
        let feed = WatchLoop { shelf: shelf.clone(), watcher: shelf.watchers_of(&Name::singleton()).remove(0) };
        let (objects, events, answers, listing, floors) = Default::default();
        Self { feed, objects, version: 0, events, answers, listing, floors }
    }

    /// Creates or changes an object, or with no colour deletes it. If it is `ours`, an answer sets out.
    pub(crate) fn write(&mut self, name: &Name, colour: Option<&'static str>, ours: bool) {
        self.version += 1;
        let (before, version) = (self.objects.remove(name), self.version);
        let Some(colour_or_last) = colour.or(before.as_ref().map(|before| before.colour)) else { return };
        let truth = Truth {
            name: name.clone(),
            version,
            colour: colour_or_last,
            uid: before.map_or(version, |before| before.uid),
        };
        self.objects.extend(colour.map(|_| (name.clone(), truth.clone())));
        self.events.push_back((truth.clone(), colour.is_none()));
        self.answers.extend(ours.then_some((truth, colour.is_none())));
    }

    /// Delivers any one of the answers on their way.
    pub(crate) fn answer(&mut self, random: &mut fastrand::Rng) {
        let Some(at) = random.choice(0..self.answers.len()) else { return };
        let (truth, deleted) = self.answers.swap_remove(at);
        if deleted {
            self.feed.shelf.bury(&truth.name, &truth.uid.to_string());
        } else {
            self.feed.shelf.absorb(&Shelf::scan(truth.json().to_string().as_bytes()).unwrap());
        }
        if self.floors.get(&truth.name).is_none_or(|(floor, _)| floor.version < truth.version) {
            self.floors.insert(truth.name.clone(), (truth, deleted));
        }
    }

    /// Drops the watch, and begins a list.
    pub(crate) fn relist(&mut self) {
        self.feed.watcher.state.lock().store.begin_list();
        self.events.clear();
        self.listing = Some((self.objects.values().cloned().collect(), self.version));
    }

    /// Delivers the next item of the list, or else the next event.
    pub(crate) fn advance(&mut self) {
        let WatchLoop { shelf, watcher } = &self.feed;
        if let Some((items, version)) = &mut self.listing {
            let (item, version) = (items.pop(), *version);
            let Some(item) = item.map(|item| item.json().to_string()) else {
                self.listing = None;
                return shelf.change(watcher, |state| state.store.end_list(version));
            };
            let item = Shelf::scan(item.as_bytes()).unwrap();
            shelf.change(watcher, |state| {
                state.store.listed(&item.name, item.uid, item.version, || shelf.entry(&item, false))
            });
        } else if let Some((truth, deleted)) = self.events.pop_front() {
            let line =
                format!(r#"{{"type":"{}","object":{}}}"#, if deleted { "DELETED" } else { "MODIFIED" }, truth.json());
            self.feed.event(line.as_bytes(), &mut String::new()).unwrap();
        }
    }

    pub(crate) fn is_behind(&self) -> bool {
        self.listing.is_some() || !self.events.is_empty() || !self.answers.is_empty()
    }

    pub(crate) fn check_own_writes(&self) {
        let state = self.feed.watcher.state.lock();
        for (name, (floor, deleted)) in &self.floors {
            match state.store.get(name) {
                Some(held) if *deleted => assert_ne!(*held.uid, floor.uid.to_string(), "{name} came back"),
                Some(held) => assert!(held.version >= floor.version, "{name} went back behind our write"),
                None => assert!(
                    *deleted || self.objects.get(name).is_none_or(|now| now.uid != floor.uid),
                    "{name} is missing"
                ),
            }
        }
    }

    pub(crate) fn holds_nothing(&self) -> bool {
        let store = &mut self.feed.watcher.state.lock().store;
        store.forget_old_tombstones();
        store.holds_nothing()
    }
}
