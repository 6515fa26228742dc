//! What an operator counts. Names and labels are controller-runtime's wherever the meaning is the same, so that its
//! dashboards work. No label names an object.

use std::{sync::atomic::AtomicU64, time::Duration};

use parking_lot::Mutex;
use prometheus_client::{
    metrics::{
        counter::{ConstCounter, Counter},
        family::Family,
        gauge::{ConstGauge, Gauge},
        histogram::{Histogram, exponential_buckets},
    },
    registry::Registry,
};
use tokio::time::Instant;

use crate::key::KindId;

type Labels = Vec<(&'static str, String)>;
type Timings = Family<Labels, Histogram, fn() -> Histogram>;

fn timings() -> Timings {
    Family::new_with_constructor(|| Histogram::new(exponential_buckets(0.001, 2.0, 18)))
}

macro_rules! families {
    ($($field:ident: $type:ty = $new:expr, $name:literal, $help:literal;)*) => {
        pub(crate) struct Metrics { $(pub(crate) $field: $type,)* }

        impl Default for Metrics {
            fn default() -> Self {
                Self { $($field: $new,)* }
            }
        }

        impl Metrics {
            pub(crate) fn register(&self, registry: &mut Registry) {
                $(registry.register($name, $help, self.$field.clone());)*
            }
        }
    };
}

type Counters = Family<Labels, Counter>;
type Gauges = Family<Labels, Gauge>;
type Readings = Family<Labels, Gauge<f64, AtomicU64>>;

families! {
    passes: Counters = Family::default(), "controller_runtime_reconcile", "Passes, by controller and result";
    errors: Counters = Family::default(), "controller_runtime_reconcile_errors", "Passes that failed";
    terminal: Counters = Family::default(), "controller_runtime_terminal_reconcile_errors", "Passes that failed for good";
    panics: Counters = Family::default(), "controller_runtime_reconcile_panics", "Passes that panicked";
    timeouts: Counters = Family::default(), "controller_runtime_reconcile_timeouts", "Passes that ran out of time";
    pass_time: Timings = timings(), "controller_runtime_reconcile_time_seconds", "How long a pass takes";
    workers: Gauges = Family::default(), "controller_runtime_max_concurrent_reconciles", "Passes allowed at a time";
    active: Gauges = Family::default(), "controller_runtime_active_workers", "Passes running now";
    depth: Gauges = Family::default(), "workqueue_depth", "Primaries waiting for a free worker";
    adds: Counters = Family::default(), "workqueue_adds", "Primaries that entered the queue";
    retries: Counters = Family::default(), "workqueue_retries", "Retries scheduled";
    queue_time: Timings = timings(), "workqueue_queue_duration_seconds", "How long a primary waits in the queue";
    work_time: Timings = timings(), "workqueue_work_duration_seconds", "How long a worker spends on a primary";
    requests: Counters = Family::default(), "rest_client_requests", "Requests, by status code, method and host";
    leader: Gauges = Family::default(), "leader_election_master_status", "1 while this replica holds the Lease";
    skipped: Counters = Family::default(), "trueup_writes_skipped", "Writes not sent, as nothing had changed";
    pruned: Counters = Family::default(), "trueup_objects_pruned", "Objects deleted, as nothing declares them";
    decodes: Counters = Family::default(), "trueup_cache_decodes", "Cached objects decoded, by kind";
}

/// Whether a name is in the families of the SDK's own metrics.
pub(crate) fn is_reserved(name: &str) -> bool {
    ["controller_runtime_", "workqueue_", "rest_client_", "leader_election_", "process_", "trueup_"]
        .iter()
        .any(|prefix| name.starts_with(prefix))
}

/// One watch at the time of a scrape.
pub(crate) struct WatchSample {
    pub(crate) kind: KindId,
    /// Its kind is optional and not installed, so it has nothing to hear.
    pub(crate) absent: bool,
    pub(crate) failing: bool,
    pub(crate) silent_for: Duration,
    pub(crate) objects: usize,
    pub(crate) bytes: usize,
}

/// The cache's gauges, summed by kind, so that the number of series does not grow with that of namespaces.
pub(crate) fn of_watches(watches: &[WatchSample]) -> Registry {
    let mut registry = Registry::default();
    let mut gauge = |name: &str, help: &str, fold: fn(f64, &WatchSample) -> f64| {
        let family = Readings::default();
        for watch in watches.iter().filter(|watch| !watch.absent) {
            let labels = vec![("group", watch.kind.group.to_string()), ("kind", watch.kind.to_string())];
            let series = family.get_or_create_owned(&labels);
            series.set(fold(series.get(), watch));
        }
        registry.register(name, help, family);
    };
    gauge("trueup_cache_objects", "Objects in the cache", |sum, watch| sum + watch.objects as f64);
    gauge("trueup_cache_bytes", "What the cached objects take up", |sum, watch| sum + watch.bytes as f64);
    gauge("trueup_watches", "Watches", |sum, _| sum + 1.0);
    gauge("trueup_watches_failing", "Watches whose last attempt failed", |sum, watch| sum + f64::from(watch.failing));
    gauge("trueup_watch_silence_seconds", "The longest time since a watch heard from the server", |longest, watch| {
        longest.max(watch.silent_for.as_secs_f64())
    });
    registry
}

/// How long each controller's running passes have taken so far, which shows one that is stuck.
pub(crate) fn of_running_passes<'a>(controllers: impl Iterator<Item = (&'a str, &'a ControllerMetrics)>) -> Registry {
    let (total, longest) = (Readings::default(), Readings::default());
    for (name, metrics) in controllers {
        let labels = vec![("controller", name.to_owned()), ("name", name.to_owned())];
        let ages: Vec<_> = metrics.began.lock().iter().map(|began| began.elapsed()).collect();
        total.get_or_create(&labels).set(ages.iter().sum::<Duration>().as_secs_f64());
        longest.get_or_create(&labels).set(ages.into_iter().max().unwrap_or_default().as_secs_f64());
    }
    let mut registry = Registry::default();
    registry.register("workqueue_unfinished_work_seconds", "The time that all running passes have taken", total);
    registry.register("workqueue_longest_running_processor_seconds", "The age of the oldest running pass", longest);
    registry
}

