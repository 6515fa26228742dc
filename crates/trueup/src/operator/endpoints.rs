//! The HTTP endpoints: where each listens, and what it serves. Nothing listens unless asked.

use std::{
    io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    str::FromStr,
    sync::Arc,
};

use axum::{Json, Router, extract::State, routing::get};
use http::{StatusCode, header};
use prometheus_client::{encoding::prometheus_text, registry::Registry};
use tokio::net::TcpListener;

use super::{
    Handle, Operator,
    health::Health,
    inspect::{self, History},
};
use crate::{Error, cache::spawn, metrics};

/// Where to listen, written as Go programs take it.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) enum Address {
    #[default]
    Off,
    /// The empty host stands for every interface.
    At { host: String, port: u16 },
}

impl FromStr for Address {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        if matches!(text, "" | "0") {
            return Ok(Self::Off);
        }
        let parts = text.rsplit_once(':').and_then(|(host, port)| {
            let bracketed = host.strip_prefix('[').and_then(|host| host.strip_suffix(']'));
            Some((bracketed.or((!host.contains(':')).then_some(host))?, port.parse().ok()?))
        });
        parts.map(|(host, port)| Self::At { host: host.into(), port }).ok_or_else(|| {
            Error::config(format_args!(
                "{text:?} is not an address to listen on: write it like `:8080` or `127.0.0.1:8080`, or `0` for none"
            ))
        })
    }
}

impl Address {
    pub(super) async fn bind(&self, purpose: &str) -> Result<Option<(SocketAddr, TcpListener)>, Error> {
        let Self::At { host, port } = self else { return Ok(None) };
        let bound = async {
            let listener = match host.as_str() {
                // IPv6 takes in IPv4, where the machine has it.
                "" => match TcpListener::bind((Ipv6Addr::UNSPECIFIED, *port)).await {
                    Err(error) if error.kind() != io::ErrorKind::AddrInUse => {
                        TcpListener::bind((Ipv4Addr::UNSPECIFIED, *port)).await
                    }
                    bound => bound,
                },
                host => TcpListener::bind((host, *port)).await,
            }?;
            io::Result::Ok(Some((listener.local_addr()?, listener)))
        };
        bound.await.map_err(|error| {
            Error::config(format_args!(
                "cannot listen on {host}:{port} ({error}): give another --{purpose}-bind-address"
            ))
        })
    }
}

/// One value for each endpoint.
#[derive(Clone, Default)]
pub(super) struct Endpoints<T> {
    pub(super) health: T,
    pub(super) metrics: T,
    pub(super) inspect: T,
}

type Listeners = Endpoints<Option<(SocketAddr, TcpListener)>>;

impl Endpoints<Address> {
    pub(super) async fn bind(&self) -> Result<Listeners, Error> {
        Ok(Endpoints {
            health: self.health.bind("health-probe").await?,
            metrics: self.metrics.bind("metrics").await?,
            inspect: self.inspect.bind("inspect").await?,
        })
    }
}

impl Listeners {
    pub(super) fn addresses(&self) -> Endpoints<Option<SocketAddr>> {
        let [health, metrics, inspect] =
            [&self.health, &self.metrics, &self.inspect].map(|bound| bound.as_ref().map(|(address, _)| *address));
        Endpoints { health, metrics, inspect }
    }

    /// Serves until the operator stops. `registry` holds the user's own metrics.
    pub(super) fn serve(self, handle: &Handle, mut registry: Registry, history: Arc<History>) {
        let serve = |(address, listener): (SocketAddr, TcpListener), what: &str, routes: Router<Handle>| {
            tracing::info!("serving {what} on {address}");
            let (routes, stop) = (routes.with_state(handle.clone()), handle.0.stop.clone());
            // The shutdown closes connections that are kept alive, which outlive the task that accepts them.
            let served = axum::serve(listener, routes).with_graceful_shutdown(stop.cancelled_owned());
            spawn(&handle.0.stop, async { _ = served.await });
        };
        if let Some(listener) = self.health {
            serve(listener, "probes", Router::new().route("/healthz", get(health)).route("/readyz", get(readiness)));
        }
        if let Some(listener) = self.metrics {
            handle.0.around.cache.metrics.register(&mut registry);
            let registry = Arc::new(registry);
            let scrape = async move |State(handle): State<Handle>| {
                let (mut text, controllers) = (String::new(), handle.0.controllers.lock().clone());
                let passes = metrics::of_running_passes(controllers.iter().map(|it| (&*it.name, &it.schedule.metrics)));
                [&*registry, &passes, &metrics::of_watches(&watches(&handle)), &metrics::of_process()]
                    .into_iter()
                    .try_for_each(|registry| prometheus_text::encode(&mut text, registry))
                    .map(|()| ([(header::CONTENT_TYPE, prometheus_text::CONTENT_TYPE)], text))
                    .map_err(|_| (StatusCode::INTERNAL_SERVER_ERROR, "a metric could not be encoded"))
            };
            serve(listener, "metrics", Router::new().route("/metrics", get(scrape)));
        }
        if let Some(listener) = self.inspect {
            let routes = inspect::routes(handle, history, listener.0.ip().to_canonical().is_loopback());
            serve(listener, "the inspection page", routes);
        }
    }
}

