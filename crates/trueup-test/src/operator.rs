//! An operator under test. It runs on a thread of its own behind a proxy, so it can be stopped dead like a process.

use std::{io, panic::AssertUnwindSafe, sync::Arc};

use anyhow::{Result, anyhow};
use futures::{FutureExt, future::BoxFuture};
use kube::Config;
use parking_lot::Mutex;
use tokio::{sync::watch, time::timeout};
use tokio_util::sync::CancellationToken;
use tracing::Level;
use trueup::{Handle, Operator, Scope};

use crate::{Proxy, background::Background, wait::patience};

/// One life of an operator, from a start to a stop.
#[derive(Clone)]
struct Life {
    config: Config,
    phase: watch::Sender<Phase>,
    stop: CancellationToken,
    handle: Arc<Mutex<Option<Handle>>>,
}

#[derive(Clone)]
enum Phase {
    Starting,
    Ready,
    Ended(Result<(), String>),
}

/// How to start an operator, as often as a test restarts it.
///
/// Any function that returns an [`Operator`] converts into one. That operator then watches only the test's namespace,
/// keeps its ledger there, and elects no leader.
#[derive(Clone)]
#[must_use]
pub struct Launcher {
    live: Arc<dyn Fn(Life) -> BoxFuture<'static, Result<()>> + Send + Sync>,
    log_level: Level,
}

impl<F: Fn() -> Operator + Send + Sync + 'static> From<F> for Launcher {
    fn from(operator: F) -> Self {
        Self::custom(move |namespace| confine(operator(), namespace))
    }
}

pub(crate) fn confine(operator: Operator, namespace: &str) -> Operator {
    operator.namespace(namespace).scope(Scope::namespaces([namespace])).leader_election(false).webhooks_on_loopback()
}

impl Launcher {
    /// An operator built from the name of the test's namespace. The kit sets only its connections, so the SDK's defaults
    /// hold: it elects a leader, and watches the whole cluster, other tests' namespaces included.
    pub fn custom(operator: impl Fn(&str) -> Operator + Send + Sync + 'static) -> Self {
        Self::new(move |life| {
            let operator = operator(&life.config.default_namespace).config(life.config).webhooks_on_loopback();
            async move {
                let Some(handle) = life.stop.run_until_cancelled(operator.start()).await else { return Ok(()) };
                let handle = life.handle.lock().insert(handle?).clone();
                if life.stop.run_until_cancelled(handle.ready()).await.is_some() {
                    life.phase.send_replace(Phase::Ready);
                }
                life.stop.cancelled().await;
                handle.stop().await;
                Ok(())
            }
            .boxed()
        })
    }

    /// An operator written on anything else: a future that runs until it is dropped. It should keep to the
    /// configuration's `default_namespace`, and counts as ready at once.
    pub fn plain<F>(run: impl Fn(Config) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<()>> + Send + 'static,
    {
        Self::new(move |life| {
            life.phase.send_replace(Phase::Ready);
            let running = life.stop.run_until_cancelled_owned(run(life.config));
            async { running.await.unwrap_or(Ok(())) }.boxed()
        })
    }

    /// How much goes into [`TestOperator::logs`]. Default: `INFO`.
    pub fn log_level(self, log_level: Level) -> Self {
        Self { log_level, ..self }
    }

    fn new(live: impl Fn(Life) -> BoxFuture<'static, Result<()>> + Send + Sync + 'static) -> Self {
        Self { live: Arc::new(live), log_level: Level::INFO }
    }
}

/// Keeps an operator's log, and prints it where the test harness shows it on a failure.
#[derive(Clone, Default)]
struct Log(Arc<Mutex<String>>);

impl io::Write for Log {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let text = String::from_utf8_lossy(bytes);
        eprint!("{text}");
        self.0.lock().push_str(&text);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// A running operator and its proxy. Dropping it stops both dead, so keep it in a variable for the whole test.
///
/// # Panics
/// Its waits panic if they time out, or if the operator fails.
#[must_use = "dropping it stops the operator"]
pub struct TestOperator {
    running: Mutex<Option<(Life, Background)>>,
    launcher: Mutex<Launcher>,
    phase: watch::Sender<Phase>,
    log: Log,
    proxy: Proxy,
}

impl TestOperator {
    /// Starts an operator behind `proxy`, with the proxy's identity and namespace, and does not wait for it. This is
    /// the way to restrict its rights, or to script faults for its first requests.
    pub fn start(proxy: Proxy, operator: impl Into<Launcher>) -> Self {
        let phase = watch::Sender::new(Phase::Starting);
        let this = Self {
            running: Mutex::default(),
            launcher: Mutex::new(operator.into()),
            phase,
            log: Log::default(),
            proxy,
        };
        this.relaunch(None);
        this
    }

