//! The objects of one watch, and the rules by which list items, watch events and answers to our own writes enter.
//! It never goes back behind a write of ours, except to follow a relist. No I/O.

use std::{
    collections::BTreeMap,
    ops::Bound,
    sync::{Arc, Weak},
    time::Duration,
};

use foldhash::HashMap;
use tokio::time::Instant;

use super::Entry;
use crate::key::{Name, token};

/// How long a removal is remembered if the watch never confirms it.
const TOMBSTONE_LIFE: Duration = Duration::from_mins(10);

/// Gives an object's keys in a user's index, or `None` if it cannot be decoded.
pub(crate) type KeysOf = dyn Fn(&Entry) -> Option<Vec<String>> + Send + Sync;

/// A way to find objects by something other than their name. Each is built when it is first asked for.
#[derive(Clone)]
pub(crate) enum Index {
    Owner,
    Label(Arc<str>),
    User(u64, Weak<KeysOf>),
}

impl Index {
    fn id(&self) -> u64 {
        match self {
            Self::Owner => 0,
            Self::Label(key) => token(key),
            Self::User(id, _) => *id,
        }
    }

    /// Stands for one key of this index. `None` is the key of the objects whose keys cannot be told.
    pub(crate) fn topic(&self, key: Option<&str>) -> u64 {
        token((self.id(), key))
    }

    fn topics(&self, entry: &Entry, topics: &mut Vec<u64>) {
        match self {
            Self::Owner => topics.extend((!entry.owner.is_empty()).then(|| self.topic(Some(&entry.owner)))),
            Self::Label(key) => topics.extend(entry.label(key).map(|value| self.topic(Some(value)))),
            Self::User(_, keys_of) => match keys_of.upgrade().and_then(|keys_of| keys_of(entry)) {
                Some(keys) => topics.extend(keys.iter().map(|key| self.topic(Some(key)))),
                None => topics.push(self.topic(None)),
            },
        }
    }

    fn is_alive(&self) -> bool {
        !matches!(self, Self::User(_, keys_of) if keys_of.strong_count() == 0)
    }
}

/// How a store's content changed.
pub(crate) struct Change {
    pub(crate) old: Option<Arc<Entry>>,
    pub(crate) new: Option<Arc<Entry>>,
    /// The index keys of both states.
    pub(crate) topics: Vec<u64>,
}

struct Slot {
    entry: Arc<Entry>,
    /// Where it stands in the indexes. Working that out again could take a decode.
    topics: Box<[u64]>,
    /// The relist during or after which it was last confirmed.
    epoch: u32,
    /// It came from an answer to a request of ours, so a list that began earlier may not have it.
    answered: bool,
}

impl Slot {
    fn places(&self) -> impl Iterator<Item = ((u64, Name), Arc<Entry>)> {
        self.topics.iter().map(|topic| ((*topic, self.entry.name.clone()), self.entry.clone()))
    }
}

/// What we know to be gone before the watch says so.
struct Tombstone {
    uid: Box<str>,
    /// Later versions are still news: the object only stopped matching the watch's selector.
    up_to: u64,
    made: Instant,
    epoch: u32,
}

#[derive(Default)]
pub(super) struct Store {
    slots: BTreeMap<Name, Slot>,
    indexes: Vec<Index>,
    indexed: BTreeMap<(u64, Name), Arc<Entry>>,
    tombstones: HashMap<Name, Vec<Tombstone>>,
    /// The version up to which the watch has shown everything.
    pub(super) position: u64,
    /// During a list, the position before it. An answer from before that is no news.
    passed: u64,
    epoch: u32,
    pub(super) bytes: usize,
}

impl Store {
    pub(super) fn len(&self) -> usize {
        self.slots.len()
    }

    pub(super) fn get(&self, name: &Name) -> Option<&Arc<Entry>> {
        self.slots.get(name).map(|slot| &slot.entry)
    }

    /// The objects in a namespace, or in all if it is empty, in order of name.
    pub(super) fn all<'a>(&'a self, namespace: &'a str) -> impl Iterator<Item = &'a Arc<Entry>> {
        let prefix = if namespace.is_empty() { String::new() } else { format!("{namespace}/") };
        let from = self.slots.range::<str, _>((Bound::Included(prefix.as_str()), Bound::Unbounded));
        from.take_while(move |(name, _)| name.as_str().starts_with(&prefix)).map(|(_, slot)| &slot.entry)
    }

