//! [`Context`], the typed face of a pass.

mod access;
mod given;
mod input;
mod inputs;
#[cfg(test)]
mod model;
mod pass;
mod query;
mod reads;
#[cfg(feature = "webhooks")]
mod untracked;
mod watch;
mod writes;

use std::{
    any::{Any, TypeId, type_name},
    fmt::Display,
    sync::Arc,
    time::Duration,
};

use kube::core::object::HasStatus;
use parking_lot::Mutex;
use serde::{Serialize, de::DeserializeOwned};

#[cfg(feature = "webhooks")]
pub(crate) use self::untracked::Untracked;
pub use self::{given::Given, query::Query, watch::Watch};
pub(crate) use self::{
    input::Input,
    inputs::Inputs,
    pass::{Notes, Pass, Shared, Visited},
    watch::{Declared, Role, WakeWhen},
    writes::to_json,
};
use crate::{Error, Failure, Held, Object, key::Name, owned::Note};

/// The longest delay that is taken as given.
pub(crate) const FAR: Duration = Duration::from_hours(24 * 365);

/// One pass's view of the world: cached reads, writes, status and Events.
///
/// Reads never block, and decide when the pass runs again. After a read has failed, even if the error is swallowed,
/// the context refuses to write, and the pass fails with that error.
pub struct Context<P> {
    pub(crate) pass: Arc<Pass>,
    pub(crate) primary: Arc<P>,
    /// Each dependent has a context of its own, so that its failed read holds back no other.
    failed_read: Mutex<Option<Error>>,
    /// In cleanup, the dependents, which this layer does not know the type of.
    pub(crate) graph: Option<Arc<dyn Any + Send + Sync>>,
}

/// What became of a dependent in this pass.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Outcome {
    /// It matches its desired state and is ready. In teardown: it is gone.
    Ready,
    /// Its `when` is false, or its optional kind is not installed.
    Off,
    /// It matches its desired state and is not ready. In teardown: it is still there.
    NotReady(Failure),
    /// It was not applied, because one before it is not ready.
    Blocked,
    /// It could not be applied or removed, or waits for an input.
    Failed(Failure),
}

impl<P> Context<P> {
    pub(crate) fn new(pass: Arc<Pass>, primary: Arc<P>) -> Self {
        Self { pass, primary, failed_read: Mutex::default(), graph: None }
    }

    /// A context for another part of the same pass.
    pub(crate) fn fork(&self) -> Self {
        Self::new(self.pass.clone(), self.primary.clone())
    }

    pub(crate) fn check_reads(&self) -> Result<(), Error> {
        self.failed_read.lock().clone().map_or(Ok(()), Err)
    }

    /// What user code returned, unless it rests on a read that failed.
    pub(crate) fn trust<T>(&self, result: Result<T, Failure>) -> Result<T, Failure> {
        match (result, self.check_reads()) {
            // Its own error says more, but a conclusion drawn from a failed read must not pass for one.
            (Err(failure), Err(error)) if failure.kind() == Some(error.kind()) => Err(failure),
            (_, Err(error)) => Err(error.into()),
            (result, Ok(())) => result,
        }
    }

    /// Edits the primary's status, starting from what is stored. It is written once, at the end of the pass, if it
    /// changed, also when the pass fails. For a built-in primary, use [`patch_status`](Self::patch_status).
    pub fn update_status(&self, edit: impl FnOnce(&mut P::Status))
    where
        P: HasStatus<Status: Clone + Default + Serialize + DeserializeOwned>,
    {
        let (stored, earlier) = (self.primary.status(), self.pass.notes.lock().status.clone());
        let edited = earlier.as_ref().and_then(|(_, after)| serde::Deserialize::deserialize(after).ok());
        let mut status: P::Status = edited.or_else(|| stored.cloned()).unwrap_or_default();
        edit(&mut status);
        // Most passes change nothing, and text is cheaper to make than a `Value`.
        let is_same =
            |stored| serde_json::to_vec(&status).is_ok_and(|now| serde_json::to_vec(stored).ok() == Some(now));
        if self.check_reads().is_ok() && (earlier.is_some() || !stored.is_some_and(is_same)) {
            let before = earlier.map_or_else(|| serde_json::to_value(stored).unwrap_or_default(), |(before, _)| before);
            match serde_json::to_value(status) {
                Ok(after) => self.pass.notes.lock().status = Some((before, after)),
                Err(_) => *self.failed_read.lock() = Some(Error::config("the status cannot be written as JSON")),
            }
        }
    }

