//! The plain `kube::Client` that users get. It keeps the SDK's promises about writes: none without the permit, none
//! but a dry run under `plan`, and no value of a Secret in a refusal.

use http::{Method, Request, Response};
use kube::{client::Body, core::Status};
use serde_json::{Map, Value, json};
use tower::BoxError;

use super::{Account, Cluster, Permit, request::is_from_rbac, unusable};
use crate::{Error, redact};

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
                let is_secret = request.method() != Method::GET
                    && matches!(segments(request.uri())[..], ["api", _, "namespaces", _, "secrets", ..]);
                let response = plain.send(request).await?;
                if is_secret && !response.status().is_success() { withhold(response).await } else { Ok(response) }
            }
        });
        Ok(kube::Client::new(guarded, &self.config.default_namespace))
    }
}

fn segments(uri: &http::Uri) -> Vec<&str> {
    uri.path().split('/').filter(|segment| !segment.is_empty()).collect()
}

/// Takes the free text out of a refusal, before kube logs it and the caller passes it on.
async fn withhold(response: Response<Body>) -> Result<Response<Body>, BoxError> {
    let (mut parts, body) = response.into_parts();
    let mut status = serde_json::from_slice::<Status>(&body.collect_bytes().await?)
        .unwrap_or_else(|_| Status::failure("", "").with_code(parts.status.as_u16()));
    if !is_from_rbac(&status.message) {
        status.message = redact::status(&status, true);
    }
    status
        .details
        .iter_mut()
        .flat_map(|details| &mut details.causes)
        .for_each(|cause| cause.message.clone_from(&cause.reason));
    parts.headers.remove(http::header::CONTENT_LENGTH);
    Ok(Response::from_parts(parts, serde_json::to_vec(&status)?.into()))
}

async fn as_dry_run(request: Request<Body>) -> Result<Request<Body>, BoxError> {
    let (mut parts, mut body) = request.into_parts();
    if parts.headers.contains_key(http::header::UPGRADE)
        || matches!(
            segments(&parts.uri)[..],
            ["api", _, "nodes", _, "proxy", ..] | ["api", _, "namespaces", _, _, _, "proxy", ..]
        )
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
