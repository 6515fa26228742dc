//! A global reconciler: one state from all objects of some kinds, with no primary.

use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
};

use k8s_openapi::api::{apps::v1::Deployment, core::v1::Event};
use trueup_test::eventually_some;

use crate::stage::*;

#[tokio::test]
async fn it_runs_once_its_inputs_have_synced_even_with_none_and_again_when_they_change() {
    let (ns, journal) = (PLANE.namespace().await, Journal::default());
    let (proxy, noted) = (ns.proxy(), journal.clone());
    let slow = proxy.once(Match::list("secrets"), Fault::HoldResponse);
    let operator = TestOperator::start(proxy, move || {
        let look = |cx: &Context<()>| {
            let (all, key) = (cx.list(Query::<Widget>::all())?, cx.get::<Secret>("key")?);
            Ok(format!("[{}] {}", names(&all), key.is_some()))
        };
        operator(noted.survey(look).reads::<Widget>().reads::<Secret>())
    });
    slow.hit().await;
    operator.proxy().wait_for(Match::watch("widgets")).await;
    assert_eq!(journal.entries(), [""; 0]);

    slow.lift();
    journal.wait_last("[] false").await;
    ns.create(&widget("a", "")).await;
    journal.wait_last("[a] false").await;
    ns.apply_yaml("{apiVersion: v1, kind: Secret, metadata: {name: unread}}").await;
    operator.proxy().quiet().await;
    assert_eq!(journal.entries().len(), 2, "an object that it did not read wakes nothing");
    ns.apply_yaml("{apiVersion: v1, kind: Secret, metadata: {name: key}}").await;
    journal.wait_last("[a] true").await;
    ns.delete::<Widget>("a").await;
    journal.wait_last("[] true").await;
}

#[tokio::test]
async fn a_burst_takes_few_passes_and_a_later_change_or_relist_decodes_only_what_is_new() {
    const MANY: usize = 1010;
    let (ns, journal) = (EDGE.namespace().await, Journal::default());
    let noted = journal.clone();
    let operator = run(&ns, move || {
        let look = |cx: &Context<()>| {
            let maps = cx.list(Query::<ConfigMap>::all())?;
            Ok(format!("{} {}", maps.len(), maps.iter().map(|map| text_of(map)).collect::<String>()))
        };
        operator(noted.survey(look).reads::<ConfigMap>())
    })
    .await;
    let (proxy, maps) = (operator.proxy(), || Match::watch("configmaps"));
    let cached = |name| metric(&operator, name, "ConfigMap");
    journal.wait_last("0 ").await;

    let held = proxy.hold_events(maps());
    times(MANY, async |number| _ = ns.create(&config_map(&format!("map-{number}"), "")).await).await;
    held.lift();
    journal.wait_last(&format!("{MANY} ")).await;
    assert!(journal.entries().len() <= MANY / 20, "{:?}", journal.entries());
    assert_eq!(open_watches(proxy, &Match::all()), 1, "the watches do not grow with the objects");

    let decodes = cached("trueup_cache_decodes_total");
    ns.apply(&config_map("map-7", "a")).await;
    journal.wait_last(&format!("{MANY} a")).await;
    assert_eq!(cached("trueup_cache_decodes_total"), decodes + 1);

    // Halfway through a relist there is still one copy of each object, and it can be read.
    let (bytes, passes) = (cached("trueup_cache_bytes"), journal.entries().len());
    let second_page = Match::list("configmaps").when(|list| list.query("continue").is_some());
    let paused = proxy.once(second_page, Fault::HoldResponse);
    assert_eq!(proxy.expire_watches(maps()), 1);
    paused.hit().await;
    assert_eq!((cached("trueup_cache_objects"), cached("trueup_cache_bytes")), (MANY, bytes));
    paused.lift();
    ns.apply(&config_map("map-7", "b")).await;
    journal.wait_last(&format!("{MANY} b")).await;
    assert_eq!((cached("trueup_cache_decodes_total"), journal.entries().len()), (decodes + 2, passes + 1));
}

