//! What is watched for whom, what is kept of it, and what a read answers.

use kube::api::ObjectMeta;
use serde::Deserialize;

use crate::stage::*;

/// A user's slim type for a ConfigMap, which fits only those with a `text`.
#[derive(Debug, Deserialize, kube::Resource)]
#[resource(inherit = ConfigMap)]
struct Note {
    metadata: ObjectMeta,
    data: Text,
}

#[derive(Debug, Deserialize)]
struct Text {
    text: String,
}

fn labelled(name: &str) -> ConfigMap {
    let mut map = config_map(name, name);
    map.labels_mut().insert("chosen".into(), "yes".into());
    map
}

#[tokio::test]
async fn one_unfiltered_watch_serves_every_controller_type_and_filter_until_its_last_user_goes() {
    let (ns, wide, narrow) = (PLANE.namespace().await, Journal::default(), Journal::default());
    ns.create(&labelled("in")).await;
    ns.create(&config_map("out", "")).await;
    let (all, chosen) = (wide.clone(), narrow.clone());
    let operator = run(&ns, move || {
        let chosen = chosen.clone();
        let slim = Script::<()>::sync(move |(), cx| {
            assert!(cx.get::<Note>("out")?.is_none());
            chosen.note(cx.list(Query::<Note>::all())?.iter().map(|note| &*note.data.text).collect::<String>());
            Ok(())
        });
        let look = |cx: &Context<()>| Ok(cx.get::<ConfigMap>("out")?.is_some().to_string());
        operator(all.survey(look).reads::<ConfigMap>())
            .controller(Controller::singleton("slim", slim).reads_with(Watch::<Note>::new().labels("chosen")))
            .controller(copier())
    })
    .await;
    ns.create(&widget("w", "")).await;
    ns.wait_ready::<Widget>("w").await;
    wide.wait_last("true").await;
    narrow.wait_last("in").await;
    ns.patch::<ConfigMap>("in", json!({"metadata": {"labels": null}})).await;
    narrow.wait_last("").await;
    assert_eq!(operator.proxy().requests(Match::watch("configmaps")).len(), 1);
    assert_eq!(open_watches(operator.proxy(), &Match::all()), 2, "nothing is watched that was not declared");

    let maps =
        |filtered| Match::watch("configmaps").when(move |watch| watch.query("labelSelector").is_some() == filtered);
    assert!(operator.handle().remove_controller("global").await);
    wait_watches(&operator, maps(false), 0).await;
    wait_watches(&operator, maps(true), 3).await;
    ns.create(&labelled("late")).await;
    narrow.wait_last("late").await;
    ns.delete::<ConfigMap>("w").await;
    ns.wait_for::<ConfigMap>("w").await;

    for name in ["slim", "widgets"] {
        assert!(operator.handle().remove_controller(name).await);
    }
    wait_watches(&operator, Match::all(), 1).await;
}

#[tokio::test]
async fn a_read_answers_present_absent_or_why_it_cannot_tell() {
    use k8s_openapi::api::core::v1::{Pod, Service};
    fn answer<K>(read: Result<Option<K>, trueup::Error>) -> String {
        read.map_or_else(|error| format!("{:?}", error.kind()), |found| found.is_some().to_string())
    }
    let (ns, journal) = (PLANE.namespace().await, Journal::default());
    ns.create(&config_map("good", "")).await;
    ns.apply_yaml("{apiVersion: v1, kind: ConfigMap, metadata: {name: odd}}").await;
    let (proxy, noted, kind) = (ns.proxy(), journal.clone(), Monitors::of(&ns).kind());
    proxy.always(Match::list("secrets"), Fault::Status(403));
    let slow = proxy.once(Match::list("services"), Fault::HoldResponse);
    let _operator = TestOperator::start(proxy, move || {
        let read = kind.clone();
        let look = move |cx: &Context<()>| {
            cx.reads(Watch::<Service>::new())?;
            let answers = [
                answer(cx.get::<Note>("good")),
                answer(cx.get::<Note>("none")),
                answer(cx.get::<Note>("odd")),
                answer(cx.get::<Secret>("any")),
                answer(cx.get(Key::<Note>::new("good").in_namespace("default"))),
                answer(cx.get(read.key("any"))),
                answer(cx.get::<Pod>("any")),
                answer(cx.get::<Service>("any")),
            ];
            Ok(answers.join(" "))
        };
        operator(noted.survey(look).reads::<Note>().reads::<Secret>().reads_with(kind.clone()))
    });
    let answers = "true false Undecodable Forbidden OutOfScope NoSuchKind Config";
    journal.wait_last(&format!("{answers} NotSynced")).await;
    slow.lift();
    journal.wait_last(&format!("{answers} false")).await;
}

