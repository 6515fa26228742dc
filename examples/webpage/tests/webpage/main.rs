//! The WebPage operator on a real control plane.

mod crashes;
mod operations;
mod pages;
mod themes;

use k8s_openapi::api::core::v1::ConfigMap;
use serde_json::{Value, json};
use trueup_test::{ControlPlane, SharedControlPlane, TestNamespace};
use webpage_operator::WebPage;

static PLANE: SharedControlPlane = SharedControlPlane::new(|| ControlPlane::builder().crd::<WebPage>());

async fn apply_page(ns: &TestNamespace, name: &str, spec: Value) {
    ns.apply_json(json!({"apiVersion": "example.com/v1", "kind": "WebPage", "metadata": {"name": name}, "spec": spec}))
        .await;
}

/// Waits until one of a page's files has this content.
async fn wait_served(ns: &TestNamespace, page: &str, file: &str, content: &str) {
    ns.wait_until::<ConfigMap>(&format!("{page}-html"), |files| json!(files)["data"][file] == content).await;
}
