//! Dependents that are sets.

use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube::ResourceExt;
use serde_json::json;
use trueup::{Dependent, Query};
use trueup_test::{Fault, Match, eventually};

use crate::stage::*;

/// A ConfigMap for each word of the Widget's text.
fn words() -> Dependent<Widget, ConfigMap> {
    Dependent::many("words", |widget: &Widget, _| {
        Ok(widget.spec.text.split_whitespace().map(|word| config_map(word, "")).collect::<Vec<_>>())
    })
}

#[tokio::test]
async fn a_set_grows_and_shrinks_and_goes_when_it_is_switched_off() {
    let (ns, _operator) = ready(version(|c| c.dependent(words().when(|widget, _| Ok(widget.spec.count == 0))))).await;
    let first = uid::<ConfigMap>(&ns, "one").await;

    for text in ["one three two", "four one"] {
        converge(&ns, json!({"text": text})).await;
        assert_eq!(maps(&ns).await.join(" "), text);
    }
    assert_eq!(uid::<ConfigMap>(&ns, "one").await, first);
    converge(&ns, json!({"count": 1})).await;
    assert_eq!(maps(&ns).await, [""; 0]);
}

#[tokio::test]
async fn a_refused_member_stops_no_other_and_what_the_failed_pass_made_is_pruned_later() {
    let (ns, operator) = ready(version(|c| c.dependent(words()))).await;

    edit(&ns, json!({"text": "NOT_A_NAME two"})).await;
    unready(&ns, "Rejected", "NOT_A_NAME").await;
    assert_eq!(maps(&ns).await, ["one", "two"]);

    operator.kill();
    edit(&ns, json!({"text": ""})).await;
    operator.restart().await;
    ns.wait_ready::<Widget>("w").await;
    assert_eq!(maps(&ns).await, [""; 0]);
}

#[tokio::test]
async fn a_set_follows_objects_that_are_only_read_and_is_ready_when_all_its_members_are() {
    let (ns, _operator) = ready(version(|c| {
        let receipts = Dependent::<Widget, _>::many("receipts", |_, cx| {
            let orders = cx.list(Query::<Secret>::all().local())?;
            Ok(orders.into_iter().map(|order| config_map(&order.name_any(), "")))
        });
        c.reads::<Secret>().dependent(receipts.ready(|receipt, _, _| Ok(receipt.name_any() != "b")))
    }))
    .await;

    for name in ["a", "b"] {
        ns.apply_json(json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}})).await;
    }
    unready(&ns, "NotReady", "/b: its readiness rule is not met").await;
    ns.delete::<Secret>("b").await;
    ns.wait_ready::<Widget>("w").await;
    assert_eq!(maps(&ns).await, ["a"]);
}

#[tokio::test]
async fn the_members_of_a_set_are_applied_sixteen_at_a_time() {
    let (ns, operator) = ready(version(|c| c.dependent(words()))).await;
    let held = operator.proxy().always(Match::patch("configmaps"), Fault::HoldRequest);

    edit(&ns, json!({"text": (0..20).map(|at| format!("m{at} ")).collect::<String>()})).await;
    eventually("a batch is under way", async || held.hits() >= 16).await;
    assert_eq!((maps(&ns).await, held.hits()), (vec!["one".into()], 16));
    held.lift();
    ns.wait_ready::<Widget>("w").await;
    assert_eq!(maps(&ns).await.len(), 20);
}

#[tokio::test]
async fn one_change_in_a_set_of_a_thousand_costs_one_write() {
    let (ns, operator) = start(version(|c| {
        c.dependent(Dependent::many("shards", |widget: &Widget, _| {
            let shard = |at| config_map(&format!("shard-{at}"), if at == 500 { &widget.spec.text } else { "" });
            Ok((0..1000).map(shard).collect::<Vec<_>>())
        }))
    }))
    .await;
    ns.with_patience(std::time::Duration::from_mins(5)).wait_ready::<Widget>("w").await;
    operator.proxy().clear();

    converge(&ns, json!({"text": "two"})).await;
    assert_eq!(writes(&operator), ["patch configmaps shard-500"]);
    assert_settled(&ns, &operator).await;
}