#[tokio::test]
async fn an_undeclared_kind_is_an_error_that_names_the_line_to_add() {
    let ns = PLANE.namespace().await;
    let script = Script::sync(|_: &Widget, cx| Ok(cx.get::<ConfigMap>("theme").map(drop)?));
    let _operator = run(&ns, move || operator(widgets(script.clone()).owns::<ConfigMap>())).await;
    ns.create(&widget("w", "")).await;
    let message = ns.wait_condition::<Widget>("w", "Stalled", "True").await;
    assert!(message.contains("add `.reads::<ConfigMap>()`"), "{message}");
}

#[tokio::test]
async fn gets_lists_and_indexes_show_our_writes_before_the_watch_does() {
    let (ns, journal) = (PLANE.namespace().await, Journal::default());
    let noted = journal.clone();
    let script = Script::new(move |widget: &Widget, cx| {
        let journal = noted.clone();
        let look = move || -> Result<()> {
            let (got, all) = (cx.get::<ConfigMap>("m")?, cx.list(Query::<ConfigMap>::all().label("chosen", "yes"))?);
            let indexed = cx.list(Query::<ConfigMap>::all().index("text", "new"))?;
            journal.note(format!("{} [{}] [{}]", got.as_deref().map_or("-", text_of), names(&all), names(&indexed)));
            Ok(())
        };
        async move {
            if widget.status.is_none() {
                let created = cx.apply(labelled("m")).await?;
                look()?;
                let updated = cx.apply(ConfigMap { data: config_map("m", "new").data, ..labelled("m") }).await?;
                assert_eq!(created.uid(), updated.uid());
                look()?;
                cx.delete(&updated).await?;
            }
            look()
        }
        .boxed()
    });
    let operator = run(&ns, move || {
        let by_text = Watch::<ConfigMap>::new().index("text", |map| [text_of(map).to_owned()]);
        operator(widgets(script.clone()).reads_with(by_text).owns::<ConfigMap>())
    })
    .await;
    let held = operator.proxy().hold_events(Match::watch("configmaps"));
    ns.create(&widget("w", "")).await;
    ns.wait_ready::<Widget>("w").await;
    assert_eq!(journal.entries()[..3], ["m [m] []", "new [m] [m]", "- [] []"]);

    // The late events bring nothing back.
    held.lift();
    ns.create(&labelled("z")).await;
    journal.wait_last("- [z] []").await;
    assert!(journal.entries()[2..].iter().all(|entry| entry.starts_with('-')), "{:?}", journal.entries());
}

