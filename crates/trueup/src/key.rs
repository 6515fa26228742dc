//! How kinds and objects are named: the public [`Kind`] and [`Key`], and the untyped names under them.

use std::{
    any::{Any, TypeId},
    borrow::{Borrow, Cow},
    fmt,
    hash::{BuildHasher, Hash, Hasher},
    marker::PhantomData,
    sync::{Arc, LazyLock},
};

use kube::{
    Resource,
    core::{ApiResource, ClusterResourceScope, DynamicObject, GroupVersionKind},
};
use serde::de::DeserializeOwned;

/// A hash that stands for its input within this process. It is seeded at random, so nobody can prepare a collision.
pub(crate) fn token(value: impl Hash) -> u64 {
    static STATE: LazyLock<foldhash::quality::RandomState> = LazyLock::new(Default::default);
    STATE.hash_one(value)
}

/// An object's place among those of its kind, as `namespace/name`. The namespace may be empty.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Name(Arc<str>);

impl Name {
    pub(crate) fn new(namespace: &str, name: &str) -> Self {
        Self([namespace, name].join("/").into())
    }

    /// The name of the one primary of a global reconciler.
    pub(crate) fn singleton() -> Self {
        Self::new("", "")
    }

    /// Sorts before every name.
    pub(crate) fn least() -> Self {
        Self(Arc::default())
    }

    /// Which of `count` shards a primary belongs to. Replicas of different releases must agree on it.
    pub(crate) fn shard(primary: &str, count: usize) -> usize {
        if count > 1 { (xxhash_rust::xxh3::xxh3_64(primary.as_bytes()) % count as u64) as usize } else { 0 }
    }

    pub(crate) fn parse(text: &str) -> Option<Self> {
        text.contains('/').then(|| Self(text.into()))
    }

    pub(crate) fn as_str(&self) -> &str {
        &self.0
    }

    pub(crate) fn namespace(&self) -> &str {
        self.0.split_once('/').map_or("", |(namespace, _)| namespace)
    }

    pub(crate) fn name(&self) -> &str {
        self.0.split_once('/').map_or("", |(_, name)| name)
    }
}

impl Borrow<str> for Name {
    fn borrow(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0.strip_prefix('/').unwrap_or(&self.0))
    }
}

/// A kind in one version in one cluster. The operator's own cluster has the empty name.
#[derive(Clone, Debug)]
pub(crate) struct KindId {
    pub(crate) cluster: Cow<'static, str>,
    pub(crate) group: Cow<'static, str>,
    pub(crate) version: Cow<'static, str>,
    pub(crate) kind: Cow<'static, str>,
    /// Empty until discovery has supplied it, and with it `namespaced`.
    pub(crate) plural: Cow<'static, str>,
    pub(crate) namespaced: bool,
}

impl KindId {
    /// The kind of a type that has one at compile time.
    pub(crate) fn try_of<K: Object>() -> Option<Self> {
        (&() as &dyn Any).downcast_ref().map(Self::describe::<K>)
    }

    /// The kind of an object, which for a dynamic type only its JSON can tell.
    pub(crate) fn of_object<K: Object>(body: &serde_json::Value) -> Self {
        let text = |key| body[key].as_str().unwrap_or_default();
        Self::try_of::<K>().unwrap_or_else(|| Self::named(text("apiVersion"), text("kind")))
    }

    pub(crate) fn of<K: Object<DynamicType = ()>>() -> Self {
        Self::describe::<K>(&())
    }

    fn describe<K: Object>(of: &'static K::DynamicType) -> Self {
        Self {
            cluster: "".into(),
            group: K::group(of),
            version: K::version(of),
            kind: K::kind(of),
            plural: K::plural(of),
            namespaced: TypeId::of::<K::Scope>() != TypeId::of::<ClusterResourceScope>(),
        }
    }

    pub(crate) fn named(api_version: &str, kind: &str) -> Self {
        let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
        let [group, version, kind] = [group, version, kind].map(|text| text.to_owned().into());
        Self { cluster: "".into(), group, version, kind, plural: "".into(), namespaced: true }
    }

    pub(crate) fn api_version(&self) -> String {
        if self.group.is_empty() { self.version.to_string() } else { format!("{}/{}", self.group, self.version) }
    }

    /// The plural, or where discovery has not run, the usual one for such a kind.
    pub(crate) fn likely_plural(&self) -> String {
        match &*self.plural {
            "" => ApiResource::from_gvk(&GroupVersionKind::gvk(&self.group, &self.version, &self.kind)).plural,
            plural => plural.to_owned(),
        }
    }

    /// Stands for this kind in any version.
    pub(crate) fn identity(&self) -> u64 {
        token((&self.cluster, &self.group, &self.kind))
    }

    /// Stands for one object of this kind.
    pub(crate) fn object(&self, name: &Name) -> u64 {
        token((self.identity(), name))
    }

    pub(crate) fn is(&self, group: &str, kind: &str) -> bool {
        self.group == group && self.kind == kind
    }

    /// The name of an object of this kind, which has no namespace if the kind has none.
    pub(crate) fn name(&self, namespace: &str, name: &str) -> Name {
        Name::new(if self.namespaced { namespace } else { "" }, name)
    }
}

