//! The operator on a real control plane, which the test kit installs and starts.

use k8s_openapi::api::core::v1::ConfigMap;
use serde_json::json;
use trueup_test::{ControlPlane, SharedControlPlane};

use crate::{Greeting, operator};

static PLANE: SharedControlPlane = SharedControlPlane::new(|| ControlPlane::builder().crd::<Greeting>());

#[tokio::test]
async fn a_greeting_gets_a_message_that_follows_it() {
    let ns = PLANE.namespace().await;
    let operator = ns.run(operator).await;
    let message = async || ns.wait_for::<ConfigMap>("hello").await.data.unwrap()["message"].clone();

    ns.apply_yaml(include_str!("../samples/greeting.yaml")).await;
    ns.wait_ready::<Greeting>("hello").await;
    assert_eq!(message().await, "Hello, world!");

    ns.patch::<Greeting>("hello", json!({"spec": {"to": "Kubernetes"}})).await;
    ns.wait_ready::<Greeting>("hello").await;
    assert_eq!(message().await, "Hello, Kubernetes!");

    operator.proxy().take_writes().await;
    ns.delete::<ConfigMap>("hello").await;
    assert_eq!(message().await, "Hello, Kubernetes!");
    operator.proxy().assert_writes(&["patch configmaps hello"]).await;

    operator.restart().await;
    operator.proxy().assert_no_writes().await;
}
