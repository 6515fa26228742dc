//! What a page makes, what that costs, and how it is kept.

use k8s_openapi::api::{
    apps::v1::Deployment,
    core::v1::{ConfigMap, Service},
    networking::v1::Ingress,
};
use serde_json::json;
use trueup_test::Match;
use webpage_operator::{WebPage, operator};

use crate::{PLANE, apply_page, wait_served};

#[tokio::test]
async fn the_sample_becomes_ready_and_its_children_go_with_it() {
    let ns = PLANE.namespace().await;
    let _operator = ns.run(operator).await;

    ns.apply_yaml(include_str!("../../samples/hello.yaml")).await;
    let status = ns.wait_ready::<WebPage>("hello").await.status.unwrap();
    assert_eq!((status.ready_replicas, status.observed_generation), (2, 1));
    wait_served(&ns, "hello", "style.css", "body { background: gold }").await;
    assert!(ns.exists::<Ingress>("hello").await);

    ns.delete::<WebPage>("hello").await;
    ns.wait_gone::<ConfigMap>("hello-html").await;
    ns.wait_gone::<Deployment>("hello").await;
    ns.wait_gone::<Service>("hello").await;
    ns.wait_gone::<Ingress>("hello").await;
    assert!(ns.exists::<ConfigMap>("sunny").await);
}

#[tokio::test]
async fn a_new_page_costs_four_writes_and_an_idle_or_restarted_operator_none() {
    let ns = PLANE.namespace().await;
    let operator = ns.run(operator).await;
    // The ledger learns of each kind once, so the first page pays for that.
    apply_page(&ns, "first", json!({"html": "1", "exposed": true})).await;
    ns.wait_ready::<WebPage>("first").await;
    operator.proxy().take_writes().await;

    ns.hold_pods();
    apply_page(&ns, "new", json!({"html": "2"})).await;
    let why = ns.wait_condition::<WebPage>("new", "Ready", "False").await;
    assert!(why.contains("Deployment") && why.contains("0 of 1 replicas"), "{why}");
    ns.wait_until::<Deployment>("new", |server| json!(server)["status"]["replicas"] == 1).await;
    let writes =
        ["patch configmaps new-html", "patch deployments new", "patch services new", "patch webpages/status new"];
    operator.proxy().assert_writes(&writes).await;

    operator.proxy().quiet().await;
    let idle = operator.proxy().requests(Match::all());
    assert!(idle.is_empty(), "{idle:?}");
    operator.restart().await;
    operator.proxy().assert_no_writes().await;
}

#[tokio::test]
async fn hand_edits_and_deletions_of_children_are_repaired() {
    let ns = PLANE.namespace().await;
    let operator = ns.run(operator).await;
    apply_page(&ns, "shop", json!({"html": "open"})).await;
    ns.wait_ready::<WebPage>("shop").await;
    operator.proxy().take_writes().await;

    ns.patch::<ConfigMap>("shop-html", json!({"data": {"index.html": "closed"}})).await;
    wait_served(&ns, "shop", "index.html", "open").await;
    ns.delete::<Service>("shop").await;
    ns.wait_for::<Service>("shop").await;
    operator.proxy().assert_writes(&["patch configmaps shop-html", "patch services shop"]).await;

    ns.patch::<Deployment>("shop", json!({"spec": {"replicas": 0}})).await;
    ns.wait_until::<Deployment>("shop", |server| json!(server)["spec"]["replicas"] == 1).await;

    operator.stop().await;
    ns.patch::<ConfigMap>("shop-html", json!({"data": {"index.html": "closed"}})).await;
    ns.delete::<Deployment>("shop").await;
    operator.restart().await;
    wait_served(&ns, "shop", "index.html", "open").await;
    ns.wait_for::<Deployment>("shop").await;
}

#[tokio::test]
async fn a_page_has_an_ingress_while_it_is_exposed_and_only_once_it_is_served() {
    let ns = PLANE.namespace().await;
    let _operator = ns.run(operator).await;
    ns.hold_pods();
    apply_page(&ns, "shop", json!({"html": "open", "exposed": true})).await;
    ns.wait_condition::<WebPage>("shop", "Ready", "False").await;
    assert!(!ns.exists::<Ingress>("shop").await);

    ns.release_pods();
    let ingress = json!(ns.wait_for::<Ingress>("shop").await);
    assert_eq!(ingress["spec"]["rules"][0]["host"], format!("shop.{}.example.com", ns.name()));

    ns.patch::<WebPage>("shop", json!({"spec": {"exposed": false}})).await;
    ns.wait_gone::<Ingress>("shop").await;
    ns.wait_ready::<WebPage>("shop").await;
}
