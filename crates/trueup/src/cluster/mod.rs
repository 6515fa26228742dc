//! The one door for requests. Each has a deadline, is counted, is never retried here, and fails with an error that
//! holds no value from an object. In a dry run every write is sent as one.

mod account;
mod client;
mod permit;
mod pool;
mod request;
mod socket;
mod transport;

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use bytes::Bytes;
use foldhash::HashMap;
use http_body_util::BodyExt;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{APIGroup, APIResourceList};
use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;
use tokio::time::timeout;

use self::{
    account::Reviews,
    transport::{Response, Transport},
};
pub(crate) use self::{
    account::{Account, Question},
    permit::Permit,
    request::{Request, Verb},
};
use crate::{Error, ErrorKind, key::KindId, metrics::Metrics, redact};

/// The most bytes of one object. etcd stores 1.5 MiB by default, and JSON escapes can make that six times as long.
pub(crate) const LARGEST_OBJECT: usize = 32 << 20;

#[derive(Clone, Copy)]
pub(crate) struct Timeouts {
    pub(crate) request: Duration,
    /// The server sends a bookmark every minute, so a watch that stays silent for longer is dead.
    pub(crate) silence: Duration,
}

impl Default for Timeouts {
    fn default() -> Self {
        Self { request: Duration::from_secs(30), silence: Duration::from_secs(100) }
    }
}

pub(crate) struct Cluster {
    config: kube::Config,
    /// `None` in a unit test, which has no cluster.
    transport: Option<Transport>,
    plain: OnceLock<Result<kube::Client, Error>>,
    pub(crate) timeouts: Timeouts,
    pub(crate) dry_run: bool,
    metrics: Arc<Metrics>,
    counters: Mutex<HashMap<(http::Method, Option<u16>), Counter>>,
    with_status: Mutex<HashMap<KindId, bool>>,
    reviews: Reviews,
}

impl Cluster {
    pub(crate) fn new(
        config: kube::Config,
        timeouts: Timeouts,
        dry_run: bool,
        metrics: Arc<Metrics>,
    ) -> Result<Self, Error> {
        let transport = Transport::new(&config, timeouts).map_err(|error| unusable(&config, &*error))?;
        Ok(Self { config, transport: Some(transport), timeouts, dry_run, ..Self::offline(metrics) })
    }

    pub(crate) fn offline(metrics: Arc<Metrics>) -> Self {
        let (plain, timeouts, counters, with_status, reviews) = Default::default();
        let config = kube::Config::new(http::Uri::default());
        Self { config, transport: None, plain, timeouts, dry_run: false, metrics, counters, with_status, reviews }
    }

    pub(crate) fn is_offline(&self) -> bool {
        self.transport.is_none()
    }

    fn transport(&self) -> Result<&Transport, Error> {
        self.transport.as_ref().ok_or_else(|| Error::config("a `Given` context has no cluster: use `trueup-test`"))
    }

    #[cfg(feature = "webhooks")]
    pub(crate) fn is_on_loopback(&self) -> bool {
        let host = self.config.cluster_url.host().unwrap_or_default().trim_matches(['[', ']']);
        host == "localhost" || host.parse().is_ok_and(|ip: std::net::IpAddr| ip.is_loopback())
    }

    /// Sends a request and reads its whole answer.
    pub(crate) async fn send(&self, request: Request<'_>) -> Result<Bytes, Error> {
        self.transport()?;
        self.in_time(&request, async { self.collect(&request, self.start(&request).await?).await }).await
    }

    /// Sends a list or a watch, whose answer is read piece by piece.
    pub(crate) async fn open(&self, request: Request<'_>) -> Result<Chunks, Error> {
        let response = self.in_time(&request, self.start(&request)).await?;
        let patience = if request.verb == Verb::Watch { self.timeouts.silence } else { self.timeouts.request };
        Ok(Chunks { response, patience })
    }

    /// Fills in a kind's plural and scope from discovery.
    pub(crate) async fn resolve(&self, kind: &KindId) -> Result<KindId, Error> {
        let request = Request::new(Verb::Discover, kind, "", "");
        let missing = request.no_such_kind();
        let served =
            serde_json::from_slice::<APIResourceList>(&self.send(request).await?).map_err(|_| missing.clone())?;
        let mut own = served.resources.iter().filter(|resource| resource.kind == kind.kind);
        let main = own.clone().find(|resource| !resource.name.contains('/')).ok_or(missing)?;
        self.with_status.lock().insert(kind.clone(), own.any(|resource| resource.name.ends_with("/status")));
        Ok(KindId { plural: main.name.clone().into(), namespaced: main.namespaced, ..kind.clone() })
    }

