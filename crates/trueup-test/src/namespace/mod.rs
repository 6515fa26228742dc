//! One test's namespace, with short verbs for the objects in it. They act as the administrator, and panic with the
//! server's words on failure, so a test needs no error handling.

mod install;
mod waits;

use std::{any::TypeId, collections::BTreeMap, fmt::Display, time::Duration};

use k8s_openapi::{
    ClusterResourceScope, NamespaceResourceScope,
    api::core::v1::{Event, Namespace},
};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{ApiResource, DeleteParams, DynamicObject, ListParams, Patch, PatchParams, PostParams},
};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};
use trueup::Operator;

use crate::{
    Access, ControlPlane, Identity, Launcher, Manifest, Proxy, TestOperator,
    access::random_name,
    manifest::{FIELD_MANAGER, explain},
    operator::confine,
    wait::patience,
};

/// Any Rust type for a Kubernetes kind, built-in or custom, namespaced or cluster-scoped.
pub trait Object: Resource<DynamicType = (), Scope: 'static> + Serialize + DeserializeOwned {}

impl<K: Resource<DynamicType = (), Scope: 'static> + Serialize + DeserializeOwned> Object for K {}

/// A fresh namespace, and the administrator's view of it. Its methods take cluster-scoped kinds too.
///
/// # Panics
/// Every method panics if the server refuses its request. To test a refusal, use [`api`](Self::api).
#[derive(Clone)]
pub struct TestNamespace {
    plane: ControlPlane,
    access: Access,
    client: Client,
    patience: Duration,
}

impl TestNamespace {
    pub(crate) async fn new(plane: ControlPlane, labels: &[(&str, &str)]) -> Self {
        // No hyphen, so that the name survives unchanged inside other systems' identifiers.
        let access = plane.access().in_namespace(&format!("test{}", random_name()));
        let this = Self { plane, client: access.client(), access, patience: patience() };
        let labels: BTreeMap<_, _> = labels.iter().copied().collect();
        this.create::<Namespace>(&convert(json!({"metadata": {"name": this.name(), "labels": labels}}))).await;
        this
    }

    /// Another namespace, which is there already.
    pub(crate) fn existing(&self, name: &str) -> Self {
        let access = self.access.in_namespace(name);
        Self { client: access.client(), access, ..self.clone() }
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.access.namespace
    }

    /// The control plane that it lives on.
    pub fn control_plane(&self) -> &ControlPlane {
        &self.plane
    }

    /// The administrator's access, with this as the default namespace.
    pub fn access(&self) -> &Access {
        &self.access
    }

    /// The administrator's client, with this as the default namespace.
    pub fn client(&self) -> Client {
        self.client.clone()
    }

    /// The plain `kube` API for a namespaced kind.
    pub fn api<K: Resource<DynamicType = (), Scope = NamespaceResourceScope>>(&self) -> Api<K> {
        Api::default_namespaced(self.client())
    }

    /// Makes another fresh namespace, with these labels.
    pub async fn sibling(&self, labels: &[(&str, &str)]) -> Self {
        Self::new(self.plane.clone(), labels).await
    }

    /// Sets a label on the namespace itself, or removes it if the value is `None`.
    pub async fn set_label(&self, key: &str, value: Option<&str>) {
        self.patch::<Namespace>(self.name(), json!({"metadata": {"labels": {key: value}}})).await;
    }

    /// The ServiceAccount `name` in this namespace. If it is new, it has no rights.
    pub async fn identity(&self, name: &str) -> Identity {
        Identity::new(self.clone(), name).await
    }

    /// Starts a proxy whose [`access`](Proxy::access) is the administrator's.
    pub fn proxy(&self) -> Proxy {
        Proxy::start(&self.access)
    }

    /// Runs an operator behind its own proxy, scoped to this namespace, and waits until it is ready.
    pub async fn run(&self, operator: impl Into<Launcher>) -> TestOperator {
        let operator = TestOperator::start(self.proxy(), operator);
        operator.ready().await;
        operator
    }

    /// As [`run`](Self::run), with only the rights that the operator's own `manifests` grants for this namespace.
    pub async fn run_with_own_rights(&self, operator: impl Fn() -> Operator + Send + Sync + 'static) -> TestOperator {
        let (identity, manifests) =
            (self.identity("operator").await, confine(operator(), self.name()).manifests("test"));
        identity
            .grant_manifests(&manifests.unwrap_or_else(|error| panic!("the operator has no manifests: {error}")))
            .await;
        let operator = TestOperator::start(identity.proxy(), operator);
        operator.ready().await;
        operator
    }

    /// Keeps new Pods here pending, until [`release_pods`](Self::release_pods).
    pub fn hold_pods(&self) {
        self.plane.hold_pods(self.name());
    }

    /// Lets held Pods become ready.
    pub fn release_pods(&self) {
        self.plane.release_pods(self.name());
    }

    /// Creates an object, and returns it as stored.
    pub async fn create<K: Object>(&self, object: &K) -> K {
        let params = PostParams { field_manager: Some(FIELD_MANAGER.into()), ..Default::default() };
        let created = self.collection::<K>().create(&params, &convert(object)).await;
        convert(self.accepted::<K, _>("create", object.name_any(), created))
    }

    /// Creates or updates an object by a forced server-side apply, and returns it as stored.
    pub async fn apply<K: Object>(&self, object: &K) -> K {
        convert(self.apply_json(convert(object)).await)
    }

