//! The Tomcat operator on a real control plane.

use k8s_openapi::api::{
    apps::v1::Deployment,
    core::v1::{Service, ServiceAccount},
};
use serde_json::{Value, json};
use tomcat_operator::{Tomcat, Webapp, WebappSpec, operator};
use trueup::{Controller, Dependent, Operator, Reconciler, Result, object};
use trueup_test::{ControlPlane, CrashSweep, Match, SharedControlPlane, TestNamespace, eventually};

static PLANE: SharedControlPlane = SharedControlPlane::new(|| ControlPlane::builder().crd::<Tomcat>().crd::<Webapp>());

const URL: &str = "https://example.com/app.war";

async fn apply_tomcat(ns: &TestNamespace, name: &str, replicas: u16) {
    let spec = json!({"version": 11, "replicas": replicas});
    ns.apply_json(json!({"apiVersion": "example.com/v1", "kind": "Tomcat", "metadata": {"name": name}, "spec": spec}))
        .await;
}

fn webapp(name: &str, tomcat: &str, url: &str, context_path: &str) -> Webapp {
    Webapp::new(name, WebappSpec { tomcat: tomcat.into(), url: url.into(), context_path: context_path.into() })
}

fn downloads(server: &Deployment) -> Vec<Value> {
    let containers = json!(server)["spec"]["template"]["spec"]["initContainers"].take();
    containers.as_array().into_iter().flatten().map(|container| container["command"].clone()).collect()
}

#[tokio::test]
async fn installed_from_its_manifests_it_makes_the_sample_ready_and_a_restart_writes_nothing() {
    let ns = PLANE.namespace().await;
    let operator = ns.install(operator).await;
    ns.apply_yaml(include_str!("../../samples/shop.yaml")).await;

    let webapp = ns.wait_ready::<Webapp>("sample").await;
    assert_eq!(webapp.status.unwrap().deployed_artifact, Some(webapp.spec.url));
    ns.wait_until::<Tomcat>("shop", |tomcat| json!(tomcat)["status"]["readyReplicas"] == 2).await;
    let server = json!(ns.get::<Deployment>("shop").await);
    assert_eq!(server["spec"]["template"]["spec"]["containers"][0]["image"], "tomcat:11");
    assert!(ns.exists::<Service>("shop").await);
    assert_eq!(operator.proxy().requests(Match::all().when(|request| request.status == Some(403))).len(), 0);

    operator.proxy().take_writes().await;
    operator.stop().await;
    operator.restart().await;
    eventually("it leads again", async || operator.handle().is_leader()).await;
    operator.proxy().assert_no_writes().await;
}

#[tokio::test]
async fn a_webapp_is_ready_only_once_its_tomcat_has_rolled_out_with_it() {
    let ns = PLANE.namespace().await;
    let _operator = ns.run(operator).await;
    ns.apply(&webapp("app", "shop", URL, "app")).await;
    let why = ns.wait_condition::<Webapp>("app", "Ready", "False").await;
    assert!(why.contains("Tomcat") && why.contains("shop does not exist"), "{why}");
    apply_tomcat(&ns, "shop", 1).await;
    ns.wait_ready::<Webapp>("app").await;

    ns.hold_pods();
    let next = "https://example.com/next.war";
    ns.apply(&webapp("app", "shop", next, "app")).await;
    let waiting = ns.wait_until::<Webapp>("app", |app| json!(app.status).to_string().contains("rolling out")).await;
    assert_eq!(waiting.status.unwrap().deployed_artifact.unwrap(), URL);

    ns.release_pods();
    assert_eq!(ns.wait_ready::<Webapp>("app").await.status.unwrap().deployed_artifact.unwrap(), next);
}

