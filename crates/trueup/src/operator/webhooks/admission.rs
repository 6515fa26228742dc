//! One admission request: what its function sees, and the verdict. Nothing is admitted on the strength of a read that
//! failed.

use std::{any::Any, fmt::Display, marker::PhantomData, sync::Arc, time::Duration};

use base64::{Engine, prelude::BASE64_STANDARD};
use k8s_openapi::api::authentication::v1::UserInfo;
use kube::core::GroupVersionKind;
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::{SOON, Webhook, decode, isolated};
use crate::{
    Error, ErrorKind, Failure, Lookup, Object, Query, Result,
    cache::LiveScope,
    context::{Shared, Untracked, shared_value},
    controller::Surroundings,
    error::Severity,
};

/// How long a request waits for a cache to fill. The API server gives up after ten seconds.
const PATIENCE: Duration = Duration::from_secs(8);

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Request {
    uid: String,
    kind: GroupVersionKind,
    operation: String,
    #[serde(default)]
    name: String,
    #[serde(default)]
    namespace: String,
    #[serde(default)]
    user_info: UserInfo,
    #[serde(default)]
    dry_run: bool,
    #[serde(default)]
    object: Value,
    #[serde(default)]
    old_object: Value,
}

/// A webhook at work.
pub(super) struct Admitter {
    pub(super) webhook: Webhook,
    pub(super) reads: Untracked,
    /// The scope to keep to, unless the API server's selector is known to do so.
    scope: Option<Arc<LiveScope>>,
    home: String,
    shared: Arc<Shared>,
}

/// One run of a function.
pub(super) struct Call {
    admitter: Arc<Admitter>,
    request: Arc<Request>,
    notes: Mutex<Notes>,
}

#[derive(Default)]
struct Notes {
    warnings: Vec<String>,
    /// A field's path, and what is wrong with it.
    invalid: Vec<(String, String)>,
    failed_read: Option<Error>,
}

/// What a [`Webhook`]'s function knows of a request besides its object, and how it answers.
///
/// Reads come from the shared caches, which may be a moment behind. If one is still filling, the function is called
/// again once it has filled. After a read has failed, even if the error is swallowed, the request is denied.
pub struct Admission<K> {
    call: Arc<Call>,
    object: PhantomData<fn() -> K>,
}

impl<K: Object> Admission<K> {
    pub(super) fn new(call: &Arc<Call>) -> Self {
        Self { call: call.clone(), object: PhantomData }
    }

    /// The stored object, or `None` on a creation. It is an error if that does not fit `K`.
    pub fn old(&self) -> Result<Option<K>, Error> {
        decode("the stored object", &self.call.request.old_object)
    }

    /// Who asks.
    pub fn user(&self) -> &UserInfo {
        &self.call.request.user_info
    }

    /// Whether nothing will be stored.
    pub fn is_dry_run(&self) -> bool {
        self.call.request.dry_run
    }

    /// Denies the request because of a field, such as `spec.replicas`. kubectl lists all that were named.
    pub fn invalid(&self, field: &str, message: impl Display) {
        let message = message.to_string();
        self.call.notes.lock().invalid.push((field.into(), message));
    }

    /// Has kubectl show a warning, whether or not the request is admitted.
    pub fn warn(&self, message: impl Display) {
        // A warning travels in a header, and the API server drops one that has a control character.
        let message = message.to_string().replace(char::is_control, " ");
        self.call.notes.lock().warnings.push(message);
    }

    /// An object from the cache, or `None` if it is absent. A bare name is in the request's namespace, else in the
    /// operator's. The kind must be declared with [`Webhook::reads`].
    pub fn get<R: Object>(&self, key: impl Lookup<R>) -> Result<Option<Arc<R>>, Error> {
        self.reading(|reads, namespace| reads.get(&key, namespace))
    }

    /// The cached objects that match a query. One that cannot be decoded is left out, and logged.
    pub fn list<R: Object>(&self, query: Query<R>) -> Result<Vec<Arc<R>>, Error> {
        self.reading(|reads, namespace| reads.list(&query, namespace))
    }

    /// What a [`setup`](crate::Operator::setup) step made, by its type.
    pub fn shared<T: Any + Send + Sync>(&self) -> Result<Arc<T>, Error> {
        shared_value(&self.call.admitter.shared)
    }

    fn reading<T>(&self, read: impl FnOnce(&Untracked, &str) -> Result<T, Error>) -> Result<T, Error> {
        let Call { admitter, request, notes } = &*self.call;
        read(&admitter.reads, if request.namespace.is_empty() { &admitter.home } else { &request.namespace })
            .inspect_err(|error| _ = notes.lock().failed_read.get_or_insert_with(|| error.clone()))
    }
}

