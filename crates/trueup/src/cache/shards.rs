//! The shards whose primaries and dependents this replica keeps in memory.

use std::collections::BTreeSet;

use parking_lot::RwLock;

use super::{Cache, Entry, Origin};
use crate::key::Name;

/// How a watch tells which primary an object goes with.
#[derive(Clone, Copy, Debug, PartialEq, Hash)]
pub(crate) enum ShardKey {
    Name,
    Owner,
}

pub(crate) struct Shards {
    count: usize,
    kept: RwLock<BTreeSet<usize>>,
}

impl Shards {
    pub(super) fn new(count: usize) -> Self {
        Self { count, kept: RwLock::default() }
    }

    pub(crate) fn count(&self) -> usize {
        self.count
    }

    /// The key, if there is sharding at all.
    pub(crate) fn by(&self, key: ShardKey) -> Option<ShardKey> {
        (self.count > 1).then_some(key)
    }

    /// An object that names no primary may be anybody's, so every replica keeps it.
    pub(super) fn keeps<S: AsRef<str>>(&self, key: Option<ShardKey>, name: &Name, owner: impl FnOnce() -> S) -> bool {
        let keeps = |primary: &str| self.kept.read().contains(&Name::shard(primary, self.count));
        match key {
            None => true,
            Some(ShardKey::Name) => keeps(name.as_str()),
            Some(ShardKey::Owner) => owner().as_ref().split_once('/').is_none_or(|(_, primary)| keeps(primary)),
        }
    }
}

impl Cache {
    /// Lets go of what belongs to other shards than these. If one is new, sharded watches list again, and cannot be
    /// read until they have.
    pub(crate) fn keep_shards(&self, shards: impl Iterator<Item = usize>) {
        let shards: BTreeSet<_> = shards.collect();
        let before = std::mem::replace(&mut *self.shards.kept.write(), shards.clone());
        if before == shards {
            return;
        }
        for shelf in self.shelves() {
            for watcher in shelf.watchers().iter().filter(|watcher| watcher.filter.shard.is_some()) {
                let keeps = |entry: &Entry| self.shards.keeps(watcher.filter.shard, &entry.name, || &entry.owner);
                let dropped = watcher.state.lock().store.retain(keeps);
                shelf.announce(watcher, dropped, Origin::Coverage);
                if !shards.is_subset(&before) {
                    watcher.fall_behind();
                }
            }
        }
    }
}
