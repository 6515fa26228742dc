//! A GlueOperator's life, and how far its parents' values reach.

use k8s_openapi::api::core::v1::{ConfigMap, Namespace};
use kube::{Api, ResourceExt, api::Patch};
use serde_json::{Value, json};
use trueup_glue::GlueOperator;
use trueup_test::{Launcher, Match, TestNamespace, eventually};
use webpage_operator::WebPage;

use crate::{API, PLANE, apply_page, assert_says, child, config_map, data, run, wait_data, with};

/// For this test's WebPages.
fn definition(ns: &TestNamespace, mut spec: Value) -> Value {
    let selector = format!("test={}", ns.name());
    spec["parent"] =
        json!({"apiVersion": "example.com/v1", "kind": "WebPage", "labelSelector": selector, "conditions": true});
    let metadata = json!({"name": ns.name(), "labels": {"test": ns.name()}});
    json!({"apiVersion": API, "kind": "GlueOperator", "metadata": metadata, "spec": spec})
}

/// A ConfigMap named after the parent.
fn named(name: &str, data: Value) -> Value {
    with(child(name, data), "/resource/metadata/name", format!("${{parent.metadata.name}}-{name}"))
}

/// Each page gets a child beside it, and one in `other`, for which it needs a finalizer.
fn spanning(ns: &TestNamespace, other: &TestNamespace, value: &str) -> Value {
    let far = with(named("far", json!({})), "/resource/metadata/namespace", other.name());
    definition(ns, json!({"allowedNamespaces": [other.name()], "children": [named("near", json!({"v": value})), far]}))
}

#[tokio::test]
async fn a_definition_starts_changes_and_stops_a_controller_and_its_deletion_keeps_the_children() {
    let ns = PLANE.namespace().await;
    let (other, operator) = (ns.sibling(&[]).await, run(&ns).await);
    let is_watching = || operator.proxy().open_watches().iter().any(|watch| Match::watch("webpages").matches(watch));
    apply_page(&ns, "a", json!({"html": ""})).await;
    apply_page(&ns, "b", json!({"html": ""})).await;
    assert!(!is_watching());

    ns.apply_json(spanning(&ns, &other, "one")).await;
    for page in ["a", "b"] {
        assert!(!ns.wait_ready::<WebPage>(page).await.finalizers().is_empty());
    }
    ns.apply_json(spanning(&ns, &other, "two")).await;
    wait_data(&ns, "b-near", "v", "two").await;

    // From here on `b` is not selected, and holds a finalizer all the same.
    ns.patch::<WebPage>("a", json!({"metadata": {"labels": {"tier": "gold"}}})).await;
    let narrower = format!("test={},tier=gold", ns.name());
    ns.apply_json(with(spanning(&ns, &other, "three"), "/spec/parent/labelSelector", narrower)).await;
    wait_data(&ns, "a-near", "v", "three").await;

    let rekinded = Patch::Merge(json!({"spec": {"parent": {"kind": "Other"}}}));
    let refusal = Api::<GlueOperator>::all(ns.client()).patch(ns.name(), &Default::default(), &rekinded).await;
    assert_says(&refusal.unwrap_err().to_string(), &["cannot change"]);

    ns.delete::<GlueOperator>(ns.name()).await;
    ns.wait_gone::<GlueOperator>(ns.name()).await;
    eventually("the watch of parents has stopped", async || !is_watching()).await;
    for (page, value) in [("a", "three"), ("b", "two")] {
        assert!(ns.get::<WebPage>(page).await.finalizers().is_empty());
        assert_eq!(data(&ns, &format!("{page}-near")).await, json!({"v": value}));
        assert!(other.exists::<ConfigMap>(&format!("{page}-far")).await);
    }

    ns.apply_json(spanning(&ns, &other, "four")).await;
    wait_data(&ns, "b-near", "v", "four").await;
    ns.wait_until::<WebPage>("b", |page| !page.finalizers().is_empty()).await;

    // Also when somebody forces the deletion.
    operator.proxy().quiet().await;
    ns.patch::<GlueOperator>(ns.name(), json!({"metadata": {"annotations": {"trueup.dev/skip-cleanup": "true"}}}))
        .await;
    ns.delete::<GlueOperator>(ns.name()).await;
    ns.wait_until::<WebPage>("b", |page| page.finalizers().is_empty()).await;
    assert!(other.exists::<ConfigMap>("b-far").await);
}

