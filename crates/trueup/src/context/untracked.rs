//! Reads of the shared caches that belong to no pass, and so wake nothing.

use std::sync::Arc;

use parking_lot::Mutex;

use super::{Declared, Input, Query, input::Topics};
use crate::{
    Error, Lookup, Object,
    cache::{Cache, Entry, LiveScope, ViewSpec},
    key::KindId,
};

pub(crate) struct Untracked(Vec<Input>);

impl Untracked {
    pub(crate) fn open(cache: &Cache, scope: &Arc<LiveScope>, declared: &[Declared]) -> Result<Self, Error> {
        let open = |declared: &Declared| {
            let scopes = declared.scopes.iter().map(|own| match own {
                Some(own) => LiveScope::of(cache, own, Some(scope)),
                None => Ok(scope.clone()),
            });
            let Declared { kind, filter, optional, .. } = declared.clone();
            let view =
                cache.open(ViewSpec { kind, filter, scopes: scopes.collect::<Result<_, _>>()?, optional }, |_| ())?;
            Ok(Input { topics: Topics(fastrand::u64(..)), declared: declared.clone(), view, recent: Mutex::default() })
        };
        declared.iter().map(open).collect::<Result<_, Error>>().map(Self)
    }

    /// The kinds whose watches have neither synced nor failed.
    pub(crate) fn unsettled(&self) -> impl Iterator<Item = &KindId> {
        self.0.iter().filter(|input| !input.view.is_settled()).map(|input| &input.declared.kind)
    }

    /// `local` is the namespace of a bare name.
    pub(crate) fn get<K: Object>(&self, key: &impl Lookup<K>, local: &str) -> Result<Option<Arc<K>>, Error> {
        let (kind, namespace, name) = key.parts();
        self.reading(&kind.id, |input| {
            let Some(entry) = input.get(&input.kind().name(namespace.unwrap_or(local), name))? else { return Ok(None) };
            let (object, decoded) = input.decode(&entry)?;
            input.keep_recent(&decoded);
            Ok(Some(object))
        })
    }

    pub(crate) fn list<K: Object>(&self, Query { kind, terms }: &Query<K>, local: &str) -> Result<Vec<Arc<K>>, Error> {
        self.reading(&kind.id, |input| {
            let Some(namespace) = terms.place.namespace(input.kind(), local) else { return Ok(Vec::new()) };
            let listing = input.list(namespace, terms, &input.route(terms)?)?;
            listing.gaps.into_iter().next().map_or(Ok(()), Err)?;
            let decode = |entry: &Arc<Entry>| input.decode(entry).inspect_err(|error| tracing::warn!("{error}")).ok();
            Ok(listing.entries.iter().filter_map(decode).map(|(object, _)| object).collect())
        })
    }

    fn reading<T: Default>(&self, kind: &KindId, read: impl FnOnce(&Input) -> Result<T, Error>) -> Result<T, Error> {
        let undeclared = || {
            Error::config(format_args!(
                "the webhook read {kind}, but does not watch it: add `.reads::<{}>()`",
                kind.kind
            ))
        };
        let input = self.0.iter().find(|input| input.declared.kind == *kind).ok_or_else(undeclared)?;
        let answer = input.view.check_attached().and_then(|()| read(input));
        answer.or_else(|error| if input.excuses(&error) { Ok(T::default()) } else { Err(error) })
    }
}
