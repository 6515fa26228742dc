//! Removes from an object whatever differs between two correct runs of one scenario.

use std::{collections::BTreeSet, net::Ipv4Addr};

use base64::{Engine, prelude::BASE64_STANDARD};
use k8s_openapi::jiff::Timestamp;
use serde_json::{Map, Value, json};

/// Their values depend on how many writes it took, or are allocated at random.
const VOLATILE_FIELDS: [&str; 6] =
    ["resourceVersion", "generation", "observedGeneration", "managedFields", "nodePort", "healthCheckNodePort"];

const SDK_PREFIX: &str = "trueup.dev/";
const PRIMARY: &str = "trueup.dev/primary";
const UID_SHAPE: &[u8] = b"xxxxxxxx-xxxx-xxxx-xxxx-xxxxxxxxxxxx";
const INSTALLATION_SHAPE: &[u8] = b"-xxxxxxxxxxxx";

/// Normalises an object's structure. `None` if it is not to be compared, as when a built-in controller made it.
pub(super) fn object(mut object: Value) -> Option<Value> {
    let is_workload = |api: &Value| matches!(api.as_str(), Some("apps/v1" | "batch/v1" | "policy/v1"));
    let metadata = object.get_mut("metadata")?.as_object_mut()?;
    let mut managers = metadata.get("managedFields").and_then(Value::as_array).into_iter().flatten();
    let is_built_in = |entry: &Value| entry["manager"] == "kube-controller-manager" && entry["subresource"].is_null();
    let by_built_in = managers.any(|entry| {
        let fields = &entry["fieldsV1"];
        is_built_in(entry) && (fields["f:metadata"]["f:ownerReferences"].is_object() || fields["f:subsets"].is_object())
    });
    if by_built_in {
        return None;
    }
    if let Some(prefix) = metadata.get("generateName").and_then(Value::as_str) {
        metadata.insert("name".into(), format!("{prefix}<generated>").into());
    }
    for finalizer in metadata.get_mut("finalizers").and_then(Value::as_array_mut).into_iter().flatten() {
        if let Some(ours) = finalizer.as_str().filter(|name| name.starts_with(SDK_PREFIX)) {
            *finalizer = blank(ours, INSTALLATION_SHAPE, "-<installation>").into();
        }
    }
    if object["metadata"]["labels"]["trueup.dev/ledger"].is_string() {
        // The ledger is the SDK's own affair. Of a primary's record, full of generated keys, only its existence counts.
        let primary = object["metadata"]["annotations"].get(PRIMARY)?;
        return Some(json!({"record of external resources": primary}));
    }
    if is_workload(&object["apiVersion"]) {
        object.as_object_mut()?.remove("status");
    }
    if object["kind"] == "Secret" {
        for value in object.get_mut("data").and_then(Value::as_object_mut).into_iter().flat_map(Map::values_mut) {
            let bytes = value.as_str().and_then(|encoded| BASE64_STANDARD.decode(encoded).ok());
            if let Some(text) = bytes.and_then(|bytes| String::from_utf8(bytes).ok()) {
                *value = text.into();
            }
        }
    }
    Some(object)
}

/// Normalises every key and string in a value, and drops volatile fields.
pub(super) fn text(value: &Value, home: &str, other_namespaces: &BTreeSet<&str>) -> Value {
    let string = |text: &str| {
        if text.parse::<Timestamp>().is_ok() {
            return "<time>".to_owned();
        }
        if text.parse::<Ipv4Addr>().is_ok_and(|address| address.octets()[0] == 10) {
            return "<address>".to_owned();
        }
        let text = blank(text, UID_SHAPE, "<uid>").replace(home, "<namespace>");
        other_namespaces.iter().fold(text, |text, other| text.replace(other, "<other namespace>"))
    };
    match value {
        Value::String(text) => string(text).into(),
        Value::Array(items) => items.iter().map(|item| text(item, home, other_namespaces)).collect(),
        Value::Object(fields) => (fields.iter())
            .filter(|(key, _)| !VOLATILE_FIELDS.contains(&key.as_str()))
            .map(|(key, field)| {
                (string(key), if is_derived(key) { "<set>".into() } else { text(field, home, other_namespaces) })
            })
            .collect(),
        other => other.clone(),
    }
}

/// Whether an annotation or a label holds a hash of UIDs and names, or a count of roll-outs.
fn is_derived(key: &str) -> bool {
    (key.starts_with(SDK_PREFIX) && key != PRIMARY) || key == "deployment.kubernetes.io/revision"
}

/// Replaces each stretch of `text` that has a shape, in which `x` stands for a hexadecimal digit.
fn blank(text: &str, shape: &[u8], with: &str) -> String {
    let fits = |(&byte, &shape): (&u8, &u8)| if shape == b'-' { byte == b'-' } else { byte.is_ascii_hexdigit() };
    let (mut rest, mut plain) = (text, String::new());
    while let Some(start) = rest.as_bytes().windows(shape.len()).position(|w| w.iter().zip(shape).all(fits)) {
        plain.extend([&rest[..start], with]);
        rest = &rest[start + shape.len()..];
    }
    plain + rest
}

#[cfg(test)]
mod tests {
    use super::*;

    fn secret(namespace: &str, uid: &str, time: &str, user: &str) -> Value {
        let secret = json!({
            "apiVersion": "v1", "kind": "Secret",
            "metadata": {
                "name": format!("login-{namespace}"), "generateName": "login-", "namespace": namespace, "uid": uid,
                "finalizers": [format!("trueup.dev/logins-{}.dependents", &uid[24..])],
                "resourceVersion": uid, "creationTimestamp": time, "annotations": {"trueup.dev/hash": &uid[..8]},
            },
            "data": {"url": BASE64_STANDARD.encode(format!("{user}@é{namespace}/{uid}"))},
        });
        text(&object(secret).unwrap(), namespace, &BTreeSet::new())
    }

    #[test]
    fn only_what_two_runs_share_is_kept() {
        let first = secret("testa", "0f8fad5b-d9cb-469f-a165-70867728950e", "2027-01-01T00:00:00Z", "ann");
        let second = |user| secret("testb", "7c9e6679-7425-40de-944b-e07fc1f90ae7", "2027-01-02T00:00:00Z", user);
        assert_eq!(first["data"]["url"], "ann@é<namespace>/<uid>");
        assert_eq!(first, second("ann"));
        assert_ne!(first, second("bob"));
    }
}