#[tokio::test]
async fn a_steady_stream_of_changes_cannot_starve_it() {
    let (ns, journal) = (PLANE.namespace().await, Journal::default());
    ns.create(&widget("w", "")).await;
    let noted = journal.clone();
    let _operator = run(&ns, move || operator(noted.inventory())).await;
    journal.wait_last("w").await;

    let stream = async {
        for count in 1..i32::MAX {
            edit(&ns, "w", json!({"count": count})).await;
        }
    };
    tokio::select! {
        () = stream => unreachable!("the stream never ends"),
        () = eventually("it runs during the stream", async || journal.entries().len() > 1) => {}
    }
}

#[tokio::test]
async fn it_installs_upgrades_and_prunes_its_own_workload() {
    fn version(image: &'static str, with_settings: bool) -> impl Fn() -> Operator + Send + Sync {
        move || {
            let server = Dependent::<(), Deployment>::new("server", move |(), _| {
                let labels = json!({"app": "server"});
                let pod =
                    json!({"metadata": {"labels": labels}, "spec": {"containers": [{"name": "a", "image": image}]}});
                object!({"metadata": {"name": "server"}, "spec": {"selector": {"matchLabels": labels}, "template": pod}})
            });
            let settings = Dependent::new("settings", |(), _| Ok(config_map("settings", "on")));
            let controller = global(Script::idle()).dependent(server);
            operator(if with_settings { controller.dependent(settings) } else { controller })
        }
    }
    let runs = |image: &'static str| {
        move |server: &Deployment| json!(server)["spec"]["template"]["spec"]["containers"][0]["image"] == image
    };
    let ns = PLANE.namespace().await;
    let operator = ns.run(version("server:1", true)).await;
    ns.wait_until("server", runs("server:1")).await;
    ns.wait_for::<ConfigMap>("settings").await;
    ns.apply(&config_map("settings", "tampered")).await;
    wait_text(&ns, "settings", "on").await;

    operator.restart_as(version("server:2", false)).await;
    ns.wait_until("server", runs("server:2")).await;
    ns.wait_gone::<ConfigMap>("settings").await;
}

#[tokio::test]
async fn it_is_retried_records_events_and_writes_status_on_what_it_aggregates() {
    let ns = PLANE.namespace().await;
    let (broken, attempts) = (Arc::new(AtomicBool::new(true)), Arc::new(AtomicUsize::new(0)));
    for name in ["a", "b"] {
        ns.create(&widget(name, "")).await;
    }
    let (is_broken, attempted) = (broken.clone(), attempts.clone());
    let script = Script::<()>::new(move |(), cx| {
        attempted.fetch_max(cx.attempt() as usize, SeqCst);
        let broken = is_broken.load(SeqCst);
        async move {
            if broken {
                return Err("the load balancer is away".into());
            }
            let all = cx.list(Query::<Widget>::all())?;
            for widget in &all {
                cx.patch_status(widget, |widget| widget.status.get_or_insert_default().text = names(&all)).await?;
            }
            Ok(())
        }
        .boxed()
    });
    let operator = run(&ns, move || operator(global(script.clone()).patches::<Widget>())).await;

    eventually("it is retried", async || attempts.load(SeqCst) >= 3).await;
    let event = eventually_some("it records an Event", async || ns.list::<Event>().await.pop()).await;
    assert_eq!(event.message.as_deref(), Some("the load balancer is away"));
    let ledger = ns.get::<ConfigMap>(&event.involved_object.name.unwrap()).await;
    assert_eq!(ledger.uid(), event.involved_object.uid, "`kubectl describe` finds it by the UID");

    broken.store(false, SeqCst);
    for name in ["a", "b"] {
        ns.wait_until::<Widget>(name, |widget| widget.status.as_ref().is_some_and(|status| status.text == "a b")).await;
    }
    assert_eq!(operator.proxy().take_writes().await.iter().filter(|write| write.resource == "widgets").count(), 2);
}
