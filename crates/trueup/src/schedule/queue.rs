//! The queue of one controller: one pass at a time for each primary, no wake-up lost, fresh changes first, and a share
//! for the backlog. Time is an argument.

use std::{
    collections::{BTreeSet, VecDeque},
    time::Duration,
};

use foldhash::{HashMap, HashSet};
use tokio::time::Instant;

use super::{Cause, Why};
use crate::key::Name;

/// A wake-up from a list waits for this much calm, so that a burst becomes one pass, but no longer than the second.
const CALM: Duration = Duration::from_millis(100);
const LONGEST_PACE: Duration = Duration::from_secs(2);
/// While both lanes have work, one turn in this many is the backlog's.
const BACKLOG_SHARE: u32 = 4;
/// How many causes are kept: a few to explain a pass, and during one enough to match its own writes.
const CAUSES_WAITING: usize = 4;
const CAUSES_RUNNING: usize = 20_000;

#[derive(Clone, Copy, Debug)]
pub(crate) struct RateLimit {
    pub(crate) passes: u32,
    pub(crate) period: Duration,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Phase {
    #[default]
    Idle,
    Fresh,
    Backlog,
    Running,
}

#[derive(Default)]
struct Item {
    phase: Phase,
    causes: Vec<Cause>,
    /// When the first of the causes came.
    woken: Option<Instant>,
    timer: Option<(Instant, Why)>,
    /// Its place in `Queue::due`: the timer, or when the causes stop being held back.
    due: Option<Instant>,
    /// The end of the rate limit's period, and the passes started in it.
    period: Option<(Instant, u32)>,
}

pub(crate) struct Turn {
    pub(crate) name: Name,
    pub(crate) causes: Vec<Cause>,
    pub(crate) waited: Duration,
}

#[derive(Default)]
pub(crate) struct Finish {
    /// The states that the pass has provably seen, whose wake-ups are dropped.
    pub(crate) seen: HashSet<u64>,
    pub(crate) timer: Option<(Instant, Why)>,
    /// The primary is no more, or not ours to work on.
    pub(crate) forget: bool,
}

#[derive(Default)]
pub(super) struct Queue {
    items: HashMap<Name, Item>,
    fresh: VecDeque<Name>,
    /// May hold names that have since moved to the fresh lane: an item's phase is what counts.
    backlog: VecDeque<Name>,
    due: BTreeSet<(Instant, Name)>,
    ready: usize,
    running: usize,
    turns: u32,
    rate_limit: Option<RateLimit>,
}

impl Item {
    fn note(&mut self, cause: Cause, now: Instant) {
        self.woken.get_or_insert(now);
        let room = if self.phase == Phase::Running { CAUSES_RUNNING } else { CAUSES_WAITING };
        let repeated = self.phase != Phase::Running
            && self.causes.iter().any(|known| known.why == cause.why && known.subject == cause.subject);
        if repeated {
            return;
        }
        if self.causes.len() < room {
            self.causes.reserve_exact(usize::from(self.causes.is_empty()));
            self.causes.push(cause);
        } else if self.phase == Phase::Running || !self.causes.iter().any(|known| known.why == cause.why) {
            // Past the limit each sort of cause is still kept once, and can no longer be claimed as seen.
            self.causes.truncate(CAUSES_RUNNING + 16);
            self.causes.push(Cause { state: 0, ..cause });
        }
    }
}

impl Queue {
    pub(super) fn new(rate_limit: Option<RateLimit>) -> Self {
        Self { rate_limit, ..Self::default() }
    }

    pub(super) fn ready(&self) -> usize {
        self.ready
    }

    pub(super) fn load(&self) -> (usize, usize, usize) {
        (self.ready, self.running, self.due.len())
    }

    pub(super) fn next_due(&self) -> Option<Instant> {
        self.due.first().map(|(due, _)| *due)
    }

    pub(super) fn wake(&mut self, name: &Name, cause: Cause, now: Instant) {
        self.items.entry(name.clone()).or_default().note(cause, now);
        self.place(name, now, CALM);
    }

    /// Puts an item where its causes and its timer say: in a lane, among the timers, or out of the queue.
    fn place(&mut self, name: &Name, now: Instant, calm: Duration) {
        let Some(item) = self.items.get_mut(name).filter(|item| matches!(item.phase, Phase::Idle | Phase::Backlog))
        else {
            return;
        };
        if let Some(due) = item.due.take() {
            self.due.remove(&(due, name.clone()));
        }
        let any = |whys: &[Why]| item.causes.iter().any(|cause| whys.contains(&cause.why));
        let all = |whys: &[Why]| item.causes.iter().all(|cause| whys.contains(&cause.why));
        let start = item.woken.map(|woken| {
            let paced = if all(&[Why::Listed]) { (now + calm).min(woken + LONGEST_PACE) } else { now };
            let spent = item.period.filter(|(_, passes)| self.rate_limit.is_some_and(|limit| *passes >= limit.passes));
            spent.map_or(paced, |(end, _)| paced.max(end))
        });
        if item.phase == Phase::Backlog || start.is_some_and(|start| start <= now) {
            let lane = if all(&[Why::Start, Why::Unobserved, Why::Resync]) { Phase::Backlog } else { Phase::Fresh };
            match (lane, item.phase) {
                (Phase::Fresh, _) => self.fresh.push_back(name.clone()),
                _ if any(&[Why::Unobserved]) => self.backlog.push_front(name.clone()),
                (_, Phase::Idle) => self.backlog.push_back(name.clone()),
                _ => {}
            }
            self.ready += usize::from(std::mem::replace(&mut item.phase, lane) == Phase::Idle);
            return;
        }
        item.due = start
            .into_iter()
            .chain(item.timer.map(|(at, _)| at))
            .min()
            .or(item.period.map(|(end, _)| end).filter(|end| *end > now));
        match item.due {
            Some(due) => _ = self.due.insert((due, name.clone())),
            None => _ = self.items.remove(name),
        }
    }

