//! The builder on which a controller is wired.

use std::{sync::Arc, time::Duration};

use futures::FutureExt;
use k8s_openapi::api::{core::v1::ServiceAccount, rbac::v1::PolicyRule};
use kube::core::object::HasStatus;
use schemars::JsonSchema;

use super::{
    Blueprint, Reconciler, Settings,
    conditions::Shape,
    steps::{Decode, Hooks, Steps},
};
use crate::{
    Context, Dependent, Error, Key, Object, Result, Scope, Source, Trigger, Watch,
    context::{Declared, FAR, Role},
    dependents::{Graph, Node},
    key::KindId,
    owned::Identity,
    schedule::RateLimit,
    selector::is_dns_label,
};

/// The wiring of one [`Reconciler`]: its name, the kinds that it reads, owns and patches, its dependents, sources,
/// limits and cleanup. Nothing is watched that is not declared here, and the operator's RBAC rules follow from it.
#[must_use]
pub struct Controller<R: Reconciler> {
    settings: Settings,
    nodes: Vec<Arc<Node<R::Primary>>>,
    hooks: Hooks<R>,
}

mod sealed {
    use crate::{Context, Reconciler, Result};

    /// Says of an async function that its future is `Send`, which `AsyncFn` alone cannot.
    pub trait Cleanup<'a, R: Reconciler>: Fn(&'a R, &'a R::Primary, &'a Context<R::Primary>) -> Self::Future {
        type Future: Future<Output = Result<()>> + Send + 'a;
    }

    impl<'a, R: Reconciler, F, Fut> Cleanup<'a, R> for F
    where
        F: Fn(&'a R, &'a R::Primary, &'a Context<R::Primary>) -> Fut,
        Fut: Future<Output = Result<()>> + Send + 'a,
    {
        type Future = Fut;
    }
}

impl<R: Reconciler<Primary = ()>> Controller<R> {
    /// A global reconciler: one with no primary object and no CRD. It runs once its inputs have synced, and again when
    /// anything that it read changes. Bare names are in the operator's namespace, and its Events are on the ledger.
    pub fn singleton(name: &str, reconciler: R) -> Self {
        Self::with(name, reconciler, None, |_| Ok(Arc::new(())))
    }
}

impl<R: Reconciler<Primary: Object>> Controller<R> {
    /// A controller for every primary in scope. The name is stored in the cluster, and must be unique in the operator:
    /// up to 39 lower-case letters, digits and dashes.
    pub fn new(name: &str, reconciler: R) -> Self
    where
        R::Primary: Object<DynamicType = ()>,
    {
        Self::of(name, Watch::new(), reconciler)
    }

    /// As [`new`](Self::new), for the primaries of a [`Kind`](crate::Kind), or of a [`Watch`] with selectors or a filter.
    pub fn of(name: &str, primaries: impl Into<Watch<R::Primary>>, reconciler: R) -> Self {
        let decode: Decode<R::Primary> = |primary| {
            let primary = primary.ok_or_else(|| Error::config("a controller of objects was run without one"))?;
            Ok(primary.shelf.decode(&primary.entry)?.0)
        };
        Self::with(name, reconciler, Some(primaries.into().declared), decode)
    }

    /// Keeps `Ready`, `Reconciling` and `Stalled` in the status field `conditions`, as `kubectl wait` and Flux read
    /// them, and `observedGeneration` if the status has it. Default: failures and waits are shown as Events.
    pub fn conditions(mut self) -> Self
    where
        R::Primary: HasStatus<Status: JsonSchema>,
    {
        match Shape::of::<<R::Primary as HasStatus>::Status>() {
            Ok(shape) => self.settings.conditions = Some(shape),
            Err(error) => self.settings.mistake = Some(error),
        }
        self
    }

