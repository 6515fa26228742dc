//! How a kind is declared.

use std::{
    marker::PhantomData,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
};

use crate::{
    Error, Kind, Object, Scope,
    cache::{Entry, Filter, KeysOf},
    key::KindId,
};

/// Whether the change from one state to another is worth a pass.
pub(crate) type WakeWhen = Arc<dyn Fn(&Entry, &Entry) -> bool + Send + Sync>;

/// A kind to watch, with options. `.reads::<K>()` is short for `.reads_with(Watch::<K>::new())`.
#[must_use]
pub struct Watch<K> {
    pub(crate) declared: Declared,
    object: PhantomData<fn() -> K>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Role {
    Read,
    Owned,
}

#[derive(Clone)]
pub(crate) struct Declared {
    pub(crate) kind: KindId,
    pub(crate) role: Role,
    pub(crate) filter: Filter,
    /// Their union is watched. `None` stands for the controller's.
    pub(crate) scopes: Vec<Option<Scope>>,
    pub(crate) optional: bool,
    pub(crate) indexes: Vec<(String, Arc<KeysOf>)>,
    pub(crate) wake_when: Option<WakeWhen>,
    pub(crate) may_patch: bool,
    pub(crate) may_delete: bool,
    pub(crate) mistake: Option<Error>,
}

impl<K: Object> From<Kind<K>> for Watch<K> {
    fn from(kind: Kind<K>) -> Self {
        Self { declared: Declared::new(kind.id, Role::Read), object: PhantomData }
    }
}

impl<K: Object<DynamicType = ()>> Default for Watch<K> {
    fn default() -> Self {
        Self::new()
    }
}

impl<K: Object> Watch<K> {
    /// All of `K` in the controller's scope. For a [`Kind`], use `Watch::from`.
    pub fn new() -> Self
    where
        K: Object<DynamicType = ()>,
    {
        Kind::new().into()
    }

    /// Only the objects that match a label selector in kubectl's syntax. The rest are absent to reads.
    pub fn labels(mut self, selector: &str) -> Self {
        match selector.parse() {
            Ok(labels) => self.declared.filter.labels = labels,
            Err(error) => self.declared.mistake = Some(error),
        }
        self
    }

    /// Only the objects that match a field selector, such as `type=kubernetes.io/tls`.
    pub fn fields(mut self, selector: &str) -> Self {
        self.declared.filter.fields = selector.into();
        self
    }

    /// Watches metadata alone, and fetches only the bodies that are read: the way to reference Secrets.
    pub fn on_demand(mut self) -> Self {
        self.declared.filter.on_demand = true;
        self
    }

    /// The namespaces to watch this kind in. Default: the controller's scope.
    pub fn scope(mut self, scope: Scope) -> Self {
        self.declared.scopes = vec![Some(scope)];
        self
    }

    /// The kind need not be installed. While it is not, its objects are absent and a dependent of it is skipped.
    pub fn optional(mut self) -> Self {
        self.declared.optional = true;
        self
    }

    /// Lets [`Query::index`](crate::Query::index) find objects by keys of your own, and be woken by those alone.
    pub fn index<I>(mut self, name: &str, keys: impl Fn(&K) -> I + Send + Sync + 'static) -> Self
    where
        I: IntoIterator<Item: Into<String>>,
    {
        let kind = self.declared.kind.clone();
        let keys_of = move |entry: &Entry| {
            let object = entry.text().decode(&kind, &entry.name).ok()?;
            catch_unwind(AssertUnwindSafe(|| keys(&object).into_iter().map(Into::into).collect())).ok()
        };
        self.declared.indexes.push((name.into(), Arc::new(keys_of)));
        self
    }

    /// Decides which updates wake, from the old and the new state. Creation and deletion always do. Default: every
    /// update; for a primary, one of its generation, labels, annotations or finalizers.
    pub fn wake_when(mut self, filter: impl Fn(&K, &K) -> bool + Send + Sync + 'static) -> Self {
        let kind = self.declared.kind.clone();
        self.declared.wake_when = Some(Arc::new(move |old, new| {
            let decode = |entry: &Entry| entry.text().decode(&kind, &entry.name).ok().filter(|_| !entry.partial);
            // When in doubt, wake.
            decode(old)
                .zip(decode(new))
                .is_none_or(|(old, new)| catch_unwind(AssertUnwindSafe(|| filter(&old, &new))).unwrap_or(true))
        }));
        self
    }

    pub(crate) fn owned(self) -> Declared {
        Declared { role: Role::Owned, ..self.declared }
    }
}

impl Declared {
    pub(crate) fn new(kind: KindId, role: Role) -> Self {
        let (filter, indexes, wake_when, mistake) = Default::default();
        Self {
            kind,
            role,
            filter,
            scopes: vec![None],
            optional: false,
            indexes,
            wake_when,
            may_patch: false,
            may_delete: false,
            mistake,
        }
    }

    pub(crate) fn validate(&self) -> Result<(), Error> {
        let refuse = |why| Err(Error::config(format_args!("the watch of {} {why}", self.kind)));
        if self.role == Role::Owned && (self.filter != Filter::default() || !self.indexes.is_empty()) {
            return refuse("is of owned objects, which takes no selector, index or `on_demand`");
        }
        if self.filter.on_demand && !self.indexes.is_empty() {
            return refuse("has an index, which needs every body: drop it or `on_demand`");
        }
        self.scopes.iter().flatten().try_for_each(Scope::validate)?;
        self.mistake.clone().map_or(Ok(()), Err)
    }

    /// Adds this to a controller's declarations, where each kind stands once in each role.
    pub(crate) fn add_to(self, all: &mut Vec<Self>) {
        let Some(known) = all.iter_mut().find(|known| known.role == self.role && known.kind == self.kind) else {
            return all.push(self);
        };
        if known.filter != self.filter {
            let remedy = "declare it once with the wider selector, and narrow each read with a `Query`";
            known.mistake =
                Some(Error::config(format_args!("{} is declared twice with different options: {remedy}", self.kind)));
        }
        known.wake_when = known
            .wake_when
            .take()
            .zip(self.wake_when)
            .map(|(one, other)| -> WakeWhen { Arc::new(move |old, new| one(old, new) || other(old, new)) });
        known.scopes.extend(self.scopes);
        known.scopes.dedup_by(|one, other| one.is_none() && other.is_none());
        known.indexes.extend(self.indexes);
        known.optional &= self.optional;
        known.mistake = known.mistake.take().or(self.mistake);
    }
}
