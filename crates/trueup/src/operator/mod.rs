//! The process: its builder, the handle on a running one, its command line, and leadership.

mod carried;
mod cli;
mod crds;
mod diff;
mod endpoints;
mod handle;
mod health;
mod inspect;
mod leadership;
mod lease;
mod logs;
mod manifests;
mod plan;
mod rbac;
mod release;
mod shards;
#[cfg(feature = "webhooks")]
mod webhooks;

use std::{
    any::{Any, TypeId},
    collections::BTreeSet,
    sync::Arc,
    time::Duration,
};

use futures::{FutureExt, future::BoxFuture};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::CustomResourceExt;
use prometheus_client::registry::Registry;

use self::endpoints::{Address, Endpoints};
#[cfg(feature = "webhooks")]
pub use self::webhooks::{Admission, Webhook};
pub use self::{handle::Handle, plan::Plan};
use crate::{
    Controller, Error, Reconciler, Result, Scope,
    cluster::Timeouts,
    controller::{Blueprint, Observer, Tuning},
    selector::is_dns_label,
};

type Setup = Box<dyn FnOnce() -> BoxFuture<'static, Result<(TypeId, Arc<dyn Any + Send + Sync>)>> + Send>;
type Connect = BoxFuture<'static, Result<kube::Config>>;

/// One process with any number of controllers, which share its watches and its Lease.
///
/// [`main`](Self::main) gives it the standard command line, whose flags overrule what is set here.
/// [`start`](Self::start) embeds it in another program or a test.
#[must_use]
pub struct Operator {
    name: String,
    controllers: Vec<Blueprint>,
    crds: Vec<CustomResourceDefinition>,
    config: Option<kube::Config>,
    clusters: Vec<(String, Connect)>,
    namespace: Option<String>,
    instance: Option<String>,
    scope: Scope,
    leader_election: bool,
    lease_duration: Duration,
    shards: usize,
    timeouts: Timeouts,
    tuning: Tuning,
    setups: Vec<Setup>,
    addresses: Endpoints<Address>,
    /// The user's own metrics.
    registry: Registry,
    metric_names: BTreeSet<String>,
    #[cfg(feature = "webhooks")]
    webhooks: webhooks::Webhooks,
    dry_run: bool,
    observer: Option<Arc<dyn Observer>>,
    mistake: Option<Error>,
}

impl Operator {
    /// The name is stored in the cluster: up to 50 lower-case letters, digits and dashes.
    pub fn new(name: &str) -> Self {
        let refusal = || {
            Error::config(format_args!(
                "the operator's name {name:?} must be up to 50 lower-case letters, digits and dashes"
            ))
        };
        Self {
            name: name.into(),
            controllers: Vec::new(),
            crds: Vec::new(),
            config: None,
            clusters: Vec::new(),
            namespace: None,
            instance: None,
            scope: Scope::cluster(),
            leader_election: true,
            lease_duration: Duration::from_secs(15),
            shards: 1,
            timeouts: Timeouts::default(),
            tuning: Tuning::default(),
            setups: Vec::new(),
            addresses: Endpoints::default(),
            registry: Registry::default(),
            metric_names: BTreeSet::new(),
            #[cfg(feature = "webhooks")]
            webhooks: webhooks::Webhooks::default(),
            dry_run: false,
            observer: None,
            mistake: (!is_dns_label(name) || name.len() > 50).then(refusal),
        }
    }

    /// Adds a controller. A mistake in its wiring is reported when the operator starts.
    pub fn controller<R: Reconciler>(mut self, controller: Controller<R>) -> Self {
        match controller.build() {
            Ok(blueprint) => self.controllers.push(blueprint),
            Err(error) => _ = self.mistake.get_or_insert(error),
        }
        self
    }

    /// Adds a CRD to what `crds` and `manifests` print. Several versions of one kind become one CRD, which stores the
    /// first.
    pub fn crd<K: CustomResourceExt>(mut self) -> Self {
        crds::add(&mut self.crds, K::crd());
        self
    }

    /// The namespaces to watch. Default: the whole cluster.
    pub fn scope(mut self, scope: Scope) -> Self {
        self.scope = scope;
        self
    }

