//! The reads of a [`Context`].

use std::sync::Arc;

use super::{Context, Input, Query, Role, Watch, access::Read};
use crate::{
    Error, ErrorKind, Kind, Lookup, Object, Source,
    cache::Entry,
    key::{KindId, Name},
};

impl<P> Context<P> {
    /// The object from the cache, or `None` if it is absent. The pass runs again when it appears, changes or goes.
    /// The kind must be declared with [`Controller::reads`](crate::Controller::reads).
    pub fn get<K: Object>(&self, key: impl Lookup<K>) -> Result<Option<Arc<K>>, Error> {
        self.by_name(Role::Read, &key)
    }

    /// As [`get`](Self::get), but while the object is absent the pass waits: `?` ends it with `Ready=False` and the
    /// object's name.
    pub fn require<K: Object>(&self, key: impl Lookup<K>) -> Result<Arc<K>, Error> {
        self.by_name(Role::Read, &key)?.ok_or_else(|| {
            let (kind, namespace, name) = key.parts();
            let name = kind.id.name(namespace.unwrap_or(self.pass.writer.default_namespace()), name);
            Error::new(ErrorKind::Missing, format_args!("{} {name} does not exist", kind.id))
        })
    }

    /// The objects that match a query, by namespace and name. One that cannot be decoded, or a namespace that may not
    /// be read, is left out and named in an Event; the pass then prunes nothing.
    pub fn list<K: Object>(&self, query: Query<K>) -> Result<Vec<Arc<K>>, Error> {
        self.reading(&query.kind.id, Role::Read, Read::List(&query.terms.place), &query.terms, |input| {
            Ok(self.decode_all(input, &self.pass.list(input, &query.terms)?))
        })
    }

    /// An object that this primary owns, as last written or seen, or `None` if it has none of that name.
    pub fn owned<K: Object>(&self, key: impl Lookup<K>) -> Result<Option<Arc<K>>, Error> {
        self.by_name(Role::Owned, &key)
    }

    /// All objects of a kind that this primary owns.
    pub fn list_owned<K: Object>(&self, kind: &Kind<K>) -> Result<Vec<Arc<K>>, Error> {
        self.reading(&kind.id, Role::Owned, Read::Any(self.pass.writer.default_namespace()), &"objects", |input| {
            let entries = self.pass.list_owned(input)?;
            entries.iter().try_for_each(|entry| self.pass.authorise(input.kind(), Read::of(&entry.name)))?;
            Ok(self.decode_all(input, &entries))
        })
    }

    /// Declares a kind to read in this pass, where it cannot be known beforehand. The watch is shared, and stops when
    /// no primary's passes ask for it any more. `manifests` cannot know of it: add a
    /// [`rule`](crate::Controller::rule).
    pub fn reads<K: Object>(&self, watch: impl Into<Watch<K>>) -> Result<(), Error> {
        self.failing(self.pass.watch_to_read(watch.into().declared))
    }

    /// As [`reads`](Self::reads), for a kind to [`apply`](Self::apply).
    pub fn owns<K: Object>(&self, watch: impl Into<Watch<K>>) -> Result<(), Error> {
        self.failing(self.pass.watch(&watch.into().owned()).map(drop))
    }

    /// A source's value for a key, or `None` if it has none. The pass runs again when that changes.
    pub fn read<T: PartialEq + Send + Sync + 'static>(
        &self,
        source: &Source<T>,
        key: &str,
    ) -> Result<Option<Arc<T>>, Error> {
        self.pass.describe(format_args!("source {} {key}", source.name()));
        self.failing(self.pass.with_reader(|reader| source.read(reader, key)))
    }

    /// What a [`Source::poll_each`] last gave for this primary. The pass runs again when that changes.
    pub fn polled<T: PartialEq + Send + Sync + 'static>(&self, source: &Source<T>) -> Result<Arc<T>, Error> {
        self.pass.describe(format_args!("source {}", source.name()));
        let primary = self
            .pass
            .writer
            .primary
            .as_ref()
            .ok_or_else(|| Error::config("a global reconciler has no primary to poll for: use `Source::poll_all`"));
        self.failing(
            primary.and_then(|primary| {
                self.pass.with_reader(|reader| source.polled(reader, &primary.shelf, &primary.entry))
            }),
        )
    }

    /// Remembers a failed read, so that nothing is written or pruned on the strength of it.
    fn failing<T>(&self, read: Result<T, Error>) -> Result<T, Error> {
        read.inspect_err(|error| {
            self.failed_read.lock().get_or_insert_with(|| error.clone());
            self.pass.notes.lock().doubt = true;
        })
    }

    fn reading<T: Default>(
        &self,
        kind: &KindId,
        role: Role,
        asked: Read<'_>,
        what: &dyn std::fmt::Display,
        read: impl FnOnce(&Input) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let excused = |input: Arc<Input>| {
            read(&input).or_else(|error| if input.excuses(&error) { Ok(T::default()) } else { Err(error) })
        };
        let input = self.pass.admit(kind, role, asked).and_then(|()| self.pass.input(kind, role, what));
        self.failing(input.and_then(excused))
    }

    fn by_name<K: Object>(&self, role: Role, key: &impl Lookup<K>) -> Result<Option<Arc<K>>, Error> {
        let (kind, namespace, name) = key.parts();
        let asked = Read::One(namespace.unwrap_or(self.pass.writer.default_namespace()), name);
        self.reading(&kind.id, role, asked, &name, |input| {
            let name: Name = self.pass.name(input, namespace, name)?;
            let Some(entry) = self.pass.get(input, &name)? else { return Ok(None) };
            let (object, decoded) =
                input.decode(&entry).inspect_err(|error| self.pass.skipped("Undecodable", error))?;
            if role == Role::Read {
                input.keep_recent(&decoded);
            }
            self.pass.notes.lock().decoded.push(decoded);
            Ok(Some(object))
        })
    }

    fn decode_all<K: Object>(&self, input: &Input, entries: &[Arc<Entry>]) -> Vec<Arc<K>> {
        let decode =
            |entry: &Arc<Entry>| input.decode(entry).inspect_err(|error| self.pass.skipped("Undecodable", error)).ok();
        let (objects, decoded): (_, Vec<_>) = entries.iter().filter_map(decode).unzip();
        self.pass.notes.lock().decoded.extend(decoded);
        objects
    }
}