#[tokio::test]
async fn a_mistake_in_a_definition_leaves_children_alone_and_parents_deletable() {
    let ns = PLANE.namespace().await;
    let (other, operator) = (ns.sibling(&[]).await, run(&ns).await);
    ns.apply_json(spanning(&ns, &other, "old")).await;
    for page in ["a", "b", "c"] {
        apply_page(&ns, page, json!({"html": ""})).await;
        ns.wait_ready::<WebPage>(page).await;
    }
    let mistakes = [
        ("a", "/spec/parentStatus/readyReplicas", "${nobody.status}", "spec.parentStatus.readyReplicas: unknown name"),
        ("b", "/spec/parent/labelSelector", "tier in (", "spec.parent.labelSelector: "),
    ];
    for (page, pointer, mistake, says) in mistakes {
        ns.apply_json(with(spanning(&ns, &other, "new"), pointer, mistake)).await;
        assert_says(&ns.wait_condition::<GlueOperator>(ns.name(), "Stalled", "True").await, &[says]);
        operator.restart().await;
        ns.delete::<WebPage>(page).await;
        ns.wait_gone::<WebPage>(page).await;
        assert!(!other.exists::<ConfigMap>(&format!("{page}-far")).await);
        assert_eq!(data(&ns, "c-near").await, json!({"v": "old"}));
    }

    // Mended while the process is down, with a child less.
    operator.stop().await;
    ns.apply_json(definition(&ns, json!({"children": [named("near", json!({"v": "new"}))]}))).await;
    operator.restart().await;
    other.wait_gone::<ConfigMap>("c-far").await;
    ns.wait_until::<WebPage>("c", |page| page.finalizers().is_empty()).await;
    wait_data(&ns, "c-near", "v", "new").await;

    let typo = format!("{}-typo", ns.name());
    let unserved = with(definition(&ns, json!({})), "/spec/parent/kind", "WebPaje");
    ns.apply_json(with(unserved, "/metadata/name", &*typo)).await;
    assert_says(&ns.wait_condition::<GlueOperator>(&typo, "Ready", "False").await, &["WebPaje"]);
    ns.delete::<GlueOperator>(&typo).await;
    ns.wait_gone::<GlueOperator>(&typo).await;
}

#[tokio::test]
async fn a_plan_covers_the_parents_and_a_sharded_process_refuses_them() {
    let ns = PLANE.namespace().await;
    ns.apply_json(definition(&ns, json!({"children": [named("near", json!({}))]}))).await;
    apply_page(&ns, "a", json!({"html": ""})).await;
    let operator = |ns: &str| trueup_glue::operator(&format!("test={ns}")).namespace(ns);
    let plan = operator(ns.name()).config(ns.control_plane().config()).plan().await.unwrap();
    assert!(plan.changes().contains(&format!("create ConfigMap {}/a-near", ns.name())), "{plan}");

    let _sharded = ns.run(Launcher::custom(move |ns| operator(ns).shards(2))).await;
    assert_says(&ns.wait_condition::<GlueOperator>(ns.name(), "Stalled", "True").await, &["--shards"]);
    assert!(!ns.exists::<ConfigMap>("a-near").await);
}

#[tokio::test]
async fn a_parent_reaches_another_namespace_only_if_the_definition_allows_it() {
    let ns = PLANE.namespace().await;
    let (other, _operator) = (ns.sibling(&[]).await, run(&ns).await);
    other.apply_json(config_map("source", json!({"v": "theirs"}))).await;
    ns.apply_json(config_map("source", json!({"v": "ours"}))).await;
    let source = json!({"name": "source", "apiVersion": "v1", "kind": "ConfigMap", "resourceName": "source", "namespace": "${parent.spec.?theme}"});
    let copy =
        with(named("copy", json!({"v": "${source.data.v}"})), "/resource/metadata/namespace", "${parent.spec.html}");
    let steerable = definition(&ns, json!({"related": [source], "children": [copy]}));
    ns.apply_json(steerable.clone()).await;

    apply_page(&ns, "modest", json!({"html": ns.name()})).await;
    apply_page(&ns, "writer", json!({"html": other.name()})).await;
    apply_page(&ns, "reader", json!({"html": "", "theme": other.name()})).await;
    wait_data(&ns, "modest-copy", "v", "ours").await;
    for (page, path) in [("writer", "children[0].resource.metadata.namespace"), ("reader", "related[0].namespace")] {
        assert_says(&ns.wait_condition::<WebPage>(page, "Stalled", "True").await, &[path, "allowedNamespaces"]);
    }
    assert!(!other.exists::<ConfigMap>("writer-copy").await && !ns.exists::<ConfigMap>("reader-copy").await);

    ns.apply_json(with(steerable, "/spec/allowedNamespaces", [other.name()])).await;
    wait_data(&other, "writer-copy", "v", "ours").await;
    wait_data(&ns, "reader-copy", "v", "theirs").await;
}

#[tokio::test]
async fn a_built_in_parent_with_no_namespace_keeps_its_status_and_cannot_choose_the_operators() {
    let ns = PLANE.namespace().await;
    let _operator = run(&ns).await;
    let tenant = ns.sibling(&[("tenant-of", ns.name()), ("target", ns.name())]).await;
    let welcome = child("welcome", json!({"phase": "${parent.status.phase}"}));
    let welcome = with(welcome, "/resource/metadata/namespace", "${parent.metadata.labels.target}");
    let parent = json!({"apiVersion": "v1", "kind": "Namespace", "labelSelector": format!("tenant-of={}", ns.name())});
    let spec = json!({"allowedNamespaces": [tenant.name()], "children": [welcome]});
    ns.apply_json(with(definition(&ns, spec), "/spec/parent", parent)).await;
    ns.wait_event::<Namespace>(tenant.name(), "allowedNamespaces").await;
    assert!(!ns.exists::<ConfigMap>("welcome").await);

    tenant.set_label("target", Some(tenant.name())).await;
    wait_data(&tenant, "welcome", "phase", "Active").await;
    assert_eq!(json!(ns.get::<Namespace>(tenant.name()).await.status), json!({"phase": "Active"}));
}
