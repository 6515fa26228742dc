//! An object of any kind, as plain JSON. Unlike `DynamicObject` it can have a status, and passes a template's metadata
//! to the server as it is, mistakes included.

use std::borrow::Cow;

use kube::{
    Resource,
    core::{ApiResource, DynamicResourceScope, ObjectMeta, object::HasStatus},
};
use serde::{Deserialize, Serialize, Serializer};
use serde_json::Value;

#[derive(Deserialize)]
#[serde(from = "Value")]
pub(crate) struct Untyped {
    pub(crate) json: Value,
    /// Only what identifies the object.
    identity: ObjectMeta,
    status: Option<Value>,
}

impl From<Value> for Untyped {
    fn from(mut json: Value) -> Self {
        // The cache keeps only a part of them, which would mislead an expression.
        json.get_mut("metadata").and_then(Value::as_object_mut).map(|metadata| metadata.remove("managedFields"));
        let [name, namespace, uid] =
            ["name", "namespace", "uid"].map(|key| Some(json["metadata"][key].as_str()?.into()));
        let identity = ObjectMeta { name, namespace, uid, ..ObjectMeta::default() };
        Self { identity, status: json.get("status").cloned(), json }
    }
}

impl Serialize for Untyped {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.json.serialize(serializer)
    }
}

impl Resource for Untyped {
    type DynamicType = ApiResource;
    type Scope = DynamicResourceScope;

    fn kind(resource: &ApiResource) -> Cow<'_, str> {
        resource.kind.as_str().into()
    }

    fn group(resource: &ApiResource) -> Cow<'_, str> {
        resource.group.as_str().into()
    }

    fn version(resource: &ApiResource) -> Cow<'_, str> {
        resource.version.as_str().into()
    }

    fn plural(resource: &ApiResource) -> Cow<'_, str> {
        resource.plural.as_str().into()
    }

    fn meta(&self) -> &ObjectMeta {
        &self.identity
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.identity
    }
}

impl HasStatus for Untyped {
    type Status = Value;

    fn status(&self) -> Option<&Value> {
        self.status.as_ref()
    }

    fn status_mut(&mut self) -> &mut Option<Value> {
        &mut self.status
    }
}
