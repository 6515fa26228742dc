//! One pass, untyped: its tracked reads, and what it leaves for the steps after it.

use std::{
    any::{Any, TypeId},
    fmt::Display,
    sync::Arc,
    time::Duration,
};

use foldhash::HashMap;
use parking_lot::{Mutex, RwLock};
use serde_json::Value;
use tokio::time::Instant;

use super::{Declared, Input, Inputs, Outcome, Role, access::Read, query::Terms};
use crate::{
    Error, Failure,
    cache::{Decoded, Entry, Index, View},
    key::{KindId, Name, token},
    owned::Writer,
    schedule::{Interest, Reads, Why},
    sources::Reader,
};

/// What set-up steps made, by type.
pub(crate) type Shared = RwLock<HashMap<TypeId, Arc<dyn Any + Send + Sync>>>;

pub(crate) struct Pass {
    pub(crate) writer: Writer,
    pub(crate) inputs: Arc<Inputs>,
    pub(crate) shared: Arc<Shared>,
    pub(crate) attempt: u32,
    /// Whether `cx.apply` takes over strangers' objects.
    pub(crate) adopt: bool,
    pub(crate) notes: Mutex<Notes>,
}

#[derive(Default)]
pub(crate) struct Notes {
    pub(crate) reads: Reads,
    /// The inputs opened at run time that this pass may use.
    pub(super) watching: Vec<Arc<Input>>,
    /// The kinds that are opened only once the pass's account is found to have the right to some read of them.
    pub(super) deferred: Vec<Declared>,
    /// All that the pass decoded.
    pub(crate) decoded: Vec<Arc<Decoded>>,
    /// Something failed or was skipped, so the pass cannot tell what is no longer wanted.
    pub(crate) doubt: bool,
    /// The views that were listed across namespaces, and what each covered then.
    listed: Vec<(Arc<View>, u64)>,
    pub(crate) prune_by_hand: bool,
    /// The status as the user's type has it, before and after the pass.
    pub(crate) status: Option<(Value, Value)>,
    pub(crate) requeue_at: Option<Instant>,
    pub(crate) dependents: Vec<Visited>,
    /// What was read, in words, if somebody is looking.
    pub(crate) described: Option<Vec<String>>,
}

impl Notes {
    pub(crate) fn new(reads: Reads, describe: bool) -> Self {
        Self { reads, described: describe.then(Vec::new), ..Self::default() }
    }

    /// Whether the pass saw all that it asked for. A list lacks the namespaces that have come into scope since, whose
    /// objects would then look unwanted.
    pub(crate) fn saw_all(&self) -> bool {
        !self.doubt && self.listed.iter().all(|(view, coverage)| view.is_current(*coverage))
    }
}

/// One dependent in one pass.
#[derive(Clone)]
pub(crate) struct Visited {
    pub(crate) name: Arc<str>,
    pub(crate) after: Arc<[Arc<str>]>,
    pub(crate) outcome: Outcome,
    pub(crate) tolerated: bool,
    /// What an external dependent observed.
    pub(crate) observed: Vec<Arc<dyn Any + Send + Sync>>,
}

impl Pass {
    /// The declared input of a kind, or the error that names the line to add.
    pub(crate) fn input(&self, kind: &KindId, role: Role, object: &dyn Display) -> Result<Arc<Input>, Error> {
        let fits = |input: &&Arc<Input>| input.declared.role == role && input.declared.kind == *kind;
        let found = self.notes.lock().watching.iter().find(fits).cloned();
        if found.is_none() && self.inputs.cache.cluster("")?.is_offline() {
            return self.watch(&Declared::new(kind.clone(), role));
        }
        found.or_else(|| self.inputs.declared.iter().find(fits).cloned()).ok_or_else(|| {
            let (controller, name) = (self.writer.identity.name(), &kind.kind);
            let (what, method) = if role == Role::Read { ("watch", "reads") } else { ("own", "owns") };
            let line = if kind.plural.is_empty() || !kind.cluster.is_empty() {
                format!(".{method}_with(kind)")
            } else {
                format!(".{method}::<{name}>()")
            };
            Error::config(format_args!(
                "controller {controller:?} used {kind} {object}, but does not {what} that kind: add `{line}`"
            ))
        })
    }

    /// Every input that this pass may use.
    pub(super) fn usable_inputs(&self) -> Vec<Arc<Input>> {
        self.notes.lock().watching.iter().chain(&self.inputs.declared).cloned().collect()
    }

    /// Opens an input for this pass, and keeps it open for as long as the primary's passes use it.
    pub(crate) fn watch(&self, declared: &Declared) -> Result<Arc<Input>, Error> {
        if declared.role == Role::Owned {
            self.authorise(&declared.kind, Read::Any(self.writer.default_namespace()))?;
        }
        let input = self.inputs.at_run_time(declared)?;
        let mut notes = self.notes.lock();
        notes.reads.hold(token(("input", input.topics.state())), || input.clone());
        if !notes.watching.iter().any(|known| Arc::ptr_eq(known, &input)) {
            notes.watching.push(input.clone());
        }
        Ok(input)
    }

    fn register(&self, topic: u64, interest: Interest) {
        self.notes.lock().reads.register(&self.writer.schedule, &self.writer.name, topic, interest);
    }

