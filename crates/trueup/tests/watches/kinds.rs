//! Kinds that are known only at run time, and kinds that the cluster may lack.

use crate::stage::*;

#[tokio::test]
async fn a_watch_that_passes_start_is_shared_and_stops_with_its_last_user() {
    let (ns, journal) = (PLANE.namespace().await, Journal::default());
    let (monitors, noted) = (Monitors::of(&ns), journal.clone());
    monitors.install(&ns).await;
    let script = Script::sync(move |widget: &Widget, cx| {
        let Some(api_version) = &widget.spec.other else { return Ok(()) };
        let kind: Kind = Kind::named(api_version, "Monitor");
        cx.reads(kind.clone())?;
        noted.note(format!("{} [{}]", widget.name_any(), names(&cx.list(Query::of(&kind))?)));
        Ok(())
    });
    let operator = run(&ns, move || operator(widgets(script.clone()))).await;
    for name in ["a", "b"] {
        ns.create(&widget(name, "")).await;
        edit(&ns, name, json!({"other": monitors.api_version()})).await;
        journal.wait_any(&format!("{name} []")).await;
    }
    monitors.apply(&ns, "x", "").await;
    journal.wait_any("a [x]").await;
    journal.wait_any("b [x]").await;

    edit(&ns, "a", json!({"other": null})).await;
    ns.wait_ready::<Widget>("a").await;
    monitors.apply(&ns, "y", "").await;
    journal.wait_last("b [x y]").await;
    assert_eq!(operator.proxy().requests(Match::watch("monitors")).len(), 1);
    ns.delete::<Widget>("b").await;
    wait_watches(&operator, Match::watch("monitors"), 0).await;

    edit(&ns, "a", json!({"other": "nowhere.example.com/v1"})).await;
    let message = ns.wait_condition::<Widget>("a", "Ready", "False").await;
    assert!(message.contains("does not serve Monitor in nowhere.example.com/v1"), "{message}");
}

#[tokio::test]
async fn a_pass_starts_a_controller_whose_primary_has_no_compiled_type() {
    let ns = PLANE.namespace().await;
    let monitors = Monitors::of(&ns);
    monitors.install(&ns).await;
    monitors.apply(&ns, "m", "one").await;
    let script = Script::sync(|widget: &Widget, cx| {
        let copy = Dependent::new("copy", |monitor: &DynamicObject, _| {
            Ok(config_map(&monitor.name_any(), monitor.data["spec"]["text"].as_str().unwrap_or_default()))
        });
        let kind: Kind = Kind::named(&widget.spec.text, "Monitor");
        let controller = Controller::of("monitors", kind, Script::idle()).dependent(copy);
        Ok(cx.shared::<trueup::Handle>()?.add_controller(controller)?)
    });
    let operator = run(&ns, move || operator(widgets(script.clone()))).await;

    ns.create(&widget("w", &monitors.api_version())).await;
    wait_text(&ns, "m", "one").await;
    assert_eq!(ns.get::<ConfigMap>("m").await.owner_references()[0].api_version, monitors.api_version());
    monitors.apply(&ns, "m", "two").await;
    wait_text(&ns, "m", "two").await;

    assert!(operator.handle().remove_controller("monitors").await);
    wait_watches(&operator, Match::watch("monitors"), 0).await;
}

#[tokio::test]
async fn a_dependent_of_a_run_time_kind_is_kept_pruned_and_then_no_longer_watched() {
    let ns = PLANE.namespace().await;
    let monitors = Monitors::of(&ns);
    monitors.install(&ns).await;
    let kind = monitors.kind();
    let operator = run(&ns, move || {
        let kind = kind.clone();
        let graph = move |widget: &Widget, _: &Context<Widget>| {
            Ok(widget.spec.on.then(|| Monitors::dependent(kind.clone())).into_iter().collect())
        };
        operator(widgets(Script::idle()).dependents_from(graph))
    })
    .await;
    ns.create(&widget("w", "one")).await;

    // The second time, the kind is in the ledger already.
    for _ in 0..2 {
        edit(&ns, "w", json!({"on": true})).await;
        ns.wait_ready::<Widget>("w").await;
        monitors.apply(&ns, "w", "tampered").await;
        monitors.wait_text(&ns, "w", Some("one")).await;

        let refusal = operator.proxy().once(Match::delete("monitors"), Fault::Status(500));
        edit(&ns, "w", json!({"on": false})).await;
        refusal.hit().await;
        monitors.wait_text(&ns, "w", None).await;
        wait_watches(&operator, Match::watch("monitors"), 0).await;
    }
}

