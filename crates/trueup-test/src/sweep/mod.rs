//! The crash sweep: runs a scenario undisturbed, then again for each of the operator's writes, stopping the operator
//! dead just before or just after that write. Every run must pass through the same states.

mod normalise;
mod state;

use std::{panic::AssertUnwindSafe, pin::pin, rc::Rc, time::Duration};

use anyhow::{Context, Result, anyhow, bail, ensure};
use futures::{FutureExt, StreamExt, TryStreamExt, future::LocalBoxFuture, stream};
use serde_json::Value;

use self::state::State;
use crate::{
    ControlPlane, Fault, Launcher, Match, Request, ScriptedFault, TestNamespace, TestOperator,
    operator::panic_message,
    proxy::QUIET,
    wait::{Pace, patience},
};

type Hook<'a, T> = Box<dyn Fn(TestNamespace) -> LocalBoxFuture<'a, T> + 'a>;
type Normaliser<'a> = Box<dyn Fn(&mut Value) + 'a>;

fn hook<'a, T>(call: impl AsyncFn(&TestNamespace) -> T + 'a) -> Hook<'a, T> {
    let call = Rc::new(call);
    Box::new(move |namespace| {
        let call = call.clone();
        async move { call(&namespace).await }.boxed_local()
    })
}

struct Step<'a> {
    name: String,
    upgrade: Option<Launcher>,
    action: Hook<'a, ()>,
}

/// A scenario to be run with a crash at each write. Each run has a namespace and an operator of its own.
///
/// After each step, the sweep compares the namespace's objects of every kind that the operator has asked for, and
/// whatever it wrote elsewhere. It sets aside what differs between any two runs: UIDs, versions, generations,
/// timestamps, cluster addresses, generated and namespace names, the values of `trueup.dev/` annotations and labels,
/// Events, Leases, and the work of the built-in workload controllers.
#[must_use]
pub struct CrashSweep<'a> {
    plane: ControlPlane,
    operator: Launcher,
    steps: Vec<Step<'a>>,
    normalisers: Vec<Normaliser<'a>>,
    outside: Vec<Hook<'a, Value>>,
    parallel_runs: usize,
    patience: Duration,
}

/// What a sweep that passed has covered.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct SweepReport {
    /// The writes of the undisturbed run.
    pub writes: usize,
    /// The runs in which the operator was stopped dead. This is twice `writes`, less any run that made fewer writes of
    /// some sort than the undisturbed one, as when two status changes merge.
    pub crashes: usize,
}

/// Names differ between runs and concurrent writes change places, so a write is known by its rank among its like.
struct CrashPoint {
    like: Match,
    rank: usize,
    after: bool,
}

impl<'a> CrashSweep<'a> {
    /// An empty scenario for an operator.
    pub fn new(plane: &ControlPlane, operator: impl Into<Launcher>) -> Self {
        Self {
            plane: plane.clone(),
            operator: operator.into(),
            steps: Vec::new(),
            normalisers: Vec::new(),
            outside: Vec::new(),
            parallel_runs: 8,
            patience: patience(),
        }
    }

    /// Adds a step. It should end by waiting for its outcome, such as a primary being Ready, or gone.
    pub fn step(mut self, name: &str, action: impl AsyncFn(&TestNamespace) + 'a) -> Self {
        self.steps.push(Step { name: name.into(), upgrade: None, action: hook(action) });
        self
    }

    /// Adds a step that replaces the operator by another version, and then runs `action`.
    pub fn upgrade(mut self, operator: impl Into<Launcher>, action: impl AsyncFn(&TestNamespace) + 'a) -> Self {
        self.steps.push(Step { name: "upgrade".into(), upgrade: Some(operator.into()), action: hook(action) });
        self
    }

    /// Edits each object before it is compared, to blank a generated value such as a password. A Secret's `data` is
    /// given decoded. To leave an object out, set it to null.
    pub fn normalise(mut self, edit: impl Fn(&mut Value) + 'a) -> Self {
        self.normalisers.push(Box::new(edit));
        self
    }

    /// Compares state outside Kubernetes too: `observe` describes what belongs to a run's namespace.
    pub fn outside(mut self, observe: impl AsyncFn(&TestNamespace) -> Value + 'a) -> Self {
        self.outside.push(hook(observe));
        self
    }

    /// How many runs go on at once. Default: 8.
    pub fn parallel_runs(mut self, runs: usize) -> Self {
        self.parallel_runs = runs.max(1);
        self
    }

    /// How long a run may take, after a step, to reach the expected state. Default: as for any other wait.
    pub fn patience(mut self, patience: Duration) -> Self {
        self.patience = patience;
        self
    }

    /// Runs the sweep.
    ///
    /// # Panics
    /// If a run goes astray, printing the write and the difference.
    pub async fn run(self) -> SweepReport {
        self.try_run().await.unwrap_or_else(|error| panic!("{error:#}"))
    }

