//! The order among dependents, and one walk through them: each starts as soon as those before it have ended.

use std::{panic::AssertUnwindSafe, sync::Arc};

use foldhash::HashMap;
use futures::{FutureExt, StreamExt, stream::FuturesUnordered};
use parking_lot::Mutex;

use super::{Node, Work};
use crate::{
    Context, Error, Failure, Outcome, Result,
    context::{Declared, Visited},
    key::token,
    owned::{CLEANUP, Policy},
    sources::SourceHealth,
};

/// The most members of a set that are worked on at a time.
pub(super) const AT_A_TIME: usize = 16;

pub(crate) struct Graph<P> {
    /// Each after all that it comes after.
    pub(super) nodes: Vec<Placed<P>>,
    /// Its kinds are opened by the passes that use it.
    pub(super) at_run_time: bool,
}

pub(super) struct Placed<P> {
    pub(super) node: Arc<Node<P>>,
    pub(super) rank: u32,
    before: Vec<usize>,
}

/// What one dependent's work leaves behind.
#[derive(Default)]
pub(super) struct Yield {
    /// Why it is not ready, and since when by the server's record it has been as it is.
    pub(super) unready: Option<(Failure, Option<k8s_openapi::jiff::Timestamp>)>,
    /// Stands for the desired state, so that a change restarts the wait.
    pub(super) revision: u64,
    pub(super) observed: Vec<Arc<dyn std::any::Any + Send + Sync>>,
}

/// The dependent and the identity of each external resource that a pass yielded.
pub(crate) type Claims = Mutex<foldhash::HashSet<(Arc<str>, String)>>;

impl<P> Node<P> {
    pub(super) fn name(&self) -> &Arc<str> {
        &self.policy.dependent
    }

    pub(crate) fn declared(&self) -> Option<&Declared> {
        if let Work::Objects(objects) = &self.work { objects.declared.as_ref() } else { None }
    }

    pub(crate) fn is_external(&self) -> bool {
        matches!(self.work, Work::External(_))
    }

    /// Whether it keeps anything in the primary's record.
    pub(crate) fn needs_record(&self) -> bool {
        !matches!(&self.work, Work::Objects(objects) if objects.once.is_none())
    }

    pub(crate) fn health(&self) -> Option<SourceHealth> {
        if let Work::External(external) = &self.work { external.health() } else { None }
    }

    fn validate(&self) -> Result<(), Error> {
        let refuse = |why: &str| Err(Error::config(format_args!("the dependent {:?} {why}", self.name())));
        if self.name().is_empty() || &**self.name() == CLEANUP {
            return refuse("needs another name");
        }
        if let Some(pointer) = self.policy.yielded.iter().find(|pointer| !pointer.starts_with('/') || pointer.len() < 2)
        {
            return refuse(&format!(
                "has `.initial({pointer:?})`, which is not a JSON pointer such as \"/spec/replicas\""
            ));
        }
        match self.declared() {
            None if !self.is_external() => refuse("has no kind: add `.watch(Kind::named(…))`"),
            declared => declared.map_or(Ok(()), Declared::validate),
        }
    }
}