    /// Queues whatever is due, and says when to call again.
    pub(super) fn fire(&mut self, now: Instant) -> Option<Instant> {
        while let Some((_, name)) = self.due.first().filter(|(due, _)| *due <= now).cloned() {
            self.due.pop_first();
            if let Some(item) = self.items.get_mut(&name)
                && let Some((_, why)) = item.timer.take_if(|(at, _)| *at <= now)
            {
                item.note(why.into(), now);
            }
            self.place(&name, now, Duration::ZERO);
        }
        self.next_due()
    }

    pub(super) fn next(&mut self, now: Instant) -> Option<Turn> {
        while self.ready > 0 {
            let from_backlog =
                self.fresh.is_empty() || (self.turns.is_multiple_of(BACKLOG_SHARE) && !self.backlog.is_empty());
            let (lane, name) = if from_backlog {
                (Phase::Backlog, self.backlog.pop_front()?)
            } else {
                (Phase::Fresh, self.fresh.pop_front()?)
            };
            let Some(item) = self.items.get_mut(&name).filter(|item| item.phase == lane) else { continue };
            (item.phase, item.timer) = (Phase::Running, None);
            item.period = self.rate_limit.map(|limit| match item.period {
                Some((end, passes)) if now < end => (end, passes + 1),
                _ => (now + limit.period, 1),
            });
            (self.ready, self.running, self.turns) = (self.ready - 1, self.running + 1, self.turns.wrapping_add(1));
            let waited = item.woken.take().map(|woken| now - woken).unwrap_or_default();
            return Some(Turn { causes: std::mem::take(&mut item.causes), name, waited });
        }
        // The start-up backlog is far larger than anything after it.
        self.backlog = VecDeque::new();
        if self.items.capacity() > 64 + 8 * self.items.len() {
            self.items.shrink_to_fit();
        }
        None
    }

    pub(super) fn finish(&mut self, name: &Name, finish: Finish, now: Instant) {
        let Some(item) = self.items.get_mut(name).filter(|item| item.phase == Phase::Running) else { return };
        self.running -= 1;
        (item.phase, item.timer) = (Phase::Idle, finish.timer);
        item.period = item.period.filter(|_| !finish.forget);
        let woken = item.woken.take().unwrap_or(now);
        for cause in std::mem::take(&mut item.causes).into_iter().filter(|cause| !finish.seen.contains(&cause.state)) {
            item.note(cause, woken);
        }
        self.place(name, now, CALM);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn name(n: usize) -> Name {
        Name::new("shop", &n.to_string())
    }

    fn run(queue: &mut Queue, now: Instant) -> Option<Name> {
        queue.fire(now);
        let turn = queue.next(now)?;
        queue.finish(&turn.name, Finish::default(), now);
        Some(turn.name)
    }

    #[test]
    fn only_a_state_that_the_pass_saw_is_dropped() {
        let (mut queue, now) = (Queue::default(), Instant::now());
        for (state, again) in [(7, false), (8, true)] {
            queue.wake(&name(0), Why::Primary.into(), now);
            queue.next(now).unwrap();
            queue.wake(&name(0), Cause { state, ..Why::Owned.into() }, now);
            assert!(queue.next(now).is_none(), "one pass at a time");
            queue.finish(&name(0), Finish { seen: [7].into_iter().collect(), ..Finish::default() }, now);
            assert_eq!(run(&mut queue, now).is_some(), again);
        }
        assert!(queue.items.is_empty());
    }

    #[test]
    fn fresh_changes_go_first_and_the_backlog_keeps_a_share() {
        let (mut queue, now) = (Queue::default(), Instant::now());
        (0..100).for_each(|n| queue.wake(&name(n), Why::Start.into(), now));
        queue.wake(&name(100), Why::Unobserved.into(), now);
        assert_eq!(run(&mut queue, now), Some(name(100)));
        (200..300).for_each(|n| queue.wake(&name(n), Why::Primary.into(), now));
        let from_backlog = (0..40).filter_map(|_| run(&mut queue, now)).filter(|name| name.name().len() < 3).count();
        assert_eq!(from_backlog, 10);
    }

    #[test]
    fn a_steady_stream_from_a_list_is_paced_but_not_starved() {
        let (mut queue, start) = (Queue::default(), Instant::now());
        let passes = (0..1000).filter(|tick| {
            let now = start + Duration::from_millis(10 * tick);
            queue.wake(&name(0), Why::Listed.into(), now);
            run(&mut queue, now).is_some()
        });
        assert_eq!(passes.count(), 4);
    }

    #[test]
    fn a_rate_limit_delays_a_pass_and_loses_none() {
        let (mut queue, now) =
            (Queue::new(Some(RateLimit { passes: 2, period: Duration::from_secs(1) })), Instant::now());
        let ran = [0; 3].map(|n| {
            queue.wake(&name(n), Why::Primary.into(), now);
            run(&mut queue, now).is_some()
        });
        assert_eq!(ran, [true, true, false]);
        assert!(run(&mut queue, now + Duration::from_secs(1)).is_some());
    }
}
