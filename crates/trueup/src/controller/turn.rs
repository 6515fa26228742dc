//! One turn of a worker: finds the primary, runs its pass in isolation, writes the status, and says when to run again.

use std::{panic::AssertUnwindSafe, sync::Arc, time::Duration};

use futures::FutureExt;
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};
use tracing::Instrument;

use super::{
    PassReport, Running,
    steps::{Ended, graver},
};
use crate::{
    Error, ErrorKind, Failure,
    cache::{Decoded, Entry},
    cluster::Permit,
    context::{FAR, Notes, Pass},
    error::Severity,
    key::{Name, token},
    owned::{FORGET, PAUSED, Primary, State, Writer, Written, graft::graft},
    schedule::{Attempts, Cause, Finish, Reads, Turn, Why},
};

/// A pass that reads this many objects keeps them decoded for the next.
const MANY: usize = 32;
/// So many conflicts in a row are taken as bad luck, and retried at once and in silence.
const QUIET_CONFLICTS: u8 = 5;
/// A pass that waits for the cache is woken by it. This is only in case it is not.
const PENDING_RETRY: Duration = Duration::from_secs(30);

/// All that is kept of one primary between passes. It belongs to the UID.
#[derive(Default)]
pub(super) struct Memory {
    uid: u64,
    generation: i64,
    reads: Reads,
    written: Written,
    decoded: Box<[Arc<Decoded>]>,
    attempts: Attempts,
    conflicts: u8,
    /// Some pass has run to its end.
    seasoned: bool,
}

impl Running {
    pub(super) async fn turn(self: &Arc<Self>, turn: Turn) {
        let (name, metrics, started) = (turn.name.clone(), &self.schedule.metrics, Instant::now());
        let memory = self.memories.lock().remove(&name);
        let finish = match self.around.gate.permit(&name) {
            Some(permit) => {
                metrics.queue_time.observe(turn.waited.as_secs_f64());
                let _working = metrics.working(started);
                let finish = permit.run(Box::pin(self.work(turn, &permit, memory))).await;
                metrics.work_time.observe(started.elapsed().as_secs_f64());
                finish.flatten()
            }
            None => None,
        };
        if let Some(observer) = self.around.observer.as_ref().filter(|_| finish.is_none()) {
            observer.forgot(&self.name, &name);
        }
        self.schedule.finish(&name, finish.unwrap_or_else(|| Finish { forget: true, ..Finish::default() }));
    }

    /// `None` if there is no such primary.
    async fn work(
        self: &Arc<Self>,
        Turn { name, causes, .. }: Turn,
        permit: &Permit,
        memory: Option<Memory>,
    ) -> Option<Finish> {
        if self.settings.hears_deletions {
            Box::pin(self.tell_of_deletions(&name)).await;
        }
        let primary = match self.find(&name).await {
            Ok(Some(primary)) => Some(primary),
            Ok(None) if self.primaries.is_none() && name == Name::singleton() => None,
            Ok(None) => return Box::pin(self.bury(name, permit)).await,
            // If its watch comes back, it names every primary again.
            Err(error) if error.kind() == ErrorKind::Unavailable => return Some(retry_in(Duration::from_secs(5))),
            Err(_) => return None,
        };
        let (uid, generation) =
            primary.as_ref().map_or((0, 0), |primary| (token(&primary.entry.uid), primary.entry.generation));
        let mut memory =
            memory.filter(|memory| memory.uid == uid).unwrap_or_else(|| Memory { uid, ..Memory::default() });
        if std::mem::replace(&mut memory.generation, generation) != generation {
            memory.attempts = Attempts::default();
        }
        // At this level no filter strips a warning of the primary that it is about.
        let span = tracing::error_span!("pass", controller = &*self.name, primary = %name, woken_by = %Causes(&causes));
        let pass = Arc::new(self.begin(name.clone(), primary, causes, permit, &mut memory));
        let finish = self.run(&pass, &mut memory).instrument(span).await;
        self.memories.lock().insert(name, memory);
        Some(finish)
    }

    /// The primary, if it is in scope, or has left it and needs our finalizer taken off.
    async fn find(&self, name: &Name) -> Result<Option<Primary>, Error> {
        let Some(primaries) = &self.primaries else { return Ok(None) };
        let shelf = primaries.shelf.clone();
        let in_scope = self.inputs.scopes[0].contains(name.namespace());
        if let Some(entry) = if in_scope { primaries.get(name)? } else { None } {
            return Ok(Some(Primary { shelf, entry }));
        }
        let strays = self.strays.lock().clone();
        if strays.and_then(|strays| strays.get(name).ok()?).is_some_and(|entry| self.awaits_us(&entry)) {
            return Ok(Box::pin(shelf.fetch(name))
                .await?
                .filter(|entry| self.awaits_us(entry))
                .map(|entry| Primary { shelf, entry }));
        }
        Ok(None)
    }