    /// Applies one object of any kind.
    pub async fn apply_json(&self, object: Value) -> DynamicObject {
        let manifest = Manifest::from_json(object).unwrap_or_else(|error| panic!("bad object: {error:#}"));
        self.apply_manifest(&manifest).await
    }

    /// Applies each document of a YAML stream in turn.
    pub async fn apply_yaml(&self, yaml: &str) -> Vec<DynamicObject> {
        let mut stored = Vec::new();
        for manifest in Manifest::from_yaml(yaml).unwrap_or_else(|error| panic!("bad YAML: {error:#}")) {
            stored.push(self.apply_manifest(&manifest).await);
        }
        stored
    }

    /// An object that must exist now. To wait for one, use [`wait_for`](Self::wait_for).
    pub async fn get<K: Object>(&self, name: &str) -> K {
        convert(self.accepted::<K, _>("get", name, self.collection::<K>().get(name).await))
    }

    /// An object, if it exists now.
    pub async fn get_opt<K: Object>(&self, name: &str) -> Option<K> {
        self.accepted::<K, _>("get", name, self.collection::<K>().get_opt(name).await).map(convert)
    }

    /// Whether an object exists now.
    pub async fn exists<K: Object>(&self, name: &str) -> bool {
        self.accepted::<K, _>("get", name, self.collection::<K>().get_opt(name).await).is_some()
    }

    /// All objects of a kind, in order of name.
    pub async fn list<K: Object>(&self) -> Vec<K> {
        self.items::<K>().await.into_iter().map(convert).collect()
    }

    /// The names of all objects of a kind, in order.
    pub async fn names<K: Object>(&self) -> Vec<String> {
        self.items::<K>().await.iter().map(ResourceExt::name_any).collect()
    }

    /// Edits an object with a JSON merge patch, as `kubectl patch --type=merge` does.
    pub async fn patch<K: Object>(&self, name: &str, patch: Value) -> K {
        let patched = self.collection::<K>().patch(name, &by_hand(), &Patch::Merge(patch)).await;
        convert(self.accepted::<K, _>("patch", name, patched))
    }

    /// Merges `status`, such as `json!({"phase": "Failed"})`, into an object's status.
    pub async fn patch_status<K: Object>(&self, name: &str, status: Value) -> K {
        let patch = Patch::Merge(json!({"status": status}));
        let patched = self.collection::<K>().patch_status(name, &by_hand(), &patch).await;
        convert(self.accepted::<K, _>("patch the status of", name, patched))
    }

    /// Asks for an object's deletion, as `kubectl delete --wait=false` does.
    pub async fn delete<K: Object>(&self, name: &str) {
        let deleted = self.collection::<K>().delete(name, &DeleteParams::background()).await;
        self.accepted::<K, _>("delete", name, deleted.map(drop));
    }

    /// The Events about an object, oldest first.
    pub async fn events<K: Object>(&self, name: &str) -> Vec<Event> {
        self.accepted::<K, _>("list the Events of", name, self.try_events::<K>(name).await)
    }

    async fn try_events<K: Object>(&self, name: &str) -> kube::Result<Vec<Event>> {
        let api = if is_cluster_scoped::<K>() { Api::all(self.client()) } else { self.api::<Event>() };
        let about = format!("involvedObject.kind={},involvedObject.name={name}", K::kind(&()));
        let mut events = api.list(&ListParams::default().fields(&about)).await?.items;
        events.sort_by_key(|event| event.resource_version().and_then(|version| version.parse::<u64>().ok()));
        Ok(events)
    }

    async fn items<K: Object>(&self) -> Vec<DynamicObject> {
        self.accepted::<K, _>("list", "objects", self.collection::<K>().list(&Default::default()).await).items
    }

    async fn apply_manifest(&self, manifest: &Manifest) -> DynamicObject {
        manifest.apply(&self.client).await.unwrap_or_else(|error| panic!("{error:#}"))
    }

    /// Untyped, so that one signature serves both scopes, and the client code is compiled once.
    fn collection<K: Object>(&self) -> Api<DynamicObject> {
        let resource = ApiResource::erase::<K>(&());
        if is_cluster_scoped::<K>() {
            Api::all_with(self.client(), &resource)
        } else {
            Api::default_namespaced_with(self.client(), &resource)
        }
    }

    fn accepted<K: Object, T>(&self, verb: &str, name: impl Display, outcome: kube::Result<T>) -> T {
        outcome.unwrap_or_else(|error| {
            panic!("could not {verb} {} {name} in {}: {}", K::kind(&()), self.name(), explain(&error))
        })
    }
}

fn is_cluster_scoped<K: Object>() -> bool {
    TypeId::of::<K::Scope>() == TypeId::of::<ClusterResourceScope>()
}

fn by_hand() -> PatchParams {
    PatchParams { field_manager: Some(FIELD_MANAGER.into()), ..Default::default() }
}

/// Moves a value between two Rust types with the same JSON.
pub(crate) fn convert<T: DeserializeOwned>(from: impl Serialize) -> T {
    let json = serde_json::to_value(from).expect("a Kubernetes object is JSON");
    T::deserialize(&json).unwrap_or_else(|error| panic!("{json} is no {}: {error}", std::any::type_name::<T>()))
}
