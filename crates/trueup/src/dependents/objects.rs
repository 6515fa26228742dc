//! The work of a dependent that yields Kubernetes objects.

use std::sync::Arc;

use futures::StreamExt;
use serde_json::Value;

use super::{
    Function,
    graph::{AT_A_TIME, Yield},
    readiness::{self, Readiness},
};
use crate::{
    Context, Failure, Result,
    cache::{Entry, Shelf},
    context::{Declared, Input},
    key::token,
    owned::{Desired, Policy, digest},
};

type Ready<P> = Box<dyn Fn(&Shelf, &Entry, &Context<P>) -> Result<bool> + Send + Sync>;

const TTL: &str = "ttlSecondsAfterFinished";

pub(super) struct Objects<P> {
    /// `None` for a type that has no kind of its own, until it is given one.
    pub(super) declared: Option<Declared>,
    pub(super) desired: Function<P, Vec<Value>>,
    pub(super) ready: Option<Ready<P>>,
    pub(super) once: Option<Function<P, String>>,
}

impl<P: Send + Sync> Objects<P> {
    pub(super) async fn apply(&self, cx: &Context<P>, input: &Input, policy: &Policy) -> Result<Yield> {
        let key = self.once.as_ref().map(|key| cx.trust(key(&cx.primary, cx))).transpose()?;
        let bodies = cx.trust((self.desired)(&cx.primary, cx))?;
        let (mut yielded, mut failure) = (Yield::default(), None::<Failure>);
        let mut note = |member: Result<Member>| match member {
            Ok(Member { revision, unready }) => {
                yielded.revision ^= revision;
                // The graver, and of equals the first, so that the condition does not depend on timing.
                let graver = |(new, _): &(Failure, _)| {
                    yielded.unready.as_ref().is_none_or(|(old, _)| new.severity() > old.severity())
                };
                yielded.unready = unready.filter(graver).or(yielded.unready.take());
            }
            Err(new) => failure = Some(failure.take().map_or(new.clone(), |old| old.or_graver(new))),
        };
        let member = |body| self.member(cx, input, policy, key.as_deref(), body);
        match <[Value; 1]>::try_from(bodies) {
            Ok([body]) => note(member(body).await),
            Err(bodies) => {
                let mut members = futures::stream::iter(bodies).map(member).buffered(AT_A_TIME);
                while let Some(member) = members.next().await {
                    note(member);
                }
            }
        }
        failure.map_or(Ok(yielded), Err)
    }

    async fn member(
        &self,
        cx: &Context<P>,
        input: &Input,
        policy: &Policy,
        key: Option<&str>,
        body: Value,
    ) -> Result<Member> {
        if let Some(key) = key {
            return Box::pin(self.once(cx, input, policy, key, body)).await;
        }
        self.apply_one(cx, input, policy, cx.pass.declare(input, body, &policy.dependent)?).await
    }

    async fn apply_one(&self, cx: &Context<P>, input: &Input, policy: &Policy, desired: Desired) -> Result<Member> {
        let entry = cx.pass.writer.apply(&input.view, desired, policy).await?;
        let why = match self.readiness(cx, input, &entry).await? {
            Readiness::Ready => None,
            Readiness::Not(why) => Some(Failure::waiting(why).reason("NotReady")),
            Readiness::Failed(why) => Some(Failure::terminal(why).reason("DependentFailed")),
        };
        let unready = why.map(|why| {
            let since = cx.pass.writer.first.then(|| cx.pass.writer.applied_at(&entry)).flatten();
            (why.about(format_args!("{} {}", input.kind(), entry.name)), since)
        });
        Ok(Member { revision: token((&entry.uid, entry.generation)), unready })
    }

    async fn readiness(&self, cx: &Context<P>, input: &Input, entry: &Arc<Entry>) -> Result<Readiness> {
        let shelf = &input.view.shelf;
        if entry.deleting {
            return Ok(Readiness::Not("it is being deleted".into()));
        }
        if let Some(ready) = &self.ready {
            // A context of its own: the set's other members were computed before this read, and do not rest on it.
            let cx = cx.fork();
            return Ok(if cx.trust(ready(shelf, entry, &cx))? {
                Readiness::Ready
            } else {
                Readiness::Not("its readiness rule is not met".into())
            });
        }
        Ok(match readiness::of(shelf.kind(), entry) {
            Some(readiness) => readiness,
            None if cx.is_dry_run() => Readiness::Ready,
            None if Box::pin(shelf.cluster.has_status(shelf.kind())).await? => {
                Readiness::Not("it has no status yet".into())
            }
            None => Readiness::Ready,
        })
    }

    /// A Job for one key. It gets its time to live only after its completion is on record, or it could complete and
    /// vanish while no pass is looking, and run again.
    async fn once(
        &self,
        cx: &Context<P>,
        input: &Input,
        policy: &Policy,
        key: &str,
        mut body: Value,
    ) -> Result<Member> {
        let writer = &cx.pass.writer;
        if let Some(Value::String(name)) = body.pointer_mut("/metadata/name") {
            *name = format!("{name}-{}", &digest(&[key])[..8]);
        }
        let ttl = body.get_mut("spec").and_then(Value::as_object_mut).and_then(|spec| spec.remove(TTL));
        let desired = cx.pass.declare(input, body, &policy.dependent)?;
        let (name, run) = (desired.name.clone(), digest(&[writer.uid(), desired.name.as_str(), key]));
        if !writer.record()?.is_some_and(|record| record.done.contains(&run)) {
            let member = self.apply_one(cx, input, policy, desired).await?;
            if member.unready.is_some() {
                return Ok(member);
            }
            writer.edit_record(|record| _ = record.done.insert(run.clone())).await?;
        }
        if let Some(job) = input.view.get(&name)?.filter(|job| !job.deleting && writer.owns(input.kind(), job)) {
            writer.keep(&input.view, &job).await?;
            let set = |_: &Entry, job: &mut Value| {
                ttl.iter().for_each(|ttl| job["spec"][TTL] = ttl.clone());
                Ok(())
            };
            writer.patch(&input.view.shelf, job, "", &set).await?;
        }
        Ok(Member { revision: 0, unready: None })
    }
}

struct Member {
    revision: u64,
    unready: Option<(Failure, Option<k8s_openapi::jiff::Timestamp>)>,
}
