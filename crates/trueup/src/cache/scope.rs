//! Which namespaces are watched: the rule that a user gives, and the set that it yields as the cluster changes.

use std::{
    collections::{BTreeMap, BTreeSet},
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
};

use k8s_openapi::api::core::v1::{ConfigMap, Namespace};
use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc};
use tokio_util::sync::DropGuard;

use super::{Cache, Entry, Filter, Notice, View, ViewSpec, json, spawn};
use crate::{
    Error,
    key::{KindId, Name},
    selector::{Selector, is_dns_label},
};

type Predicate = Arc<dyn Fn(&Namespace) -> bool + Send + Sync>;
type Members = BTreeSet<Arc<str>>;

/// The namespaces that an operator, a controller or one kind is watched in. Cluster-scoped kinds are not affected.
///
/// A namespace that leaves a scope has its watches stopped, and nothing in it is deleted. A scope that matches
/// nothing watches nothing.
#[derive(Clone)]
#[must_use]
pub struct Scope(pub(crate) Rule);

#[derive(Clone)]
pub(crate) enum Rule {
    Cluster,
    Operator,
    OwnNamespace,
    Namespaces(Vec<String>),
    Selected(String, Option<Predicate>),
    ConfigMap { name: String, key: String },
}

impl Rule {
    /// Tells one rule from another, but not one predicate from another.
    pub(crate) fn describe(&self) -> String {
        match self {
            Self::Cluster => "the cluster".into(),
            Self::Operator => "the operator's scope".into(),
            Self::OwnNamespace => "the operator's namespace".into(),
            Self::Namespaces(names) => format!("the namespaces {}", names.join(",")),
            Self::Selected(selector, _) => format!("the namespaces selected by {selector:?}"),
            Self::ConfigMap { name, key } => format!("the namespaces under {key} of the ConfigMap {name}"),
        }
    }
}

impl Scope {
    /// Every namespace, with one watch for each kind. An operator's default.
    pub fn cluster() -> Self {
        Self(Rule::Cluster)
    }

    /// Whatever the operator's scope is. A controller's default.
    pub fn operator() -> Self {
        Self(Rule::Operator)
    }

    /// The namespace that the operator runs in.
    pub fn own_namespace() -> Self {
        Self(Rule::OwnNamespace)
    }

    /// These namespaces.
    pub fn namespaces(names: impl IntoIterator<Item: Into<String>>) -> Self {
        Self(Rule::Namespaces(names.into_iter().map(Into::into).collect()))
    }

    /// The namespaces whose labels match a selector in kubectl's syntax. One that is terminating stays until it is gone.
    pub fn labelled(selector: impl Into<String>) -> Self {
        Self(Rule::Selected(selector.into(), None))
    }

    /// The namespaces that a function accepts. One that is terminating stays until it is gone.
    pub fn matching(predicate: impl Fn(&Namespace) -> bool + Send + Sync + 'static) -> Self {
        Self(Rule::Selected(String::new(), Some(Arc::new(predicate))))
    }

    /// The namespaces listed under `key` of a ConfigMap in the operator's namespace, with commas or white space
    /// between them. `#` begins a comment. While the ConfigMap is missing there are none.
    pub fn from_config_map(name: impl Into<String>, key: impl Into<String>) -> Self {
        Self(Rule::ConfigMap { name: name.into(), key: key.into() })
    }

    pub(crate) fn validate(&self) -> Result<(), Error> {
        match &self.0 {
            Rule::Namespaces(names) => match names.iter().find(|name| !is_dns_label(name)) {
                Some(name) => Err(Error::config(format_args!(
                    "{name:?} in the list of namespaces to watch is not a namespace name"
                ))),
                None => Ok(()),
            },
            Rule::Selected(selector, None) if selector.trim().is_empty() => {
                Err(Error::config("the namespace selector is empty: leave it out to watch the whole cluster"))
            }
            Rule::Selected(selector, _) => selector.parse::<Selector>().map(drop),
            _ => Ok(()),
        }
    }
}

/// A set of namespaces that may change. The empty name stands for all.
pub(crate) struct LiveScope {
    /// `None` until the objects that it depends on have been read.
    members: Mutex<Option<Members>>,
    follower: Mutex<Option<DropGuard>>,
    unsettled: Arc<Notify>,
    /// Told of each change.
    pub(crate) changed: Notify,
}

impl LiveScope {
    pub(crate) fn fixed(cache: &Cache, names: impl IntoIterator<Item: Into<Arc<str>>>) -> Arc<Self> {
        let members = Mutex::new(Some(names.into_iter().map(Into::into).collect()));
        Arc::new(Self {
            members,
            follower: Mutex::default(),
            unsettled: cache.unsettled.clone(),
            changed: Notify::new(),
        })
    }

    /// The set that a scope yields. `operator` is that of [`Scope::operator`].
    pub(crate) fn of(cache: &Cache, scope: &Scope, operator: Option<&Arc<Self>>) -> Result<Arc<Self>, Error> {
        if let (Rule::Operator, Some(operator)) = (&scope.0, operator) {
            return Ok(operator.clone());
        }
        let live = Self::fixed(cache, [""; 0]);
        *live.members.lock() = None;
        live.follow(cache, scope)?;
        Ok(live)
    }