    /// Runs an async function before a primary goes, under a finalizer, and before its dependents are removed. It runs
    /// until it returns `Ok`, so it must bear being repeated; it may wait, update the status and apply objects.
    pub fn cleanup<F>(mut self, cleanup: F) -> Self
    where
        F: AsyncFn(&R, &R::Primary, &Context<R::Primary>) -> Result<()>
            + for<'a> sealed::Cleanup<'a, R>
            + Send
            + Sync
            + 'static,
    {
        self.hooks.cleanup = Some(Box::new(move |reconciler, cx| cleanup(reconciler, &cx.primary, cx).boxed()));
        self.settings.has_cleanup = true;
        self
    }

    /// Puts the finalizer for [`cleanup`](Self::cleanup) only on primaries that need it. Default: on all.
    pub fn cleanup_when(mut self, needed: impl Fn(&R::Primary) -> bool + Send + Sync + 'static) -> Self {
        self.hooks.cleanup_when = Some(Box::new(needed));
        self
    }

    /// Hears of a deleted primary's last state, with no finalizer. Best effort: it is not retried, and a deletion while
    /// the operator is down is missed.
    pub fn on_deleted<F: Future<Output = ()> + Send + 'static>(
        mut self,
        notice: impl Fn(Arc<R::Primary>) -> F + Send + Sync + 'static,
    ) -> Self {
        self.hooks.on_deleted = Some(Box::new(move |primary| notice(primary).boxed()));
        self.settings.hears_deletions = true;
        self
    }

    /// When a primary is deleted, removes its dependents in reverse order, each once those after it are really gone,
    /// Pods and all. Brings a finalizer. Default: the garbage collector removes them all at once.
    pub fn ordered_teardown(mut self) -> Self {
        self.settings.ordered_teardown = true;
        self
    }

    /// Treats a finalizer that an earlier operator put on the primaries as this controller's own, for cleanup.
    pub fn former_finalizer(mut self, name: &str) -> Self {
        self.settings.former_finalizers.push(name.into());
        self
    }
}

impl<R: Reconciler> Controller<R> {
    fn with(name: &str, reconciler: R, primary: Option<Declared>, decode: Decode<R::Primary>) -> Self {
        let (former_finalizers, declared, formerly_owned, rules, sources, tuning) = Default::default();
        let settings = Settings {
            names: vec![name.into()],
            scope: primary.as_ref().and_then(|primary| primary.scopes.first()?.clone()).unwrap_or_else(Scope::operator),
            former_finalizers,
            primary,
            declared,
            formerly_owned,
            rules,
            sources,
            conditions: None,
            tuning,
            rate_limit: None,
            max_attempts: None,
            timeout: Duration::from_mins(5),
            adopt: false,
            ordered_teardown: false,
            has_cleanup: false,
            hears_deletions: false,
            keeps_records: false,
            mistake: None,
        };
        let hooks = Hooks {
            reconciler,
            decode,
            acts_as: None,
            before: None,
            more_dependents: None,
            cleanup: None,
            cleanup_when: None,
            on_deleted: None,
        };
        Self { settings, nodes: Vec::new(), hooks }
    }

    /// Lets passes [`get`](Context::get), [`require`](Context::require) and [`list`](Context::list) a kind.
    pub fn reads<K: Object<DynamicType = ()>>(self) -> Self {
        self.reads_with(Watch::<K>::new())
    }

    /// As [`reads`](Self::reads), for a [`Kind`](crate::Kind) or a [`Watch`] with options.
    pub fn reads_with<K: Object>(mut self, watch: impl Into<Watch<K>>) -> Self {
        watch.into().declared.add_to(&mut self.settings.declared);
        self
    }

    /// Lets passes [`apply`](Context::apply) objects of a kind. A dependent declares its own.
    pub fn owns<K: Object<DynamicType = ()>>(self) -> Self {
        self.owns_with(Watch::<K>::new())
    }

    /// As [`owns`](Self::owns), for a [`Kind`](crate::Kind) or a [`Watch`] with options.
    pub fn owns_with<K: Object>(mut self, watch: impl Into<Watch<K>>) -> Self {
        watch.into().owned().add_to(&mut self.settings.declared);
        self
    }