    pub(super) fn by_topic<'a>(&'a self, topic: u64, namespace: &'a str) -> impl Iterator<Item = &'a Arc<Entry>> {
        let first = if namespace.is_empty() { Name::least() } else { Name::new(namespace, "") };
        let inside = move |name: &Name| namespace.is_empty() || name.namespace() == namespace;
        let from = self.indexed.range((topic, first)..);
        from.take_while(move |((found, name), _)| *found == topic && inside(name)).map(|(_, entry)| entry)
    }

    pub(super) fn indexes(&self) -> Vec<Index> {
        self.indexes.clone()
    }

    pub(super) fn ensure(&mut self, index: &Index) {
        if self.indexes.iter().any(|known| known.id() == index.id()) {
            return;
        }
        self.indexes.retain(Index::is_alive);
        self.indexes.push(index.clone());
        let mut slots = std::mem::take(&mut self.slots);
        slots.values_mut().for_each(|slot| slot.topics = self.topics(&slot.entry).into());
        self.indexed = slots.values().flat_map(Slot::places).collect();
        self.slots = slots;
    }

    pub(super) fn topics(&self, entry: &Entry) -> Vec<u64> {
        let mut topics = Vec::new();
        self.indexes.iter().filter(|index| index.is_alive()).for_each(|index| index.topics(entry, &mut topics));
        topics
    }

    fn put(&mut self, name: &Name, new: Option<Arc<Entry>>, answered: bool) -> Option<Change> {
        let mut topics = new.as_ref().map(|entry| self.topics(entry)).unwrap_or_default();
        topics.sort_unstable();
        let old = match new.clone() {
            Some(entry) => {
                let slot = Slot { entry, topics: topics[..].into(), epoch: self.epoch, answered };
                self.indexed.extend(slot.places());
                self.slots.insert(name.clone(), slot)
            }
            None => Some(self.slots.remove(name)?),
        };
        let now = topics.len();
        for topic in old.iter().flat_map(|old| &old.topics) {
            if topics[..now].binary_search(topic).is_err() {
                self.indexed.remove(&(*topic, name.clone()));
                topics.push(*topic);
            }
        }
        let old = old.map(|slot| slot.entry);
        self.bytes = self.bytes + new.as_deref().map_or(0, Entry::size) - old.as_deref().map_or(0, Entry::size);
        Some(Change { old, new, topics })
    }

    fn is_buried(&self, name: &Name, uid: &str, version: u64) -> bool {
        let buried = |tombstone: &Tombstone| *tombstone.uid == *uid && version <= tombstone.up_to;
        !self.tombstones.is_empty() && self.tombstones.get(name).is_some_and(|tombstones| tombstones.iter().any(buried))
    }

    /// Whether the store holds this version or a later one.
    fn has_reached(&self, name: &Name, version: u64) -> bool {
        version != 0 && self.get(name).is_some_and(|entry| entry.version >= version)
    }

    pub(super) fn advance(&mut self, version: u64) {
        self.position = self.position.max(version);
    }

    /// A watch showed an object. `entry` is called only if that is news.
    pub(super) fn watched(
        &mut self,
        name: &Name,
        uid: &str,
        version: u64,
        entry: impl FnOnce() -> Arc<Entry>,
    ) -> Option<Change> {
        self.advance(version);
        if self.has_reached(name, version) || self.is_buried(name, uid, version) {
            return None;
        }
        self.put(name, Some(entry()), false)
    }

    /// A watch showed that an object is gone, or no longer matches.
    pub(super) fn watched_removal(&mut self, name: &Name, uid: &str, version: u64) -> Option<Change> {
        self.advance(version);
        if let Some(tombstones) = self.tombstones.get_mut(name) {
            // One for a deletion outlives this event, which may only say that the object stopped matching earlier.
            tombstones.retain(|tombstone| *tombstone.uid != *uid || tombstone.up_to > version);
            if tombstones.is_empty() {
                self.tombstones.remove(name);
            }
        }
        if version != 0 && self.get(name)?.version > version {
            return None;
        }
        self.put(name, None, false)
    }

