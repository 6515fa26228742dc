//! Resources outside Kubernetes. The intent is on record before one is created, and its ID as soon as it is known, so
//! that whenever the operator dies none is created twice and none is lost.

use std::{sync::Arc, time::Duration};

use foldhash::HashMap;
use futures::{FutureExt, StreamExt, future::BoxFuture};
use k8s_openapi::jiff::Timestamp;
use serde_json::json;
use tokio_util::task::AbortOnDropHandle;

use super::{
    Function, Node,
    graph::{AT_A_TIME, Claims, Yield},
};
use crate::{
    Context, Error, Failure, Result,
    context::Pass,
    error::Severity,
    key::token,
    owned::{FORGET, Planned, Policy, Recorded, digest},
    schedule::{Cause, Why},
    sources::{Poller, SourceHealth},
};

/// A system outside Kubernetes that holds resources of one sort, for
/// [`Dependent::external`](crate::Dependent::external).
pub trait External: Send + Sync + 'static {
    /// What a resource should be like. It is never stored, so it may hold a password.
    type Desired: Send + Sync + 'static;
    /// What a resource is like. A poll that finds it changed starts a pass.
    type Observed: PartialEq + Send + Sync + 'static;

    /// How long a new resource may take to show in [`observe`](Self::observe) and [`find`](Self::find). Until then,
    /// not seeing it is no reason to create it again. Default: 30 seconds.
    const LAG: Duration = Duration::from_secs(30);

    /// Tells a resource from the dependent's others. When it changes, the old resource is deleted and a new one
    /// created. It is stored, so it may hold no secret.
    fn identity(&self, desired: &Self::Desired) -> String;

    /// Creates a resource, and returns its ID. Hand [`ExternalRef::key`] to the system, as an idempotency token or a
    /// tag. Return [`Failure::waiting`] or [`Failure::terminal`] only if it is certain that nothing was created; after
    /// any other error the resource is looked for with [`find`](Self::find).
    fn create(&self, resource: &ExternalRef, desired: &Self::Desired) -> impl Future<Output = Result<String>> + Send;

    /// The ID of the resource that was created under [`ExternalRef::key`], or `None` if there is none. Default: the
    /// system cannot tell, so the primary stalls with the reason `UnknownOutcome` and nothing is created again.
    fn find(&self, resource: &ExternalRef) -> impl Future<Output = Result<Option<String>>> + Send {
        let (identity, key) = (&resource.identity, &resource.key);
        let remedy =
            format!("look in that system, delete it if it is there, then annotate the primary with {FORGET}={key}");
        std::future::ready(Err(Failure::terminal(format_args!(
            "{identity:?} may or may not have been created: {remedy}"
        ))
        .reason("UnknownOutcome")))
    }

    /// The state of the resource with this ID, or `None` if it does not exist. Not being able to tell is an error.
    fn observe(&self, id: &str) -> impl Future<Output = Result<Option<Self::Observed>>> + Send;

    /// Whether the resource needs no update.
    fn matches(&self, desired: &Self::Desired, observed: &Self::Observed) -> bool;

    /// Makes the resource match.
    fn update(
        &self,
        id: &str,
        desired: &Self::Desired,
        observed: &Self::Observed,
    ) -> impl Future<Output = Result<()>> + Send;

    /// Deletes the resource. It counts as gone once [`observe`](Self::observe) gives `None`.
    fn delete(&self, id: &str) -> impl Future<Output = Result<()>> + Send;

    /// Whether those after it may go on. Default: as soon as it exists.
    fn is_ready(&self, observed: &Self::Observed) -> bool {
        _ = observed;
        true
    }
}

/// An external resource that has no ID yet.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ExternalRef {
    /// What [`External::identity`] gave.
    pub identity: String,
    /// 32 hexadecimal digits that are the same for every attempt to create this resource, and for no other.
    pub key: String,
}

impl From<&Recorded> for ExternalRef {
    fn from(recorded: &Recorded) -> Self {
        Self { identity: recorded.identity.clone(), key: recorded.key.clone() }
    }
}

