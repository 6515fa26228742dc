//! The operator is stopped dead at each of its writes.

use k8s_openapi::api::{
    apps::v1::Deployment,
    core::v1::{ConfigMap, Secret, Service},
    networking::v1::Ingress,
};
use serde_json::json;
use trueup::{Controller, Dependent, Operator, Reconciler, Result, object};
use trueup_test::CrashSweep;
use webpage_operator::{WebPage, operator};

use crate::{PLANE, apply_page};

/// A version that made a kind of object which today's does not mention.
fn earlier_version() -> Operator {
    struct Pages;
    impl Reconciler for Pages {
        type Primary = WebPage;
    }
    let key = Dependent::new("key", |_, _| -> Result<Secret> { object!({"metadata": {"name": "key"}}) });
    Operator::new("webpage-operator").controller(Controller::new("pages", Pages).dependent(key))
}

#[tokio::test]
async fn a_page_survives_a_crash_at_any_write() {
    let report = CrashSweep::new(PLANE.get().await, earlier_version)
        .parallel_runs(16)
        .step("create", async |ns| {
            apply_page(ns, "shop", json!({"html": "open", "replicas": 0, "exposed": true})).await;
            ns.wait_for::<Secret>("key").await;
        })
        .upgrade(operator, async |ns| {
            ns.wait_ready::<WebPage>("shop").await;
            ns.wait_gone::<Secret>("key").await;
        })
        .step("change", async |ns| {
            ns.patch::<WebPage>("shop", json!({"spec": {"html": "closed", "exposed": false}})).await;
            ns.wait_ready::<WebPage>("shop").await;
            ns.wait_gone::<Ingress>("shop").await;
        })
        .step("delete", async |ns| {
            ns.delete::<WebPage>("shop").await;
            ns.wait_gone::<ConfigMap>("shop-html").await;
            ns.wait_gone::<Deployment>("shop").await;
            ns.wait_gone::<Service>("shop").await;
        })
        .run()
        .await;
    assert!(report.crashes >= 20, "{report:?}");
}
