//! The order among dependents, their conditions and their readiness.

use std::time::Duration;

use k8s_openapi::{
    api::core::v1::{ConfigMap, PersistentVolumeClaim, Pod, Service},
    apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
};
use kube::{CustomResource, CustomResourceExt, ResourceExt};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;
use trueup::{Dependent, Failure, Outcome, Watch, object};
use trueup_test::{Fault, Match, TestOperator};

use crate::{fixture::Gadget, stage::*};

#[tokio::test]
async fn each_dependent_waits_until_those_before_it_are_ready() {
    let ns = PLANE.namespace().await;
    ns.hold_pods();
    let chain = version(|c| {
        c.dependent(map("last").after("server")).dependent(server().after("first")).dependent(map("first"))
    });
    let _operator = start_in(&ns, chain).await;

    let message = unready(&ns, "NotReady", "").await;
    assert_eq!(message, format!("server: Deployment {}/server: 0 of 1 replicas are ready", ns.name()));
    assert_eq!(maps(&ns).await, ["first"]);
    ns.release_pods();
    ns.wait_ready::<Widget>("w").await;

    // The replicas of the last generation are still ready, and do not count.
    ns.hold_pods();
    edit(&ns, json!({"text": "two"})).await;
    unready(&ns, "NotReady", "it is rolling out").await;
    assert_eq!(text_of(&ns.get("last").await), "one");
    ns.release_pods();
    ns.wait_until("last", |last| text_of(last) == "two").await;
}

#[tokio::test]
async fn a_slow_dependent_holds_back_none_that_is_independent_of_it() {
    let (ns, operator) = ready(version(|c| c.dependent(map("slow")).dependent(map("quick")))).await;
    let held = operator.proxy().once(Match::patch("configmaps").named("slow"), Fault::HoldRequest);
    edit(&ns, json!({"text": "two"})).await;

    ns.wait_until("quick", |quick| text_of(quick) == "two").await;
    held.hit().await;
    held.lift();
    ns.wait_until("slow", |slow| text_of(slow) == "two").await;
}

#[tokio::test]
async fn a_failure_blocks_only_its_successors_and_the_reconciler_decides_what_follows() {
    let script = Script::sync(|widget: &Widget, cx| {
        let outcomes = ["broken", "next", "free"].map(|name| cx.outcome(name));
        let expected = matches!(outcomes, [Some(Outcome::Failed(_)), Some(Outcome::Blocked), Some(Outcome::Ready)]);
        if widget.spec.on && expected {
            cx.tolerate("broken");
        }
        Ok(())
    });
    let (ns, _operator) = start(scripted(script, |c| {
        let broken = Dependent::<_, ConfigMap>::new("broken", |_, _| Err("no luck".into()));
        c.dependent(map("next").after(&broken)).dependent(broken).dependent(map("free"))
    }))
    .await;

    unready(&ns, "Failed", "broken: no luck").await;
    converge(&ns, json!({"on": true})).await;
    assert_eq!(maps(&ns).await, ["free"]);
}

#[tokio::test]
async fn a_condition_switches_a_dependent_on_and_off_and_off_satisfies_its_successors() {
    let (ns, _operator) = ready(version(|c| {
        c.dependent(map("extra").when(|widget, _| Ok(widget.spec.on))).dependent(map("main").after("extra"))
    }))
    .await;
    assert_eq!(maps(&ns).await, ["main"]);

    for _ in 0..2 {
        converge(&ns, json!({"on": true})).await;
        assert_eq!(maps(&ns).await, ["extra", "main"]);
        converge(&ns, json!({"on": false})).await;
        assert_eq!(maps(&ns).await, ["main"]);
    }
}