    /// Lets passes read a kind and [`patch`](Context::patch) objects of it. To read it with options, call
    /// [`reads_with`](Self::reads_with) first.
    pub fn patches<K: Object<DynamicType = ()>>(self) -> Self {
        self.allow(KindId::of::<K>(), |declared| declared.may_patch = true)
    }

    /// Lets passes read a kind and [`delete`](Context::delete) objects of it. To read it with options, call
    /// [`reads_with`](Self::reads_with) first.
    pub fn deletes<K: Object<DynamicType = ()>>(self) -> Self {
        self.allow(KindId::of::<K>(), |declared| declared.may_delete = true)
    }

    fn allow(mut self, kind: KindId, allow: fn(&mut Declared)) -> Self {
        let (declared, identity) = (&mut self.settings.declared, (kind.group.clone(), kind.kind.clone()));
        let is_read = |declared: &Declared| declared.role == Role::Read && declared.kind.is(&identity.0, &identity.1);
        if !declared.iter().any(is_read) {
            declared.push(Declared::new(kind, Role::Read));
        }
        declared.iter_mut().filter(|declared| is_read(declared)).for_each(allow);
        self
    }

    /// Adds a dependent.
    pub fn dependent<K>(mut self, dependent: Dependent<R::Primary, K>) -> Self {
        dependent
            .node
            .declared()
            .cloned()
            .into_iter()
            .for_each(|declared| declared.add_to(&mut self.settings.declared));
        self.settings.keeps_records |= dependent.node.needs_record();
        self.nodes.push(Arc::new(dependent.node));
        self
    }

    /// Adds dependents that are worked out afresh in each pass, so that the graph can be data. Their kinds are watched
    /// for as long as some primary has them; `manifests` cannot know of those, so add [`rule`](Self::rule)s.
    pub fn dependents_from<K>(
        mut self,
        graph: impl Fn(&R::Primary, &Context<R::Primary>) -> Result<Vec<Dependent<R::Primary, K>>> + Send + Sync + 'static,
    ) -> Self {
        let nodes = move |primary: &R::Primary, cx: &Context<R::Primary>| {
            Ok(graph(primary, cx)?.into_iter().map(|dependent| Arc::new(dependent.node)).collect())
        };
        self.hooks.more_dependents = Some(Box::new(nodes));
        self.settings.keeps_records = true;
        self
    }

    /// Checks the primary before any dependent is touched. If it fails or waits, only the status is written.
    pub fn before(
        mut self,
        check: impl Fn(&R::Primary, &Context<R::Primary>) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        self.hooks.before = Some(Box::new(check));
        self
    }

    /// Gives each pass the rights of a ServiceAccount, for primaries whose authors are trusted less than the operator.
    /// Default: the operator's own rights.
    ///
    /// The pass writes, prunes and uses [`Context::client`] as that account. It needs `get` on each object that it
    /// reads or applies and `list` for each list, though they come from shared caches. A kind named at run time is
    /// watched only once such a read is allowed; for a kind to own, that is `get` in the primary's namespace, else the
    /// operator's. A revoked right to read lasts for up to 30 seconds. The primary, its Events and the ledger are
    /// still written as the operator.
    ///
    /// While the account does not exist, passes wait. If it is gone when the primary is deleted, what can no longer be
    /// deleted is left behind and named in an Event, so that a namespace's deletion does not hang.
    pub fn acts_as(mut self, account: impl Fn(&R::Primary) -> Key<ServiceAccount> + Send + Sync + 'static) -> Self {
        self.hooks.acts_as = Some(Box::new(account));
        self.rule(PolicyRule {
            api_groups: Some(vec![String::new()]),
            resources: Some(vec!["serviceaccounts".into()]),
            verbs: vec!["get".into(), "impersonate".into()],
            ..PolicyRule::default()
        })
    }

