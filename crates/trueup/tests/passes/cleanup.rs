//! Finalizers, cleanup, and hearing of a deletion without either.

use std::sync::Arc;

use trueup::Trigger;

use crate::stage::*;

const THEIRS: &str = "example.com/theirs";

fn cleaning(name: &str, reconcile: Script, cleanup: Script) -> Controller<Tidy> {
    Controller::new(name, Tidy { reconcile, cleanup }).cleanup(Tidy::cleanup)
}

fn held_by(name: &str, finalizer: &str) -> Widget {
    let mut widget = widget(name, "one");
    widget.finalizers_mut().push(finalizer.into());
    widget
}

async fn wait_finalizers(ns: &TestNamespace, name: &str, count: usize) -> Widget {
    ns.wait_until(name, |widget: &Widget| widget.finalizers().len() == count).await
}

async fn strip_finalizers(ns: &TestNamespace, name: &str) {
    ns.patch::<Widget>(name, json!({"metadata": {"finalizers": null}})).await;
}

#[tokio::test]
async fn the_finalizer_is_stored_before_any_work_and_comes_off_without_disturbing_anything() {
    let (ns, journal) = stage().await;
    let operator = run(&ns, move || cleaning("widgets", noting(journal, "ran"), noting(journal, "cleaned"))).await;
    let held = operator.proxy().once(Match::patch("widgets"), Fault::HoldRequest);
    let created = ns.create(&labelled(held_by("w", THEIRS), "a", "b")).await;
    held.hit().await;
    assert_eq!(journal.take(), [""; 0]);
    held.lift();
    journal.expect(&operator, &["w ran"]).await;
    assert_eq!(ns.get::<Widget>("w").await.finalizers().len(), 2);

    ns.delete::<Widget>("w").await;
    let left = wait_finalizers(&ns, "w", 1).await;
    assert_eq!(left.finalizers(), [THEIRS]);
    assert_eq!((json!(left.spec), left.labels()), (json!(created.spec), created.labels()));
    annotate(&ns, "w", "poke", Some("")).await;
    operator.restart().await;
    journal.expect(&operator, &["w cleaned"]).await;
}

#[tokio::test]
async fn two_controllers_add_and_remove_their_finalizers_at_once_and_lose_nobodys() {
    let (ns, journal) = stage().await;
    let all: Vec<_> = (0..40).map(|n| format!("w{n}")).collect();
    create_all(&ns, all.iter().map(|name| held_by(name, THEIRS))).await;
    let controller = move |name| cleaning(name, Script::idle(), noting(journal, name));
    let _operator = ns.run(move || operator(controller("one")).controller(controller("two"))).await;
    for name in &all {
        let held = wait_finalizers(&ns, name, 3).await;
        assert_eq!(held.finalizers().iter().collect::<std::collections::BTreeSet<_>>().len(), 3);
    }

    futures::future::join_all(all.iter().map(|name| ns.delete::<Widget>(name))).await;
    for name in &all {
        assert_eq!(wait_finalizers(&ns, name, 1).await.finalizers(), [THEIRS]);
        assert_eq!(["one", "two"].map(|controller| journal.count(&format!("{name} {controller}"))), [1, 1]);
    }
}

#[tokio::test]
async fn cleanup_reports_progress_applies_objects_of_its_own_and_runs_until_it_is_done() {
    let ((ns, journal), drained) = (stage().await, Latch::new_shut());
    let cleanup = <Script>::new(move |widget, cx| {
        async move {
            cx.require::<ConfigMap>("credentials")?;
            cx.apply(config_map("backup", &widget.spec.text)).await?;
            cx.update_status(|status| status.count += 1);
            if drained.is_open() { Ok(()) } else { Err(Failure::waiting("draining").retry_after(SOON * 5)) }
        }
        .boxed()
    });
    let controller = move || {
        cleaning("widgets", noting(journal, "ran"), cleanup.clone())
            .reads::<ConfigMap>()
            .owns::<ConfigMap>()
            .conditions()
    };
    let _operator = run(&ns, controller).await;
    ns.create(&widget("w", "one")).await;
    ns.wait_ready::<Widget>("w").await;
    journal.take();

    ns.delete::<Widget>("w").await;
    let message = unready(&ns, "w", "Missing").await;
    assert!(message.starts_with("cleanup cannot go on") && message.contains("credentials"), "{message}");
    ns.create(&config_map("credentials", "")).await;
    assert_eq!(unready(&ns, "w", "Waiting").await, "draining");
    ns.wait_until("w", |widget: &Widget| widget.status.as_ref().unwrap().count >= 3).await;
    assert_eq!(text_of(&ns.get("backup").await), "one");

    drained.open();
    ns.wait_gone::<Widget>("w").await;
    assert!(!ns.exists::<ConfigMap>("backup").await);
    assert_eq!(journal.take(), [""; 0], "a primary that is being deleted is not reconciled");
}

