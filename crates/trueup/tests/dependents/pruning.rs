//! What is deleted when it is no longer declared, and all that must not be.

use futures::FutureExt;
use k8s_openapi::api::core::v1::{
    ConfigMap, Namespace, PersistentVolume, PersistentVolumeClaim, Secret, ServiceAccount,
};
use kube::{Resource, ResourceExt, api::ObjectMeta};
use serde::Deserialize;
use serde_json::json;
use trueup::{Dependent, Failure, Key, Query};
use trueup_test::{Fault, Match, TestOperator, eventually, rule};

use crate::stage::*;

#[tokio::test]
async fn objects_applied_by_hand_go_only_when_a_sound_pass_reaches_prune() {
    let script = Script::new(|widget: &Widget, cx| {
        async move {
            cx.apply(config_map(&widget.spec.text, "")).await?;
            match widget.spec.count {
                1 => return Ok(()),
                2 => _ = cx.get::<Secret>("of-a-kind-that-is-not-declared"),
                3 => _ = cx.apply(config_map("NOT_A_NAME", "")).await,
                _ => {}
            }
            cx.prune();
            match widget.spec.count {
                4 => Err("a late failure".into()),
                5 => Err(Failure::waiting("a late wait")),
                _ => Ok(()),
            }
        }
        .boxed()
    });
    let (ns, _operator) = ready(scripted(script, |c| c.owns::<ConfigMap>())).await;

    for (count, reason) in [(1, "Ready"), (2, "Misconfigured"), (3, "Ready"), (4, "Failed"), (5, "Waiting")] {
        edit(&ns, json!({"text": "two", "count": count})).await;
        unready(&ns, reason, "").await;
        assert_eq!(maps(&ns).await, ["one", "two"], "case {count}");
    }
    converge(&ns, json!({"count": 0})).await;
    assert_eq!(maps(&ns).await, ["two"]);
}

#[tokio::test]
async fn a_set_that_fails_waits_panics_or_swallows_a_read_error_loses_no_member() {
    let (ns, operator) = ready(version(|c| {
        c.reads::<Secret>().dependent(Dependent::<Widget, _>::many("set", |widget, cx| {
            match widget.spec.count {
                0 => return Ok(vec![config_map("member", "")]),
                1 => return Err("no luck".into()),
                2 => _ = cx.require::<Secret>("missing")?,
                3 => panic!("a bug"),
                4 => _ = cx.get::<Secret>(Key::new("a").in_namespace("not-watched")),
                _ => {}
            }
            Ok(Vec::new())
        }))
    }))
    .await;

    for (count, reason) in [(1, "Failed"), (2, "Missing"), (3, "Panicked"), (4, "OutOfScope")] {
        edit(&ns, json!({"count": count})).await;
        unready(&ns, reason, "").await;
    }
    let paused = json!({"metadata": {"annotations": {"trueup.dev/paused": "true"}}, "spec": {"count": 5}});
    ns.patch::<Widget>("w", paused).await;
    operator.proxy().quiet().await;
    assert_eq!(operator.proxy().requests(Match::delete("configmaps")).len(), 0);

    annotate(&ns, "trueup.dev/paused", None).await;
    ns.wait_gone::<ConfigMap>("member").await;
}

#[tokio::test]
async fn nothing_is_written_after_a_read_error_that_was_swallowed() {
    let script = Script::new(|_: &Widget, cx| {
        async move {
            let theme = cx.get::<Secret>(Key::new("theme").in_namespace("not-watched")).unwrap_or_default();
            _ = cx.apply(config_map("page", if theme.is_some() { "themed" } else { "plain" })).await;
            Ok(())
        }
        .boxed()
    });
    let (ns, _operator) = start(scripted(script, |c| c.reads::<Secret>().owns::<ConfigMap>())).await;

    unready(&ns, "OutOfScope", "").await;
    assert_eq!(maps(&ns).await, [""; 0]);
}

/// A Secret that must have the key `item`.
#[derive(Clone, Debug, Deserialize, Resource)]
#[resource(inherit = Secret)]
struct Order {
    metadata: ObjectMeta,
    data: Item,
}

