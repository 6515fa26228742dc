//! The plain `kube::Client` that users get. It keeps the SDK's two promises about writes: none without the permit, and
//! none but a dry run under `plan`.

use http::{Method, Request};
use kube::client::Body;
use serde_json::{Map, Value, json};
use tower::BoxError;

use super::{Account, Cluster, Permit, unusable};
use crate::Error;

impl Cluster {
    pub(crate) fn client(&self, permit: Permit, account: Option<&Account>) -> Result<kube::Client, Error> {
        self.transport()?;
        let mut identity = http::HeaderMap::new();
        account.map(|account| self.impersonate(account, &mut identity)).transpose()?;
        // kube's own stack, since exec and port-forward need HTTP/1.1.
        let connect = || kube::Client::try_from(self.config.clone()).map_err(|error| unusable(&self.config, &error));
        let (plain, dry_run) = (self.plain.get_or_init(connect).clone()?, self.dry_run);
        let guarded = tower::service_fn(move |mut request: Request<Body>| {
            let (plain, permit) = (plain.clone(), permit.clone());
            request.headers_mut().extend(identity.clone());
            async move {
                if request.method() != Method::GET || request.headers().contains_key(http::header::UPGRADE) {
                    permit.check()?;
                    if dry_run {
                        request = as_dry_run(request).await?;
                    }
                }
                Ok::<_, BoxError>(plain.send(request).await?)
            }
        });
        Ok(kube::Client::new(guarded, &self.config.default_namespace))
    }
}

async fn as_dry_run(request: Request<Body>) -> Result<Request<Body>, BoxError> {
    let (mut parts, mut body) = request.into_parts();
    if parts.headers.contains_key(http::header::UPGRADE)
        || parts.uri.path().split('/').skip(5).any(|part| part == "proxy")
    {
        return Err("exec, attach, port-forward and proxy have no dry run: guard them with `cx.is_dry_run()`".into());
    }
    parts.uri = format!("{}?{}&dryRun=All", parts.uri.path(), parts.uri.query().unwrap_or_default()).parse()?;
    if parts.method == Method::DELETE {
        // The server ignores the query of a DELETE that has a body.
        let bytes = body.collect_bytes().await?;
        let mut options: Map<String, Value> =
            if bytes.is_empty() { Map::new() } else { serde_json::from_slice(&bytes)? };
        options.insert("dryRun".into(), json!(["All"]));
        parts.headers.remove(http::header::CONTENT_LENGTH);
        body = serde_json::to_vec(&options)?.into();
    }
    Ok(Request::from_parts(parts, body))
}
