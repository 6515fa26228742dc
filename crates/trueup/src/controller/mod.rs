//! [`Reconciler`], the user's logic, and [`Controller`], all its wiring; and what runs the two.

mod builder;
mod conditions;
mod former;
mod housekeeping;
mod report;
mod running;
mod steps;
mod turn;

use std::{sync::Arc, time::Duration};

use k8s_openapi::api::rbac::v1::PolicyRule;

pub use self::builder::Controller;
pub(crate) use self::{
    report::{Observer, PassReport},
    running::{Running, Surroundings},
};
use crate::{Context, Error, Result, Scope, context::Declared, key::KindId, schedule::RateLimit, sources::AnySource};

/// The logic of one controller. All wiring is on its [`Controller`].
pub trait Reconciler: Send + Sync + 'static {
    /// What it reconciles: a Kubernetes object, or `()` for a [global reconciler](Controller::singleton).
    type Primary: Send + Sync + 'static;

    /// One pass for one primary. It runs after the dependents, whatever became of them, and never for a primary that
    /// is being deleted. Default: nothing, for a controller that its dependents say all about.
    fn reconcile(
        &self,
        primary: &Self::Primary,
        cx: &Context<Self::Primary>,
    ) -> impl Future<Output = Result<()>> + Send {
        _ = (primary, cx);
        std::future::ready(Ok(()))
    }
}

/// The settings that flags can override. `None` leaves one to the code, or to its default.
#[derive(Clone, Copy, Default)]
pub(crate) struct Tuning {
    pub(crate) concurrency: Option<usize>,
    pub(crate) first_retry: Option<Duration>,
    pub(crate) longest_retry: Option<Duration>,
    pub(crate) resync: Option<Duration>,
}

impl Tuning {
    fn or(self, other: Self) -> Self {
        Self {
            concurrency: self.concurrency.or(other.concurrency),
            first_retry: self.first_retry.or(other.first_retry),
            longest_retry: self.longest_retry.or(other.longest_retry),
            resync: self.resync.or(other.resync),
        }
    }
}

/// All of a controller that does not depend on its types.
pub(crate) struct Settings {
    /// Its name, then its former ones.
    pub(crate) names: Vec<String>,
    pub(crate) former_finalizers: Vec<String>,
    /// `None` for a global reconciler.
    pub(crate) primary: Option<Declared>,
    pub(crate) scope: Scope,
    pub(crate) declared: Vec<Declared>,
    pub(crate) formerly_owned: Vec<KindId>,
    pub(crate) rules: Vec<PolicyRule>,
    pub(crate) sources: Vec<Box<dyn AnySource>>,
    pub(crate) conditions: Option<conditions::Shape>,
    pub(crate) tuning: Tuning,
    pub(crate) rate_limit: Option<RateLimit>,
    pub(crate) max_attempts: Option<u32>,
    pub(crate) timeout: Duration,
    pub(crate) adopt: bool,
    pub(crate) ordered_teardown: bool,
    pub(crate) has_cleanup: bool,
    pub(crate) hears_deletions: bool,
    /// It has external dependents or Jobs that run once, or dependents that are not known before a pass.
    pub(crate) keeps_records: bool,
    pub(crate) mistake: Option<Error>,
}

/// A controller, checked and ready to run.
pub(crate) struct Blueprint {
    pub(crate) settings: Settings,
    logic: Arc<dyn steps::Logic>,
}

impl Settings {
    pub(crate) fn name(&self) -> &str {
        self.names.first().map_or("", String::as_str)
    }
}
