//! What the SDK relies on the API server to do, so that a Kubernetes release that changes it is noticed.

use crate::stage::*;

/// The requests about one resource in a fresh namespace, with nothing between the test and the server.
struct Rest {
    ns: TestNamespace,
    path: String,
    head: Value,
}

impl Rest {
    async fn of(api_version: &str, kind: &str) -> Self {
        let (ns, root) = (PLANE.namespace().await, if api_version == "v1" { "api" } else { "apis" });
        let path = format!("/{root}/{api_version}/namespaces/{}/{}s", ns.name(), kind.to_lowercase());
        Self { ns, path, head: json!({"apiVersion": api_version, "kind": kind}) }
    }

    async fn send(&self, method: &str, tail: &str, content: &str, body: String) -> (u16, Value) {
        let (code, text) = raw(&self.ns, method, &format!("{}{tail}", self.path), content, body).await;
        (code, serde_json::from_str(&text).unwrap())
    }

    async fn get(&self, tail: &str) -> Value {
        self.send("GET", tail, "application/json", String::new()).await.1
    }

    /// `target` is a name, or a name and a subresource.
    async fn apply(&self, target: &str, mut body: Value) -> (u16, Value) {
        json_patch::merge(&mut body, &self.head);
        body["metadata"]["name"] = target.split('/').next().into();
        let tail = format!("/{target}?fieldManager=ours&force=true");
        self.send("PATCH", &tail, "application/apply-patch+yaml", body.to_string()).await
    }

    async fn merge(&self, target: &str, patch: Value) -> (u16, Value) {
        self.send("PATCH", &format!("/{target}"), "application/merge-patch+json", patch.to_string()).await
    }

    async fn delete(&self, name: &str, preconditions: Value) -> (u16, Value) {
        self.send(
            "DELETE",
            &format!("/{name}"),
            "application/json",
            json!({"preconditions": preconditions}).to_string(),
        )
        .await
    }

