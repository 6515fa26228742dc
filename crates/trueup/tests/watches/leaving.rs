//! Leaving the scope is not deletion: it removes nothing, and makes nothing undeletable.

use std::sync::Arc;

use tokio::sync::Semaphore;

use crate::stage::*;

/// A ConfigMap with a Widget's name and namespace.
fn beside(widget: &Widget) -> ConfigMap {
    let mut map = config_map(&widget.name_any(), "");
    map.metadata.namespace = widget.namespace();
    map
}

/// Notes each Widget that it cleans up, with the text of the ConfigMap `farewell`.
fn with_cleanup(controller: Controller<Script>, journal: &Journal) -> Operator {
    async fn clean_up(_: &Script, widget: &Widget, cx: &Context<Widget>) -> Result<()> {
        let farewell = cx.require::<ConfigMap>("farewell")?;
        cx.shared::<Journal>()?.note(format!("{} {}", text_of(&farewell), widget.name_any()));
        Ok(())
    }
    operator(controller.reads::<ConfigMap>().cleanup(clean_up)).setup(std::future::ready(Ok(journal.clone())))
}

#[tokio::test]
async fn a_namespace_that_loses_its_label_is_let_go_and_nothing_in_it_is_deleted() {
    let home = PLANE.namespace().await;
    let ns = home.sibling(&[]).await;
    ns.create(&widget("w", "one")).await;
    let operator = home.run(launcher(team(&home), || operator(copier()))).await;
    let cached = || ["trueup_cache_objects", "trueup_cache_bytes"].map(|name| metric(&operator, name, "Widget"));

    ns.set_label("team", Some(home.name())).await;
    ns.wait_ready::<Widget>("w").await;
    assert!(matches!(cached(), [1, (1..)]));
    let copy = ns.get::<ConfigMap>("w").await;
    operator.proxy().clear();

    ns.set_label("team", None).await;
    wait_watches(&operator, Match::all().in_namespace(ns.name()), 0).await;
    assert_eq!((cached(), metric(&operator, "trueup_cache_objects", "ConfigMap")), ([0, 0], 1), "the ledger is left");
    edit(&ns, "w", json!({"text": "two"})).await;
    operator.proxy().assert_no_writes().await;

    ns.set_label("team", Some(home.name())).await;
    wait_text(&ns, "w", "two").await;
    assert_eq!(ns.get::<ConfigMap>("w").await.uid(), copy.uid());
}

#[tokio::test]
async fn a_primary_outside_the_scope_is_still_cleaned_up_also_after_a_restart() {
    let (home, journal) = (PLANE.namespace().await, Journal::default());
    let (ns, noted) = (member(&home).await, journal.clone());
    let operator = home.run(launcher(team(&home), move || with_cleanup(copier(), &noted))).await;
    ns.create(&config_map("farewell", "bye")).await;
    for name in ["a", "b", "c"] {
        ns.create(&widget(name, "")).await;
        assert_eq!(ns.wait_ready::<Widget>(name).await.finalizers().len(), 1);
    }

    ns.set_label("team", None).await;
    wait_watched(&operator, "configmaps", &[&home]).await;
    ns.delete::<Widget>("a").await;
    ns.wait_gone::<Widget>("a").await;
    assert_eq!(journal.entries(), ["bye a"]);
    wait_watched(&operator, "configmaps", &[&home]).await;

    operator.kill();
    ns.delete::<Widget>("b").await;
    operator.restart().await;
    ns.wait_gone::<Widget>("b").await;
    ns.delete::<Widget>("c").await;
    ns.wait_gone::<Widget>("c").await;
    assert_eq!(journal.entries(), ["bye a", "bye b", "bye c"]);
    wait_watches(&operator, Match::all().in_namespace(ns.name()), 0).await;
}

#[tokio::test]
async fn a_primary_that_loses_its_selecting_label_is_cleaned_up_only_when_it_is_deleted() {
    let (ns, journal) = (PLANE.namespace().await, Journal::default());
    let noted = journal.clone();
    let operator = run(&ns, move || {
        let chosen = Controller::of("widgets", Watch::<Widget>::new().labels("served"), Script::idle());
        with_cleanup(chosen.conditions().dependent(copy()), &noted)
    })
    .await;
    let label = |value: Value| ns.patch::<Widget>("w", json!({"metadata": {"labels": {"served": value}}}));
    ns.create(&config_map("farewell", "bye")).await;
    ns.create(&widget("w", "")).await;
    label(json!("yes")).await;
    ns.wait_ready::<Widget>("w").await;
    operator.proxy().clear();

    label(Value::Null).await;
    operator.proxy().assert_no_writes().await;
    assert_eq!(journal.entries(), [""; 0]);
    ns.delete::<Widget>("w").await;
    ns.wait_gone::<Widget>("w").await;
    assert_eq!(journal.entries(), ["bye w"]);
}

