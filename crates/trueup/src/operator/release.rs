//! Takes our finalizers off primaries without running their cleanup, so that nothing is left undeletable when an
//! operator or one of its controllers goes for good.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use futures::{StreamExt, stream};
use k8s_openapi::{api::coordination::v1::Lease, jiff::Timestamp};

use super::{
    Handle, Operator, claim_names,
    health::{GLANCE, scope_known},
};
use crate::{
    Controller, Error, ErrorKind, Reconciler,
    cache::{Entry, Filter, LiveScope, View, ViewSpec},
    cluster::{Permit, Request, Verb},
    controller::{Settings, Surroundings},
    key::KindId,
    metrics::Metrics,
    owned::{Identity, Primary, Writer},
    schedule::Schedule,
};

impl Operator {
    /// Takes this installation's finalizers off every primary, in the scope and wherever the ledger says that one was
    /// put, and returns those primaries. No cleanup runs. It refuses while a replica holds the Lease.
    pub async fn release(mut self) -> Result<Vec<String>, Error> {
        let (around, _stop) = self.connect().await?;
        match check_lease_is_free(&around).await {
            // Without leader election it has no right to Leases.
            Err(error) if error.kind() == ErrorKind::Forbidden && !self.leader_election => {}
            checked => checked?,
        }
        around.cache.run();
        let mut release = Release::new(&around);
        for blueprint in &self.controllers {
            release.controller(&blueprint.settings).await?;
        }
        let is_known = |name: &String| self.controllers.iter().any(|blueprint| blueprint.settings.names.contains(name));
        for name in
            around.ledger.pages().iter().flat_map(|pages| pages.finalizers.keys()).filter(|name| !is_known(name))
        {
            tracing::warn!(
                "the ledger has finalizers of the controller {name:?}, which this operator lacks: release them with the version that had it"
            );
        }
        release.end()
    }
}

impl Handle {
    /// Takes the finalizers of a controller that was [removed](Self::remove_controller), or never added, off its
    /// primaries, and returns those. Only its name, its kind of primary and its scope matter. No cleanup runs.
    pub async fn release<R: Reconciler>(&self, controller: Controller<R>) -> Result<Vec<String>, Error> {
        let settings = controller.build()?.settings;
        let running = self.0.controllers.lock().clone();
        claim_names(&mut running.iter().flat_map(|running| &running.settings.names).collect(), &settings.names)
            .map_err(|_| {
                Error::config(format_args!("the controller {:?} is running: remove it first", settings.name()))
            })?;
        let mut release = Release::new(&self.0.around);
        let released = self.0.stop.run_until_cancelled(release.controller(&settings)).await;
        released.unwrap_or_else(|| Err(Error::config("the operator has stopped")))?;
        release.end()
    }
}

async fn check_lease_is_free(around: &Surroundings) -> Result<(), Error> {
    let (kind, namespace, name) = (KindId::of::<Lease>(), &around.cache.namespace, &around.installation.object_name);
    let read = async || match around.cache.cluster("")?.send(Request::new(Verb::Get, &kind, namespace, name)).await {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        answer => {
            let lease = serde_json::from_slice::<Lease>(&answer?).map_err(|_| {
                Error::new(ErrorKind::Undecodable, format_args!("the Lease {namespace}/{name} cannot be read"))
            })?;
            Ok::<_, Error>(lease.spec.filter(|spec| spec.holder_identity.as_ref().is_some_and(|id| !id.is_empty())))
        }
    };
    let Some(held) = read().await? else { return Ok(()) };
    let seconds = held.lease_duration_seconds.unwrap_or(15).unsigned_abs();
    let age = held.renew_time.as_ref().map_or(i64::MAX, |time| Timestamp::now().as_second() - time.0.as_second());
    if age > seconds.into() {
        // The holder's clock may only be behind ours. If it lives, it renews within this time.
        tokio::time::sleep(Duration::from_secs(seconds.min(60).into()) / 3).await;
        if read().await?.is_none_or(|again| again == held) {
            return Ok(());
        }
    }
    Err(Error::config(format_args!(
        "the Lease {namespace}/{name} is held by {}, which would put the finalizers back: stop the operator first, or if it was killed, wait {seconds} seconds",
        held.holder_identity.unwrap_or_default()
    )))
}

