//! What a Glue can declare, and what becomes of its children when it changes.

use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use serde_json::json;
use trueup_glue::Glue;
use trueup_test::{Match, eventually};

use crate::{PLANE, account, apply_glue, assert_says, child, config_map, data, run, wait_data, with};

#[tokio::test]
async fn the_sample_repeats_a_child_for_each_item_of_a_list() {
    let ns = PLANE.namespace().await;
    let _operator = run(&ns).await;
    ns.apply_yaml(include_str!("../../../../examples/glue/samples/tenants.yaml")).await;
    ns.patch::<Glue>("tenants", json!({"metadata": {"labels": {"test": ns.name()}}})).await;
    ns.wait_ready::<Glue>("tenants").await;
    assert_eq!(data(&ns, "tenant-grace").await, json!({"port": "8001"}));

    ns.patch::<ConfigMap>("tenants", json!({"data": {"names": "grace"}})).await;
    ns.wait_gone::<ConfigMap>("tenant-ada").await;
    wait_data(&ns, "tenant-grace", "port", "8000").await;
}

#[tokio::test]
async fn children_follow_selectors_conditions_readiness_and_order() {
    let ns = PLANE.namespace().await;
    let (_account, _operator) = (account(&ns, &["configmaps"]).await, run(&ns).await);
    ns.identity("glue").await.grant([trueup_test::rule("", &["configmaps"], &["list"])]).await;
    let member = |name| with(config_map(name, json!({})), "/metadata/labels/team", "blue");
    ns.apply_json(member("zoe")).await;
    ns.apply_json(config_map("stranger", json!({}))).await;
    let team = json!({"name": "team", "apiVersion": "v1", "kind": "ConfigMap", "selector": {"matchLabels": {"team": "${glue.metadata.name}"}}});
    let switch =
        json!({"name": "extras", "apiVersion": "v1", "kind": "ConfigMap", "resourceName": "extras", "optional": true});
    let children = [
        child("referring", json!({"uid": "${gate.metadata.uid}", "kind": "${gate.kind}"})),
        with(child("explicit", json!({})), "/after", ["gate"]),
        with(child("gate", json!({})), "/readyWhen", "${self.data.open == 'yes'}\n"),
        child("roster", json!({"names": "${team.map(member, member.metadata.name).join(',')}"})),
        with(child("extra", json!({})), "/when", "${has(extras.metadata)}"),
        with(child("kept", json!({})), "/retain", true),
    ];
    apply_glue(&ns, "blue", json!({"related": [team, switch], "children": children})).await;

    assert_says(&ns.wait_condition::<Glue>("blue", "Ready", "False").await, &["gate", "readiness rule"]);
    assert_eq!(data(&ns, "roster").await, json!({"names": "zoe"}));
    for name in ["referring", "explicit", "extra"] {
        assert!(!ns.exists::<ConfigMap>(name).await, "{name}");
    }

    let gate = ns.patch::<ConfigMap>("gate", json!({"data": {"open": "yes"}})).await;
    ns.wait_ready::<Glue>("blue").await;
    assert_eq!(data(&ns, "referring").await, json!({"uid": gate.metadata.uid, "kind": "ConfigMap"}));
    assert!(ns.exists::<ConfigMap>("explicit").await);

    ns.apply_json(member("abe")).await;
    wait_data(&ns, "roster", "names", "abe,zoe").await;
    ns.apply_json(config_map("extras", json!({}))).await;
    ns.wait_for::<ConfigMap>("extra").await;
    ns.delete::<ConfigMap>("extras").await;
    ns.wait_gone::<ConfigMap>("extra").await;

    apply_glue(&ns, "blue", json!({"children": []})).await;
    ns.wait_gone::<ConfigMap>("gate").await;
    ns.wait_ready::<Glue>("blue").await;
    assert!(ns.exists::<ConfigMap>("kept").await);
}

#[tokio::test]
async fn a_child_dropped_while_the_process_is_down_is_pruned_and_its_kind_unwatched() {
    let ns = PLANE.namespace().await;
    let (_account, selector) = (account(&ns, &["configmaps", "secrets"]).await, format!("test={}", ns.name()));
    let operator = ns.run(move || trueup_glue::operator(&selector)).await;
    let secret =
        json!({"name": "token", "resource": {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "token"}}});
    apply_glue(&ns, "app", json!({"children": [child("settings", json!({})), secret]})).await;
    ns.wait_ready::<Glue>("app").await;
    assert!(ns.exists::<Secret>("token").await);

    operator.stop().await;
    apply_glue(&ns, "app", json!({"children": [child("settings", json!({}))]})).await;
    operator.restart().await;
    ns.wait_gone::<Secret>("token").await;
    assert!(ns.exists::<ConfigMap>("settings").await);
    let is_watched = || operator.proxy().open_watches().iter().any(|watch| Match::watch("secrets").matches(watch));
    eventually("the watch of Secrets has stopped", async || !is_watched()).await;

    // The kind is taken up again, and dropped while a child that must go first is slow to.
    let slow = with(with(child("slow", json!({})), "/after", ["token"]), "/resource/metadata/finalizers", ["a.b/c"]);
    for children in [json!([secret, slow]), json!([])] {
        apply_glue(&ns, "app", json!({"children": children})).await;
        ns.wait_ready::<Glue>("app").await;
    }
    assert!(ns.exists::<Secret>("token").await);
    ns.patch::<ConfigMap>("slow", json!({"metadata": {"finalizers": null}})).await;
    ns.wait_gone::<Secret>("token").await;
}

