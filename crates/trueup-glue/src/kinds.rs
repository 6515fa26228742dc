//! `Glue` and `GlueOperator`, as users write them. The comments on fields are what `kubectl explain` shows.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::CustomResource;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// A set of objects, kept as declared with the rights of a ServiceAccount.
#[derive(CustomResource, Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[kube(group = "glue.trueup.dev", version = "v1alpha1", kind = "Glue", namespaced, status = "Status")]
#[kube(printcolumn = r#"{"name":"Ready","type":"string","jsonPath":".status.conditions[?(@.type=='Ready')].status"}"#)]
#[kube(printcolumn = r#"{"name":"Why","type":"string","jsonPath":".status.conditions[?(@.type=='Ready')].message"}"#)]
#[serde(rename_all = "camelCase")]
pub struct GlueSpec {
    /// The ServiceAccount in this namespace whose rights bound every read and write.
    #[schemars(length(max = 253), regex(pattern = r"^[a-z0-9-]+(\.[a-z0-9-]+)*$"))]
    pub service_account_name: String,
    /// Objects that expressions read.
    #[serde(default)]
    pub related: Vec<Related>,
    /// Objects that are created, kept as declared, and pruned.
    #[serde(default)]
    pub children: Vec<Child>,
}

/// An operator: a set of objects for every parent of one kind.
#[derive(CustomResource, Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[kube(group = "glue.trueup.dev", version = "v1alpha1", kind = "GlueOperator", status = "Status")]
#[kube(printcolumn = r#"{"name":"Parent","type":"string","jsonPath":".spec.parent.kind"}"#)]
#[kube(printcolumn = r#"{"name":"Ready","type":"string","jsonPath":".status.conditions[?(@.type=='Ready')].status"}"#)]
#[kube(printcolumn = r#"{"name":"Why","type":"string","jsonPath":".status.conditions[?(@.type=='Ready')].message"}"#)]
#[serde(rename_all = "camelCase")]
pub struct GlueOperatorSpec {
    pub parent: Parent,
    /// Where children and related objects may be, besides the parent's namespace. `*` is anywhere.
    #[serde(default)]
    pub allowed_namespaces: Vec<String>,
    /// Objects that expressions read.
    #[serde(default)]
    pub related: Vec<Related>,
    /// Objects that are created for each parent, kept as declared, and pruned.
    #[serde(default)]
    pub children: Vec<Child>,
    /// A template for fields of the parent's status.
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    #[schemars(schema_with = "any_object")]
    pub parent_status: Map<String, Value>,
}

/// The objects that get children.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
// After a change of kind, nothing would know where the old parents' finalizers are.
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "self.apiVersion == oldSelf.apiVersion && self.kind == oldSelf.kind",
    "message": "apiVersion and kind cannot change: delete the GlueOperator, which keeps all children, and create it again",
}]))]
pub struct Parent {
    #[schemars(length(max = 317))]
    pub api_version: String,
    #[schemars(length(max = 63))]
    pub kind: String,
    /// Only the objects that match, in kubectl's syntax. Default: all.
    #[serde(default)]
    pub label_selector: String,
    /// Whether to keep Ready, Reconciling, Stalled and observedGeneration in the parent's status. Default: Events.
    #[serde(default)]
    pub conditions: bool,
}

/// One object by `resourceName`, or a list of them by `selector`.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Related {
    /// What expressions call it.
    pub name: String,
    pub api_version: String,
    pub kind: String,
    /// Default: that of the Glue or the parent.
    pub namespace: Option<String>,
    pub resource_name: Option<String>,
    /// A label selector, with `matchLabels` and `matchExpressions`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "any_object")]
    pub selector: Option<Value>,
    /// Whether a missing object is an empty map. Default: what refers to it waits.
    #[serde(default)]
    pub optional: bool,
}

/// One object, or with `forEach` one for each item of a list.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Child {
    /// What expressions and `after` call it.
    pub name: String,
    /// A template for the object.
    #[schemars(schema_with = "any_object")]
    pub resource: Value,
    /// An expression. While it is false, the child is removed.
    pub when: Option<String>,
    /// An expression about `self`. Default: the built-in rule for its kind.
    pub ready_when: Option<String>,
    /// Children that must be ready first, besides those that it refers to.
    #[serde(default)]
    pub after: Vec<String>,
    /// An expression that gives a list. `resource` is rendered for each `item` and its `index`.
    pub for_each: Option<String>,
    /// Whether it is never deleted. Default: only volumes, their claims, Namespaces and CRDs are kept.
    pub retain: Option<bool>,
}

/// Whether a definition is valid and in force.
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Status {
    pub observed_generation: i64,
    pub conditions: Vec<Condition>,
}

fn any_object(_: &mut SchemaGenerator) -> Schema {
    json_schema!({"type": "object", "x-kubernetes-preserve-unknown-fields": true})
}
