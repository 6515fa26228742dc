//! What a list asks for.

use std::fmt;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;

use crate::{
    Error, Kind, Object,
    key::KindId,
    selector::{Selector, Test},
};

/// The objects of one kind to [`list`](crate::Context::list). The pass runs again when any that match, or matched,
/// change.
#[must_use]
pub struct Query<K> {
    pub(super) kind: Kind<K>,
    pub(super) terms: Terms,
}

#[derive(Default)]
pub(crate) struct Terms {
    pub(crate) place: Place,
    pub(crate) labels: Selector,
    pub(crate) index: Option<(String, String)>,
    pub(crate) mistake: Option<Error>,
}

#[derive(Default)]
pub(crate) enum Place {
    #[default]
    Everywhere,
    Local,
    Namespace(String),
}

impl Place {
    /// The namespace to list, with the empty name for all, or `None` if nothing can be there.
    pub(super) fn namespace<'a>(&'a self, kind: &KindId, local: &'a str) -> Option<&'a str> {
        match self {
            _ if !kind.namespaced => Some(""),
            Self::Everywhere => Some(""),
            Self::Local => Some(local),
            Self::Namespace(namespace) => (!namespace.is_empty()).then_some(namespace),
        }
    }
}

impl<K: Object> Query<K> {
    /// Every object in every watched namespace.
    pub fn all() -> Self
    where
        K: Object<DynamicType = ()>,
    {
        Self::of(&Kind::new())
    }

    /// Every object of a [`Kind`] in every watched namespace.
    pub fn of(kind: &Kind<K>) -> Self {
        Self { kind: kind.clone(), terms: Terms::default() }
    }

    /// Only those in the primary's namespace, else the operator's.
    pub fn local(mut self) -> Self {
        self.terms.place = Place::Local;
        self
    }

    /// Only those in this namespace.
    pub fn in_namespace(mut self, namespace: impl Into<String>) -> Self {
        self.terms.place = Place::Namespace(namespace.into());
        self
    }

    /// Only those with this label. The value is taken as it is, so it may come from a user.
    pub fn label(self, key: &str, value: &str) -> Self {
        self.and(Ok(Selector::equal(key, value)))
    }

    /// Only those that match a selector in kubectl's syntax.
    pub fn labels(self, selector: &str) -> Self {
        self.and(selector.parse())
    }

    /// Only those that match a selector from an object's spec.
    pub fn matching(self, selector: &LabelSelector) -> Self {
        let labels = selector.match_labels.iter().flatten().fold(self, |query, (key, value)| query.label(key, value));
        selector.match_expressions.iter().flatten().fold(labels, |query, expression| {
            let values = expression.values.clone().unwrap_or_default();
            let test = match expression.operator.as_str() {
                "In" => Ok(Test::In(values)),
                "NotIn" => Ok(Test::NotIn(values)),
                "Exists" => Ok(Test::Exists),
                "DoesNotExist" => Ok(Test::Absent),
                other => Err(Error::config(format_args!("{other:?} is not an operator of a label selector"))),
            };
            query.and(test.map(|test| Selector::default().and(&expression.key, test)))
        })
    }

    /// Only those under `key` in an index that [`Watch::index`](crate::Watch::index) declared.
    pub fn index(mut self, name: &str, key: impl Into<String>) -> Self {
        self.terms.index = Some((name.into(), key.into()));
        self
    }

    fn and(mut self, more: Result<Selector, Error>) -> Self {
        match more {
            Ok(more) => self.terms.labels = self.terms.labels.and_all(more),
            Err(error) => self.terms.mistake = Some(error),
        }
        self
    }
}

impl fmt::Display for Terms {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.place {
            Place::Everywhere => f.write_str("in all namespaces"),
            Place::Local => f.write_str("in this namespace"),
            Place::Namespace(namespace) => write!(f, "in {namespace}"),
        }?;
        if !self.labels.is_empty() {
            write!(f, " with {}", self.labels)?;
        }
        self.index.as_ref().map_or(Ok(()), |(name, key)| write!(f, " by {name}={key}"))
    }
}
