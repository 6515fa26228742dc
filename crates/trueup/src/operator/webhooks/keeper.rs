//! Keeps the operator's own certificates in their Secret, in use, and in each `caBundle`. Every replica does so, with
//! no Lease: each write is guarded by a resourceVersion, and the loser takes what the winner wrote.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use k8s_openapi::{
    api::core::v1::Secret, apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
};
use serde_json::{Value, json};
use tokio::{
    sync::Notify,
    time::{Instant, sleep, timeout},
};

use super::{
    SOON,
    certificates::Certificates,
    registration::{Configuration, PROBE_LABEL, Site, is_unclaimed},
    tls::Tls,
};
use crate::{
    Error, ErrorKind,
    cache::{Cache, Filter, LiveScope, View, ViewSpec},
    cluster::{Cluster, Request, Verb},
    key::{KindId, Name},
    owned::graft::merge_patch,
    schedule::Backoff,
};

/// The key in the Secret.
const KEY: &str = "certificates.json";
const RETRY: Backoff = Backoff { first: Duration::from_millis(200), longest: Duration::from_secs(30) };
/// The clock that certificates go by may jump, or run on while the machine sleeps.
const LONGEST_REST: Duration = Duration::from_hours(1);

struct Place {
    kind: KindId,
    name: Name,
}

pub(super) struct Keeper {
    cluster: Arc<Cluster>,
    site: Site,
    tls: Arc<Tls>,
    secret: Place,
    /// The CRDs and the configurations.
    targets: Vec<Place>,
    /// As last read, so that a Secret that is deleted comes back as it was.
    known: Option<Certificates>,
    changed: Arc<Notify>,
    _views: Vec<Arc<View>>,
}

impl Keeper {
    pub(super) fn open(
        cache: &Cache,
        site: Site,
        tls: Arc<Tls>,
        crds: &[String],
        configurations: &[Configuration],
    ) -> Result<Self, Error> {
        let place = |kind: KindId, name: &str| Place { name: kind.name(&site.namespace, name), kind };
        let secret = place(KindId::of::<Secret>(), &site.secret);
        let targets: Vec<_> = crds
            .iter()
            .map(|name| place(KindId::of::<CustomResourceDefinition>(), name))
            .chain(configurations.iter().map(|configuration| place(configuration.kind.clone(), &site.name)))
            .collect();
        let changed = Arc::new(Notify::new());
        let watch = |Place { kind, name }: &Place| {
            let filter = Filter { fields: format!("metadata.name={}", name.name()), ..Filter::default() };
            let (scopes, changed) = (vec![LiveScope::fixed(cache, [site.namespace.as_str()])], changed.clone());
            cache.open(ViewSpec { kind: kind.clone(), filter, scopes, optional: false }, move |_| changed.notify_one())
        };
        let _views = targets.iter().chain([&secret]).map(watch).collect::<Result<_, _>>()?;
        Ok(Self { cluster: cache.cluster("")?.clone(), site, tls, secret, targets, known: None, changed, _views })
    }

    pub(super) async fn run(mut self) {
        let mut failures = 0;
        loop {
            let rest = match self.round().await {
                Ok(rest) => {
                    failures = 0;
                    rest
                }
                Err(error) => pause_after(&error, &mut failures),
            };
            if timeout(rest, self.changed.notified()).await.is_ok() {
                failures = 0;
            }
        }
    }

    /// Returns how long nothing more is due.
    async fn round(&mut self) -> Result<Duration, Error> {
        // Targets are read before the Secret, so that a bundle never replaces one made from a later Secret.
        let mut found = Vec::new();
        for target in &self.targets {
            found.push(self.read(target).await);
        }
        let (secret, certificates) = self.load().await?;
        let (bundle, mut published) = (certificates.bundle(), Ok(()));
        for (target, stored) in self.targets.iter().zip(found) {
            let outcome = async { self.publish(target, stored?, &bundle).await }.await;
            published = published.and(outcome);
        }
        let (due, now) = (certificates.due(), now());
        // The next certificate takes over only if it is trusted, or there is nothing to lose.
        if now < due || (published.is_err() && !certificates.has_expired(now)) {
            return published.map(|()| Duration::from_secs(due.saturating_sub(now)).min(LONGEST_REST));
        }
        self.store(Some(secret), &certificates.renewed(now)?).await?;
        tracing::info!("renewed the webhooks' certificate");
        Ok(Duration::ZERO)
    }

    /// The Secret and its certificates, which are served from now on.
    async fn load(&mut self) -> Result<(Value, Certificates), Error> {
        let (secret, host) = (self.read(&self.secret).await?, self.site.host());
        let usable = secret.as_ref().and_then(|secret| Certificates::decode(secret["data"][KEY].as_str()?, &host));
        let (secret, certificates) = match (secret, usable) {
            (Some(secret), Some(certificates)) => (secret, certificates),
            (secret, _) => {
                let certificates = self.known.clone().map_or_else(|| Certificates::new(&host, now()), Ok)?;
                (self.store(secret, &certificates).await?, certificates)
            }
        };
        self.tls.serve(certificates.identity()?);
        self.known = Some(certificates.clone());
        Ok((secret, certificates))
    }