    /// How to reach the operator's own cluster. Default: `KUBECONFIG`, `~/.kube/config`, or the Pod's account.
    pub fn config(mut self, config: kube::Config) -> Self {
        self.config = Some(config);
        self
    }

    /// Adds a cluster for [`Kind::in_cluster`](crate::Kind::in_cluster). `config` is awaited only when the operator
    /// starts. The name is stored with the objects written there.
    pub fn cluster(mut self, name: &str, config: impl Future<Output = Result<kube::Config>> + Send + 'static) -> Self {
        if !is_dns_label(name) || self.clusters.iter().any(|(known, _)| known == name) {
            self.mistake.get_or_insert(Error::config(format_args!(
                "the cluster name {name:?} must be unique, and lower-case letters, digits and dashes"
            )));
        }
        self.clusters.push((name.into(), config.boxed()));
        self
    }

    /// Where the ledger and the Lease live. Default: the Pod's namespace, or the kubeconfig context's.
    pub fn namespace(mut self, namespace: impl Into<String>) -> Self {
        self.namespace = Some(namespace.into());
        self
    }

    /// With the operator's name, identifies the installation. Two installations never touch each other's objects.
    /// Default: the operator's namespace.
    pub fn instance(mut self, instance: impl Into<String>) -> Self {
        self.instance = Some(instance.into());
        self
    }

    /// Whether only the holder of a Lease runs passes. Default: true.
    pub fn leader_election(mut self, on: bool) -> Self {
        self.leader_election = on;
        self
    }

    /// How long a standby waits for a silent leader, which itself stops after two thirds of that. Default: 15 seconds.
    pub fn lease_duration(mut self, duration: Duration) -> Self {
        self.lease_duration = Duration::from_secs(duration.as_secs().clamp(1, 3600));
        self
    }

    /// Lets every replica work, each on its part of this many shards: up to 256. Default: 1, so only the leader works.
    pub fn shards(mut self, count: usize) -> Self {
        self.shards = count;
        self
    }

    /// How long a request may take, and how long a watch may stay silent before it is replaced. Default: 30 and 100
    /// seconds.
    pub fn timeouts(mut self, request: Duration, silence: Duration) -> Self {
        self.timeouts = Timeouts { request, silence };
        self
    }

    /// Makes something before the controllers start, such as a connection pool. Passes get it by its type from
    /// [`Context::shared`](crate::Context::shared). `crds` and `manifests` do not run it.
    pub fn setup<T: Any + Send + Sync>(mut self, make: impl Future<Output = Result<T>> + Send + 'static) -> Self {
        self.setups.push(Box::new(|| async { Ok((TypeId::of::<T>(), Arc::new(make.await?) as _)) }.boxed()));
        self
    }

    /// Has any webhooks served on 127.0.0.1. Without the feature `webhooks` there are none; this is here so that the test
    /// kit need not turn it on.
    #[cfg(not(feature = "webhooks"))]
    pub fn webhooks_on_loopback(self) -> Self {
        self
    }

    /// The CRDs that were added with [`crd`](Self::crd).
    pub fn crds(&self) -> &[CustomResourceDefinition] {
        &self.crds
    }

    fn validate(&self) -> Result<(), Error> {
        self.mistake.clone().map_or(Ok(()), Err)?;
        self.scope.validate()?;
        #[cfg(feature = "webhooks")]
        self.validate_webhooks()?;
        if let Some(namespace) = self.namespace.as_ref().filter(|namespace| !is_dns_label(namespace)) {
            return Err(Error::config(format_args!("{namespace:?} is not a namespace name")));
        }
        if !(1..=256).contains(&self.shards) {
            return Err(Error::config(format_args!("there can be from 1 to 256 shards, not {}", self.shards)));
        }
        if self.shards > 1 && !self.leader_election {
            return Err(Error::config("shards are held by Leases: turn leader election on, or do without shards"));
        }
        let mut names = Vec::new();
        self.controllers.iter().try_for_each(|blueprint| claim_names(&mut names, &blueprint.settings.names))
    }
}

fn claim_names<'a>(taken: &mut Vec<&'a String>, names: &'a [String]) -> Result<(), Error> {
    for name in names {
        if taken.contains(&name) {
            return Err(Error::config(format_args!(
                "two controllers are, or were, named {name:?}: give each its own name"
            )));
        }
        taken.push(name);
    }
    Ok(())
}
