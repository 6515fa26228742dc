//! Turns a desired object into a body that applies cleanly, and hashes it. Pure.

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Map, Value};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{Installation, stamp::STAMP};
use crate::{cache::OWNER, key::KindId};

/// Kinds whose deletion takes data with it.
pub(super) fn is_kept_by_default(kind: &KindId) -> bool {
    let core =
        kind.group.is_empty() && matches!(&*kind.kind, "PersistentVolumeClaim" | "PersistentVolume" | "Namespace");
    core || kind.is("apiextensions.k8s.io", "CustomResourceDefinition")
}

/// Leaves only what the author meant to declare, so that an edited copy of a live object is a valid desired one too.
/// The result has `metadata`, and none of our own marks.
pub(super) fn normalise(body: &mut Map<String, Value>, kind: &KindId, primary_uid: &str) {
    body.values_mut().for_each(drop_nulls);
    body.retain(|key, value| key != "status" && !value.is_null());
    body.insert("apiVersion".into(), kind.api_version().into());
    body.insert("kind".into(), (*kind.kind).into());
    // The server does not track keys written as `stringData`, so it could never remove one.
    if kind.is("", "Secret")
        && let Some(Value::Object(plain)) = body.remove("stringData")
    {
        let encode = |value: Value| value.as_str().map_or(value.clone(), |text| BASE64_STANDARD.encode(text).into());
        child(body, "data").extend(plain.into_iter().map(|(key, value)| (key, encode(value))));
    }
    child(body, "metadata").retain(|key, value| {
        match (key.as_str(), &mut *value) {
            ("labels", Value::Object(labels)) => _ = labels.remove(Installation::LABEL),
            ("annotations", Value::Object(annotations)) => annotations.retain(|key, _| key != STAMP && key != OWNER),
            ("ownerReferences", Value::Array(owners)) => owners.retain(|owner| owner["uid"] != primary_uid),
            ("name" | "generateName" | "namespace" | "finalizers", _) => {}
            _ => return false,
        }
        !is_blank(value) || value.as_object().is_some_and(|members| !members.is_empty())
    });
}

/// Where [`normalise`] leaves the field at a JSON pointer.
pub(super) fn normalise_pointer(pointer: &str, kind: &KindId) -> String {
    match pointer.strip_prefix("/stringData") {
        Some(rest) if kind.is("", "Secret") => format!("/data{rest}"),
        _ => pointer.into(),
    }
}

/// The object under `key`, made if there is none.
pub(super) fn child<'a>(parent: &'a mut Map<String, Value>, key: &str) -> &'a mut Map<String, Value> {
    let value = parent.entry(key).or_insert(Value::Null);
    loop {
        match value {
            Value::Object(members) => return members,
            _ => *value = Map::new().into(),
        }
    }
}

pub(crate) fn drop_nulls(value: &mut Value) {
    match value {
        Value::Object(members) => members.retain(|_, member| {
            drop_nulls(member);
            !member.is_null()
        }),
        Value::Array(items) => items.iter_mut().for_each(drop_nulls),
        _ => {}
    }
}

/// Whether the server may store this value as nothing at all.
pub(super) fn is_blank(value: &Value) -> bool {
    match value {
        Value::Null | Value::Bool(false) => true,
        Value::Bool(true) => false,
        Value::Number(number) => number.as_i64() == Some(0),
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.is_empty(),
        Value::Object(members) => members.values().all(is_blank),
    }
}

/// A hash that is the same in every process and release, whatever the order of an object's members.
pub(super) fn hash(value: &Value, seed: u64) -> u64 {
    match value {
        Value::String(text) => xxh3_64_with_seed(text.as_bytes(), seed),
        Value::Array(items) => items
            .iter()
            .fold(xxh3_64_with_seed(&(items.len() as u64).to_le_bytes(), !seed), |seed, item| hash(item, seed)),
        Value::Object(members) => {
            let each = members.iter().map(|(key, member)| hash(member, xxh3_64_with_seed(key.as_bytes(), 0)));
            xxh3_64_with_seed(&each.fold(0, u64::wrapping_add).to_le_bytes(), seed.rotate_left(1))
        }
        scalar => xxh3_64_with_seed(scalar.to_string().as_bytes(), !seed),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_what_was_declared_is_sent() {
        let metadata = json!({"name": "a", "uid": "x", "labels": {"on": ""}, "annotations": {STAMP: "x"}, "finalizers": [], "ownerReferences": [{"uid": "p"}]});
        let mut body =
            json!({"metadata": metadata, "stringData": {"a": "b"}, "data": {"a": "old"}, "type": null, "status": {}});
        normalise(body.as_object_mut().unwrap(), &KindId::named("v1", "Secret"), "p");
        assert_eq!(
            body,
            json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "a", "labels": {"on": ""}}, "data": {"a": "Yg=="}})
        );
    }

    #[test]
    fn different_bodies_hash_differently() {
        let bodies = [
            json!({"a": 1, "b": 2}),
            json!({"a": 2, "b": 1}),
            json!({"a": "1", "b": 2}),
            json!({"a": [1, 2]}),
            json!({"a": [2, 1]}),
            json!({"a": [[1], 2]}),
            json!({"a": [[1, 2]]}),
            json!({"a": {}}),
            json!({"a": []}),
        ];
        let hashes: foldhash::HashSet<_> = bodies.iter().map(|body| hash(body, 0)).collect();
        assert_eq!(hashes.len(), bodies.len());
    }
}
