//! A proxy between an operator and the API server, which records what the operator asks and breaks what a test tells it
//! to. It runs on a thread of its own, so it goes on while a test blocks.

mod faults;
mod relay;
mod request;
mod traffic;
mod watch;

use std::{path::PathBuf, time::Duration};

use anyhow::Result;
use kube::{Client, Config};
use parking_lot::Mutex;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::{task::JoinHandle, time::Instant};

use self::{faults::Effect, relay::Relay, watch::Order};
pub use self::{
    faults::{Fault, ScriptedFault},
    request::{Match, Request},
};
use crate::{Access, background::Background, free_port, process::bind, wait::Pace};

/// How long a silence [`Proxy::quiet`] waits for.
pub(crate) const QUIET: Duration = Duration::from_secs(1);

/// A recording, fault-injecting proxy that speaks TLS, HTTP/2 and HTTP/1.1. It stops when dropped.
pub struct Proxy {
    access: Access,
    relay: Relay,
    listening: Mutex<Option<JoinHandle<()>>>,
    thread: Background,
}

impl Proxy {
    /// Starts a proxy in front of a server.
    ///
    /// # Panics
    /// If the system has no port or thread to spare.
    pub fn start(server: &Access) -> Self {
        // Each watch takes a socket or two, and the usual soft limit is 1,024.
        let maximum = getrlimit(Resource::Nofile).maximum;
        let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
        let start = || -> Result<Self> {
            let access = Access { port: free_port()?, ..server.clone() };
            let thread = Background::new("proxy")?;
            Ok(Self { access, relay: Relay::new(server)?, listening: Mutex::default(), thread })
        };
        let proxy = start().unwrap_or_else(|error| panic!("could not start a proxy: {error:#}"));
        proxy.accept_connections();
        proxy
    }

    /// Access through this proxy, with the identity and namespace that it was started for.
    pub fn access(&self) -> &Access {
        &self.access
    }

    /// The [`Access::config`] that leads through this proxy.
    pub fn config(&self) -> Config {
        self.access.config()
    }

    /// An [`Access::client`] that goes through this proxy.
    pub fn client(&self) -> Client {
        self.access.client()
    }

    /// An [`Access::kubeconfig`] that leads through this proxy.
    pub fn kubeconfig(&self) -> PathBuf {
        self.access.kubeconfig()
    }
}

/// # The record
/// It holds the requests since the start, or since it was last cleared. Waits panic when they time out.
impl Proxy {
    /// The recorded requests that match, in order of arrival.
    pub fn requests(&self, requests: Match) -> Vec<Request> {
        self.relay.traffic.books().log.values().filter(|request| requests.matches(request)).cloned().collect()
    }

    /// The recorded requests that ask for a change, refused or not. See [`Request::is_write`].
    pub fn writes(&self) -> Vec<Request> {
        self.requests(Match::writes())
    }

    /// Forgets the requests so far.
    pub fn clear(&self) {
        self.relay.traffic.books().log.clear();
    }

    /// The watches that are open now.
    pub fn open_watches(&self) -> Vec<Request> {
        self.relay.traffic.books().watches.values().map(|(watch, _)| watch.clone()).collect()
    }

    /// How many connections are open now.
    pub fn open_connections(&self) -> usize {
        self.relay.traffic.books().open_connections
    }

    /// How many connections were ever accepted.
    pub fn accepted_connections(&self) -> usize {
        self.relay.traffic.books().accepted_connections
    }

    /// Waits until the record holds a matching request that has been answered, and returns the first.
    pub async fn wait_for(&self, requests: Match) -> Request {
        let (answered, mut pace) = (requests.when(|request| request.status.is_some()), Pace::new());
        loop {
            if let Some(request) = self.requests(answered.clone()).into_iter().next() {
                return request;
            }
            assert!(pace.again().await, "timed out waiting for a request{}", self.latest());
        }
    }

    /// Waits until a second has passed, from now on, with no request under way. Leases and open watches do not count.
    pub async fn quiet(&self) {
        self.quiet_for(QUIET).await;
    }

    /// As [`quiet`](Self::quiet), for another length of silence.
    pub async fn quiet_for(&self, silence: Duration) {
        assert!(self.falls_quiet(silence, Pace::new()).await, "the requests never stopped{}", self.latest());
    }

    /// Waits for [`quiet`](Self::quiet), returns the recorded writes, and clears the record.
    pub async fn take_writes(&self) -> Vec<Request> {
        self.quiet().await;
        let log = std::mem::take(&mut self.relay.traffic.books().log);
        log.into_values().filter(Request::is_write).collect()
    }