#[tokio::test]
async fn unrelated_secrets_are_neither_fetched_nor_kept() {
    const SIZE: usize = 50 << 10;
    let ns = PLANE.namespace().await;
    let secret = async |name: &str, text: &str| {
        let copied = json!({"kubectl.kubernetes.io/last-applied-configuration": "{}"});
        let metadata = json!({"name": name, "annotations": copied});
        ns.apply_json(json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": {"k": text}}))
            .await;
    };
    let noise: String = std::iter::repeat_with(fastrand::alphanumeric).take(SIZE).collect();
    times(30, async |number| secret(&format!("other-{number}"), &noise).await).await;
    secret("wanted", "one").await;
    let operator = run(&ns, || {
        let twin = Dependent::new("twin", |_: &Widget, cx| {
            let wanted = cx.require::<Secret>("wanted")?;
            assert!(wanted.annotations().is_empty() && wanted.managed_fields().is_empty());
            let metadata = ObjectMeta { name: Some("twin".into()), ..ObjectMeta::default() };
            Ok(Secret { metadata, data: wanted.data.clone(), ..Secret::default() })
        });
        operator(widgets(Script::idle()).reads_with(Watch::<Secret>::new().on_demand()).dependent(twin))
    })
    .await;
    ns.create(&widget("w", "")).await;
    for text in ["one", "two"] {
        secret("wanted", text).await;
        ns.wait_until::<Secret>("twin", |twin| twin.data.as_ref().unwrap()["k"].0 == text.as_bytes()).await;
    }

    let received: usize =
        operator.proxy().requests(Match::resource("secrets")).iter().map(|got| got.response_bytes).sum();
    let kept = metric(&operator, "trueup_cache_bytes", "Secret");
    assert!(received < SIZE && (1..SIZE).contains(&kept), "received {received} bytes, and kept {kept}");
    assert!(operator.proxy().requests(Match::get("secrets")).iter().all(|get| get.to_string() == "get secrets wanted"));
}

#[tokio::test]
async fn bodies_that_are_read_together_are_fetched_together() {
    let (ns, journal) = (PLANE.namespace().await, Journal::default());
    times(25, async |number| _ = ns.create(&labelled(&format!("m{number}"))).await).await;
    let noted = journal.clone();
    let operator = run(&ns, move || {
        let look = |cx: &Context<()>| Ok(cx.list(Query::<Note>::all().label("chosen", "yes"))?.len().to_string());
        operator(noted.survey(look).reads_with(Watch::<Note>::new().on_demand()))
    })
    .await;
    journal.wait_last("25").await;
    assert_eq!(operator.proxy().requests(Match::get("configmaps")).len(), 0);
}

#[tokio::test]
async fn an_absurdly_nested_object_is_named_and_hurts_only_its_own_readers() {
    let (ns, journal) = (PLANE.namespace().await, Journal::default());
    let (monitors, noted) = (Monitors::of(&ns), journal.clone());
    monitors.install(&ns).await;
    let nested = async |name: &str| {
        let (version, depth) = (monitors.api_version(), 2000);
        let head = format!(r#""apiVersion":"{version}","kind":"Monitor","metadata":{{"name":"{name}"}}"#);
        let body = format!(r#"{{{head},"deep":{}{}}}"#, "[".repeat(depth), "]".repeat(depth));
        let path = format!("/apis/{version}/namespaces/{}/monitors", ns.name());
        assert_eq!(raw(&ns, "POST", &path, "application/json", body).await.0, 201);
    };
    nested("listed").await;
    let kind = monitors.kind();
    let _operator = run(&ns, move || {
        let (read, journal) = (kind.clone(), noted.clone());
        let reader = Script::sync(move |widget: &Widget, cx| {
            if widget.spec.text.is_empty() {
                journal.note(names(&cx.list(Query::of(&read))?));
                return Ok(());
            }
            Ok(cx.require(read.key(&widget.spec.text)).map(drop)?)
        });
        let copy = Dependent::new("copy", |monitor: &DynamicObject, _| Ok(config_map(&monitor.name_any(), "")));
        operator(widgets(reader).reads_with(kind.clone()))
            .controller(Controller::of("monitors", kind.clone(), Script::idle()).dependent(copy))
    })
    .await;
    nested("watched").await;
    monitors.apply(&ns, "plain", "").await;
    for (name, text) in [("lister", ""), ("unlucky", "watched"), ("lucky", "plain")] {
        ns.create(&widget(name, text)).await;
    }

    ns.wait_for::<ConfigMap>("plain").await;
    ns.wait_ready::<Widget>("lucky").await;
    journal.wait_last("plain").await;
    ns.wait_event::<Widget>("lister", "/listed cannot be decoded").await;
    let message = ns.wait_condition::<Widget>("unlucky", "Ready", "False").await;
    assert!(message.contains("/watched cannot be decoded") && message.len() < 500, "{message}");
}

#[tokio::test]
async fn an_oversized_object_is_refused_without_retries_and_hurts_no_other() {
    let ns = PLANE.namespace().await;
    let operator = run(&ns, || {
        let sized = |widget: &Widget, _: &Context<Widget>| {
            Ok(config_map(&widget.name_any(), &"x".repeat(widget.spec.count as usize)))
        };
        operator(widgets(Script::idle()).dependent(Dependent::new("sized", sized)))
    })
    .await;
    for (name, size) in [("large", 1_000_000), ("too-large", 1_100_000), ("absurd", 33 << 20)] {
        let mut sized = widget(name, "");
        sized.spec.count = size;
        ns.create(&sized).await;
    }
    ns.wait_ready::<Widget>("large").await;
    for (name, cause) in [("too-large", "1048576 bytes"), ("absurd", "larger than 32 MiB")] {
        let message = ns.wait_condition::<Widget>(name, "Stalled", "True").await;
        assert!(message.contains(cause) && message.len() < 500, "{message}");
    }
    let sent = |name| operator.proxy().requests(Match::patch("configmaps").named(name)).len();
    assert_eq!([sent("large"), sent("too-large"), sent("absurd")], [1, 1, 0]);
}