    /// The proxy that all its requests pass through, across restarts.
    pub fn proxy(&self) -> &Proxy {
        &self.proxy
    }

    /// The SDK's handle on its present life, to change its scope or its controllers.
    ///
    /// # Panics
    /// If it is not running, has not connected yet, or is a [`Launcher::plain`] one.
    pub fn handle(&self) -> Handle {
        let handle = self.running.lock().as_ref().and_then(|(life, _)| life.handle.lock().clone());
        handle.expect("the operator has no handle: wait until it is `ready`")
    }

    /// All that it has logged, across restarts. A subscriber that the test installs does not get these logs.
    pub fn logs(&self) -> String {
        self.log.0.lock().clone()
    }

    /// Waits until it has logged `text`.
    pub async fn wait_log(&self, text: &str) {
        crate::eventually(&format!("the operator logs {text:?}"), async || self.log.0.lock().contains(text)).await;
    }

    /// Waits for [`Handle::ready`].
    pub async fn ready(&self) {
        if let Phase::Ended(outcome) = self.reach("become ready", |phase| !matches!(phase, Phase::Starting)).await {
            panic!("the operator is not running: {}", outcome.err().as_deref().unwrap_or("it has stopped"));
        }
    }

    /// Waits until it fails, as it should on a bad configuration, and returns the error.
    pub async fn failure(&self) -> String {
        self.outcome("fail").await.expect_err("the operator stopped without an error")
    }

    /// Stops it gracefully, as SIGTERM would, and waits for that.
    pub async fn stop(&self) {
        self.running.lock().iter().for_each(|(life, _)| life.stop.cancel());
        self.outcome("stop").await.unwrap_or_else(|error| panic!("the operator failed: {error}"));
        self.kill();
    }

    /// Stops it dead, as SIGKILL would: every task ends at its current await.
    pub fn kill(&self) {
        self.running.lock().take();
        self.phase.send_replace(Phase::Ended(Ok(())));
    }

    /// Kills it if it is running, starts it afresh, and waits until it is ready.
    pub async fn restart(&self) {
        self.relaunch(None);
        self.ready().await;
    }

    /// As [`restart`](Self::restart), but as another version from now on.
    pub async fn restart_as(&self, operator: impl Into<Launcher>) {
        self.relaunch(Some(operator.into()));
        self.ready().await;
    }

    /// Never shows the phase `Ended`, so that a wait for readiness carries over to the new life.
    fn relaunch(&self, replacement: Option<Launcher>) {
        let mut running = self.running.lock();
        *running = None;
        let mut launcher = self.launcher.lock();
        if let Some(replacement) = replacement {
            *launcher = replacement;
        }
        self.phase.send_replace(Phase::Starting);
        let life = Life {
            config: self.proxy.config(),
            phase: self.phase.clone(),
            stop: CancellationToken::new(),
            handle: Arc::default(),
        };
        let thread = Background::new("operator").expect("could not start a thread for the operator");
        let (launcher, lived, log) = (launcher.clone(), life.clone(), self.log.clone());
        thread.spawn(async move {
            let logger = tracing_subscriber::fmt().with_max_level(launcher.log_level).with_ansi(false);
            // For all tasks of this thread, to its end.
            std::mem::forget(tracing::subscriber::set_default(logger.with_writer(move || log.clone()).finish()));
            let outcome = AssertUnwindSafe(async { (launcher.live)(lived.clone()).await }).catch_unwind().await;
            let outcome = outcome.unwrap_or_else(|panic| Err(anyhow!("it panicked: {}", panic_message(&*panic))));
            let outcome = outcome.map_err(|error| format!("{error:#}"));
            // A test that is waiting for something else would otherwise time out with no hint of this.
            if let Err(error) = &outcome {
                eprintln!("the operator failed: {error}");
            }
            lived.phase.send_replace(Phase::Ended(outcome));
        });
        *running = Some((life, thread));
    }

    async fn outcome(&self, goal: &str) -> Result<(), String> {
        match self.reach(goal, |phase| matches!(phase, Phase::Ended(_))).await {
            Phase::Ended(outcome) => outcome,
            Phase::Starting | Phase::Ready => unreachable!("the wait was for the end"),
        }
    }

    async fn reach(&self, goal: &str, reached: fn(&Phase) -> bool) -> Phase {
        match timeout(patience(), self.phase.subscribe().wait_for(reached)).await {
            Ok(Ok(phase)) => phase.clone(),
            _ => panic!("the operator did not {goal} in time{}", self.proxy.latest()),
        }
    }
}

pub(crate) fn panic_message(panic: &(dyn std::any::Any + Send)) -> &str {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    text.or_else(|| panic.downcast_ref::<&str>().copied()).unwrap_or("with no message")
}
