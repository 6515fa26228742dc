//! Applying, patching and deleting by hand, and reading what was written.

use trueup::{Kind, object};

use crate::stage::*;

#[tokio::test]
async fn an_apply_is_sent_only_when_something_of_ours_changed_and_wakes_nobody() {
    let (ns, journal) = stage().await;
    let controller = move || {
        let controller = writing(move |widget, cx| {
            async move {
                let applied = cx.apply(config_map("child", &widget.spec.text)).await?;
                assert_eq!(cx.owned::<ConfigMap>("child")?, Some(applied.clone()));
                journal.note(widget, text_of(&applied));
                Ok(())
            }
            .boxed()
        });
        controller.owns::<ConfigMap>()
    };
    let operator = run(&ns, controller).await;
    let created = ns.create(&widget("w", "one")).await;
    journal.expect(&operator, &["w one"]).await;
    expect_writes(&operator, &["patch configmaps child", "patch widgets/status w"]).await;
    let child = ns.get::<ConfigMap>("child").await;
    assert_eq!(Some(&child.owner_references()[0].uid), created.uid().as_ref());
    assert!(child.annotations().contains_key("trueup.dev/stamp"), "{child:?}");

    ns.patch::<ConfigMap>("child", json!({"data": {"theirs": "kept"}})).await;
    journal.expect(&operator, &["w one"]).await;
    operator.restart().await;
    journal.expect(&operator, &["w one"]).await;
    expect_writes(&operator, &[]).await;

    set_text(&ns, "child", "by hand").await;
    journal.expect(&operator, &["w one"]).await;
    edit(&ns, "w", json!({"text": "two"})).await;
    journal.expect(&operator, &["w two"]).await;
    expect_writes(&operator, &["patch configmaps child", "patch configmaps child", "patch widgets/status w"]).await;
    assert_eq!(json!(ns.get::<ConfigMap>("child").await.data), json!({"text": "two", "theirs": "kept"}));
}

#[tokio::test]
async fn lists_and_indexes_count_our_creates_and_deletes_while_the_watch_lags() {
    let (ns, journal) = stage().await;
    let controller = move || {
        let controller = writing(move |widget, cx| {
            async move {
                let owned = cx.list_owned(&Kind::<Secret>::new())?;
                let labelled = cx.list(Query::<Secret>::all().label("role", "worker"))?;
                let indexed = cx.list(Query::<Secret>::all().index("type", "worker"))?;
                assert_eq!([names(&labelled), names(&indexed)], [names(&owned), names(&owned)]);
                match (owned.len() as i32).cmp(&widget.spec.count) {
                    std::cmp::Ordering::Equal => {
                        journal.note(widget, format!("has {}", owned.len()));
                        return Ok(());
                    }
                    std::cmp::Ordering::Greater => cx.delete(&owned[0]).await?,
                    std::cmp::Ordering::Less => {
                        let metadata = json!({"generateName": "worker-", "labels": {"role": "worker"}});
                        cx.apply::<Secret>(object!({"metadata": metadata, "type": "worker"})?).await?;
                    }
                }
                cx.requeue_after(std::time::Duration::ZERO);
                Ok(())
            }
            .boxed()
        });
        controller.owns::<Secret>().reads_with(Watch::new().index("type", |secret: &Secret| secret.type_.clone()))
    };
    let operator = run(&ns, controller).await;
    let lag = operator.proxy().hold_events(Match::watch("secrets"));
    ns.create(&widget("w", "")).await;
    for count in [3, 1] {
        edit(&ns, "w", json!({"count": count})).await;
        journal.wait(&format!("w has {count}")).await;
        assert_eq!(ns.names::<Secret>().await.len(), count);
    }
    lag.lift();
    settle(&operator).await;
    assert_eq!(operator.proxy().requests(Match::write("secrets")).len(), 3 + 2);
    assert!(!operator.logs().contains("Panicked"));
}

