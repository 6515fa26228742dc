//! One kind that a controller reads or owns: its view, how its changes are routed to primaries, and reads of it that
//! need no pass.

use std::{cell::OnceCell, collections::VecDeque, sync::Arc};

use parking_lot::Mutex;
use serde::de::DeserializeOwned;

use super::{Declared, Role, query::Terms, watch::WakeWhen};
use crate::{
    Error, ErrorKind,
    cache::{Decoded, Entry, Index, Listing, Notice, Origin, View},
    key::{KindId, Name, token},
    owned::{Identity, Writer},
    schedule::{Cause, Schedule, Why},
};

/// How many objects read by name stay decoded, for the theme that a thousand pages share.
const RECENT: usize = 16;

pub(crate) struct Input {
    pub(crate) topics: Topics,
    pub(crate) declared: Declared,
    pub(crate) view: Arc<View>,
    pub(super) recent: Mutex<VecDeque<Arc<Decoded>>>,
}

/// The topics of one input.
#[derive(Clone, Copy)]
pub(crate) struct Topics(pub(super) u64);

impl Topics {
    pub(super) fn name(self, name: &Name) -> u64 {
        token((self.0, name))
    }

    /// Of the objects under an index key, or with `None` of all, in one namespace or with the empty name in any.
    pub(super) fn list(self, key: Option<u64>, namespace: &str) -> u64 {
        token((self.0, key, namespace))
    }

    /// Of whether, and where, it can be read.
    pub(crate) fn state(self) -> u64 {
        self.0
    }
}

/// The part of the cache that answers a query.
pub(crate) struct Route {
    index: Option<Index>,
    pub(super) keys: Vec<u64>,
}

impl Input {
    pub(crate) fn kind(&self) -> &KindId {
        self.view.kind()
    }

    /// Whether an error only says that a kind which need not be installed is not.
    pub(crate) fn excuses(&self, error: &Error) -> bool {
        self.declared.optional && error.kind() == ErrorKind::NoSuchKind
    }

    pub(crate) fn get(&self, name: &Name) -> Result<Option<Arc<Entry>>, Error> {
        let entry = self.view.get(name)?;
        entry.as_deref().map(|entry| self.view.whole(entry)).transpose()?;
        Ok(entry)
    }

    pub(crate) fn route(&self, terms: &Terms) -> Result<Route, Error> {
        terms.mistake.clone().map_or(Ok(()), Err)?;
        if let Some((name, key)) = &terms.index {
            let unknown =
                || Error::config(format_args!("{} has no index {name:?}: declare it with `Watch::index`", self.kind()));
            let (_, keys_of) = self.declared.indexes.iter().find(|(known, _)| known == name).ok_or_else(unknown)?;
            let index = Index::User(token((self.topics.0, name)), Arc::downgrade(keys_of));
            // An object that could not be indexed might belong here, so it is listed, to be reported.
            return Ok(Route { keys: vec![index.topic(Some(key)), index.topic(None)], index: Some(index) });
        }
        // Of labels such as `name=nginx,instance=shop`, the last tends to tell objects apart.
        let anchor = terms.labels.equalities().last().map(|(key, value)| (Index::Label(key.into()), value));
        Ok(Route {
            keys: anchor.iter().map(|(index, value)| index.topic(Some(value))).collect(),
            index: anchor.map(|(index, _)| index),
        })
    }

    pub(crate) fn list(&self, namespace: &str, terms: &Terms, route: &Route) -> Result<Listing, Error> {
        let mut listing = self.view.list(namespace, route.index.as_ref().map(|index| (index, &route.keys[..])))?;
        listing.entries.retain(|entry| entry.matches(&terms.labels));
        // Every missing body is asked for before the first is missed, so that they come in one batch.
        listing.entries.iter().map(|entry| self.view.whole(entry)).fold(Ok(()), Result::and)?;
        Ok(listing)
    }

    pub(crate) fn decode<K: DeserializeOwned + Send + Sync + 'static>(
        &self,
        entry: &Entry,
    ) -> Result<(Arc<K>, Arc<Decoded>), Error> {
        self.view.shelf.decode(entry)
    }

    pub(super) fn keep_recent(&self, decoded: &Arc<Decoded>) {
        let mut recent = self.recent.lock();
        if !recent.iter().any(|known| Arc::ptr_eq(known, decoded)) {
            recent.truncate(RECENT - 1);
            recent.push_front(decoded.clone());
        }
    }
}

/// Turns one input's changes into wake-ups.
pub(super) struct Router {
    pub(super) topics: Topics,
    pub(super) kind: KindId,
    pub(super) label: Arc<str>,
    pub(super) role: Role,
    pub(super) wake_when: Option<WakeWhen>,
    pub(super) schedule: Arc<Schedule>,
    pub(super) identity: Arc<Identity>,
}

impl Router {
    pub(super) fn notice(&self, notice: Notice<'_>) {
        let Notice::Changed { old, new, topics, origin } = notice else {
            return self.schedule.route(self.topics.state(), |_, _| Some(Why::Cache.into()));
        };
        let Some(name) = new.or(old).map(|entry| &entry.name) else { return };
        let worth = OnceCell::new();
        let cause = |why| {
            let update = old.zip(new).filter(|(old, new)| old.uid == new.uid);
            let worth = worth.get_or_init(|| {
                update.zip(self.wake_when.as_ref()).is_none_or(|((old, new), filter)| filter(old, new))
            });
            let state = new.map_or(0, |new| Writer::state_of(&self.kind, new));
            worth.then(|| Cause { why, subject: Some((self.label.clone(), name.clone())), state })
        };
        match (self.role, origin) {
            (Role::Owned, Origin::Live) => {
                let before = old.filter(|old| new.is_none_or(|new| new.owner != old.owner));
                for primary in before.into_iter().chain(new).filter_map(|entry| self.identity.primary_of(&entry.owner))
                {
                    cause(Why::Owned).into_iter().for_each(|cause| self.schedule.wake(&primary, cause));
                }
            }
            // Also when coverage ends: the watch that takes over will not tell of what is deleted before its list.
            (Role::Owned, Origin::Coverage) => {
                new.or(old)
                    .and_then(|entry| self.identity.primary_of(&entry.owner))
                    .inspect(|primary| self.schedule.wake(primary, Why::Start.into()));
            }
            (Role::Read, _) if self.schedule.has_readers() => {
                let keys = topics.iter().copied().map(Some).chain([None]);
                let places =
                    || Some(name.namespace()).filter(|namespace| !namespace.is_empty()).into_iter().chain([""]);
                let lists = keys.flat_map(|key| places().map(move |namespace| self.topics.list(key, namespace)));
                for topic in lists.chain([self.topics.name(name)]) {
                    self.schedule.route(topic, |_, interest| {
                        let matches = interest
                            .selector
                            .as_ref()
                            .is_none_or(|selector| old.iter().chain(&new).any(|entry| entry.matches(selector)));
                        matches.then(|| cause(interest.why))?
                    });
                }
            }
            (Role::Read, _) => {}
        }
    }
}
