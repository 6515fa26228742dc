//! Who read what. A query is registered under a topic before it is answered, and a change is routed by its few topics,
//! so that it costs only as much as there are primaries interested in it.

use std::{any::Any, collections::BTreeMap, sync::Arc};

use foldhash::HashMap;

use super::{Cause, Schedule, Why};
use crate::{
    key::{Name, token},
    selector::Selector,
};

/// What a primary wants to hear of under a topic.
#[derive(Clone)]
pub(crate) struct Interest {
    pub(crate) why: Why,
    /// Narrows the topic to objects that match, before or after the change.
    pub(crate) selector: Option<Arc<Selector>>,
}

/// By topic, primary and query.
pub(super) type Readers = BTreeMap<(u64, Name, u64), Interest>;

struct Registration {
    schedule: Arc<Schedule>,
    key: (u64, Name, u64),
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.schedule.readers.lock().remove(&self.key);
    }
}

impl Schedule {
    /// Wakes the primaries registered under a topic, for which `cause` gives one.
    pub(crate) fn route(&self, topic: u64, mut cause: impl FnMut(&Name, &Interest) -> Option<Cause>) {
        let readers = self.readers.lock();
        let interested = readers.range((topic, Name::least(), 0)..).take_while(|((found, ..), _)| *found == topic);
        let interested: Vec<_> = interested.map(|((_, name, _), interest)| (name.clone(), interest.clone())).collect();
        drop(readers);
        for (name, interest) in &interested {
            cause(name, interest).into_iter().for_each(|cause| self.wake(name, cause));
        }
    }

    pub(crate) fn has_readers(&self) -> bool {
        !self.readers.lock().is_empty()
    }
}

/// What one primary keeps alive by using it: queries, run-time watches, polls. Each lasts for as long as the last
/// successful pass or the latest attempt used it.
#[derive(Default)]
pub(crate) struct Reads(HashMap<u64, Held>);

struct Held {
    guard: Box<dyn Any + Send>,
    by_last_success: bool,
    by_this_pass: bool,
}

impl Reads {
    /// Keeps the value under `id`, making it if there is none.
    pub(crate) fn hold<T: Any + Send>(&mut self, id: u64, make: impl FnOnce() -> T) -> Option<&mut T> {
        let held = self.0.entry(id).or_insert_with(|| Held {
            guard: Box::new(make()),
            by_last_success: false,
            by_this_pass: false,
        });
        held.by_this_pass = true;
        held.guard.downcast_mut()
    }

    pub(crate) fn holds(&self, id: u64) -> bool {
        self.0.contains_key(&id)
    }

    pub(crate) fn register(&mut self, schedule: &Arc<Schedule>, primary: &Name, topic: u64, interest: Interest) {
        let query = token((topic, &interest.selector));
        self.hold(query, || {
            let key = (topic, primary.clone(), query);
            schedule.readers.lock().insert(key.clone(), interest);
            Registration { schedule: schedule.clone(), key }
        });
    }

    /// Ends a pass. One that was cut short by an answer still on its way lets go of nothing, or two slow answers could
    /// take turns for ever.
    pub(crate) fn end(&mut self, succeeded: bool, cut_short: bool) {
        self.0.retain(|_, held| {
            let used = std::mem::take(&mut held.by_this_pass);
            if succeeded {
                held.by_last_success = used;
            }
            used || held.by_last_success || cut_short
        });
    }
}
