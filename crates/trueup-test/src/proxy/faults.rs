//! The faults that a test has scripted, and which of them a request or a watch event meets.

use std::{ops::Range, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{
    sync::watch,
    time::{Instant, sleep_until, timeout},
};
use tokio_util::sync::CancellationToken;

use super::{Match, Request};
use crate::wait::patience;

/// What goes wrong with a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fault {
    /// The request reaches the server late.
    DelayRequest(Duration),
    /// The request waits until the fault is lifted. If its caller has gone by then, the server never sees it.
    HoldRequest,
    /// The server never sees the request, and the caller gets a broken connection.
    DropRequest,
    /// The server acts at once, and the caller hears late.
    DelayResponse(Duration),
    /// The server acts at once, and the caller hears when the fault is lifted.
    HoldResponse,
    /// The server acts, and the caller gets a broken connection.
    DropResponse,
    /// The proxy answers with this code, such as 403, 410, 429 or 500, in a `Status`. On a watch a 410 comes as it does
    /// from a real server: HTTP 200, and an `ERROR` event.
    Status(u16),
}

#[derive(Clone, Copy)]
pub(super) enum Effect {
    Request(Fault),
    /// Watch events arrive this late, or with `None` not until the fault is lifted.
    Events(Option<Duration>),
}

/// A fault in force. Dropping this does not lift it.
#[derive(Clone)]
pub struct ScriptedFault {
    hits: watch::Sender<Vec<Request>>,
    lifted: CancellationToken,
}

impl ScriptedFault {
    /// Waits until a request has met the fault, and returns the first. For a fault on the response, the server has then
    /// acted.
    ///
    /// # Panics
    /// If the wait times out.
    pub async fn hit(&self) -> Request {
        timeout(patience(), self.first_hit()).await.expect("no request met the scripted fault in time")
    }

    /// How many requests have met it.
    pub fn hits(&self) -> usize {
        self.hits.borrow().len()
    }

    /// Ends the fault, and lets go of whatever it holds or delays.
    pub fn lift(&self) {
        self.lifted.cancel();
    }

    pub(crate) async fn first_hit(&self) -> Request {
        let mut hits = self.hits.subscribe();
        hits.wait_for(|hits| !hits.is_empty()).await.expect("`self` keeps the channel open")[0].clone()
    }

    pub(super) fn record(&self, request: &Request) {
        self.hits.send_if_modified(|hits| {
            let new = hits.iter().all(|hit| hit.id != request.id);
            hits.extend(new.then(|| request.clone()));
            new
        });
    }

    /// Returns when the fault is lifted, or at `deadline` if there is one.
    pub(super) async fn detain(&self, request: &Request, deadline: Option<Instant>) {
        self.record(request);
        match deadline {
            Some(deadline) => _ = self.lifted.run_until_cancelled(sleep_until(deadline)).await,
            None => self.lifted.cancelled().await,
        }
    }
}

struct Rule {
    requests: Match,
    effect: Effect,
    /// Which of the matching requests it strikes, counted from 0.
    strikes: Range<usize>,
    matched: usize,
    handle: ScriptedFault,
}

#[derive(Clone, Default)]
pub(super) struct Script(Arc<Mutex<Vec<Rule>>>);

impl Script {
    pub(super) fn add(&self, requests: Match, effect: Effect, strikes: Range<usize>) -> ScriptedFault {
        let handle = ScriptedFault { hits: watch::Sender::default(), lifted: CancellationToken::new() };
        self.0.lock().push(Rule { requests, effect, strikes, matched: 0, handle: handle.clone() });
        handle
    }

    pub(super) fn lift_all(&self) {
        self.0.lock().drain(..).for_each(|rule| rule.handle.lift());
    }

    /// The oldest fault that strikes this request. Younger ones do not count it.
    pub(super) fn fault_for(&self, request: &Request) -> Option<(Fault, ScriptedFault)> {
        let mut rules = self.0.lock();
        rules.retain(|rule| !rule.handle.lifted.is_cancelled());
        rules.iter_mut().filter(|rule| rule.requests.matches(request)).find_map(|rule| {
            let Effect::Request(fault) = rule.effect else { return None };
            rule.matched += 1;
            rule.strikes.contains(&(rule.matched - 1)).then(|| (fault, rule.handle.clone()))
        })
    }

    /// Returns when an event that arrived on `watch` may be passed on.
    pub(super) async fn detain_event(&self, watch: &Request, arrived: Instant) {
        let lags: Vec<_> = (self.0.lock().iter())
            .filter_map(|rule| match rule.effect {
                Effect::Events(lag) if rule.requests.matches(watch) => Some((lag, rule.handle.clone())),
                _ => None,
            })
            .collect();
        for (lag, fault) in lags {
            fault.detain(watch, lag.map(|lag| arrived + lag)).await;
        }
    }
}
