//! Whose an object is: strangers', other controllers', other installations', and ours again after a restore.

use futures::FutureExt;
use k8s_openapi::api::{
    core::v1::{ConfigMap, Secret},
    rbac::v1::ClusterRole,
};
use kube::{ResourceExt, api::ObjectMeta};
use serde_json::json;
use trueup::{Controller, Dependent, Failure, object};
use trueup_test::{Fault, Launcher, Match};

use crate::{fixture::operator, stage::*};

#[tokio::test]
async fn a_strangers_object_is_never_written_to_or_pruned_and_its_place_is_taken_once_it_goes() {
    let ns = PLANE.namespace().await;
    let strangers = ns.create(&config_map("a", "a stranger's")).await;
    let _operator = start_in(&ns, version(|c| c.dependent(map("a").when(|widget, _| Ok(!widget.spec.on))))).await;

    unready(&ns, "NotOurs", "opt in with `.adopt()`").await;
    converge(&ns, json!({"on": true})).await;
    edit(&ns, json!({"on": false})).await;
    unready(&ns, "NotOurs", "").await;
    assert_eq!(ns.get::<ConfigMap>("a").await, strangers);

    ns.delete::<ConfigMap>("a").await;
    ns.wait_until("a", |a| text_of(a) == "one").await;
}

#[tokio::test]
async fn an_apply_that_arrives_late_does_not_land_on_a_successor() {
    let (ns, operator) = ready(version(|c| c.dependent(map("a")))).await;
    let held = operator.proxy().once(Match::patch("configmaps"), Fault::HoldRequest);
    edit(&ns, json!({"text": "two"})).await;
    held.hit().await;

    ns.delete::<ConfigMap>("a").await;
    let strangers = ns.create(&config_map("a", "a stranger's")).await;
    held.lift();
    unready(&ns, "NotOurs", "").await;
    assert_eq!(ns.get::<ConfigMap>("a").await, strangers);
}

#[tokio::test]
async fn primaries_patch_and_delete_a_strangers_object_without_owning_it_or_erasing_each_other() {
    let script = Script::new(|widget: &Widget, cx| {
        async move {
            let Some(board) = cx.get::<ConfigMap>("board")? else { return Ok(()) };
            if widget.spec.on {
                cx.delete(&board).await?;
                return cx.get::<ConfigMap>("board")?.map_or(Ok(()), |_| Err(Failure::terminal("a stale read")));
            }
            let sign =
                |board: &mut ConfigMap| _ = board.data.get_or_insert_default().insert(widget.name_any(), "".into());
            cx.patch(&board, sign).await?;
            Ok(())
        }
        .boxed()
    });
    let ns = PLANE.namespace().await;
    ns.create(&config_map("board", "theirs")).await;
    let operator = ns.run(scripted(script, |c| c.patches::<ConfigMap>().deletes::<ConfigMap>())).await;
    let held = operator.proxy().once(Match::patch("configmaps").named("board"), Fault::HoldRequest);
    ns.create(&widget("w", "")).await;
    held.hit().await;
    ns.create(&widget("other", "")).await;
    ns.wait_ready::<Widget>("other").await;
    held.lift();

    ns.wait_ready::<Widget>("w").await;
    let board = ns.get::<ConfigMap>("board").await;
    assert_eq!(json!(board.data), json!({"text": "theirs", "w": "", "other": ""}));
    assert_eq!((board.metadata.labels, board.metadata.annotations), (None, None));
    assert_settled(&ns, &operator).await;

    operator.proxy().hold_events(Match::watch("configmaps"));
    converge(&ns, json!({"on": true})).await;
    assert_eq!(maps(&ns).await, [""; 0]);
}

#[tokio::test]
async fn not_even_adoption_takes_what_somebody_else_controls() {
    let ns = PLANE.namespace().await;
    let boss = ns.create(&config_map("boss", "")).await.uid();
    let owner = json!({"apiVersion": "v1", "kind": "ConfigMap", "name": "boss", "uid": boss, "controller": true});
    ns.apply_json(
        json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "a", "ownerReferences": [owner]}}),
    )
    .await;

    let _operator = start_in(&ns, version(|c| c.dependent(map("a").adopt()))).await;
    unready(&ns, "NotOurs", "it is controlled by ConfigMap boss").await;
}