    fn begin(
        &self,
        name: Name,
        primary: Option<Primary>,
        causes: Vec<Cause>,
        permit: &Permit,
        memory: &mut Memory,
    ) -> Pass {
        let writer = Writer {
            identity: self.inputs.identity.clone(),
            ledger: self.around.ledger.clone(),
            schedule: self.schedule.clone(),
            scope: self.inputs.scopes[0].clone(),
            permit: permit.clone(),
            account: Default::default(),
            name,
            primary,
            causes,
            first: !memory.seasoned,
            state: Mutex::new(State::new(std::mem::take(&mut memory.written))),
            editing: Default::default(),
        };
        let notes = Notes::new(std::mem::take(&mut memory.reads), self.around.observer.is_some());
        let (inputs, shared, attempt) =
            (self.inputs.clone(), self.around.shared.clone(), memory.attempts.number(Instant::now()));
        Pass { writer, inputs, shared, attempt, adopt: self.settings.adopt, notes: Mutex::new(notes) }
    }

    async fn run(self: &Arc<Self>, pass: &Arc<Pass>, memory: &mut Memory) -> Finish {
        let (started, writer) = (Instant::now(), &pass.writer);
        let entry = writer.primary.as_ref().map(|primary| &primary.entry);
        let [paused, forget] = entry
            .map(|entry| entry.text())
            .map_or([None, None], |text| [PAUSED, FORGET].map(|key| text.annotation(key)));
        let paused = paused.is_some_and(|paused| paused == "true");
        let idle = paused || entry.is_some_and(|entry| entry.deleting && !self.awaits_us(entry));
        let mut ended = Ended::from(Ok(()));
        if !idle {
            ended = self.steps(pass, entry, forget).await;
            if entry.is_some_and(|entry| !entry.deleting && !writer.scope.contains(entry.name.namespace())) {
                // Its reads failed for no fault of its own, and no later pass would take the report back.
                return retry_in(Duration::from_secs(1));
            }
            self.judge(pass, &mut ended, memory);
            ended.failure = self.show(pass, ended.failure).await;
        }
        let quiet = ended.failure.as_ref().is_some_and(Failure::is_quiet);
        writer.send_events(!quiet && !idle).await;
        let failure = graver(ended.failure.clone(), ended.tolerated);
        let timer = self.next_run(pass, failure.as_ref(), memory).filter(|_| !idle);

        let (mut notes, mut state) =
            (std::mem::take(&mut *pass.notes.lock()), std::mem::take(&mut *writer.state.lock()));
        let yielded_all = ended.complete
            && !notes.dependents.iter().any(|visited| matches!(visited.outcome, crate::Outcome::Blocked));
        notes.reads.end(ended.complete || idle, quiet);
        (memory.reads, memory.written) = (notes.reads, state.remember(yielded_all));
        if ended.complete || notes.decoded.len() >= memory.decoded.len() {
            memory.decoded = if notes.decoded.len() >= MANY { notes.decoded.into() } else { Box::default() };
        }
        memory.seasoned |= !quiet;
        self.count(failure.as_ref(), timer.is_some_and(|(_, why)| why == Why::Timer), started);
        if let Some(observer) = &self.around.observer {
            let (reads, planned) = (notes.described.unwrap_or_default(), state.planned);
            let pause = || Failure::waiting(format_args!("the annotation {PAUSED} stops all work")).reason("Paused");
            let (causes, took, failure) =
                (writer.causes.clone(), started.elapsed(), ended.failure.or_else(|| paused.then(pause)));
            observer.passed(
                &self.name,
                &writer.name,
                PassReport {
                    causes,
                    attempt: pass.attempt,
                    took,
                    failure,
                    reads,
                    dependents: notes.dependents,
                    planned,
                },
            );
        }
        Finish { seen: state.seen, timer, forget: false }
    }

