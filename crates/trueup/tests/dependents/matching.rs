//! When an object is written again, and when it is not.

use std::time::Duration;

use k8s_openapi::{
    api::{
        apps::v1::Deployment,
        core::v1::{ConfigMap, Pod, Secret},
    },
    jiff::Timestamp,
};
use kube::ResourceExt;
use serde_json::{Value, json};
use trueup::{Dependent, object};
use trueup_test::{Match, eventually};

use crate::{stage::*, webhook};

#[tokio::test]
async fn an_object_costs_one_write_and_comes_back_when_it_is_edited_or_deleted() {
    let ns = PLANE.namespace().await;
    let operator = ns.run(version(|c| c.dependent(map("a")).dependent(map("b")))).await;
    operator.proxy().wait_for(Match::create("configmaps")).await;
    operator.proxy().clear();
    ns.create(&widget("w", "one")).await;
    ns.wait_ready::<Widget>("w").await;
    assert_eq!(operator.proxy().writes().len(), 3, "{:?}", writes(&operator));

    ns.patch::<ConfigMap>("a", json!({"data": {"text": "edited", "theirs": "kept"}})).await;
    let a = ns.wait_until("a", |a| text_of(a) == "one").await;
    assert_eq!(a.data.unwrap()["theirs"], "kept");
    ns.delete::<ConfigMap>("b").await;
    ns.wait_for::<ConfigMap>("b").await;

    operator.kill();
    ns.patch::<ConfigMap>("a", json!({"data": {"text": null}})).await;
    operator.restart().await;
    ns.wait_until("a", |a| text_of(a) == "one").await;
}

/// A workload of no replicas, with values that the server rewrites, drops or completes.
fn odd_workload(more: Value) -> Value {
    let mut spec = workload("odd", "main");
    spec["replicas"] = 0.into();
    spec["template"]["spec"] = json!({
        "hostNetwork": false, "nodeSelector": {}, "tolerations": [], "securityContext": {},
        "volumes": [{"name": "scratch", "emptyDir": {}}, {"name": "files", "configMap": {"name": "files"}}],
        "containers": [{
            "name": "main", "image": "main", "args": [], "envFrom": [], "ports": [{"containerPort": 53}],
            "resources": {"limits": {"cpu": "1000m", "memory": "1024Mi"}, "requests": {"cpu": 0.5}},
            "env": [{"name": "EMPTY", "value": ""}, {"name": "POD", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}],
        }],
    });
    json_patch::merge(&mut spec, &more);
    json!({"spec": spec})
}

