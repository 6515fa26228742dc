//! What an admission function can do, and what happens when it goes wrong.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering},
};

use k8s_openapi::api::{
    apps::v1::Deployment,
    core::v1::{ConfigMap, Secret, Service},
};
use kube::{
    Resource, ResourceExt,
    api::{DeleteParams, ObjectMeta},
};
use serde::{Deserialize, Serialize};
use serde_json::json;
use trueup::{Admission, Failure, Operator, Scope, Watch, Webhook};
use trueup_test::{Fault, Launcher, Match, TestOperator, eventually};

use crate::{PLANE, assert_refused, create, kubectl_apply, refusal};

fn with(webhook: Webhook) -> Operator {
    Operator::new("hooks").webhook(webhook)
}

fn stamp(value: &'static str) -> Webhook {
    Webhook::mutating("stamp", move |map: &mut ConfigMap, _| {
        map.annotations_mut().insert("by".into(), value.into());
        Ok(())
    })
}

#[derive(Clone, Resource, Serialize, Deserialize)]
#[resource(inherit = Deployment)]
struct Slim {
    metadata: ObjectMeta,
    spec: Nest<Nest<Pod>>,
}

/// Stands for both `spec.template` and `template.spec`.
#[derive(Clone, Serialize, Deserialize)]
struct Nest<T> {
    template: Option<T>,
    spec: Option<T>,
}

#[derive(Clone, Serialize, Deserialize)]
struct Pod {
    containers: Vec<Container>,
    tolerations: Vec<Toleration>,
}

#[derive(Clone, Serialize, Deserialize)]
struct Container {
    name: String,
    image: String,
}

#[derive(Clone, Serialize, Deserialize)]
struct Toleration {
    key: String,
    value: String,
}

#[tokio::test]
async fn a_mutation_keeps_the_fields_that_its_type_does_not_know() {
    fn inject(deployment: &mut Slim, _: &Admission<Slim>) -> trueup::Result<()> {
        let pod = deployment.spec.template.as_mut().and_then(|template| template.spec.as_mut()).ok_or("no Pod")?;
        pod.containers[0].image = "mirror/app".into();
        pod.containers.insert(0, Container { name: "sidecar".into(), image: "proxy".into() });
        pod.tolerations[0].value = "edited".into();
        pod.tolerations.insert(0, Toleration { key: "added".into(), value: "new".into() });
        Ok(())
    }
    let ns = PLANE.namespace().await;
    let _operator = ns.run(|| with(Webhook::mutating("inject", inject).skip_updates().labels("inject=yes"))).await;
    let deployment = |name: &str, inject: &str| {
        let pod = json!({
            "containers": [{"name": "app", "image": "app", "args": ["--fast"]}],
            "tolerations": [{"key": "gpu", "value": "any", "effect": "NoSchedule"}],
        });
        json!({
            "apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": name, "labels": {"inject": inject}},
            "spec": {
                "replicas": 3, "selector": {"matchLabels": {"a": "b"}},
                "template": {"metadata": {"labels": {"a": "b"}}, "spec": pod},
            },
        })
    };
    let spec = ns.apply_json(deployment("chosen", "yes")).await.data["spec"].take();
    let pod = &spec["template"]["spec"];
    assert_eq!((&spec["replicas"], &pod["containers"][0]["name"]), (&json!(3), &json!("sidecar")));
    assert_eq!([&pod["containers"][1]["image"], &pod["containers"][1]["args"][0]], ["mirror/app", "--fast"]);
    let tolerations =
        json!([{"key": "added", "value": "new"}, {"key": "gpu", "value": "edited", "effect": "NoSchedule"}]);
    assert_eq!(pod["tolerations"], tolerations);

    let updated = ns.patch::<Deployment>("chosen", json!({"spec": {"replicas": 4}})).await;
    // As typed values, since older servers add a null `creationTimestamp`.
    assert_eq!(updated.spec.unwrap().template, serde_json::from_value(spec["template"].clone()).unwrap());
    let other = ns.apply_json(deployment("other", "no")).await;
    assert_eq!(other.data["spec"]["template"]["spec"]["containers"][0]["image"], "app");

    let mut misfit = deployment("misfit", "yes");
    misfit["spec"]["template"]["spec"]["tolerations"] = json!([{"operator": "Exists"}]);
    let created = ns.api::<Deployment>().create(&Default::default(), &serde_json::from_value(misfit).unwrap()).await;
    assert_refused(created.map_err(refusal), "at spec.template.spec.tolerations[0]: missing field `key`");
}

