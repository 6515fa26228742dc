//! Leader election on a Lease, as client-go does it. No clock of another machine is trusted: a standby counts from when
//! it saw the Lease change, and the leader from before it sent its renewal, and stops a third of the duration earlier.

use std::{sync::Arc, time::Duration};

use k8s_openapi::{
    api::coordination::v1::{Lease, LeaseSpec},
    apimachinery::pkg::apis::meta::v1::MicroTime,
    jiff::Timestamp,
};
use prometheus_client::metrics::gauge::Gauge;
use tokio::{
    sync::Notify,
    time::{Instant, sleep_until, timeout},
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::{
    Error, ErrorKind,
    cache::{Filter, LiveScope, View, ViewSpec},
    cluster::{Permit, Request, Verb},
    context::to_json,
    controller::Surroundings,
    key::{KindId, Name},
    schedule::Gate,
};

pub(super) struct Leadership {
    name: Name,
    holder: String,
    duration: Duration,
    view: Arc<View>,
    changed: Arc<Notify>,
    gate: Arc<Gate>,
    leading: Gauge,
    resign: CancellationToken,
    task: TaskTracker,
}

/// The Lease as this replica last saw it change.
struct Sighting {
    version: Option<u64>,
    /// Until when another replica may believe that it leads.
    taken_until: Option<Instant>,
}

impl Leadership {
    pub(super) fn open(around: &Surroundings, duration: Duration) -> Result<Arc<Self>, Error> {
        let (cache, lease) = (&around.cache, &around.installation.object_name);
        let filter = Filter { fields: format!("metadata.name={lease}"), ..Filter::default() };
        let scopes = vec![LiveScope::fixed(cache, [cache.namespace.as_str()])];
        let changed = Arc::new(Notify::new());
        let told = changed.clone();
        let view = cache
            .open(ViewSpec { kind: KindId::of::<Lease>(), filter, scopes, optional: false }, move |_| {
                told.notify_one()
            })?;
        let holder = format!(
            "{}_{:016x}",
            gethostname::gethostname().to_string_lossy(),
            getrandom::u64().unwrap_or_else(|_| fastrand::u64(..))
        );
        let leading = cache.metrics.leader.get_or_create_owned(&vec![("name", lease.clone())]);
        let (name, gate, (resign, task)) =
            (Name::new(&cache.namespace, lease), around.gate.clone(), Default::default());
        Ok(Arc::new(Self { name, holder, duration, view, changed, gate, leading, resign, task }))
    }

    pub(super) fn start(self: &Arc<Self>, stop: &CancellationToken) {
        let this = self.clone();
        self.task.spawn(stop.clone().run_until_cancelled_owned(async move {
            let mut sighting = Sighting { version: None, taken_until: None };
            loop {
                if let Some(permit) = this.resign.run_until_cancelled(this.campaign(&mut sighting)).await {
                    this.resign.run_until_cancelled(this.lead(permit)).await;
                }
                this.gate.set(None).iter().for_each(Permit::end);
                this.leading.set(0);
                if this.resign.is_cancelled() {
                    _ = timeout(Duration::from_secs(3), this.release()).await;
                    return;
                }
                tracing::warn!("lost the Lease {}; standing by", this.name);
            }
        }));
        self.task.close();
    }

    /// Stops leading, and frees the Lease for a standby.
    pub(super) async fn resign(&self) {
        self.resign.cancel();
        self.task.wait().await;
    }

    fn read(&self) -> Result<Option<(u64, Lease)>, Error> {
        self.view
            .get(&self.name)?
            .map(|entry| Ok((entry.version, entry.text().decode(self.view.kind(), &self.name)?)))
            .transpose()
    }

    /// Who holds it, if that is another replica.
    fn rival<'a>(&self, lease: &'a Lease) -> Option<&'a LeaseSpec> {
        lease.spec.as_ref().filter(|spec| {
            spec.holder_identity.as_ref().is_some_and(|holder| !holder.is_empty() && *holder != self.holder)
        })
    }

    /// Returns once this replica leads. It survives every error.
    async fn campaign(&self, sighting: &mut Sighting) -> Permit {
        let mut complaint = None;
        loop {
            let mut next_look = Instant::now() + self.duration / 8;
            if let Ok(lease) = self.read() {
                let version = lease.as_ref().map(|(version, _)| *version);
                // A Lease that was deleted is still believed in by its holder.
                if let Some((_, lease)) =
                    lease.as_ref().filter(|_| std::mem::replace(&mut sighting.version, version) != version)
                {
                    let seconds =
                        self.rival(lease).map(|spec| spec.lease_duration_seconds.unwrap_or(15).unsigned_abs());
                    if seconds.is_some() && sighting.taken_until.is_none() {
                        tracing::info!("another replica holds the Lease {}; standing by", self.name);
                    }
                    sighting.taken_until = seconds.map(|seconds| Instant::now() + Duration::from_secs(seconds.into()));
                }
                match sighting.taken_until.filter(|until| *until > Instant::now()) {
                    Some(until) => next_look = until,
                    None => match self.take(lease.map(|(_, lease)| lease)).await {
                        Ok(deadline) => {
                            let permit = Permit::default();
                            permit.extend_to(deadline);
                            return permit;
                        }
                        Err(error)
                            if error.kind() == ErrorKind::Conflict
                                || complaint.replace(error.kind()) == Some(error.kind()) => {}
                        Err(error) => tracing::warn!("{error}; trying again"),
                    },
                }
            }
            tokio::select! {
                () = self.changed.notified() => {}
                () = sleep_until(next_look) => {}
            }
        }
    }

    /// Renews until the deadline passes or another replica has the Lease, whatever the requests do.
    async fn lead(&self, permit: Permit) {
        tracing::info!("leading, with the Lease {}", self.name);
        self.gate.set(Some(permit.clone()));
        self.leading.set(1);
        let renew = async {
            let mut pause = self.duration / 5;
            loop {
                tokio::time::sleep(pause).await;
                let renewed = match self.read() {
                    Ok(Some((_, lease))) if self.rival(&lease).is_some() => return,
                    Ok(lease) => self.take(lease.map(|(_, lease)| lease)).await,
                    Err(error) => Err(error),
                };
                pause = self.duration / if renewed.is_ok() { 5 } else { 30 };
                match renewed {
                    Ok(deadline) => permit.extend_to(deadline),
                    Err(error) => tracing::warn!("the Lease was not renewed: {error}"),
                }
            }
        };
        tokio::select! {
            () = renew => {}
            () = permit.expired() => {}
        }
    }

    /// Writes this replica into the Lease. Returns until when it may then lead.
    async fn take(&self, current: Option<Lease>) -> Result<Instant, Error> {
        let (deadline, now) = (Instant::now() + self.duration * 2 / 3, Some(MicroTime(Timestamp::now())));
        let mut lease = current.unwrap_or_default();
        lease.metadata.name = Some(self.name.name().into());
        let spec = lease.spec.get_or_insert_default();
        if spec.holder_identity.replace(self.holder.clone()).as_ref() != Some(&self.holder) {
            spec.lease_transitions =
                Some(spec.lease_transitions.map_or(0, |transitions| transitions.saturating_add(1)));
            spec.acquire_time.clone_from(&now);
        }
        (spec.renew_time, spec.lease_duration_seconds) = (now, self.duration.as_secs().try_into().ok());
        let late = |_| {
            Error::new(ErrorKind::Unavailable, format_args!("no answer in time to a write of the Lease {}", self.name))
        };
        timeout(self.duration / 3, self.write(&lease)).await.map_err(late)??;
        Ok(deadline)
    }

    async fn write(&self, lease: &Lease) -> Result<(), Error> {
        let (shelf, verb) =
            (&self.view.shelf, if lease.metadata.resource_version.is_some() { Verb::Replace } else { Verb::Create });
        match shelf.exchange(&self.name, Request::on(verb, shelf.kind(), &self.name).body(&to_json(lease)?)).await {
            Err(error) if matches!(error.kind(), ErrorKind::Conflict | ErrorKind::NotFound) => {
                shelf.fetch(&self.name).await.and(Err(error))
            }
            written => written.map(drop),
        }
    }

    async fn release(&self) {
        // Twice, as a renewal that was cut off may have gone through.
        for _ in 0..2 {
            let Ok(Some((_, mut lease))) = self.read() else { return };
            let Some(spec) = lease.spec.as_mut().filter(|spec| spec.holder_identity.as_ref() == Some(&self.holder))
            else {
                return;
            };
            (spec.holder_identity, spec.lease_duration_seconds) = (Some(String::new()), Some(1));
            if self.write(&lease).await.is_ok() {
                return;
            }
        }
    }
}