impl<P> Context<P> {
    /// What an external dependent observed in this pass, for each of its resources that exists.
    pub fn observed<E: External>(&self, dependent: &str) -> Vec<Arc<E::Observed>> {
        let observed = self.visited(dependent, |visited| visited.observed.clone());
        observed.into_iter().flatten().filter_map(|observed| observed.downcast().ok()).collect()
    }
}

pub(super) trait AnyExternal<P>: Send + Sync {
    fn poll(&mut self, interval: Duration);

    fn health(&self) -> Option<SourceHealth>;

    fn apply<'a>(
        &'a self,
        cx: &'a Context<P>,
        node: &'a Node<P>,
        policy: &'a Policy,
        claims: &'a Claims,
    ) -> BoxFuture<'a, Result<Yield>>;

    /// Deletes a resource. Returns whether it is gone.
    fn delete<'a>(&'a self, pass: &'a Pass, recorded: &'a Recorded) -> BoxFuture<'a, Result<bool>>;
}

pub(super) struct Externals<P, E: External> {
    name: Arc<str>,
    system: Arc<E>,
    desired: Function<P, Vec<E::Desired>>,
    poller: Option<Poller>,
}

/// Held for as long as a resource is in use and known to have existed.
struct Seen {
    _poll: Option<AbortOnDropHandle<()>>,
}

impl<P, E: External> Externals<P, E> {
    pub(super) fn new(name: &str, system: E, desired: Function<P, Vec<E::Desired>>) -> Self {
        Self { name: name.into(), system: Arc::new(system), desired, poller: None }
    }

    /// Whether the system may not be showing the resource yet.
    fn is_lagging(&self, pass: &Pass, recorded: &Recorded) -> bool {
        let age = Timestamp::now().as_second().saturating_sub(recorded.since).unsigned_abs();
        !E::LAG.is_zero() && age <= E::LAG.as_secs() && !pass.notes.lock().reads.holds(token(&recorded.key))
    }

    /// Gives an entry that has no ID the one that the system has for its key, if any.
    async fn identified(&self, pass: &Pass, mut recorded: Recorded) -> Result<Recorded> {
        if recorded.id.is_none()
            && let Some(id) = self.system.find(&(&recorded).into()).await?
        {
            (recorded.id, recorded.since) = (Some(id), Timestamp::now().as_second());
            store(pass, &recorded).await?;
        }
        Ok(recorded)
    }

    async fn create(&self, pass: &Pass, mut intent: Recorded, desired: &E::Desired) -> Result<Recorded> {
        (intent.id, intent.since) = (None, Timestamp::now().as_second());
        store(pass, &intent).await?;
        pass.writer.permit.check()?;
        let created = self.system.create(&(&intent).into(), desired).await;
        // The lag counts from the end of the call, which may itself have taken longer.
        intent.since = Timestamp::now().as_second();
        match created {
            Ok(id) => intent.id = Some(id),
            Err(failure)
                if failure.kind().is_none() && matches!(failure.severity(), Severity::Waiting | Severity::Terminal) =>
            {
                strike(pass, &intent).await?;
                return Err(failure.unwatched());
            }
            Err(failure) => {
                store(pass, &intent).await?;
                return Err(failure);
            }
        }
        store(pass, &intent).await?;
        Ok(intent)
    }

