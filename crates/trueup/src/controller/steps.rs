//! The steps of one pass, in order: finalizer, `before`, dependents, `reconcile`, prune. For a primary that is being
//! deleted: cleanup, then teardown, each under a finalizer of its own, so that neither is repeated after it has ended.

use std::sync::Arc;

use futures::{FutureExt, future::BoxFuture};
use k8s_openapi::api::core::v1::ServiceAccount;

use super::Reconciler;
use crate::{
    Context, Error, ErrorKind, Failure, Key, Outcome, Result,
    context::Pass,
    dependents::{Function, Graph, Node, Removal, nothing_to_tear_down, remove_cleanups_objects},
    error::Severity,
    owned::{FORGET, Primary, SKIP_CLEANUP},
    sources::SourceHealth,
};

pub(super) type Decode<P> = fn(Option<&Primary>) -> Result<Arc<P>, Error>;
type Cleanup<R> =
    Box<dyn for<'a> Fn(&'a R, &'a Context<<R as Reconciler>::Primary>) -> BoxFuture<'a, Result<()>> + Send + Sync>;
type Predicate<P> = Box<dyn Fn(&P) -> bool + Send + Sync>;
type ActsAs<P> = Box<dyn Fn(&P) -> Key<ServiceAccount> + Send + Sync>;
type Notice<P> = Box<dyn Fn(Arc<P>) -> BoxFuture<'static, ()> + Send + Sync>;
type Nodes<P> = Vec<Arc<Node<P>>>;

/// The user's code.
pub(super) struct Hooks<R: Reconciler> {
    pub(super) reconciler: R,
    pub(super) decode: Decode<R::Primary>,
    pub(super) acts_as: Option<ActsAs<R::Primary>>,
    pub(super) before: Option<Function<R::Primary, ()>>,
    pub(super) more_dependents: Option<Function<R::Primary, Nodes<R::Primary>>>,
    pub(super) cleanup: Option<Cleanup<R>>,
    pub(super) cleanup_when: Option<Predicate<R::Primary>>,
    pub(super) on_deleted: Option<Notice<R::Primary>>,
}

pub(super) struct Steps<R: Reconciler> {
    pub(super) hooks: Hooks<R>,
    pub(super) nodes: Nodes<R::Primary>,
    pub(super) graph: Arc<Graph<R::Primary>>,
    pub(super) ordered: bool,
}

/// How a pass ended, if not with a failure of its own.
pub(super) struct Ended {
    /// Why the primary is not ready.
    pub(super) failure: Option<Failure>,
    /// Everything was read and yielded, though it may not be ready.
    pub(super) complete: bool,
    /// A failure that the reconciler chose not to show.
    pub(super) tolerated: Option<Failure>,
}

impl From<Result<()>> for Ended {
    fn from(result: Result<()>) -> Self {
        Self { complete: false, failure: result.err(), tolerated: None }
    }
}

/// The steps without their types.
pub(super) trait Logic: Send + Sync {
    fn reconcile<'a>(&'a self, pass: &'a Arc<Pass>, forget: Option<String>) -> BoxFuture<'a, Result<Ended>>;

    fn clean_up<'a>(&'a self, pass: &'a Arc<Pass>, orphaning: bool) -> BoxFuture<'a, Result<()>>;

    fn deleted(&self, primary: &Primary) -> Option<BoxFuture<'static, ()>>;

    fn health(&self) -> Vec<SourceHealth>;
}

impl<R: Reconciler> Steps<R> {
    fn context(&self, pass: &Arc<Pass>) -> Result<Context<R::Primary>, Error> {
        let primary = (self.hooks.decode)(pass.writer.primary.as_ref())
            .inspect_err(|error| pass.writer.warn("Undecodable", error))?;
        self.hooks.acts_as.as_ref().map(|account| pass.act_as(&account(&primary))).transpose()?;
        Ok(Context::new(pass.clone(), primary))
    }

    fn removal(&self, cx: &Context<R::Primary>, orphaning: bool) -> Result<Removal<R::Primary>> {
        let graph = match &self.hooks.more_dependents {
            None => self.graph.clone(),
            Some(more) => {
                let cx = cx.fork();
                Arc::new(Graph::new([self.nodes.clone(), cx.trust(more(&cx.primary, &cx))?].concat(), true)?)
            }
        };
        Ok(Removal { graph, claims: Default::default(), ordered: self.ordered, orphaning })
    }

    /// Takes off the finalizers that hold nothing back, which needs no decoded primary.
    async fn drop_idle_finalizers(&self, pass: &Pass, teardown_too: bool) -> Result<(), Error> {
        let (writer, identity) = (&pass.writer, &pass.writer.identity);
        if self.hooks.cleanup.is_none() {
            writer.set_finalizer(&identity.cleanup_finalizers, false).await?;
        }
        if teardown_too && writer.holds(&identity.teardown_finalizers) && nothing_to_tear_down(pass)? {
            writer.set_finalizer(&identity.teardown_finalizers, false).await?;
        }
        Ok(())
    }