    async fn store(&self, stored: Option<Value>, certificates: &Certificates) -> Result<Value, Error> {
        let value = certificates.encode();
        match stored {
            Some(stored) => self.edit(&self.secret, stored, |secret| secret["data"][KEY] = value.into()).await,
            None => {
                let metadata = json!({"name": self.site.secret});
                let secret = json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "data": {KEY: value}});
                self.send(self.secret.request(Verb::Create).body(&secret)).await
            }
        }
    }

    async fn publish(&self, target: &Place, stored: Option<Value>, bundle: &str) -> Result<(), Error> {
        let Place { kind, name } = target;
        let Some(stored) = stored else {
            tracing::warn!("{kind} {name} does not exist, so its webhooks are not called: apply the `manifests`");
            return Ok(());
        };
        let edit = |object: &mut Value| {
            if target.is_crd() {
                let conversion = &mut object["spec"]["conversion"];
                if is_unclaimed(conversion) {
                    *conversion = self.site.conversion();
                }
                match self.site.converts(conversion) {
                    true => conversion["webhook"]["clientConfig"]["caBundle"] = bundle.into(),
                    false => tracing::info!("{name} is converted by another installation"),
                }
            }
            for webhook in object.get_mut("webhooks").and_then(Value::as_array_mut).into_iter().flatten() {
                webhook["clientConfig"]["caBundle"] = bundle.into();
            }
        };
        self.edit(target, stored, edit).await.map(drop)
    }

    /// Points the CRDs and configurations at this replica, whoever had them, and waits until that is in force.
    pub(super) async fn register(&mut self, mut configurations: Vec<Configuration>) {
        let mut labels = Vec::new();
        for configuration in &mut configurations {
            let label = format!("{:x}", fastrand::u64(..));
            configuration.webhooks.push(self.site.probe(&label));
            labels.push(label);
        }
        let mut failures = 0;
        while let Err(error) = self.try_register(&configurations, &labels).await {
            sleep(pause_after(&error, &mut failures)).await;
        }
    }

    async fn try_register(&mut self, configurations: &[Configuration], labels: &[String]) -> Result<(), Error> {
        let bundle = self.load().await?.1.bundle();
        // CRDs come first, since nothing shows when the server has taken up their change.
        for target in &self.targets {
            let configuration = configurations.iter().find(|configuration| configuration.kind == target.kind);
            let stored = match (self.read(target).await?, configuration) {
                (Some(stored), Some(wanted)) => {
                    self.edit(target, stored, |object| object["webhooks"] = json!(wanted.webhooks)).await?
                }
                (None, Some(wanted)) => {
                    let object = wanted.object(&json!({"name": self.site.name}));
                    self.send(target.request(Verb::Create).body(&object)).await?
                }
                (Some(stored), None) => {
                    let mut conversion = self.site.conversion();
                    conversion["webhook"]["clientConfig"]["caBundle"] = bundle.as_str().into();
                    self.edit(target, stored, |crd| crd["spec"]["conversion"] = conversion).await?
                }
                (None, None) => continue,
            };
            self.publish(target, Some(stored), &bundle).await?;
        }
        for label in labels {
            self.wait_for_probe(label).await?;
        }
        Ok(())
    }

    async fn wait_for_probe(&self, label: &str) -> Result<(), Error> {
        let patch = json!({"metadata": {"labels": {PROBE_LABEL: label}}});
        let (deadline, mut attempts) = (Instant::now() + self.cluster.timeouts.request, 0);
        while Instant::now() < deadline {
            match self.send(self.secret.request(Verb::Merge).param("dryRun", "All").body(&patch)).await {
                Err(error) if error.kind() == ErrorKind::Conflict => return Ok(()),
                passed => _ = passed?,
            }
            attempts += 1;
            sleep(SOON.delay(attempts)).await;
        }
        let port = self.site.port;
        Err(Error::config(format_args!("the API server does not call 127.0.0.1:{port}: is it in a container?")))
    }

    async fn read(&self, place: &Place) -> Result<Option<Value>, Error> {
        match self.send(place.request(Verb::Get)).await {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            read => read.map(Some),
        }
    }

    /// Writes an edit, if it changes anything and the object is still as it was read.
    async fn edit(&self, place: &Place, stored: Value, edit: impl FnOnce(&mut Value)) -> Result<Value, Error> {
        let mut edited = stored.clone();
        edit(&mut edited);
        let Some(mut patch) = merge_patch(&stored, &edited) else { return Ok(stored) };
        patch["metadata"] = json!({"resourceVersion": stored["metadata"]["resourceVersion"]});
        self.send(place.request(Verb::Merge).body(&patch)).await
    }

    async fn send(&self, request: Request<'_>) -> Result<Value, Error> {
        let object: serde_json::Map<_, _> = serde_json::from_slice(&self.cluster.send(request).await?)
            .map_err(|_| Error::new(ErrorKind::Unavailable, "the cluster's answer is not a JSON object"))?;
        Ok(object.into())
    }
}

impl Place {
    fn request(&self, verb: Verb) -> Request<'_> {
        Request::on(verb, &self.kind, &self.name)
    }

    fn is_crd(&self) -> bool {
        self.kind == KindId::of::<CustomResourceDefinition>()
    }
}

fn pause_after(error: &Error, failures: &mut u32) -> Duration {
    *failures = failures.saturating_add(1);
    // Another replica was quicker.
    if error.kind() == ErrorKind::Conflict {
        return SOON.delay(*failures);
    }
    tracing::warn!("the webhooks are not set up: {error}");
    RETRY.delay(*failures)
}

fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}