#[tokio::test]
async fn a_panic_an_error_or_a_failed_read_denies_that_request_alone() {
    fn check(map: &ConfigMap, admission: &Admission<ConfigMap>) -> trueup::Result<()> {
        match map.name_any().as_str() {
            "panics" => panic!("at the disco"),
            "fails" => Err("the database is away")?,
            "unwanted" => Err(Failure::terminal(format!("not for {:?}", admission.user().username)))?,
            "swallows" => _ = admission.get::<Service>("undeclared"),
            _ => admission.warn(format!("{},\ndry: {}", admission.shared::<&str>()?, admission.is_dry_run())),
        }
        Ok(())
    }
    let ns = PLANE.namespace().await;
    let operator = ns.run(|| with(Webhook::validating("check", check).fail_open()).setup(async { Ok("hello") })).await;
    let (panicked, fine) = tokio::join!(create(&ns, "panics"), create(&ns, "fine"));
    assert_refused(panicked, "500: admission webhook \"check.hooks.trueup.dev\" denied the request: panicked: at the");
    fine.unwrap();
    assert_refused(create(&ns, "fails").await, "the database is away");
    assert_refused(create(&ns, "unwanted").await, "403: admission webhook");
    assert_refused(create(&ns, "unwanted").await, "not for Some(\"admin\")");
    assert_refused(create(&ns, "swallows").await, "add `.reads::<Service>()`");
    let (applied, printed) = kubectl_apply(&ns, "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: later}").await;
    assert!(applied && printed.contains("Warning: hello, dry: false"), "{printed}");
    assert!(operator.logs().contains("panicked: at the disco"));

    operator.kill();
    create(&ns, "panics").await.unwrap();
}

#[tokio::test]
async fn a_request_waits_for_a_cache_that_is_filling() {
    let (ns, calls) = (PLANE.namespace().await, Arc::new(AtomicUsize::new(0)));
    ns.apply_yaml("{apiVersion: v1, kind: Secret, metadata: {name: lock}, stringData: {name: kept}}").await;
    create(&ns, "kept").await.unwrap();
    let (proxy, counter) = (ns.proxy(), calls.clone());
    let held = proxy.always(Match::list("secrets"), Fault::HoldRequest);
    let operator = TestOperator::start(proxy, move || {
        let calls = counter.clone();
        let guard = Webhook::deleting("guard", move |map: &ConfigMap, admission| {
            calls.fetch_add(1, Ordering::Relaxed);
            let lock = admission.get::<Secret>("lock")?.and_then(|lock| lock.data.clone()).unwrap_or_default();
            match lock.values().any(|name| name.0 == map.name_any().as_bytes()) {
                true => Err(Failure::terminal("it is locked")),
                false => Ok(()),
            }
        });
        with(guard.reads_with(Watch::<Secret>::new().on_demand()))
    });
    operator.ready().await;
    let delete = async { ns.api::<ConfigMap>().delete("kept", &DeleteParams::default()).await };
    let (deleted, ()) = tokio::join!(delete, async {
        eventually("the function is called", async || calls.load(Ordering::Relaxed) > 0).await;
        held.lift();
    });
    assert_refused(deleted.map_err(refusal), "it is locked");
    create(&ns, "free").await.unwrap();
    ns.delete::<ConfigMap>("free").await;
}

#[tokio::test]
async fn a_standby_answers() {
    let ns = PLANE.namespace().await;
    let replica = |name| Launcher::custom(move |_| with(stamp(name)).scope(Scope::own_namespace()));
    let leader = ns.run(replica("leader")).await;
    eventually("the first replica leads", async || leader.handle().is_leader()).await;
    let standby = ns.run(replica("standby")).await;
    assert_eq!(create(&ns, "map").await.unwrap().annotations()["by"], "standby");
    assert!(!standby.handle().is_leader());
}

#[tokio::test]
async fn only_the_operators_scope_is_covered() {
    let ns = PLANE.namespace().await;
    let (inside, outside) = (ns.sibling(&[("tenant", ns.name())]).await, ns.sibling(&[]).await);
    let (selector, name) = (format!("tenant={}", ns.name()), inside.name().to_owned());
    for scope in [Scope::labelled(selector), Scope::matching(move |namespace| namespace.name_any() == name)] {
        // No selector can stand for the second scope, so the label keeps other tests away.
        let scoped = move |_: &str| with(stamp("us").labels("scoped")).scope(scope.clone());
        let _operator = ns.run(Launcher::custom(scoped)).await;
        for (ns, stamped) in [(&inside, true), (&outside, false)] {
            let map = json!({"metadata": {"generateName": "map-", "labels": {"scoped": "yes"}}});
            let map: ConfigMap = ns.create(&serde_json::from_value(map).unwrap()).await;
            assert_eq!(map.annotations().contains_key("by"), stamped);
        }
    }
}

#[tokio::test]
async fn an_operator_on_loopback_starts_past_its_own_dead_webhook() {
    let ns = PLANE.namespace().await;
    let deny = || with(Webhook::validating("deny", |_: &Secret, _| Err(Failure::terminal("no Secrets"))));
    let operator = ns.run(deny).await;
    operator.kill();
    let names = ns.names::<Secret>().await;
    ns.delete::<Secret>(&names[0]).await;
    operator.restart().await;
    assert_eq!(ns.names::<Secret>().await, names);
    let secret = serde_json::from_value(json!({"metadata": {"generateName": "other-"}})).unwrap();
    assert_refused(ns.api::<Secret>().create(&Default::default(), &secret).await.map_err(refusal), "no Secrets");
}