/// Goes on past a namespace or a primary that fails, so that one run frees all that it can.
struct Release<'a> {
    around: &'a Surroundings,
    /// A writer needs one, and here it wakes nothing.
    schedule: Arc<Schedule>,
    released: Vec<String>,
    errors: Vec<Error>,
}

impl<'a> Release<'a> {
    fn new(around: &'a Surroundings) -> Self {
        let schedule = Schedule::new(None, Metrics::default().of_controller(""));
        Self { around, schedule, released: Vec::new(), errors: Vec::new() }
    }

    async fn controller(&mut self, settings: &Settings) -> Result<(), Error> {
        let (Surroundings { cache, ledger, installation, .. }, Some(primary)) = (self.around, &settings.primary) else {
            return Ok(());
        };
        let identity =
            Arc::new(Identity::new(installation.clone(), settings.names.clone(), &settings.former_finalizers));
        let scope = LiveScope::of(cache, &settings.scope, Some(&self.around.scope))?;
        scope_known(cache, &scope).await?;
        settled(&ledger.view).await;
        let (pages, errors) = (ledger.pages()?, self.errors.len());
        let held: BTreeSet<_> = settings.names.iter().filter_map(|name| pages.finalizers.get(name)).flatten().collect();
        // Collected, since a closure that lives across an await would keep a pass from calling this.
        let outside: Vec<_> = (held.iter().map(|namespace| namespace.as_str()))
            .filter(|namespace| !scope.is_cluster() && (namespace.is_empty() || !scope.contains(namespace)))
            .collect();
        // The scope by itself first, as there may be no right to the rest.
        for scope in [scope.clone(), LiveScope::fixed(cache, outside)] {
            let filter = Filter { on_demand: true, ..Filter::default() };
            let spec = ViewSpec { kind: primary.kind.clone(), filter, scopes: vec![scope], optional: true };
            self.sweep(&*cache.open(spec, |_| {})?, &identity).await;
        }
        if self.errors.len() == errors {
            for name in &settings.names {
                for namespace in &held {
                    ledger.strike_finalizers(&Permit::default(), name, namespace).await?;
                }
            }
        }
        Ok(())
    }

    async fn sweep(&mut self, view: &View, identity: &Arc<Identity>) {
        settled(view).await;
        match view.list("", None) {
            Ok(listing) => self.errors.extend(listing.gaps),
            Err(error) if error.kind() == ErrorKind::NoSuchKind => {}
            Err(error) => self.errors.push(error),
        }
        let mut held = view.readable_entries();
        held.retain(|entry| entry.finalizers().any(|finalizer| identity.is_finalizer(finalizer)));
        let freeing: Vec<_> = held.into_iter().map(|entry| self.free(view, identity, entry)).collect();
        for freed in stream::iter(freeing).buffered(16).collect::<Vec<_>>().await {
            match freed {
                Ok(primary) => self.released.push(primary),
                Err(error) => self.errors.push(error),
            }
        }
    }

    async fn free(&self, view: &View, identity: &Arc<Identity>, entry: Arc<Entry>) -> Result<String, Error> {
        let writer = Writer {
            identity: identity.clone(),
            ledger: self.around.ledger.clone(),
            schedule: self.schedule.clone(),
            scope: self.around.scope.clone(),
            permit: Permit::default(),
            account: Default::default(),
            name: entry.name.clone(),
            primary: Some(Primary { shelf: view.shelf.clone(), entry }),
            causes: Vec::new(),
            first: true,
            state: Default::default(),
            editing: Default::default(),
        };
        let finalizers = [&identity.cleanup_finalizers[..], &identity.teardown_finalizers].concat();
        writer.set_finalizer(&finalizers, false).await?;
        Ok(format!("{} {}", view.kind(), writer.name))
    }

    fn end(self) -> Result<Vec<String>, Error> {
        let Some(first) = self.errors.first() else { return Ok(self.released) };
        let (released, errors) = (self.released.len(), self.errors.len());
        Err(Error::new(
            first.kind(),
            format_args!("finalizers may be left ({released} primaries released, {errors} errors): {first}"),
        ))
    }
}

async fn settled(view: &View) {
    while !view.is_settled() {
        tokio::time::sleep(GLANCE).await;
    }
}
