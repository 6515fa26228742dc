//! Reads an object's metadata from its bytes in one go, and rewrites it without what the cache does not keep.

use std::{borrow::Cow, ops::Range, sync::LazyLock};

use memchr::memmem::Finder;

use super::json::{self, Cursor};
use crate::key::{KindId, Name, token};

/// The annotation by which an owned object finds its primary.
pub(crate) const OWNER: &str = "trueup.dev/primary";
/// How every field manager of trueup begins.
pub(crate) const MANAGER_PREFIX: &str = "trueup.dev/";
const LAST_APPLIED: &[u8] = b"kubectl.kubernetes.io/last-applied-configuration";

pub(super) struct Scanned<'a> {
    json: &'a [u8],
    pub(super) name: Name,
    pub(super) uid: &'a str,
    pub(super) version: u64,
    pub(super) version_text: &'a str,
    pub(super) generation: i64,
    pub(super) deleting: bool,
    grace_is_over: bool,
    pub(super) labels: &'a [u8],
    pub(super) finalizers: &'a [u8],
    annotations: &'a [u8],
    managed: &'a [u8],
    /// The members of `metadata` that are copied as they are.
    kept: Vec<Range<usize>>,
    /// What stands between the braces of `metadata`.
    metadata: Range<usize>,
}

fn text(value: &[u8]) -> Option<Cow<'_, str>> {
    if value.contains(&b'\\') {
        serde_json::from_slice(value).ok().map(Cow::Owned)
    } else {
        json::plain(value).map(Cow::from)
    }
}

impl<'a> Scanned<'a> {
    pub(super) fn new(json: &'a [u8]) -> Option<Self> {
        let mut cursor = Cursor::new(json);
        cursor.seek("metadata")?;
        cursor.pass(b'{')?;
        let start = cursor.at;
        let (mut namespace, mut name) = (Cow::from(""), Cow::from(""));
        let (mut uid, mut version_text, mut generation, mut deleting, mut grace_is_over) = ("", "", 0, false, false);
        let [mut labels, mut finalizers, mut annotations, mut managed] = [&[][..]; 4];
        let mut kept = Vec::with_capacity(12);
        while cursor.peek()? != b'}' {
            let member = cursor.at;
            let (key, value) = (cursor.key()?, cursor.value()?);
            match key {
                b"name" => name = text(value)?,
                b"namespace" => namespace = text(value)?,
                b"uid" => uid = json::plain(value)?,
                b"resourceVersion" => version_text = json::plain(value)?,
                b"generation" => generation = serde_json::from_slice(value).unwrap_or(0),
                b"deletionTimestamp" => deleting = value != b"null",
                b"deletionGracePeriodSeconds" => grace_is_over = value == b"0",
                b"labels" => labels = value,
                b"finalizers" => finalizers = value,
                b"annotations" => annotations = value,
                b"managedFields" => managed = value,
                _ => {}
            }
            if !matches!(key, b"annotations" | b"managedFields") {
                kept.push(member..cursor.at);
            }
        }
        let (name, version, metadata) =
            (Name::new(&namespace, &name), version_text.parse().unwrap_or(0), start..cursor.at);
        Some(Self {
            json,
            name,
            uid,
            version,
            version_text,
            generation,
            deleting,
            grace_is_over,
            labels,
            finalizers,
            annotations,
            managed,
            kept,
            metadata,
        })
    }

    /// Whether this answer to a write is the last word on an object that the server then removed.
    pub(super) fn is_gone(&self) -> bool {
        self.deleting && self.grace_is_over && json::items(self.finalizers).next().is_none()
    }

