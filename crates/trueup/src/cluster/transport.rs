//! The way from a request to the server: the kubeconfig's address and credentials, then a connection.

use std::sync::Arc;

use bytes::Bytes;
use http::StatusCode;
use http_body_util::{BodyExt, combinators::UnsyncBoxBody};
use kube::client::{Body, ConfigExt};
use tower::{BoxError, ServiceBuilder, ServiceExt, util::BoxCloneSyncService};

use super::{Timeouts, pool::Pool};

type ResponseBody = UnsyncBoxBody<Bytes, BoxError>;

pub(super) struct Response {
    pub(super) status: StatusCode,
    pub(super) body: ResponseBody,
    /// Its place on a connection.
    _stream: http::Extensions,
}

pub(super) struct Transport(BoxCloneSyncService<http::Request<Body>, http::Response<ResponseBody>, BoxError>);

impl Transport {
    pub(super) fn new(config: &kube::Config, timeouts: Timeouts) -> Result<Self, BoxError> {
        if config.proxy_url.is_some() {
            // Only kube's own stack can tunnel.
            let mut config = config.clone();
            config.default_retry = false;
            let client = kube::Client::try_from(config)?;
            return Ok(Self(BoxCloneSyncService::new(tower::service_fn(move |request| {
                let client = client.clone();
                async move { Ok(client.send(request).await?.map(|body| body.map_err(BoxError::from).boxed_unsync())) }
            }))));
        }
        let pool = Arc::new(Pool::new(config, timeouts)?);
        let layers = ServiceBuilder::new()
            .layer(config.base_uri_layer())
            .option_layer(config.auth_layer()?)
            .layer(config.extra_headers_layer()?);
        Ok(Self(BoxCloneSyncService::new(layers.service_fn(move |request| exchange(pool.clone(), request)))))
    }

    pub(super) async fn send(&self, request: http::Request<Body>) -> Result<Response, BoxError> {
        let exchange = self.0.clone().oneshot(request);
        let (parts, body) = exchange.await?.into_parts();
        Ok(Response { status: parts.status, body, _stream: parts.extensions })
    }
}

async fn exchange(pool: Arc<Pool>, request: http::Request<Body>) -> Result<http::Response<ResponseBody>, BoxError> {
    Ok(pool.send(request).await?.map(|body| body.map_err(BoxError::from).boxed_unsync()))
}