    /// The server answered a request of ours with this object.
    pub(super) fn answered(&mut self, entry: &Arc<Entry>) -> Option<Change> {
        let Entry { name, uid, version, .. } = &**entry;
        let completes = self.get(name).is_some_and(|held| held.partial && held.version == *version && held.uid == *uid);
        let overtaken =
            (*version != 0 && *version <= self.position.max(self.passed)) || self.has_reached(name, *version);
        if (overtaken && !completes) || self.is_buried(name, uid, *version) {
            return None;
        }
        self.put(name, Some(entry.clone()), true)
    }

    /// An answer showed that an object no longer matches since `version`, or with `None` that it is gone.
    pub(super) fn answered_removal(&mut self, name: &Name, uid: &str, version: Option<u64>) -> Option<Change> {
        let up_to = version.unwrap_or(u64::MAX);
        if up_to <= self.position {
            return None;
        }
        self.tombstones.entry(name.clone()).or_default().push(Tombstone {
            uid: uid.into(),
            up_to,
            made: Instant::now(),
            epoch: self.epoch,
        });
        let held = self.get(name)?;
        (held.version <= up_to && (*held.uid == *uid || version.is_some())).then(|| self.put(name, None, true))?
    }

    /// Takes an object as given, whatever its version: the outcome of a dry run.
    pub(super) fn assume(&mut self, entry: &Arc<Entry>) {
        self.put(&entry.name, Some(entry.clone()), true);
    }

    pub(super) fn retain(&mut self, keep: impl Fn(&Entry) -> bool) -> Vec<Change> {
        self.remove_where(|slot| !keep(&slot.entry))
    }

    fn remove_where(&mut self, goes: impl Fn(&Slot) -> bool) -> Vec<Change> {
        let names: Vec<_> = self.slots.iter().filter(|(_, slot)| goes(slot)).map(|(name, _)| name.clone()).collect();
        names.iter().filter_map(|name| self.put(name, None, false)).collect()
    }

    #[cfg(test)]
    pub(super) fn holds_nothing(&self) -> bool {
        self.slots.is_empty() && self.indexed.is_empty() && self.bytes == 0 && self.tombstones.is_empty()
    }

    pub(super) fn forget_old_tombstones(&mut self) {
        let position = self.position;
        self.tombstones.retain(|_, tombstones| {
            tombstones.retain(|tombstone| tombstone.up_to > position && tombstone.made.elapsed() < TOMBSTONE_LIFE);
            !tombstones.is_empty()
        });
    }

    /// A consistent list is about to be asked for. It overrules all that is known so far, even by going backwards.
    pub(super) fn begin_list(&mut self) {
        self.epoch = self.epoch.wrapping_add(1);
        self.passed = self.passed.max(std::mem::take(&mut self.position));
    }

    pub(super) fn listed(
        &mut self,
        name: &Name,
        uid: &str,
        version: u64,
        entry: impl FnOnce() -> Arc<Entry>,
    ) -> Option<Change> {
        // After an etcd restore, what we saw deleted may be back.
        if let Some(tombstones) = self.tombstones.get_mut(name) {
            tombstones.retain(|tombstone| tombstone.epoch == self.epoch || *tombstone.uid != *uid);
        }
        if self.is_buried(name, uid, version) {
            return None;
        }
        if let Some(slot) = self.slots.get_mut(name) {
            let unchanged = version != 0 && slot.entry.version == version && *slot.entry.uid == *uid;
            if unchanged || (slot.epoch == self.epoch && slot.entry.version > version) {
                (slot.epoch, slot.answered) = (self.epoch, false);
                return None;
            }
        }
        self.put(name, Some(entry()), false)
    }

    /// Removes what the list at `version` did not have.
    pub(super) fn end_list(&mut self, version: u64) -> Vec<Change> {
        (self.position, self.passed) = (version, 0);
        let epoch = self.epoch;
        self.tombstones.values_mut().for_each(|tombstones| tombstones.retain(|tombstone| tombstone.epoch == epoch));
        self.remove_where(|slot| slot.epoch != epoch || (slot.answered && slot.entry.version <= version))
    }
}