#[tokio::test]
async fn primaries_that_patch_one_object_erase_nothing_and_leave_no_mark() {
    let ns = PLANE.namespace().await;
    ns.create(&config_map("shared", "theirs")).await;
    let controller = || {
        let controller = writing(|widget, cx| {
            async move {
                let (shared, name) = (cx.require::<ConfigMap>("shared")?, widget.name_any());
                let sign = |map: &mut ConfigMap| {
                    let guests = map.data.get_or_insert_default().entry("guests".into()).or_default();
                    if !guests.contains(&name) {
                        guests.push_str(&name);
                    }
                };
                let patched = cx.patch(&shared, sign).await?;
                assert!(patched.data.as_ref().unwrap()["guests"].contains(&name));
                Ok(())
            }
            .boxed()
        });
        // With no wake-ups, an erased patch would not be made good by a later pass.
        controller.reads_with(Watch::<ConfigMap>::new().wake_when(|_, _| false)).patches::<ConfigMap>()
    };
    let guests = ["a", "b", "c", "d", "e", "f", "g", "h", "i", "j", "k", "l"];
    create_all(&ns, guests.map(|name| widget(name, ""))).await;
    let operator = run(&ns, controller).await;
    for name in guests {
        ns.wait_ready::<Widget>(name).await;
    }
    let shared = ns.get::<ConfigMap>("shared").await;
    let mut signed = shared.data.as_ref().unwrap()["guests"].clone().into_bytes();
    signed.sort_unstable();
    assert_eq!((&*signed, text_of(&shared)), (guests.concat().as_bytes(), "theirs"));
    assert!(shared.labels().is_empty() && shared.annotations().is_empty() && shared.owner_references().is_empty());

    operator.proxy().clear();
    operator.restart().await;
    expect_writes(&operator, &[]).await;
}

#[tokio::test]
async fn patches_and_deletions_of_others_objects_show_in_the_cache_at_once() {
    let (ns, journal) = stage().await;
    create_all(&ns, [config_map("kept", "theirs"), config_map("doomed", "theirs")]).await;
    ns.create(&widget("peer", "")).await;
    let controller = move || {
        let script = <Script>::new(move |widget, cx| {
            async move {
                let (kept, peer) = (cx.require::<ConfigMap>("kept")?, cx.require::<Widget>("peer")?);
                cx.patch(&kept, |map| map.data = config_map("", &widget.spec.text).data).await?;
                cx.patch_status(&peer, |peer| peer.status.get_or_insert_default().count = 7).await?;
                if let Some(doomed) = cx.get::<ConfigMap>("doomed")?.filter(|_| widget.spec.on) {
                    cx.delete(&doomed).await?;
                }
                let [kept, doomed] = [cx.get("kept")?, cx.get("doomed")?].map(text_or_nothing);
                let count = cx.require::<Widget>("peer")?.status.as_ref().map(|status| status.count);
                journal.note(widget, format!("{kept} {doomed} {count:?}"));
                Ok(())
            }
            .boxed()
        });
        let controller = Controller::of("widgets", Watch::new().labels("active"), script);
        controller.patches::<ConfigMap>().deletes::<ConfigMap>().patches::<Widget>()
    };
    let operator = run(&ns, controller).await;
    let lag = operator.proxy().hold_events(Match::watch("configmaps"));
    ns.create(&labelled(widget("w", "ours"), "active", "yes")).await;
    journal.expect(&operator, &["w ours theirs Some(7)"]).await;

    edit(&ns, "w", json!({"on": true})).await;
    journal.wait("w ours nothing Some(7)").await;
    lag.lift();
    let writes = ["patch configmaps kept", "patch widgets/status peer", "delete configmaps doomed"];
    expect_writes(&operator, &writes).await;
    assert_eq!(ns.names::<ConfigMap>().await, ["kept"]);
}

#[tokio::test]
async fn a_pass_that_changes_its_own_spec_is_followed_by_one_for_the_new_generation() {
    let (ns, journal) = stage().await;
    let controller = move || {
        writing(move |widget, cx| {
            async move {
                journal.note(widget, format!("{} {:?}", widget.spec.text, widget.labels().get("seen")));
                cx.patch(widget, |widget| widget.spec.text = widget.spec.text.to_lowercase()).await?;
                cx.patch(widget, |widget| _ = widget.labels_mut().insert("seen".into(), "yes".into())).await?;
                cx.update_status(|status| status.text.clone_from(&widget.spec.text));
                Ok(())
            }
            .boxed()
        })
    };
    let operator = run(&ns, controller).await;
    create_all(&ns, [widget("loud", "HELLO"), widget("calm", "hello")]).await;
    journal.expect(&operator, &["loud HELLO None", "loud hello Some(\"yes\")", "calm hello None"]).await;
    let status = ns.wait_ready::<Widget>("loud").await.status.unwrap();
    assert_eq!((&*status.text, status.observed_generation), ("hello", 2));
}

#[tokio::test]
async fn a_pass_that_changes_its_own_spec_every_time_is_slowed() {
    let ns = PLANE.namespace().await;
    let restless = || {
        writing(|widget, cx| {
            async move {
                cx.patch(widget, |w| w.spec.count += 1).await?;
                Ok(())
            }
            .boxed()
        })
    };
    let _operator = run(&ns, restless).await;
    ns.create(&widget("w", "")).await;
    let message = ns.wait_event::<Widget>("w", "Flapping").await.message.unwrap();
    assert!(message.contains("count"), "{message}");
}