#[tokio::test]
async fn a_pass_applies_and_prunes_a_run_time_kind_by_hand_also_across_a_restart() {
    let ns = PLANE.namespace().await;
    let monitors = Monitors::of(&ns);
    monitors.install(&ns).await;
    let script = Script::new(|widget: &Widget, cx| {
        async move {
            if let Some(version) = &widget.spec.other {
                cx.owns(<Kind>::named(version, "Monitor"))?;
                let (metadata, spec) = (json!({"name": "m"}), json!({"text": widget.spec.text}));
                let monitor = object!({"apiVersion": version, "kind": "Monitor", "metadata": metadata, "spec": spec});
                cx.apply::<DynamicObject>(monitor?).await?;
            }
            cx.prune();
            Ok(())
        }
        .boxed()
    });
    let operator = run(&ns, move || operator(widgets(script.clone()))).await;
    ns.create(&widget("w", "one")).await;
    edit(&ns, "w", json!({"other": monitors.api_version()})).await;
    monitors.wait_text(&ns, "m", Some("one")).await;

    operator.kill();
    edit(&ns, "w", json!({"other": null})).await;
    operator.restart().await;
    monitors.wait_text(&ns, "m", None).await;
}

#[tokio::test]
async fn an_optional_kind_is_followed_as_its_crd_appears_goes_and_returns() {
    let (ns, journal) = (PLANE.namespace().await, Journal::default());
    let (monitors, noted) = (Monitors::of(&ns), journal.clone());
    let kind = monitors.kind();
    let operator = run(&ns, move || {
        let (journal, read, optional) = (noted.clone(), kind.clone(), || Watch::from(kind.clone()).optional());
        let script = Script::sync(move |_: &Widget, cx| {
            let (owned, listed) = (cx.owned(read.key("w"))?, cx.list(Query::of(&read))?);
            let off = matches!(cx.outcome("monitor"), Some(trueup::Outcome::Off));
            journal.note(format!("off={off} owned={} [{}]", owned.is_some(), names(&listed)));
            Ok(())
        });
        let controller = widgets(script).reads_with(optional()).dependent(Monitors::dependent(optional()));
        operator(controller.dependent(copy().after("monitor")))
    })
    .await;
    ns.create(&widget("w", "one")).await;
    wait_text(&ns, "w", "one").await;

    for _ in 0..2 {
        journal.wait_last("off=true owned=false []").await;
        ns.wait_ready::<Widget>("w").await;
        assert_eq!(health(&operator)["degraded"], false);

        monitors.install(&ns).await;
        monitors.wait_text(&ns, "w", Some("one")).await;
        journal.wait_last("off=false owned=true [w]").await;
        monitors.uninstall(&ns).await;
    }
}

#[tokio::test]
async fn dependents_that_were_never_active_break_neither_a_pass_nor_cleanup() {
    async fn clean_up(_: &Script, _: &Widget, cx: &Context<Widget>) -> Result<()> {
        cx.tear_down().await
    }
    let ns = PLANE.namespace().await;
    let kind = Monitors::of(&ns).kind();
    let operator = run(&ns, move || {
        let optional = || Watch::from(kind.clone()).optional();
        let never = |_: &Widget, _: &Context<Widget>| -> Result<Vec<DynamicObject>> { Err("it was asked".into()) };
        let set = Dependent::many("set", never).watch(optional()).after("monitor");
        let off = Dependent::<Widget, Secret>::new("off", |_, _| Err("it was asked".into())).when(|_, _| Ok(false));
        let controller = widgets(Script::idle()).dependent(Monitors::dependent(optional())).dependent(set);
        let controller = controller.dependent(off.after("set")).dependent(copy().after("off"));
        operator(controller.ordered_teardown().cleanup(clean_up))
    })
    .await;
    for name in ["a", "b"] {
        ns.create(&widget(name, "")).await;
        ns.wait_ready::<Widget>(name).await;
    }

    ns.delete::<Widget>("a").await;
    ns.wait_gone::<Widget>("a").await;
    operator.kill();
    ns.delete::<Widget>("b").await;
    operator.restart().await;
    ns.wait_gone::<Widget>("b").await;
    assert!(!ns.exists::<ConfigMap>("a").await && !ns.exists::<ConfigMap>("b").await);
    assert!(!operator.logs().contains("WARN"), "{}", operator.logs());
}
