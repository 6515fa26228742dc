//! Other people's changes that race with our own writes.

use crate::stage::*;

/// Notes the text that it sees, waits at the latch, and then edits the status.
fn slow(journal: Journal, latch: Latch) -> Script {
    <Script>::new(move |widget, cx| {
        async move {
            journal.note(widget, &widget.spec.text);
            latch.pass().await;
            cx.update_status(|status| status.count = widget.spec.count);
            Ok(())
        }
        .boxed()
    })
}

#[tokio::test]
async fn an_edit_just_before_our_status_write_gets_a_pass_whether_or_not_the_status_changes() {
    let ((ns, journal), latch) = (stage().await, Latch::new_shut());
    let operator = run(&ns, move || Controller::new("widgets", slow(journal, latch))).await;
    ns.create(&widget("w", "one")).await;
    journal.wait("w one").await;
    // With the watch held, only the answers to our own requests can tell of the edit.
    let lag = operator.proxy().hold_events(Match::watch("widgets"));
    edit(&ns, "w", json!({"text": "two"})).await;
    latch.open();
    journal.expect(&operator, &["w one", "w two"]).await;
    lag.lift();
    journal.expect(&operator, &[]).await;

    latch.shut();
    edit(&ns, "w", json!({"text": "three"})).await;
    journal.wait("w three").await;
    edit(&ns, "w", json!({"text": "four"})).await;
    operator.proxy().clear();
    latch.open();
    journal.expect(&operator, &["w three", "w four"]).await;
    expect_writes(&operator, &[]).await;
}

#[tokio::test]
async fn a_deletion_just_before_our_status_write_gets_its_cleanup() {
    let ((ns, journal), latch) = (stage().await, Latch::new_shut());
    let tidy = move || Tidy { reconcile: slow(journal, latch), cleanup: noting(journal, "cleaned") };
    let operator = run(&ns, move || Controller::new("widgets", tidy()).cleanup(Tidy::cleanup)).await;
    ns.create(&widget("w", "one")).await;
    journal.wait("w one").await;
    let lag = operator.proxy().hold_events(Match::watch("widgets"));
    ns.delete::<Widget>("w").await;
    latch.open();
    ns.wait_gone::<Widget>("w").await;
    lag.lift();
    journal.expect(&operator, &["w one", "w cleaned"]).await;
}

#[tokio::test]
async fn an_edit_that_comes_back_in_the_answer_to_our_apply_gets_a_pass() {
    let (ns, journal) = stage().await;
    let controller = move || {
        let controller = writing(move |widget, cx| {
            async move {
                let theirs = cx.owned::<ConfigMap>("child")?.and_then(|child| child.labels().get("theirs").cloned());
                journal.note(widget, format!("saw {theirs:?}"));
                cx.apply(config_map("child", &widget.spec.text)).await?;
                Ok(())
            }
            .boxed()
        });
        controller.owns::<ConfigMap>()
    };
    let operator = run(&ns, controller).await;
    ns.create(&widget("w", "one")).await;
    ns.wait_ready::<Widget>("w").await;

    operator.proxy().hold_events(Match::watch("configmaps"));
    ns.patch::<ConfigMap>("child", json!({"metadata": {"labels": {"theirs": "yes"}}})).await;
    edit(&ns, "w", json!({"text": "two"})).await;
    journal.wait("w saw Some(\"yes\")").await;
}

#[tokio::test]
async fn an_object_deleted_before_its_creation_is_answered_leaves_no_phantom() {
    let (ns, journal) = stage().await;
    let controller = move || {
        let controller = writing(move |widget, cx| {
            async move {
                match &*widget.name_any() {
                    "witness" => journal.note(widget, text_or_nothing(cx.get("child")?)),
                    _ => _ = cx.apply(config_map("child", "there")).await?,
                }
                Ok(())
            }
            .boxed()
        });
        controller.reads::<ConfigMap>().owns::<ConfigMap>()
    };
    let operator = run(&ns, controller).await;
    let held = operator.proxy().once(Match::patch("configmaps").named("child"), Fault::HoldResponse);
    create_all(&ns, [widget("w", ""), widget("witness", "")]).await;
    held.hit().await;
    journal.wait("witness there").await;
    journal.take();
    ns.delete::<ConfigMap>("child").await;
    journal.wait("witness nothing").await;

    held.lift();
    ns.wait_for::<ConfigMap>("child").await;
}

#[tokio::test]
async fn no_write_brings_back_a_deleted_primary_or_lands_on_its_successor() {
    let (ns, journal) = stage().await;
    let controller = move || {
        let reconcile = <Script>::new(|widget, cx| {
            async move {
                cx.patch(widget, |latest| _ = latest.labels_mut().insert("by".into(), widget.spec.text.clone()))
                    .await?;
                cx.update_status(|status| status.text.clone_from(&widget.spec.text));
                Ok(())
            }
            .boxed()
        });
        let tidy = Tidy { reconcile, cleanup: noting(journal, "cleaned") };
        let controller = Controller::of("widgets", Watch::new().labels("active"), tidy);
        controller.cleanup(Tidy::cleanup).cleanup_when(|widget| widget.spec.text == "finalizer").conditions()
    };
    let operator = run(&ns, controller).await;
    for (write, resource) in [("finalizer", "widgets"), ("label", "widgets"), ("status", "widgets/status")] {
        for replaced in [false, true] {
            let name = format!("{write}-{replaced}");
            let held = operator.proxy().once(Match::patch(resource).named(&name), Fault::HoldRequest);
            ns.create(&labelled(widget(&name, write), "active", "yes")).await;
            held.hit().await;
            ns.delete::<Widget>(&name).await;
            // The successor is not the controller's, so any change to it is a stray write.
            let successor = if replaced { Some(ns.create(&widget(&name, "next")).await) } else { None };
            held.lift();
            operator.proxy().wait_for(Match::get("widgets").named(&name)).await;
            let version = |widget: Widget| widget.resource_version();
            assert_eq!(ns.get_opt(&name).await.map(version), successor.map(version), "{name}");
        }
    }
    journal.expect(&operator, &[]).await;
    assert!(!operator.logs().contains("WARN"), "{}", operator.logs());
}

#[tokio::test]
async fn a_relist_loses_neither_our_write_nor_the_changes_that_the_watch_missed() {
    let (ns, journal) = stage().await;
    ns.create(&config_map("input", "here")).await;
    ns.create(&widget("w", "one")).await;
    let controller = move || {
        let controller = writing(move |widget, cx| {
            async move {
                cx.apply(config_map(&widget.spec.text, "")).await?;
                let owned = cx.list_owned::<ConfigMap>(&Default::default())?;
                journal.note(widget, format!("{} {}", names(&owned), text_or_nothing(cx.get("input")?)));
                Ok(())
            }
            .boxed()
        });
        controller.reads::<ConfigMap>().owns::<ConfigMap>()
    };
    let operator = run(&ns, controller).await;
    journal.wait("w [one] here").await;

    let (proxy, watch) = (operator.proxy(), || Match::watch("configmaps"));
    proxy.hold_events(watch());
    let list = Match::list("configmaps").when(|list| list.query("limit").as_deref() != Some("1"));
    let listed = proxy.once(list, Fault::HoldResponse);
    ns.delete::<ConfigMap>("input").await;
    proxy.expire_watches(watch());
    listed.hit().await;
    edit(&ns, "w", json!({"text": "two"})).await;
    journal.wait("w [one two] here").await;

    listed.lift();
    journal.wait("w [one two] nothing").await;
    assert_eq!(proxy.requests(Match::write("configmaps").named("two")).len(), 1);
}
