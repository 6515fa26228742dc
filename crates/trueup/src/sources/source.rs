//! Typed state from outside Kubernetes, by key. Reads are tracked, so only a real change wakes, and only its readers.

use std::{
    any::Any,
    panic::AssertUnwindSafe,
    sync::{Arc, Weak, atomic::Ordering::Relaxed},
    time::Duration,
};

use foldhash::HashMap;
use futures::{FutureExt, Stream, StreamExt, future::BoxFuture, stream::BoxStream};
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio_util::task::AbortOnDropHandle;

use super::Poller;
use crate::{
    Error, ErrorKind, Failure, Result,
    cache::{Entry, Shelf},
    key::{Name, Object, token},
    schedule::{Cause, Interest, Reads, Schedule, Why},
};

type PollAll<T> = Box<dyn Fn() -> BoxFuture<'static, Result<HashMap<String, T>>> + Send + Sync>;
type PollEach<T> = Box<dyn Fn(Arc<Shelf>, Arc<Entry>) -> BoxFuture<'static, Result<T>> + Send + Sync>;
type Updates<T> = BoxStream<'static, (String, Option<T>)>;
type Answer<T> = Result<Arc<T>, Error>;

/// State from outside Kubernetes that passes read like an object. Declare it with
/// [`Controller::source`](crate::Controller::source). Clones share the state.
///
/// A failed poll is an error to its readers, never "absent".
#[must_use]
pub struct Source<T> {
    poller: Poller,
    shared: Arc<Shared<T>>,
}

struct Shared<T> {
    name: Arc<str>,
    id: u64,
    feed: Feed<T>,
    state: Mutex<State<T>>,
    listeners: Mutex<Vec<Weak<Schedule>>>,
    task: Mutex<Weak<AbortOnDropHandle<()>>>,
}

enum Feed<T> {
    Each(PollEach<T>),
    All(PollAll<T>),
    Stream(Arc<tokio::sync::Mutex<Updates<T>>>),
}

struct State<T> {
    values: HashMap<String, Option<Arc<T>>>,
    /// Whether a key that is not in `values` is absent, or why that cannot be told. `None` before the first poll.
    outcome: Option<Result<(), Error>>,
}

/// One primary's poll, which stops when the primary no longer holds it.
struct Polled<T> {
    /// The poll is of this generation of the primary, and these labels and annotations.
    of: (i64, u64),
    latest: Arc<Mutex<Option<Answer<T>>>>,
    _task: AbortOnDropHandle<()>,
}

/// The pass that reads a source.
pub(crate) struct Reader<'a> {
    pub(crate) schedule: &'a Arc<Schedule>,
    pub(crate) reads: &'a mut Reads,
    pub(crate) primary: &'a Name,
}

impl<T> Clone for Source<T> {
    fn clone(&self) -> Self {
        Self { poller: self.poller.clone(), shared: self.shared.clone() }
    }
}