    /// Asserts that [`take_writes`](Self::take_writes) finds exactly these, in any order, each written as a
    /// [`Request`] displays: `"patch configmaps home-html"`, `"create events"`.
    pub async fn assert_writes(&self, expected: &[&str]) {
        let mut made: Vec<_> = self.take_writes().await.iter().map(Request::to_string).collect();
        let mut expected = expected.to_vec();
        made.sort();
        expected.sort_unstable();
        assert_eq!(made, expected, "the writes made (left) are not the writes expected (right)");
    }

    /// Asserts that [`take_writes`](Self::take_writes) finds none.
    pub async fn assert_no_writes(&self) {
        self.assert_writes(&[]).await;
    }

    pub(crate) async fn falls_quiet(&self, silence: Duration, mut pace: Pace) -> bool {
        let start = Instant::now();
        let is_quiet = || {
            let books = self.relay.traffic.books();
            books.in_flight == 0 && books.last_active.map_or(start, |last| last.max(start)).elapsed() >= silence
        };
        while !is_quiet() {
            if !pace.again().await {
                return false;
            }
        }
        true
    }

    pub(crate) fn latest(&self) -> String {
        let requests = self.requests(Match::all());
        let lines = requests[requests.len().saturating_sub(15)..].iter().map(|request| match request.status {
            Some(status) => format!("\n  {request}: {status}"),
            None => format!("\n  {request}: no answer"),
        });
        format!("; the proxy has recorded {} requests{}", requests.len(), lines.collect::<String>())
    }
}

/// # Faults
/// A request that several faults match meets only the oldest.
impl Proxy {
    /// Breaks the next matching request.
    pub fn once(&self, requests: Match, fault: Fault) -> ScriptedFault {
        self.once_after(0, requests, fault)
    }

    /// Lets `skip` matching requests pass, and breaks the one after.
    pub fn once_after(&self, skip: usize, requests: Match, fault: Fault) -> ScriptedFault {
        self.relay.script.add(requests, Effect::Request(fault), skip..skip + 1)
    }

    /// Breaks every matching request, until the fault is lifted.
    pub fn always(&self, requests: Match, fault: Fault) -> ScriptedFault {
        self.relay.script.add(requests, Effect::Request(fault), 0..usize::MAX)
    }

    /// Delivers each event of the matching watches late, until the fault is lifted. Open watches are affected too.
    pub fn lag_events(&self, watches: Match, lag: Duration) -> ScriptedFault {
        self.relay.script.add(watches, Effect::Events(Some(lag)), 0..usize::MAX)
    }

    /// Keeps the events of the matching watches back, until the fault is lifted. Open watches are affected too.
    pub fn hold_events(&self, watches: Match) -> ScriptedFault {
        self.relay.script.add(watches, Effect::Events(None), 0..usize::MAX)
    }

    /// Lifts every scripted fault.
    pub fn lift_faults(&self) {
        self.relay.script.lift_all();
    }

    /// Breaks off the matching open watches, losing any held events. Returns how many there were.
    pub fn cut_watches(&self, watches: Match) -> usize {
        self.order(&watches, Order::Cut)
    }

    /// Ends the matching open watches with a 410 `ERROR` event, losing any held events. Returns how many there were.
    pub fn expire_watches(&self, watches: Match) -> usize {
        self.order(&watches, Order::Expire)
    }

    /// Leaves the matching open watches open, and silent for good; new ones work. Returns how many there were.
    pub fn silence_watches(&self, watches: Match) -> usize {
        self.order(&watches, Order::Silence)
    }

    /// Leaves the open connections open, and silent for good, even to HTTP/2 pings; new ones work.
    pub fn silence_connections(&self) {
        self.relay.freeze.notify_waiters();
    }

    /// Closes every connection and refuses new ones, until [`accept_connections`](Self::accept_connections).
    pub async fn refuse_connections(&self) {
        let listening = self.listening.lock().take();
        if let Some(listening) = listening {
            listening.abort();
            let _ = listening.await;
            crate::eventually("the proxy's connections are closed", async || self.open_connections() == 0).await;
        }
    }

    /// Listens again, on the same port.
    ///
    /// # Panics
    /// If another program took the port meanwhile.
    pub fn accept_connections(&self) {
        self.listening.lock().get_or_insert_with(|| {
            let _inside = self.thread.enter();
            let listener = bind(self.access.port).and_then(|socket| socket.listen(4096));
            let listener =
                listener.unwrap_or_else(|error| panic!("could not listen on {}: {error}", self.access.url()));
            self.thread.spawn(self.relay.clone().serve(listener))
        });
    }

    fn order(&self, watches: &Match, order: Order) -> usize {
        let books = self.relay.traffic.books();
        books.watches.values().filter(|(watch, orders)| watches.matches(watch) && orders.send(order).is_ok()).count()
    }
}