fn watches(handle: &Handle) -> Vec<metrics::WatchSample> {
    let sample = |watch: crate::cache::WatchHealth| metrics::WatchSample {
        failing: super::health::fault(&watch).is_some(),
        silent_for: watch.silent_for,
        objects: watch.objects,
        bytes: watch.bytes,
        absent: watch.optional
            && watch.error.as_ref().is_some_and(|error| error.kind() == crate::ErrorKind::NoSuchKind),
        kind: watch.kind,
    };
    handle.0.around.cache.watches().into_iter().map(sample).collect()
}

/// A restart mends no watch, so this answers 200 for as long as the process can answer.
async fn health(State(handle): State<Handle>) -> Json<Health> {
    Json(Health::of(&handle))
}

async fn readiness(State(handle): State<Handle>) -> (StatusCode, Json<Health>) {
    let health = Health::of(&handle);
    (if health.ready { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }, Json(health))
}

impl Operator {
    /// Serves `/healthz` and `/readyz` at an address such as `:8081` or `127.0.0.1:0`. Default: nowhere.
    pub fn health_probe_bind_address(mut self, address: &str) -> Self {
        self.addresses.health = self.address(address);
        self
    }

    /// Serves `/metrics`, in Prometheus format, at an address such as `:8080`. Default: nowhere.
    pub fn metrics_bind_address(mut self, address: &str) -> Self {
        self.addresses.metrics = self.address(address);
        self
    }

    /// Serves the inspection page at an address such as `127.0.0.1:8082`. It has no authentication. Default: nowhere,
    /// and no pass is recorded.
    pub fn inspect_bind_address(mut self, address: &str) -> Self {
        self.addresses.inspect = self.address(address);
        self
    }

    pub(super) fn address(&mut self, text: &str) -> Address {
        text.parse().map_err(|error| _ = self.mistake.get_or_insert(error)).unwrap_or_default()
    }

    /// Adds a metric of your own to `/metrics`; keep a clone to update it. A counter's name gets the suffix `_total`.
    pub fn metric(mut self, name: &str, help: &str, metric: impl prometheus_client::registry::Metric) -> Self {
        let is_valid = name.starts_with(|c: char| !c.is_ascii_digit())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
        if !is_valid || metrics::is_reserved(name) || !self.metric_names.insert(name.into()) {
            self.mistake.get_or_insert(Error::config(format_args!(
                "the metric name {name:?} must be letters, digits and underscores, and not one that is taken"
            )));
        }
        self.registry.register(name, help, metric);
        self
    }
}

impl Handle {
    /// Where the probes are served, with the port that was chosen for a port 0.
    pub fn health_probe_address(&self) -> Option<SocketAddr> {
        self.0.addresses.health
    }

    /// Where the metrics are served.
    pub fn metrics_address(&self) -> Option<SocketAddr> {
        self.0.addresses.metrics
    }

    /// Where the inspection page is served.
    pub fn inspect_address(&self) -> Option<SocketAddr> {
        self.0.addresses.inspect
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_are_read_as_go_reads_them() {
        let at = |host: &str, port| Ok(Address::At { host: host.into(), port });
        assert_eq!(":8080".parse(), at("", 8080));
        assert_eq!("localhost:0".parse(), at("localhost", 0));
        assert_eq!("[::1]:80".parse(), at("::1", 80));
        assert_eq!("0".parse(), Ok(Address::Off));
        for bad in ["8080", "::1", ":65536", "host:", "http://host:80"] {
            assert!(bad.parse::<Address>().is_err(), "{bad}");
        }
    }
}