    pub(crate) fn follow(self: &Arc<Self>, cache: &Cache, scope: &Scope) -> Result<(), Error> {
        scope.validate()?;
        let mut follower = self.follower.lock();
        *follower = None;
        match scope.0.clone() {
            Rule::Cluster | Rule::Operator => self.set([""]),
            Rule::OwnNamespace => self.set([cache.namespace.as_str()]),
            Rule::Namespaces(names) => self.set(names),
            Rule::Selected(selector, predicate) => {
                let selector: Selector = selector.parse()?;
                let members = move |view: &View, entry: &Entry, was: bool| {
                    let accepted = |predicate: &Predicate| match view.shelf.decode::<Namespace>(entry) {
                        Ok((namespace, _)) => catch_unwind(AssertUnwindSafe(|| predicate(&namespace))).unwrap_or(was),
                        Err(_) => was,
                    };
                    let selected = (was && entry.deleting)
                        || (entry.matches(&selector) && predicate.as_ref().is_none_or(accepted));
                    selected.then(|| entry.name.name().into()).into_iter().collect()
                };
                // Unfiltered, as a filtered watch would drop a terminating namespace that loses its label.
                *follower = Some(self.derive(cache, KindId::of::<Namespace>(), String::new(), members)?);
            }
            Rule::ConfigMap { name, key } => {
                let members = move |_: &View, entry: &Entry, _| {
                    listed(&json::decode::<String>(entry.text().object(), &["data", &key]).unwrap_or_default())
                };
                *follower =
                    Some(self.derive(cache, KindId::of::<ConfigMap>(), format!("metadata.name={name}"), members)?);
            }
        }
        Ok(())
    }

    /// Follows the objects of a kind, each of which yields some members. `members_of` is told whether it did before.
    fn derive(
        self: &Arc<Self>,
        cache: &Cache,
        kind: KindId,
        fields: String,
        members_of: impl Fn(&View, &Entry, bool) -> Members + Send + 'static,
    ) -> Result<DropGuard, Error> {
        let (sender, mut changed) = mpsc::unbounded_channel::<Option<Name>>();
        let scopes = vec![Self::fixed(cache, [cache.namespace.as_str()])];
        let spec = ViewSpec { kind, filter: Filter { fields, ..Filter::default() }, scopes, optional: false };
        let view = cache.open(spec, move |notice| {
            _ = sender.send(match notice {
                Notice::Changed { old, new, .. } => new.or(old).map(|entry| entry.name.clone()),
                Notice::State => None,
            });
        })?;
        let (scope, stop) = (Arc::downgrade(self), cache.stop.child_token());
        spawn(&stop, async move {
            let (mut yielded, mut batch, mut synced) = (BTreeMap::<Name, Members>::new(), Vec::new(), false);
            while changed.recv_many(&mut batch, usize::MAX).await > 0 {
                for name in batch.drain(..) {
                    // A first sync is announced after its objects, so nothing is published half done.
                    let Some(name) = name else {
                        synced = synced || view.list("", None).is_ok();
                        continue;
                    };
                    let Ok(entry) = view.get(&name) else { continue };
                    let was = yielded.remove(&name).is_some();
                    let members =
                        entry.map(|entry| members_of(&view, &entry, was)).filter(|members| !members.is_empty());
                    yielded.extend(members.map(|members| (name, members)));
                }
                if let Some(scope) = scope.upgrade().filter(|_| synced) {
                    scope.set(yielded.values().flatten().cloned());
                }
            }
        });
        Ok(stop.drop_guard())
    }

    pub(crate) fn set(&self, names: impl IntoIterator<Item: Into<Arc<str>>>) {
        let names = Some(names.into_iter().map(Into::into).collect());
        let mut members = self.members.lock();
        if *members != names {
            *members = names;
            self.unsettled.notify_one();
            self.changed.notify_waiters();
        }
    }

    /// Whether it is known to hold this namespace. A cluster-scoped object is in every scope.
    pub(crate) fn contains(&self, namespace: &str) -> bool {
        self.members
            .lock()
            .as_ref()
            .is_some_and(|members| namespace.is_empty() || members.contains("") || members.contains(namespace))
    }

    pub(crate) fn is_cluster(&self) -> bool {
        self.members.lock().as_ref().is_some_and(|members| members.contains(""))
    }

    /// Whether it follows nothing in the cluster.
    pub(crate) fn is_fixed(&self) -> bool {
        self.follower.lock().is_none()
    }

    pub(crate) fn is_known(&self) -> bool {
        self.members.lock().is_some()
    }

    /// `None` while the members are not known.
    pub(super) fn add_to(&self, all: &mut Members) -> Option<()> {
        self.members.lock().as_ref().map(|members| all.extend(members.iter().cloned()))
    }
}

fn listed(text: &str) -> Members {
    let lines = text.trim_start_matches('\u{feff}').lines().filter_map(|line| line.split('#').next());
    let words =
        lines.flat_map(|line| line.split(|c: char| c == ',' || c.is_whitespace())).filter(|word| !word.is_empty());
    let valid = |word: &&str| {
        is_dns_label(word) || {
            tracing::warn!("{word:?} in the ConfigMap of namespaces to watch is not a namespace name, and is left out");
            false
        }
    };
    words.filter(valid).map(Into::into).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_reads_the_same_however_it_was_saved() {
        assert_eq!(listed("\u{feff}a, b # not c\r\n\r\n d,\r\n"), listed("a,b,d"));
        assert!(listed(" ,*").is_empty());
    }
}
