//! The state of an operator's controllers, watches and sources, as the probes and the inspection page show it.

use std::{sync::Arc, time::Duration};

use serde::Serialize;

use super::Handle;
use crate::{
    Error, ErrorKind,
    cache::{Cache, LiveScope, WatchHealth},
    controller::Running,
};

#[derive(Serialize)]
pub(super) struct Health {
    pub(super) installation: String,
    /// Every controller has started; with webhooks, they can answer.
    pub(super) ready: bool,
    /// Some watch or source is failing.
    pub(super) degraded: bool,
    pub(super) leader: bool,
    pub(super) controllers: Vec<ControllerState>,
    pub(super) watches: Vec<WatchState>,
}

#[derive(Serialize)]
pub(super) struct ControllerState {
    pub(super) name: Arc<str>,
    pub(super) started: bool,
    pub(super) queued: usize,
    pub(super) running: usize,
    /// How many primaries wait for a timer.
    pub(super) scheduled: usize,
    pub(super) sources: Vec<SourceState>,
}

#[derive(Serialize)]
pub(super) struct SourceState {
    pub(super) name: Arc<str>,
    pub(super) polls: usize,
    pub(super) failing: usize,
    pub(super) error: Option<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct WatchState {
    pub(super) kind: String,
    pub(super) api_version: String,
    /// Empty for the whole cluster.
    pub(super) namespace: Arc<str>,
    pub(super) selector: String,
    pub(super) state: &'static str,
    pub(super) error: Option<String>,
    pub(super) silent_seconds: u64,
    pub(super) objects: usize,
    pub(super) bytes: usize,
}

/// A watch's error, unless it is only that an optional kind is not installed.
pub(super) fn fault(watch: &WatchHealth) -> Option<&Error> {
    watch.error.as_ref().filter(|error| !(watch.optional && error.kind() == ErrorKind::NoSuchKind))
}

/// Waits until a scope's namespaces are known. A running operator would wait for ever; a command must end.
pub(super) async fn scope_known(cache: &Cache, scope: &LiveScope) -> Result<(), Error> {
    while !scope.is_known() {
        let is_its_input = |watch: &WatchHealth| watch.kind.is("", "Namespace") || watch.kind.is("", "ConfigMap");
        cache.watches().into_iter().filter(is_its_input).find_map(|watch| watch.error).map_or(Ok(()), Err)?;
        tokio::time::sleep(GLANCE).await;
    }
    Ok(())
}

/// How often a command looks whether the cache or the queues have got where it needs them.
pub(super) const GLANCE: Duration = Duration::from_millis(10);

impl Health {
    pub(super) fn of(handle: &Handle) -> Self {
        let running = handle.0.controllers.lock().clone();
        let controllers: Vec<_> = running.iter().map(|running| ControllerState::of(running)).collect();
        let mut watches: Vec<_> = handle.0.around.cache.watches().iter().map(WatchState::of).collect();
        watches.sort_by_cached_key(|watch| (watch.error.is_none(), watch.kind.clone(), watch.namespace.clone()));
        let ready = controllers.iter().all(|controller| controller.started);
        #[cfg(feature = "webhooks")]
        let ready = handle.0.webhooks.as_ref().map_or(ready, |webhooks| webhooks.is_ready(ready));
        Self {
            installation: handle.0.around.installation.name.clone(),
            ready,
            degraded: watches.iter().any(|watch| watch.error.is_some())
                || controllers.iter().flat_map(|controller| &controller.sources).any(|source| source.failing > 0),
            leader: handle.is_leader(),
            controllers,
            watches,
        }
    }
}

impl ControllerState {
    fn of(controller: &Running) -> Self {
        let (queued, running, scheduled) = controller.schedule.load();
        let sources = controller.sources().into_iter().map(|source| SourceState {
            name: source.name,
            polls: source.polls,
            failing: source.failing,
            error: source.error.map(|error| error.to_string()),
        });
        let (name, started) = (controller.name.clone(), *controller.started.borrow());
        Self { name, started, queued, running, scheduled, sources: sources.collect() }
    }
}

impl WatchState {
    fn of(watch: &WatchHealth) -> Self {
        let (fault, selectors) = (fault(watch), [watch.filter.labels.to_string(), watch.filter.fields.clone()]);
        Self {
            kind: watch.kind.to_string(),
            api_version: watch.kind.api_version(),
            namespace: watch.namespace.clone(),
            selector: selectors.join(",").trim_matches(',').into(),
            state: match (fault, &watch.error) {
                (Some(_), _) => "failing",
                (None, Some(_)) => "absent",
                (None, None) if watch.synced => "synced",
                (None, None) => "syncing",
            },
            error: fault.map(ToString::to_string),
            silent_seconds: watch.silent_for.as_secs(),
            objects: watch.objects,
            bytes: watch.bytes,
        }
    }
}