    /// Lets passes read a source.
    pub fn source<T: PartialEq + Send + Sync + 'static>(mut self, source: &Source<T>) -> Self {
        self.settings.sources.push(Box::new(source.clone()));
        self
    }

    /// Lets a trigger wake this controller's primaries.
    pub fn trigger(mut self, trigger: &Trigger) -> Self {
        self.settings.sources.push(Box::new(trigger.clone()));
        self
    }

    /// The namespaces of its primaries, and of the kinds that it reads and owns. Default: the operator's scope.
    pub fn scope(mut self, scope: Scope) -> Self {
        self.settings.scope = scope;
        self
    }

    /// As [`Dependent::adopt`], for all that this controller applies.
    pub fn adopt(mut self) -> Self {
        self.settings.adopt = true;
        self
    }

    /// Takes over the objects and finalizers of a name that this controller had before.
    pub fn formerly(mut self, name: &str) -> Self {
        self.settings.names.push(name.into());
        self
    }

    /// Keeps in `manifests` the rights to prune a kind that an earlier version owned.
    pub fn formerly_owned<K: Object<DynamicType = ()>>(mut self) -> Self {
        self.settings.formerly_owned.push(KindId::of::<K>());
        self
    }

    /// Adds a rule to the operator's RBAC, in this controller's scope, for what the declarations do not show.
    pub fn rule(mut self, rule: PolicyRule) -> Self {
        self.settings.rules.push(rule);
        self
    }

    /// How many primaries are worked on at a time. Default: 16.
    pub fn concurrency(mut self, passes: usize) -> Self {
        self.settings.tuning.concurrency = Some(passes);
        self
    }

    /// The delay before a retry doubles from `first` up to `longest`. Default: 200 ms to 5 minutes.
    pub fn backoff(mut self, first: Duration, longest: Duration) -> Self {
        (self.settings.tuning.first_retry, self.settings.tuning.longest_retry) = (Some(first), Some(longest));
        self
    }

    /// Treats a primary's failure as terminal after so many attempts in a row. Default: it is retried for ever.
    pub fn max_attempts(mut self, attempts: u32) -> Self {
        self.settings.max_attempts = Some(attempts);
        self
    }

    /// Runs a primary that has been idle for this long, even after a terminal failure. Default: never, since all that
    /// a pass reads wakes it.
    pub fn resync(mut self, longest_idle: Duration) -> Self {
        self.settings.tuning.resync = Some(longest_idle);
        self
    }

    /// At most so many passes for one primary in each period. Default: no limit.
    pub fn rate_limit(mut self, passes: u32, period: Duration) -> Self {
        self.settings.rate_limit = Some(RateLimit { passes: passes.max(1), period: period.min(FAR) });
        self
    }

    /// How long one pass may take before it is dropped and retried. Default: 5 minutes.
    pub fn timeout(mut self, limit: Duration) -> Self {
        self.settings.timeout = limit;
        self
    }

    pub(crate) fn build(self) -> Result<Blueprint, Error> {
        let Self { settings, nodes, hooks } = self;
        let checked = || {
            if let Some(name) =
                settings.names.iter().find(|name| !is_dns_label(name) || name.len() > Identity::LONGEST_NAME)
            {
                return Err(Error::config(format_args!(
                    "the name {name:?} must be up to 39 lower-case letters, digits and dashes"
                )));
            }
            if settings.primary.as_ref().is_some_and(|primary| primary.filter.on_demand) {
                return Err(Error::config("every primary is read, so they cannot be watched `on_demand`"));
            }
            settings.mistake.clone().map_or(Ok(()), Err)?;
            settings.scope.validate()?;
            settings.primary.iter().chain(&settings.declared).try_for_each(Declared::validate)?;
            // With more to come in each pass, one may be after a dependent that is not known yet.
            Graph::new(if hooks.more_dependents.is_some() { Vec::new() } else { nodes.clone() }, false)
        };
        let graph =
            checked().map_err(|error| Error::config(format_args!("controller {:?}: {error}", settings.name())))?;
        let steps = Steps { hooks, nodes, graph: Arc::new(graph), ordered: settings.ordered_teardown };
        Ok(Blueprint { settings, logic: Arc::new(steps) })
    }
}
