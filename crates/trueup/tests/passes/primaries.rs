//! What can be a primary, which ones a controller takes, and which of their changes wake it.

use k8s_openapi::api::apps::v1::{Deployment, DeploymentCondition};

use crate::{
    fixture::{Gadget, GadgetSpec},
    stage::*,
};

fn with_a_child() -> Controller<Script> {
    let controller = writing(|widget, cx| {
        async move {
            cx.apply(config_map(&widget.name_any(), &widget.spec.text)).await?;
            Ok(())
        }
        .boxed()
    });
    controller.owns::<ConfigMap>()
}

#[tokio::test]
async fn many_primaries_are_created_changed_and_deleted_side_by_side() {
    let ns = PLANE.namespace().await;
    let _operator = run(&ns, with_a_child).await;
    let life = async |n: usize| {
        let name = format!("w{n}");
        ns.create(&widget(&name, "one")).await;
        ns.wait_ready::<Widget>(&name).await;
        edit(&ns, &name, json!({"text": name})).await;
        ns.wait_ready::<Widget>(&name).await;
        assert_eq!(text_of(&ns.get(&name).await), name);
        ns.delete::<Widget>(&name).await;
        ns.wait_gone::<ConfigMap>(&name).await;
    };
    futures::future::join_all((0..20).map(life)).await;
}

#[tokio::test]
async fn a_cluster_scoped_primary_has_conditions_events_cleanup_and_objects_in_the_operators_namespace() {
    let (ns, journal) = stage().await;
    let name = leak(ns.name().to_owned());
    let controller = move || {
        let reconcile = Script::<Gadget>::new(|gadget, cx| {
            async move {
                cx.event("Seen", "at work");
                let input = cx.require::<ConfigMap>("input")?;
                cx.apply(config_map("child", &format!("{} {}", gadget.spec.text, text_of(&input)))).await?;
                Ok(())
            }
            .boxed()
        });
        let tidy = Tidy { reconcile, cleanup: noting(journal, "cleaned") };
        let gadgets = Controller::of("gadgets", Watch::new().labels(&format!("test={name}")), tidy);
        gadgets.reads::<ConfigMap>().owns::<ConfigMap>().conditions().cleanup(Tidy::cleanup)
    };
    let _operator = run(&ns, controller).await;
    ns.create(&labelled(Gadget::new(name, GadgetSpec { text: "hello".into() }), "test", name)).await;
    ns.wait_condition::<Gadget>(name, "Ready", "False").await;
    ns.wait_event::<Gadget>(name, "at work").await;
    ns.create(&config_map("input", "world")).await;
    ns.wait_ready::<Gadget>(name).await;

    ns.delete::<ConfigMap>("child").await;
    assert_eq!(text_of(&ns.wait_for("child").await), "hello world");
    ns.delete::<Gadget>(name).await;
    ns.wait_gone::<ConfigMap>("child").await;
    assert_eq!(journal.take(), [format!("{name} cleaned")]);
}

#[tokio::test]
async fn a_built_in_primary_has_cleanup_and_shares_its_status_with_its_own_controller() {
    let (ns, journal) = stage().await;
    let audit = |deployment: &mut Deployment| {
        let conditions = deployment.status.get_or_insert_default().conditions.get_or_insert_default();
        if !conditions.iter().any(|condition| condition.type_ == "Audited") {
            conditions.push(DeploymentCondition {
                type_: "Audited".into(),
                status: "True".into(),
                ..Default::default()
            });
        }
    };
    let controller = move || {
        let reconcile = Script::<Deployment>::new(move |deployment, cx| {
            async move {
                cx.patch_status(deployment, audit).await?;
                Ok(())
            }
            .boxed()
        });
        Controller::new("audit", Tidy { reconcile, cleanup: noting(journal, "cleaned") }).cleanup(Tidy::cleanup)
    };
    let _operator = run(&ns, controller).await;
    let pod = json!({"metadata": {"labels": {"app": "a"}}, "spec": {"containers": [{"name": "main", "image": "a"}]}});
    let spec = json!({"selector": {"matchLabels": {"app": "a"}}, "template": pod});
    ns.apply_json(json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "d"}, "spec": spec}))
        .await;
    ns.wait_condition::<Deployment>("d", "Available", "True").await;
    ns.wait_condition::<Deployment>("d", "Audited", "True").await;

    ns.delete::<Deployment>("d").await;
    ns.wait_gone::<Deployment>("d").await;
    assert_eq!(journal.take(), ["d cleaned"]);
}

#[tokio::test]
async fn a_kind_with_no_generation_wakes_on_any_change_but_our_own() {
    let (ns, journal) = stage().await;
    let script = Script::<ConfigMap>::new(move |map, cx| {
        journal.note(map, text_of(map));
        let stamp = |map: &mut ConfigMap| _ = map.annotations_mut().insert("at".into(), fastrand::u64(..).to_string());
        async move {
            cx.patch(map, stamp).await?;
            Ok(())
        }
        .boxed()
    });
    let operator = run(&ns, move || Controller::new("maps", script.clone())).await;
    ns.create(&config_map("m", "one")).await;
    ns.wait_until("m", |map: &ConfigMap| map.annotations().contains_key("at")).await;
    journal.expect(&operator, &["m one"]).await;
    set_text(&ns, "m", "two").await;
    journal.expect(&operator, &["m two"]).await;
}