#[tokio::test]
async fn a_mistake_is_shown_with_its_path_and_leaves_the_children_alone() {
    let ns = PLANE.namespace().await;
    let (_account, operator) = (account(&ns, &["configmaps"]).await, run(&ns).await);
    let old = [child("a", json!({"v": "old"})), child("dropped", json!({}))];
    apply_glue(&ns, "app", json!({"children": old})).await;
    ns.wait_ready::<Glue>("app").await;
    operator.proxy().take_writes().await;

    let value = |text: &str| child("b", json!({"v": text}));
    let plain = |pointer, text: &str| with(value(""), pointer, text);
    let nested = (0..50).fold(json!(1), |inner, _| json!([inner]));
    let at_value = "spec.children[1].resource.data.v: ";
    let mistakes = [
        (value("${1 +}"), [at_value, "syntax error at line 1, column 4"]),
        (value("${'open}"), [at_value, "no closing"]),
        (value("${HOME}"), [at_value, "unknown name `HOME`"]),
        (value("${item}"), [at_value, "unknown name `item`"]),
        (value("${shout('a')}"), [at_value, "unknown function `shout`"]),
        (value(&format!("${{{}1{}}}", "[".repeat(200), "]".repeat(200))), [at_value, "nested more than 32"]),
        (value(&format!("${{{}1}}", "1+".repeat(490))), [at_value, "nested more than 32"]),
        (value(&format!("${{{}1}}", "a?1:".repeat(249))), [at_value, "nested more than 32"]),
        (value(&format!("${{{}true}}", "!".repeat(5000))), [at_value, "more than 500 operators"]),
        (value(&format!("${{'{}'}}", "x".repeat(9000))), [at_value, "longer than 8192"]),
        (child("b", json!({"v": nested})), ["spec.children[1].resource.data.v[0][0]", "nested more than 48"]),
        (child("b", json!({"${'key'}": ""})), ["spec.children[1].resource.data: ", "a key cannot"]),
        (value("${b.data.v}"), ["spec.children[1].resource: ", "a cycle: b → b"]),
        (with(value(""), "/after", ["nobody"]), ["spec.children[1].after[0]: ", "no child `nobody`"]),
        (plain("/when", "true"), ["spec.children[1].when: ", "one expression"]),
        (plain("/name", "a"), ["spec.children[1].name: ", "named `a` too"]),
        (plain("/name", "my-child"), ["spec.children[1].name: ", "letters, digits and underscores"]),
        (plain("/resource/kind", "${'Secret'}"), ["spec.children[1].resource.kind: ", "written out"]),
        (plain("/resource/apiVersion", "../v1"), ["spec.children[1].resource.apiVersion: ", "written out"]),
    ];
    for (mistaken, says) in mistakes {
        apply_glue(&ns, "app", json!({"children": [child("a", json!({"v": "new"})), mistaken]})).await;
        assert_says(&ns.wait_condition::<Glue>("app", "Stalled", "True").await, &says);
    }
    let related = json!({"name": "r", "apiVersion": "v1", "kind": "ConfigMap", "resourceName": "${a.data.v}"});
    let children = [with(child("a", json!({})), "/after", ["b"]), value("${r.data.v}")];
    apply_glue(&ns, "app", json!({"related": [related], "children": children})).await;
    assert_says(&ns.wait_condition::<Glue>("app", "Stalled", "True").await, &["a cycle: r → a → b → r"]);
    operator.restart().await;
    let writes = operator.proxy().take_writes().await;
    assert!(writes.iter().all(|write| write.resource == "glues"), "{writes:?}");

    // A mistake that only evaluation finds holds back its own child, and all pruning.
    apply_glue(&ns, "app", json!({"children": [child("a", json!({"v": "new"})), value("${1 / 0}")]})).await;
    assert_says(&ns.wait_condition::<Glue>("app", "Stalled", "True").await, &[at_value, "division by zero"]);
    wait_data(&ns, "a", "v", "new").await;
    assert!(ns.exists::<ConfigMap>("dropped").await);
}
