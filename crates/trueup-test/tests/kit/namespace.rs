//! A test's namespace: its verbs, the stand-in kubelet, and restricted identities.

use k8s_openapi::api::{
    apps::v1::Deployment,
    batch::v1::Job,
    core::v1::{ConfigMap, Namespace, Pod},
};
use kube::{Api, ResourceExt};
use serde_json::{Value, json};
use trueup_test::{eventually, rule};

use crate::{PLANE, config_map};

fn pod_spec() -> Value {
    json!({"containers": [{"name": "main", "image": "nginx"}]})
}

#[tokio::test]
async fn objects_are_created_edited_and_deleted_in_their_own_namespace() {
    let ns = PLANE.namespace().await;
    let other = ns.sibling(&[("team", "red")]).await;
    ns.create(&config_map("a", "1")).await;
    ns.apply(&config_map("b", "1")).await;
    ns.patch::<ConfigMap>("a", json!({"data": {"value": "2"}})).await;

    assert_eq!(ns.list::<ConfigMap>().await[0].data, config_map("a", "2").data);
    assert!(other.names::<ConfigMap>().await.is_empty());
    assert_eq!(ns.get::<Namespace>(other.name()).await.labels()["team"], "red");
    other.set_label("team", None).await;
    assert!(!ns.get::<Namespace>(other.name()).await.labels().contains_key("team"));

    ns.delete::<ConfigMap>("a").await;
    ns.wait_gone::<ConfigMap>("a").await;
    assert_eq!(ns.names::<ConfigMap>().await, ["b"]);
}

#[tokio::test]
async fn yaml_is_read_as_editors_save_it() {
    let ns = PLANE.namespace().await;
    let yaml = "\u{feff}# Two maps\n---\napiVersion: v1\nkind: ConfigMap\nmetadata: {name: a}\ndata:\n  text: |\n    x\n\
                ---\n---\n# nothing\n---\napiVersion: v1\nkind: ConfigMap\nmetadata: {name: b}\n---\n";
    ns.apply_yaml(&yaml.replace('\n', "\r\n")).await;
    assert_eq!(ns.names::<ConfigMap>().await, ["a", "b"]);
    assert_eq!(ns.get::<ConfigMap>("a").await.data.unwrap()["text"], "x\n");
}

#[tokio::test]
async fn a_deployment_becomes_available_once_its_pods_are_released() {
    let ns = PLANE.namespace().await;
    let other = ns.sibling(&[]).await;
    ns.hold_pods();
    let deployment = json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "web"}, "spec": {
        "selector": {"matchLabels": {"app": "web"}},
        "template": {"metadata": {"labels": {"app": "web"}}, "spec": pod_spec()},
    }});
    ns.apply_json(deployment.clone()).await;
    ns.wait_event::<Deployment>("web", "ScalingReplicaSet").await;
    eventually("its Pod exists", async || ns.names::<Pod>().await.len() == 1).await;

    // The kubelet works in order, so it has passed over the held Pod by the time that it starts a later one.
    other.apply_json(deployment).await;
    other.wait_condition::<Deployment>("web", "Available", "True").await;
    assert_eq!(json!(ns.list::<Pod>().await[0].status)["phase"], "Pending");

    ns.release_pods();
    ns.wait_condition::<Deployment>("web", "Available", "True").await;
    ns.delete::<Deployment>("web").await;
    eventually("its Pod is collected", async || ns.names::<Pod>().await.is_empty()).await;
}

#[tokio::test]
async fn a_job_completes() {
    let ns = PLANE.namespace().await;
    let mut spec = pod_spec();
    spec["restartPolicy"] = "Never".into();
    let spec = json!({"template": {"spec": spec}});
    ns.apply_json(json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "once"}, "spec": spec})).await;
    ns.wait_condition::<Job>("once", "Complete", "True").await;
    assert_eq!(json!(ns.get::<Job>("once").await.status)["succeeded"], 1);
}

#[tokio::test]
async fn a_pod_on_a_node_finishes_its_deletion() {
    let ns = PLANE.namespace().await;
    let mut spec = pod_spec();
    spec["nodeName"] = "node".into();
    ns.apply_json(json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "web"}, "spec": spec})).await;
    ns.wait_ready::<Pod>("web").await;
    ns.delete::<Pod>("web").await;
    ns.wait_gone::<Pod>("web").await;
}

#[tokio::test]
async fn an_identity_has_only_the_rights_that_it_was_granted() {
    let ns = PLANE.namespace().await;
    let other = ns.sibling(&[]).await;
    let reader = ns.identity("reader").await;
    let proxy = reader.proxy();
    let may_list = async |namespace: &str| match Api::<ConfigMap>::namespaced(proxy.client(), namespace)
        .list(&Default::default())
        .await
    {
        Ok(_) => true,
        Err(kube::Error::Api(status)) if status.message.contains(&reader.user()) => false,
        Err(error) => panic!("{error}"),
    };
    let rules = [rule("", &["configmaps"], &["list"])];

    assert!(!may_list(ns.name()).await);
    reader.grant(rules.clone()).await;
    assert!(may_list(ns.name()).await && !may_list(other.name()).await);
    reader.grant_cluster_wide(rules).await;
    assert!(may_list(other.name()).await);
    reader.revoke_all().await;
    assert!(!may_list(ns.name()).await);
}

#[tokio::test]
async fn a_wait_that_times_out_prints_the_object_and_its_events() {
    let ns = PLANE.namespace().await.with_patience(std::time::Duration::ZERO);
    ns.create(&config_map("a", "stuck")).await;
    ns.apply_json(json!({
        "apiVersion": "v1", "kind": "Event", "metadata": {"name": "a"},
        "involvedObject": {"kind": "ConfigMap", "namespace": ns.name(), "name": "a"},
        "type": "Warning", "reason": "Jammed", "message": "out of paper",
    }))
    .await;

    let panic = tokio::spawn(async move { ns.wait_gone::<ConfigMap>("a").await }).await.unwrap_err().into_panic();
    let message = panic.downcast_ref::<String>().unwrap();
    for part in ["/a to be gone", "value: stuck", "Warning Jammed: out of paper"] {
        assert!(message.contains(part), "{message}");
    }
}
