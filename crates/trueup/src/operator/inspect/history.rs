//! The latest passes of the primaries that are most worth a look, within a fixed bound on memory.

use std::{
    collections::{BTreeMap, VecDeque},
    fmt::Display,
    sync::Arc,
};

use k8s_openapi::jiff::Timestamp;
use parking_lot::Mutex;
use serde::Serialize;

use crate::{
    Failure, Outcome,
    context::Visited,
    controller::{Observer, PassReport},
    error::Severity,
    key::Name,
};

pub(super) const MOST_PRIMARIES: usize = 1000;
const MOST_PASSES: usize = 5;
const MOST_CAUSES: usize = 8;
const MOST_DEPENDENTS: usize = 100;
const LONGEST_TEXT: usize = 500;

#[derive(Clone, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Primary {
    pub(super) controller: Arc<str>,
    pub(super) name: String,
    /// The latest first.
    pub(super) passes: VecDeque<Pass>,
    pub(super) reads: Vec<String>,
    pub(super) dependents: Vec<Dependent>,
    /// How many more dependents it has than are kept.
    pub(super) dependents_left_out: usize,
    #[serde(skip)]
    rank: Rank,
}

#[derive(Clone, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Pass {
    pub(super) ended_at: String,
    pub(super) woken_by: Vec<String>,
    pub(super) attempt: u32,
    pub(super) seconds: f64,
    pub(super) state: &'static str,
    pub(super) reason: String,
    pub(super) message: String,
}

#[derive(Clone, Serialize)]
pub(super) struct Dependent {
    pub(super) name: String,
    pub(super) after: Vec<String>,
    pub(super) state: &'static str,
    pub(super) message: String,
}

/// A primary by its latest pass.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Summary {
    pub(super) controller: Arc<str>,
    pub(super) name: String,
    pub(super) last_pass: Pass,
}

/// Whether it is in trouble, and the number of its latest pass. The lowest is dropped first.
type Rank = (bool, u64);
type Subject = (Arc<str>, String);

#[derive(Default)]
pub(in crate::operator) struct History(Mutex<Kept>);

#[derive(Default)]
struct Kept {
    primaries: BTreeMap<Subject, Primary>,
    ranks: BTreeMap<Rank, Subject>,
    passes: u64,
}

impl Kept {
    fn take(&mut self, subject: &Subject) -> Option<Primary> {
        self.primaries.remove(subject).inspect(|primary| _ = self.ranks.remove(&primary.rank))
    }
}

impl History {
    pub(super) fn primary(&self, controller: &str, name: &str) -> Option<Primary> {
        self.0.lock().primaries.get(&(controller.into(), name.into())).cloned()
    }

    /// Those in trouble first.
    pub(super) fn summaries(&self) -> Vec<Summary> {
        let summary = |Primary { controller, name, passes, .. }: &Primary| {
            Some(Summary { controller: controller.clone(), name: name.clone(), last_pass: passes.front()?.clone() })
        };
        let mut all: Vec<_> = self.0.lock().primaries.values().filter_map(summary).collect();
        all.sort_by_key(|summary| summary.last_pass.state == "ready");
        all
    }
}

impl Observer for History {
    fn passed(&self, controller: &Arc<str>, primary: &Name, report: PassReport) {
        let pass = Pass {
            ended_at: format!("{:.3}", Timestamp::now()),
            woken_by: report.causes.iter().take(MOST_CAUSES).map(short).collect(),
            attempt: report.attempt,
            seconds: report.took.as_secs_f64(),
            state: report.failure.as_ref().map_or("ready", state_of),
            reason: report.failure.as_ref().map(|failure| short(&failure.0.reason)).unwrap_or_default(),
            message: report.failure.as_ref().map(short).unwrap_or_default(),
        };
        let mut reads = Vec::new();
        for read in report.reads.iter().map(short) {
            reads.extend((!reads.contains(&read)).then_some(read));
        }
        let dependents = report.dependents.iter().take(MOST_DEPENDENTS).map(Dependent::of).collect();
        let (subject, mut kept) = ((controller.clone(), primary.to_string()), self.0.lock());
        kept.passes += 1;
        let rank = (report.failure.is_some(), kept.passes);
        let mut passes = kept.take(&subject).map(|earlier| earlier.passes).unwrap_or_default();
        passes.truncate(MOST_PASSES - 1);
        passes.push_front(pass);
        let ((controller, name), dependents_left_out) =
            (subject.clone(), report.dependents.len().saturating_sub(MOST_DEPENDENTS));
        kept.ranks.insert(rank, subject.clone());
        kept.primaries
            .insert(subject, Primary { controller, name, passes, reads, dependents, dependents_left_out, rank });
        if kept.primaries.len() > MOST_PRIMARIES
            && let Some((_, least)) = kept.ranks.pop_first()
        {
            kept.primaries.remove(&least);
        }
    }

    fn forgot(&self, controller: &Arc<str>, primary: &Name) {
        self.0.lock().take(&(controller.clone(), primary.to_string()));
    }
}

impl Dependent {
    fn of(visited: &Visited) -> Self {
        let (state, message) = match &visited.outcome {
            Outcome::Ready => ("ready", String::new()),
            Outcome::Off => ("off", String::new()),
            Outcome::Blocked => ("blocked", "one before it is not ready".into()),
            Outcome::NotReady(failure) | Outcome::Failed(failure) => (state_of(failure), short(failure)),
        };
        Self {
            name: short(&visited.name),
            after: visited.after.iter().take(MOST_DEPENDENTS).map(short).collect(),
            state,
            message,
        }
    }
}

fn state_of(failure: &Failure) -> &'static str {
    match failure.severity() {
        Severity::Waiting | Severity::Pending | Severity::Stale => "waiting",
        Severity::Terminal => "stalled",
        Severity::Retry => "failing",
    }
}

fn short(text: impl Display) -> String {
    let text = text.to_string();
    if text.len() > LONGEST_TEXT { format!("{}…", &text[..text.floor_char_boundary(LONGEST_TEXT)]) } else { text }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn memory_is_bounded_and_a_primary_in_trouble_outlasts_the_rest() {
        let (history, controller) = (History::default(), Arc::from("pages"));
        let pass = |name: &str, failure| {
            let (causes, reads, dependents, planned) = Default::default();
            let report = PassReport { causes, attempt: 1, took: Duration::ZERO, failure, reads, dependents, planned };
            history.passed(&controller, &Name::new("shop", name), report);
        };
        (0..20).for_each(|_| pass("troubled", Some(Failure::waiting("é".repeat(10_000)))));
        (0..3 * MOST_PRIMARIES).for_each(|number| pass(&number.to_string(), None));

        let summaries = history.summaries();
        assert_eq!((summaries.len(), history.0.lock().ranks.len()), (MOST_PRIMARIES, MOST_PRIMARIES));
        assert_eq!(summaries[0].name, "shop/troubled");
        assert!(summaries[0].last_pass.message.len() < 2 * LONGEST_TEXT);
        assert_eq!(history.primary("pages", "shop/troubled").unwrap().passes.len(), MOST_PASSES);
        assert!(history.primary("pages", "shop/0").is_none());
    }
}