    pub(crate) fn with_reader<T>(&self, read: impl FnOnce(Reader<'_>) -> T) -> T {
        read(Reader {
            schedule: &self.writer.schedule,
            reads: &mut self.notes.lock().reads,
            primary: &self.writer.name,
        })
    }

    pub(super) fn describe(&self, read: std::fmt::Arguments<'_>) {
        if let Some(described) = self.notes.lock().described.as_mut().filter(|described| described.len() < 50) {
            described.push(read.to_string());
        }
    }

    fn follow_state(&self, input: &Input) {
        self.register(input.topics.state(), Interest { why: Why::Cache, selector: None });
    }

    /// Reads an input. If it cannot answer, the pass runs again when it can.
    pub(crate) fn when_readable<T>(&self, input: &Input, read: impl Fn() -> Result<T, Error>) -> Result<T, Error> {
        read().or_else(|_| {
            // Once more after registering: it may have become readable between the two.
            self.follow_state(input);
            read()
        })
    }

    pub(crate) fn name(&self, input: &Input, namespace: Option<&str>, name: &str) -> Result<Name, Error> {
        self.when_readable(input, || input.view.check_attached())?;
        Ok(input.kind().name(namespace.unwrap_or(self.writer.default_namespace()), name))
    }

    fn look_at(&self, object: u64) {
        self.writer.state.lock().looked_at.insert(object);
    }

    pub(super) fn get(&self, input: &Input, name: &Name) -> Result<Option<Arc<Entry>>, Error> {
        self.describe(format_args!("{} {name}", input.kind()));
        self.look_at(input.kind().object(name));
        if input.declared.role == Role::Owned {
            let entry =
                self.when_readable(input, || input.get(name))?.filter(|entry| self.writer.owns(input.kind(), entry));
            return Ok(entry.or_else(|| self.writer.found(input.kind(), name)));
        }
        // Register before reading: an event between the two would otherwise be lost. A global reconciler reads many
        // objects, and is paced as if it had listed them.
        let why = if self.writer.primary.is_some() { Why::Read } else { Why::Listed };
        self.register(input.topics.name(name), Interest { why, selector: None });
        self.when_readable(input, || input.get(name))
    }

    pub(super) fn list(&self, input: &Input, terms: &Terms) -> Result<Vec<Arc<Entry>>, Error> {
        self.describe(format_args!("{} {terms}", input.kind()));
        self.look_at(input.kind().identity());
        self.when_readable(input, || input.view.check_attached())?;
        let Some(namespace) = terms.place.namespace(input.kind(), self.writer.default_namespace()) else {
            return Ok(Vec::new());
        };
        let route = input.route(terms)?;
        let interest =
            Interest { why: Why::Listed, selector: (!terms.labels.is_empty()).then(|| Arc::new(terms.labels.clone())) };
        for key in route.keys.iter().copied().map(Some).chain(route.keys.is_empty().then_some(None)) {
            self.register(input.topics.list(key, namespace), interest.clone());
        }
        if namespace.is_empty() {
            self.follow_state(input);
            let listed = &mut self.notes.lock().listed;
            if !listed.iter().any(|(view, _)| Arc::ptr_eq(view, &input.view)) {
                listed.push((input.view.clone(), input.view.coverage()));
            }
        }
        let listing = self.when_readable(input, || input.list(namespace, terms, &route))?;
        listing.gaps.iter().for_each(|gap| self.skipped("Forbidden", gap));
        Ok(listing.entries)
    }

    /// The objects of one kind that name the primary.
    pub(crate) fn naming_us(&self, input: &Input, topics: &[u64], namespace: &str) -> Result<Vec<Arc<Entry>>, Error> {
        let list =
            || input.view.list(if input.kind().namespaced { namespace } else { "" }, Some((&Index::Owner, topics)));
        let mut entries = self.when_readable(input, list)?.entries;
        // What the pass read may have lost a namespace that this view is about to.
        entries.retain(|entry| !input.kind().namespaced || input.view.wants(entry.name.namespace()));
        Ok(entries)
    }

    pub(super) fn list_owned(&self, input: &Input) -> Result<Vec<Arc<Entry>>, Error> {
        self.look_at(input.kind().identity());
        let mut entries = self.naming_us(input, &self.writer.owner_topics(), "")?;
        entries.retain(|entry| self.writer.owns(input.kind(), entry));
        Ok(entries)
    }

    /// Reports what a list left out. The pass may still write, but not prune.
    pub(super) fn skipped(&self, reason: &str, error: &Error) {
        self.writer.warn(reason, error);
        self.notes.lock().doubt = true;
    }

    pub(crate) fn requeue_at(&self, at: Instant) {
        let requeue_at = &mut self.notes.lock().requeue_at;
        *requeue_at = Some(requeue_at.map_or(at, |other| other.min(at)));
    }

    /// Turns a wait into a timeout once it has lasted for `limit`. `began` says when, if no pass has waited before.
    pub(crate) fn limit_wait(
        &self,
        wait: Failure,
        id: u64,
        limit: Duration,
        began: impl FnOnce() -> Instant,
    ) -> Failure {
        let began = self.notes.lock().reads.hold(token(("wait", id)), began).copied();
        match began.and_then(|began| began.checked_add(limit)) {
            Some(deadline) if deadline <= Instant::now() => wait.timed_out(limit),
            deadline => {
                deadline.into_iter().for_each(|deadline| self.requeue_at(deadline));
                wait
            }
        }
    }
}