impl Admitter {
    pub(super) fn open(webhook: Webhook, around: &Surroundings, checks_scope: bool) -> Result<Arc<Self>, Error> {
        Ok(Arc::new(Self {
            reads: Untracked::open(&around.cache, &around.scope, &webhook.reads)?,
            scope: (checks_scope && webhook.kind.namespaced).then(|| around.scope.clone()),
            home: around.cache.namespace.clone(),
            shared: around.shared.clone(),
            webhook,
        }))
    }

    /// The `response` of an AdmissionReview, or why the request is not one for this webhook.
    pub(super) async fn answer(self: &Arc<Self>, request: Request) -> Result<Value, String> {
        let Webhook { name, kind, operations, .. } = &self.webhook;
        let is_its_kind = kind.is(&request.kind.group, &request.kind.kind) && kind.version == request.kind.version;
        if !is_its_kind || !operations.contains(&request.operation.as_str()) {
            let (operations, version) = (operations.join(" and "), kind.api_version());
            return Err(format!("the webhook {name:?} takes only {operations} of {kind} in {version}"));
        }
        if !request.subject().is_object() {
            return Err("the request has no object".into());
        }
        let (request, deadline, mut attempts) = (Arc::new(request), Instant::now() + PATIENCE, 0);
        loop {
            let call = Arc::new(Call { admitter: self.clone(), request: request.clone(), notes: Mutex::default() });
            let running = call.clone();
            let outcome = isolated(move || running.run()).await;
            let mut notes = std::mem::take(&mut *call.notes.lock());
            let outcome = notes.failed_read.take().map_or(outcome, |error| Err(error.into()));
            match &outcome {
                Err(failure) if failure.kind() == Some(ErrorKind::NotSynced) && Instant::now() < deadline => {}
                _ => return Ok(self.verdict(&request, outcome, notes)),
            }
            attempts += 1;
            sleep(SOON.delay(attempts)).await;
        }
    }

    fn verdict(&self, request: &Request, outcome: Result<Option<json_patch::Patch>>, notes: Notes) -> Value {
        let mut response = match outcome {
            Err(failure) if is_fault(&failure) => {
                let (webhook, kind) = (&self.webhook.name, &self.webhook.kind);
                tracing::error!(webhook, "denied {kind} {}: {failure}", kind.name(&request.namespace, &request.name));
                request.denial(500, "InternalError", &failure)
            }
            Err(failure) => request.denial(403, "Forbidden", &failure),
            Ok(_) if !notes.invalid.is_empty() => request.invalid(&notes.invalid),
            Ok(None) => json!({"uid": request.uid, "allowed": true}),
            Ok(Some(patch)) => {
                let patch = BASE64_STANDARD.encode(json!(patch).to_string());
                json!({"uid": request.uid, "allowed": true, "patchType": "JSONPatch", "patch": patch})
            }
        };
        response["warnings"] = notes.warnings.into();
        response
    }
}

/// Whether a failure is the operator's, and not a judgement on the request.
fn is_fault(failure: &Failure) -> bool {
    match failure.kind() {
        Some(kind) => kind != ErrorKind::Undecodable,
        None => failure.severity() == Severity::Retry,
    }
}

impl Call {
    fn run(self: &Arc<Self>) -> Result<Option<json_patch::Patch>> {
        if let Some(scope) = &self.admitter.scope {
            if !scope.is_known() {
                return Err(Error::new(ErrorKind::NotSynced, "the operator's scope is not known yet").into());
            }
            if !scope.contains(&self.request.namespace) {
                return Ok(None);
            }
        }
        let sent = self.request.subject();
        Ok((self.admitter.webhook.logic)(sent, self)?.map(|edited| json_patch::diff(sent, &edited)))
    }
}

impl Request {
    fn subject(&self) -> &Value {
        if self.operation == "DELETE" { &self.old_object } else { &self.object }
    }

    pub(super) fn denial(&self, code: u16, reason: &str, message: &dyn Display) -> Value {
        let status = json!({"status": "Failure", "code": code, "reason": reason, "message": message.to_string()});
        json!({"uid": self.uid, "allowed": false, "status": status})
    }

    /// In the shape of the API server's own validation, which kubectl prints field by field.
    fn invalid(&self, fields: &[(String, String)]) -> Value {
        let (GroupVersionKind { group, kind, .. }, name) = (&self.kind, &self.name);
        let all: Vec<_> = fields.iter().map(|(field, message)| format!("{field}: {message}")).collect();
        let mut response = self.denial(422, "Invalid", &format_args!("{kind} {name:?} is invalid: {}", all.join("; ")));
        let causes: Vec<_> = fields
            .iter()
            .map(|(field, message)| json!({"reason": "FieldValueInvalid", "field": field, "message": message}))
            .collect();
        response["status"]["details"] = json!({"group": group, "kind": kind, "name": name, "causes": causes});
        response
    }
}
