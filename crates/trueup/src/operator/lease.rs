//! One Lease, held as client-go holds one. No other machine's clock is trusted: a standby counts from when it saw the
//! Lease change, and the holder from before it sent its renewal, and stops a third of the duration earlier.

use std::{sync::Arc, time::Duration};

use k8s_openapi::{
    api::coordination::v1::{Lease, LeaseSpec},
    apimachinery::pkg::apis::meta::v1::MicroTime,
    jiff::Timestamp,
};
use tokio::{
    sync::watch,
    time::{Instant, sleep, sleep_until, timeout},
};

use crate::{
    Error, ErrorKind,
    cache::{Cache, Filter, LiveScope, View, ViewSpec},
    cluster::{Permit, Request, Verb},
    context::to_json,
    key::{KindId, Name},
};

/// Some Leases in the operator's namespace, and how this replica would hold them.
#[derive(Clone)]
pub(super) struct Leases {
    pub(super) view: Arc<View>,
    pub(super) changes: watch::Receiver<()>,
    pub(super) holder: Arc<str>,
    pub(super) duration: Duration,
    namespace: Arc<str>,
}

#[derive(Clone)]
pub(super) struct Seat {
    leases: Leases,
    pub(super) name: Name,
}

/// A Lease as this replica last saw it change.
#[derive(Default)]
pub(super) struct Sighting {
    version: Option<u64>,
    taken_until: Option<Instant>,
}

impl Leases {
    pub(super) fn open(cache: &Cache, filter: Filter, holder: &str, duration: Duration) -> Result<Self, Error> {
        let (scopes, (sender, changes)) =
            (vec![LiveScope::fixed(cache, [cache.namespace.as_str()])], watch::channel(()));
        let view = cache
            .open(ViewSpec { kind: KindId::of::<Lease>(), filter, scopes, optional: false }, move |_| {
                sender.send_replace(())
            })?;
        Ok(Self { view, changes, holder: holder.into(), duration, namespace: cache.namespace.as_str().into() })
    }

    pub(super) fn seat(&self, name: &str) -> Seat {
        Seat { leases: self.clone(), name: Name::new(&self.namespace, name) }
    }
}

impl Seat {
    fn read(&self) -> Result<Option<(u64, Lease)>, Error> {
        let view = &self.leases.view;
        view.get(&self.name)?
            .map(|entry| Ok((entry.version, entry.text().decode(view.kind(), &self.name)?)))
            .transpose()
    }