#[tokio::test]
async fn a_webapp_that_moves_or_goes_leaves_its_tomcat() {
    let ns = PLANE.namespace().await;
    let _operator = ns.run(operator).await;
    apply_tomcat(&ns, "old", 0).await;
    apply_tomcat(&ns, "new", 0).await;
    ns.apply(&webapp("app", "old", URL, "app")).await;
    ns.wait_ready::<Webapp>("app").await;
    assert!(downloads(&ns.wait_for("new").await).is_empty());

    ns.apply(&webapp("app", "new", URL, "app")).await;
    ns.wait_until("old", |server| downloads(server).is_empty()).await;
    ns.wait_until("new", |server| downloads(server).len() == 1).await;

    ns.delete::<Webapp>("app").await;
    ns.wait_until("new", |server| downloads(server).is_empty()).await;
}

#[tokio::test]
async fn the_older_of_two_webapps_keeps_their_context_path() {
    let ns = PLANE.namespace().await;
    let _operator = ns.run(operator).await;
    apply_tomcat(&ns, "shop", 0).await;
    ns.apply(&webapp("first", "shop", URL, "/")).await;
    ns.wait_ready::<Webapp>("first").await;

    ns.apply(&webapp("second", "shop", "https://example.com/other.war", "ROOT")).await;
    let why = ns.wait_condition::<Webapp>("second", "Ready", "False").await;
    assert!(why.contains("context path"), "{why}");

    ns.delete::<Webapp>("first").await;
    ns.wait_ready::<Webapp>("second").await;
}

#[tokio::test]
async fn urls_and_context_paths_stay_data() {
    let ns = PLANE.namespace().await;
    let _operator = ns.run(operator).await;
    for (url, path) in [("--config=x", "app"), ("ftp://example.com/a", "app"), (URL, "../conf"), (URL, "a; b")] {
        let refusal = ns.api().create(&Default::default(), &webapp("bad", "shop", url, path)).await.unwrap_err();
        assert!(refusal.to_string().contains("should match"), "{refusal}");
    }

    apply_tomcat(&ns, "shop", 0).await;
    ns.apply(&webapp("app", "shop", "https://example.com/a b;'$(HOME)'?[1-2]", "/api/v2/")).await;
    ns.wait_ready::<Webapp>("app").await;
    let (file, url) = ("/webapps/api#v2.war", "https://example.com/a b;'$$(HOME)'?[1-2]");
    let command = json!(["curl", "--fail", "--location", "--globoff", "--output", file, "--url", url]);
    assert_eq!(downloads(&ns.get("shop").await), [command]);
}

/// A version that made a kind of object which today's does not mention.
fn earlier_version() -> Operator {
    struct Tomcats;
    impl Reconciler for Tomcats {
        type Primary = Tomcat;
    }
    let account = |_: &_, _: &_| -> Result<ServiceAccount> { object!({"metadata": {"name": "tomcat"}}) };
    let tomcats = Controller::new("tomcats", Tomcats).dependent(Dependent::new("account", account));
    Operator::new("tomcat-operator").controller(tomcats)
}

#[tokio::test]
async fn a_tomcat_and_its_webapp_survive_a_crash_at_any_write() {
    let report = CrashSweep::new(PLANE.get().await, earlier_version)
        .parallel_runs(16)
        .step("create", async |ns| {
            apply_tomcat(ns, "shop", 0).await;
            ns.wait_for::<ServiceAccount>("tomcat").await;
        })
        .upgrade(operator, async |ns| {
            ns.wait_ready::<Tomcat>("shop").await;
            ns.wait_gone::<ServiceAccount>("tomcat").await;
        })
        .step("change", async |ns| {
            ns.apply(&webapp("app", "shop", URL, "app")).await;
            ns.wait_ready::<Webapp>("app").await;
        })
        .step("delete", async |ns| {
            ns.delete::<Webapp>("app").await;
            ns.wait_until("shop", |server| downloads(server).is_empty()).await;
            ns.delete::<Tomcat>("shop").await;
            ns.wait_gone::<Deployment>("shop").await;
            ns.wait_gone::<Service>("shop").await;
        })
        .run()
        .await;
    assert!(report.crashes >= 20, "{report:?}");
}
