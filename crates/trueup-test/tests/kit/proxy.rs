//! What the proxy records, and each fault as a client meets it.

use std::{process::Command, time::Duration};

use futures::{FutureExt, StreamExt, stream::BoxStream};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{
    Api, ResourceExt,
    api::{PostParams, WatchEvent},
};
use trueup_test::{Fault, Match, Package, Proxy, TestNamespace, eventually};

use crate::{PLANE, config_map};

type Events = BoxStream<'static, kube::Result<WatchEvent<ConfigMap>>>;

async fn set_up() -> (TestNamespace, Proxy, Api<ConfigMap>) {
    let ns = PLANE.namespace().await;
    let proxy = ns.proxy();
    let mut config = proxy.config();
    config.default_retry = false;
    (ns, proxy, Api::default_namespaced(config.try_into().unwrap()))
}

async fn create(maps: Api<ConfigMap>, name: &str) -> kube::Result<ConfigMap> {
    maps.create(&Default::default(), &config_map(name, "1")).await
}

async fn watch(maps: &Api<ConfigMap>) -> Events {
    maps.watch(&Default::default(), "0").await.unwrap().boxed()
}

async fn next(events: &mut Events) -> String {
    match events.next().await {
        Some(Ok(WatchEvent::Added(map))) => map.name_any(),
        Some(Ok(WatchEvent::Error(status))) => format!("error {}", status.code),
        Some(Err(_)) => "broken".into(),
        None => "end".into(),
        other => panic!("{other:?}"),
    }
}

#[tokio::test]
async fn requests_are_recorded_and_dry_runs_are_no_writes() {
    let (ns, proxy, maps) = set_up().await;
    create(maps.clone(), "a").await.unwrap();
    maps.create(&PostParams { dry_run: true, field_manager: None }, &config_map("b", "1")).await.unwrap();
    maps.get("missing").await.unwrap_err();

    let read = proxy.wait_for(Match::get("configmaps").named("missing").in_namespace(ns.name())).await;
    assert!(read.status == Some(404) && read.response_bytes > 0);
    assert_eq!(proxy.writes()[0].json()["data"]["value"], "1");
    proxy.assert_writes(&["create configmaps a"]).await;
    assert!(proxy.requests(Match::all()).is_empty());
}

#[tokio::test]
async fn kubectl_speaks_http2_through_the_proxy() {
    let (ns, proxy, _) = set_up().await;
    let mut kubectl = Command::new(Package::kubectl().program("kubectl").await.unwrap());
    kubectl.arg("--kubeconfig").arg(proxy.kubeconfig()).args(["create", "configmap", "a"]);
    assert!(kubectl.output().unwrap().status.success());

    assert!(ns.exists::<ConfigMap>("a").await);
    // Only HTTP/2 puts the scheme in a request.
    assert_eq!(proxy.writes()[0].uri.scheme_str(), Some("https"));
}

#[tokio::test]
async fn a_held_request_waits_before_the_server_and_a_held_response_after_it() {
    let (ns, proxy, maps) = set_up().await;
    let minute = Duration::from_secs(60);
    for (name, fault, stored) in [
        ("a", Fault::HoldRequest, false),
        ("b", Fault::HoldResponse, true),
        ("c", Fault::DelayRequest(minute), false),
        ("d", Fault::DelayResponse(minute), true),
    ] {
        let held = proxy.once(Match::create("configmaps"), fault);
        let creating = tokio::spawn(create(maps.clone(), name));
        assert_eq!(held.hit().await.name.unwrap(), name);
        assert_eq!(ns.exists::<ConfigMap>(name).await, stored);
        assert!(!creating.is_finished());
        held.lift();
        creating.await.unwrap().unwrap();
    }
}

#[tokio::test]
async fn a_dropped_request_changes_nothing_and_a_dropped_response_hides_a_change() {
    let (ns, proxy, maps) = set_up().await;
    proxy.once(Match::writes(), Fault::DropRequest);
    proxy.once(Match::writes(), Fault::DropResponse);
    create(maps.clone(), "a").await.unwrap_err();
    create(maps.clone(), "b").await.unwrap_err();
    create(maps, "c").await.unwrap();
    assert_eq!(ns.names::<ConfigMap>().await, ["b", "c"]);
}

#[tokio::test]
async fn a_status_is_answered_until_it_is_lifted() {
    let (_ns, proxy, maps) = set_up().await;
    for code in [403, 410, 429, 500] {
        let refusal = proxy.always(Match::list("configmaps"), Fault::Status(code));
        for _ in 0..2 {
            let error = maps.list(&Default::default()).await.unwrap_err();
            assert!(matches!(&error, kube::Error::Api(status) if status.code == code), "{error}");
        }
        assert_eq!(refusal.hits(), 2);
        refusal.lift();
    }
    maps.list(&Default::default()).await.unwrap();
}

#[tokio::test]
async fn held_and_lagged_events_arrive_later_in_order() {
    let (ns, proxy, maps) = set_up().await;
    let mut events = watch(&maps).await;
    proxy.lag_events(Match::watch("configmaps"), Duration::from_millis(50));
    let held = proxy.hold_events(Match::watch("configmaps"));
    ns.create(&config_map("a", "1")).await;
    held.hit().await;
    ns.create(&config_map("b", &"x".repeat(500_000))).await;
    assert!(events.next().now_or_never().is_none());

    held.lift();
    assert_eq!([next(&mut events).await, next(&mut events).await], ["a", "b"]);
    assert_eq!(proxy.open_watches().len(), 1);
    drop(events);
    eventually("the watch is closed", async || proxy.open_watches().is_empty()).await;
}

#[tokio::test]
async fn a_watch_is_expired_cut_or_silenced() {
    let (ns, proxy, maps) = set_up().await;
    proxy.once(Match::watch("configmaps"), Fault::Status(410));
    assert_eq!(next(&mut watch(&maps).await).await, "error 410");

    let mut expired = watch(&maps).await;
    assert_eq!(proxy.expire_watches(Match::all()), 1);
    assert_eq!([next(&mut expired).await, next(&mut expired).await], ["error 410", "end"]);

    let mut cut = watch(&maps).await;
    assert_eq!(proxy.cut_watches(Match::all()), 1);
    assert!(matches!(&*next(&mut cut).await, "broken" | "end"));

    let mut silenced = watch(&maps).await;
    proxy.silence_watches(Match::all());
    let mut frozen = watch(&maps).await;
    proxy.silence_connections();
    let mut fresh = watch(&Api::default_namespaced(proxy.client())).await;
    ns.create(&config_map("a", "1")).await;
    assert_eq!(next(&mut fresh).await, "a");
    proxy.quiet().await;
    assert!(silenced.next().now_or_never().is_none() && frozen.next().now_or_never().is_none());
}

#[tokio::test]
async fn refused_connections_are_accepted_again() {
    let (_ns, proxy, maps) = set_up().await;
    let mut events = watch(&maps).await;
    assert_eq!(proxy.open_connections(), 1);

    proxy.refuse_connections().await;
    assert!(matches!(&*next(&mut events).await, "broken" | "end"));
    create(maps.clone(), "a").await.unwrap_err();

    proxy.accept_connections();
    create(maps, "a").await.unwrap();
    assert_eq!(proxy.accepted_connections(), 2);
}