    async fn reconcile(&self, pass: &Arc<Pass>, forget: Option<String>) -> Result<Ended> {
        let (writer, hooks) = (&pass.writer, &self.hooks);
        self.drop_idle_finalizers(pass, false).await?;
        let cx = self.context(pass)?;
        if hooks.cleanup.is_some() {
            let needed = hooks.cleanup_when.as_ref().is_none_or(|needed| needed(&cx.primary));
            writer.set_finalizer(&writer.identity.cleanup_finalizers, needed).await?;
        }
        pass.check_account()?;
        if let Some(before) = &hooks.before {
            cx.trust(before(&cx.primary, &cx))?;
        }
        if self.ordered {
            writer.hold_for_teardown().await?;
        }
        if writer.identity.names.len() > 1 {
            // Puts the record under the controller's present name, so that a later version can drop the former one.
            Box::pin(writer.edit_record(|_| {})).await?;
        }
        let removal = self.removal(&cx, false)?;
        if let Some(keys) = forget {
            Box::pin(removal.forget(pass, &keys)).await?;
        }
        removal.graph.walk(&cx, &removal.claims).await;
        let reconciled = cx.trust(hooks.reconciler.reconcile(&cx.primary, &cx).await);

        let mut ended = roll_up(pass, reconciled);
        if ended.complete {
            let pruned = async {
                let needs_teardown = removal.prune(&cx).await?;
                if !needs_teardown
                    && !pass.notes.lock().dependents.iter().any(|visited| matches!(visited.outcome, Outcome::Blocked))
                {
                    writer.set_finalizer(&writer.identity.teardown_finalizers, false).await?;
                }
                Ok(())
            };
            ended.failure = graver(ended.failure, pruned.await.err());
        }
        Ok(ended)
    }

    async fn clean_up(&self, pass: &Arc<Pass>, orphaning: bool) -> Result<()> {
        let (writer, identity) = (&pass.writer, &pass.writer.identity);
        let annotation = |key| writer.primary.as_ref().and_then(|primary| primary.entry.text().annotation(key));
        if annotation(SKIP_CLEANUP).is_some_and(|skip| skip == "true") {
            tracing::warn!("cleanup is skipped, as the annotation {SKIP_CLEANUP} asks");
            return Ok(writer
                .set_finalizer(&[&identity.cleanup_finalizers[..], &identity.teardown_finalizers].concat(), false)
                .await?);
        }
        let cx = self.context(pass);
        self.drop_idle_finalizers(pass, cx.is_err()).await?;
        if !writer.holds(&identity.cleanup_finalizers) && !writer.holds(&identity.teardown_finalizers) {
            return Ok(());
        }
        let mut cx = cx?;
        // A graph that is data may rest on inputs that went first. The stamps know enough to remove its objects.
        let removal = Arc::new(self.removal(&cx, orphaning).or_else(|failure| match failure.is_quiet() {
            true => Err(failure),
            false => {
                Ok(Removal { graph: self.graph.clone(), claims: Default::default(), ordered: self.ordered, orphaning })
            }
        })?);
        cx.graph = Some(removal.clone());
        if let Some(keys) = annotation(FORGET) {
            removal.forget(pass, &keys).await?;
        }
        if let Some(cleanup) = self.hooks.cleanup.as_ref().filter(|_| writer.holds(&identity.cleanup_finalizers)) {
            // The cache may be showing a deletion that is long over, and what cleanup would destroy a successor's.
            writer.confirm_primary().await?;
            cx.trust(cleanup(&self.hooks.reconciler, &cx).await).map_err(never_silent)?;
            remove_cleanups_objects(pass).await?;
            writer.set_finalizer(&identity.cleanup_finalizers, false).await?;
        }
        if writer.holds(&identity.teardown_finalizers) {
            removal.tear_down(&cx).await.map_err(never_silent)?;
            writer.set_finalizer(&identity.teardown_finalizers, false).await?;
        }
        Ok(())
    }
}

/// An input that is missing during a deletion is unlikely to come back.
fn never_silent(mut failure: Failure) -> Failure {
    if failure.kind() == Some(ErrorKind::Missing) {
        failure.0.severity = Severity::Retry;
        return failure.about("cleanup cannot go on");
    }
    failure
}

pub(super) fn graver(one: Option<Failure>, other: Option<Failure>) -> Option<Failure> {
    one.into_iter().chain(other).reduce(Failure::or_graver)
}

/// Sums up the dependents and the reconciler.
fn roll_up(pass: &Pass, reconciled: Result<()>) -> Ended {
    let notes = pass.notes.lock();
    let mut ended = Ended { failure: None, complete: reconciled.is_ok() && notes.saw_all(), tolerated: None };
    for visited in &notes.dependents {
        let (Outcome::Failed(failure) | Outcome::NotReady(failure)) = &visited.outcome else { continue };
        ended.complete &= matches!(visited.outcome, Outcome::NotReady(_));
        let sum = if visited.tolerated { &mut ended.tolerated } else { &mut ended.failure };
        let mut failure = failure.clone().about(&visited.name);
        failure.0.routine = matches!(visited.outcome, Outcome::NotReady(_));
        // What is missing says more than what is on its way.
        let (first, second) = if sum.as_ref().is_some_and(|sum| sum.0.routine) && !failure.0.routine {
            (Some(failure), sum.take())
        } else {
            (sum.take(), Some(failure))
        };
        *sum = graver(first, second);
    }
    ended.failure = graver(ended.failure, reconciled.err());
    ended
}

impl<R: Reconciler> Logic for Steps<R> {
    fn reconcile<'a>(&'a self, pass: &'a Arc<Pass>, forget: Option<String>) -> BoxFuture<'a, Result<Ended>> {
        self.reconcile(pass, forget).boxed()
    }

    fn clean_up<'a>(&'a self, pass: &'a Arc<Pass>, orphaning: bool) -> BoxFuture<'a, Result<()>> {
        self.clean_up(pass, orphaning).boxed()
    }

    fn deleted(&self, primary: &Primary) -> Option<BoxFuture<'static, ()>> {
        Some(self.hooks.on_deleted.as_ref()?((self.hooks.decode)(Some(primary)).ok()?))
    }

    fn health(&self) -> Vec<SourceHealth> {
        self.nodes.iter().filter_map(|node| node.health()).collect()
    }
}