#[derive(Clone, Debug, Deserialize)]
struct Item {
    item: String,
}

#[tokio::test]
async fn a_list_that_skips_an_undecodable_object_allows_writing_but_not_pruning() {
    let (ns, _operator) = ready(version(|c| {
        c.reads::<Order>().dependent(Dependent::<Widget, _>::many("receipts", |_, cx| {
            let orders = cx.list(Query::<Order>::all().local())?;
            Ok(orders.into_iter().map(|order| config_map(&order.name_any(), &order.data.item)))
        }))
    }))
    .await;
    let order = async |name: &str, data| {
        ns.apply_json(json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "data": data})).await
    };
    order("a", json!({"item": "YQ=="})).await;
    ns.wait_for::<ConfigMap>("a").await;

    order("a", json!({"typo": "YQ=="})).await;
    order("b", json!({"item": "YQ=="})).await;
    ns.wait_for::<ConfigMap>("b").await;
    converge(&ns, nudge()).await;
    assert_eq!(maps(&ns).await, ["a", "b"]);
    ns.delete::<Secret>("a").await;
    ns.wait_gone::<ConfigMap>("a").await;
}

#[tokio::test]
async fn namespaces_and_volumes_are_kept() {
    let (ns, operator) =
        ready(version(|c| {
            let named = |widget: &Widget| json!({"name": format!("{}-kept", widget.namespace().unwrap())});
            let spec =
                json!({"accessModes": ["ReadWriteOnce"], "capacity": {"storage": "1Gi"}, "hostPath": {"path": "/v"}});
            let volume = move |widget: &Widget| json!({"metadata": named(widget), "spec": spec});
            c.dependent(raw("home", "v1", "Namespace", move |widget| json!({"metadata": named(widget)})))
                .dependent(raw("volume", "v1", "PersistentVolume", volume))
        }))
        .await;

    upgrade(&ns, &operator, version(|c| c)).await;
    delete_and_wait(&ns).await;
    let name = format!("{}-kept", ns.name());
    for kept in [ns.get::<Namespace>(&name).await.metadata, ns.get::<PersistentVolume>(&name).await.metadata] {
        assert_eq!((kept.deletion_timestamp, kept.owner_references), (None, None));
    }
}

#[tokio::test]
async fn neither_an_exempt_object_nor_a_copy_of_ours_is_pruned() {
    let (ns, operator) = ready(version(|c| c.dependent(map("exempt")).dependent(map("original")))).await;
    ns.patch::<ConfigMap>("exempt", json!({"metadata": {"annotations": {"trueup.dev/prune": "disabled"}}})).await;
    let mut copy = ns.get::<ConfigMap>("original").await;
    (copy.metadata.name, copy.metadata.resource_version) = (Some("copy".into()), None);
    ns.create(&copy).await;

    upgrade(&ns, &operator, version(|c| c)).await;
    assert_eq!(maps(&ns).await, ["copy", "exempt"]);
    ns.patch::<ConfigMap>("exempt", json!({"metadata": {"annotations": {"trueup.dev/prune": null}}})).await;
    ns.wait_gone::<ConfigMap>("exempt").await;
}

#[tokio::test]
async fn claims_are_kept_whether_declared_or_made_from_a_template_unless_deletion_is_opted_into() {
    let (ns, operator) = ready(version(|c| {
        let claim = || json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}});
        let declared = |name| raw(name, "v1", "PersistentVolumeClaim", move |_| json!({"spec": claim()}));
        let mut set = workload("set", "main");
        set["volumeClaimTemplates"] = json!([{"metadata": {"name": "data"}, "spec": claim()}]);
        c.dependent(declared("kept").ready(|_, _, _| Ok(true)))
            .dependent(declared("scratch").ready(|_, _, _| Ok(true)).retain(false))
            .dependent(raw("set", "apps/v1", "StatefulSet", move |_| json!({"spec": set})))
    }))
    .await;
    let from_template = ns.get::<PersistentVolumeClaim>("data-set-0").await;
    assert!(!json!(from_template.metadata).to_string().contains("trueup.dev"));

    upgrade(&ns, &operator, version(|c| c)).await;
    ns.wait_gone::<PersistentVolumeClaim>("scratch").await;
    let left = ns.list::<PersistentVolumeClaim>().await;
    assert_eq!(left.iter().map(ResourceExt::name_any).collect::<Vec<_>>(), ["data-set-0", "kept"]);
    assert!(
        left.iter().all(|claim| claim.owner_references().is_empty() && claim.metadata.deletion_timestamp.is_none())
    );
}

