//! What the probes and the log say when a right or a kind is missing, and that it heals without a restart.

use std::{
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use k8s_openapi::api::core::v1::Secret;
use kube::core::DynamicObject;
use serde_json::Value;
use trueup::{Failure, Kind, Scope, Source, Watch};
use trueup_test::{Fault, Launcher, Match, TestOperator, eventually, eventually_some, rule};

use crate::{
    assert_contains, confined,
    fixture::{PLANE, Script, Widget, operator, widget, widgets},
    web,
};

async fn statuses(probes: SocketAddr) -> [u16; 2] {
    [web::get(probes, "/healthz").await.0, web::get(probes, "/readyz").await.0]
}

/// Waits until a watch is in a state, and returns its error.
async fn wait_watch(probes: SocketAddr, kind: &str, namespace: Option<&str>, state: &str) -> String {
    let is_it = |watch: &&Value| {
        watch["kind"] == kind && namespace.is_none_or(|name| watch["namespace"] == name) && watch["state"] == state
    };
    eventually_some(&format!("the watch of {kind} is {state}"), async || {
        let health = web::json(probes, "/readyz").await;
        Some(health["watches"].as_array()?.iter().find(is_it)?["error"].as_str().unwrap_or_default().to_owned())
    })
    .await
}

#[tokio::test]
async fn a_forbidden_namespace_an_absent_optional_kind_and_a_failing_source_show_in_the_probes_and_fail_neither() {
    let ns = PLANE.namespace().await;
    let (closed, identity) = (ns.sibling(&[]).await, ns.identity("operator").await);
    let rights = || [rule("example.com", &["*"], &["*"]), rule("", &["configmaps", "events"], &["*"])];
    identity.grant(rights()).await;
    let is_up = Arc::new(AtomicBool::new(false));
    let (other, upstream) = (closed.name().to_owned(), is_up.clone());
    let launcher = Launcher::custom(move |home| {
        let is_up = upstream.clone();
        let poll = move || {
            let answer = is_up.load(Relaxed).then(Vec::<(String, u8)>::new);
            std::future::ready(answer.ok_or_else(|| Failure::from("the warehouse is down")))
        };
        let ghosts = Watch::<DynamicObject>::from(Kind::named("ghosts.example.com/v1", "Ghost")).optional();
        let stock = Source::poll_all("stock", Duration::from_millis(100), poll);
        operator(widgets(Script::idle()).reads_with(ghosts).source(&stock))
            .namespace(home)
            .scope(Scope::namespaces([home, &other]))
            .leader_election(false)
            .health_probe_bind_address("127.0.0.1:0")
    });
    let proxy = identity.proxy();
    let slow_list = proxy.always(Match::list("widgets").in_namespace(ns.name()), Fault::HoldRequest);
    let operator = TestOperator::start(proxy, launcher);
    slow_list.hit().await;
    let probes = operator.handle().health_probe_address().unwrap();
    assert_eq!(statuses(probes).await, [200, 503]);
    wait_watch(probes, "Widget", Some(ns.name()), "syncing").await;

    slow_list.lift();
    operator.ready().await;
    assert_eq!(statuses(probes).await, [200, 200]);
    wait_watch(probes, "Widget", Some(ns.name()), "synced").await;
    wait_watch(probes, "Ghost", None, "absent").await;
    let why = wait_watch(probes, "Widget", Some(closed.name()), "failing").await;
    assert_contains(&why, &["forbidden", closed.name(), &identity.user(), r#""list" on "widgets""#, "`manifests`"]);
    operator.wait_log(&why).await;
    operator.wait_log("the warehouse is down").await;
    let health = web::json(probes, "/healthz").await;
    assert_eq!(health["degraded"], true);
    assert_contains(&health["controllers"][0]["sources"].to_string(), &["stock", "the warehouse is down"]);

    is_up.store(true, Relaxed);
    identity.grant_in(&closed, rights()).await;
    closed.create(&widget("late", "")).await;
    closed.wait_ready::<Widget>("late").await;
    eventually("nothing is failing", async || web::json(probes, "/readyz").await["degraded"] == false).await;
}

#[tokio::test]
async fn missing_rights_to_the_lease_and_to_one_kind_are_named_and_heal() {
    let ns = PLANE.namespace().await;
    let identity = ns.identity("operator").await;
    identity.grant([rule("example.com", &["*"], &["*"]), rule("", &["configmaps", "events"], &["*"])]).await;
    ns.create(&widget("one", "")).await;
    let launcher = Launcher::custom(|ns| {
        let script = Script::sync(|_, cx| Ok(cx.get::<Secret>("login").map(drop)?));
        confined(operator(widgets(script).reads::<Secret>()), ns).health_probe_bind_address("127.0.0.1:0")
    });
    let operator = TestOperator::start(identity.proxy(), launcher);
    operator.ready().await;
    let (handle, leases) = (operator.handle(), r#"on "leases" in the API group "coordination.k8s.io""#);
    let probes = handle.health_probe_address().unwrap();
    assert_contains(&wait_watch(probes, "Lease", None, "failing").await, &[leases]);
    operator.wait_log(&format!(r#"the verb "list" {leases}"#)).await;
    assert!(!handle.is_leader());

    identity.grant([rule("coordination.k8s.io", &["leases"], &["list", "watch"])]).await;
    operator.wait_log(&format!(r#"the verb "create" {leases}"#)).await;
    identity.grant([rule("coordination.k8s.io", &["leases"], &["*"])]).await;
    assert_contains(&ns.wait_condition::<Widget>("one", "Ready", "False").await, &[r#""list" on "secrets""#]);
    wait_watch(probes, "Secret", None, "failing").await;

    identity.grant([rule("", &["secrets"], &["list", "watch"])]).await;
    ns.wait_ready::<Widget>("one").await;
    eventually("nothing is failing", async || web::json(probes, "/readyz").await["degraded"] == false).await;
}

#[tokio::test]
async fn nothing_listens_unless_asked_and_an_address_that_cannot_be_used_is_named() {
    let ns = PLANE.namespace().await;
    let plain = || operator(widgets(Script::idle()));
    let running = ns.run(move || plain().metrics_bind_address("127.0.0.1:0")).await;
    let handle = running.handle();
    assert_eq!([handle.health_probe_address(), handle.inspect_address()], [None, None]);

    let taken = handle.metrics_address().unwrap().to_string();
    let rival = TestOperator::start(ns.proxy(), move || plain().health_probe_bind_address(&taken));
    assert_contains(&rival.failure().await, &["cannot listen on 127.0.0.1:", "--health-probe-bind-address"]);
    let misspelt = TestOperator::start(ns.proxy(), move || plain().metrics_bind_address("8080"));
    assert_contains(&misspelt.failure().await, &["\"8080\" is not an address", "`:8080`"]);
}
