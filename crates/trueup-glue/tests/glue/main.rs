//! trueup-glue on a real control plane.

mod accounts;
mod expressions;
mod glues;
mod operators;
mod scale;
mod webpage;

use k8s_openapi::api::core::v1::ConfigMap;
use serde_json::{Value, json};
use trueup_glue::{Glue, GlueOperator};
use trueup_test::{ControlPlane, Identity, Launcher, SharedControlPlane, TestNamespace, TestOperator, rule};
use webpage_operator::WebPage;

static PLANE: SharedControlPlane =
    SharedControlPlane::new(|| ControlPlane::builder().crd::<Glue>().crd::<GlueOperator>().crd::<WebPage>());

const API: &str = "glue.trueup.dev/v1alpha1";
const WRITE: [&str; 4] = ["get", "create", "patch", "delete"];

/// Watches the whole cluster, as an installation does. A label keeps it from other tests' definitions.
async fn run(ns: &TestNamespace) -> TestOperator {
    let operator = |ns: &str| trueup_glue::operator(&format!("test={ns}")).namespace(ns).leader_election(false);
    ns.run(Launcher::custom(operator)).await
}

/// The ServiceAccount that [`glue`] names, with the right to write these core kinds.
async fn account(ns: &TestNamespace, resources: &[&str]) -> Identity {
    let account = ns.identity("glue").await;
    account.grant([rule("", resources, &WRITE)]).await;
    account
}

fn glue(ns: &TestNamespace, name: &str, mut spec: Value) -> Value {
    spec["serviceAccountName"] = "glue".into();
    json!({"apiVersion": API, "kind": "Glue", "metadata": {"name": name, "labels": {"test": ns.name()}}, "spec": spec})
}

async fn apply_glue(ns: &TestNamespace, name: &str, spec: Value) {
    ns.apply_json(glue(ns, name, spec)).await;
}

async fn apply_page(ns: &TestNamespace, name: &str, spec: Value) {
    let metadata = json!({"name": name, "labels": {"test": ns.name()}});
    ns.apply_json(json!({"apiVersion": "example.com/v1", "kind": "WebPage", "metadata": metadata, "spec": spec})).await;
}

fn config_map(name: &str, data: Value) -> Value {
    json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": data})
}

/// A child that is a ConfigMap of its own name.
fn child(name: &str, data: Value) -> Value {
    json!({"name": name, "resource": config_map(name, data)})
}

fn with(mut object: Value, pointer: &str, value: impl Into<Value>) -> Value {
    *pointer.split('/').skip(1).fold(&mut object, |place, key| &mut place[key]) = value.into();
    object
}

async fn data(ns: &TestNamespace, name: &str) -> Value {
    json!(ns.get::<ConfigMap>(name).await.data)
}

async fn wait_data(ns: &TestNamespace, name: &str, key: &str, value: &str) {
    ns.wait_until::<ConfigMap>(name, |found| json!(found)["data"][key] == value).await;
}

#[track_caller]
fn assert_says(message: &str, parts: &[&str]) {
    assert!(parts.iter().all(|part| message.contains(part)), "{message:?} should say {parts:?}");
}
