//! The part of a cluster that one run of a sweep can have affected, as text that compares across runs.

use std::collections::BTreeSet;

use anyhow::Result;
use kube::Client;
use serde_json::{Value, json};

use super::{Normaliser, normalise};
use crate::{Request, TestNamespace};

/// An API prefix and a plural name, such as `/apis/apps/v1` and `deployments`.
type Collection = (String, String);

pub(super) struct State {
    collections: BTreeSet<Collection>,
    /// Normalised objects as YAML, in sorted order.
    documents: Vec<String>,
}

impl PartialEq for State {
    fn eq(&self, other: &Self) -> bool {
        self.documents == other.documents
    }
}

impl State {
    /// Reads what `requests` touched. With a state `like` to compare with, reads the same kinds as it did, and any
    /// others that were written.
    pub(super) async fn read(
        namespace: &TestNamespace,
        requests: &[Request],
        like: Option<&Self>,
        normalisers: &[Normaliser<'_>],
        outside: Vec<Value>,
    ) -> Result<Self> {
        let (home, client) = (namespace.name(), namespace.client());
        let mut collections = like.map(|state| state.collections.clone()).unwrap_or_default();
        let (mut elsewhere, mut namespaces) = (BTreeSet::new(), BTreeSet::new());
        for request in requests.iter().filter(|r| !(r.resource.is_empty() || r.is_event() || r.is_lease())) {
            let Request { group, version, resource, .. } = request;
            let api = if group.is_empty() { format!("/api/{version}") } else { format!("/apis/{group}/{version}") };
            match (request.namespace.as_deref(), &request.name) {
                (other, Some(name)) if request.is_write() && other != Some(home) => {
                    let scope = other.map(|other| format!("/namespaces/{other}")).unwrap_or_default();
                    elsewhere.insert(format!("{api}{scope}/{resource}/{name}"));
                    namespaces.extend(other);
                }
                _ if request.is_write() || like.is_none() => _ = collections.insert((api, resource.clone())),
                _ => {}
            }
        }

        let mut objects = Vec::new();
        for (api, resource) in &collections {
            let Some(list) = get(&client, &format!("{api}/namespaces/{home}/{resource}")).await? else { continue };
            let kind = list["kind"].as_str().and_then(|kind| kind.strip_suffix("List"));
            for mut item in list["items"].as_array().cloned().unwrap_or_default() {
                // The items of built-in kinds come without these.
                if item["kind"].is_null() {
                    (item["apiVersion"], item["kind"]) = (list["apiVersion"].clone(), json!(kind));
                }
                objects.push(item);
            }
        }
        for path in elsewhere {
            objects.extend(get(&client, &path).await?);
        }

        let mut values: Vec<_> = outside.into_iter().map(|state| json!({"outside Kubernetes": state})).collect();
        for mut object in objects.into_iter().filter_map(normalise::object) {
            for edit in normalisers {
                if !object.is_null() {
                    edit(&mut object);
                }
            }
            values.push(object);
        }
        let mut documents = Vec::new();
        for value in values.iter().filter(|value| !value.is_null()) {
            documents.push(serde_saphyr::to_string(&normalise::text(value, home, &namespaces))?);
        }
        documents.sort();
        Ok(Self { collections, documents })
    }

    /// A unified diff of the objects that differ, each shown whole so that it can be recognised.
    pub(super) fn diff(&self, other: &Self) -> String {
        let (mut ours, mut theirs) = (Vec::new(), other.documents.clone());
        for document in &self.documents {
            match theirs.iter().position(|same| same == document) {
                Some(index) => _ = theirs.remove(index),
                None => ours.push(document.clone()),
            }
        }
        let (ours, theirs) = (ours.join("---\n"), theirs.join("---\n"));
        similar::TextDiff::from_lines(&ours, &theirs).unified_diff().context_radius(200).to_string()
    }
}

/// `None` for what is absent, which includes a cluster-scoped kind inside a namespace, or cannot be listed.
async fn get(client: &Client, path: &str) -> Result<Option<Value>> {
    match client.request(http::Request::get(path).body(Vec::new())?).await {
        Err(kube::Error::Api(status)) if matches!(status.code, 404 | 405) => Ok(None),
        found => Ok(Some(found?)),
    }
}
