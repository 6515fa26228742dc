//! How the gateway installs and upgrades its own nginx.

use k8s_openapi::api::{
    apps::v1::Deployment,
    core::v1::{ConfigMap, Service},
    networking::v1::Ingress,
    policy::v1::PodDisruptionBudget,
};
use serde_json::json;
use trueup::Scope;
use trueup_test::{CrashSweep, Launcher, Match, eventually};

use crate::{PLANE, apply_service, config, ingress, operator, wait_served, with_flags};

#[tokio::test]
async fn installed_from_its_manifests_it_serves_the_sample_and_an_upgrade_without_flags_prunes() {
    let ns = PLANE.namespace().await;
    let first = ns.install(with_flags(true, true)).await;
    let empty = json!(ns.wait_for::<Deployment>("gateway").await);
    ns.wait_for::<Service>("gateway-admin").await;
    ns.wait_for::<PodDisruptionBudget>("gateway").await;

    ns.apply_yaml(include_str!("../../samples/shop.yaml")).await;
    let address = wait_served(&ns, "shop").await;
    assert!(config(&ns).await.contains("shop.example.com"));
    let rolled = json!(ns.get::<Deployment>("gateway").await);
    assert_ne!(rolled["spec"]["template"], empty["spec"]["template"], "nginx rolls with its configuration");
    ns.apply_json(ingress("lost", "example.com", &[("Prefix", "/", "nowhere")])).await;
    ns.wait_event::<Ingress>("lost", "NoBackend").await;

    first.stop().await;
    let second = ns.install(operator).await;
    ns.wait_gone::<Service>("gateway-admin").await;
    ns.wait_gone::<PodDisruptionBudget>("gateway").await;
    assert_eq!(json!(ns.get::<Service>("gateway").await)["spec"]["clusterIP"], address);
    assert_eq!(json!(ns.get::<Deployment>("gateway").await)["metadata"]["uid"], rolled["metadata"]["uid"]);
    for operator in [first, second] {
        assert_eq!(operator.proxy().requests(Match::all().when(|request| request.status == Some(403))).len(), 0);
    }
}

#[tokio::test]
async fn it_serves_other_namespaces_and_keeps_its_own_objects_at_home() {
    let home = PLANE.namespace().await;
    let shop = home.sibling(&[]).await;
    let scope = Scope::namespaces([shop.name()]);
    let placed = move |home: &str| operator().namespace(home).scope(scope.clone());
    let _operator = home.run(Launcher::custom(placed)).await;

    shop.apply_yaml(include_str!("../../samples/shop.yaml")).await;
    assert_eq!(wait_served(&shop, "shop").await, json!(home.get::<Service>("gateway").await)["spec"]["clusterIP"]);
    assert!(config(&home).await.contains("shop.example.com"));
    assert!(!shop.exists::<ConfigMap>("gateway").await);
}

#[tokio::test]
async fn a_configuration_that_outgrows_its_config_map_leaves_the_last_in_use() {
    let ns = PLANE.namespace().await;
    let operator = ns.run(operator).await;
    ns.apply_yaml(include_str!("../../samples/shop.yaml")).await;
    wait_served(&ns, "shop").await;
    let before = config(&ns).await;

    let paths: Vec<_> = (0..600).map(|n| format!("/{n:01000}")).collect();
    let routes: Vec<_> = paths.iter().map(|path| ("Prefix", path.as_str(), "shop")).collect();
    ns.apply_json(ingress("huge", "example.com", &routes)).await;
    let event = operator.proxy().wait_for(Match::write("events")).await;
    assert_eq!(event.json()["reason"], "TooLarge");
    assert_eq!(config(&ns).await, before);
}

#[tokio::test]
async fn the_gateway_survives_a_crash_at_any_write() {
    let report = CrashSweep::new(PLANE.get().await, with_flags(true, true))
        .parallel_runs(20)
        .step("create", async |ns| {
            ns.wait_for::<Deployment>("gateway").await;
            ns.wait_for::<Service>("gateway-admin").await;
            ns.wait_for::<PodDisruptionBudget>("gateway").await;
        })
        .step("change", async |ns| {
            apply_service(ns, "shop", 80).await;
            ns.apply_json(ingress("shop", "example.com", &[("Prefix", "/", "shop")])).await;
            wait_served(ns, "shop").await;
        })
        .upgrade(operator, async |ns| {
            ns.wait_gone::<Service>("gateway-admin").await;
            ns.wait_gone::<PodDisruptionBudget>("gateway").await;
        })
        .step("delete", async |ns| {
            ns.delete::<Ingress>("shop").await;
            eventually("its route is gone", async || !config(ns).await.contains("example.com")).await;
        })
        .normalise(|object| {
            // Each run's backend has a cluster IP of its own.
            if let Some(config) = object.pointer_mut("/data/nginx.conf") {
                let words = config.as_str().unwrap().split(' ');
                *config = words.filter(|word| !word.starts_with("http://")).collect::<Vec<_>>().join(" ").into();
            }
        })
        .run()
        .await;
    assert!(report.crashes >= 24, "{report:?}");
}