#[tokio::test]
async fn a_mistake_in_the_graph_is_named_at_start() {
    let ns = PLANE.namespace().await;
    type Wire = fn(Wiring) -> Wiring;
    let mistakes: [(Wire, _); 4] = [
        (|c| c.dependent(map("a").after("b")).dependent(map("b").after("a")), r#"["a", "b"] wait for each other"#),
        (|c| c.dependent(map("a")).dependent(map("a")), r#"two dependents are named "a""#),
        (|c| c.dependent(map("a").after("b")), r#""a" comes after "b", which was not added"#),
        (|c| c.dependent(server().initial("spec.replicas")), "is not a JSON pointer"),
    ];
    for (wire, expected) in mistakes {
        let error = TestOperator::start(ns.proxy(), version(wire)).failure().await;
        assert!(error.contains(expected), "{error}");
    }
}

#[tokio::test]
async fn two_dependents_that_yield_one_object_are_named() {
    let twin = || Dependent::new("twin", |_, _| Ok(config_map("a", "other"))).after("a");
    let (ns, _operator) = start(version(move |c| c.dependent(map("a")).dependent(twin()))).await;

    unready(&ns, "Misconfigured", r#"yielded twice, by the dependent "a" and by the dependent "twin""#).await;
    assert_eq!(text_of(&ns.get("a").await), "one");
}

#[tokio::test]
async fn a_desired_state_reads_its_own_object_and_a_sibling_written_in_the_same_pass() {
    let (ns, operator) = ready(version(|c| {
        let history = Dependent::<Widget, ConfigMap>::new("history", |_, cx| {
            let now = text_of(&*cx.owned::<ConfigMap>("a")?.ok_or("the sibling is missing")?).to_owned();
            let first = cx.owned::<ConfigMap>("history")?.and_then(|own| own.data.as_ref()?.get("first").cloned());
            object!({"metadata": {"name": "history"}, "data": {"first": first.as_ref().unwrap_or(&now), "now": now}})
        });
        c.dependent(map("a")).dependent(history.after("a"))
    }))
    .await;
    operator.proxy().hold_events(Match::watch("configmaps"));

    converge(&ns, json!({"text": "two"})).await;
    assert_eq!(json!(ns.get::<ConfigMap>("history").await.data), json!({"first": "one", "now": "two"}));
}

#[tokio::test]
async fn built_in_kinds_are_ready_only_once_they_are_of_use() {
    let ns = PLANE.namespace().await;
    ns.hold_pods();
    let kinds = version(|c| {
        let claim = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}});
        let pod = || json!({"restartPolicy": "Never", "containers": [{"name": "main", "image": "main"}]});
        c.dependent(raw("claim", "v1", "PersistentVolumeClaim", move |_| json!({"spec": claim})))
            .dependent(raw(
                "door",
                "v1",
                "Service",
                |_| json!({"spec": {"type": "LoadBalancer", "ports": [{"port": 80}]}}),
            ))
            .dependent(raw("job", "batch/v1", "Job", move |_| json!({"spec": {"template": {"spec": pod()}}})))
            .dependent(raw("pod", "v1", "Pod", move |_| json!({"spec": pod()})))
            .dependent(raw("set", "apps/v1", "StatefulSet", |_| json!({"spec": workload("set", "main")})))
    });
    let _operator = start_in(&ns, kinds).await;

    unready(&ns, "NotReady", "claim: it is not bound").await;
    ns.patch_status::<PersistentVolumeClaim>("claim", json!({"phase": "Bound"})).await;
    unready(&ns, "NotReady", "door: it has no address").await;
    ns.patch_status::<Service>("door", json!({"loadBalancer": {"ingress": [{"hostname": "door.example.com"}]}})).await;
    unready(&ns, "NotReady", "job: it has not completed").await;
    ns.release_pods();
    ns.wait_ready::<Widget>("w").await;

    ns.patch_status::<Pod>("pod", json!({"phase": "Failed"})).await;
    unready(&ns, "DependentFailed", "pod: it failed").await;
}

#[tokio::test]
async fn a_custom_resource_is_not_ready_without_a_status_or_with_that_of_an_older_generation() {
    let (ns, _operator) = start(version(|c| {
        c.dependent(Dependent::<Widget, Gadget>::new(
            "gadget",
            |widget, _| object!({"metadata": {"name": widget.namespace()}, "spec": {"text": widget.spec.text}}),
        ))
    }))
    .await;
    unready(&ns, "NotReady", "it has no status yet").await;

    let ready = json!({
        "type": "Ready", "status": "True", "observedGeneration": 1,
        "reason": "Ready", "message": "", "lastTransitionTime": "2020-01-01T00:00:00Z",
    });
    ns.patch_status::<Gadget>(ns.name(), json!({"conditions": [ready]})).await;
    ns.wait_ready::<Widget>("w").await;
    edit(&ns, json!({"text": "two"})).await;
    unready(&ns, "NotReady", "its status is of an earlier generation").await;
}

#[tokio::test]
async fn a_dependent_that_is_not_ready_in_time_stalls_the_primary_until_it_is() {
    let (ns, _operator) = start(version(|c| {
        let signed = map("form").ready(|form, _, _| Ok(form.labels().contains_key("signed")));
        c.dependent(signed.ready_within(Duration::from_millis(300)))
    }))
    .await;

    let message = ns.wait_condition::<Widget>("w", "Stalled", "True").await;
    assert!(message.starts_with("form: timed out after 300ms"), "{message}");
    ns.patch::<ConfigMap>("form", json!({"metadata": {"labels": {"signed": "yes"}}})).await;
    ns.wait_ready::<Widget>("w").await;
}

#[derive(CustomResource, Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[kube(group = "late.example.com", version = "v1", kind = "Monitor", namespaced)]
struct MonitorSpec {}

#[tokio::test]
async fn a_dependent_of_a_kind_that_the_cluster_lacks_is_skipped_until_its_crd_arrives() {
    let (ns, operator) = ready(version(|c| {
        let monitor = Dependent::new("monitor", |_, _| Ok(Monitor::new("monitor", MonitorSpec {})));
        let crd = Dependent::new("crd", |_, _| Ok(Monitor::crd())).when(|widget: &Widget, _| Ok(widget.spec.on));
        let monitor = monitor.watch(Watch::new().optional());
        c.dependent(map("a").after(&monitor)).dependent(monitor).dependent(crd).ordered_teardown()
    }))
    .await;
    assert_eq!(maps(&ns).await, ["a"]);

    // Nor do dependents that were never active trouble a teardown, even in a process that has applied nothing.
    operator.kill();
    ns.delete::<Widget>("w").await;
    operator.restart().await;
    ns.wait_gone::<Widget>("w").await;

    ns.create(&widget("w", "one")).await;
    converge(&ns, json!({"on": true})).await;
    ns.wait_for::<Monitor>("monitor").await;

    converge(&ns, json!({"on": false})).await;
    let kept = ns.get::<CustomResourceDefinition>(Monitor::crd_name()).await;
    assert_eq!(kept.metadata.deletion_timestamp, None);
}

#[tokio::test]
async fn a_check_before_the_graph_stops_it_and_touches_nothing() {
    let (ns, operator) = ready(version(|c| {
        c.before(|widget, _| if widget.spec.count < 0 { Err(Failure::terminal("a negative count")) } else { Ok(()) })
            .dependent(map("a"))
            .dependent(map("b").when(|widget, _| Ok(widget.spec.count == 0)))
    }))
    .await;
    operator.proxy().clear();

    edit(&ns, json!({"count": -1, "text": "two"})).await;
    unready(&ns, "Invalid", "a negative count").await;
    assert_eq!(writes(&operator), [""; 0]);
}
