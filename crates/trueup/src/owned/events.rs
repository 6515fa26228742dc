//! Kubernetes Events. One that pass after pass calls for is sent once, and not again after a restart.

use std::fmt::Display;

use foldhash::HashSet;
use k8s_openapi::{api::core::v1::Event, apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
use serde_json::json;

use super::{Writer, digest};
use crate::{
    Error,
    cluster::{Request, Verb},
    key::{KindId, Name, token},
};

/// The most Events of one pass. The rest wait for the next.
const MOST: usize = 100;
const LONGEST_MESSAGE: usize = 1024;

#[derive(Hash)]
pub(crate) struct Note {
    /// The kind, name and UID of the object. `None` for the primary.
    pub(crate) about: Option<(KindId, Name, String)>,
    pub(crate) warning: bool,
    pub(crate) reason: String,
    pub(crate) message: String,
}

impl Writer {
    pub(crate) fn note(&self, note: Note) {
        self.state.lock().notes.push(note);
    }

    pub(crate) fn warn(&self, reason: &str, message: &dyn Display) {
        self.note(Note { about: None, warning: true, reason: reason.into(), message: message.to_string() });
    }

    /// Sends what is new since the last pass. An Event that cannot be sent fails nothing.
    pub(crate) async fn send_events(&self, pass_was_whole: bool) {
        let (notes, before) = {
            let state = &mut *self.state.lock();
            (
                std::mem::take(&mut state.notes),
                state.written.rare.as_mut().map(|rare| std::mem::take(&mut rare.notes)).unwrap_or_default(),
            )
        };
        let mut known = if pass_was_whole { HashSet::default() } else { before.clone() };
        let mut tried = 0;
        for note in notes.iter().filter(|_| !self.is_dry_run()) {
            let id = token(note);
            if !before.contains(&id) && !known.contains(&id) {
                tried += 1;
                if tried > MOST {
                    self.state
                        .lock()
                        .held_until
                        .get_or_insert(tokio::time::Instant::now() + std::time::Duration::from_secs(5));
                    continue;
                }
                if let Err(error) = Box::pin(self.send_event(note)).await {
                    tracing::warn!("the Event {:?} was not recorded: {error}", note.reason);
                    continue;
                }
            }
            known.insert(id);
        }
        if !known.is_empty() {
            self.state.lock().written.rare().notes = known;
        }
    }

    async fn send_event(&self, note: &Note) -> Result<(), Error> {
        let (kind, name, uid) = match (&note.about, &self.primary) {
            (Some(about), _) => about.clone(),
            (None, Some(primary)) => (primary.shelf.kind().clone(), self.name.clone(), self.uid().into()),
            (None, None) => self.ledger.address(&self.permit).await,
        };
        let message = &note.message[..note.message.floor_char_boundary(LONGEST_MESSAGE)];
        let stem = name.name()[..name.name().floor_char_boundary(200)]
            .replace(|c: char| !c.is_ascii_lowercase() && !c.is_ascii_digit(), "-");
        let event_name = format!(
            "{}-{}",
            stem.trim_matches('-'),
            &digest(&[self.identity.manager(), &uid, &note.reason, message])[..16]
        );
        // That is where kubectl looks for the Events of a cluster-scoped object.
        let namespace = Some(name.namespace()).filter(|namespace| !namespace.is_empty()).unwrap_or("default");
        let (events, cluster) = (KindId::of::<Event>(), self.ledger.cluster(&kind.cluster)?);
        let request = |verb| Request::new(verb, &events, namespace, event_name.trim_start_matches('-'));
        if self.first && cluster.send(request(Verb::Get).metadata_only(true)).await.is_ok() {
            return Ok(());
        }
        let now = Time(Timestamp::now());
        let event = json!({
            "apiVersion": "v1", "kind": "Event", "metadata": {"name": event_name.trim_start_matches('-')},
            "involvedObject": {"apiVersion": kind.api_version(), "kind": kind.kind, "namespace": name.namespace(), "name": name.name(), "uid": uid},
            "type": if note.warning { "Warning" } else { "Normal" }, "reason": note.reason, "message": message,
            "source": {"component": self.identity.name()}, "firstTimestamp": now, "lastTimestamp": now, "count": 1,
        });
        self.permit.check()?;
        cluster
            .send(
                request(Verb::Apply).param("fieldManager", self.identity.manager()).param("force", "true").body(&event),
            )
            .await
            .map(drop)
    }
}
