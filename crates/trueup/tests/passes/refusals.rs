//! Passes that are stopped: by `before`, by the paused annotation, by an undeclared kind, by an undecodable object.

use kube::api::ObjectMeta;
use serde::Deserialize;
use trueup::{Dependent, Key};

use crate::stage::*;

/// A ConfigMap whose text must be one of two words.
#[derive(kube::Resource, Clone, Debug, Deserialize)]
#[resource(inherit = ConfigMap)]
struct Shirt {
    metadata: ObjectMeta,
    data: ShirtData,
}

#[derive(Clone, Debug, Deserialize)]
struct ShirtData {
    text: Size,
}

#[derive(Clone, Copy, Debug, Deserialize)]
enum Size {
    Small,
    Large,
}

fn child() -> Dependent<Widget, ConfigMap> {
    Dependent::new("child", |widget: &Widget, _| Ok(config_map("child", &widget.spec.text)))
}

#[tokio::test]
async fn before_and_the_paused_annotation_stop_a_pass_before_it_touches_anything() {
    let (ns, journal) = stage().await;
    let check = |widget: &Widget, _: &Context<Widget>| match widget.spec.count {
        ..0 => Err(Failure::terminal("count must not be negative")),
        _ => Ok(()),
    };
    let operator = run(&ns, move || widgets(noting(journal, "ran")).before(check).dependent(child())).await;
    ns.create(&widget("w", "one")).await;
    journal.expect(&operator, &["w ran"]).await;
    expect_writes(&operator, &["patch configmaps child", "patch widgets/status w"]).await;

    edit(&ns, "w", json!({"text": "two", "count": -1})).await;
    assert_eq!(ns.wait_condition::<Widget>("w", "Stalled", "True").await, "count must not be negative");
    expect_writes(&operator, &["patch widgets/status w"]).await;

    annotate(&ns, "w", "trueup.dev/paused", Some("true")).await;
    edit(&ns, "w", json!({"count": 1})).await;
    ns.delete::<ConfigMap>("child").await;
    expect_writes(&operator, &[]).await;
    assert_eq!(journal.take(), [""; 0]);

    annotate(&ns, "w", "trueup.dev/paused", None).await;
    ns.wait_ready::<Widget>("w").await;
    assert_eq!(text_of(&ns.wait_for("child").await), "two");
}

#[tokio::test]
async fn an_undeclared_use_names_the_line_to_add_and_a_swallowed_one_still_stops_writes() {
    let ns = PLANE.namespace().await;
    ns.create(&config_map("theirs", "one")).await;
    let controller = || {
        let controller = writing(|widget, cx| {
            async move {
                let theirs = cx.require::<ConfigMap>("theirs")?;
                match &*widget.name_any() {
                    "get" => _ = cx.get::<Secret>("tls")?,
                    "apply" => _ = cx.apply(secret("tls", "Opaque", "")).await?,
                    "patch" => _ = cx.patch(&theirs, |map| map.data = None).await?,
                    "delete" => cx.delete(&theirs).await?,
                    "index" => _ = cx.list(Query::<ConfigMap>::all().index("colour", "red"))?,
                    "selector" => _ = cx.list(Query::<ConfigMap>::all().labels("a in (b"))?,
                    "elsewhere" => _ = cx.get::<ConfigMap>(Key::new("m").in_namespace("kube-system"))?,
                    _ => {
                        _ = cx.get::<Secret>("tls");
                        _ = cx.apply(config_map("fallback", "")).await;
                    }
                }
                Ok(())
            }
            .boxed()
        });
        controller.reads::<ConfigMap>().owns::<ConfigMap>()
    };
    let operator = run(&ns, controller).await;
    for (name, reason, advice) in [
        ("get", "Misconfigured", "add `.reads::<Secret>()`"),
        ("apply", "Misconfigured", "add `.owns::<Secret>()`"),
        ("patch", "Misconfigured", "add `.patches::<ConfigMap>()`"),
        ("delete", "Misconfigured", "add `.deletes::<ConfigMap>()`"),
        ("index", "Misconfigured", "no index \"colour\""),
        ("selector", "Misconfigured", "a in (b"),
        ("elsewhere", "OutOfScope", "not watched in the namespace kube-system"),
        ("swallow", "Misconfigured", "add `.reads::<Secret>()`"),
    ] {
        ns.create(&widget(name, "")).await;
        let message = unready(&ns, name, reason).await;
        assert!(message.contains(advice), "{message}");
    }
    let writes = operator.proxy().writes().into_iter().map(|write| write.to_string());
    let is_expected = |write: &String| write.contains("widgets/status") || write.contains("configmaps test-operator-");
    assert_eq!(writes.filter(|write| !is_expected(write)).collect::<Vec<_>>(), [""; 0]);
}

#[tokio::test]
async fn an_undecodable_object_hurts_only_its_readers_and_a_list_skips_and_reports_it() {
    let (ns, journal) = stage().await;
    create_all(&ns, [config_map("good", "Small"), config_map("bad", "canary")]).await;
    create_all(&ns, ["good", "bad", "all"].map(|name| widget(name, ""))).await;
    let controller = move || {
        let controller = reading(move |widget, cx| {
            let shirts = match &*widget.name_any() {
                "all" => cx.list(Query::<Shirt>::all())?,
                name => vec![cx.require(name)?],
            };
            journal.note(widget, format!("{:?}", shirts.iter().map(|shirt| shirt.data.text).collect::<Vec<_>>()));
            Ok(())
        });
        controller.reads::<Shirt>()
    };
    let operator = run(&ns, controller).await;
    let message = unready(&ns, "bad", "Undecodable").await;
    assert!(message.contains(&format!("ConfigMap {}/bad cannot be decoded at data.text", ns.name())), "{message}");
    assert_eq!(ns.wait_event::<Widget>("all", "Undecodable").await.message.as_ref(), Some(&message));
    assert!(!message.contains("canary") && !operator.logs().contains("canary"));
    journal.expect(&operator, &["good [Small]", "all [Small]"]).await;

    set_text(&ns, "bad", "Large").await;
    journal.expect(&operator, &["bad [Large]", "all [Large, Small]"]).await;
}

#[tokio::test]
async fn an_undecodable_primary_is_reported_and_still_loses_a_finalizer_that_is_no_longer_needed() {
    let (ns, journal) = stage().await;
    create_all(&ns, ["good", "bad"].map(|name| labelled(config_map(name, "Small"), "shirt", "yes"))).await;
    let shirts = move || {
        let tidy = Tidy::<Shirt> { reconcile: noting(journal, "ran"), cleanup: Script::idle() };
        Controller::of("shirts", Watch::new().labels("shirt"), tidy)
    };
    let running = run(&ns, move || shirts().cleanup(Tidy::cleanup)).await;
    for name in ["good", "bad"] {
        ns.wait_until(name, |map: &ConfigMap| map.finalizers().len() == 1).await;
    }
    set_text(&ns, "bad", "Huge").await;
    ns.wait_event::<ConfigMap>("bad", "cannot be decoded at data.text").await;

    running.kill();
    journal.take();
    running.restart_as(move || operator(shirts())).await;
    for name in ["good", "bad"] {
        ns.wait_until(name, |map: &ConfigMap| map.finalizers().is_empty()).await;
    }
    journal.wait("good ran").await;
    assert_eq!(journal.count("bad ran"), 0);
}
