//! `examples/glue/webpage.yaml`, in the scenarios of the Rust example.

use k8s_openapi::api::{
    apps::v1::Deployment,
    core::v1::{ConfigMap, Service},
    networking::v1::Ingress,
};
use serde_json::json;
use trueup_glue::GlueOperator;
use trueup_test::{Manifest, Match, TestNamespace, TestOperator};
use webpage_operator::WebPage;

use crate::{PLANE, apply_page, assert_says, config_map, wait_data, with};

const DEFINITION: &str = include_str!("../../../../examples/glue/webpage.yaml");

/// Runs the example under the namespace's name, with only the rights that `manifests` grants.
async fn start(ns: &TestNamespace) -> TestOperator {
    install(ns, DEFINITION).await;
    let selector = format!("test={}", ns.name());
    let operator = ns.run_with_own_rights(move || trueup_glue::operator(&selector)).await;
    ns.wait_ready::<GlueOperator>(ns.name()).await;
    operator
}

async fn install(ns: &TestNamespace, yaml: &str) -> Option<i64> {
    let [manifest] = &Manifest::from_yaml(yaml).unwrap()[..] else { panic!("the example is one object") };
    let metadata = json!({"name": ns.name(), "labels": {"test": ns.name()}});
    ns.apply_json(with(json!(manifest.object()), "/metadata", metadata)).await.metadata.generation
}

#[tokio::test]
async fn the_sample_becomes_ready_and_its_children_go_with_it() {
    let ns = PLANE.namespace().await;
    let _operator = start(&ns).await;

    ns.apply_yaml(include_str!("../../../../examples/glue/samples/hello.yaml")).await;
    let status = ns.wait_ready::<WebPage>("hello").await.status.unwrap();
    assert_eq!((status.ready_replicas, status.observed_generation), (2, 1));
    wait_data(&ns, "hello-html", "style.css", "body { background: gold }").await;
    assert!(ns.exists::<Ingress>("hello").await);

    let untidy = format!("\u{feff}# A comment\n---\n---\n{DEFINITION}---\n# Another\n---\n").replace('\n', "\r\n");
    assert_eq!(install(&ns, &untidy).await, Some(1), "it is the same definition");

    ns.delete::<WebPage>("hello").await;
    ns.wait_gone::<ConfigMap>("hello-html").await;
    ns.wait_gone::<Deployment>("hello").await;
    ns.wait_gone::<Service>("hello").await;
    ns.wait_gone::<Ingress>("hello").await;
    assert!(ns.exists::<ConfigMap>("sunny").await);
}

#[tokio::test]
async fn a_new_page_costs_four_writes_a_restart_none_and_drift_is_repaired() {
    let ns = PLANE.namespace().await;
    let operator = start(&ns).await;
    // The ledger learns of each kind once, so the first page pays for that.
    apply_page(&ns, "shop", json!({"html": "open"})).await;
    ns.wait_ready::<WebPage>("shop").await;
    operator.proxy().take_writes().await;

    ns.hold_pods();
    apply_page(&ns, "new", json!({"html": "2"})).await;
    assert_says(&ns.wait_condition::<WebPage>("new", "Ready", "False").await, &["Deployment", "0 of 1 replicas"]);
    ns.wait_until::<Deployment>("new", |server| json!(server)["status"]["replicas"] == 1).await;
    let writes =
        ["patch configmaps new-html", "patch deployments new", "patch services new", "patch webpages/status new"];
    operator.proxy().assert_writes(&writes).await;

    operator.restart().await;
    operator.proxy().wait_for(Match::watch("deployments")).await;
    operator.proxy().assert_no_writes().await;

    ns.patch::<ConfigMap>("shop-html", json!({"data": {"index.html": "closed"}})).await;
    wait_data(&ns, "shop-html", "index.html", "open").await;
    ns.delete::<Service>("shop").await;
    ns.wait_for::<Service>("shop").await;
    operator.proxy().assert_writes(&["patch configmaps shop-html", "patch services shop"]).await;
    ns.patch::<Deployment>("shop", json!({"spec": {"replicas": 0}})).await;
    ns.wait_until::<Deployment>("shop", |server| json!(server)["spec"]["replicas"] == 1).await;

    operator.stop().await;
    ns.patch::<ConfigMap>("shop-html", json!({"data": {"index.html": "closed"}})).await;
    ns.delete::<Deployment>("shop").await;
    operator.restart().await;
    wait_data(&ns, "shop-html", "index.html", "open").await;
    ns.wait_for::<Deployment>("shop").await;
}

#[tokio::test]
async fn a_page_waits_for_its_theme_follows_it_and_has_an_ingress_while_exposed_and_served() {
    let ns = PLANE.namespace().await;
    let operator = start(&ns).await;
    let theme = async |name, style| ns.apply_json(config_map(name, json!({"style.css": style}))).await;
    ns.hold_pods();
    apply_page(&ns, "shop", json!({"html": "open", "theme": "day", "exposed": true})).await;
    assert_says(&ns.wait_condition::<WebPage>("shop", "Ready", "False").await, &["day"]);
    assert!(ns.exists::<Service>("shop").await, "the Service waits for nothing");
    assert!(!ns.exists::<Deployment>("shop").await, "the Deployment comes after the ConfigMap");

    theme("day", "white").await;
    ns.wait_until::<WebPage>("shop", |page| json!(page.status).to_string().contains("0 of 1 replicas")).await;
    assert!(!ns.exists::<Ingress>("shop").await);
    ns.release_pods();
    let ingress = json!(ns.wait_for::<Ingress>("shop").await);
    assert_eq!(ingress["spec"]["rules"][0]["host"], format!("shop.{}.example.com", ns.name()));
    ns.patch::<WebPage>("shop", json!({"spec": {"exposed": false}})).await;
    ns.wait_gone::<Ingress>("shop").await;
    ns.wait_ready::<WebPage>("shop").await;

    theme("night", "black").await;
    for (page, theme) in [("a", Some("day")), ("b", Some("night")), ("c", None)] {
        apply_page(&ns, page, json!({"html": page, "theme": theme, "replicas": 0})).await;
        ns.wait_ready::<WebPage>(page).await;
    }
    operator.proxy().take_writes().await;
    theme("day", "gold").await;
    wait_data(&ns, "a-html", "style.css", "gold").await;
    wait_data(&ns, "shop-html", "style.css", "gold").await;
    operator.proxy().assert_writes(&["patch configmaps a-html", "patch configmaps shop-html"]).await;

    ns.delete::<ConfigMap>("day").await;
    ns.wait_condition::<WebPage>("shop", "Ready", "False").await;
    wait_data(&ns, "shop-html", "style.css", "gold").await;
    assert!(ns.exists::<Deployment>("shop").await);
    assert_eq!(ns.get::<WebPage>("shop").await.status.unwrap().ready_replicas, 1);
}
