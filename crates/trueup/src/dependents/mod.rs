//! Dependents: things that should exist, as functions of the primary, and the order among them.

mod external;
mod graph;
mod objects;
mod readiness;
mod removal;

use std::{marker::PhantomData, sync::Arc, time::Duration};

use k8s_openapi::api::batch::v1::Job;
use serde::Serialize;

pub use self::external::{External, ExternalRef};
use self::{
    external::{AnyExternal, Externals},
    objects::Objects,
};
pub(crate) use self::{
    graph::Graph,
    removal::{Removal, nothing_to_tear_down, remove_cleanups_objects},
};
use crate::{
    Context, Object, Result, Watch,
    context::{Declared, Role, to_json},
    key::KindId,
    owned::{Policy, Recreate},
};

/// A function of the primary that may read through the context.
pub(crate) type Function<P, T> = Box<dyn Fn(&P, &Context<P>) -> Result<T> + Send + Sync>;

/// Something that should exist for each primary `P`: one object of kind `K`, a set of them, or resources outside
/// Kubernetes. The SDK creates it, keeps it as declared, and removes it when it is no longer declared.
#[must_use]
pub struct Dependent<P, K> {
    pub(crate) node: Node<P>,
    kind: PhantomData<fn() -> K>,
}

pub(crate) struct Node<P> {
    pub(crate) policy: Policy,
    after: Arc<[Arc<str>]>,
    formerly: Vec<String>,
    when: Option<Function<P, bool>>,
    retain_when: Option<Function<P, bool>>,
    ready_within: Option<Duration>,
    work: Work<P>,
}

enum Work<P> {
    Objects(Box<Objects<P>>),
    External(Box<dyn AnyExternal<P>>),
}

/// So that a dependent can stand for its name in [`after`](Dependent::after).
impl<P, K> AsRef<str> for Dependent<P, K> {
    fn as_ref(&self) -> &str {
        &self.node.policy.dependent
    }
}

impl<P, K> Dependent<P, K> {
    fn of(name: &str, work: Work<P>) -> Self {
        let (policy, after) = (Policy { dependent: name.into(), ..Policy::default() }, Arc::default());
        Self {
            node: Node { policy, after, formerly: Vec::new(), when: None, retain_when: None, ready_within: None, work },
            kind: PhantomData,
        }
    }

    /// Applies this only once another dependent, given by reference or by name, is ready or off. They are removed in
    /// the opposite order.
    pub fn after(mut self, other: impl AsRef<str>) -> Self {
        self.node.after = self.node.after.iter().cloned().chain([other.as_ref().into()]).collect();
        self
    }

    /// Switches it on and off. While off, what it made is removed. Default: always on.
    pub fn when(mut self, condition: impl Fn(&P, &Context<P>) -> Result<bool> + Send + Sync + 'static) -> Self {
        self.node.when = Some(Box::new(condition));
        self
    }

    /// Shows `Stalled=True` if it is not ready this long after it was last changed or last ready. Default: no limit.
    pub fn ready_within(mut self, limit: Duration) -> Self {
        self.node.ready_within = Some(limit);
        self
    }

    /// Whether it outlives its declaration and its primary. Default: only PersistentVolumeClaims, PersistentVolumes,
    /// Namespaces and CRDs do.
    pub fn retain(mut self, retain: bool) -> Self {
        self.node.policy.retain = Some(retain);
        self
    }

    /// As [`retain`](Self::retain), decided for each primary, and once more when it is deleted: that
    /// last answer holds for all objects that this dependent has made. Brings a finalizer.
    pub fn retain_when(mut self, condition: impl Fn(&P, &Context<P>) -> Result<bool> + Send + Sync + 'static) -> Self {
        self.node.retain_when = Some(Box::new(condition));
        self.node.policy.unreferenced = true;
        self
    }

    fn objects(mut self, edit: impl FnOnce(&mut Objects<P>)) -> Self {
        if let Work::Objects(objects) = &mut self.node.work {
            edit(objects);
        }
        self
    }
}