    /// Runs the primary again after this long at the latest.
    pub fn requeue_after(&self, delay: Duration) {
        self.pass.requeue_at(tokio::time::Instant::now() + delay.min(FAR));
    }

    /// 1, and one more with each retry after a failure. A pass that an event starts during the wait uses up none.
    pub fn attempt(&self) -> u32 {
        self.pass.attempt
    }

    /// The operator's own namespace.
    pub fn operator_namespace(&self) -> &str {
        &self.pass.inputs.cache.namespace
    }

    /// Whether this pass is part of `plan`. The SDK's writes and the client's are then dry runs; guard your own effects.
    pub fn is_dry_run(&self) -> bool {
        self.pass.writer.is_dry_run()
    }

    /// A plain client, for what the SDK does not do. Its reads wake nothing, and it needs rights of its own
    /// ([`Controller::rule`](crate::Controller::rule)). It stops writing when leadership ends.
    pub fn client(&self) -> Result<kube::Client, Error> {
        self.client_in("")
    }

    /// As [`client`](Self::client), for a cluster that was given to [`Operator::cluster`](crate::Operator::cluster).
    pub fn client_in(&self, cluster: &str) -> Result<kube::Client, Error> {
        self.check_reads()?;
        self.pass.inputs.cache.cluster(cluster)?.client(self.pass.writer.permit.clone(), self.pass.writer.account())
    }

    /// What a [`setup`](crate::Operator::setup) step made, by its type. The operator's [`Handle`](crate::Handle) is
    /// always there.
    pub fn shared<T: Any + Send + Sync>(&self) -> Result<Arc<T>, Error> {
        shared_value(&self.pass.shared)
    }

    /// What became of a dependent, by its name. `None` if there is no such dependent, or it has not been visited yet.
    pub fn outcome(&self, dependent: &str) -> Option<Outcome> {
        self.visited(dependent, |visited| visited.outcome.clone())
    }

    /// Leaves a dependent out of the primary's conditions in this pass. If it failed it is still retried, and still
    /// nothing is pruned.
    pub fn tolerate(&self, dependent: &str) {
        self.visited(dependent, |visited| visited.tolerated = true);
    }

    pub(crate) fn visited<T>(&self, dependent: &str, with: impl FnOnce(&mut Visited) -> T) -> Option<T> {
        self.pass.notes.lock().dependents.iter_mut().find(|visited| *visited.name == *dependent).map(with)
    }

    /// Records a Normal Event on the primary. One that pass after pass repeats is recorded once.
    pub fn event(&self, reason: &str, message: impl Display) {
        self.pass.writer.note(Note {
            about: None,
            warning: false,
            reason: reason.into(),
            message: message.to_string(),
        });
    }

    /// Records a Warning Event on the primary. One that pass after pass repeats is recorded once.
    pub fn warn(&self, reason: &str, message: impl Display) {
        self.pass.writer.warn(reason, &message);
    }

    /// Records a Warning Event on an object that the pass has read.
    pub fn warn_about<K: Object>(&self, object: &impl Held<K>, reason: &str, message: impl Display) {
        if let Ok(located) = self.locate(object.borrow()) {
            let about = Some((located.shelf.kind().clone(), located.entry.name.clone(), located.entry.uid.to_string()));
            self.pass.writer.note(Note { about, warning: true, reason: reason.into(), message: message.to_string() });
        }
    }
}

pub(crate) fn shared_value<T: Any + Send + Sync>(shared: &Shared) -> Result<Arc<T>, Error> {
    let found = shared.read().get(&TypeId::of::<T>()).cloned().and_then(|value| value.downcast().ok());
    found.ok_or_else(|| {
        Error::config(format_args!("no set-up step made a {}: add `.setup(…)` to the operator", type_name::<T>()))
    })
}

fn name_of(object: &impl Object) -> Name {
    let meta = object.meta();
    Name::new(meta.namespace.as_deref().unwrap_or_default(), meta.name.as_deref().unwrap_or_default())
}