#[tokio::test]
async fn controllers_split_one_kind_by_label_or_by_field() {
    let (ns, journal) = stage().await;
    let by_label =
        move |team| Controller::of(team, Watch::new().labels(&format!("team={team}")), noting::<Widget>(journal, team));
    let by_field =
        move |kind| Controller::of(kind, Watch::new().fields(&format!("type={kind}")), noting::<Secret>(journal, kind));
    let all = move || {
        operator(by_label("red")).controller(by_label("blue")).controller(by_field("key")).controller(by_field("pin"))
    };
    let operator = ns.run(all).await;
    let teams = [("a", "red"), ("b", "blue"), ("c", "green")];
    create_all(&ns, teams.map(|(name, team)| labelled(widget(name, ""), "team", team))).await;
    create_all(&ns, [("x", "key"), ("y", "pin"), ("z", "Opaque")].map(|(name, kind)| secret(name, kind, ""))).await;
    journal.expect(&operator, &["a red", "b blue", "x key", "y pin"]).await;

    ns.patch::<Widget>("a", json!({"metadata": {"labels": {"team": "blue"}}})).await;
    journal.expect(&operator, &["a blue"]).await;
}

#[tokio::test]
async fn a_filter_narrows_or_widens_the_changes_that_wake_a_primary() {
    let (ns, journal) = stage().await;
    let filtered = move |name, filter: fn(&Widget, &Widget) -> bool| {
        Controller::of(name, Watch::new().wake_when(filter), noting::<Widget>(journal, name))
    };
    let all = move || {
        operator(Controller::new("usual", noting::<Widget>(journal, "usual")))
            .controller(filtered("narrow", |old, new| old.spec.text != new.spec.text))
            .controller(filtered("wide", |_, _| true))
    };
    let operator = ns.run(all).await;
    ns.create(&widget("w", "one")).await;
    journal.expect(&operator, &["w usual", "w narrow", "w wide"]).await;

    ns.patch_status::<Widget>("w", json!({"count": 1})).await;
    journal.expect(&operator, &["w wide"]).await;
    for change in [json!({"spec": {"count": 1}}), json!({"metadata": {"labels": {"a": "b"}}})] {
        ns.patch::<Widget>("w", change).await;
        journal.expect(&operator, &["w usual", "w wide"]).await;
    }
    edit(&ns, "w", json!({"text": "two"})).await;
    journal.expect(&operator, &["w usual", "w narrow", "w wide"]).await;
}

#[tokio::test]
async fn no_filter_hides_the_loss_of_our_finalizer_an_unpausing_or_a_deletion() {
    let (ns, journal) = stage().await;
    let controller = move || {
        let tidy = Tidy::<Widget> { reconcile: Script::idle(), cleanup: noting(journal, "cleaned") };
        Controller::of("deaf", Watch::new().wake_when(|_, _| false), tidy).cleanup(Tidy::cleanup)
    };
    let _operator = run(&ns, controller).await;
    let mut paused = widget("w", "");
    paused.annotations_mut().insert("trueup.dev/paused".into(), "true".into());
    ns.create(&paused).await;
    annotate(&ns, "w", "trueup.dev/paused", None).await;
    ns.wait_until("w", |widget: &Widget| widget.finalizers().len() == 1).await;

    ns.patch::<Widget>("w", json!({"metadata": {"finalizers": null}})).await;
    ns.wait_until("w", |widget: &Widget| widget.finalizers().len() == 1).await;
    ns.delete::<Widget>("w").await;
    ns.wait_gone::<Widget>("w").await;
    assert_eq!(journal.take(), ["w cleaned"]);
}

#[tokio::test]
async fn an_object_belongs_to_its_owner_by_kind_and_uid_whatever_the_api_version() {
    let (ns, journal) = stage().await;
    let owner = ns.create(&widget("same", "")).await;
    ns.create(&secret("same", "Opaque", "")).await;
    let reference = json!({"apiVersion": "example.com/v1beta1", "kind": "Widget", "name": "same", "uid": owner.uid(), "controller": true});
    let metadata = json!({"name": "of-widget", "ownerReferences": [reference]});
    ns.apply_json(json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata})).await;
    fn owning<P: trueup::Object<DynamicType = ()>>(child: &'static str, journal: Journal) -> Controller<Script<P>> {
        let script = Script::<P>::new(move |primary, cx| {
            async move {
                cx.apply(config_map(child, "ours")).await?;
                journal.note(primary, names(&cx.list_owned::<ConfigMap>(&Default::default())?));
                Ok(())
            }
            .boxed()
        });
        Controller::new(child, script).owns::<ConfigMap>()
    }
    let both =
        move || operator(owning::<Widget>("of-widget", journal)).controller(owning::<Secret>("of-secret", journal));
    let operator = ns.run(both).await;
    journal.wait("same [of-widget]").await;
    journal.wait("same [of-secret]").await;

    for child in ["of-widget", "of-secret"] {
        settle(&operator).await;
        journal.take();
        set_text(&ns, child, "edited").await;
        let line = format!("same [{child}]");
        ns.wait_until(child, |map: &ConfigMap| text_of(map) == "ours").await;
        journal.wait(&line).await;
        settle(&operator).await;
        assert!(journal.lines().iter().all(|noted| *noted == line), "{:?}", journal.lines());
    }
}