    /// Runs the user's code. A panic or a timeout fails this pass alone.
    async fn steps(self: &Arc<Self>, pass: &Arc<Pass>, entry: Option<&Arc<Entry>>, forget: Option<String>) -> Ended {
        let steps = async {
            let Some(entry) = entry.filter(|entry| entry.deleting) else {
                return self.logic.reconcile(pass, forget).await;
            };
            if !self.inputs.scopes[0].contains(entry.name.namespace()) {
                pass.notes.lock().reads.hold(token("pin"), || self.pins.pin(entry.name.namespace()));
            }
            let orphaning = self.orphaning.lock().get(&entry.name) == Some(&entry.uid)
                || entry.finalizers().any(|finalizer| finalizer == "orphan");
            Ok(self.logic.clean_up(pass, orphaning).await.into())
        };
        let failure = match timeout(self.settings.timeout, AssertUnwindSafe(steps).catch_unwind()).await {
            Ok(Ok(Ok(ended))) => return ended,
            Ok(Ok(Err(failure))) => failure,
            Ok(Err(panic)) => Failure::from_panic(&*panic),
            Err(_) => {
                self.schedule.metrics.timeouts.inc();
                Failure::from(format!(
                    "the pass took longer than {}",
                    humantime::format_duration(self.settings.timeout)
                ))
                .reason("Timeout")
            }
        };
        Err(failure).into()
    }

    /// Makes a failure graver for having lasted too long.
    fn judge(&self, pass: &Pass, ended: &mut Ended, memory: &mut Memory) {
        let conflicts = std::mem::take(&mut memory.conflicts);
        let Some(mut failure) = ended.failure.take() else { return };
        if failure.severity() == Severity::Stale {
            memory.conflicts = conflicts.saturating_add(1);
            if memory.conflicts > QUIET_CONFLICTS {
                failure.0.severity = Severity::Retry;
            }
        }
        if failure.severity() == Severity::Retry && self.settings.max_attempts.is_some_and(|most| pass.attempt >= most)
        {
            failure = failure.about(format_args!("gave up after {} attempts", pass.attempt));
            (failure.0.severity, failure.0.retry_after, failure.0.unwatched) = (Severity::Terminal, None, false);
        }
        if let Some(limit) = failure.0.within.filter(|_| failure.severity() == Severity::Waiting) {
            let wait = token((&failure.0.reason, memory.generation));
            failure = pass.limit_wait(failure, wait, limit, Instant::now);
        }
        ended.failure = Some(failure);
    }

    /// Puts how the pass ended into the log and the status, or into an Event where there are no conditions.
    async fn show(&self, pass: &Pass, failure: Option<Failure>) -> Option<Failure> {
        let writer = &pass.writer;
        match &failure {
            Some(failure) if !failure.is_waiting() => {
                tracing::warn!(reason = &*failure.0.reason, attempt = pass.attempt, "{failure}")
            }
            Some(failure) => tracing::debug!(reason = &*failure.0.reason, "{failure}"),
            None => tracing::debug!("done"),
        }
        let entry = writer.primary.as_ref().map(|primary| &primary.entry);
        let released = failure.is_none() && entry.is_some_and(|entry| entry.deleting);
        if released || failure.as_ref().is_some_and(Failure::is_quiet) {
            return failure;
        }
        let (edit, shape) = (pass.notes.lock().status.take(), self.settings.conditions);
        if let Some(failure) =
            failure.as_ref().filter(|failure| shape.is_none() && !(failure.0.routine && failure.is_waiting()))
        {
            writer.warn(&failure.0.reason, failure);
        }
        if edit.is_none() && shape.is_none() {
            return failure;
        }
        let change = |status: &mut serde_json::Value| {
            edit.iter().for_each(|(before, after)| graft(status, before, after));
            let generation = entry.map_or(0, |entry| entry.generation);
            shape.is_some_and(|shape| shape.write(status, generation, failure.as_ref())) || edit.is_some()
        };
        let unwritten = writer.write_status(&change).await.err().inspect(|error| {
            if !matches!(error.kind(), ErrorKind::Conflict | ErrorKind::NotLeader) {
                tracing::warn!("{error}");
                writer.warn("StatusNotWritten", error);
            }
        });
        graver(failure, unwritten.map(|error| Failure::from(error).unwatched()))
    }