impl<P: 'static, K: Object + Serialize> Dependent<P, K> {
    /// One object. Its namespace defaults to the primary's, else the operator's. `desired` may read anything that the
    /// controller declares, and with [`Context::owned`] its own current object and those of dependents before it.
    pub fn new(name: &str, desired: impl Fn(&P, &Context<P>) -> Result<K> + Send + Sync + 'static) -> Self {
        Self::many(name, move |primary, cx| Ok([desired(primary, cx)?]))
    }

    /// A set of objects, applied independently of each other, 16 at a time. One that leaves the set is removed.
    pub fn many<I: IntoIterator<Item = K>>(
        name: &str,
        desired: impl Fn(&P, &Context<P>) -> Result<I> + Send + Sync + 'static,
    ) -> Self {
        let desired = move |primary: &P, cx: &Context<P>| {
            desired(primary, cx)?.into_iter().map(|object| Ok(to_json(&object)?)).collect()
        };
        let declared = KindId::try_of::<K>().map(|kind| Declared::new(kind, Role::Owned));
        Self::of(
            name,
            Work::Objects(Box::new(Objects { declared, desired: Box::new(desired), ready: None, once: None })),
        )
    }

    /// Sets how its kind is watched: a [`Kind`](crate::Kind) known at run time or in another cluster, a scope of its
    /// own, a filter, or that the kind is [optional](Watch::optional).
    pub fn watch(self, watch: impl Into<Watch<K>>) -> Self {
        self.objects(|objects| objects.declared = Some(watch.into().owned()))
    }

    /// Decides when an object is ready, in place of the built-in rule for its kind.
    pub fn ready(self, ready: impl Fn(&K, &P, &Context<P>) -> Result<bool> + Send + Sync + 'static) -> Self {
        self.objects(|objects| {
            objects.ready = Some(Box::new(move |shelf, entry, cx| ready(&shelf.decode(entry)?.0, &cx.primary, cx)))
        })
    }

    /// Creates it when it is missing, and then leaves its content alone: for a generated password.
    pub fn create_only(mut self) -> Self {
        self.node.policy.create_only = true;
        self
    }

    /// Sets the field at a JSON pointer at creation, and then leaves it to others, keeping its live value:
    /// `"/spec/replicas"` under an autoscaler.
    pub fn initial(mut self, pointer: &str) -> Self {
        self.node.policy.yielded.push(pointer.into());
        self
    }

    /// Deletes and creates it again when a field that cannot change must. That happens only if the replacement passes
    /// a dry run, and never to a retained object. Default: the primary stalls.
    pub fn recreate(mut self) -> Self {
        self.node.policy.recreate = Some(Recreate::WithChildren);
        self
    }

    /// As [`recreate`](Self::recreate), leaving what it owns in place: a StatefulSet's Pods keep running.
    pub fn recreate_orphaning(mut self) -> Self {
        self.node.policy.recreate = Some(Recreate::OrphaningChildren);
        self
    }

    /// Takes over an object of its name that nobody controls, with the fields of whoever wrote what it now declares.
    /// Default: such an object is left untouched, and the primary says so.
    pub fn adopt(mut self) -> Self {
        self.node.policy.adopt = true;
        self
    }
}

impl<P> Dependent<P, Job> {
    /// Runs the Job to completion once for each key, even if it is removed afterwards. Its name gets a suffix of nine
    /// characters for the key, and its `ttlSecondsAfterFinished` is set only once the completion is on record.
    pub fn once(mut self, key: impl Fn(&P, &Context<P>) -> Result<String> + Send + Sync + 'static) -> Self {
        self.node.policy.create_only = true;
        self.objects(|objects| objects.once = Some(Box::new(key)))
    }
}

impl<P: Send + Sync + 'static, E: External> Dependent<P, E> {
    /// Resources outside Kubernetes: `desired` gives one (`[resource]`) or a set. One that leaves the set, or whose
    /// identity changes, is deleted. Brings a finalizer.
    pub fn external<I>(
        name: &str,
        system: E,
        desired: impl Fn(&P, &Context<P>) -> Result<I> + Send + Sync + 'static,
    ) -> Self
    where
        I: IntoIterator<Item = E::Desired>,
    {
        let desired = move |primary: &P, cx: &Context<P>| Ok(desired(primary, cx)?.into_iter().collect());
        Self::of(name, Work::External(Box::new(Externals::new(name, system, Box::new(desired)))))
    }

    /// Observes each resource this often, and starts a pass only if it has changed. Default: only passes observe.
    pub fn poll(mut self, interval: Duration) -> Self {
        if let Work::External(external) = &mut self.node.work {
            external.poll(interval);
        }
        self
    }

    /// Takes over the resources on record under a name that this dependent had before. Objects need no such thing.
    pub fn formerly(mut self, name: &str) -> Self {
        self.node.formerly.push(name.into());
        self
    }
}