#[tokio::test]
async fn what_the_server_rewrites_drops_or_adds_is_never_written_again() {
    const RBAC: &str = "rbac.authorization.k8s.io/v1";
    let (ns, operator) = ready(version(|c| {
        let storage = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1024Mi"}}});
        let claims = json!({"volumeClaimTemplates": [{"metadata": {"name": "data"}, "spec": storage}]});
        let ports = json!([{"name": "tcp", "port": 53}, {"name": "udp", "port": 53, "protocol": "UDP"}]);
        let role = json!({"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "view"});
        let job = json!({"spec": {"restartPolicy": "Never", "containers": [{"name": "main", "image": "main"}]}});
        let blanks = json!({"labels": {}, "annotations": {}, "finalizers": [], "ownerReferences": []});
        let binding = raw(
            "binding",
            RBAC,
            "ClusterRoleBinding",
            move |widget| json!({"metadata": {"name": widget.namespace()}, "roleRef": role, "subjects": []}),
        );
        [
            ("deployment", "apps/v1", "Deployment", odd_workload(json!({"strategy": {}}))),
            ("set", "apps/v1", "StatefulSet", odd_workload(claims)),
            ("service", "v1", "Service", json!({"spec": {"selector": {"app": "odd"}, "ports": ports}})),
            ("headless", "v1", "Service", json!({"spec": {"clusterIP": "None", "sessionAffinity": ""}})),
            ("account", "v1", "ServiceAccount", json!({"automountServiceAccountToken": false, "secrets": []})),
            ("empty", "v1", "ConfigMap", json!({"metadata": blanks, "data": {}})),
            (
                "text",
                "v1",
                "ConfigMap",
                json!({"data": {"a.b": "", "c": "\"\\\n\u{2028}<é>"}, "binaryData": {"d": "AA=="}}),
            ),
            ("pinned", "v1", "ConfigMap", json!({"metadata": {"finalizers": ["example.com/pin"]}, "immutable": true})),
            ("secret", "v1", "Secret", json!({"stringData": {"a": "b", "empty": ""}})),
            ("quota", "v1", "ResourceQuota", json!({"spec": {"hard": {"requests.storage": "2048Mi"}}})),
            ("role", RBAC, "Role", json!({"rules": [{"apiGroups": [""], "resources": ["pods"], "verbs": ["get"]}]})),
            (
                "policy",
                "networking.k8s.io/v1",
                "NetworkPolicy",
                json!({"spec": {"podSelector": {}, "ingress": [{}], "egress": []}}),
            ),
            ("budget", "policy/v1", "PodDisruptionBudget", json!({"spec": {"maxUnavailable": 0, "selector": {}}})),
            (
                "cron",
                "batch/v1",
                "CronJob",
                json!({"spec": {"schedule": "@daily", "jobTemplate": {"spec": {"template": job}}}}),
            ),
        ]
        .into_iter()
        .map(|(name, api_version, kind, body)| raw(name, api_version, kind, move |_| body.clone()))
        .fold(c.dependent(binding), Wiring::dependent)
    }))
    .await;
    let mut created = writes(&operator);
    created.retain(|write| !write.contains("test-operator"));
    assert_eq!(created.len(), 15 + 1, "one for each, and the finalizer: {created:?}");
    assert_settled(&ns, &operator).await;

    let deployment = json!(ns.get::<Deployment>("deployment").await);
    assert_eq!(deployment["metadata"]["generation"], 1);
    assert_eq!(deployment["spec"]["template"]["spec"]["volumes"][0]["emptyDir"], json!({}));

    let mut containers = deployment["spec"]["template"]["spec"]["containers"].clone();
    containers[0]["env"][0]["value"] = "edited".into();
    ns.patch::<Deployment>("deployment", json!({"spec": {"template": {"spec": {"containers": containers}}}})).await;
    ns.wait_until("deployment", |deployment: &Deployment| !json!(deployment.spec).to_string().contains("edited")).await;
}

#[tokio::test]
async fn a_key_dropped_from_string_data_leaves_the_secret() {
    let (ns, _operator) = ready(version(|c| {
        c.dependent(Dependent::<Widget, Secret>::new(
            "keys",
            |widget, _| object!({"metadata": {"name": "keys"}, "stringData": {"always": "a", &widget.spec.text: "b"}}),
        ))
    }))
    .await;

    converge(&ns, json!({"text": "two"})).await;
    assert_eq!(json!(ns.get::<Secret>("keys").await.data), json!({"always": "YQ==", "two": "Yg=="}));
}

#[tokio::test]
async fn a_refused_secret_is_reported_without_its_values() {
    let (ns, operator) =
        start(version(|c| c.dependent(raw("login", "v1", "Secret", |_| json!({"data": {"password": ["canary"]}})))))
            .await;

    let message = unready(&ns, "Rejected", "Secret").await;
    assert!(!(message + &operator.logs()).contains("canary"));
}

#[tokio::test]
async fn an_edit_that_takes_no_field_from_us_is_undone_all_the_same() {
    let (ns, _operator) = ready(version(|c| {
        c.dependent(raw("login", "v1", "Secret", |_| json!({"stringData": {"password": "a"}}))).dependent(raw(
            "odd",
            "apps/v1",
            "Deployment",
            |_| odd_workload(json!({})),
        ))
    }))
    .await;

    let secret =
        json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "login"}, "stringData": {"password": "b"}});
    assert_eq!(ns.apply_json(secret).await.data["data"]["password"], "Yg==");
    ns.wait_until("login", |login: &Secret| json!(login.data) == json!({"password": "YQ=="})).await;

    let mut containers = json!(ns.get::<Deployment>("odd").await)["spec"]["template"]["spec"]["containers"].take();
    containers[0]["env"].as_array_mut().unwrap().reverse();
    ns.patch::<Deployment>("odd", json!({"spec": {"template": {"spec": {"containers": containers}}}})).await;
    let first = |odd: &Deployment| json!(odd)["spec"]["template"]["spec"]["containers"][0]["env"][0]["name"].take();
    ns.wait_until("odd", |odd| first(odd) == "EMPTY").await;
}

