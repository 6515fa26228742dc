//! Webhooks, called by a real API server: the Booking operator's, and others that show what it does not.

mod admission;
mod bookings;
mod installation;
mod requests;
mod wiring;

use std::net::Ipv4Addr;

use base64::{Engine, prelude::BASE64_STANDARD};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{Client, Config, api::PostParams};
use serde_json::{Value, json};
use tokio::process::Command;
use trueup::Operator;
use trueup_test::{ControlPlane, Launcher, Package, ScratchDir, SharedControlPlane, TestNamespace};

static PLANE: SharedControlPlane = SharedControlPlane::new(|| {
    ControlPlane::builder().api_server_only().crds(booking_operator::operator().crds().to_vec())
});

/// Whether `kubectl apply` succeeds, and all that it prints.
async fn kubectl_apply(ns: &TestNamespace, yaml: &str) -> (bool, String) {
    let folder = ScratchDir::new().unwrap();
    std::fs::write(folder.path().join("objects.yaml"), yaml).unwrap();
    let mut kubectl = Command::new(Package::kubectl().program("kubectl").await.unwrap());
    kubectl.current_dir(folder.path()).arg("--kubeconfig").arg(ns.access().kubeconfig());
    let flags = ["apply", "--cache-dir=.", "--validate=false", "--filename=objects.yaml"];
    let output = kubectl.args(flags).output().await.unwrap();
    (output.status.success(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

/// Creates a ConfigMap, and returns it as stored, or the server's refusal.
async fn create(ns: &TestNamespace, name: &str) -> Result<ConfigMap, String> {
    let object = serde_json::from_value(json!({"metadata": {"name": name}})).unwrap();
    ns.api::<ConfigMap>().create(&PostParams::default(), &object).await.map_err(refusal)
}

fn refusal(error: kube::Error) -> String {
    match error {
        kube::Error::Api(status) => format!("{}: {}", status.code, status.message),
        other => panic!("{other}"),
    }
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(outcome: Result<T, impl ToString>, cause: &str) {
    let refusal = outcome.map_err(|error| error.to_string()).expect_err(cause);
    assert!(refusal.contains(cause), "{refusal}");
}

/// Runs an operator as it runs in a Pod, where nothing puts its webhooks on loopback.
fn as_in_a_pod(operator: impl Fn() -> Operator + Send + Sync + 'static) -> Launcher {
    Launcher::plain(move |config| {
        let operator = operator().config(config);
        async {
            operator.start().await?;
            std::future::pending().await
        }
    })
}

/// A client of a port on loopback that trusts the certificates in `pem`, and no others.
fn caller(port: u16, pem: &str) -> Client {
    let mut config = Config::new(format!("https://{}:{port}", Ipv4Addr::LOCALHOST).parse().unwrap());
    let bodies = pem.split("-----").skip(2).step_by(4);
    config.root_cert = Some(bodies.map(|body| BASE64_STANDARD.decode(body.replace('\n', "")).unwrap()).collect());
    config.try_into().unwrap()
}

/// The status and the body of the answer, if there is one.
async fn send(client: &Client, request: http::request::Builder, body: impl Into<Vec<u8>>) -> Option<(u16, String)> {
    let response = client.send(request.body(body.into().into()).unwrap()).await.ok()?;
    let status = response.status().as_u16();
    Some((status, String::from_utf8(response.into_body().collect_bytes().await.ok()?.into()).unwrap()))
}

/// Whether a new connection to the port is served with one of these certificates.
async fn serves(port: u16, pem: &str) -> bool {
    send(&caller(port, pem), http::Request::get("/"), "").await.is_some()
}

fn decoded(base64: &Value) -> String {
    String::from_utf8(BASE64_STANDARD.decode(base64.as_str().unwrap_or_default()).unwrap()).unwrap()
}

fn find<'a>(manifests: &'a [Value], kind: &str) -> &'a Value {
    manifests.iter().find(|object| object["kind"] == kind).unwrap_or_else(|| panic!("there is no {kind}"))
}