/// The process's CPU time and memory, where the system has Linux's `/proc`.
pub(crate) fn of_process() -> Registry {
    let read = |file: &str| std::fs::read_to_string(format!("/proc/self/{file}")).unwrap_or_default();
    let (stat, status, mut registry) = (read("stat"), read("status"), Registry::default());
    // The fields after the program's name. User and system time are in hundredths of a second.
    let ticks = stat.rsplit_once(')').and_then(|(_, fields)| {
        fields.split_whitespace().skip(11).take(2).map(|ticks| ticks.parse::<f64>().ok()).sum::<Option<f64>>()
    });
    if let Some(ticks) = ticks {
        registry.register("process_cpu_seconds", "User and system CPU time", ConstCounter::new(ticks / 100.0));
    }
    let resident = status.lines().find_map(|line| line.strip_prefix("VmRSS:")?.split_whitespace().next());
    if let Some(kibibytes) = resident.and_then(|number| number.parse::<i64>().ok()) {
        registry.register("process_resident_memory_bytes", "Resident memory", ConstGauge::new(kibibytes << 10));
    }
    registry
}

/// One controller's own series, looked up once.
pub(crate) struct ControllerMetrics {
    pub(crate) succeeded: Counter,
    pub(crate) requeued: Counter,
    pub(crate) failed: Counter,
    pub(crate) errors: Counter,
    pub(crate) terminal: Counter,
    pub(crate) panics: Counter,
    pub(crate) timeouts: Counter,
    pub(crate) pass_time: Histogram,
    pub(crate) workers: Gauge,
    active: Gauge,
    /// When each running pass began.
    began: Mutex<Vec<Instant>>,
    pub(crate) depth: Gauge,
    pub(crate) adds: Counter,
    pub(crate) retries: Counter,
    pub(crate) queue_time: Histogram,
    pub(crate) work_time: Histogram,
    pub(crate) skipped: Counter,
    pub(crate) pruned: Counter,
}

/// Counts a pass as running until it is dropped.
pub(crate) struct Working<'a>(&'a ControllerMetrics, Instant);

impl ControllerMetrics {
    pub(crate) fn working(&self, since: Instant) -> Working<'_> {
        self.active.inc();
        self.began.lock().push(since);
        Working(self, since)
    }
}

impl Drop for Working<'_> {
    fn drop(&mut self) {
        self.0.active.dec();
        let mut began = self.0.began.lock();
        if let Some(at) = began.iter().position(|began| *began == self.1) {
            began.swap_remove(at);
        }
    }
}

impl Metrics {
    pub(crate) fn of_controller(&self, name: &str) -> ControllerMetrics {
        let own = vec![("controller", name.to_owned())];
        let with = |key, value: &str| vec![("controller", name.to_owned()), (key, value.to_owned())];
        let queue = with("name", name);
        ControllerMetrics {
            succeeded: self.passes.get_or_create_owned(&with("result", "success")),
            requeued: self.passes.get_or_create_owned(&with("result", "requeue_after")),
            failed: self.passes.get_or_create_owned(&with("result", "error")),
            errors: self.errors.get_or_create_owned(&own),
            terminal: self.terminal.get_or_create_owned(&own),
            panics: self.panics.get_or_create_owned(&own),
            timeouts: self.timeouts.get_or_create_owned(&own),
            pass_time: self.pass_time.get_or_create_owned(&own),
            workers: self.workers.get_or_create_owned(&own),
            active: self.active.get_or_create_owned(&own),
            began: Mutex::default(),
            depth: self.depth.get_or_create_owned(&queue),
            adds: self.adds.get_or_create_owned(&queue),
            retries: self.retries.get_or_create_owned(&queue),
            queue_time: self.queue_time.get_or_create_owned(&queue),
            work_time: self.work_time.get_or_create_owned(&queue),
            skipped: self.skipped.get_or_create_owned(&own),
            pruned: self.pruned.get_or_create_owned(&own),
        }
    }
}
