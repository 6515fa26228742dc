//! One version of an operator after another: dependents, kinds, namespaces, names and API versions that come and go.

use k8s_openapi::api::{
    autoscaling::v2::HorizontalPodAutoscaler,
    core::v1::{ConfigMap, Event, Secret, ServiceAccount},
};
use kube::{CustomResource, CustomResourceExt, ResourceExt, api::GroupVersionKind, discovery::pinned_kind};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;
use trueup::{Controller, Dependent, Kind};
use trueup_test::{Fault, Launcher, Match, TestNamespace, eventually};

use crate::{
    fixture::{operator, widgets},
    stage::*,
};

#[tokio::test]
async fn through_upgrades_and_a_rollback_the_cluster_holds_what_the_running_version_declares() {
    let v1 = || version(|c| c.dependent(map("a")).dependent(map("b")).dependent(account()));
    let (ns, operator) = ready(v1()).await;
    let survivor = uid::<ConfigMap>(&ns, "a").await;

    upgrade(&ns, &operator, version(|c| c.dependent(map("a")).dependent(account()))).await;
    assert_eq!(maps(&ns).await, ["a"]);
    assert!(ns.exists::<ServiceAccount>("account").await);

    upgrade(&ns, &operator, version(|c| c.dependent(map("a")).dependent(password().create_only()))).await;
    assert!(ns.exists::<Secret>("password").await && !ns.exists::<ServiceAccount>("account").await);

    // The first version has never heard of Secrets.
    upgrade(&ns, &operator, v1()).await;
    assert!(!ns.exists::<Secret>("password").await && ns.exists::<ServiceAccount>("account").await);
    assert_eq!(maps(&ns).await, ["a", "b"]);
    assert_eq!(uid::<ConfigMap>(&ns, "a").await, survivor);
    assert_settled(&ns, &operator).await;
}

#[tokio::test]
async fn an_upgrade_that_keeps_a_kind_but_leaves_a_namespace_prunes_there_too() {
    let there = PLANE.namespace().await;
    let name = there.name().to_owned();
    let (ns, operator) = ready(version(move |c| c.dependent(map("near")).dependent(map_in(&name, "far")))).await;
    assert_eq!(maps(&there).await, ["far"]);

    upgrade(&ns, &operator, version(|c| c.dependent(map("near")))).await;
    assert_eq!(maps(&there).await, [""; 0]);
    assert_eq!(maps(&ns).await, ["near"]);
    assert_eq!(ns.get::<Widget>("w").await.finalizers(), [""; 0]);
    let ledger = async || json!(ns.list::<ConfigMap>().await.pop().unwrap().data).to_string();
    eventually("the ledger forgets the namespace", async || !ledger().await.contains(there.name())).await;
}

#[tokio::test]
async fn an_upgrade_that_keeps_a_kind_only_elsewhere_prunes_it_beside_the_primary() {
    let there = PLANE.namespace().await;
    let (ns, operator) = ready(version(|c| c.dependent(map("near")))).await;

    let name = there.name().to_owned();
    upgrade(&ns, &operator, version(move |c| c.dependent(map_in(&name, "far")))).await;
    assert_eq!((maps(&ns).await, maps(&there).await), (vec![], vec!["far".into()]));
    assert_settled(&ns, &operator).await;
}