    /// Makes one resource match. `fresh` is its entry if it had none yet.
    async fn converge(
        &self,
        pass: &Pass,
        known: Option<Recorded>,
        fresh: Recorded,
        desired: E::Desired,
    ) -> Result<Option<Arc<E::Observed>>> {
        let (mut recorded, mut observed) = (fresh, None);
        if let Some(known) = known {
            let known = self.identified(pass, known).await?;
            let current =
                Recorded { id: known.id.clone(), key: known.key.clone(), since: known.since, ..recorded.clone() };
            if current.id.is_some() && current != known {
                store(pass, &current).await?;
            }
            if let Some(id) = &current.id {
                observed = self.system.observe(id).await?;
            }
            if observed.is_none() && self.is_lagging(pass, &current) {
                return Ok(None);
            }
            if observed.is_some() || current.id.is_none() {
                recorded = current;
            } else {
                // It is gone for good, and the system may answer its old key with the dead resource.
                strike(pass, &current).await?;
            }
        }
        let differs = observed.as_ref().is_none_or(|observed| !self.system.matches(&desired, observed));
        if differs && pass.writer.is_dry_run() {
            plan(pass, &recorded, observed.as_ref().map(|_| "as observed"), Some("as desired"));
            return Ok(observed.map(Arc::new));
        }
        match observed.as_ref().zip(recorded.id.as_ref()) {
            None => recorded = self.create(pass, recorded, &desired).await?,
            Some((observed, id)) if differs => {
                pass.writer.permit.check()?;
                self.system.update(id, &desired, observed).await?;
            }
            Some(_) => {}
        }
        let id = recorded.id.clone().unwrap_or_default();
        if differs {
            observed = self.system.observe(&id).await?;
        }
        let observed = observed.map(Arc::new);
        if let Some(observed) = &observed {
            let seen = Seen { _poll: self.poller.clone().map(|poller| self.watch(pass, poller, id, observed.clone())) };
            pass.notes
                .lock()
                .reads
                .hold(token(&recorded.key), || None)
                .into_iter()
                .zip([seen])
                .for_each(|(held, seen)| *held = Some(seen));
        }
        Ok(observed)
    }

    /// Polls a resource, and wakes the primary when it is no longer as this pass saw it.
    fn watch(&self, pass: &Pass, poller: Poller, id: String, seen: Arc<E::Observed>) -> AbortOnDropHandle<()> {
        let (system, schedule, primary) = (self.system.clone(), pass.writer.schedule.clone(), pass.writer.name.clone());
        AbortOnDropHandle::new(tokio::spawn(async move {
            tokio::time::sleep(poller.jittered()).await;
            let mut last = Some(Some(seen));
            let report = |polled: Result<Option<E::Observed>, Error>| {
                let polled = polled.ok().map(|observed| observed.map(Arc::new));
                if std::mem::replace(&mut last, polled.clone()) != polled {
                    schedule.wake(
                        &primary,
                        Cause { subject: Some((poller.name.clone(), primary.clone())), ..Why::Source.into() },
                    );
                }
            };
            poller.run(|| system.observe(&id).boxed(), report).await;
        }))
    }

    async fn apply_all(&self, cx: &Context<P>, node: &Node<P>, policy: &Policy, claims: &Claims) -> Result<Yield> {
        let (pass, writer) = (&*cx.pass, &cx.pass.writer);
        let members = cx.trust((self.desired)(&cx.primary, cx))?;
        if !members.is_empty() {
            writer.hold_for_teardown().await?;
        }
        let recorded = writer
            .record()?
            .into_iter()
            .flat_map(|record| record.externals)
            .filter(|recorded| node.answers_to(&recorded.dependent));
        let mut known: HashMap<_, _> = recorded.map(|recorded| (recorded.identity.clone(), recorded)).collect();
        let mut work = Vec::new();
        for desired in members {
            let identity = self.system.identity(&desired);
            if !claims.lock().insert((self.name.clone(), identity.clone())) {
                return Err(Error::config(format_args!("two resources have the identity {identity:?}")).into());
            }
            let key = digest(&[
                writer.uid(),
                &self.name,
                &identity,
                &fastrand::u128(..).to_string(),
                &Timestamp::now().to_string(),
            ]);
            let (dependent, uid, retain) = (self.name.to_string(), writer.uid().into(), policy.retain == Some(true));
            let fresh = Recorded {
                dependent,
                identity: identity.clone(),
                uid,
                key,
                id: None,
                since: 0,
                rank: policy.rank,
                retain,
            };
            let converged = self.converge(pass, known.remove(&identity), fresh, desired);
            work.push(async move { (identity, converged.await) }.boxed());
        }
        let (mut yielded, mut failure, mut members) =
            (Yield::default(), None::<Failure>, futures::stream::iter(work).buffered(AT_A_TIME));
        while let Some((identity, converged)) = members.next().await {
            match converged {
                Ok(observed) => {
                    if !observed.as_ref().is_some_and(|observed| self.system.is_ready(observed)) {
                        let mut why = Failure::waiting(format_args!("{identity:?} is not ready")).reason("NotReady");
                        why.0.unwatched = observed.is_none() || self.poller.is_none();
                        yielded.unready =
                            Some((yielded.unready.take().map_or(why.clone(), |(first, _)| first.or_graver(why)), None));
                    }
                    yielded.observed.extend(observed.map(|observed| observed as _));
                }
                Err(new) => failure = Some(failure.map_or(new.clone(), |old| old.or_graver(new))),
            }
        }
        failure.map_or(Ok(yielded), Err)
    }