    /// The same kind in a version that the cluster serves, if there is one.
    pub(crate) async fn served(&self, kind: &KindId) -> Option<KindId> {
        let in_version = |version: String| KindId { version: version.into(), ..kind.clone() };
        let group = self.send(Request::new(Verb::Discover, &in_version(String::new()), "", "")).await.ok()?;
        for version in serde_json::from_slice::<APIGroup>(&group).ok()?.versions {
            if let Ok(kind) = self.resolve(&in_version(version.version)).await {
                return Some(kind);
            }
        }
        None
    }

    /// Whether a kind has the status subresource, and so somebody who reports on it.
    pub(crate) async fn has_status(&self, kind: &KindId) -> Result<bool, Error> {
        if !self.with_status.lock().contains_key(kind) {
            self.resolve(kind).await?;
        }
        Ok(self.with_status.lock().get(kind) == Some(&true))
    }

    /// Checks that the server answers and knows us, so that a wrong kubeconfig fails at start.
    pub(crate) async fn greet(&self) -> Result<(), Error> {
        self.send(Request::new(Verb::Discover, &KindId::named("v1", "API"), "", "")).await.map(drop)
    }

    async fn in_time<T>(
        &self,
        request: &Request<'_>,
        work: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        let late = || format!("no answer within {}", humantime::format_duration(self.timeouts.request));
        timeout(self.timeouts.request, work).await.unwrap_or_else(|_| Err(self.unreachable(request, &late())))
    }

    async fn start(&self, request: &Request<'_>) -> Result<Response, Error> {
        let mut http = request.to_http(self.dry_run)?;
        request.account.map(|account| self.impersonate(account, http.headers_mut())).transpose()?;
        let method = http.method().clone();
        let response = self.transport()?.send(http).await;
        self.count(method, response.as_ref().ok().map(|response| response.status.as_u16()));
        let response = response.map_err(|error| self.unreachable(request, &redact::chain(&*error)))?;
        match response.status {
            status if status.is_success() => Ok(response),
            status => Err(request.refused(status.as_u16(), &self.collect(request, response).await?)),
        }
    }

    async fn collect(&self, request: &Request<'_>, mut response: Response) -> Result<Bytes, Error> {
        let mut body = Vec::new();
        while let Some(frame) = response.body.frame().await {
            let frame = frame.map_err(|error| self.unreachable(request, &redact::chain(&*error)))?;
            body.extend_from_slice(&frame.into_data().unwrap_or_default());
            if body.len() > LARGEST_OBJECT {
                return Err(Error::new(
                    ErrorKind::Unavailable,
                    format_args!("cannot {request}: the answer is larger than 32 MiB"),
                ));
            }
        }
        Ok(body.into())
    }

    fn unreachable(&self, request: &Request<'_>, why: &str) -> Error {
        let url = &self.config.cluster_url;
        let remedy = "check that the cluster is up and that the kubeconfig points to it";
        Error::new(
            ErrorKind::Unavailable,
            format_args!("cannot reach the cluster at {url} to {request} ({why}): {remedy}"),
        )
    }

    fn count(&self, method: http::Method, code: Option<u16>) {
        let mut counters = self.counters.lock();
        let counter = counters.entry((method, code)).or_insert_with_key(|(method, _)| {
            let host = self.config.cluster_url.authority().map(ToString::to_string).unwrap_or_default();
            let code = code.map_or_else(|| "<error>".into(), |code| code.to_string());
            self.metrics.requests.get_or_create_owned(&vec![
                ("code", code),
                ("host", host),
                ("method", method.to_string()),
            ])
        });
        counter.inc();
    }
}

fn unusable(config: &kube::Config, error: &(dyn std::error::Error + 'static)) -> Error {
    let (url, why) = (&config.cluster_url, redact::chain(error));
    Error::config(format_args!("cannot set up a connection to {url} ({why}): check the kubeconfig's cluster and user"))
}

/// The body of a list or a watch.
pub(crate) struct Chunks {
    response: Response,
    patience: Duration,
}

impl Chunks {
    pub(crate) async fn next(&mut self) -> Result<Option<Bytes>, Error> {
        let broken =
            |why| Error::new(ErrorKind::Unavailable, format_args!("the connection to the cluster broke: {why}"));
        match timeout(self.patience, self.response.body.frame()).await {
            Ok(Some(Ok(frame))) => Ok(Some(frame.into_data().unwrap_or_default())),
            Ok(None) => Ok(None),
            Ok(Some(Err(error))) => Err(broken(redact::chain(&*error))),
            Err(_) => Err(broken(format!("silent for {}", humantime::format_duration(self.patience)))),
        }
    }
}