#[tokio::test]
async fn a_renamed_dependent_keeps_its_object_even_while_it_is_blocked() {
    let (ns, operator) = ready(version(|c| c.dependent(map("a")))).await;
    let before = uid::<ConfigMap>(&ns, "a").await;

    let v2 = version(|c| {
        let renamed = Dependent::new("renamed", |_, _| Ok(config_map("a", "renamed")));
        c.dependent(map("gate").ready(|_, widget, _| Ok(widget.spec.on))).dependent(renamed.after("gate"))
    });
    operator.restart_as(v2).await;
    unready(&ns, "NotReady", "gate").await;
    converge(&ns, json!({"on": true})).await;
    let after = ns.get::<ConfigMap>("a").await;
    assert_eq!((text_of(&after), after.uid().unwrap()), ("renamed", before));
    assert!(after.annotations()["trueup.dev/stamp"].contains(r#""dependent":"renamed""#));
}

#[tokio::test]
async fn a_renamed_controller_takes_over_only_once_it_names_its_former_self() {
    let (ns, running) = ready(version(|c| {
        let wide = raw("a", "v1", "ConfigMap", |_| json!({"data": {"text": "one", "obsolete": "yes"}}));
        c.dependent(wide).dependent(map("b")).ordered_teardown()
    }))
    .await;
    let before = uid::<ConfigMap>(&ns, "a").await;
    let renamed = || Controller::new("renamed", Script::<Widget>::idle()).conditions().dependent(map("a"));

    running.restart_as(move || operator(renamed())).await;
    running.wait_log(r#"add `.formerly("widgets")`"#).await;
    unready(&ns, "NotOurs", "it belongs to widgets/").await;
    assert_eq!(maps(&ns).await, ["a", "b"]);

    upgrade(&ns, &running, Launcher::from(move || operator(renamed().formerly("widgets")))).await;
    let after = ns.get::<ConfigMap>("a").await;
    assert_eq!((after.uid().unwrap(), json!(after.data)), (before, json!({"text": "one"})));
    assert_eq!(maps(&ns).await, ["a"]);
    assert_eq!(ns.get::<Widget>("w").await.finalizers(), [""; 0]);
    assert_settled(&ns, &running).await;
}

#[tokio::test]
async fn an_object_that_moves_to_another_version_or_group_is_the_same_object() {
    let in_api = |scaler: &'static str, events: &'static str, about: &'static str| {
        version(move |c| {
            let target = json!({"apiVersion": "apps/v1", "kind": "Deployment", "name": "server"});
            let spec = json!({"spec": {"maxReplicas": 3, "scaleTargetRef": target}});
            let event = move |widget: &Widget| json!({about: {"kind": "Pod", "namespace": widget.namespace()}});
            c.dependent(raw("scaler", scaler, "HorizontalPodAutoscaler", move |_| spec.clone()))
                .dependent(raw("note", events, "Event", event))
        })
    };
    let (ns, operator) = ready(in_api("autoscaling/v1", "v1", "involvedObject")).await;
    let uids = async || (uid::<HorizontalPodAutoscaler>(&ns, "scaler").await, uid::<Event>(&ns, "note").await);
    let before = uids().await;

    upgrade(&ns, &operator, in_api("autoscaling/v2", "events.k8s.io/v1", "regarding")).await;
    assert_eq!(uids().await, before);
}

#[tokio::test]
async fn an_object_made_just_before_a_crash_is_pruned_with_the_rights_that_the_next_version_asks_for() {
    let ns = PLANE.namespace().await;
    let v1 = ns.run(version(|c| c.dependents_from(|_, _| Ok(vec![account()])))).await;
    let created = v1.proxy().once(Match::patch("serviceaccounts"), Fault::HoldResponse);
    ns.create(&widget("w", "one")).await;
    created.hit().await;
    drop(v1);

    let v2 = || operator(widgets(Script::idle()).dependent(map("a")).formerly_owned::<ServiceAccount>());
    let _v2 = ns.run_with_own_rights(v2).await;
    ns.wait_ready::<Widget>("w").await;
    assert!(ns.exists::<ConfigMap>("a").await && !ns.exists::<ServiceAccount>("account").await);
}

#[derive(CustomResource, Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[kube(group = "parts.example.com", version = "v2", kind = "Part", namespaced)]
struct PartSpec {}

#[derive(CustomResource, Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[kube(group = "machines.example.com", version = "v2", kind = "Machine", namespaced)]
struct MachineSpec {}

/// Installs the CRD of `K` with a version `v1` beside its own: served and stored, or else retired.
async fn install<K: CustomResourceExt>(ns: &TestNamespace, with_v1: bool) {
    let mut crd = K::crd();
    let mut v1 = crd.spec.versions[0].clone();
    (v1.name, v1.served, v1.storage, crd.spec.versions[0].storage) = ("v1".into(), with_v1, with_v1, !with_v1);
    crd.spec.versions.push(v1);
    let v1 = GroupVersionKind::gvk(&crd.spec.group, "v1", &crd.spec.names.kind);
    ns.control_plane().install_crd(crd).await.unwrap();
    eventually("discovery agrees", async || pinned_kind(&ns.client(), &v1).await.is_ok() == with_v1).await;
}

#[tokio::test]
async fn objects_of_a_dropped_kind_are_found_when_their_api_version_is_no_longer_served() {
    let ns = PLANE.namespace().await;
    install::<Part>(&ns, true).await;
    let v1 = version(|c| {
        let part = |widget: &Widget| json!({"metadata": {"name": widget.name_any()}, "spec": {}});
        c.dependent(raw("part", "parts.example.com/v1", "Part", part).retain_when(|_, _| Ok(false)))
    });
    let operator = start_in(&ns, v1).await;
    ns.create(&widget("deleted", "")).await;
    for name in ["w", "deleted"] {
        ns.wait_ready::<Widget>(name).await;
    }
    assert_eq!(ns.names::<Part>().await, ["deleted", "w"]);

    operator.kill();
    install::<Part>(&ns, false).await;
    ns.delete::<Widget>("deleted").await;
    upgrade(&ns, &operator, version(|c| c)).await;
    ns.wait_gone::<Widget>("deleted").await;
    assert_eq!(ns.names::<Part>().await, [""; 0]);
}

#[tokio::test]
async fn ownership_survives_a_change_of_the_primarys_api_version() {
    let on = |api_version: &'static str| {
        Launcher::from(move || {
            let child = Dependent::new("child", |_, _| Ok(config_map("child", "one")));
            let machines = Kind::<Machine>::named(api_version, "Machine");
            operator(Controller::of("machines", machines, Script::<Machine>::idle()).dependent(child))
        })
    };
    let ns = PLANE.namespace().await;
    install::<Machine>(&ns, true).await;
    let operator = ns.run(on("machines.example.com/v1")).await;
    ns.create(&Machine::new("m", MachineSpec {})).await;
    let before = ns.wait_for::<ConfigMap>("child").await;
    assert_eq!(before.owner_references()[0].api_version, "machines.example.com/v1");

    // The collector could not look up an owner in a version that is not served.
    operator.restart_as(on("machines.example.com/v2")).await;
    let moved = |child: &ConfigMap| child.owner_references()[0].api_version == "machines.example.com/v2";
    assert_eq!(ns.wait_until("child", moved).await.uid(), before.uid());

    install::<Machine>(&ns, false).await;
    ns.patch::<ConfigMap>("child", json!({"data": {"text": "edited"}})).await;
    assert_eq!(ns.wait_until("child", |child: &ConfigMap| text_of(child) == "one").await.uid(), before.uid());
}