impl<T: PartialEq + Send + Sync + 'static> Source<T> {
    fn new(name: &str, interval: Duration, feed: Feed<T>) -> Self {
        let state = Mutex::new(State { values: HashMap::default(), outcome: None });
        let (listeners, task) = Default::default();
        let shared = Arc::new(Shared { name: name.into(), id: fastrand::u64(..), feed, state, listeners, task });
        Self { poller: Poller::new(name, interval), shared }
    }

    /// Polls once for each primary. Read it with [`Context::polled`](crate::Context::polled): a primary's poll starts
    /// with its first read, starts afresh when its spec, labels or annotations change, and stops when it is deleted or
    /// stops reading.
    pub fn poll_each<P: Object, F>(
        name: &str,
        interval: Duration,
        poll: impl Fn(Arc<P>) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let poll = Arc::new(poll);
        let each = move |shelf: Arc<Shelf>, primary: Arc<Entry>| {
            let poll = poll.clone();
            async move { poll(shelf.decode(&primary)?.0).await }.boxed()
        };
        Self::new(name, interval, Feed::Each(Box::new(each)))
    }

    /// Polls once for all primaries, and fans the result out by key. Read it with
    /// [`Context::read`](crate::Context::read). A key that a poll does not return is absent.
    pub fn poll_all<F, I>(name: &str, interval: Duration, poll: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<I>> + Send + 'static,
        I: IntoIterator<Item = (String, T)>,
    {
        let poll = Arc::new(poll);
        let all = move || {
            let poll = poll.clone();
            async move { Ok(poll().await?.into_iter().collect()) }.boxed()
        };
        Self::new(name, interval, Feed::All(Box::new(all)))
    }

    /// Holds the latest value that a stream gave for each key; `None` says that the key is absent. Read it with
    /// [`Context::read`](crate::Context::read). A pass that reads a key which the stream has not yet named waits for it.
    /// If the stream ends, its last values stay; if it panics, every read is an error.
    pub fn stream(name: &str, stream: impl Stream<Item = (String, Option<T>)> + Send + 'static) -> Self {
        Self::new(name, Duration::ZERO, Feed::Stream(Arc::new(stream.fuse().boxed().into())))
    }

    /// How long one poll may take. Default: 30 seconds.
    pub fn timeout(mut self, deadline: Duration) -> Self {
        self.poller.deadline = deadline;
        self
    }

    /// How many polls may run at a time. Default: 16.
    pub fn concurrency(mut self, polls: usize) -> Self {
        self.poller.slots = Arc::new(Semaphore::new(polls.clamp(1, Semaphore::MAX_PERMITS)));
        self
    }

    pub(crate) fn name(&self) -> &str {
        &self.shared.name
    }

    fn check_declared(&self, schedule: &Arc<Schedule>) -> Result<(), Error> {
        if self.shared.listeners.lock().iter().any(|listener| listener.as_ptr() == Arc::as_ptr(schedule)) {
            return Ok(());
        }
        Err(Error::config(format_args!(
            "the source {:?} was read, but not declared: add `.source(&source)`",
            self.name()
        )))
    }

    fn pending(&self) -> Error {
        Error::new(ErrorKind::NotSynced, format_args!("the first poll of {:?} has not ended", self.name()))
    }

    pub(crate) fn read(&self, reader: Reader<'_>, key: &str) -> Result<Option<Arc<T>>, Error> {
        self.check_declared(reader.schedule)?;
        // Register before reading: a change between the two would otherwise be lost.
        for topic in [self.shared.topic(Some(key)), self.shared.topic(None)] {
            reader.reads.register(
                reader.schedule,
                reader.primary,
                topic,
                Interest { why: Why::Source, selector: None },
            );
        }
        let (name, state) = (self.name(), self.shared.state.lock());
        match (&self.shared.feed, &state.outcome, state.values.get(key)) {
            (Feed::Each(_), ..) => {
                Err(Error::config(format_args!("the source {name:?} polls for each primary: read it with `cx.polled`")))
            }
            (_, Some(Err(error)), _) => Err(error.clone()),
            (_, _, Some(value)) => Ok(value.clone()),
            (_, Some(Ok(())), None) => Ok(None),
            (Feed::All(_), None, None) => Err(self.pending()),
            (Feed::Stream(_), None, None) => {
                Err(Error::new(ErrorKind::Missing, format_args!("the source {name:?} has not yet reported {key:?}")))
            }
        }
    }

    pub(crate) fn polled(&self, reader: Reader<'_>, shelf: &Arc<Shelf>, primary: &Arc<Entry>) -> Result<Arc<T>, Error> {
        self.check_declared(reader.schedule)?;
        if !matches!(self.shared.feed, Feed::Each(_)) {
            return Err(Error::config(format_args!(
                "the source {:?} holds values by key: read it with `cx.read`",
                self.name()
            )));
        }
        let start = || self.poll_for(reader.schedule.clone(), shelf.clone(), primary.clone());
        let Some(polled) = reader.reads.hold(self.shared.id, start) else { return Err(self.pending()) };
        if polled.of != (primary.generation, primary.marks) {
            *polled = start();
        }
        polled.latest.lock().clone().unwrap_or_else(|| Err(self.pending()))
    }

    fn poll_for(&self, schedule: Arc<Schedule>, shelf: Arc<Shelf>, primary: Arc<Entry>) -> Polled<T> {
        let (source, latest, of) = (self.clone(), Arc::new(Mutex::new(None)), (primary.generation, primary.marks));
        let written = latest.clone();
        let task = tokio::spawn(async move {
            let Feed::Each(poll) = &source.shared.feed else { return };
            let report = |result: Result<T, Error>| {
                let result = Some(result.map(Arc::new));
                if std::mem::replace(&mut *written.lock(), result.clone()) != result {
                    schedule.wake(&primary.name, source.shared.cause(primary.name.clone()));
                }
            };
            source.poller.run(|| poll(shelf.clone(), primary.clone()), report).await;
        });
        Polled { of, latest, _task: AbortOnDropHandle::new(task) }
    }

    async fn feed(self) {
        let shared = &self.shared;
        match &shared.feed {
            Feed::Each(_) => {}
            Feed::All(poll) => self.poller.run(poll, |result| shared.replace(result)).await,
            Feed::Stream(stream) => {
                let mut stream = stream.lock().await;
                let follow = async {
                    while let Some((key, value)) = stream.next().await {
                        let value = value.map(Arc::new);
                        if shared.state.lock().values.insert(key.clone(), value.clone()) != Some(value) {
                            shared.wake(Some(&key));
                        }
                    }
                };
                match AssertUnwindSafe(follow).catch_unwind().await {
                    Ok(()) => tracing::debug!("the stream of the source {:?} ended; its last values stay", shared.name),
                    Err(panic) => {
                        let why = Failure::from_panic(&*panic);
                        let error =
                            Error::new(ErrorKind::Unavailable, format_args!("the stream {:?} {why}", shared.name));
                        self.poller.give_up(&error);
                        shared.replace(Err(error));
                    }
                }
            }
        }
    }
}

