//! A controller at work: its watches, its workers, and which changes to a primary wake it.

use std::sync::{Arc, Weak};

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{Blueprint, Observer, Settings, Tuning, housekeeping::Pins, steps::Logic, turn::Memory};
use crate::{
    Error,
    cache::{Cache, Entry, Filter, LiveScope, Notice, Origin, ShardKey, View, ViewSpec, json, spawn},
    context::{FAR, Inputs, Shared, WakeWhen},
    key::Name,
    owned::{FORGET, Identity, Installation, Ledger, PAUSED, SKIP_CLEANUP, Writer},
    schedule::{Backoff, Cause, Gate, Schedule, Why},
    sources::SourceHealth,
};

/// What all controllers of an operator share.
#[derive(Clone)]
pub(crate) struct Surroundings {
    pub(crate) cache: Arc<Cache>,
    pub(crate) installation: Installation,
    pub(crate) ledger: Arc<Ledger>,
    pub(crate) gate: Arc<Gate>,
    pub(crate) scope: Arc<LiveScope>,
    pub(crate) shared: Arc<Shared>,
    /// From flags, which overrule the code.
    pub(crate) tuning: Tuning,
    pub(crate) observer: Option<Arc<dyn Observer>>,
}

pub(crate) struct Running {
    pub(crate) name: Arc<str>,
    pub(crate) settings: Settings,
    pub(crate) schedule: Arc<Schedule>,
    pub(crate) inputs: Arc<Inputs>,
    /// `None` for a global reconciler.
    pub(crate) primaries: Option<Arc<View>>,
    /// Whether its watches have synced or failed, so that passes run.
    pub(crate) started: watch::Sender<bool>,
    pub(super) around: Surroundings,
    pub(super) logic: Arc<dyn Logic>,
    pub(super) tuning: Tuning,
    pub(super) backoff: Backoff,
    pub(super) memories: Mutex<HashMap<Name, Memory>>,
    /// The primaries that are out of scope and may hold our finalizer.
    pub(super) strays: Mutex<Option<Arc<View>>>,
    pub(super) pins: Arc<Pins>,
    /// The last states of deleted primaries, until `on_deleted` has heard of them.
    pub(super) deleted: Mutex<HashMap<Name, Vec<Arc<Entry>>>>,
    /// The UIDs that were seen with the `orphan` finalizer, which the collector takes off within milliseconds.
    pub(super) orphaning: Mutex<HashMap<Name, Box<str>>>,
    pub(super) stop: CancellationToken,
    workers: TaskTracker,
}

impl Running {
    /// Opens its views. They fill once the cache runs.
    pub(crate) fn open(blueprint: Blueprint, around: &Surroundings) -> Result<Arc<Self>, Error> {
        let Blueprint { settings, logic } = blueprint;
        let (cache, tuning) = (&around.cache, around.tuning.or(settings.tuning));
        let schedule = Schedule::new(settings.rate_limit, cache.metrics.of_controller(settings.name()));
        let (scope, pins) = (LiveScope::of(cache, &settings.scope, Some(&around.scope))?, Pins::new(cache));
        let has_namespace =
            settings.primary.as_ref().is_some_and(|primary| primary.kind.namespaced && !primary.kind.plural.is_empty());
        let mut inputs = Inputs {
            cache: cache.clone(),
            schedule: schedule.clone(),
            identity: Arc::new(Identity::new(
                around.installation.clone(),
                settings.names.clone(),
                &settings.former_finalizers,
            )),
            operator_scope: around.scope.clone(),
            scopes: [scope.clone(), pins.scope.clone()],
            home: (!has_namespace).then(|| LiveScope::fixed(cache, [cache.namespace.as_str()])),
            declared: Vec::new(),
            opened: Mutex::default(),
            changed: Arc::default(),
        };
        settings.declared.iter().try_for_each(|declared| inputs.declare(declared.clone()))?;
        let this = Arc::new(std::sync::OnceLock::<Weak<Self>>::new());
        let primaries = settings.primary.as_ref().map(|primary| {
            let spec = ViewSpec {
                kind: primary.kind.clone(),
                filter: Filter { shard: cache.shards.by(ShardKey::Name), ..primary.filter.clone() },
                scopes: vec![scope],
                optional: primary.optional,
            };
            let (this, filter) = (this.clone(), primary.wake_when.clone());
            // Until `this` is set nothing is lost: a controller begins by waking every primary.
            cache.open(spec, move |notice| {
                _ = this.get().and_then(Weak::upgrade).map(|this| this.notice(notice, filter.as_ref()))
            })
        });
        let first = tuning.first_retry.unwrap_or(std::time::Duration::from_millis(200)).min(FAR);
        let longest = tuning.longest_retry.unwrap_or(std::time::Duration::from_mins(5)).min(FAR);
        let (started, memories, strays, deleted, orphaning, stop, workers) = Default::default();
        let running = Arc::new(Self {
            name: settings.name().into(),
            primaries: primaries.transpose()?,
            inputs: Arc::new(inputs),
            around: around.clone(),
            backoff: Backoff { first, longest },
            settings,
            schedule,
            started,
            logic,
            tuning,
            memories,
            strays,
            pins,
            deleted,
            orphaning,
            stop,
            workers,
        });
        this.get_or_init(|| Arc::downgrade(&running));
        Ok(running)
    }

