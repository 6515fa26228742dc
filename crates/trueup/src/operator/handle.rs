//! Starts an operator, and steers it while it runs.

use std::{any::TypeId, collections::BTreeSet, net::SocketAddr, sync::Arc, time::Duration};

use foldhash::HashMap;
use futures::future::join_all;
use parking_lot::Mutex;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::{
    Operator, claim_names,
    endpoints::{Address, Endpoints},
    inspect::History,
    leadership::Leadership,
};
use crate::{
    Controller, Error, Failure, Reconciler, Scope,
    cache::{Cache, LiveScope, spawn},
    cluster::{Cluster, Permit},
    context::Shared,
    controller::{Running, Surroundings},
    metrics::Metrics,
    owned::{Installation, Ledger},
    redact,
    schedule::Gate,
};

/// How long a stop waits for running passes. Kubernetes kills a Pod after 30 seconds, and the Lease is still to be
/// handed over.
const GRACE: Duration = Duration::from_secs(25);

/// A running operator. Clones steer the same one, and dropping them all leaves it running.
#[derive(Clone)]
pub struct Handle(pub(super) Arc<Process>);

pub(super) struct Process {
    pub(super) around: Surroundings,
    pub(super) controllers: Mutex<Vec<Arc<Running>>>,
    leadership: Option<Arc<Leadership>>,
    pub(super) addresses: Endpoints<Option<SocketAddr>>,
    #[cfg(feature = "webhooks")]
    pub(super) webhooks: Option<Arc<super::webhooks::Server>>,
    pub(super) stop: CancellationToken,
}

impl Operator {
    /// Connects and starts the controllers in the background. It fails on a mistake in the wiring or the kubeconfig,
    /// and if the cluster cannot be reached. A missing CRD or right is no failure: it is logged, and heals.
    pub async fn start(mut self) -> Result<Handle, Error> {
        let history = Arc::new(History::default());
        if self.addresses.inspect != Address::Off {
            self.observer = Some(history.clone());
        }
        let (around, unless_started) = self.connect().await?;
        let (listeners, stop) = (self.addresses.bind().await?, unless_started.token().clone());
        for setup in std::mem::take(&mut self.setups) {
            let (kind, value) =
                setup().await.map_err(|why: Failure| Error::config(format_args!("a set-up step failed: {why}")))?;
            around.shared.write().insert(kind, value);
        }
        #[cfg(feature = "webhooks")]
        let webhooks = super::webhooks::Server::start(&mut self, &around, &stop).await?;
        let controllers = self
            .controllers
            .into_iter()
            .map(|blueprint| Running::open(blueprint, &around))
            .collect::<Result<Vec<_>, _>>()?;
        let leadership = (self.leader_election && !self.dry_run)
            .then(|| Leadership::open(&around, self.lease_duration))
            .transpose()?;
        match &leadership {
            Some(leadership) => leadership.start(&stop),
            None => around.gate.open(0, Permit::default()),
        }
        tracing::info!(
            installation = around.installation.name,
            namespace = around.cache.namespace,
            "watching {}",
            self.scope.0.describe()
        );
        around.cache.run();
        let (controllers, addresses) = (Mutex::new(controllers), listeners.addresses());
        let handle = Handle(Arc::new(Process {
            around,
            controllers,
            leadership,
            addresses,
            #[cfg(feature = "webhooks")]
            webhooks,
            stop,
        }));
        handle.0.around.shared.write().insert(TypeId::of::<Handle>(), Arc::new(handle.clone()));
        handle.0.controllers.lock().iter().for_each(Running::start);
        spawn(&handle.0.stop, handle.clone().report_unknown_controllers());
        listeners.serve(&handle, self.registry, history);
        unless_started.disarm();
        Ok(handle)
    }

    /// Checks the wiring and reaches the clusters. All that the cache starts ends when the guard is dropped.
    pub(super) async fn connect(&mut self) -> Result<(Surroundings, DropGuard), Error> {
        self.validate()?;
        let config = match self.config.take() {
            Some(config) => config,
            None => kube::Config::infer().await.map_err(|error| bad_kubeconfig(&error))?,
        };
        let namespace = self.namespace.take().unwrap_or_else(|| config.default_namespace.clone());
        let installation = self.installation(&namespace);
        let (metrics, timeouts, dry_run) = (Arc::new(Metrics::default()), self.timeouts, self.dry_run);
        let connect = |config| Cluster::new(config, timeouts, dry_run, metrics.clone()).map(Arc::new);
        let home = connect(config)?;
        home.greet().await?;
        let mut clusters = HashMap::from_iter([(String::new(), home)]);
        for (name, config) in std::mem::take(&mut self.clusters) {
            let config = config
                .await
                .map_err(|why| Error::config(format_args!("cannot configure the cluster {name:?}: {why}")))?;
            clusters.insert(name, connect(config)?);
        }
        let stop = CancellationToken::new().drop_guard();
        // A plan covers every primary.
        let shards = if dry_run { 1 } else { self.shards };
        let cache = Cache::new(clusters, namespace, metrics, shards, stop.token().clone());
        let (ledger, scope) = (Ledger::open(&cache, installation.clone())?, LiveScope::of(&cache, &self.scope, None)?);
        let around = Surroundings {
            cache,
            installation,
            ledger,
            gate: Arc::new(Gate::new(shards)),
            scope,
            shared: Arc::new(Shared::default()),
            tuning: self.tuning,
            observer: self.observer.take(),
        };
        Ok((around, stop))
    }