#[tokio::test]
async fn a_terminating_namespace_stays_in_scope_until_it_is_gone() {
    let home = PLANE.namespace().await;
    let (ns, operator) = (member(&home).await, home.run(launcher(team(&home), || operator(copier()))).await);
    let hold = |finalizers: Value| ns.patch::<Namespace>(ns.name(), json!({"metadata": {"finalizers": finalizers}}));
    hold(json!(["example.com/hold"])).await;
    wait_watched(&operator, "widgets", &[&ns]).await;

    ns.delete::<Namespace>(ns.name()).await;
    ns.set_label("team", None).await;
    // Once this one is watched, the operator has seen the label go.
    let later = member(&home).await;
    wait_watched(&operator, "widgets", &[&ns, &later]).await;

    hold(json!([])).await;
    ns.wait_gone::<Namespace>(ns.name()).await;
    wait_watched(&operator, "widgets", &[&later]).await;
}

#[tokio::test]
async fn a_pass_whose_namespace_leaves_is_told_so_and_writes_nothing() {
    let (home, journal, gate) = (PLANE.namespace().await, Journal::default(), Arc::new(Semaphore::new(1)));
    let (ns, noted, turnstile) = (member(&home).await, journal.clone(), gate.clone());
    let script = Script::new(move |widget: &Widget, cx| {
        let (journal, gate) = (noted.clone(), turnstile.clone());
        async move {
            journal.note(format!("began {}", widget.spec.text));
            if widget.spec.text == "two" {
                gate.acquire_many(2).await?.forget();
                journal.note(format!("{:?}", cx.owned::<ConfigMap>("one").map(drop).map_err(|error| error.kind())));
            }
            // Careless code takes any error for "absent", and goes on.
            _ = cx.apply(config_map(&widget.spec.text, "")).await;
            cx.prune();
            Ok(())
        }
        .boxed()
    });
    let operator = home.run(launcher(team(&home), move || operator(widgets(script.clone()).owns::<ConfigMap>()))).await;
    ns.create(&widget("w", "one")).await;
    ns.wait_ready::<Widget>("w").await;
    edit(&ns, "w", json!({"text": "two"})).await;
    journal.wait_last("began two").await;
    operator.proxy().clear();

    ns.set_label("team", None).await;
    wait_watches(&operator, Match::all().in_namespace(ns.name()), 0).await;
    gate.add_permits(1);
    journal.wait_last("Err(OutOfScope)").await;
    operator.proxy().assert_no_writes().await;
}

#[tokio::test]
async fn a_namespace_that_leaves_or_returns_during_a_global_pass_loses_nothing() {
    let (home, journal, gate) = (PLANE.namespace().await, Journal::default(), Arc::new(Semaphore::new(1)));
    let (ns, noted, turnstile) = (member(&home).await, journal.clone(), gate.clone());
    ns.create(&widget("w", "")).await;
    let script = Script::<()>::new(move |(), cx| {
        let (journal, gate) = (noted.clone(), turnstile.clone());
        async move {
            let all = cx.list(Query::<Widget>::all())?;
            journal.note(names(&all));
            drop(gate.acquire().await?);
            for widget in all {
                cx.apply(beside(&widget)).await?;
            }
            cx.prune();
            Ok(())
        }
        .boxed()
    });
    let build = move || operator(global(script.clone()).reads::<Widget>().owns::<ConfigMap>());
    let operator = home.run(launcher(team(&home), build)).await;
    ns.wait_for::<ConfigMap>("w").await;
    operator.proxy().take_writes().await;

    let shut = gate.acquire().await.unwrap();
    ns.set_label("team", None).await;
    journal.wait_last("").await;
    ns.set_label("team", Some(home.name())).await;
    let synced = |watch: &&Value| watch["namespace"] == ns.name() && watch["state"] == "synced";
    let returned = async || health(&operator)["watches"].as_array().unwrap().iter().filter(synced).count() == 2;
    eventually("both kinds are cached again", returned).await;
    drop(shut);
    journal.wait_last("w").await;
    operator.proxy().assert_no_writes().await;
}

#[tokio::test]
async fn a_namespace_that_leaves_the_scope_of_one_kind_loses_nothing() {
    let (home, journal) = (PLANE.namespace().await, Journal::default());
    let (ns, noted) = (home.sibling(&[]).await, journal.clone());
    ns.create(&widget("w", "")).await;
    let build = move || {
        let copies = Dependent::many("copies", |(), cx: &Context<()>| {
            Ok(cx.list(Query::<Widget>::all())?.iter().map(|widget| beside(widget)).collect::<Vec<_>>())
        });
        let controller = noted.survey(|cx| Ok(names(&cx.list(Query::<Widget>::all())?))).scope(Scope::own_namespace());
        let controller = controller.reads_with(Watch::<Widget>::new().scope(Scope::operator()));
        operator(controller.dependent(copies.watch(Watch::new().scope(Scope::operator()))))
    };
    let operator = home.run(launcher(only(&[&home, &ns]), build)).await;
    journal.wait_last("w").await;
    operator.proxy().take_writes().await;

    operator.handle().set_scope(only(&[&home])).unwrap();
    journal.wait_last("").await;
    operator.proxy().assert_no_writes().await;
    assert!(ns.exists::<ConfigMap>("w").await);
    wait_watches(&operator, Match::all().in_namespace(ns.name()), 0).await;
}
