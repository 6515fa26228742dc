//! Running a trueup operator in a test: one that mirrors each ConfigMap with data into a Secret.

use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube::ResourceExt;
use trueup::{Context, Controller, Dependent, Operator, Reconciler, Scope, object};
use trueup_test::{CrashSweep, TestOperator};

use crate::{PLANE, config_map};

struct Mirrors;

impl Reconciler for Mirrors {
    type Primary = ConfigMap;
}

fn mirroring(suffix: &'static str) -> Operator {
    let mirror = Dependent::new("mirror", move |map: &ConfigMap, _: &Context<ConfigMap>| -> trueup::Result<Secret> {
        object!({"metadata": {"name": format!("{}-{suffix}", map.name_any())}, "stringData": map.data})
    });
    let mirror = mirror.when(|map, _| Ok(map.name_any() == "a"));
    Operator::new("mirrors").controller(Controller::new("mirrors", Mirrors).dependent(mirror))
}

#[tokio::test]
async fn an_operator_serves_its_own_namespace_until_it_is_stopped_or_killed() {
    let ns = PLANE.namespace().await;
    let other = ns.sibling(&[]).await;
    let operator = ns.run(|| mirroring("v1")).await;
    other.create(&config_map("a", "1")).await;
    ns.create(&config_map("a", "1")).await;
    ns.wait_for::<Secret>("a-v1").await;
    operator.wait_log(ns.name()).await;

    operator.kill();
    ns.delete::<Secret>("a-v1").await;
    operator.proxy().quiet().await;
    assert!(!ns.exists::<Secret>("a-v1").await && !other.exists::<Secret>("a-v1").await);

    operator.restart().await;
    ns.wait_for::<Secret>("a-v1").await;
    operator.handle().set_scope(Scope::namespaces([other.name()])).unwrap();
    other.wait_for::<Secret>("a-v1").await;

    operator.stop().await;
    trueup_test::eventually("its watches are closed", async || operator.proxy().open_watches().is_empty()).await;
}

#[tokio::test]
async fn an_operator_that_cannot_start_gives_its_error() {
    let ns = PLANE.namespace().await;
    let operator = TestOperator::start(ns.proxy(), || mirroring("v1").controller(Controller::new("mirrors", Mirrors)));
    assert!(operator.failure().await.contains("\"mirrors\""));
}

#[tokio::test]
async fn a_sweep_goes_through_an_upgrade_and_a_deletion() {
    let sweep = CrashSweep::new(PLANE.get().await, || mirroring("v1"))
        .step("create", async |ns| {
            ns.create(&config_map("a", "1")).await;
            ns.wait_for::<Secret>("a-v1").await;
        })
        .upgrade(|| mirroring("v2"), async |ns| ns.wait_gone::<Secret>("a-v1").await)
        .step("delete", async |ns| {
            ns.delete::<ConfigMap>("a").await;
            ns.wait_gone::<Secret>("a-v2").await;
        });
    let report = sweep.run().await;
    assert!(report.writes >= 3 && report.crashes >= 6, "{report:?}");
}
