//! A cache with no cluster behind it, for unit tests: one store for each kind, which takes each write as it comes.

use std::sync::Arc;

use serde_json::Value;
use tokio_util::sync::CancellationToken;

use super::{Cache, Filter, Shelf, View, shelf::Answer, watcher::Watcher};
use crate::{
    Error, ErrorKind,
    cluster::{Cluster, Request, Verb},
    key::Name,
    metrics::Metrics,
};

impl Cache {
    pub(crate) fn offline() -> Arc<Self> {
        let metrics = Arc::new(Metrics::default());
        let clusters = [(String::new(), Arc::new(Cluster::offline(metrics.clone())))].into_iter().collect();
        Self::new(clusters, "default".into(), metrics, 1, CancellationToken::new())
    }
}

impl Watcher {
    pub(super) fn offline() -> Arc<Self> {
        let watcher = Self::new("".into(), Filter::default(), CancellationToken::new());
        watcher.state.lock().synced = true;
        watcher
    }
}

impl View {
    /// Serves each of its namespaces from the kind's one store.
    pub(crate) fn settle_offline(&self) {
        let (namespaces, watchers) = (self.wanted_namespaces().unwrap_or_default(), self.shelf.watchers());
        self.attach(namespaces.into_iter().zip(watchers.into_iter().cycle()).collect());
    }
}

impl Shelf {
    pub(super) fn pretend(&self, name: &Name, request: &Request<'_>) -> Result<Answer, Error> {
        let current = self.watchers_of(name).iter().find_map(|watcher| watcher.state.lock().store.get(name).cloned());
        let body: Value = serde_json::from_slice(&request.body).unwrap_or_default();
        let object = match (request.verb, current.map(|current| current.value(self.kind())).transpose()?) {
            (Verb::Apply | Verb::Create, None) => body,
            (Verb::Apply, Some(_)) if body["metadata"].get("uid").is_none() => {
                return Err(Error::new(ErrorKind::Conflict, "it exists"));
            }
            (Verb::Apply, Some(current)) => {
                let mut object = body;
                object["status"] = current["status"].clone();
                object
            }
            (_, None) => {
                return Err(Error::new(ErrorKind::NotFound, format_args!("{} {name} was not given", self.kind())));
            }
            (Verb::Merge, Some(mut current)) => {
                json_patch::merge(&mut current, &body);
                current
            }
            (_, Some(current)) => current,
        };
        Ok(Answer { entry: self.give(name, object)?, gone: false })
    }

    /// Stores an object with what a server would have added to it.
    pub(crate) fn give(&self, name: &Name, mut object: Value) -> Result<Arc<super::Entry>, Error> {
        let metadata = &mut object["metadata"];
        metadata["namespace"] = Some(name.namespace()).filter(|namespace| !namespace.is_empty()).into();
        metadata["resourceVersion"] = Value::Null;
        if metadata["uid"].is_null() {
            metadata["uid"] = format!("{:032x}", fastrand::u128(..)).into();
        }
        metadata.as_object_mut().into_iter().for_each(|metadata| metadata.retain(|_, value| !value.is_null()));
        self.imagine(&object)
    }
}