impl<T: PartialEq> Shared<T> {
    /// The topic of one key, or with `None` of the source as a whole.
    fn topic(&self, key: Option<&str>) -> u64 {
        token((self.id, key))
    }

    fn cause(&self, key: Name) -> Cause {
        Cause { subject: Some((self.name.clone(), key)), ..Why::Source.into() }
    }

    fn wake(&self, key: Option<&str>) {
        let listeners: Vec<_> = self.listeners.lock().iter().filter_map(Weak::upgrade).collect();
        for schedule in listeners {
            schedule.route(self.topic(key), |_, _| Some(self.cause(Name::new("", key.unwrap_or_default()))));
        }
    }

    fn replace(&self, polled: Result<HashMap<String, T>, Error>) {
        let mut state = self.state.lock();
        let outcome = Some(polled.as_ref().map(drop).map_err(Error::clone));
        let outcome_changed = std::mem::replace(&mut state.outcome, outcome.clone()) != outcome;
        let mut changed = Vec::new();
        if let Ok(values) = polled {
            changed.extend(state.values.extract_if(|key, _| !values.contains_key(key)).map(|(key, _)| key));
            for (key, value) in values {
                if state.values.get(&key).and_then(Option::as_deref) != Some(&value) {
                    state.values.insert(key.clone(), Some(Arc::new(value)));
                    changed.push(key);
                }
            }
        }
        drop(state);
        if outcome_changed {
            return self.wake(None);
        }
        changed.iter().for_each(|key| self.wake(Some(key)));
    }
}

/// What probes and the inspection page show of a source.
pub(crate) struct SourceHealth {
    pub(crate) name: Arc<str>,
    pub(crate) polls: usize,
    pub(crate) failing: usize,
    /// The latest error, while any poll fails.
    pub(crate) error: Option<Error>,
}

impl Poller {
    pub(crate) fn report(&self) -> SourceHealth {
        let (polls, failing) = (self.health.polls.load(Relaxed), self.health.failing.load(Relaxed));
        SourceHealth {
            name: self.name.clone(),
            polls,
            failing,
            error: self.health.last_error.lock().clone().filter(|_| failing > 0),
        }
    }
}

/// A source or a trigger, as a controller holds it.
pub(crate) trait AnySource: Send + Sync {
    /// Lets it wake a controller, and runs it until the last such result is dropped.
    fn connect(&self, schedule: &Arc<Schedule>) -> Box<dyn Any + Send + Sync>;

    fn health(&self) -> Option<SourceHealth>;
}

impl<T: PartialEq + Send + Sync + 'static> AnySource for Source<T> {
    fn connect(&self, schedule: &Arc<Schedule>) -> Box<dyn Any + Send + Sync> {
        let mut listeners = self.shared.listeners.lock();
        listeners.retain(|listener| listener.strong_count() > 0);
        listeners.push(Arc::downgrade(schedule));
        let mut task = self.shared.task.lock();
        let running =
            task.upgrade().unwrap_or_else(|| Arc::new(AbortOnDropHandle::new(tokio::spawn(self.clone().feed()))));
        *task = Arc::downgrade(&running);
        Box::new(running)
    }

    fn health(&self) -> Option<SourceHealth> {
        Some(self.poller.report())
    }
}