#[tokio::test]
async fn what_a_mutating_webhook_makes_of_an_object_is_accepted() {
    let ns = PLANE.namespace().await;
    let patch = json!([
        {"op": "replace", "path": "/spec/template/spec/containers/0/image", "value": "mirrored"},
        {"op": "add", "path": "/spec/template/spec/containers/0/resources", "value": {"limits": {"example.com/gpu": "1"}}},
        {"op": "add", "path": "/spec/template/spec/initContainers", "value": [{"name": "sidecar", "image": "sidecar"}]},
    ]);
    webhook::mutate_deployments(&ns, patch).await;
    let operator = start_in(&ns, version(|c| c.dependent(server()))).await;

    ns.wait_ready::<Widget>("w").await;
    assert_eq!(
        json!(ns.get::<Deployment>("server").await)["spec"]["template"]["spec"]["containers"][0]["image"],
        "mirrored"
    );
    assert_eq!(operator.proxy().requests(Match::write("deployments")).len(), 1);
    assert_settled(&ns, &operator).await;
}

#[tokio::test]
async fn tolerations_that_the_cluster_adds_never_get_a_pod_recreated() {
    let (ns, operator) = ready(version(|c| {
        let pod = raw("pod", "v1", "Pod", |widget| {
            let spec = json!({"tolerations": [{"key": "a", "operator": "Exists"}], "containers": [{"name": "main", "image": "main"}]});
            json!({"metadata": {"labels": {"text": widget.spec.text}}, "spec": spec})
        });
        c.dependent(pod.recreate())
    }))
    .await;
    let before = ns.get::<Pod>("pod").await;
    assert_eq!(json!(before)["spec"]["tolerations"].as_array().unwrap().len(), 3);

    assert_settled(&ns, &operator).await;
    converge(&ns, json!({"text": "two"})).await;
    assert_eq!(ns.get::<Pod>("pod").await.uid(), before.uid());
}

#[tokio::test]
async fn a_timestamp_in_the_desired_state_is_named_and_its_writes_are_slowed() {
    let (ns, operator) = start(version(|c| {
        c.dependent(Dependent::<Widget, Deployment>::new("server", |_, _| {
            let metadata = json!({"name": "server", "annotations": {"at": Timestamp::now().to_string()}});
            object!({"metadata": metadata, "spec": workload("server", "main")})
        }))
    }))
    .await;

    let event = ns.wait_event::<Widget>("w", "Flapping").await;
    assert!(event.message.unwrap().starts_with(".metadata.annotations.at of Deployment"));
    operator.proxy().quiet_for(Duration::from_millis(500)).await;
}

#[tokio::test]
async fn a_fight_with_a_rival_controller_is_named_and_slowed_and_ends_when_the_rival_stops() {
    let (ns, _operator) = ready(version(|c| c.dependent(map("a")))).await;

    eventually("the fight is reported", async || {
        ns.patch::<ConfigMap>("a", json!({"data": {"text": "the rival's"}})).await;
        !ns.events::<Widget>("w").await.is_empty()
    })
    .await;
    ns.wait_event::<Widget>("w", ".data.text of ConfigMap").await;
    ns.wait_until("a", |a| text_of(a) == "one").await;
    ns.wait_ready::<Widget>("w").await;
}