impl PartialEq for KindId {
    fn eq(&self, other: &Self) -> bool {
        self.is(&other.group, &other.kind) && self.version == other.version && self.cluster == other.cluster
    }
}

impl Eq for KindId {}

impl Hash for KindId {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (&self.cluster, &self.group, &self.version, &self.kind).hash(state);
    }
}

impl fmt::Display for KindId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &*self.cluster {
            "" => f.write_str(&self.kind),
            cluster => write!(f, "{}@{cluster}", self.kind),
        }
    }
}

/// A Rust type that holds a Kubernetes object: a `k8s-openapi` type, a `#[derive(CustomResource)]`, a slim struct
/// with `#[derive(Resource)]`, or `DynamicObject`. There is nothing to implement.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a Kubernetes object",
    note = "use a `k8s_openapi` type, or the type that `#[derive(CustomResource)]` generates, not its spec"
)]
pub trait Object: Resource<Scope: 'static> + DeserializeOwned + Send + Sync + 'static {}

#[diagnostic::do_not_recommend]
impl<K: Resource<Scope: 'static> + DeserializeOwned + Send + Sync + 'static> Object for K {}

/// A kind as a value: for one that is known only at run time, or one in another cluster.
pub struct Kind<K = DynamicObject> {
    pub(crate) id: KindId,
    object: PhantomData<fn() -> K>,
}

impl<K: Object<DynamicType = ()>> Default for Kind<K> {
    fn default() -> Self {
        Self::new()
    }
}

impl<K: Object> Kind<K> {
    /// The kind of `K`, in the operator's own cluster.
    pub fn new() -> Self
    where
        K: Object<DynamicType = ()>,
    {
        Self { id: KindId::of::<K>(), object: PhantomData }
    }

    /// A kind by name, such as `("monitoring.coreos.com/v1", "ServiceMonitor")`. Discovery supplies the rest.
    pub fn named(api_version: &str, kind: &str) -> Self {
        Self { id: KindId::named(api_version, kind), object: PhantomData }
    }

    /// This kind in a cluster that was given to [`Operator::cluster`](crate::Operator::cluster).
    #[must_use]
    pub fn in_cluster(mut self, cluster: impl Into<String>) -> Self {
        self.id.cluster = cluster.into().into();
        self
    }

    /// The key of one object of this kind.
    pub fn key(&self, name: impl Into<String>) -> Key<K> {
        Key { kind: self.clone(), namespace: None, name: name.into() }
    }
}

impl<K> Clone for Kind<K> {
    fn clone(&self) -> Self {
        Self { id: self.id.clone(), object: PhantomData }
    }
}

impl<K> fmt::Debug for Kind<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.id.api_version(), self.id)
    }
}

/// Names one object where a bare name is not enough: in another namespace, or of a [`Kind`].
#[must_use]
pub struct Key<K> {
    kind: Kind<K>,
    namespace: Option<String>,
    name: String,
}

impl<K: Object> Key<K> {
    /// The object of this name.
    pub fn new(name: impl Into<String>) -> Self
    where
        K: Object<DynamicType = ()>,
    {
        Kind::new().key(name)
    }

    /// Sets the namespace. Default: the primary's, else the operator's.
    pub fn in_namespace(mut self, namespace: impl Into<String>) -> Self {
        self.namespace = Some(namespace.into());
        self
    }
}

/// What a read takes: a [`Key`], or a bare name, which is in the primary's namespace, else in the operator's.
#[diagnostic::on_unimplemented(message = "`{Self}` does not name a `{K}`", note = "pass a name or a `Key<{K}>`")]
pub trait Lookup<K>: sealed::Parts<K> {}

/// An object as a pass holds it: a `K`, or the `Arc<K>` that a read gave.
#[diagnostic::on_unimplemented(message = "`{Self}` is not a Kubernetes object", note = "pass `&object`")]
pub trait Held<K>: Borrow<K> + Sync + sealed::Holds<K> {}

#[diagnostic::do_not_recommend]
impl<K, T: Borrow<K> + Sync + sealed::Holds<K>> Held<K> for T {}
impl<K: Object> sealed::Holds<K> for K {}
impl<K: Object> sealed::Holds<K> for Arc<K> {}

pub(crate) mod sealed {
    pub trait Holds<K> {}

    pub trait Parts<K> {
        fn parts(&self) -> (super::Kind<K>, Option<&str>, &str);
    }
}

impl<K: Object<DynamicType = ()>> sealed::Parts<K> for str {
    fn parts(&self) -> (Kind<K>, Option<&str>, &str) {
        (Kind::new(), None, self)
    }
}

impl<K: Object<DynamicType = ()>> sealed::Parts<K> for String {
    fn parts(&self) -> (Kind<K>, Option<&str>, &str) {
        self.as_str().parts()
    }
}

impl<K> sealed::Parts<K> for Key<K> {
    fn parts(&self) -> (Kind<K>, Option<&str>, &str) {
        (self.kind.clone(), self.namespace.as_deref(), &self.name)
    }
}

impl<K, T: sealed::Parts<K> + ?Sized> sealed::Parts<K> for &T {
    fn parts(&self) -> (Kind<K>, Option<&str>, &str) {
        (**self).parts()
    }
}

#[diagnostic::do_not_recommend]
impl<K, T: sealed::Parts<K> + ?Sized> Lookup<K> for T {}