impl<P: Send + Sync + 'static> Graph<P> {
    pub(crate) fn new(nodes: Vec<Arc<Node<P>>>, at_run_time: bool) -> Result<Self, Error> {
        let mut place = HashMap::<&str, Option<usize>>::default();
        for node in &nodes {
            node.validate()?;
            if place.insert(node.name(), None).is_some() {
                return Err(Error::config(format_args!(
                    "two dependents are named {:?}: give each its own name",
                    node.name()
                )));
            }
        }
        if let Some((node, unknown)) =
            nodes.iter().find_map(|node| Some((node, node.after.iter().find(|name| !place.contains_key(&***name))?)))
        {
            return Err(Error::config(format_args!(
                "the dependent {:?} comes after {unknown:?}, which was not added",
                node.name()
            )));
        }
        let (mut placed, mut waiting) = (Vec::<Placed<P>>::new(), nodes.iter().collect::<Vec<_>>());
        while !waiting.is_empty() {
            let count = waiting.len();
            waiting.retain(|node| {
                let Some(before) = node.after.iter().map(|name| place[&**name]).collect::<Option<Vec<_>>>() else {
                    return true;
                };
                let rank = before.iter().map(|at| placed[*at].rank + 1).max().unwrap_or(0);
                place.insert(node.name(), Some(placed.len()));
                placed.push(Placed { node: (*node).clone(), rank, before });
                false
            });
            if waiting.len() == count {
                let names: Vec<_> = waiting.iter().map(|node| node.name()).collect();
                return Err(Error::config(format_args!(
                    "the dependents {names:?} wait for each other in a cycle: remove an `after`"
                )));
            }
        }
        Ok(Self { nodes: placed, at_run_time })
    }

    /// Applies every dependent that can be, and notes each one's outcome in the pass.
    pub(crate) async fn walk(&self, cx: &Context<P>, claims: &Claims) {
        // For each that has ended: whether those after it may go on.
        let mut cleared = vec![None::<bool>; self.nodes.len()];
        let mut waiting: Vec<_> = self.nodes.iter().enumerate().collect();
        let mut running = FuturesUnordered::new();
        loop {
            waiting.retain(|&(at, placed)| {
                let Some(may_run) = placed.before.iter().try_fold(true, |all, at| Some(all & cleared[*at]?)) else {
                    return true;
                };
                running.push(async move { (at, may_run, self.visit(placed, may_run, cx.fork(), claims).await) });
                false
            });
            let Some((at, may_run, visited)) = running.next().await else { break };
            // Nothing gets ready in a dry run, and a plan should show what follows too.
            let passable = matches!(visited.outcome, Outcome::Ready | Outcome::Off)
                || (cx.is_dry_run() && matches!(visited.outcome, Outcome::NotReady(_)));
            cleared[at] = Some(may_run && passable);
            cx.pass.notes.lock().dependents.push(visited);
        }
        // So that the one that is reported does not depend on timing.
        let order =
            |visited: &Visited| self.nodes.iter().position(|placed| Arc::ptr_eq(placed.node.name(), &visited.name));
        cx.pass.notes.lock().dependents.sort_by_cached_key(order);
    }

    async fn visit(&self, placed: &Placed<P>, may_run: bool, cx: Context<P>, claims: &Claims) -> Visited {
        let (node, mut observed) = (&placed.node, Vec::new());
        let outcome = match AssertUnwindSafe(self.work(placed, may_run, &cx, claims)).catch_unwind().await {
            Ok(Ok(Some(yielded))) => {
                observed = yielded.observed;
                match (yielded.unready, node.ready_within) {
                    (None, _) => Outcome::Ready,
                    (Some((why, _)), None) => Outcome::NotReady(why),
                    (Some((why, since)), Some(limit)) => {
                        // After a restart the wait goes on from the last write, so a stall stays one.
                        let waited = since.filter(|_| cx.pass.writer.first).and_then(|since| {
                            k8s_openapi::jiff::Timestamp::now().duration_since(since).try_into().ok()
                        });
                        let now = tokio::time::Instant::now();
                        let began = || {
                            waited
                                .and_then(|waited: std::time::Duration| now.checked_sub(waited.min(limit)))
                                .unwrap_or(now)
                        };
                        Outcome::NotReady(cx.pass.limit_wait(why, token((node.name(), yielded.revision)), limit, began))
                    }
                }
            }
            Ok(Ok(None)) => Outcome::Off,
            // What it lacks is likely what it waits for.
            Ok(Err(failure)) if !may_run && !failure.is_quiet() => Outcome::Blocked,
            Ok(Err(failure)) => Outcome::Failed(failure),
            Err(panic) => Outcome::Failed(Failure::from_panic(&*panic)),
        };
        Visited { name: node.name().clone(), after: node.after.clone(), outcome, tolerated: false, observed }
    }

    /// `None` if the dependent is off.
    async fn work(&self, placed: &Placed<P>, may_run: bool, cx: &Context<P>, claims: &Claims) -> Result<Option<Yield>> {
        let node = &placed.node;
        let input = match node.declared() {
            Some(declared) if self.at_run_time && !cx.pass.inputs.declares(declared) => Some(cx.pass.watch(declared)?),
            Some(declared) => Some(cx.pass.input(&declared.kind, declared.role, node.name())?),
            None => None,
        };
        if let Some(input) = input.as_ref().filter(|_| node.declared().is_some_and(|declared| declared.optional))
            && cx
                .pass
                .when_readable(input, || input.view.check_installed())
                .is_err_and(|error| error.kind() == crate::ErrorKind::NoSuchKind)
        {
            return Ok(None);
        }
        if !node.when.as_ref().map_or(Ok(true), |when| cx.trust(when(&cx.primary, cx)))? {
            return Ok(None);
        }
        if !may_run {
            return Err(Failure::waiting("blocked"));
        }
        let retain = node.retain_when.as_ref().map(|retain| cx.trust(retain(&cx.primary, cx))).transpose()?;
        let policy = Policy {
            rank: placed.rank,
            retain: retain.or(node.policy.retain),
            adopt: node.policy.adopt || cx.pass.adopt,
            ..node.policy.clone()
        };
        match (&node.work, input) {
            (Work::Objects(objects), Some(input)) => objects.apply(cx, &input, &policy).await.map(Some),
            (Work::External(external), _) => external.apply(cx, node, &policy, claims).await.map(Some),
            (Work::Objects(_), None) => Ok(None),
        }
    }
}
