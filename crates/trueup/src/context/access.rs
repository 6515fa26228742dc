//! Holds a pass that acts as a ServiceAccount to that account's rights where no request would: in reads from the
//! shared caches, and in starting watches. For any other pass each check is one comparison.

use k8s_openapi::api::core::v1::ServiceAccount;

use super::{Declared, Pass, Role, query::Place};
use crate::{
    Error, ErrorKind, Key,
    cluster::{Account, Question},
    key::{KindId, Name, sealed::Parts},
    owned::Doomed,
    schedule::Why,
};

/// A read of one kind.
#[derive(Clone, Copy)]
pub(super) enum Read<'a> {
    /// Of the object with this namespace and name.
    One(&'a str, &'a str),
    /// Of any one object in this namespace.
    Any(&'a str),
    List(&'a Place),
}

impl<'a> Read<'a> {
    pub(super) fn of(name: &'a Name) -> Self {
        Self::One(name.namespace(), name.name())
    }
}

impl Pass {
    pub(crate) fn act_as(&self, key: &Key<ServiceAccount>) -> Result<(), Error> {
        let (_, namespace, name) = key.parts();
        let account = Account::new(namespace.unwrap_or(self.writer.default_namespace()), name)?;
        self.writer.account.get_or_init(|| account);
        Ok(())
    }

    fn review(&self, account: &Account, cluster: &str, question: Question) -> Result<bool, Error> {
        self.inputs.cache.cluster(cluster)?.review(account, question, || {
            let (schedule, name) = (self.writer.schedule.clone(), self.writer.name.clone());
            Box::new(move || schedule.wake(&name, Why::Cache.into()))
        })
    }

    /// The server lets anybody who may impersonate do so with an account that was deleted.
    pub(crate) fn check_account(&self) -> Result<(), Error> {
        match self.writer.account() {
            Some(account) if !self.review(account, "", Question::Exists)? => {
                Err(Error::new(ErrorKind::Forbidden, format_args!("{account} does not exist: create it")))
            }
            _ => Ok(()),
        }
    }

    pub(super) fn authorise(&self, kind: &KindId, read: Read<'_>) -> Result<(), Error> {
        let Some(account) = self.writer.account() else { return Ok(()) };
        let (verb, namespace, name) = match read {
            Read::One(namespace, name) => ("get", namespace, name),
            Read::Any(namespace) => ("get", namespace, ""),
            Read::List(Place::Everywhere) => ("list", "", ""),
            Read::List(Place::Local) => ("list", self.writer.default_namespace(), ""),
            Read::List(Place::Namespace(namespace)) => ("list", namespace.as_str(), ""),
        };
        let may = |name: &str| {
            let question = Question::May { verb, kind: kind.clone(), namespace: namespace.into(), name: name.into() };
            self.review(account, &kind.cluster, question)
        };
        // The wide question first, since its answer serves every name.
        if may("")? || (!name.is_empty() && may(name)?) {
            return Ok(());
        }
        let what = if name.is_empty() { kind.to_string() } else { format!("{kind} {name}") };
        let place = if namespace.is_empty() { "the whole cluster" } else { namespace };
        let remedy = "grant it that verb, cluster-wide if the kind has no namespace";
        Err(Error::new(ErrorKind::Forbidden, format_args!("{account} may not {verb} {what} in {place}: {remedy}")))
    }

    /// Declares a kind to read. Under an account, its watch waits for a read that is allowed.
    pub(super) fn watch_to_read(&self, declared: Declared) -> Result<(), Error> {
        if self.writer.account().is_none() {
            return self.watch(&declared).map(drop);
        }
        declared.validate()?;
        self.notes.lock().deferred.push(declared);
        Ok(())
    }

    /// Checks a read, and starts the watch that waited for it.
    pub(super) fn admit(&self, kind: &KindId, role: Role, read: Read<'_>) -> Result<(), Error> {
        if self.writer.account().is_none() {
            return Ok(());
        }
        self.authorise(kind, read)?;
        let is_due = |declared: &mut Declared| declared.role == role && declared.kind == *kind;
        let due: Vec<_> = self.notes.lock().deferred.extract_if(.., is_due).collect();
        due.iter().try_for_each(|declared| self.watch(declared).map(drop))
    }

    /// Deletes an object, and returns whether it is done with. A namespace's deletion takes the account and its rights
    /// along with the primary; waiting for them would hang it, and the operator's own rights are not the primary's.
    pub(crate) async fn prune(&self, doomed: &Doomed, with_children: bool) -> Result<bool, Error> {
        let deleting = self.writer.primary.as_ref().is_some_and(|primary| primary.entry.deleting);
        match (self.writer.prune(doomed, with_children).await, self.writer.account()) {
            (Err(error), Some(account)) if deleting && error.kind() == ErrorKind::Forbidden => {
                if Box::pin(self.inputs.cache.cluster("")?.ask(account, &Question::Exists)).await? {
                    return Err(error);
                }
                if doomed.unreferenced {
                    let (kind, name) = (doomed.view.kind(), &doomed.entry.name);
                    let message = format!("{kind} {name} is left behind, since {account} is gone: delete it by hand");
                    tracing::warn!("{message}");
                    self.writer.warn("LeftBehind", &message);
                }
                Ok(true)
            }
            (pruned, _) => pruned,
        }
    }
}