    pub(super) fn label(&self, key: &str) -> Option<&'a str> {
        json::plain(json::at(self.labels, &[key])?)
    }

    /// Whether the object meets a field selector. Selectable fields are named by their paths.
    pub(super) fn has_fields(&self, selector: &str) -> bool {
        selector.split(',').filter_map(|term| term.split_once('=')).all(|(path, wanted)| {
            let (path, equal) = path.strip_suffix('!').map_or((path, true), |path| (path, false));
            let found = json::at(self.json, &path.trim().split('.').collect::<Vec<_>>()).unwrap_or(b"\"\"");
            let wanted = wanted.trim_start_matches('=').trim();
            (text(found).map_or(found == wanted.as_bytes(), |found| found == wanted)) == equal
        })
    }

    pub(super) fn marks(&self) -> u64 {
        token((self.labels, self.annotations, self.finalizers))
    }

    pub(super) fn owner(&self) -> Cow<'a, str> {
        json::at(self.annotations, &[OWNER]).and_then(text).unwrap_or_default()
    }

    /// The object without `managedFields` and kubectl's copy of it, followed by trueup's own `managedFields` entries,
    /// and where those begin.
    pub(super) fn slim(&self, kind: &KindId) -> (Vec<u8>, usize) {
        static OURS: LazyLock<Finder<'static>> = LazyLock::new(|| Finder::new(MANAGER_PREFIX));
        let mut out = Vec::with_capacity(self.json.len() + 64);
        let mut head = &self.json[..self.metadata.start];
        if let Some(rest) = head.strip_prefix(b"{").filter(|rest| rest.starts_with(b"\"metadata\"")) {
            // An item in a list of a built-in kind does not say what it is.
            let slash = if kind.group.is_empty() { "" } else { "/" };
            for part in ["{\"kind\":\"", &kind.kind, "\",\"apiVersion\":\"", &kind.group, slash, &kind.version, "\","] {
                out.extend_from_slice(part.as_bytes());
            }
            head = rest;
        }
        out.extend_from_slice(head);
        for member in &self.kept {
            append(&mut out, &[&self.json[member.clone()]]);
        }
        let mut annotations = json::members(self.annotations).filter(|(key, _)| *key != LAST_APPLIED).peekable();
        if annotations.peek().is_some() {
            append(&mut out, &[b"\"annotations\":{"]);
            annotations.for_each(|(key, value)| append(&mut out, &[b"\"", key, b"\":", value]));
            out.push(b'}');
        }
        out.extend_from_slice(&self.json[self.metadata.end..]);
        let split = out.len();
        if OURS.find(self.managed).is_some() {
            out.push(b'[');
            let is = |entry: &[u8], key, start| {
                json::at(entry, &[key]).and_then(json::plain).is_some_and(|text| text.starts_with(start))
            };
            for entry in json::items(self.managed)
                .filter(|entry| is(entry, "manager", MANAGER_PREFIX) && is(entry, "operation", "Apply"))
            {
                append(&mut out, &[entry]);
            }
            out.push(b']');
        }
        (out, split)
    }
}

/// Adds a member or an item to what `out` has open.
fn append(out: &mut Vec<u8>, parts: &[&[u8]]) {
    if !matches!(out.last(), Some(b'{' | b'[')) {
        out.push(b',');
    }
    parts.iter().for_each(|part| out.extend_from_slice(part));
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn only_our_own_managed_fields_are_kept() {
        let ours = json!({"manager": "trueup.dev/pages", "operation": "Apply", "fieldsV1": {}});
        let metadata = json!({
            "name": "a", "namespace": "shop", "resourceVersion": "12",
            "annotations": {"kubectl.kubernetes.io/last-applied-configuration": "canary", OWNER: "pages/shop/a"},
            "managedFields": [{"manager": "kubectl", "operation": "Apply"}, ours],
        });
        let bytes = json!({"metadata": metadata, "type": "Opaque"}).to_string();
        let scanned = Scanned::new(bytes.as_bytes()).unwrap();
        assert_eq!((scanned.name.as_str(), scanned.version, &*scanned.owner()), ("shop/a", 12, "pages/shop/a"));
        assert!(scanned.has_fields("type=Opaque,metadata.name!=b") && !scanned.has_fields("type==tls"));

        let (slim, split) = scanned.slim(&KindId::named("v1", "Secret"));
        let metadata =
            json!({"name": "a", "namespace": "shop", "resourceVersion": "12", "annotations": {OWNER: "pages/shop/a"}});
        let expected = json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "type": "Opaque"});
        assert_eq!(serde_json::from_slice::<Value>(&slim[..split]).unwrap(), expected);
        assert_eq!(serde_json::from_slice::<Value>(&slim[split..]).unwrap(), json!([ours]));
    }
}
