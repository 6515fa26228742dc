//! Objects given as YAML or JSON, whose kinds are looked up on the server when they are applied.

use std::fmt;

use anyhow::{Context, Result, anyhow, bail};
use kube::{
    Api, Client, ResourceExt,
    api::{DynamicObject, Patch, PatchParams},
    core::GroupVersionKind,
    discovery::{self, Scope},
};
use serde_json::Value;

/// The field manager of everything that the kit applies.
pub(crate) const FIELD_MANAGER: &str = "trueup-test";

/// One object of any kind, with an `apiVersion`, a `kind` and a name. It displays as `Kind name`.
#[derive(Clone, Debug)]
pub struct Manifest {
    kind: GroupVersionKind,
    object: DynamicObject,
}

impl Manifest {
    /// Reads every document of a YAML stream, skipping empty ones.
    pub fn from_yaml(yaml: &str) -> Result<Vec<Self>> {
        let documents: Vec<Value> = serde_saphyr::from_multiple(yaml)?;
        (1..)
            .zip(documents.into_iter().filter(|document| !document.is_null()))
            .map(|(number, document)| Self::from_json(document).with_context(|| format!("object {number}")))
            .collect()
    }

    /// Reads one object.
    pub fn from_json(json: Value) -> Result<Self> {
        let object: DynamicObject = serde_json::from_value(json).context("it is not a Kubernetes object")?;
        let kind = object.types.as_ref().context("it needs both `apiVersion` and `kind`")?.try_into()?;
        if object.metadata.name.is_none() {
            bail!("it needs `metadata.name`");
        }
        Ok(Self { kind, object })
    }

    /// The object as it was given.
    pub fn object(&self) -> &DynamicObject {
        &self.object
    }

    /// The collection that holds it: in its own namespace, or else the client's default one.
    pub async fn api(&self, client: &Client) -> Result<Api<DynamicObject>> {
        let (resource, capabilities) = discovery::pinned_kind(client, &self.kind).await.map_err(|error| {
            let (version, kind) = (self.kind.api_version(), &self.kind.kind);
            anyhow!("could not find the kind {kind} in {version} (is its CRD installed?): {}", explain(&error))
        })?;
        let namespace = self.object.metadata.namespace.as_deref().unwrap_or(client.default_namespace());
        Ok(match capabilities.scope {
            Scope::Cluster => Api::all_with(client.clone(), &resource),
            Scope::Namespaced => Api::namespaced_with(client.clone(), namespace, &resource),
        })
    }

    /// Sends a forced server-side apply, and returns the stored object.
    pub async fn apply(&self, client: &Client) -> Result<DynamicObject> {
        let params = PatchParams::apply(FIELD_MANAGER).force();
        let applied =
            self.api(client).await?.patch(&self.object.name_any(), &params, &Patch::Apply(&self.object)).await;
        applied.map_err(|error| anyhow!("could not apply {self}: {}", explain(&error)))
    }
}

impl fmt::Display for Manifest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.kind.kind, self.object.name_any())
    }
}

/// The server's own words, without the dump of the `Status` that `kube` appends.
pub(crate) fn explain(error: &kube::Error) -> String {
    match error {
        kube::Error::Api(status) => format!("{} (HTTP {})", status.message.trim(), status.code),
        other => other.to_string(),
    }
}

/// An object's condition of one type, such as `Ready`, unless it is left over from an earlier generation.
pub fn condition<'a>(object: &'a DynamicObject, kind: &str) -> Option<&'a Value> {
    let status = &object.data["status"];
    let found = status["conditions"].as_array()?.iter().find(|condition| condition["type"] == kind)?;
    let observed = found["observedGeneration"].as_i64().or(status["observedGeneration"].as_i64());
    observed.is_none_or(|observed| Some(observed) >= object.metadata.generation).then_some(found)
}
