//! Connections. Requests and watches share HTTP/2 connections, and another is opened when all are full.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use http::StatusCode;
use http_body_util::{BodyExt, combinators::UnsyncBoxBody};
use hyper_rustls::{FixedServerNameResolver, HttpsConnector, HttpsConnectorBuilder};
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::{TokioExecutor, TokioTimer},
};
use kube::client::{Body, ConfigExt};
use parking_lot::Mutex;
use tower::{BoxError, ServiceBuilder, ServiceExt, util::BoxCloneSyncService};

/// How many streams kube-apiserver allows on a connection by default. One more would wait for a watch to end.
const STREAMS: usize = 100;

type ResponseBody = UnsyncBoxBody<Bytes, BoxError>;

pub(super) struct Response {
    pub(super) status: StatusCode,
    pub(super) body: ResponseBody,
    _stream: Arc<Connection>,
}

/// Each open stream holds a reference to its connection, which is how they are counted.
struct Connection {
    client: Client<HttpsConnector<HttpConnector>, Body>,
    opened: tokio::sync::Mutex<bool>,
}

pub(super) struct Transport {
    stack: BoxCloneSyncService<http::Request<Body>, http::Response<ResponseBody>, BoxError>,
    connector: HttpsConnector<HttpConnector>,
    connections: Mutex<Vec<Arc<Connection>>>,
}

impl Transport {
    pub(super) fn new(config: &kube::Config) -> Result<Self, BoxError> {
        let stack = if config.proxy_url.is_some() {
            // Only kube's own stack can tunnel.
            let mut config = config.clone();
            config.default_retry = false;
            let client = kube::Client::try_from(config)?;
            BoxCloneSyncService::new(tower::service_fn(move |request| {
                let client = client.clone();
                async move { Ok(client.send(request).await?.map(|body| body.map_err(BoxError::from).boxed_unsync())) }
            }))
        } else {
            let layers = ServiceBuilder::new()
                .layer(config.base_uri_layer())
                .option_layer(config.auth_layer()?)
                .layer(config.extra_headers_layer()?);
            BoxCloneSyncService::new(layers.service_fn(exchange))
        };
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        let mut tls = HttpsConnectorBuilder::new().with_tls_config(config.rustls_client_config()?).https_or_http();
        if let Some(name) = &config.tls_server_name {
            tls = tls.with_server_name_resolver(FixedServerNameResolver::new(name.clone().try_into()?));
        }
        Ok(Self { stack, connector: tls.enable_all_versions().wrap_connector(tcp), connections: Mutex::default() })
    }

    pub(super) async fn send(&self, mut request: http::Request<Body>) -> Result<Response, BoxError> {
        let connection = self.connection();
        request.extensions_mut().insert(Arc::downgrade(&connection));
        let exchange = self.stack.clone().oneshot(request);
        let (parts, body) = exchange.await?.into_parts();
        Ok(Response { status: parts.status, body, _stream: connection })
    }

    fn connection(&self) -> Arc<Connection> {
        let mut connections = self.connections.lock();
        if let Some(free) = connections.iter().find(|connection| Arc::strong_count(connection) <= STREAMS) {
            return free.clone();
        }
        let client = Client::builder(TokioExecutor::new())
            .timer(TokioTimer::new())
            .pool_timer(TokioTimer::new())
            .pool_idle_timeout(None)
            .http2_keep_alive_interval(Duration::from_secs(30))
            .http2_keep_alive_timeout(Duration::from_secs(15))
            .http2_keep_alive_while_idle(true)
            .http2_initial_stream_window_size(512 << 10)
            .http2_max_frame_size(64 << 10)
            .build(self.connector.clone());
        let connection = Arc::new(Connection { client, opened: false.into() });
        connections.push(connection.clone());
        connection
    }
}

async fn exchange(mut request: http::Request<Body>) -> Result<http::Response<ResponseBody>, BoxError> {
    let connection = request.extensions_mut().remove::<std::sync::Weak<Connection>>();
    let connection = connection.and_then(|connection| connection.upgrade()).ok_or("the request was abandoned")?;
    // Until a first answer shows that the server speaks HTTP/2, every request would dial for itself.
    let opened = connection.opened.lock().await;
    let _first = Some(opened).filter(|opened| !**opened).map(|mut opened| {
        *opened = true;
        opened
    });
    let response = connection.client.request(request).await;
    Ok(response?.map(|body| body.map_err(BoxError::from).boxed_unsync()))
}
