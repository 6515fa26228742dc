//! A mutating admission webhook on loopback.

use std::{net::SocketAddr, sync::Arc};

use axum::{Json, Router, routing::post, serve::Listener};
use base64::{Engine, prelude::BASE64_STANDARD};
use k8s_openapi::api::apps::v1::Deployment;
use kube::{api::PostParams, client::ConfigExt};
use serde_json::{Value, json};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::{
    TlsAcceptor,
    rustls::{ServerConfig, pki_types::PrivateKeyDer},
    server::TlsStream,
};
use trueup_test::{TestNamespace, eventually};

use crate::stage::workload;

struct Tls(TcpListener, TlsAcceptor);

impl Listener for Tls {
    type Io = TlsStream<TcpStream>;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (Self::Io, SocketAddr) {
        loop {
            let (stream, peer) = Listener::accept(&mut self.0).await;
            if let Ok(stream) = self.1.accept(stream).await {
                return (stream, peer);
            }
        }
    }

    fn local_addr(&self) -> std::io::Result<SocketAddr> {
        self.0.local_addr()
    }
}

/// Makes this JSON patch to every Deployment that is written in the namespace, until the test ends.
pub(crate) async fn mutate_deployments(ns: &TestNamespace, patch: Value) {
    let issued = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    let key = PrivateKeyDer::try_from(issued.signing_key.serialize_der()).unwrap();
    let config = ServerConfig::builder_with_provider(
        ns.access().config().rustls_client_config().unwrap().crypto_provider().clone(),
    );
    let config = config.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
    let config = config.with_single_cert(vec![issued.cert.der().clone()], key).unwrap();
    let listener = Tls(TcpListener::bind("127.0.0.1:0").await.unwrap(), Arc::new(config).into());
    let url = format!("https://{}/", listener.local_addr().unwrap());

    let patch = BASE64_STANDARD.encode(patch.to_string());
    let review = move |Json(review): Json<Value>| async move {
        let response =
            json!({"uid": review["request"]["uid"], "allowed": true, "patchType": "JSONPatch", "patch": patch});
        Json(json!({"apiVersion": review["apiVersion"], "kind": review["kind"], "response": response}))
    };
    tokio::spawn(axum::serve(listener, Router::new().route("/", post(review))).into_future());

    ns.apply_json(json!({
        "apiVersion": "admissionregistration.k8s.io/v1", "kind": "MutatingWebhookConfiguration",
        "metadata": {"name": ns.name()},
        "webhooks": [{
            "name": "mutate.example.com", "admissionReviewVersions": ["v1"], "sideEffects": "None", "timeoutSeconds": 30,
            "clientConfig": {"url": url, "caBundle": BASE64_STANDARD.encode(issued.cert.pem())},
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": ns.name()}},
            "rules": [{"apiGroups": ["apps"], "apiVersions": ["v1"], "resources": ["deployments"], "operations": ["CREATE", "UPDATE"]}],
        }],
    }))
    .await;
    let probe: Deployment =
        serde_json::from_value(json!({"metadata": {"name": "probe"}, "spec": workload("probe", "unchanged")})).unwrap();
    eventually("the webhook is in force", async || {
        let trial = ns.api().create(&PostParams { dry_run: true, field_manager: None }, &probe).await;
        trial.is_ok_and(|admitted| !json!(admitted).to_string().contains("unchanged"))
    })
    .await;
}