    /// As [`run`](Self::run), but returns the failure.
    pub async fn try_run(self) -> Result<SweepReport> {
        let (states, writes) = self.record().await.context("the undisturbed run failed")?;
        ensure!(!writes.is_empty(), "the operator made no write, so there is nowhere to crash: check the steps");
        let points = (0..writes.len()).flat_map(|index| {
            let (verb, target) = (writes[index].verb, writes[index].target());
            let like = Match::write(&target).when(move |request| request.verb == verb);
            let rank = writes[..index].iter().filter(|earlier| like.matches(earlier)).count();
            [false, true].map(|after| Some(CrashPoint { like: like.clone(), rank, after }))
        });
        // A second undisturbed run comes first, so that a generated value is not blamed on a crash.
        let runs = stream::iter(std::iter::once(None).chain(points)).map(|point| self.replay(&states, point));
        let crashed: Vec<bool> = runs.buffered(self.parallel_runs).try_collect().await?;
        Ok(SweepReport { writes: writes.len(), crashes: crashed.into_iter().filter(|&crashed| crashed).count() })
    }

    /// The undisturbed run: the state after each step, and every write.
    async fn record(&self) -> Result<(Vec<State>, Vec<Request>)> {
        let run = self.begin(None).await.0;
        let mut states = Vec::new();
        for step in &self.steps {
            run.take(step).await.with_context(|| format!("in the step {:?}", step.name))?;
            states.push(run.settle(None).await.with_context(|| format!("after the step {:?}", step.name))?);
        }
        Ok((states, run.operator.proxy().writes()))
    }

    /// One more run, which must pass through `states`. Returns whether it reached its crash point.
    async fn replay(&self, states: &[State], point: Option<CrashPoint>) -> Result<bool> {
        let (run, trap) = self.begin(point.as_ref()).await;
        let mut scenario = pin!(async {
            for (step, expected) in self.steps.iter().zip(states) {
                run.take(step).await.with_context(|| format!("in the step {:?}", step.name))?;
                run.settle(Some(expected)).await.with_context(|| format!("after the step {:?}", step.name))?;
            }
            anyhow::Ok(())
        });
        let sprung = async {
            match &trap {
                Some(trap) => trap.first_hit().await,
                None => std::future::pending().await,
            }
        };
        let write = tokio::select! {
            biased;
            write = sprung => write,
            outcome = &mut scenario => return outcome.map(|()| false).context(
                "two undisturbed runs differ (blank generated values with `normalise`, and end each step with a wait)",
            ),
        };
        let when = if point.is_some_and(|point| point.after) { "after" } else { "before" };
        let outcome = async {
            caught(run.operator.restart()).await?;
            scenario.await
        };
        outcome.await.with_context(|| format!("the operator did not recover from a crash {when} `{write}`"))?;
        Ok(true)
    }

    async fn begin(&self, point: Option<&CrashPoint>) -> (Run<'_, 'a>, Option<ScriptedFault>) {
        let namespace = self.plane.namespace().await;
        let proxy = namespace.proxy();
        // The fault is never lifted: the request, or its response, goes down with the operator.
        let trap = point.map(|point| {
            let fault = if point.after { Fault::HoldResponse } else { Fault::HoldRequest };
            proxy.once_after(point.rank, point.like.clone(), fault)
        });
        (Run { sweep: self, namespace, operator: TestOperator::start(proxy, self.operator.clone()) }, trap)
    }
}

struct Run<'s, 'a> {
    sweep: &'s CrashSweep<'a>,
    namespace: TestNamespace,
    operator: TestOperator,
}

impl Run<'_, '_> {
    async fn take(&self, step: &Step<'_>) -> Result<()> {
        caught(async {
            match &step.upgrade {
                Some(version) => self.operator.restart_as(version.clone()).await,
                None => self.operator.ready().await,
            }
            (step.action)(self.namespace.clone()).await;
        })
        .await
    }

    /// Waits until the operator is quiet and the state holds still: as `expected`, if that is given.
    async fn settle(&self, expected: Option<&State>) -> Result<State> {
        let (proxy, mut pace) = (self.operator.proxy(), Pace::lasting(self.sweep.patience));
        loop {
            let state = self.observe(expected).await?;
            let difference = match expected.filter(|&expected| *expected != state) {
                Some(expected) => expected.diff(&state),
                None => {
                    ensure!(proxy.falls_quiet(QUIET, Pace::new()).await, "it never goes quiet{}", proxy.latest());
                    let later = self.observe(expected).await?;
                    if later == state {
                        return Ok(later);
                    }
                    state.diff(&later)
                }
            };
            if !pace.again().await {
                bail!("the state differs (- expected, + found):\n{difference}");
            }
        }
    }

    async fn observe(&self, expected: Option<&State>) -> Result<State> {
        let mut outside = Vec::new();
        for observe in &self.sweep.outside {
            outside.push(caught(observe(self.namespace.clone())).await?);
        }
        let requests = self.operator.proxy().requests(Match::all());
        State::read(&self.namespace, &requests, expected, &self.sweep.normalisers, outside).await
    }
}

/// Turns a failed assertion into an error, so that it can be told which crash it came from.
async fn caught<T>(work: impl Future<Output = T>) -> Result<T> {
    AssertUnwindSafe(work).catch_unwind().await.map_err(|panic| anyhow!("{}", panic_message(&*panic)))
}
