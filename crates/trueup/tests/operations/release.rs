//! `release`: the way out when finalizers have outlived their operator.

use std::{fs, sync::Arc, time::Duration};

use k8s_openapi::api::{coordination::v1::Lease, core::v1::Namespace};
use kube::ResourceExt;
use serde_json::json;
use trueup::{Context, Controller, Operator, Result, Scope};
use trueup_test::{Launcher, ScratchDir, TestNamespace};

use crate::{
    assert_contains, confined,
    fixture::{PLANE, Script, Widget, operator, widget, widgets},
};

/// A primary that has gone was released, as its cleanup cannot have ended.
async fn never_done(_: &Script, _: &Widget, _: &Context<Widget>) -> Result<()> {
    Err("cleanup ran".into())
}

fn holding() -> Controller<Script> {
    widgets(Script::idle()).cleanup(never_done)
}

fn installed(ns: &TestNamespace) -> Operator {
    confined(operator(holding()), ns.name()).config(ns.access().config())
}

async fn create_held(ns: &TestNamespace, name: &str) {
    ns.create(&widget(name, "")).await;
    assert_eq!(ns.wait_ready::<Widget>(name).await.finalizers().len(), 1);
}

#[tokio::test]
async fn release_refuses_while_the_lease_is_held_and_then_frees_primaries_even_outside_the_scope() {
    let ns = PLANE.namespace().await;
    let former = ns.sibling(&[]).await;
    let scope = Scope::namespaces([ns.name(), former.name()]);
    let launcher = move |_: &str| operator(holding()).scope(scope.clone()).lease_duration(Duration::MAX);
    let running = ns.run(Launcher::custom(launcher)).await;
    create_held(&former, "far").await;
    create_held(&ns, "near").await;
    let mut finalizers = ns.get::<Widget>("near").await.finalizers().to_vec();
    finalizers.push("example.com/theirs".into());
    ns.patch::<Widget>("near", json!({"metadata": {"finalizers": finalizers}})).await;

    let refusal = installed(&ns).release().await.unwrap_err().to_string();
    assert_contains(&refusal, &["is held by", "stop the operator first"]);
    assert_eq!(ns.get::<Widget>("near").await.finalizers(), finalizers);

    running.stop().await;
    former.delete::<Widget>("far").await;
    let released = installed(&ns).release().await.unwrap();
    assert_eq!(released, [format!("Widget {}/near", ns.name()), format!("Widget {}/far", former.name())]);
    former.wait_gone::<Widget>("far").await;
    assert_eq!(ns.get::<Widget>("near").await.finalizers(), ["example.com/theirs"]);
    assert!(installed(&ns).release().await.unwrap().is_empty());
}

#[tokio::test]
async fn a_killed_leaders_lease_stops_release_only_until_it_has_run_out() {
    let ns = PLANE.namespace().await;
    let launcher = |ns: &str| confined(operator(holding()), ns).lease_duration(Duration::MAX);
    let running = ns.run(Launcher::custom(launcher)).await;
    create_held(&ns, "one").await;
    running.kill();
    assert_contains(&installed(&ns).release().await.unwrap_err().to_string(), &["if it was killed, wait"]);

    let run_out = json!({"spec": {"leaseDurationSeconds": 1, "renewTime": "2020-01-01T00:00:00.000000Z"}});
    ns.patch::<Lease>(&ns.names::<Lease>().await[0], run_out).await;
    assert_eq!(installed(&ns).release().await.unwrap().len(), 1);
}

#[tokio::test]
async fn a_namespace_that_took_its_operator_with_it_is_warned_of_and_freed_by_release() {
    let (ns, dir) = (PLANE.namespace().await, ScratchDir::new().unwrap());
    let running = ns.run(|| operator(holding())).await;
    let warnings = |operator: Operator| {
        let path = dir.path().join("log");
        let logger = tracing_subscriber::fmt().with_writer(Arc::new(fs::File::create(&path).unwrap())).finish();
        tracing::subscriber::with_default(logger, || operator.manifests("image").unwrap());
        fs::read_to_string(path).unwrap()
    };
    assert_contains(&warnings(installed(&ns)), &["keep primaries out of the namespace", ns.name(), "`release`"]);
    assert_eq!(warnings(installed(&ns).scope(Scope::namespaces(["elsewhere"]))), "");
    assert_eq!(warnings(confined(operator(widgets(Script::idle())), ns.name())), "");

    create_held(&ns, "stuck").await;
    running.kill();
    ns.delete::<Namespace>(ns.name()).await;
    ns.wait_until::<Namespace>(ns.name(), |it| json!(it).to_string().contains("SomeFinalizersRemain")).await;

    assert_eq!(installed(&ns).release().await.unwrap(), [format!("Widget {}/stuck", ns.name())]);
    ns.wait_gone::<Namespace>(ns.name()).await;
}

#[tokio::test]
async fn a_handle_releases_a_removed_controller_with_the_operators_own_rights() {
    let ns = PLANE.namespace().await;
    let running = ns.run_with_own_rights(|| operator(holding())).await;
    create_held(&ns, "one").await;
    let handle = running.handle();
    assert_contains(&handle.release(holding()).await.unwrap_err().to_string(), &["remove it first"]);

    handle.remove_controller("widgets").await;
    assert_eq!(handle.release(holding()).await.unwrap(), [format!("Widget {}/one", ns.name())]);
    assert!(ns.get::<Widget>("one").await.finalizers().is_empty());
}