    /// Its terms, if another holds it.
    fn rival<'a>(&self, lease: &'a Lease) -> Option<&'a LeaseSpec> {
        let is_other = |holder: &String| !holder.is_empty() && **holder != *self.leases.holder;
        lease.spec.as_ref().filter(|spec| spec.holder_identity.as_ref().is_some_and(is_other))
    }

    /// Until when another may believe that it holds the Lease, if that is still to come, and the Lease that says so.
    pub(super) fn look(&self, sighting: &mut Sighting) -> Result<(Option<Instant>, Option<Lease>), Error> {
        let current = self.read()?;
        // A Lease that was deleted is still believed in by its holder.
        if let Some((_, lease)) =
            current.as_ref().filter(|(version, _)| sighting.version.replace(*version) != Some(*version))
        {
            let seconds = self.rival(lease).map(|spec| spec.lease_duration_seconds.unwrap_or(15).unsigned_abs());
            sighting.taken_until = seconds.map(|seconds| Instant::now() + Duration::from_secs(seconds.into()));
        }
        Ok((sighting.taken_until.filter(|until| *until > Instant::now()), current.map(|(_, lease)| lease)))
    }

    /// Returns once this replica holds the Lease. It survives every error.
    pub(super) async fn campaign(&self) -> Permit {
        let (mut changes, mut sighting, mut complaint, mut announced) =
            (self.leases.changes.clone(), Sighting::default(), None, false);
        loop {
            let mut next_look = Instant::now() + self.leases.duration / 8;
            changes.mark_unchanged();
            match self.look(&mut sighting) {
                Ok((Some(until), _)) => {
                    next_look = until;
                    if !std::mem::replace(&mut announced, true) {
                        tracing::info!("another replica holds the Lease {}; standing by", self.name);
                    }
                }
                Ok((None, lease)) => match self.take(lease).await {
                    Ok(deadline) => return Permit::until(deadline, None),
                    Err(error)
                        if error.kind() == ErrorKind::Conflict
                            || complaint.replace(error.kind()) == Some(error.kind()) => {}
                    Err(error) => tracing::warn!("{error}; trying again"),
                },
                // Its watch says why.
                Err(_) => {}
            }
            tokio::select! {
                _ = changes.changed() => {}
                () = sleep_until(next_look) => {}
            }
        }
    }

    /// Renews until the permit's deadline passes or another has the Lease, whatever the requests do. Then ends it.
    pub(super) async fn hold(&self, permit: &Permit) {
        let renew = async {
            let mut share = 5;
            loop {
                sleep((self.leases.duration / share).mul_f64(0.9 + fastrand::f64() / 10.0)).await;
                let renewed = match self.read() {
                    Ok(Some((_, lease))) if self.rival(&lease).is_some() => return,
                    Ok(lease) => self.take(lease.map(|(_, lease)| lease)).await,
                    Err(error) => Err(error),
                };
                share = if renewed.is_ok() { 5 } else { 30 };
                match renewed {
                    Ok(deadline) => permit.extend_to(deadline),
                    Err(error) if error.kind() == ErrorKind::Conflict => {}
                    Err(error) => tracing::warn!("the Lease was not renewed: {error}"),
                }
            }
        };
        tokio::select! {
            () = renew => {}
            () = permit.expired() => {}
        }
        permit.end();
        tracing::warn!("lost the Lease {}", self.name);
    }

    /// Writes this replica into the Lease, if it is still as `current`. Returns until when it may then act on it.
    pub(super) async fn take(&self, current: Option<Lease>) -> Result<Instant, Error> {
        let Leases { holder, duration, view, .. } = &self.leases;
        let (deadline, now) = (Instant::now() + *duration * 2 / 3, Some(MicroTime(Timestamp::now())));
        let mut lease = current.unwrap_or_default();
        lease.metadata.name = Some(self.name.name().into());
        for (key, value) in view.spec.filter.labels.equalities() {
            lease.metadata.labels.get_or_insert_default().insert(key.into(), value.into());
        }
        let spec = lease.spec.get_or_insert_default();
        if spec.holder_identity.replace(holder.to_string()).as_deref() != Some(holder) {
            spec.lease_transitions =
                Some(spec.lease_transitions.map_or(0, |transitions| transitions.saturating_add(1)));
            (spec.acquire_time, spec.lease_duration_seconds) = (now.clone(), None);
        }
        // Of replicas that hold it together, the one with the longest duration must not be cut short.
        (spec.renew_time, spec.lease_duration_seconds) =
            (now, spec.lease_duration_seconds.max(duration.as_secs().try_into().ok()));
        let late = |_| {
            Error::new(ErrorKind::Unavailable, format_args!("no answer in time to a write of the Lease {}", self.name))
        };
        timeout(*duration / 3, self.write(&lease)).await.map_err(late)??;
        Ok(deadline)
    }

    async fn write(&self, lease: &Lease) -> Result<(), Error> {
        let (shelf, verb) = (
            &self.leases.view.shelf,
            if lease.metadata.resource_version.is_some() { Verb::Replace } else { Verb::Create },
        );
        match shelf.exchange(&self.name, Request::on(verb, shelf.kind(), &self.name).body(&to_json(lease)?)).await {
            Err(error) if matches!(error.kind(), ErrorKind::Conflict | ErrorKind::NotFound) => {
                shelf.fetch(&self.name).await.and(Err(error))
            }
            written => written.map(drop),
        }
    }

    /// Frees the Lease if this replica holds it. Its permit must have ended.
    pub(super) async fn release(&self) {
        // Twice, as a renewal that was cut off may have gone through.
        for _ in 0..2 {
            let Ok(Some((_, mut lease))) = self.read() else { return };
            let Some(spec) =
                lease.spec.as_mut().filter(|spec| spec.holder_identity.as_deref() == Some(&self.leases.holder))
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
