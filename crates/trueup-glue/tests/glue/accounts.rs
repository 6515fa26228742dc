//! A Glue reads and writes only what its ServiceAccount may, whatever the shared caches hold.

use k8s_openapi::api::core::v1::{ConfigMap, Secret, ServiceAccount};
use serde_json::{Value, json};
use trueup_glue::Glue;
use trueup_test::{Match, rule};

use crate::{PLANE, WRITE, account, apply_glue, assert_says, child, config_map, data, glue, run, wait_data, with};

fn copying(source: Value) -> Value {
    let mut related = json!({"name": "source", "apiVersion": "v1", "kind": "ConfigMap"});
    related.as_object_mut().unwrap().extend(source.as_object().unwrap().clone());
    json!({"related": [related], "children": [child("copy", json!({"v": "${'%s'.format([source])}"}))]})
}

#[tokio::test]
async fn a_glue_cannot_read_what_another_has_brought_into_the_cache() {
    let ns = PLANE.namespace().await;
    let (vault, operator) = (ns.sibling(&[]).await, run(&ns).await);
    let (limited, _trusted) = (account(&ns, &["configmaps"]).await, account(&vault, &["configmaps"]).await);
    vault.apply_json(config_map("plans", json!({"word": "classified"}))).await;
    vault.apply_json(config_map("menu", json!({"word": "soup"}))).await;
    vault.apply_json(glue(&ns, "trusted", copying(json!({"resourceName": "plans"})))).await;
    vault.wait_ready::<Glue>("trusted").await;
    assert!(data(&vault, "copy").await.to_string().contains("classified"));

    let mut menu_only = rule("", &["configmaps"], &["get"]);
    menu_only.resource_names = Some(vec!["menu".into()]);
    limited.grant_in(&vault, [menu_only]).await;
    let forbidden = [
        (json!({"resourceName": "plans", "namespace": vault.name()}), "may not get ConfigMap plans"),
        // The same answer, so that it cannot tell what exists.
        (json!({"resourceName": "none", "namespace": vault.name(), "optional": true}), "may not get ConfigMap none"),
        (json!({"selector": {}, "namespace": vault.name()}), "may not list ConfigMap"),
        (json!({"selector": {}}), "may not list ConfigMap"),
        (json!({"resourceName": format!("../{}/plans", vault.name())}), "must give a name"),
        (json!({"resourceName": "token", "kind": "Secret"}), "may not get Secret token"),
        (json!({"resourceName": vault.name(), "kind": "Namespace"}), "may not get Namespace"),
    ];
    for (source, why) in forbidden {
        apply_glue(&ns, "spy", copying(source)).await;
        assert_says(&ns.wait_condition::<Glue>("spy", "Ready", "False").await, &[why]);
        assert!(!ns.exists::<ConfigMap>("copy").await);
    }
    assert!(operator.proxy().requests(Match::resource("secrets")).is_empty(), "a refused read starts no watch");

    apply_glue(&ns, "spy", copying(json!({"resourceName": "menu", "namespace": vault.name()}))).await;
    ns.wait_ready::<Glue>("spy").await;
    assert!(data(&ns, "copy").await.to_string().contains("soup"));
}

#[tokio::test]
async fn a_glue_writes_and_prunes_with_its_accounts_rights_alone() {
    let ns = PLANE.namespace().await;
    let (other, operator) = (ns.sibling(&[]).await, run(&ns).await);
    let secret =
        json!({"name": "token", "resource": {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "token"}}});
    apply_glue(&ns, "app", json!({"children": [secret]})).await;
    assert_says(&ns.wait_condition::<Glue>("app", "Ready", "False").await, &["ServiceAccount", "does not exist"]);

    let account = account(&ns, &["configmaps"]).await;
    account.grant([rule("", &["secrets"], &["get"])]).await;
    account.grant_in(&other, [rule("", &["configmaps"], &["get"])]).await;
    let abroad = with(child("abroad", json!({})), "/resource/metadata/namespace", other.name());
    apply_glue(&ns, "app", json!({"children": [secret, abroad]})).await;
    for resource in ["secrets", "configmaps"] {
        operator.proxy().wait_for(Match::patch(resource).when(|request| request.status == Some(403))).await;
    }
    assert!(!ns.exists::<Secret>("token").await && !other.exists::<ConfigMap>("abroad").await);

    account.grant([rule("", &["secrets"], &["create", "patch"])]).await;
    apply_glue(&ns, "app", json!({"children": [secret]})).await;
    ns.wait_ready::<Glue>("app").await;
    apply_glue(&ns, "app", json!({"children": []})).await;
    operator.proxy().wait_for(Match::delete("secrets").when(|request| request.status == Some(403))).await;
    assert!(ns.exists::<Secret>("token").await);

    ns.apply_json(config_map("theirs", json!({"v": "theirs"}))).await;
    apply_glue(&ns, "thief", json!({"children": [child("theirs", json!({"v": "mine"}))]})).await;
    assert_says(&ns.wait_condition::<Glue>("thief", "Ready", "False").await, &["left untouched"]);
    assert_eq!(data(&ns, "theirs").await, json!({"v": "theirs"}));
}

#[tokio::test]
async fn a_revoked_right_stops_reads_and_a_glue_whose_account_is_gone_can_be_deleted() {
    let ns = PLANE.namespace().await;
    let (other, _operator) = (ns.sibling(&[]).await, run(&ns).await);
    let (lasting, revoked) = (account(&ns, &["configmaps"]).await, ns.identity("glue").await);
    revoked.grant_in(&other, [rule("", &["configmaps"], &WRITE)]).await;
    other.apply_json(config_map("source", json!({"v": "0"}))).await;
    let source = json!({"name": "source", "apiVersion": "v1", "kind": "ConfigMap", "resourceName": "source", "namespace": other.name()});
    apply_glue(
        &ns,
        "reader",
        json!({"related": [source], "children": [child("copy", json!({"v": "${source.data.v}"}))]}),
    )
    .await;
    for name in ["first", "second"] {
        let abroad = with(child(name, json!({})), "/resource/metadata/namespace", other.name());
        apply_glue(&ns, name, json!({"children": [abroad]})).await;
        assert!(ns.wait_ready::<Glue>(name).await.metadata.finalizers.is_some());
    }
    wait_data(&ns, "copy", "v", "0").await;
    ns.delete::<Glue>("first").await;
    ns.wait_gone::<Glue>("first").await;
    assert!(!other.exists::<ConfigMap>("first").await);

    revoked.revoke_all().await;
    // An answer is remembered for a few seconds, and asked for again when a pass uses it.
    let mut edits = 0;
    trueup_test::eventually("the read is refused", async || {
        edits += 1;
        other.patch::<ConfigMap>("source", json!({"metadata": {"annotations": {"edit": edits.to_string()}}})).await;
        json!(ns.get::<Glue>("reader").await.status).to_string().contains("may not get ConfigMap source")
    })
    .await;

    lasting.revoke_all().await;
    ns.delete::<ServiceAccount>("glue").await;
    ns.delete::<Glue>("second").await;
    ns.wait_gone::<Glue>("second").await;
    ns.wait_event::<Glue>("second", "left behind").await;
    assert!(other.exists::<ConfigMap>("second").await);
}
