//! Resources outside Kubernetes: none is created twice, and none is lost.

use std::time::Duration;

use k8s_openapi::{api::core::v1::ConfigMap, jiff::Timestamp};
use kube::ResourceExt;
use serde_json::{Value, json};
use trueup::Dependent;
use trueup_test::{CrashSweep, Fault, Launcher, Match, TestNamespace, eventually};

use crate::{
    dns::{Blind, Dns, Provider, Record, hosts},
    fixture::{operator, widgets},
    stage::*,
};

const NONE: [&str; 0] = [];

fn with(provider: &Provider, wire: fn(Wiring, &Provider) -> Wiring) -> Launcher {
    let provider = provider.clone();
    version(move |c| wire(c, &provider))
}

fn plain(provider: &Provider) -> Launcher {
    with(provider, |c, provider| c.dependent(hosts("dns", provider.client::<0>())))
}

/// What the Widget's record says of its first resource.
async fn recorded(ns: &TestNamespace) -> Value {
    let text = ns.list::<ConfigMap>().await.into_iter().find_map(|map| map.data?.remove("record"));
    text.map_or(Value::Null, |text| serde_json::from_str::<Value>(&text).unwrap()["externals"][0].take())
}

#[tokio::test]
async fn resources_are_created_updated_and_deleted_singly_and_as_a_set_with_the_derived_rights() {
    let (ns, provider) = (PLANE.namespace().await, Provider::start().await);
    let dns = provider.clone();
    let running = ns
        .run_with_own_rights(move || {
            let count = Script::sync(|_: &Widget, cx| {
                cx.update_status(|status| status.count = cx.observed::<Dns>("set").len() as i32);
                Ok(())
            });
            let apex = |_: &Widget, _: &_| Ok([Record { host: "apex".into(), address: "fixed".into() }]);
            let apex = Dependent::external("apex", dns.client::<0>(), apex);
            operator(widgets(count).dependent(hosts("set", dns.client::<0>())).dependent(apex))
        })
        .await;
    ns.create(&widget("w", "one two")).await;
    assert_eq!(ns.wait_ready::<Widget>("w").await.status.unwrap().count, 2);
    assert_eq!(provider.records(), ["apex=fixed", "one=0", "two=0"]);

    converge(&ns, json!({"text": "two three", "count": 7})).await;
    assert_eq!(provider.records(), ["apex=fixed", "three=7", "two=7"]);
    assert_settled(&ns, &running).await;
    assert_eq!(provider.zone().created.len(), 4);

    edit(&ns, json!({"text": "two two"})).await;
    unready(&ns, "Misconfigured", r#"two resources have the identity "two""#).await;
    delete_and_wait(&ns).await;
    assert_eq!(provider.records(), NONE);
    assert_eq!(ns.names::<ConfigMap>().await.len(), 1, "only the ledger is left");
}

#[tokio::test]
async fn a_crash_at_any_step_of_a_create_or_a_delete_leaves_no_duplicate_and_no_leak() {
    let provider = Provider::start().await;
    let of = |ns: &TestNamespace, all: Vec<String>| {
        all.into_iter().filter(|record| record.starts_with(ns.name())).collect::<Vec<_>>()
    };
    let report = CrashSweep::new(PLANE.get().await, plain(&provider))
        .step("create", async |ns| {
            ns.create(&widget("w", &format!("{}.one", ns.name()))).await;
            ns.wait_ready::<Widget>("w").await;
        })
        .step("change the identity", async |ns| {
            converge(ns, json!({"text": format!("{}.two", ns.name())})).await;
            assert_eq!(of(ns, provider.records()), [format!("{}.two=0", ns.name())]);
        })
        .step("delete", async |ns| {
            delete_and_wait(ns).await;
            assert_eq!(of(ns, provider.records()), NONE);
        })
        .outside(async |ns| {
            let created = provider.zone().created.clone();
            json!({"records": of(ns, provider.records()), "ever created": of(ns, created)})
        })
        .parallel_runs(12)
        .run()
        .await;

    // Each call to the provider stands between two of these writes.
    assert!(report.crashes >= 20, "{report:?}");
}

#[tokio::test]
async fn neither_a_stale_cache_nor_a_slow_and_lagging_provider_gets_a_resource_created_twice() {
    let (ns, provider) = (PLANE.namespace().await, Provider::start().await);
    let operator = ns.run(with(&provider, |c, dns| c.dependent(hosts("dns", dns.client::<3600>())))).await;
    operator.proxy().hold_events(Match::watch("configmaps"));
    provider.zone().lagging = true;
    let unanswered = provider.answers.write().await;

    ns.create(&widget("w", "one")).await;
    eventually("it is created", async || provider.records() == ["one=0"]).await;
    let asked = recorded(&ns).await["since"].as_i64().unwrap();
    eventually("a second has passed", async || Timestamp::now().as_second() > asked).await;
    drop(unanswered);
    unready(&ns, "NotReady", r#""one" is not ready"#).await;
    assert!(recorded(&ns).await["since"].as_i64().unwrap() > asked, "the lag counts from the answer");

    operator.restart().await;
    edit(&ns, nudge()).await;
    unready(&ns, "NotReady", "").await;
    provider.zone().lagging = false;
    ns.wait_ready::<Widget>("w").await;
    assert_eq!(provider.zone().created, ["one"]);
}

#[tokio::test]
async fn an_outcome_that_cannot_be_looked_up_is_reported_and_nothing_is_created_again() {
    let provider = Provider::start().await;
    let unanswered = provider.answers.write().await;
    let (ns, operator) = start(with(&provider, |c, dns| c.dependent(hosts("dns", Blind(dns.client()))))).await;
    eventually("it is created", async || provider.records() == ["one=0"]).await;
    operator.restart().await;
    drop(unanswered);

    let message = unready(&ns, "UnknownOutcome", r#""one" may or may not have been created"#).await;
    assert_eq!(provider.zone().created, ["one"]);

    let (_, (_, key)) = provider.zone().records.pop_first().unwrap();
    assert!(message.ends_with(&format!("trueup.dev/forget={key}")), "{message}");
    annotate(&ns, "trueup.dev/forget", Some(&key)).await;
    ns.wait_ready::<Widget>("w").await;
    assert_eq!(provider.records(), ["one=0"]);
}

#[tokio::test]
async fn a_resource_that_the_provider_refuses_leaves_no_doubt_behind() {
    let provider = Provider::start().await;
    let (ns, _operator) = ready(with(&provider, |c, dns| c.dependent(hosts("dns", Blind(dns.client()))))).await;

    edit(&ns, json!({"text": "one no! two"})).await;
    unready(&ns, "Invalid", "the provider refuses that host").await;
    assert_eq!(provider.records(), ["one=0", "two=0"]);
    delete_and_wait(&ns).await;
    assert_eq!(provider.records(), NONE);
}

#[tokio::test]
async fn a_poll_costs_no_request_until_it_finds_drift_and_its_failure_is_not_absence() {
    let provider = Provider::start().await;
    let polled =
        |c: Wiring, dns: &Provider| c.dependent(hosts("dns", dns.client::<0>()).poll(Duration::from_millis(50)));
    let (ns, operator) = ready(with(&provider, polled)).await;
    operator.proxy().clear();
    let reads = provider.zone().reads;
    eventually("it has polled", async || provider.zone().reads > reads + 5).await;
    assert_eq!(operator.proxy().requests(Match::all().when(|request| request.verb != "watch")).len(), 0);

    provider.zone().records.values_mut().for_each(|(record, _)| record.address = "edited".into());
    eventually("the edit is undone", async || provider.records() == ["one=0"]).await;
    provider.zone().down = true;
    unready(&ns, "Failed", "503").await;
    provider.zone().down = false;
    ns.wait_ready::<Widget>("w").await;
    assert_eq!(provider.zone().created, ["one"]);

    provider.zone().records.clear();
    eventually("it is back", async || provider.records() == ["one=0"]).await;
}

#[tokio::test]
async fn resources_take_their_place_among_objects_in_the_order_and_in_the_teardown() {
    let provider = Provider::start().await;
    let (ns, _operator) = ready(with(&provider, |c, dns| {
        let dns = hosts("dns", dns.client::<0>()).after("before");
        c.dependent(map("before")).dependent(map("after").after(&dns)).dependent(dns).ordered_teardown()
    }))
    .await;
    edit(&ns, json!({"text": "two", "count": -1})).await;
    unready(&ns, "NotReady", r#"dns: "two" is not ready"#).await;
    assert_eq!([text_of(&ns.get("before").await), text_of(&ns.get("after").await)], ["two", "one"]);

    pin(&ns, "after", true).await;
    provider.zone().lingering.insert("two".into());
    ns.delete::<Widget>("w").await;
    unready(&ns, "Deleting", "after is not gone yet").await;
    assert_eq!(provider.records(), ["two=-1"]);
    pin(&ns, "after", false).await;
    unready(&ns, "Deleting", r#""two" is not gone yet"#).await;
    assert_eq!(maps(&ns).await, ["before"]);

    provider.zone().lingering.clear();
    ns.wait_gone::<Widget>("w").await;
    assert_eq!((provider.records(), maps(&ns).await), (vec![], vec![]));
}

#[tokio::test]
async fn a_resource_whose_dependent_left_the_code_is_reported_until_another_names_it() {
    let provider = Provider::start().await;
    let (ns, operator) = ready(plain(&provider)).await;

    operator.restart_as(version(|c| c)).await;
    ns.wait_event::<Widget>("w", r#""one" of "dns" has no dependent in this version"#).await;
    let renamed = |c: Wiring, dns: &Provider| c.dependent(hosts("names", dns.client::<0>()).formerly("dns"));
    upgrade(&ns, &operator, with(&provider, renamed)).await;
    assert_eq!(provider.zone().created, ["one"]);

    operator.restart_as(version(|c| c)).await;
    ns.delete::<Widget>("w").await;
    unready(&ns, "UntendedResource", r#""one" of "names""#).await;
    operator.restart_as(with(&provider, |c, dns| c.dependent(hosts("names", dns.client::<0>())))).await;
    ns.wait_gone::<Widget>("w").await;
    assert_eq!(provider.records(), NONE);
}

#[tokio::test]
async fn a_renamed_controller_keeps_its_resources_also_once_it_drops_its_former_name() {
    let provider = Provider::start().await;
    let (ns, running) = ready(plain(&provider)).await;

    for formerly in [Some("widgets"), None] {
        let dns = provider.clone();
        let renamed = move || {
            let controller = trueup::Controller::new("renamed", Script::<Widget>::idle()).conditions();
            let controller = controller.dependent(hosts("dns", dns.client::<0>()));
            operator(formerly.into_iter().fold(controller, Wiring::formerly))
        };
        upgrade(&ns, &running, renamed.into()).await;
    }
    delete_and_wait(&ns).await;
    assert_eq!(provider.records(), NONE);
    assert_eq!(provider.zone().created, ["one"]);
}

#[tokio::test]
async fn a_deletion_that_cannot_finish_says_why_and_can_be_skipped() {
    let provider = Provider::start().await;
    let (ns, _operator) = ready(plain(&provider)).await;
    provider.zone().down = true;

    ns.delete::<Widget>("w").await;
    let message = unready(&ns, "Failed", "503").await;
    assert!(message.contains("trueup.dev/skip-cleanup=true"), "{message}");
    annotate(&ns, "trueup.dev/skip-cleanup", Some("true")).await;
    ns.wait_gone::<Widget>("w").await;
    assert_eq!(provider.records(), ["one=0"]);
}

#[tokio::test]
async fn a_deletion_that_is_over_destroys_nothing_of_the_successor() {
    let provider = Provider::start().await;
    let (ns, operator) = ready(plain(&provider)).await;
    let confirmation = operator.proxy().once(Match::get("widgets"), Fault::HoldRequest);
    ns.delete::<Widget>("w").await;
    confirmation.hit().await;

    ns.patch::<Widget>("w", json!({"metadata": {"finalizers": null}})).await;
    ns.create(&widget("w", "one")).await;
    confirmation.lift();
    let successor = ns.wait_ready::<Widget>("w").await;
    assert_eq!(provider.zone().created, ["one"]);
    assert_eq!(recorded(&ns).await["uid"], successor.uid().unwrap());
}

#[tokio::test]
async fn a_retained_resource_outlives_its_declaration_and_its_primary() {
    let provider = Provider::start().await;
    let (ns, _operator) = ready(with(&provider, |c, dns| {
        c.dependent(hosts("dns", dns.client::<0>()).retain_when(|widget, _| Ok(widget.spec.on)))
    }))
    .await;

    converge(&ns, json!({"text": "two", "on": true})).await;
    delete_and_wait(&ns).await;
    assert_eq!(provider.records(), ["one=0", "two=0"]);
    assert_eq!(recorded(&ns).await, Value::Null);
}