#[tokio::test]
async fn only_primaries_that_need_cleanup_hold_a_finalizer_and_all_deletions_are_heard_of() {
    let (ns, journal) = stage().await;
    let controller = move || {
        let tidy = Tidy::<Widget> { reconcile: Script::idle(), cleanup: noting(journal, "cleaned") };
        Controller::of("widgets", Watch::new().labels("!ignored"), tidy)
            .cleanup(Tidy::cleanup)
            .cleanup_when(|widget| widget.spec.text == "precious")
            .on_deleted(move |last: Arc<Widget>| async move { journal.note(&*last, format!("was {}", last.spec.text)) })
            .conditions()
    };
    let operator = run(&ns, controller).await;
    for (name, text, finalizers) in [("a", "precious", 1), ("b", "precious", 1), ("c", "plain", 0), ("d", "plain", 0)] {
        ns.create(&widget(name, text)).await;
        assert_eq!(ns.wait_ready::<Widget>(name).await.finalizers().len(), finalizers);
    }
    edit(&ns, "b", json!({"text": "worn"})).await;
    assert_eq!(ns.wait_ready::<Widget>("b").await.finalizers().len(), 0);

    // Leaving the selector is no deletion.
    ns.patch::<Widget>("d", json!({"metadata": {"labels": {"ignored": "yes"}}})).await;
    for name in ["a", "b", "c"] {
        ns.delete::<Widget>(name).await;
    }
    journal.expect(&operator, &["a cleaned", "a was precious", "b was worn", "c was plain"]).await;
    assert_eq!(ns.names::<Widget>().await, ["d"]);
}

#[tokio::test]
async fn a_finalizer_that_an_earlier_operator_added_its_own_way_is_taken_over() {
    let (ns, journal) = stage().await;
    create_all(&ns, ["alive", "dying"].map(|name| held_by(name, "example.com/legacy"))).await;
    ns.delete::<Widget>("dying").await;
    let controller = move || {
        cleaning("widgets", Script::idle(), noting(journal, "cleaned"))
            .former_finalizer("example.com/legacy")
            .conditions()
    };
    let operator = run(&ns, controller).await;
    let alive = ns.wait_ready::<Widget>("alive").await;
    assert!(matches!(alive.finalizers(), [only] if only.starts_with("trueup.dev/")), "{alive:?}");

    ns.delete::<Widget>("alive").await;
    for name in ["alive", "dying"] {
        ns.wait_gone::<Widget>(name).await;
    }
    journal.expect(&operator, &["alive cleaned", "dying cleaned"]).await;
}

#[tokio::test]
async fn a_primary_that_vanishes_during_its_cleanup_is_done_with() {
    let ((ns, journal), latch) = (stage().await, Latch::new_shut());
    let cleanup = <Script>::new(move |widget, _| {
        journal.note(widget, "cleaning");
        latch.pass().map(Ok).boxed()
    });
    let operator = run(&ns, move || cleaning("widgets", Script::idle(), cleanup.clone()).conditions()).await;
    for name in ["gone", "replaced"] {
        ns.create(&widget(name, "")).await;
        ns.wait_ready::<Widget>(name).await;
        ns.delete::<Widget>(name).await;
        journal.wait(&format!("{name} cleaning")).await;
        strip_finalizers(&ns, name).await;
    }
    ns.create(&held_by("replaced", THEIRS)).await;

    latch.open();
    assert_eq!(ns.wait_ready::<Widget>("replaced").await.finalizers().len(), 2);
    journal.expect(&operator, &["gone cleaning", "replaced cleaning"]).await;
    assert_eq!(ns.names::<Widget>().await, ["replaced"]);
    assert!(!operator.logs().contains("WARN"), "{}", operator.logs());
}

#[tokio::test]
async fn a_stale_copy_of_a_deleted_primary_does_not_get_its_successor_cleaned_up() {
    let ((ns, journal), trigger) = (stage().await, leak(Trigger::new()));
    let cleanup = <Script>::sync(move |widget, _| {
        journal.note(widget, "cleaning");
        Err(Failure::waiting("not yet"))
    });
    let controller = move || cleaning("widgets", Script::idle(), cleanup.clone()).trigger(trigger).conditions();
    let operator = run(&ns, controller).await;
    ns.create(&widget("w", "old")).await;
    ns.wait_ready::<Widget>("w").await;
    ns.delete::<Widget>("w").await;
    unready(&ns, "w", "Waiting").await;
    journal.expect(&operator, &["w cleaning"]).await;

    operator.proxy().hold_events(Match::watch("widgets"));
    strip_finalizers(&ns, "w").await;
    ns.create(&widget("w", "new")).await;
    trigger.wake(ns.name(), "w");
    ns.wait_ready::<Widget>("w").await;
    journal.expect(&operator, &[]).await;
    let lists = operator.proxy().requests(Match::list("widgets"));
    assert!(
        lists.iter().all(|list| list.query("resourceVersion").is_none()),
        "a start must not list from a stale cache"
    );
}
