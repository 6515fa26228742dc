//! Removes what a primary should no longer have, after a pass or at its deletion: objects and external resources
//! alike, last first, each rank only once the one above is really gone.

use std::{cmp::Reverse, sync::Arc};

use futures::{FutureExt, StreamExt};

use super::{
    Node, Work,
    external::strike,
    graph::{AT_A_TIME, Claims, Graph},
};
use crate::{
    Context, Error, ErrorKind, Failure, Outcome, Result,
    context::{Pass, Visited},
    owned::{CLEANUP, Doomed, FORGET, Knowledge, Recorded, SKIP_CLEANUP},
};

/// One primary's dependents in one pass.
pub(crate) struct Removal<P> {
    pub(crate) graph: Arc<Graph<P>>,
    pub(crate) claims: Claims,
    /// Remove even what the garbage collector would, and wait for Pods.
    pub(crate) ordered: bool,
    /// The primary is being deleted with `--cascade=orphan`.
    pub(crate) orphaning: bool,
}

enum Item<'a, P> {
    Object(Doomed),
    External(Recorded, &'a Node<P>),
}

impl<P> Item<'_, P> {
    fn rank(&self) -> u32 {
        match self {
            Self::Object(doomed) => doomed.rank,
            Self::External(recorded, _) => recorded.rank,
        }
    }

    fn dependent(&self) -> &str {
        match self {
            Self::Object(doomed) => &doomed.dependent,
            Self::External(_, node) => node.name(),
        }
    }

    fn needs_us(&self) -> bool {
        !matches!(self, Self::Object(doomed) if !doomed.unreferenced)
    }
}

/// The primary's objects that the pass did not yield, and the first reason why there may be more.
fn unclaimed(pass: &Pass, undecided: &[&str]) -> (Vec<Doomed>, Option<Error>) {
    let writer = &pass.writer;
    // In its scope, only under our finalizer can a namespaced primary have objects to delete in other namespaces.
    let held = writer
        .primary
        .as_ref()
        .is_some_and(|primary| primary.entry.deleting || writer.holds(&writer.identity.teardown_finalizers));
    let (mut all, mut unknown, topics) = (Vec::new(), None, writer.owner_topics());
    for input in pass.inputs.owned() {
        let everywhere = held || input.declared.scopes.iter().any(Option::is_some);
        let namespace = if everywhere { "" } else { writer.name.namespace() };
        match pass.naming_us(&input, &topics, namespace) {
            Ok(entries) => all.extend(writer.unclaimed(&input.view, entries, undecided)),
            Err(error) if matches!(error.kind(), ErrorKind::NoSuchKind | ErrorKind::OutOfScope) => {}
            // A kind that this version has no rights to any more is reported by its watch, and blocks nothing.
            Err(error) if error.kind() == ErrorKind::Forbidden && !pass.inputs.is_declared(&input) => {}
            Err(error) => unknown = unknown.or(Some(error)),
        }
    }
    all.sort_by(|one, other| one.entry.uid.cmp(&other.entry.uid));
    all.dedup_by(|one, other| one.entry.uid == other.entry.uid);
    (all, unknown)
}

/// Whether the finalizer for dependents holds nothing back.
pub(crate) fn nothing_to_tear_down(pass: &Pass) -> Result<bool, Error> {
    let (objects, unknown) = unclaimed(pass, &[]);
    let no_externals = pass.writer.record()?.is_none_or(|record| record.externals.is_empty());
    Ok(unknown.is_none() && no_externals && !objects.iter().any(|doomed| doomed.unreferenced))
}

/// Deletes what cleanup applied, now that it has ended. Nothing else would: the primary could not be referred to.
pub(crate) async fn remove_cleanups_objects(pass: &Pass) -> Result<(), Error> {
    pass.writer.forget_claims();
    for doomed in unclaimed(pass, &[]).0.iter().filter(|doomed| doomed.dependent == CLEANUP) {
        pass.prune(doomed, false).await?;
    }
    Ok(())
}

