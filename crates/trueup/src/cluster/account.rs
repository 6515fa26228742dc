//! Acting as a ServiceAccount: the header that does it, and the server's answers on what the account may read.
//! Asking never blocks, and an answer is shared by all who ask the same.

use std::{fmt, sync::Arc, time::Duration};

use foldhash::HashMap;
use http::{HeaderMap, HeaderValue};
use k8s_openapi::api::{authorization::v1::SelfSubjectAccessReview, core::v1::ServiceAccount};
use parking_lot::Mutex;
use serde_json::json;
use tokio::{sync::Semaphore, time::Instant};

use super::{Cluster, Request, Verb};
use crate::{
    Error, ErrorKind,
    key::{KindId, Name},
    selector::is_dns_label,
};

/// No answer is used for longer.
const LONGEST_USE: Duration = Duration::from_secs(30);
/// An older answer is asked for again when it is used: a yes, and anything else.
const REFRESH: (Duration, Duration) = (Duration::from_secs(5), Duration::from_millis(500));
const AT_A_TIME: usize = 16;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Account(Name);

#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) enum Question {
    Exists,
    /// An empty namespace or name stands for all.
    May {
        verb: &'static str,
        kind: KindId,
        namespace: String,
        name: String,
    },
}

type Wake = Box<dyn FnOnce() + Send>;

#[derive(Default)]
struct Review {
    /// With the time at which it came.
    answer: Option<(Instant, Result<bool, Error>)>,
    /// While a request is under way: who is told if its answer is news.
    waiting: Option<Vec<Wake>>,
}

pub(super) struct Reviews {
    known: Mutex<HashMap<(Account, Question), Review>>,
    slots: Semaphore,
}

impl Default for Reviews {
    fn default() -> Self {
        Self { known: Mutex::default(), slots: Semaphore::new(AT_A_TIME) }
    }
}

impl Review {
    fn usable(&self) -> Option<&(Instant, Result<bool, Error>)> {
        self.answer.as_ref().filter(|(since, _)| since.elapsed() < LONGEST_USE)
    }
}

impl Account {
    pub(crate) fn new(namespace: &str, name: &str) -> Result<Self, Error> {
        // A colon in either part would make the user name another account's.
        let is_name = |part: &str| part.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'));
        if !is_dns_label(namespace)
            || name.len() > 253
            || !name.split('.').all(|part| !part.is_empty() && is_name(part))
        {
            let remedy = "use lower-case letters, digits, dashes and dots";
            return Err(Error::config(format_args!(
                "{name:?} in {namespace:?} cannot name a ServiceAccount: {remedy}"
            )));
        }
        Ok(Self(Name::new(namespace, name)))
    }
}

impl fmt::Display for Account {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ServiceAccount {}", self.0)
    }
}

impl Cluster {
    /// The server adds the account's groups itself.
    pub(super) fn impersonate(&self, account: &Account, headers: &mut HeaderMap) -> Result<(), Error> {
        let refuse = |why| Error::config(format_args!("cannot act as {account}: {why}"));
        if self.config.auth_info.impersonate.is_some() || self.config.auth_info.impersonate_groups.is_some() {
            return Err(refuse("the kubeconfig impersonates somebody already; remove its `as` and `as-groups`"));
        }
        let user = format!("system:serviceaccount:{}:{}", account.0.namespace(), account.0.name());
        headers.insert("impersonate-user", HeaderValue::try_from(user).map_err(|_| refuse("its name is invalid"))?);
        Ok(())
    }

    /// The answer, or `NotSynced` while it is on its way. What `wake` makes is called if another answer arrives.
    pub(crate) fn review(
        self: &Arc<Self>,
        account: &Account,
        question: Question,
        wake: impl FnOnce() -> Wake,
    ) -> Result<bool, Error> {
        let (key, mut known) = ((account.clone(), question), self.reviews.known.lock());
        if known.len() == known.capacity() {
            known.retain(|_, review| review.waiting.is_some() || review.usable().is_some());
        }
        let review = known.entry(key.clone()).or_default();
        match review.usable() {
            Some((since, answer)) if since.elapsed() < if *answer == Ok(true) { REFRESH.0 } else { REFRESH.1 } => {
                return answer.clone();
            }
            Some(_) => {}
            None => review.answer = None,
        }
        let start = || {
            tokio::spawn(self.clone().refresh(key));
            Vec::new()
        };
        review.waiting.get_or_insert_with(start).push(wake());
        let pending = || Error::new(ErrorKind::NotSynced, format_args!("the rights of {account} are being checked"));
        review.answer.as_ref().map_or_else(|| Err(pending()), |(_, answer)| answer.clone())
    }

    async fn refresh(self: Arc<Self>, key: (Account, Question)) {
        let _slot = self.reviews.slots.acquire().await;
        let answer = self.ask(&key.0, &key.1).await;
        let mut known = self.reviews.known.lock();
        let review = known.entry(key).or_default();
        let before = review.answer.replace((Instant::now(), answer.clone()));
        let waiting = review.waiting.take().filter(|_| before.is_none_or(|(_, before)| before != answer));
        drop(known);
        waiting.into_iter().flatten().for_each(|wake| wake());
    }

    /// Asks the server now.
    pub(crate) async fn ask(&self, account: &Account, question: &Question) -> Result<bool, Error> {
        let Question::May { verb, kind, namespace, name } = question else {
            let kind = KindId::of::<ServiceAccount>();
            return match self.send(Request::on(Verb::Get, &kind, &account.0).metadata_only(true)).await {
                Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
                found => found.map(|_| true),
            };
        };
        let kind = if kind.plural.is_empty() { self.resolve(kind).await? } else { kind.clone() };
        // With a namespace, a RoleBinding there would pass for a right to a kind that has none.
        let namespace = if kind.namespaced { namespace } else { "" };
        let body = json!({"apiVersion": "authorization.k8s.io/v1", "kind": "SelfSubjectAccessReview", "spec": {
            "resourceAttributes": {
                "verb": verb, "group": kind.group, "version": kind.version, "resource": kind.plural,
                "namespace": namespace, "name": name,
            },
        }});
        // Asked by the account itself, so that it is judged with the very groups that its writes have.
        let reviews = KindId::of::<SelfSubjectAccessReview>();
        let answer =
            self.send(Request::new(Verb::Create, &reviews, "", "").body(&body).acting_as(Some(account))).await?;
        Ok(serde_json::from_slice::<serde_json::Value>(&answer).is_ok_and(|review| review["status"]["allowed"] == true))
    }
}
