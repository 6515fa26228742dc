//! Watches that expire, go deaf or outlive an etcd restore, and requests that are never answered.

use std::time::Duration;

use trueup::Trigger;
use trueup_test::ControlPlane;

use crate::stage::*;

#[tokio::test]
async fn a_silent_watch_or_connection_is_replaced_and_health_shows_the_silence() {
    let ns = PLANE.namespace().await;
    let (request, silence) = (Duration::from_secs(6), Duration::from_secs(2));
    let operator = run(&ns, move || operator(copier()).timeouts(request, silence)).await;

    // Bookmarks are too rare for so short a limit, so the watch may be between two lives.
    eventually("a watch is silenced", async || operator.proxy().silence_watches(Match::watch("widgets")) > 0).await;
    ns.create(&widget("w", "one")).await;
    let is_silent = |watch: &Value| watch["kind"] == "Widget" && watch["silentSeconds"].as_u64() > Some(0);
    eventually("health shows it", async || health(&operator)["watches"].as_array().unwrap().iter().any(is_silent))
        .await;
    ns.wait_ready::<Widget>("w").await;

    operator.proxy().silence_connections();
    edit(&ns, "w", json!({"text": "two"})).await;
    wait_text(&ns, "w", "two").await;
    let watches = operator.proxy().requests(Match::watch("widgets"));
    assert!(watches.iter().all(|watch| watch.query("allowWatchBookmarks").as_deref() == Some("true")));
}

#[tokio::test]
async fn a_list_or_a_write_that_is_never_answered_is_given_up_and_sent_again() {
    let ns = PLANE.namespace().await;
    let (proxy, other) = (ns.proxy(), ns.sibling(&[]).await);
    let unanswered = [Match::list("widgets").in_namespace(other.name()), Match::patch("configmaps").named("a")]
        .map(|requests| proxy.once(requests, Fault::HoldRequest));
    let (request, silence) = (Duration::from_secs(5), Duration::from_secs(100));
    let build = move || operator(copier()).timeouts(request, silence);
    let operator = TestOperator::start(proxy, launcher(Scope::own_namespace(), build));
    operator.ready().await;

    operator.handle().set_scope(only(&[&ns, &other])).unwrap();
    ns.create(&widget("a", "one")).await;
    other.create(&widget("b", "one")).await;
    wait_text(&ns, "a", "one").await;
    wait_text(&other, "b", "one").await;
    assert_eq!(unanswered.map(|fault| fault.hits()), [1, 1]);
    assert!(operator.logs().contains("no answer within 5s"));
}

#[tokio::test]
async fn a_cut_watch_resumes_and_an_expired_one_finds_what_was_deleted_or_replaced() {
    let (ns, journal) = (PLANE.namespace().await, Journal::default());
    let noted = journal.clone();
    let operator = run(&ns, move || {
        let journal = noted.clone();
        operator(copier().on_deleted(move |widget| {
            journal.note(format!("{} {}", widget.name_any(), widget.spec.text));
            async {}
        }))
    })
    .await;
    let proxy = operator.proxy();
    for name in ["a", "b", "deleted", "replaced"] {
        ns.create(&widget(name, "one")).await;
        ns.wait_ready::<Widget>(name).await;
    }

    proxy.clear();
    assert_eq!(proxy.cut_watches(Match::watch("widgets")), 1);
    edit(&ns, "deleted", json!({"text": "last"})).await;
    ns.wait_ready::<Widget>("deleted").await;
    assert!(proxy.requests(Match::list("widgets")).iter().all(|list| list.query("limit").as_deref() == Some("1")));

    let held = proxy.hold_events(Match::all());
    ns.delete::<ConfigMap>("a").await;
    let mut twin = ns.get::<ConfigMap>("b").await;
    ns.delete::<ConfigMap>("b").await;
    (twin.metadata.uid, twin.metadata.resource_version, twin.data) = (None, None, config_map("b", "other").data);
    ns.create(&twin).await;
    for name in ["deleted", "replaced"] {
        ns.delete::<Widget>(name).await;
    }
    ns.create(&widget("replaced", "two")).await;
    assert_eq!(proxy.expire_watches(Match::all()), 3);
    held.lift();

    wait_text(&ns, "a", "one").await;
    wait_text(&ns, "b", "one").await;
    journal.wait_any("deleted last").await;
    journal.wait_any("replaced one").await;
}

