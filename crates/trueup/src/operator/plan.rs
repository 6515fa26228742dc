//! `plan`: one pass for every primary with each write sent as a dry run, and what those passes would have done.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::{
    Handle, Operator,
    diff::Change,
    endpoints::Endpoints,
    health::{GLANCE, fault},
};
use crate::{
    Error, Failure,
    controller::{Observer, PassReport, Running},
    key::Name,
};

/// What a run would do. It displays as a diff of YAML, with the values of Secrets masked.
#[must_use]
pub struct Plan {
    changes: Vec<Change>,
    waits: Vec<String>,
    failures: Vec<String>,
}

impl Plan {
    /// A line for each object that would be written, such as `create ConfigMap shop/home-html`. The other verbs are
    /// `change`, `replace` and `delete`.
    pub fn changes(&self) -> Vec<String> {
        self.changes.iter().map(Change::title).collect()
    }

    /// A line for each primary whose pass failed. Unless there is none, the plan is incomplete.
    pub fn failures(&self) -> &[String] {
        &self.failures
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.changes.iter().try_for_each(|change| writeln!(f, "{change}"))?;
        self.waits.iter().try_for_each(|wait| writeln!(f, "waiting: {wait}"))?;
        self.failures.iter().try_for_each(|failure| writeln!(f, "failed: {failure}"))?;
        if self.changes.is_empty() && self.failures.is_empty() {
            return writeln!(f, "No changes.");
        }
        let count = |verb| self.changes.iter().filter(|change| change.verb() == verb).count();
        let [create, change, replace, delete] = ["create", "change", "replace", "delete"].map(count);
        let caveat = if self.failures.is_empty() { "" } else { " The plan is incomplete, as some passes failed." };
        writeln!(f, "{create} to create, {change} to change, {replace} to replace, {delete} to delete.{caveat}")
    }
}

/// A controller's name and a primary's.
type Subject = (Arc<str>, Name);

#[derive(Default)]
struct Findings {
    changes: BTreeMap<(String, u64), Change>,
    /// How the latest pass of each primary ended.
    endings: BTreeMap<Subject, Option<Failure>>,
    /// The primaries whose latest pass stopped for an answer that was on its way.
    pending: BTreeSet<Subject>,
    /// How many primaries have had a pass to its end, some perhaps twice.
    progress: usize,
}

impl Findings {
    fn end(&mut self, subject: Subject, failure: Option<Failure>) {
        if failure.as_ref().is_some_and(Failure::is_quiet) {
            self.pending.insert(subject.clone());
        } else if self.pending.remove(&subject) || !self.endings.contains_key(&subject) {
            self.progress += 1;
        }
        self.endings.insert(subject, failure);
    }
}

impl Observer for Mutex<Findings> {
    fn passed(&self, controller: &Arc<str>, primary: &Name, report: PassReport) {
        let mut findings = self.lock();
        for change in report.planned.into_iter().map(Change::from) {
            match findings.changes.get_mut(&change.key()) {
                Some(earlier) => earlier.then(change),
                None => _ = findings.changes.insert(change.key(), change),
            }
        }
        findings.end((controller.clone(), primary.clone()), report.failure);
    }

    fn forgot(&self, controller: &Arc<str>, primary: &Name) {
        self.lock().end((controller.clone(), primary.clone()), None);
    }
}

impl Operator {
    /// Runs a pass for every primary against the live cluster and writes nothing. It takes no Lease, so it can run
    /// beside the installed operator. It fails if a watch cannot sync; a failed pass is among [`Plan::failures`].
    pub async fn plan(mut self) -> Result<Plan, Error> {
        let (findings, patience) = (Arc::new(Mutex::new(Findings::default())), self.timeouts.request);
        self.observer = Some(findings.clone());
        (self.dry_run, self.addresses) = (true, Endpoints::default());
        // `on_deleted` has no context, and so could not tell that this is a dry run.
        self.controllers.iter_mut().for_each(|blueprint| blueprint.settings.hears_deletions = false);
        let handle = self.start().await?;
        let _if_dropped = handle.0.stop.clone().drop_guard();
        let outcome = run_every_pass(&handle, &findings, patience).await;
        handle.stop().await;
        let mut plan = Plan { changes: Vec::new(), waits: outcome?, failures: Vec::new() };
        let Findings { changes, endings, .. } = std::mem::take(&mut *findings.lock());
        plan.changes.extend(changes.into_values().filter(Change::is_visible));
        for ((controller, primary), failure) in endings {
            let Some(failure) = failure else { continue };
            let lines = if failure.is_waiting() && !failure.is_quiet() { &mut plan.waits } else { &mut plan.failures };
            lines.push(format!("{}: {failure}", format!("{controller} {primary}").trim_end()));
        }
        Ok(plan)
    }
}

/// Returns what is wrong with the watches that the operator can do without.
async fn run_every_pass(handle: &Handle, findings: &Mutex<Findings>, patience: Duration) -> Result<Vec<String>, Error> {
    let cache = &handle.0.around.cache;
    let (mut progress, mut since) = (0, Instant::now());
    loop {
        // In this order, since a pass reports before it leaves the queue.
        let (idle, controllers) = (handle.is_idle(), handle.0.controllers.lock().clone());
        let (pending, now) = {
            let findings = findings.lock();
            (!findings.pending.is_empty(), findings.progress)
        };
        let mut faults = Vec::new();
        for watch in cache.watches() {
            match fault(&watch).filter(|_| !watch.synced) {
                Some(error) if watch.optional => faults.push(error.to_string()),
                Some(error) => return Err(error.clone()),
                None => {}
            }
        }
        let is_late = since.elapsed() > patience;
        if std::mem::replace(&mut progress, now) != now || (is_late && has_first_pass_due(&controllers, findings)) {
            since = Instant::now();
        }
        // A busy cluster may never let the queues empty, and a source may never answer.
        if (idle && !pending) || since.elapsed() > patience {
            return Ok(faults);
        }
        sleep(GLANCE).await;
    }
}

/// Whether some primary is yet to be heard from.
fn has_first_pass_due(controllers: &[Arc<Running>], findings: &Mutex<Findings>) -> bool {
    controllers.iter().any(|controller| {
        let is_new = |name: &Name| !findings.lock().endings.contains_key(&(controller.name.clone(), name.clone()));
        match &controller.primaries {
            _ if !*controller.started.borrow() => true,
            Some(primaries) => primaries.readable_entries().iter().any(|entry| is_new(&entry.name)),
            None => is_new(&Name::singleton()),
        }
    })
}