    pub(crate) fn start(self: &Arc<Self>) {
        let this = self.clone();
        spawn(&self.stop, async move {
            let _sources: Vec<_> = this.settings.sources.iter().map(|source| source.connect(&this.schedule)).collect();
            tokio::join!(this.keep_house(), this.schedule.keep_time());
        });
    }

    pub(super) fn start_workers(self: &Arc<Self>) {
        let workers = if self.primaries.is_some() { self.tuning.concurrency.unwrap_or(16).clamp(1, 4096) } else { 1 };
        self.schedule.metrics.workers.set(workers as i64);
        for this in std::iter::repeat_n(self.clone(), workers) {
            self.workers.spawn(async move {
                while let Some(turn) = this.stop.run_until_cancelled(this.schedule.next()).await {
                    this.turn(turn).await;
                    // A pass that sends no request never waits, and a backlog of them would keep the sockets unread.
                    tokio::task::yield_now().await;
                }
            });
        }
    }

    /// Starts no more passes, and waits for those that run.
    pub(crate) async fn stop(&self) {
        self.stop.cancel();
        self.workers.close();
        self.workers.wait().await;
        self.memories.lock().clear();
        *self.strays.lock() = None;
    }

    /// Whether it has started, and has no pass due or running.
    pub(crate) fn is_idle(&self) -> bool {
        // The workers start once the queue has been filled.
        self.schedule.metrics.workers.get() > 0 && matches!(self.schedule.load(), (0, 0, _))
    }

    pub(crate) fn sources(&self) -> Vec<SourceHealth> {
        self.settings.sources.iter().filter_map(|source| source.health()).chain(self.logic.health()).collect()
    }

    /// Whether a primary is being deleted and held by a finalizer of ours.
    pub(super) fn awaits_us(&self, entry: &Entry) -> bool {
        entry.deleting && entry.finalizers().any(|finalizer| self.inputs.identity.is_finalizer(finalizer))
    }

    pub(super) fn note_orphaning(&self, old: Option<&Arc<Entry>>, new: Option<&Arc<Entry>>) {
        match (old, new) {
            (_, Some(new)) if new.deleting && new.finalizers().any(|finalizer| finalizer == "orphan") => {
                self.orphaning.lock().insert(new.name.clone(), new.uid.clone());
            }
            (Some(old), None) if old.deleting => _ = self.orphaning.lock().remove(&old.name),
            _ => {}
        }
    }

    fn notice(&self, notice: Notice<'_>, filter: Option<&WakeWhen>) {
        let Notice::Changed { old, new, origin, .. } = notice else { return self.inputs.changed.notify_one() };
        let (Some(primaries), Some(entry)) = (&self.primaries, new.or(old)) else { return };
        self.note_orphaning(old, new);
        let replaced = old.filter(|old| origin == Origin::Live && new.is_none_or(|new| new.uid != old.uid));
        if let Some(old) =
            replaced.filter(|old| self.settings.hears_deletions && self.around.gate.permit(&old.name).is_some())
        {
            self.deleted.lock().entry(old.name.clone()).or_default().push(old.clone());
        }
        match (origin, old, new) {
            // They are all woken when it starts.
            (Origin::Coverage, ..) if !*self.started.borrow() => {}
            (Origin::Coverage, ..) => self.wake_at_start(entry),
            (_, Some(old), Some(new)) if !is_news(old, new, filter, &self.inputs.identity) => {}
            _ => self.schedule.wake(
                &entry.name,
                Cause { state: new.map_or(0, |new| Writer::state_of(primaries.kind(), new)), ..Why::Primary.into() },
            ),
        }
    }

    pub(super) fn wake_at_start(&self, entry: &Entry) {
        let observed = || json::decode::<i64>(entry.text().object(), &["status", "observedGeneration"]);
        let behind = entry.deleting
            || (self.settings.conditions.is_some() && observed().is_none_or(|observed| observed < entry.generation));
        self.schedule.wake(&entry.name, if behind { Why::Unobserved } else { Why::Start }.into());
    }
}

/// Whether a change to a primary calls for a pass. No filter can hide what steers the SDK itself.
fn is_news(old: &Entry, new: &Entry, filter: Option<&WakeWhen>, identity: &Identity) -> bool {
    if old.uid != new.uid || old.deleting != new.deleting {
        return true;
    }
    let Some(filter) = filter else {
        return new.generation == 0 || (old.generation, old.marks) != (new.generation, new.marks);
    };
    let steering = |entry: &Entry| {
        let text = entry.text();
        let held = entry.finalizers().filter(|finalizer| identity.is_finalizer(finalizer)).count();
        ([PAUSED, SKIP_CLEANUP, FORGET].map(|key| text.annotation(key)), held)
    };
    (old.marks != new.marks && steering(old) != steering(new)) || filter(old, new)
}