#[tokio::test]
async fn a_lost_ledger_deletes_nothing_and_is_written_again() {
    let (ns, operator) = ready(version(|c| c.dependent(map("a")).dependent(account()))).await;
    let ledger = ns.names::<ConfigMap>().await.pop().unwrap();
    operator.kill();
    ns.delete::<ConfigMap>(&ledger).await;

    upgrade(&ns, &operator, version(|c| c.dependent(map("a")))).await;
    assert_eq!(ns.names::<ConfigMap>().await, ["a", &ledger]);
    assert!(ns.exists::<ServiceAccount>("account").await);

    ns.delete::<ConfigMap>(&ledger).await;
    eventually("a pass puts the ledger back", async || {
        converge(&ns, nudge()).await;
        ns.exists::<ConfigMap>(&ledger).await
    })
    .await;
}

#[tokio::test]
async fn a_deletion_that_is_refused_is_shown_and_not_forgotten_across_a_restart() {
    let (ns, operator) = ready(version(|c| c.dependent(account()))).await;
    let refusal = operator.proxy().always(Match::delete("serviceaccounts"), Fault::Status(403));

    operator.restart_as(version(|c| c)).await;
    unready(&ns, "Forbidden", "pruning account").await;
    operator.restart().await;
    refusal.lift();
    ns.wait_gone::<ServiceAccount>("account").await;
    ns.wait_ready::<Widget>("w").await;
}

#[tokio::test]
async fn a_dropped_kind_that_may_no_longer_be_listed_is_reported_and_blocks_nothing() {
    let (ns, v1) = ready(version(|c| c.dependent(map("a")).dependent(map("b")).dependent(account()))).await;
    drop(v1);
    let identity = ns.identity("operator").await;
    identity.grant([rule("", &["configmaps", "events"], &["*"]), rule("example.com", &["*"], &["*"])]).await;

    let v2 = TestOperator::start(identity.proxy(), version(|c| c.dependent(map("a"))));
    v2.wait_log(r#"on "serviceaccounts""#).await;
    converge(&ns, nudge()).await;
    assert_eq!(maps(&ns).await, ["a"]);

    identity.grant([rule("", &["serviceaccounts"], &["*"])]).await;
    ns.wait_gone::<ServiceAccount>("account").await;
}

#[tokio::test]
async fn a_delete_that_arrives_late_spares_the_replacement() {
    let (ns, operator) = ready(version(|c| c.dependent(map("a").when(|widget, _| Ok(!widget.spec.on))))).await;
    let held = operator.proxy().once(Match::delete("configmaps"), Fault::HoldRequest);
    edit(&ns, json!({"on": true})).await;
    assert_eq!(held.hit().await.json()["propagationPolicy"], "Background");

    ns.delete::<ConfigMap>("a").await;
    ns.create(&config_map("a", "a stranger's")).await;
    held.lift();
    ns.wait_ready::<Widget>("w").await;
    assert_eq!(text_of(&ns.get("a").await), "a stranger's");
}

#[tokio::test]
async fn a_dependency_is_pruned_only_once_its_user_is_really_gone() {
    let (ns, _operator) = ready(version(|c| {
        let wanted = |dependent: Dependent<Widget, ConfigMap>| dependent.when(|widget, _| Ok(!widget.spec.on));
        c.dependent(wanted(map("base"))).dependent(wanted(map("user").after("base")))
    }))
    .await;
    pin(&ns, "user", true).await;

    converge(&ns, json!({"on": true})).await;
    converge(&ns, nudge()).await;
    assert_eq!(maps(&ns).await, ["base", "user"]);
    pin(&ns, "user", false).await;
    ns.wait_gone::<ConfigMap>("base").await;
}
