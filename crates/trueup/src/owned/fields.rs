//! Reads the field sets of `managedFields`, to tell without knowing the kind whether what we own has changed. Pure.

use serde_json::{Map, Value};

use super::body::is_blank;
use crate::cache::{Text, json};

/// A tree whose keys are `f:NAME` for a member, `k:{…}` or `v:…` for a list item, and `.` for the node itself.
/// A leaf owns its whole value.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Fields(pub(super) Value);

/// A manager's entry among an object's `managedFields`.
pub(super) fn entry_of<'a>(text: &'a Text, manager: &str) -> Option<&'a [u8]> {
    let is_main = |entry: &&[u8]| json::at(entry, &["subresource"]).is_none();
    text.managed().filter(|entry| json::at(entry, &["manager"]).and_then(json::plain) == Some(manager)).find(is_main)
}

impl Fields {
    pub(super) fn of(text: &Text, manager: &str) -> Self {
        Self(entry_of(text, manager).and_then(|entry| json::decode(entry, &["fieldsV1"])).unwrap_or_default())
    }

    /// The values of `live` that these fields own.
    pub(super) fn project(&self, live: &Value) -> Value {
        if is_leaf(&self.0) { Map::new().into() } else { project(&self.0, live) }
    }

    /// Gives up the field at a JSON pointer into `live`. Returns whether it was owned.
    pub(super) fn release(&mut self, pointer: &str, live: &Value) -> bool {
        release(&mut self.0, &steps(pointer), live)
    }

    /// Whether any of these fields, outside `metadata`, is one that `body` sets.
    pub(super) fn overlap(&self, body: &Value) -> bool {
        let mut shared = self.project(body);
        shared.as_object_mut().map(|shared| shared.remove("metadata"));
        !is_blank(&shared)
    }

    pub(super) fn absorb(&mut self, other: &Self) {
        json_patch::merge(&mut self.0, &other.0);
    }
}

pub(super) fn steps(pointer: &str) -> Vec<String> {
    pointer.split('/').skip(1).map(|step| step.replace("~1", "/").replace("~0", "~")).collect()
}

fn is_leaf(fields: &Value) -> bool {
    fields.as_object().is_none_or(Map::is_empty)
}

fn member<'a>(fields: &'a Value, key: &str) -> Option<&'a Value> {
    fields.get(["f:", key].concat())
}

/// The owned items of a list: each one's key, what identifies it, and its fields.
fn owned_items(fields: &Value) -> Vec<(&String, Value, &Value)> {
    fields.as_object().into_iter().flatten().filter_map(|(key, fields)| Some((key, identity(key)?, fields))).collect()
}

/// What identifies the list item that a key stands for.
pub(super) fn identity(key: &str) -> Option<Value> {
    serde_json::from_str(key.strip_prefix("k:").or(key.strip_prefix("v:"))?).ok()
}

/// A key can hold a default that a desired item leaves out, such as a port's protocol.
pub(super) fn identifies(identity: &Value, item: &Value) -> bool {
    match identity {
        Value::Object(keys) => keys.iter().all(|(key, value)| item.get(key).is_none_or(|own| own == value)),
        _ => identity == item,
    }
}

fn project(fields: &Value, live: &Value) -> Value {
    match live {
        _ if is_leaf(fields) => live.clone(),
        Value::Object(members) => members
            .iter()
            .filter_map(|(key, value)| Some((key.clone(), project(member(fields, key)?, value))))
            .collect(),
        Value::Array(items) => {
            let owned = owned_items(fields);
            let part = |item| {
                owned
                    .iter()
                    .find(|(_, identity, _)| identifies(identity, item))
                    .map(|(.., fields)| project(fields, item))
            };
            items.iter().filter_map(part).collect()
        }
        _ => live.clone(),
    }
}

/// The path of the first field that `wanted` sets and `live` has otherwise.
pub(super) fn difference(wanted: &Value, live: &Value) -> Option<String> {
    match (wanted, live) {
        (Value::Object(members), _) => {
            members.iter().find_map(|(key, wanted)| Some(format!(".{key}{}", difference(wanted, &live[key])?)))
        }
        (Value::Array(items), Value::Array(others)) if items.len() == others.len() => items
            .iter()
            .zip(others)
            .enumerate()
            .find_map(|(at, (wanted, live))| Some(format!("[{at}]{}", difference(wanted, live)?))),
        _ => (wanted != live && !(is_blank(wanted) && live.is_null())).then(String::new),
    }
}

fn release(fields: &mut Value, steps: &[String], live: &Value) -> bool {
    let Some((step, rest)) = steps.split_first() else { return false };
    let (key, live) = match live.as_array().zip(step.parse::<usize>().ok()).and_then(|(items, at)| items.get(at)) {
        Some(item) => (
            owned_items(fields)
                .iter()
                .find(|(_, identity, _)| identifies(identity, item))
                .map(|(key, ..)| (*key).clone()),
            item,
        ),
        None => (Some(format!("f:{step}")), &live[step]),
    };
    let (Some(key), Some(members)) = (key, fields.as_object_mut()) else { return false };
    let Some(inner) = members.get_mut(&key) else { return false };
    if !rest.is_empty() && is_leaf(inner) {
        return true;
    }
    let owned = rest.is_empty() || release(inner, rest, live);
    if rest.is_empty() || is_leaf(inner) {
        members.remove(&key);
    }
    owned
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn cover(fields: &Fields, body: &Value, live: &Value) -> bool {
        crate::owned::cover::is_covered(body, fields.0.to_string().as_bytes(), live.to_string().as_bytes())
    }

    fn applied() -> (Fields, Value, Value) {
        let port = json!({".": {}, "f:port": {}});
        let spec = json!({"f:replicas": {}, "f:selector": {}, "f:ports": {r#"k:{"port":80,"protocol":"TCP"}"#: port}});
        let body = json!({"spec": {"replicas": 2, "selector": {"app": "a"}, "ports": [{"port": 80}], "env": []}});
        let ports = json!([{"port": 80, "protocol": "TCP"}, {"port": 81, "protocol": "TCP"}]);
        (
            Fields(json!({"f:spec": spec})),
            body,
            json!({"spec": {"replicas": 2, "selector": {"app": "a"}, "ports": ports, "ip": "x"}}),
        )
    }

    #[test]
    fn defaults_and_others_items_are_no_drift() {
        let (fields, body, live) = applied();
        assert!(cover(&fields, &body, &live));
        assert_eq!(
            fields.project(&live),
            json!({"spec": {"replicas": 2, "selector": {"app": "a"}, "ports": [{"port": 80}]}})
        );
    }

    #[test]
    fn a_field_that_was_taken_is_no_longer_covered() {
        for pointer in ["/spec/replicas", "/spec/ports/0", "/spec/ports/0/port", "/spec/selector"] {
            let (mut fields, body, live) = applied();
            assert!(fields.release(pointer, &live) && !fields.release(pointer, &live), "{pointer}");
            assert!(!cover(&fields, &body, &live), "{pointer}");
        }
    }

    #[test]
    fn a_difference_is_named_by_its_path() {
        let (_, body, mut live) = applied();
        live["spec"]["ports"] = json!([{"port": 8080}]);
        assert_eq!(difference(&body, &live).as_deref(), Some(".spec.ports[0].port"));
    }
}