impl<P: Send + Sync + 'static> Removal<P> {
    fn node(&self, dependent: &str) -> Option<&Node<P>> {
        self.graph.nodes.iter().map(|placed| &*placed.node).find(|node| node.answers_to(dependent))
    }

    /// Drops from the record what an administrator has told us to forget.
    pub(crate) async fn forget(&self, pass: &Pass, keys: &str) -> Result<(), Error> {
        let listed = |recorded: &Recorded| keys.split(',').any(|key| key.trim() == recorded.key);
        pass.writer.edit_record(|record| record.externals.retain(|recorded| !listed(recorded))).await
    }

    /// The recorded resources that the pass did not yield, and the complaint about those that it cannot delete.
    fn unclaimed_externals(&self, pass: &Pass) -> Result<(Vec<Item<'_, P>>, Option<Failure>), Error> {
        let (mut items, mut complaint) = (Vec::new(), None);
        for recorded in pass.writer.record()?.into_iter().flat_map(|record| record.externals) {
            let node = self.node(&recorded.dependent).filter(|node| node.is_external());
            let why = match node {
                Some(node) if self.claims.lock().contains(&(node.name().clone(), recorded.identity.clone())) => {
                    continue;
                }
                Some(node) if recorded.uid == pass.writer.uid() => {
                    items.push(Item::External(recorded, node));
                    continue;
                }
                Some(_) => "belongs to an earlier primary of this name",
                None => "has no dependent in this version of the operator",
            };
            let Recorded { identity, dependent, key, .. } = &recorded;
            let remedy = format!("delete it by hand, then annotate the primary with {FORGET}={key}");
            let failure =
                Failure::terminal(format_args!("the external resource {identity:?} of {dependent:?} {why}: {remedy}"));
            pass.writer.warn("UntendedResource", &failure);
            complaint = complaint.or(Some(failure.reason("UntendedResource")));
        }
        Ok((items, complaint))
    }

    /// Asks for the retention once more: it may have changed along with what calls for the removal. A retained external
    /// resource stays among the items, to be struck from the record.
    fn spare_retained(&self, cx: &Context<P>, items: &mut Vec<Item<'_, P>>) -> Result<()> {
        let mut retained = Vec::new();
        let nodes = self.graph.nodes.iter().map(|placed| &placed.node);
        for node in nodes.filter(|node| !self.orphaning && items.iter().any(|item| item.dependent() == &**node.name()))
        {
            let (own, fixed) = (cx.fork(), Ok(node.policy.retain == Some(true)));
            if node.retain_when.as_ref().map_or(fixed, |retain| own.trust(retain(&own.primary, &own)))? {
                retained.push(node.name());
            }
        }
        let is_retained = |dependent: &str| self.orphaning || retained.iter().any(|name| ***name == *dependent);
        items.retain_mut(|item| match (is_retained(item.dependent()), item) {
            (retained, Item::Object(_)) => !retained,
            (retained, Item::External(recorded, node)) => {
                recorded.retain = retained || (recorded.retain && node.retain_when.is_none());
                true
            }
        });
        Ok(())
    }

    /// After a pass that failed in nothing: removes what it has ruled out. Returns whether the primary still has
    /// anything that only teardown would remove.
    pub(crate) async fn prune(&self, cx: &Context<P>) -> Result<bool> {
        let pass = &*cx.pass;
        let (objects, unknown) = unclaimed(pass, &[]);
        let (mut items, complaint) = self.unclaimed_externals(pass)?;
        items.extend(objects.into_iter().map(Item::Object));
        let mut needed = unknown.is_some() || complaint.is_some();
        if !items.is_empty() {
            let knowledge = {
                let notes = pass.notes.lock();
                let complete = notes.dependents.iter().map(|visited| {
                    (visited.name.clone(), !matches!(visited.outcome, Outcome::Blocked | Outcome::Failed(_)))
                });
                Knowledge { complete: complete.collect(), by_hand: notes.prune_by_hand }
            };
            let (mut doomed, kept): (Vec<_>, Vec<_>) =
                items.into_iter().partition(|item| knowledge.rules_out(item.dependent()));
            self.spare_retained(cx, &mut doomed)?;
            let needed_by_doomed = doomed.iter().any(Item::needs_us);
            needed |= kept.iter().any(Item::needs_us);
            match Box::pin(self.remove(pass, doomed)).await {
                Ok(()) => {}
                // It holds up nothing, so the primary is ready all the same.
                Err((_, wait)) if wait.severity() == crate::error::Severity::Waiting => {
                    needed |= needed_by_doomed;
                    if wait.0.unwatched {
                        pass.requeue_at(tokio::time::Instant::now() + std::time::Duration::from_secs(2));
                    }
                }
                Err((dependent, failure)) => {
                    return Err(failure.about(format_args!("pruning {dependent}").to_string().trim_end()));
                }
            }
        }
        Ok(needed || pass.writer.state.lock().needs_teardown)
    }

    /// Removes all that a primary in deletion has. Waits until it is gone.
    pub(crate) async fn tear_down(&self, cx: &Context<P>) -> Result<()> {
        let pass = &*cx.pass;
        let nodes = self.graph.nodes.iter().map(|placed| &placed.node);
        let undecided: Vec<_> = nodes.filter(|node| node.retain_when.is_some()).map(|node| &**node.name()).collect();
        let (mut objects, unknown) = unclaimed(pass, &undecided);
        unknown.map_or(Ok(()), Err)?;
        objects.retain(|doomed| doomed.dependent != CLEANUP);
        let (mut items, complaint) = self.unclaimed_externals(pass)?;
        items.extend(objects.into_iter().map(Item::Object));

        self.spare_retained(cx, &mut items)?;
        // The collector can have whatever need not go before something that only we remove.
        let floor = items.iter().filter(|item| item.needs_us()).map(Item::rank).min();
        items.retain(|item| self.ordered || item.needs_us() || floor.is_some_and(|floor| item.rank() > floor));

        if !items.is_empty() {
            pass.writer.confirm_primary().await?;
        }
        let removed = self.remove(pass, items).await;
        let stuck = removed.as_ref().err();
        pass.notes.lock().dependents = (self.graph.nodes.iter())
            .map(|placed| {
                let outcome = match stuck
                    .map(|(name, why)| (self.graph.nodes.iter().find(|other| **other.node.name() == **name), why))
                {
                    Some((Some(other), why)) if std::ptr::eq(other, placed) && why.is_waiting() => {
                        Outcome::NotReady(why.clone())
                    }
                    Some((Some(other), why)) if std::ptr::eq(other, placed) => Outcome::Failed(why.clone()),
                    Some((other, _)) if other.is_none_or(|other| placed.rank <= other.rank) => Outcome::Blocked,
                    _ => Outcome::Ready,
                };
                Visited {
                    name: placed.node.name().clone(),
                    after: placed.node.after.clone(),
                    outcome,
                    tolerated: true,
                    observed: Vec::new(),
                }
            })
            .collect();
        removed.map_err(|(dependent, why)| match why.is_waiting() {
            true => why,
            false => why.about(format_args!(
                "cannot remove {dependent:?} (to skip that, annotate the primary with {SKIP_CLEANUP}=true)"
            )),
        })?;
        complaint.map_or(Ok(()), Err)
    }

    /// Fails with the dependent that holds things up.
    async fn remove(&self, pass: &Pass, mut items: Vec<Item<'_, P>>) -> Result<(), (String, Failure)> {
        items.sort_by_key(|item| Reverse(item.rank()));
        for rank in items.chunk_by(|one, other| one.rank() == other.rank()) {
            let removals: Vec<_> = rank
                .iter()
                .map(|item| {
                    self.remove_one(pass, item).map(move |removed| removed.err().map(|why| (item, why))).boxed()
                })
                .collect();
            let stuck: Vec<_> = futures::stream::iter(removals).buffered(AT_A_TIME).collect().await;
            if let Some((item, why)) = stuck.into_iter().flatten().rev().max_by_key(|(_, why)| why.severity()) {
                return Err((item.dependent().to_owned(), why));
            }
        }
        Ok(())
    }

    async fn remove_one(&self, pass: &Pass, item: &Item<'_, P>) -> Result<()> {
        let still_there =
            |what: std::fmt::Arguments<'_>| Failure::waiting(format_args!("{what} is not gone yet")).reason("Deleting");
        match item {
            Item::Object(doomed) if !pass.prune(doomed, self.ordered).await? => {
                Err(still_there(format_args!("{} {}", doomed.view.kind(), doomed.entry.name)))
            }
            Item::Object(_) => Ok(()),
            Item::External(recorded, _) if recorded.retain => Ok(strike(pass, recorded).await?),
            Item::External(recorded, node) => match &node.work {
                Work::External(external) if !external.delete(pass, recorded).await? => {
                    Err(still_there(format_args!("{:?}", recorded.identity)).unwatched())
                }
                _ => Ok(()),
            },
        }
    }
}

impl<P: Send + Sync + 'static> Context<P> {
    /// In cleanup: removes the dependents now, which otherwise happens after cleanup has ended. It waits until they are
    /// gone, and [`outcome`](Self::outcome) then tells of each.
    pub async fn tear_down(&self) -> Result<()> {
        self.check_reads()?;
        let removal = self.graph.as_ref().and_then(|graph| graph.downcast_ref::<Removal<P>>());
        removal.ok_or_else(|| Error::config("`cx.tear_down` may be called in cleanup only"))?.tear_down(self).await
    }
}