    /// The events of a watch that lasts a second at most.
    async fn watch(&self, query: &str) -> Vec<Value> {
        let path = format!("{}?watch=true&timeoutSeconds=1&{query}", self.path);
        let (code, text) = raw(&self.ns, "GET", &path, "application/json", String::new()).await;
        assert_eq!(code, 200, "{text}");
        text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}

const STALE: &str = "00000000-0000-0000-0000-000000000000";

fn version(object: &Value) -> u64 {
    object["metadata"]["resourceVersion"].as_str().unwrap().parse().unwrap()
}

#[tokio::test]
async fn preconditions_make_an_apply_create_only_or_update_only() {
    for rest in [Rest::of("v1", "ConfigMap").await, Rest::of("example.com/v1", "Widget").await] {
        let body = |metadata: Value| match rest.head["kind"] == "Widget" {
            true => json!({"metadata": metadata, "spec": {}}),
            false => json!({"metadata": metadata}),
        };
        for (name, metadata, if_absent, if_present) in [
            ("plain", json!({}), 201, 200),
            ("version", json!({"resourceVersion": "1"}), 201, 409),
            ("uid", json!({"uid": STALE}), 409, 422),
        ] {
            assert_eq!(rest.apply(name, body(metadata.clone())).await.0, if_absent, "{name}");
            let (code, answer) = rest.apply("plain", body(metadata)).await;
            assert_eq!(code, if_present, "{name}");
            assert_eq!(code == 422, answer["details"]["causes"][0]["field"] == "metadata.uid");
        }
        assert_eq!(rest.delete("plain", json!({"uid": STALE})).await.0, 409);
        assert_eq!(rest.delete("plain", json!({"resourceVersion": "1"})).await.0, 409);
    }
}

#[tokio::test]
async fn only_a_version_keeps_a_status_off_a_successor_and_an_unknown_field_is_a_500() {
    let rest = Rest::of("example.com/v1", "Widget").await;
    let status = |metadata: Value| json!({"metadata": metadata, "status": {"text": "stale"}});
    assert_eq!(rest.apply("w/status", status(json!({"uid": STALE}))).await.0, 404);
    rest.apply("w", json!({"spec": {}})).await;
    assert_eq!(rest.merge("w/status", status(json!({"uid": STALE, "resourceVersion": "1"}))).await.0, 409);
    assert_eq!(rest.apply("w/status", status(json!({"uid": STALE}))).await.0, 200);

    let (code, answer) = rest.apply("w", json!({"spec": {"unknown": 1}})).await;
    assert_eq!(code, 500);
    assert!(answer["message"].as_str().unwrap().contains("failed to create typed patch object"));
}

#[tokio::test]
async fn a_repeated_apply_changes_nothing_and_anothers_edit_shrinks_our_entry() {
    let rest = Rest::of("v1", "ConfigMap").await;
    let body = json!({"data": {"a": "1", "b": "2"}});
    let first = rest.apply("m", body.clone()).await.1;
    assert_eq!(rest.apply("m", body).await.1, first);

    let edited = rest.merge("m", json!({"data": {"b": "3"}})).await.1;
    let ours = edited["metadata"]["managedFields"].as_array().unwrap().iter().find(|entry| entry["manager"] == "ours");
    assert_eq!(ours.unwrap()["fieldsV1"], json!({"f:data": {"f:a": {}}}));
}

#[tokio::test]
async fn the_answer_to_a_removal_is_no_live_object() {
    let rest = Rest::of("v1", "ConfigMap").await;
    rest.apply("plain", json!({})).await;
    let answer = rest.delete("plain", json!({})).await.1;
    assert_eq!((&answer["kind"], &answer["metadata"]), (&json!("Status"), &json!({})));
    assert_eq!(
        rest.get("/plain").await["details"]["name"],
        "plain",
        "a missing object is named, a missing kind is not"
    );

    rest.apply("held", json!({"metadata": {"finalizers": ["example.com/hold"]}})).await;
    let held = rest.delete("held", json!({})).await.1;
    let (code, last) = rest.merge("held", json!({"metadata": {"finalizers": []}})).await;
    assert_eq!((code, version(&last)), (200, version(&held)));
    assert_eq!(
        (&last["metadata"]["deletionGracePeriodSeconds"], last["metadata"].get("finalizers")),
        (&json!(0), None)
    );

    let path = "/apis/nowhere.example.com/v1/monitors";
    let (code, text) = raw(&rest.ns, "GET", path, "application/json", String::new()).await;
    assert_eq!((code, text.trim()), (404, "404 page not found"));
}

#[tokio::test]
async fn lists_are_paged_and_watches_report_errors_in_the_stream_or_not_at_all() {
    let rest = Rest::of("v1", "ConfigMap").await;
    for name in ["a", "b"] {
        rest.apply(name, json!({"metadata": {"labels": {"chosen": "yes"}}})).await;
    }
    let page = rest.get("?limit=1").await;
    assert!(page["metadata"]["continue"].is_string());
    assert_eq!((page["items"].as_array().unwrap().len(), page["items"][0].get("kind")), (1, None));

    let expired = Rest::of("example.com/v1", "Widget").await.watch("resourceVersion=1").await;
    assert_eq!((expired.len(), &expired[0]["type"], &expired[0]["object"]["code"]), (1, &json!("ERROR"), &json!(410)));

    // A watch from a version that the server has not reached is what an etcd restore leaves behind.
    let unlabelled = rest.merge("a", json!({"metadata": {"labels": null}})).await.1;
    let (past, future) = (version(&page), version(&page) + 1_000_000);
    let [past, future] = [past, future].map(|version| format!("labelSelector=chosen&resourceVersion={version}"));
    let (events, silence) = tokio::join!(rest.watch(&past), rest.watch(&future));
    assert!(silence.is_empty(), "{silence:?}");
    let (kind, object) = (&events[0]["type"], &events[0]["object"]);
    assert_eq!((kind, &object["metadata"]["labels"]["chosen"]), (&json!("DELETED"), &json!("yes")));
    assert_eq!(version(object), version(&unlabelled));
}
