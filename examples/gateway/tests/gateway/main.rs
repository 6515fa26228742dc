//! The gateway on a real control plane, and its configuration in a real nginx.

mod nginx;
mod refusals;
mod routing;
mod scale;
mod workload;

use gateway_operator::{Flags, wire};
use k8s_openapi::api::{core::v1::ConfigMap, networking::v1::Ingress};
use serde_json::{Value, json};
use trueup::Operator;
use trueup_test::{ControlPlane, SharedControlPlane, TestNamespace};

// With no garbage collector, whatever goes was removed by the operator.
static PLANE: SharedControlPlane = SharedControlPlane::new(|| ControlPlane::builder().api_server_only());

fn with_flags(admin_service: bool, disruption_budget: bool) -> impl Fn() -> Operator + Send + Sync {
    move || wire(Operator::new("gateway-operator"), Flags { admin_service, disruption_budget })
}

fn operator() -> Operator {
    with_flags(false, false)()
}

async fn apply_service(ns: &TestNamespace, name: &str, port: u16) {
    let spec = json!({"ports": [{"name": "http", "port": port}]});
    ns.apply_json(json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": spec})).await;
}

fn backend(service: &str) -> Value {
    json!({"service": {"name": service, "port": {"name": "http"}}})
}

/// An Ingress of our class. Each route is a path type, a path and a Service.
fn ingress(name: &str, host: &str, routes: &[(&str, &str, &str)]) -> Value {
    let path = |&(kind, path, service)| json!({"pathType": kind, "path": path, "backend": backend(service)});
    let rule = json!({"host": host, "http": {"paths": routes.iter().map(path).collect::<Vec<_>>()}});
    json!({
        "apiVersion": "networking.k8s.io/v1", "kind": "Ingress", "metadata": {"name": name},
        "spec": {"ingressClassName": "trueup", "rules": [rule]},
    })
}

fn address(ingress: &Ingress) -> Value {
    json!(ingress)["status"]["loadBalancer"]["ingress"][0]["ip"].clone()
}

/// The address is published after the configuration is written.
async fn wait_served(ns: &TestNamespace, name: &str) -> Value {
    address(&ns.wait_until(name, |ingress| !address(ingress).is_null()).await)
}

async fn wait_unserved(ns: &TestNamespace, name: &str) {
    ns.wait_until(name, |ingress| address(ingress).is_null()).await;
}

async fn config(ns: &TestNamespace) -> String {
    ns.wait_for::<ConfigMap>("gateway").await.data.unwrap().remove("nginx.conf").unwrap()
}
