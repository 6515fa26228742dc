//! The HTTPS server. Whatever is not a well-formed review of a sane size gets a status and a sentence, and no request
//! or connection can hold up another.

use std::{convert::Infallible, pin::pin, sync::Arc, time::Duration};

use axum::serve::Listener;
use bytes::Bytes;
use http::{HeaderValue, Method, StatusCode, header};
use http_body_util::{BodyExt, Full};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use kube::ResourceExt;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tokio::{
    net::{TcpListener, TcpStream},
    time::{Instant, sleep_until, timeout},
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{
    admission::{self, Admitter},
    conversion::{self, Conversion},
    keeper::Keeper,
    registration::{ADMIT, CONVERT, PROBE},
    tls::Tls,
};
use crate::{Error, Operator, cache::spawn, controller::Surroundings, key::KindId, redact};

/// How long a client may take over a handshake, or over a body.
const PATIENCE: Duration = Duration::from_secs(10);
/// Longer than the API server keeps an idle connection, so that none is closed under a request.
const IDLE: Duration = Duration::from_secs(120);
/// How long into a stop calls are still taken: they keep coming until the Service has dropped the Pod.
const LINGER: Duration = Duration::from_secs(5);
/// How long a stop waits for answers on their way.
const DRAIN: Duration = Duration::from_secs(3);

struct Protocol {
    api_version: &'static str,
    kind: &'static str,
    most_mebibytes: usize,
}

/// The API server takes objects of up to 3 MiB, sends two, and may escape them.
const ADMISSION: Protocol =
    Protocol { api_version: "admission.k8s.io/v1", kind: "AdmissionReview", most_mebibytes: 16 };
/// It sends all the objects of a list at once.
const CONVERSION: Protocol =
    Protocol { api_version: "apiextensions.k8s.io/v1", kind: "ConversionReview", most_mebibytes: 256 };

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", expecting = "a JSON object")]
struct Asked<R> {
    api_version: String,
    kind: String,
    request: R,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Answered<R> {
    api_version: &'static str,
    kind: &'static str,
    response: R,
}

type Refusal = (StatusCode, String);

pub(crate) struct Server {
    admitters: Vec<Arc<Admitter>>,
    conversions: Arc<[Conversion]>,
    tls: Arc<Tls>,
    on_loopback: bool,
    closing: CancellationToken,
    connections: TaskTracker,
}

impl Server {
    /// Serves the operator's webhooks, if it has any, until `stop` is cancelled.
    pub(crate) async fn start(
        operator: &mut Operator,
        around: &Surroundings,
        stop: &CancellationToken,
    ) -> Result<Option<Arc<Self>>, Error> {
        if operator.webhooks.is_empty() || operator.dry_run {
            return Ok(None);
        }
        if operator.webhooks.on_loopback && !around.cache.cluster("")?.is_on_loopback() {
            return Err(Error::config(
                "webhooks on loopback need an API server on this machine: drop --webhooks-on-loopback, or use `trueup dev`",
            ));
        }
        let Some((address, listener)) = operator.webhooks.address().bind("webhook").await? else { return Ok(None) };
        let site = operator.site(&around.cache.namespace, address.port());
        let (configurations, on_loopback) = (operator.configurations(&site), site.on_loopback);
        let crds: Vec<_> = operator.converted_crds().map(ResourceExt::name_any).collect();
        let (tls, keeper) = match operator.webhooks.cert_dir() {
            Some(folder) => (Arc::new(Tls::from_folder(folder)?), None),
            None => {
                let tls = Arc::new(Tls::default());
                (tls.clone(), Some(Keeper::open(&around.cache, site, tls, &crds, &configurations)?))
            }
        };
        // The API server knows of a namespace's new label before our cache does.
        let checks_scope = operator.scope_labels().is_none();
        let webhooks = std::mem::take(&mut operator.webhooks);
        let admitters = webhooks.admission.into_iter().map(|webhook| Admitter::open(webhook, around, checks_scope));
        let server = Arc::new(Self {
            admitters: admitters.collect::<Result<_, _>>()?,
            conversions: webhooks.conversions.into(),
            tls,
            on_loopback,
            closing: stop.child_token(),
            connections: TaskTracker::new(),
        });
        tracing::info!("serving webhooks on {address}");
        spawn(&server.closing, server.clone().accept(listener, stop.clone()));
        if let Some(mut keeper) = keeper {
            if on_loopback {
                keeper.register(configurations).await;
            }
            spawn(stop, keeper.run());
        }
        Ok(Some(server))
    }

    /// Whether the Service should send calls here. A cache that needs a conversion fills only once it does, so
    /// readiness waits for no such cache, nor for controllers that may have one.
    pub(crate) fn is_ready(&self, controllers_started: bool) -> bool {
        let is_converted = |kind: &KindId| self.conversions.iter().any(|step| step.from.is(&kind.group, &kind.kind));
        self.tls.has_identity()
            && (controllers_started || !self.conversions.is_empty())
            && self.admitters.iter().flat_map(|admitter| admitter.reads.unsettled()).all(is_converted)
    }

    /// Takes no more requests once no Service sends any, and answers those that have come.
    pub(crate) async fn drain(&self, stopping_since: Instant) {
        if !self.on_loopback {
            sleep_until(stopping_since + LINGER).await;
        }
        self.closing.cancel();
        self.connections.close();
        _ = timeout(DRAIN, self.connections.wait()).await;
    }

    async fn accept(self: Arc<Self>, mut listener: TcpListener, stop: CancellationToken) {
        loop {
            let (stream, _) = Listener::accept(&mut listener).await;
            spawn(&stop, self.connections.track_future(self.clone().converse(stream)));
        }
    }

    async fn converse(self: Arc<Self>, stream: TcpStream) {
        let Some(identity) = self.tls.identity() else { return };
        _ = stream.set_nodelay(true);
        let stream = match timeout(PATIENCE, identity.0.accept(stream)).await {
            Ok(Ok(stream)) => stream,
            Ok(Err(error)) => return tracing::debug!("a webhook handshake failed: {error}"),
            Err(_) => return,
        };
        let server = self.clone();
        let service = service_fn(move |request| server.clone().respond(request));
        let mut options = http1::Builder::new();
        options.timer(TokioTimer::new()).header_read_timeout(IDLE);
        let mut connection = pin!(options.serve_connection(TokioIo::new(stream), service));
        if self.closing.run_until_cancelled(connection.as_mut()).await.is_none() {
            connection.as_mut().graceful_shutdown();
            _ = connection.await;
        }
    }

    async fn respond(
        self: Arc<Self>,
        request: http::Request<Incoming>,
    ) -> Result<http::Response<Full<Bytes>>, Infallible> {
        let (status, content_type, body) = match self.route(request).await {
            Ok(review) => (StatusCode::OK, "application/json", review),
            Err((status, why)) => {
                tracing::warn!("refused a webhook request: {why}");
                (status, "text/plain; charset=utf-8", (why + "\n").into_bytes())
            }
        };
        let mut response = http::Response::new(Full::new(body.into()));
        *response.status_mut() = status;
        response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(content_type));
        Ok(response)
    }

    async fn route(&self, request: http::Request<Incoming>) -> Result<Vec<u8>, Refusal> {
        let path = request.uri().path().to_owned();
        if path == CONVERT && !self.conversions.is_empty() {
            let asked = CONVERSION.read(request).await?;
            return CONVERSION.write(conversion::answer(self.conversions.clone(), asked).await);
        }
        if path == PROBE {
            let asked: admission::Request = ADMISSION.read(request).await?;
            return ADMISSION.write(asked.denial(409, "Conflict", &"the webhooks are in force"));
        }
        let name = path.strip_prefix(ADMIT).unwrap_or_default();
        let Some(admitter) = self.admitters.iter().find(|admitter| admitter.webhook.name == name) else {
            let why = "there is no webhook at this path: apply the `manifests` of the version that runs";
            return Err((StatusCode::NOT_FOUND, why.into()));
        };
        let asked = ADMISSION.read(request).await?;
        ADMISSION.write(admitter.answer(asked).await.map_err(|why| (StatusCode::BAD_REQUEST, why))?)
    }
}

impl Protocol {
    async fn read<R: DeserializeOwned>(&self, request: http::Request<Incoming>) -> Result<R, Refusal> {
        let Self { api_version, kind, most_mebibytes } = *self;
        if request.method() != Method::POST {
            return Err((StatusCode::METHOD_NOT_ALLOWED, "a webhook takes only POST".into()));
        }
        let content_type = request.headers().get(header::CONTENT_TYPE).and_then(|value| value.to_str().ok());
        let media_type = content_type.and_then(|value| value.split(';').next()).unwrap_or_default();
        if !media_type.trim().eq_ignore_ascii_case("application/json") {
            return Err((StatusCode::UNSUPPORTED_MEDIA_TYPE, "a webhook takes only application/json".into()));
        }
        let malformed = |why: &str| (StatusCode::BAD_REQUEST, format!("the body is no {kind} of {api_version}: {why}"));
        let (mut incoming, mut body) = (request.into_body(), Some(Vec::new()));
        // Too large a body is read to its end too: a client that is cut off while it sends never sees the refusal.
        let receive = async {
            while let Some(frame) = incoming.frame().await {
                let data = frame.map_err(|_| malformed("it was cut short"))?.into_data().unwrap_or_default();
                body.take_if(|body| body.len() + data.len() > most_mebibytes << 20);
                body.iter_mut().for_each(|body| body.extend_from_slice(&data));
            }
            Ok::<_, Refusal>(())
        };
        let received = timeout(PATIENCE, receive).await;
        let Some(body) = body else {
            return Err((StatusCode::PAYLOAD_TOO_LARGE, format!("the {kind} is larger than {most_mebibytes} MiB")));
        };
        received.map_err(|_| (StatusCode::REQUEST_TIMEOUT, format!("the {kind} did not arrive in time")))??;
        let asked: Asked<R> = serde_json::from_slice(&body).map_err(|error| malformed(&redact::serde(&error)))?;
        if asked.api_version != api_version || asked.kind != kind {
            return Err(malformed("it has another `apiVersion` or `kind`"));
        }
        Ok(asked.request)
    }

    fn write(&self, response: impl Serialize) -> Result<Vec<u8>, Refusal> {
        serde_json::to_vec(&Answered { api_version: self.api_version, kind: self.kind, response })
            .map_err(|error| (StatusCode::INTERNAL_SERVER_ERROR, redact::serde(&error)))
    }
}