#[tokio::test]
async fn another_controller_or_installation_neither_changes_nor_prunes_our_objects() {
    let (ns, ours) = ready(version(|c| c.dependent(map("ours")))).await;
    let before = ns.get::<ConfigMap>("ours").await;
    let rival = |name, own| {
        let grab = Dependent::new("grab", |_, _| Ok(config_map("ours", "taken"))).adopt();
        let controller = Controller::new(name, Script::<Widget>::idle());
        controller.dependent(grab.when(|widget: &Widget, _| Ok(!widget.spec.on))).dependent(map(own).after("grab"))
    };

    ours.handle().add_controller(rival("rivals", "of-a-controller")).unwrap();
    ns.wait_event::<Widget>("w", "it belongs to widgets/").await;
    let theirs = ns.run(move || operator(rival("widgets", "of-an-installation")).instance("second")).await;
    theirs.proxy().wait_for(Match::write("events")).await;

    converge(&ns, json!({"on": true})).await;
    theirs.proxy().quiet().await;
    ns.wait_for::<ConfigMap>("of-a-controller").await;
    ns.wait_for::<ConfigMap>("of-an-installation").await;
    assert_eq!(ns.get::<ConfigMap>("ours").await, before);

    upgrade(&ns, &ours, version(|c| c)).await;
    assert_eq!(maps(&ns).await, ["of-a-controller", "of-an-installation"]);
}

#[tokio::test]
async fn the_second_claimant_of_a_cluster_scoped_name_waits_and_its_deletion_harms_nothing() {
    let (first, second) = (PLANE.namespace().await, PLANE.namespace().await);
    let (name, both) = (first.name().to_owned(), [first.name().to_owned(), second.name().to_owned()]);
    let shared = Launcher::custom(move |namespace| {
        let name = name.clone();
        let role = Dependent::<Widget, ClusterRole>::new("role", move |_, _| object!({"metadata": {"name": name}}));
        let controller = crate::fixture::widgets(Script::idle()).dependent(role);
        operator(controller).namespace(namespace).scope(trueup::Scope::namespaces(&both)).leader_election(false)
    });
    let _operator = start_in(&first, shared).await;
    first.wait_ready::<Widget>("w").await;
    let before = first.get::<ClusterRole>(first.name()).await;

    second.create(&widget("w", "one")).await;
    unready(&second, "NotOurs", &format!("it belongs to widgets/{}/w", first.name())).await;
    delete_and_wait(&second).await;
    assert_eq!(first.get::<ClusterRole>(first.name()).await, before);

    delete_and_wait(&first).await;
    assert!(!first.exists::<ClusterRole>(first.name()).await);
}

#[tokio::test]
async fn a_restored_backup_is_ours_again_and_keeps_its_generated_password() {
    let (ns, operator) = ready(version(|c| c.dependent(password().create_only()))).await;
    let backup = ns.get::<Secret>("password").await;
    operator.kill();
    delete_and_wait(&ns).await;
    ns.wait_gone::<Secret>("password").await;

    // A restore gives new UIDs, and drops owner references and field managers.
    let ObjectMeta { name, labels, annotations, .. } = backup.metadata.clone();
    ns.create(&Secret {
        metadata: ObjectMeta { name, labels, annotations, ..ObjectMeta::default() },
        ..backup.clone()
    })
    .await;
    let restored = ns.create(&widget("w", "one")).await;
    operator.restart().await;

    ns.wait_ready::<Widget>("w").await;
    let secret = ns.get::<Secret>("password").await;
    assert_eq!((&secret.data, Some(secret.owner_references()[0].uid.clone())), (&backup.data, restored.uid()));
    assert_settled(&ns, &operator).await;
}

#[tokio::test]
async fn an_object_that_loses_its_label_is_found_again_before_anything_is_derived_from_its_absence() {
    let (ns, _operator) = ready(version(|c| {
        c.dependent(Dependent::<Widget, _>::new("token", |_, cx| {
            let known = cx.owned::<ConfigMap>("token")?.map(|own| text_of(&own).to_owned());
            Ok(config_map("token", &known.unwrap_or_else(|| fastrand::u128(..).to_string())))
        }))
    }))
    .await;

    let stripped = ns.patch::<ConfigMap>("token", json!({"metadata": {"labels": null, "annotations": null}})).await;
    let found = ns.wait_until("token", |token: &ConfigMap| !token.labels().is_empty()).await;
    assert_eq!(found.data, stripped.data);
}
