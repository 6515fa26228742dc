//! What the stories start from: one Widget named `w`, versions of an operator for it, and a few stock dependents.

use std::time::Duration;

use k8s_openapi::api::{
    apps::v1::Deployment,
    core::v1::{ConfigMap, Secret, ServiceAccount},
};
use kube::{ResourceExt, api::DynamicObject};
use serde_json::{Value, json};
use trueup::{Controller, Dependent, Kind, Scope, Watch, object};
use trueup_test::{Launcher, Match, Object, TestNamespace, TestOperator};

pub(crate) use crate::fixture::{PLANE, Script, Widget, config_map, text_of, widget};
use crate::fixture::{operator, widgets};

pub(crate) type Wiring = Controller<Script>;

/// A version of the operator that its dependents say all about.
pub(crate) fn version(wire: impl Fn(Wiring) -> Wiring + Send + Sync + 'static) -> Launcher {
    scripted(Script::idle(), wire)
}

pub(crate) fn scripted(script: Script, wire: impl Fn(Wiring) -> Wiring + Send + Sync + 'static) -> Launcher {
    let (first, longest) = (Duration::from_millis(50), Duration::from_millis(300));
    Launcher::from(move || operator(wire(widgets(script.clone()).backoff(first, longest))))
}

pub(crate) async fn start_in(ns: &TestNamespace, version: Launcher) -> TestOperator {
    let operator = ns.run(version).await;
    ns.create(&widget("w", "one")).await;
    operator
}

pub(crate) async fn start(version: Launcher) -> (TestNamespace, TestOperator) {
    let ns = PLANE.namespace().await;
    let operator = start_in(&ns, version).await;
    (ns, operator)
}

/// As [`start`], and waits until the Widget is ready.
pub(crate) async fn ready(version: Launcher) -> (TestNamespace, TestOperator) {
    let (ns, operator) = start(version).await;
    ns.wait_ready::<Widget>("w").await;
    (ns, operator)
}

pub(crate) async fn edit(ns: &TestNamespace, spec: Value) {
    ns.patch::<Widget>("w", json!({"spec": spec})).await;
}

/// Edits the spec and waits for `Ready`. The status is a pass's last write, so all that the pass did can be seen.
pub(crate) async fn converge(ns: &TestNamespace, spec: Value) {
    edit(ns, spec).await;
    ns.wait_ready::<Widget>("w").await;
}

/// A change to the spec that no dependent looks at.
pub(crate) fn nudge() -> Value {
    json!({"other": fastrand::u64(..).to_string()})
}

pub(crate) async fn upgrade(ns: &TestNamespace, operator: &TestOperator, version: Launcher) {
    operator.restart_as(version).await;
    converge(ns, nudge()).await;
}

pub(crate) async fn annotate(ns: &TestNamespace, key: &str, value: Option<&str>) {
    ns.patch::<Widget>("w", json!({"metadata": {"annotations": {key: value}}})).await;
}

/// Waits until the Widget's `Ready` condition has this reason and mentions `text`, and returns its message.
pub(crate) async fn unready(ns: &TestNamespace, reason: &str, text: &str) -> String {
    let message = |widget: &Widget| {
        let ready = widget.status.as_ref()?.conditions.iter().find(|condition| condition.type_ == "Ready")?;
        let current = ready.observed_generation == widget.metadata.generation;
        (current && ready.reason == reason && ready.message.contains(text)).then(|| ready.message.clone())
    };
    message(&ns.wait_until("w", |widget| message(widget).is_some()).await).unwrap()
}

pub(crate) async fn delete_and_wait(ns: &TestNamespace) {
    ns.delete::<Widget>("w").await;
    ns.wait_gone::<Widget>("w").await;
}

/// The names of the ConfigMaps, but for the ledger and the records.
pub(crate) async fn maps(ns: &TestNamespace) -> Vec<String> {
    let all = ns.list::<ConfigMap>().await;
    all.iter().filter(|map| !map.labels().contains_key("trueup.dev/ledger")).map(ResourceExt::name_any).collect()
}

pub(crate) async fn uid<K: Object>(ns: &TestNamespace, name: &str) -> String {
    ns.get::<K>(name).await.uid().unwrap()
}

/// Puts somebody else's finalizer on a ConfigMap, or takes it off.
pub(crate) async fn pin(ns: &TestNamespace, name: &str, pinned: bool) {
    ns.patch::<ConfigMap>(name, json!({"metadata": {"finalizers": pinned.then_some(["example.com/pin"])}})).await;
}

/// The writes on record, but for those of the Widget's status.
pub(crate) fn writes(operator: &TestOperator) -> Vec<String> {
    let all = operator.proxy().writes().into_iter().map(|write| write.to_string());
    all.filter(|write| write != "patch widgets/status w").collect()
}

/// Asserts that another pass lists nothing, and that neither it nor a restart writes to anything that the Widget has.
pub(crate) async fn assert_settled(ns: &TestNamespace, operator: &TestOperator) {
    operator.proxy().clear();
    converge(ns, nudge()).await;
    assert_eq!(writes(operator), [""; 0], "in another pass");
    assert_eq!(operator.proxy().requests(Match::all().when(|request| request.verb == "list")).len(), 0);
    operator.restart().await;
    converge(ns, nudge()).await;
    assert_eq!(writes(operator), [""; 0], "after a restart");
}

/// A ConfigMap of this name that holds the Widget's text.
pub(crate) fn map(name: &'static str) -> Dependent<Widget, ConfigMap> {
    Dependent::new(name, move |widget: &Widget, _| Ok(config_map(name, &widget.spec.text)))
}

/// As [`map`], in another namespace.
pub(crate) fn map_in(namespace: &str, name: &'static str) -> Dependent<Widget, ConfigMap> {
    let (scope, namespace) = (Scope::namespaces([namespace]), namespace.to_owned());
    Dependent::new(name, move |_, _| object!({"metadata": {"name": name, "namespace": namespace}}))
        .watch(Watch::new().scope(scope))
}

pub(crate) fn account() -> Dependent<Widget, ServiceAccount> {
    Dependent::new("account", |_, _| object!({"metadata": {"name": "account"}}))
}

/// The Secret `password`, with another value each time that it is worked out.
pub(crate) fn password() -> Dependent<Widget, Secret> {
    Dependent::new(
        "password",
        |_, _| object!({"metadata": {"name": "password"}, "stringData": {"password": fastrand::u128(..).to_string()}}),
    )
}

/// The spec of a workload whose Pods have this label and image.
pub(crate) fn workload(app: &str, image: &str) -> Value {
    json!({
        "selector": {"matchLabels": {"app": app}},
        "template": {"metadata": {"labels": {"app": app}}, "spec": {"containers": [{"name": "main", "image": image}]}},
    })
}

/// The Deployment `server`, whose image is the Widget's text.
pub(crate) fn server() -> Dependent<Widget, Deployment> {
    Dependent::new(
        "server",
        |widget: &Widget, _| object!({"metadata": {"name": "server"}, "spec": workload("server", &widget.spec.text)}),
    )
}

/// An object of any kind, sent just as it is written. Its name defaults to the dependent's.
pub(crate) fn raw(
    name: &'static str,
    api_version: &str,
    kind: &str,
    body: impl Fn(&Widget) -> Value + Send + Sync + 'static,
) -> Dependent<Widget, DynamicObject> {
    let desired = move |widget: &Widget, _: &_| {
        let mut object = json!({"metadata": {"name": name}});
        json_patch::merge(&mut object, &body(widget));
        Ok(serde_json::from_value(object)?)
    };
    Dependent::new(name, desired).watch(Kind::named(api_version, kind))
}