    fn next_run(&self, pass: &Pass, failure: Option<&Failure>, memory: &mut Memory) -> Option<(Instant, Why)> {
        let now = Instant::now();
        let retry = match failure.map(|failure| &*failure.0) {
            Some(failure) if failure.severity == Severity::Pending && !failure.unwatched => {
                Some(now + failure.retry_after.map_or(PENDING_RETRY, |delay| delay.min(PENDING_RETRY)))
            }
            Some(failure) if failure.severity == Severity::Stale && memory.conflicts > 0 => {
                Some(now + Duration::from_millis(20) * u32::from(memory.conflicts - 1))
            }
            Some(failure) if failure.retry_after.is_some() && !failure.unwatched => {
                failure.retry_after.map(|delay| memory.attempts.fail_until(pass.attempt, now + delay.min(FAR)))
            }
            Some(failure) if failure.unwatched || failure.severity == Severity::Retry => {
                let backoff = memory.attempts.fail(pass.attempt, self.backoff, now);
                Some(failure.retry_after.map_or(backoff, |delay| backoff.min(now + delay.min(FAR))))
            }
            // The count stays, so that a primary that was given up on is not started over by each event.
            Some(failure) if failure.severity == Severity::Terminal && self.settings.max_attempts.is_some() => None,
            _ => {
                memory.attempts = Attempts::default();
                None
            }
        };
        // Plan shows one pass of each primary, and only an answer that was on its way calls for another.
        if pass.writer.is_dry_run() {
            return retry.filter(|_| failure.is_some_and(Failure::is_quiet)).map(|at| (at, Why::Retry));
        }
        let resync = self.tuning.resync.map(|idle| now + idle.min(FAR).mul_f64(0.9 + fastrand::f64() / 10.0));
        // Our own edit of the spec wakes nothing, yet no pass has worked on it. As a retry, an endless one is slowed.
        let outdated = |primary: &Primary| pass.writer.latest(primary).generation != primary.entry.generation;
        let timers = [
            (retry, Why::Retry),
            (pass.writer.primary.as_ref().is_some_and(outdated).then_some(now), Why::Retry),
            (pass.writer.state.lock().held_until, Why::Retry),
            (pass.notes.lock().requeue_at, Why::Timer),
            (resync, Why::Resync),
        ];
        timers.into_iter().filter_map(|(at, why)| Some((at?, why))).min_by_key(|(at, _)| *at)
    }

    fn count(&self, failure: Option<&Failure>, requeued: bool, started: Instant) {
        let metrics = &self.schedule.metrics;
        metrics.pass_time.observe(started.elapsed().as_secs_f64());
        let Some(failure) = failure.filter(|failure| !failure.is_waiting()) else {
            _ = if requeued { metrics.requeued.inc() } else { metrics.succeeded.inc() };
            return;
        };
        metrics.failed.inc();
        metrics.errors.inc();
        _ = if failure.severity() == Severity::Terminal { metrics.terminal.inc() } else { metrics.retries.inc() };
        metrics.panics.inc_by((failure.0.reason == "Panicked").into());
    }

    async fn tell_of_deletions(&self, name: &Name) {
        let (Some(primaries), Some(deleted)) = (&self.primaries, self.deleted.lock().remove(name)) else { return };
        for entry in deleted {
            // To a filtered watch, losing a label looks the same.
            if primaries.spec.filter.selects()
                && !primaries.shelf.fetch(name).await.is_ok_and(|live| live.is_none_or(|live| live.uid != entry.uid))
            {
                continue;
            }
            let notice = async {
                futures::future::OptionFuture::from(
                    self.logic.deleted(&Primary { shelf: primaries.shelf.clone(), entry }),
                )
                .await
            };
            if !matches!(timeout(self.settings.timeout, AssertUnwindSafe(notice).catch_unwind()).await, Ok(Ok(_))) {
                tracing::warn!(controller = &*self.name, primary = %name, "`on_deleted` panicked or ran out of time");
            }
        }
    }

    /// Clears the record of a primary that is no more, unless it is all that is left of some external resource.
    async fn bury(&self, name: Name, permit: &Permit) -> Option<Finish> {
        let writer = self.begin(name, None, Vec::new(), permit, &mut Memory::default()).writer;
        let (record, shelf) = (writer.record().ok()??, &self.primaries.as_ref()?.shelf);
        let buried = async {
            // It may only have left the scope.
            if shelf.fetch(&writer.name).await?.is_none() {
                for resource in &record.externals {
                    tracing::warn!(controller = &*self.name, primary = %writer.name, "the primary is gone, and its external resource {:?} was not deleted", resource.identity);
                }
                writer.edit_record(|record| record.done.clear()).await?;
            }
            Ok::<_, Error>(())
        };
        buried
            .await
            .err()
            .filter(|error| error.kind() != ErrorKind::Forbidden)
            .map(|_| retry_in(Duration::from_secs(5)))
    }
}

fn retry_in(delay: Duration) -> Finish {
    Finish { timer: Some((Instant::now() + delay, Why::Retry)), ..Finish::default() }
}

struct Causes<'a>(&'a [Cause]);

impl std::fmt::Display for Causes<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.iter().enumerate().try_for_each(|(at, cause)| write!(f, "{}{cause}", if at == 0 { "" } else { ", " }))
    }
}
