//! What an operator counts. Names and labels are controller-runtime's wherever the meaning is the same, so that its
//! dashboards work. No label names an object.

use prometheus_client::{
    metrics::{
        counter::Counter,
        family::Family,
        gauge::Gauge,
        histogram::{Histogram, exponential_buckets},
    },
    registry::Registry,
};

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
    pub(crate) active: Gauge,
    pub(crate) depth: Gauge,
    pub(crate) adds: Counter,
    pub(crate) retries: Counter,
    pub(crate) queue_time: Histogram,
    pub(crate) work_time: Histogram,
    pub(crate) skipped: Counter,
    pub(crate) pruned: Counter,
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
