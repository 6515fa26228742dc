//! How a page follows the ConfigMap that it names.

use futures::{StreamExt, stream};
use k8s_openapi::api::{
    apps::v1::Deployment,
    core::v1::{ConfigMap, Service},
};
use serde_json::json;
use trueup_test::{ControlPlane, Match, TestNamespace, eventually};
use webpage_operator::{WebPage, operator};

use crate::{PLANE, apply_page, wait_served};

async fn apply_theme(ns: &TestNamespace, name: &str, style: &str) {
    let data = json!({"style.css": style});
    ns.apply_json(json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": data})).await;
}

#[tokio::test]
async fn a_theme_reaches_exactly_the_pages_that_name_it() {
    let ns = PLANE.namespace().await;
    let operator = ns.run(operator).await;
    apply_theme(&ns, "day", "white").await;
    apply_theme(&ns, "night", "black").await;
    for (page, theme) in [("a", Some("day")), ("b", Some("day")), ("c", Some("night")), ("d", None)] {
        apply_page(&ns, page, json!({"html": page, "theme": theme, "replicas": 0})).await;
        ns.wait_ready::<WebPage>(page).await;
    }
    operator.proxy().take_writes().await;

    apply_theme(&ns, "day", "gold").await;
    wait_served(&ns, "a", "style.css", "gold").await;
    wait_served(&ns, "b", "style.css", "gold").await;
    operator.proxy().assert_writes(&["patch configmaps a-html", "patch configmaps b-html"]).await;

    ns.patch::<WebPage>("b", json!({"spec": {"theme": "night"}})).await;
    wait_served(&ns, "b", "style.css", "black").await;
    operator.proxy().take_writes().await;
    apply_theme(&ns, "day", "blue").await;
    wait_served(&ns, "a", "style.css", "blue").await;
    operator.proxy().assert_writes(&["patch configmaps a-html"]).await;
}

#[tokio::test]
async fn a_page_waits_for_a_missing_theme_and_loses_nothing_when_it_goes() {
    let ns = PLANE.namespace().await;
    let _operator = ns.run(operator).await;
    apply_page(&ns, "shop", json!({"html": "open", "theme": "autumn"})).await;
    let why = ns.wait_condition::<WebPage>("shop", "Ready", "False").await;
    assert!(why.contains("autumn"), "{why}");
    assert!(ns.exists::<Service>("shop").await, "the Service waits for nothing");
    assert!(!ns.exists::<Deployment>("shop").await, "the Deployment comes after the ConfigMap");

    apply_theme(&ns, "autumn", "orange").await;
    ns.wait_ready::<WebPage>("shop").await;

    ns.delete::<ConfigMap>("autumn").await;
    ns.wait_condition::<WebPage>("shop", "Ready", "False").await;
    wait_served(&ns, "shop", "style.css", "orange").await;
    assert!(ns.exists::<Deployment>("shop").await);
}

#[tokio::test]
async fn a_thousand_pages_naming_a_thousand_themes_use_as_many_watches_as_one() {
    const PAGES: usize = 1000;
    let plane = ControlPlane::builder().crd::<WebPage>().api_server_only().start().await.unwrap();
    let ns = plane.namespace().await;
    let operator = ns.run(operator).await;
    let proxy = operator.proxy();
    // The themes do not exist yet, so each page follows its own at the cost of few writes.
    let add = async |n| apply_page(&ns, &format!("page-{n}"), json!({"html": "", "theme": format!("theme-{n}")})).await;
    add(0).await;
    ns.wait_condition::<WebPage>("page-0", "Ready", "False").await;
    let watches = proxy.open_watches().len();

    for hundred in (1..PAGES).collect::<Vec<_>>().chunks(100) {
        stream::iter(hundred).for_each_concurrent(16, |&n| add(n)).await;
        let last = hundred[hundred.len() - 1];
        eventually("each page has had a pass", async || proxy.requests(Match::write("webpages/status")).len() > last)
            .await;
    }
    for n in [0, PAGES / 2, PAGES - 1] {
        apply_theme(&ns, &format!("theme-{n}"), "green").await;
        wait_served(&ns, &format!("page-{n}"), "style.css", "green").await;
    }
    assert_eq!(proxy.open_watches().len(), watches);
}