    async fn delete_one(&self, pass: &Pass, recorded: &Recorded) -> Result<bool> {
        if pass.writer.is_dry_run() {
            plan(pass, recorded, Some("as observed"), None);
            return Ok(true);
        }
        let recorded = &self.identified(pass, recorded.clone()).await?;
        let (mut exists, mut existed) = (false, false);
        if let Some(id) = &recorded.id
            && self.system.observe(id).await?.is_some()
        {
            pass.notes.lock().reads.hold(token(&recorded.key), || None::<Seen>);
            pass.writer.permit.check()?;
            self.system.delete(id).await?;
            (exists, existed) = (self.system.observe(id).await?.is_some(), true);
        }
        if exists || (!existed && self.is_lagging(pass, recorded)) {
            return Ok(false);
        }
        strike(pass, recorded).await?;
        Ok(true)
    }
}

impl<P: Send + Sync + 'static, E: External> AnyExternal<P> for Externals<P, E> {
    fn poll(&mut self, interval: Duration) {
        self.poller = Some(Poller::new(&self.name, interval));
    }

    fn health(&self) -> Option<SourceHealth> {
        self.poller.as_ref().map(Poller::report)
    }

    fn apply<'a>(
        &'a self,
        cx: &'a Context<P>,
        node: &'a Node<P>,
        policy: &'a Policy,
        claims: &'a Claims,
    ) -> BoxFuture<'a, Result<Yield>> {
        self.apply_all(cx, node, policy, claims).boxed()
    }

    fn delete<'a>(&'a self, pass: &'a Pass, recorded: &'a Recorded) -> BoxFuture<'a, Result<bool>> {
        self.delete_one(pass, recorded).boxed()
    }
}

impl<P> Node<P> {
    pub(super) fn answers_to(&self, name: &str) -> bool {
        **self.name() == *name || self.formerly.iter().any(|former| former == name)
    }
}

/// Puts an entry on record, unless another attempt holds its place: then this pass read a stale record.
async fn store(pass: &Pass, recorded: &Recorded) -> Result<(), Error> {
    let is_rival = |other: &Recorded| {
        other.key != recorded.key && (&other.dependent, &other.identity) == (&recorded.dependent, &recorded.identity)
    };
    pass.writer
        .edit_record(|record| match record.externals.iter().position(|known| known.key == recorded.key) {
            Some(at) => record.externals[at] = recorded.clone(),
            None if record.externals.iter().any(is_rival) => {}
            None => record.externals.push(recorded.clone()),
        })
        .await?;
    match pass.writer.record()?.is_some_and(|record| record.externals.iter().any(is_rival)) {
        true => {
            Err(Error::new(crate::ErrorKind::Conflict, format_args!("{:?} is already on record", recorded.identity)))
        }
        false => Ok(()),
    }
}

pub(super) async fn strike(pass: &Pass, recorded: &Recorded) -> Result<(), Error> {
    pass.writer.edit_record(|record| record.externals.retain(|known| known.key != recorded.key)).await
}

fn plan(pass: &Pass, recorded: &Recorded, before: Option<&str>, after: Option<&str>) {
    let [before, after] = [before, after].map(|state| state.map(|state| json!({"state": state})));
    pass.writer.state.lock().planned.push(Planned {
        kind: None,
        name: format!("{} {}", recorded.dependent, recorded.identity),
        before,
        after,
    });
}