    pub(super) fn installation(&self, namespace: &str) -> Installation {
        Installation::new(&self.name, self.instance.as_deref().unwrap_or(namespace))
    }
}

pub(super) fn bad_kubeconfig(error: &(dyn std::error::Error + 'static)) -> Error {
    // A YAML error goes on to quote the lines around it, and one could hold a token.
    let why = redact::chain(error);
    let why = why.lines().next().unwrap_or_default();
    Error::config(format_args!(
        "cannot load the kubeconfig ({why}): mend it, or name another with --kubeconfig, --context or KUBECONFIG"
    ))
}

impl Handle {
    /// Waits until every controller's watches have synced, or have failed and are being retried. Passes run from then
    /// on, if this replica leads.
    pub async fn ready(&self) {
        let started: Vec<_> =
            self.0.controllers.lock().iter().map(|controller| controller.started.subscribe()).collect();
        for mut started in started {
            self.0.stop.run_until_cancelled(started.wait_for(|started| *started)).await;
        }
    }

    /// Whether this replica runs passes now.
    pub fn is_leader(&self) -> bool {
        self.0.around.gate.is_open()
    }

    /// Whether the primaries are shared out among replicas. A controller that is [added](Self::add_controller) must then
    /// be added on every one, which a pass cannot do.
    pub fn is_sharded(&self) -> bool {
        self.0.around.gate.shards() > 1
    }

    /// Whether no controller has work. Under the lock, so that no pass adds one and ends meanwhile.
    pub(super) fn is_idle(&self) -> bool {
        self.0.controllers.lock().iter().all(|controller| controller.is_idle())
    }

    /// Changes the operator's scope. Nothing is deleted in a namespace that leaves it.
    pub fn set_scope(&self, scope: Scope) -> Result<(), Error> {
        self.0.around.scope.follow(&self.0.around.cache, &scope)
    }

    /// Starts another controller.
    pub fn add_controller<R: Reconciler>(&self, controller: Controller<R>) -> Result<(), Error> {
        let (blueprint, mut controllers) = (controller.build()?, self.0.controllers.lock());
        claim_names(
            &mut controllers.iter().flat_map(|running| &running.settings.names).collect(),
            &blueprint.settings.names,
        )?;
        if self.0.stop.is_cancelled() {
            return Err(Error::config("the operator has stopped"));
        }
        let running = Running::open(blueprint, &self.0.around)?;
        running.start();
        controllers.push(running);
        Ok(())
    }

    /// Stops a controller once its running passes have ended, with the watches that only it used. Its objects and
    /// finalizers stay. Returns whether there was one of that name.
    pub async fn remove_controller(&self, name: &str) -> bool {
        let Some(running) = self.0.controllers.lock().iter().find(|running| *running.name == *name).cloned() else {
            return false;
        };
        running.stop().await;
        // Only now is the name free, so that no successor works on a primary that this one still does.
        self.0.controllers.lock().retain(|other| !Arc::ptr_eq(other, &running));
        true
    }

    /// Lets running passes end, for up to 25 seconds, hands over the Lease, and stops. Webhooks behind a Service are
    /// served for the first 5 seconds at least.
    pub async fn stop(&self) {
        #[cfg(feature = "webhooks")]
        let began = tokio::time::Instant::now();
        let Process { around, controllers, leadership, stop, .. } = &*self.0;
        let running = controllers.lock().clone();
        let stop_all = || join_all(running.iter().map(|running| running.stop()));
        if tokio::time::timeout(GRACE, stop_all()).await.is_err() {
            tracing::warn!("some passes did not end in time, and are dropped");
        }
        match leadership {
            Some(leadership) => leadership.resign().await,
            None => around.gate.shut_all(),
        }
        #[cfg(feature = "webhooks")]
        join_all(self.0.webhooks.iter().map(|webhooks| webhooks.drain(began))).await;
        stop.cancel();
        let added = std::mem::take(&mut *controllers.lock());
        join_all(added.iter().map(|running| running.stop())).await;
        around.shared.write().clear();
    }

    /// Objects of a controller that the operator does not have are never pruned, so somebody must be told.
    async fn report_unknown_controllers(self) {
        self.ready().await;
        // The first passes may add controllers.
        let mut was_leader = false;
        while !(std::mem::replace(&mut was_leader, self.is_leader()) && self.is_idle()) {
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
        let Ok(pages) = self.0.around.ledger.pages() else { return };
        let known: BTreeSet<_> =
            self.0.controllers.lock().iter().flat_map(|running| running.settings.names.clone()).collect();
        for (_, entry) in pages.kinds.iter().filter(|(_, entry)| !known.contains(&entry.controller)) {
            let (controller, kind, id) = (&entry.controller, entry.kind(), &self.0.around.installation.id);
            let remedy = format!(
                "if it was renamed, add `.formerly({controller:?})`; else find them by the label {}={id}",
                Installation::LABEL
            );
            tracing::warn!(
                "the ledger has objects of {kind} by the controller {controller:?}, which this operator lacks; they are left alone: {remedy}"
            );
        }
    }
}
