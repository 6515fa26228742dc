//! What becomes of dependents when their primary is deleted.

use k8s_openapi::api::core::v1::{ConfigMap, Pod};
use kube::{ResourceExt, api::DeleteParams};
use serde_json::json;
use trueup::{Context, Outcome, Result};
use trueup_test::{Match, TestNamespace};

use crate::stage::*;

#[tokio::test]
async fn the_collector_removes_objects_with_their_primary_and_spares_a_retained_one() {
    let (ns, operator) = ready(version(|c| c.dependent(map("a")).dependent(map("retained").retain(true)))).await;
    assert_eq!(ns.get::<Widget>("w").await.finalizers(), [""; 0]);
    // Retention outlives the code that asked for it.
    upgrade(&ns, &operator, version(|c| c.dependent(map("a")))).await;

    delete_and_wait(&ns).await;
    ns.wait_gone::<ConfigMap>("a").await;
    assert_eq!(ns.get::<ConfigMap>("retained").await.owner_references(), []);
}

#[tokio::test]
async fn an_upgrade_that_retains_an_object_takes_its_owner_reference_off() {
    let (ns, operator) = ready(version(|c| c.dependent(password().create_only()))).await;
    let before = ns.get::<k8s_openapi::api::core::v1::Secret>("password").await;

    upgrade(&ns, &operator, version(|c| c.dependent(password().create_only().retain(true)))).await;
    let after = ns.get::<k8s_openapi::api::core::v1::Secret>("password").await;
    assert_eq!((after.owner_references(), &after.data), (&[][..], &before.data));
}

#[tokio::test]
async fn retention_is_asked_for_again_just_before_anything_is_deleted() {
    let (ns, operator) = ready(version(|c| {
        let retained = |name| map(name).retain_when(|widget, _| Ok(widget.spec.count > 0));
        c.dependent(retained("pruned").when(|widget, _| Ok(widget.spec.count == 0)))
            .dependent(map("torn-down").retain_when(|widget, _| Ok(widget.spec.on)))
            .dependent(map("never-retained").retain_when(|_, _| Ok(false)))
    }))
    .await;
    converge(&ns, json!({"count": 1})).await;

    operator.kill();
    edit(&ns, json!({"on": true})).await;
    ns.delete::<Widget>("w").await;
    operator.restart().await;
    ns.wait_gone::<Widget>("w").await;
    assert_eq!(maps(&ns).await, ["pruned", "torn-down"]);
}

#[tokio::test]
async fn an_object_in_another_namespace_gets_no_owner_reference_yet_is_followed_and_removed() {
    let there = PLANE.namespace().await;
    let name = there.name().to_owned();
    let (ns, operator) = ready(version(move |c| c.dependent(map_in(&name, "far")))).await;
    assert_eq!(there.get::<ConfigMap>("far").await.owner_references(), []);

    there.delete::<ConfigMap>("far").await;
    there.wait_for::<ConfigMap>("far").await;

    // Even by a version that knows neither the kind nor the namespace, and has run no other pass.
    operator.kill();
    ns.delete::<Widget>("w").await;
    operator.restart_as(version(|c| c)).await;
    ns.wait_gone::<Widget>("w").await;
    assert_eq!(maps(&there).await, [""; 0]);
}

#[tokio::test]
async fn an_ordered_teardown_waits_until_a_workload_and_its_pods_are_really_gone() {
    let (ns, _operator) =
        ready(version(|c| c.dependent(map("base")).dependent(server().after("base")).ordered_teardown())).await;
    let pod = ns.names::<Pod>().await.remove(0);
    ns.patch::<Pod>(&pod, json!({"metadata": {"finalizers": ["example.com/pin"]}})).await;

    ns.delete::<Widget>("w").await;
    unready(&ns, "Deleting", "server is not gone yet").await;
    ns.wait_until(&pod, |pod: &Pod| pod.metadata.deletion_timestamp.is_some()).await;
    assert_eq!(maps(&ns).await, ["base"]);

    ns.patch::<Pod>(&pod, json!({"metadata": {"finalizers": null}})).await;
    ns.wait_gone::<Widget>("w").await;
    assert_eq!(maps(&ns).await, [""; 0]);
}

#[tokio::test]
async fn cleanup_can_hold_the_teardown_back_run_it_and_see_how_each_dependent_fared() {
    async fn cleanup(_: &Script, widget: &Widget, cx: &Context<Widget>) -> Result<()> {
        if !widget.spec.on {
            return Err(trueup::Failure::waiting("not yet"));
        }
        let torn_down = cx.tear_down().await;
        match (cx.outcome("user"), cx.outcome("base")) {
            (Some(Outcome::NotReady(_)), Some(Outcome::Blocked)) => Err(trueup::Failure::waiting("the user lingers")),
            _ => torn_down,
        }
    }
    let (ns, _operator) = ready(version(|c| {
        c.dependent(map("base")).dependent(map("user").after("base")).ordered_teardown().cleanup(cleanup)
    }))
    .await;
    pin(&ns, "user", true).await;

    ns.delete::<Widget>("w").await;
    unready(&ns, "Waiting", "not yet").await;
    assert_eq!(ns.get::<ConfigMap>("user").await.metadata.deletion_timestamp, None);
    edit(&ns, json!({"on": true})).await;
    unready(&ns, "Waiting", "the user lingers").await;
    pin(&ns, "user", false).await;
    ns.wait_gone::<Widget>("w").await;
}

/// Deletes the Widget while the operator hears only of what that does to its ConfigMap.
async fn delete_unheard(how: DeleteParams) -> TestNamespace {
    let (ns, operator) = ready(version(|c| c.dependent(map("a")))).await;
    operator.proxy().hold_events(Match::watch("widgets"));
    operator.proxy().clear();

    ns.api::<Widget>().delete("w", &how).await.unwrap();
    operator.proxy().wait_for(Match::get("widgets")).await;
    ns.wait_gone::<Widget>("w").await;
    operator.stop().await;
    assert_eq!(writes(&operator), [""; 0]);
    ns
}

#[tokio::test]
async fn an_orphaning_deletion_is_not_undone_by_a_pass_that_has_not_heard_of_it() {
    let ns = delete_unheard(DeleteParams::orphan()).await;
    assert_eq!(ns.get::<ConfigMap>("a").await.owner_references(), []);
}

#[tokio::test]
async fn a_foreground_deletion_is_not_undone_by_a_pass_that_has_not_heard_of_it() {
    let ns = delete_unheard(DeleteParams::foreground()).await;
    assert_eq!(maps(&ns).await, [""; 0]);
}

#[tokio::test]
async fn an_orphaning_deletion_also_spares_what_only_a_teardown_would_remove() {
    let (ns, _operator) = ready(version(|c| {
        c.dependent(map("referenced")).dependent(map("unreferenced").retain_when(|_, _| Ok(false))).ordered_teardown()
    }))
    .await;

    ns.api::<Widget>().delete("w", &DeleteParams::orphan()).await.unwrap();
    ns.wait_gone::<Widget>("w").await;
    assert_eq!(maps(&ns).await, ["referenced", "unreferenced"]);
}