#[tokio::test]
async fn a_relist_touches_only_its_own_namespace() {
    let (a, journal) = (PLANE.namespace().await, Journal::default());
    let (b, noted) = (a.sibling(&[]).await, journal.clone());
    a.create(&widget("a1", "")).await;
    b.create(&widget("b1", "")).await;
    let operator = a.run(launcher(only(&[&a, &b]), move || operator(noted.inventory()))).await;
    journal.wait_last("a1 b1").await;
    let proxy = operator.proxy();
    proxy.clear();

    let slow = proxy.once(Match::list("widgets"), Fault::HoldRequest);
    assert_eq!(proxy.expire_watches(Match::watch("widgets").in_namespace(a.name())), 1);
    slow.hit().await;
    a.create(&widget("a2", "")).await;
    b.create(&widget("b2", "")).await;
    journal.wait_last("a1 b1 b2").await;
    slow.lift();
    journal.wait_last("a1 a2 b1 b2").await;
    assert_eq!(journal.entries().len(), 3);
    assert_eq!(proxy.requests(Match::all().in_namespace(b.name())).len(), 0);
}

#[tokio::test]
async fn an_etcd_restore_is_noticed_by_a_reconnection_by_a_write_or_by_the_outage_itself() {
    let plane = ControlPlane::builder().api_server_only().start().await.unwrap();
    let ns = plane.namespace().await;
    let churn = async |count| {
        let patch = |_| ns.patch::<ConfigMap>("churn", json!({"data": {"text": fastrand::u64(..).to_string()}}));
        times(count, async |number| drop(patch(number).await)).await;
    };
    for name in ["churn", "kept", "pen"] {
        ns.create(&config_map(name, "")).await;
    }
    let snapshot = plane.snapshot_etcd().await.unwrap();
    churn(100).await;
    ns.delete::<ConfigMap>("kept").await;
    ns.create(&config_map("lost", "")).await;

    let (trigger, mut operators) = (Trigger::new(), Vec::new());
    for writes in [false, true, false] {
        let (journal, trigger) = (Journal::default(), trigger.clone());
        let noted = journal.clone();
        let script = Script::<()>::new(move |(), cx| {
            let journal = noted.clone();
            async move {
                let (kept, lost) = (cx.get::<ConfigMap>("kept")?, cx.get::<ConfigMap>("lost")?);
                if writes && lost.is_some() && !journal.entries().is_empty() {
                    let pen = cx.require::<ConfigMap>("pen")?;
                    cx.patch(&pen, |pen| pen.data = config_map("", "written").data).await?;
                }
                journal.note(format!("kept={} lost={}", kept.is_some(), lost.is_some()));
                Ok(())
            }
            .boxed()
        });
        let build = move || operator(global(script.clone()).patches::<ConfigMap>().trigger(&trigger));
        let operator = run(&ns, build).await;
        journal.wait_last("kept=false lost=true").await;
        operators.push((operator, journal));
    }
    let [reconnecting, writing, cut_off] = &operators[..] else { unreachable!() };
    let held = reconnecting.0.proxy().hold_events(Match::all());
    writing.0.proxy().silence_watches(Match::all());
    cut_off.0.proxy().refuse_connections().await;
    plane.restore_etcd(&snapshot).await.unwrap();

    let restored = "kept=true lost=false";
    held.lift();
    reconnecting.1.wait_last(restored).await;
    trigger.wake_all();
    writing.1.wait_last(restored).await;

    // By the time that this one is back, the server's version has passed its own again.
    churn(200).await;
    cut_off.0.proxy().accept_connections();
    cut_off.1.wait_last(restored).await;
}
