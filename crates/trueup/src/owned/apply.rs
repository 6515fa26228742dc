//! Makes one object of ours match its desired state: skips the request if nothing changed, never takes what is not
//! ours, and never resurrects.

use std::sync::Arc;

use futures::future::BoxFuture;
use serde_json::{Map, Value, json};

use super::{
    Installation, Writer,
    body::{self, child},
    cover::is_covered,
    fields::{self, Fields},
    stamp::{CLEANUP, Reference, Removal, STAMP, Stamp, Title},
    verdict::{Claim, Claimant},
    writer::{Applied, Found},
};
use crate::{
    Error, ErrorKind,
    cache::{Entry, OWNER, Text, View, json},
    cluster::{Request, Verb},
    key::{KindId, Name, token},
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Recreate {
    WithChildren,
    OrphaningChildren,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Policy {
    /// Empty for an object that `reconcile` applies.
    pub(crate) dependent: Arc<str>,
    pub(crate) rank: u32,
    /// `None` leaves it to the kind.
    pub(crate) retain: Option<bool>,
    /// Whether to retain it is asked again at teardown, so the garbage collector must not have it.
    pub(crate) unreferenced: bool,
    pub(crate) create_only: bool,
    pub(crate) adopt: bool,
    pub(crate) recreate: Option<Recreate>,
    /// JSON pointers to fields that are set at creation and then left to others.
    pub(crate) yielded: Vec<String>,
}

/// An object to apply, with its name settled.
pub(crate) struct Desired {
    pub(crate) name: Name,
    pub(super) body: Value,
}

/// One apply, with all that is settled before the cluster is looked at.
pub(super) struct Apply<'a> {
    pub(super) writer: &'a Writer,
    pub(super) view: &'a View,
    pub(super) policy: &'a Policy,
    pub(super) name: Name,
    pub(super) object: u64,
    /// Without its name, our marks and the yielded fields.
    pub(super) body: Value,
    yielded: Vec<String>,
    /// The desired values of the yielded fields.
    initial: Vec<Option<Value>>,
    removal: Removal,
    body_hash: u64,
    /// Of the body and the marks.
    hash: u64,
}

impl Writer {
    /// Normalises an object, names it, and claims it for this pass, so that it is not pruned whatever comes next.
    pub(crate) fn declare(&self, view: &View, body: Value, dependent: &Arc<str>) -> Result<Desired, Error> {
        view.check_attached()?;
        let kind = view.kind();
        let mut body = if let Value::Object(members) = body { members } else { Map::new() };
        body::normalise(&mut body, kind, self.uid());
        let metadata = child(&mut body, "metadata");
        let [name, prefix, namespace] = ["name", "generateName", "namespace"].map(|key| metadata.remove(key));
        let name = match (name.as_ref().and_then(Value::as_str), prefix.as_ref().and_then(Value::as_str)) {
            (Some(name), _) => name.to_owned(),
            // A dependent would get a new object with each pass.
            (None, Some(prefix)) if dependent.is_empty() => {
                prefix.chars().chain((0..8).map(|_| fastrand::digit(36))).collect()
            }
            _ => return Err(Error::config(format_args!("a desired {kind} has no name: set `metadata.name`"))),
        };
        let namespace = namespace.as_ref().and_then(Value::as_str).unwrap_or(self.default_namespace());
        if namespace.contains('/') {
            return Err(Error::new(
                ErrorKind::Rejected,
                format_args!("the namespace of the desired {kind} {name} holds a slash"),
            ));
        }
        let name = kind.name(namespace, &name);
        let mut state = self.state.lock();
        match state.claimed.get(&kind.object(&name)) {
            // `reconcile` and cleanup may apply an object again; a set may not hold it twice.
            Some(first) if first != dependent || !matches!(&**first, "" | CLEANUP) => {
                let [first, second] = [first, dependent]
                    .map(|name| if name.is_empty() { "`cx.apply`".into() } else { format!("the dependent {name:?}") });
                Err(Error::config(format_args!(
                    "{kind} {name} is yielded twice, by {first} and by {second}: give each object one source"
                )))
            }
            _ => {
                state.claimed.insert(kind.object(&name), dependent.clone());
                Ok(Desired { name, body: body.into() })
            }
        }
    }

    /// Returns the object as the cluster has it. It may be one that is being deleted: that is not written to.
    /// Boxed, so that it is compiled once here, and not with each build of an operator.
    #[inline(never)]
    pub(crate) fn apply<'a>(
        &'a self,
        view: &'a View,
        desired: Desired,
        policy: &'a Policy,
    ) -> BoxFuture<'a, Result<Arc<Entry>, Error>> {
        Box::pin(self.make_match(view, desired, policy))
    }

    async fn make_match(&self, view: &View, desired: Desired, policy: &Policy) -> Result<Arc<Entry>, Error> {
        let Desired { name, mut body } = desired;
        let kind = view.kind();
        let existing = view.get(&name)?.or_else(|| self.found(kind, &name));
        let removal = self.removal(kind, &name, policy);
        let yielded: Vec<_> = policy.yielded.iter().map(|pointer| body::normalise_pointer(pointer, kind)).collect();
        let initial = yielded.iter().map(|pointer| take(&mut body, pointer)).collect();
        let body_hash = if policy.create_only { 0 } else { body::hash(&body, 0) };
        let (object, hash) = (kind.object(&name), token((body_hash, &policy.dependent, policy.rank, removal as u8)));
        let apply =
            Apply { writer: self, view, policy, object, name, body, yielded, initial, removal, body_hash, hash };

        // Both are on record before the object exists, and are put back if they were lost.
        self.ledger.record_kind(self, view, apply.name.namespace()).await?;
        if (removal == Removal::Teardown || policy.unreferenced) && &*policy.dependent != CLEANUP {
            self.hold_for_teardown().await?;
        }
        let entry = match existing {
            Some(existing) if existing.deleting || apply.is_settled(&existing)? => {
                self.schedule.metrics.skipped.inc();
                existing
            }
            Some(existing) => Box::pin(apply.update(&existing)).await?,
            None => Box::pin(apply.create()).await?,
        };
        if !entry.deleting {
            let written = &mut self.state.lock().written;
            written.applied.insert(apply.object, Applied { hash, baseline: entry.clone() });
            written.rare.as_mut().map(|rare| rare.found.remove(&apply.object));
        }
        Ok(entry)
    }

    fn removal(&self, kind: &KindId, name: &Name, policy: &Policy) -> Removal {
        // The collector removes at once an object whose owner it cannot find in the object's own namespace and cluster.
        let may_refer = self.primary.as_ref().is_some_and(|primary| {
            let owner = primary.shelf.kind();
            owner.cluster == kind.cluster
                && (!owner.namespaced || self.name.namespace() == name.namespace())
                && !primary.entry.deleting
        });
        match policy.retain.unwrap_or_else(|| body::is_kept_by_default(kind)) {
            true => Removal::Never,
            false if may_refer && !policy.unreferenced => Removal::Reference,
            false => Removal::Teardown,
        }
    }

    /// Whether an object in the watch of owned objects is this primary's.
    pub(crate) fn owns(&self, kind: &KindId, entry: &Arc<Entry>) -> bool {
        let verified = self
            .state
            .lock()
            .written
            .applied
            .get(&kind.object(&entry.name))
            .is_some_and(|applied| Arc::ptr_eq(&applied.baseline, entry));
        verified || self.claimant().claim(&Title::of(kind, entry, &entry.text())) == Claim::Ours
    }

    /// Since when, by the server's record, what we own of an object has been as it is.
    pub(crate) fn applied_at(&self, entry: &Entry) -> Option<k8s_openapi::jiff::Timestamp> {
        json::decode::<String>(fields::entry_of(&entry.text(), self.identity.manager())?, &["time"])?.parse().ok()
    }
}

impl Apply<'_> {
    pub(super) fn kind(&self) -> &KindId {
        self.view.kind()
    }

    /// Whether a request would change nothing that we own.
    fn is_settled(&self, existing: &Arc<Entry>) -> Result<bool, Error> {
        let applied = self.writer.state.lock().written.applied.get(&self.object).cloned();
        let manager = self.writer.identity.manager();
        if let Some(Applied { hash, baseline }) = applied.filter(|applied| applied.baseline.uid == existing.uid) {
            if hash != self.hash || (baseline.version == existing.version && existing.version != 0) {
                return Ok(hash == self.hash);
            }
            let (then, now) = (baseline.text(), existing.text());
            let same_spec = existing.generation != 0
                && (existing.generation, existing.marks) == (baseline.generation, baseline.marks);
            return Ok((same_spec && fields::entry_of(&then, manager) == fields::entry_of(&now, manager))
                || self.owned_part(&then)? == self.owned_part(&now)?);
        }
        let text = existing.text();
        let fields = fields::entry_of(&text, manager).and_then(|entry| json::at(entry, &["fieldsV1"]));
        let covers = |fields| self.policy.create_only || is_covered(&self.body, fields, text.object());
        Ok(self.is_marked(existing, &text) && fields.is_some_and(covers))
    }

    /// Whether an object has all that [`marked`](Self::marked) would give it.
    fn is_marked(&self, existing: &Entry, text: &Text) -> bool {
        let (title, claimant) = (Title::of(self.kind(), existing, text), self.writer.claimant());
        // The collector cannot look up an owner in a version that is no longer served.
        let is_primary = |owner: &Reference| {
            let kind = self.writer.primary.as_ref().map(|primary| primary.shelf.kind());
            owner.uid == claimant.uid && kind.is_some_and(|kind| kind.api_version() == owner.api_version)
        };
        title.stamp() == Some(&self.stamp(&claimant))
            && claimant.claim(&title) == Claim::Ours
            && claimant.owners.first() == Some(&title.owner)
            && existing.label(Installation::LABEL) == Some(&self.writer.identity.installation.id)
            && (self.removal != Removal::Reference || title.controller.as_ref().is_some_and(is_primary))
    }

    /// Our fields and their values, less those that we leave to others.
    fn owned_part(&self, text: &Text) -> Result<(Fields, Value), Error> {
        let (mut fields, live) =
            (Fields::of(text, self.writer.identity.manager()), text.decode(self.kind(), &self.name)?);
        if self.policy.create_only {
            fields = Fields(json!({"f:metadata": fields.0["f:metadata"]}));
        }
        self.yielded.iter().for_each(|pointer| _ = fields.release(pointer, &live));
        let values = fields.project(&live);
        Ok((fields, values))
    }

    fn stamp(&self, claimant: &Claimant<'_>) -> Stamp {
        Stamp {
            v: Stamp::VERSION,
            installation: claimant.installation.into(),
            object: Stamp::binding(self.kind(), &self.name),
            primary: claimant.kind.clone(),
            uid: claimant.uid.into(),
            dependent: self.policy.dependent.to_string(),
            rank: self.policy.rank,
            removal: self.removal,
            hash: format!("{:016x}", self.body_hash),
        }
    }

    /// Adds the name, our label, the stamp and the owner reference, to the top-level metadata alone.
    fn marked(&self, body: Value) -> Value {
        let (writer, claimant) = (self.writer, self.writer.claimant());
        let stamp = self.stamp(&claimant);
        let mut body = if let Value::Object(members) = body { members } else { Map::new() };
        let metadata = child(&mut body, "metadata");
        metadata.insert("name".into(), self.name.name().into());
        metadata.extend(self.kind().namespaced.then(|| ("namespace".into(), self.name.namespace().into())));
        child(metadata, "labels").insert(Installation::LABEL.into(), writer.identity.installation.id.clone().into());
        let annotations = child(metadata, "annotations");
        annotations.insert(OWNER.into(), claimant.owners.into_iter().next().into());
        annotations.insert(STAMP.into(), serde_json::to_string(&stamp).unwrap_or_default().into());
        if let Some(primary) = writer.primary.as_ref().filter(|_| self.removal == Removal::Reference) {
            let kind = primary.shelf.kind();
            let reference = json!({
                "apiVersion": kind.api_version(), "kind": kind.kind, "name": claimant.name, "uid": claimant.uid,
                "controller": true, "blockOwnerDeletion": true,
            });
            metadata
                .entry("ownerReferences")
                .or_insert(json!([]))
                .as_array_mut()
                .into_iter()
                .for_each(|owners| owners.push(reference.clone()));
        }
        body.into()
    }

    /// The whole body of a new object.
    pub(super) fn first_body(&self) -> Value {
        let mut body = self.marked(self.body.clone());
        for (pointer, value) in self.yielded.iter().zip(&self.initial) {
            value.iter().for_each(|value| put(&mut body, pointer, value.clone()));
        }
        body
    }

    async fn send(&self, body: Value, before: Option<&Entry>) -> Result<Arc<Entry>, Error> {
        let request = Request::on(Verb::Apply, self.kind(), &self.name).param("force", "true").body(&body);
        let guarded = body["metadata"].get("resourceVersion").is_some();
        drop(body);
        let entry =
            self.writer.write(self.writer.account(), &self.view.shelf, &self.name, before, request, guarded).await?;
        self.writer.count_write(self.kind(), &self.name);
        Ok(entry)
    }

    async fn create(&self) -> Result<Arc<Entry>, Error> {
        let (existed, blocked) = {
            let written = &self.writer.state.lock().written;
            (
                written.applied.contains_key(&self.object),
                written.rare.as_ref().is_some_and(|rare| rare.found.contains_key(&self.object)),
            )
        };
        if blocked {
            self.look_at_obstacle().await?;
        }
        if existed {
            self.writer.check_churn(self.kind(), &self.name, || Some("the existence".into()))?;
            // It may have gone with its primary, of whose deletion we have not heard yet.
            self.writer.confirm_primary().await?;
        }
        let mut body = self.first_body();
        // No object has this version, so the apply can only create.
        body["metadata"]["resourceVersion"] = "1".into();
        match self.send(body, None).await {
            Err(error) if error.kind() == ErrorKind::Conflict => self.look_at_obstacle().await.and(Err(error)),
            // Its namespace or its CRD would have been created earlier in the plan.
            Err(error) if self.writer.is_dry_run() && error.kind() == ErrorKind::NotFound => {
                let entry = self.view.shelf.imagine(&self.first_body())?;
                self.writer.plan(self.kind(), &self.name, None, Some(&entry));
                Ok(entry)
            }
            sent => sent,
        }
    }

    /// Finds out whose the object is that has our name. `Ok` if there is none after all.
    async fn look_at_obstacle(&self) -> Result<(), Error> {
        let live = self.view.shelf.fetch_as(self.writer.account(), &self.name).await?;
        let claimed = live.as_ref().map(|live| self.check_claim(&Title::of(self.kind(), live, &live.text())));
        let mut state = self.writer.state.lock();
        let found = &mut state.written.rare().found;
        match live.zip(claimed) {
            None => {
                found.remove(&self.object);
                Ok(())
            }
            Some((live, Ok(()))) if !live.deleting => {
                // The desired state may depend on what is there, such as a generated password.
                found.insert(self.object, Found::Ours(live));
                Err(Error::new(
                    ErrorKind::Conflict,
                    format_args!("{} {} exists already, and is taken over", self.kind(), self.name),
                ))
            }
            Some((_, claimed)) => {
                found.insert(self.object, Found::NotOurs);
                claimed.and(Err(Error::new(
                    ErrorKind::NotOurs,
                    format_args!("an earlier {} {} is still being deleted", self.kind(), self.name),
                )))
            }
        }
    }

    fn check_claim(&self, title: &Title) -> Result<(), Error> {
        let why = match self.writer.claimant().claim(title) {
            Claim::Ours => return Ok(()),
            Claim::Stranger if self.policy.adopt => return Ok(()),
            Claim::Stranger => {
                "this operator did not create it; delete it, choose another name, or opt in with `.adopt()`".into()
            }
            Claim::Theirs(why) => why + "; delete it or choose another name",
        };
        Err(Error::new(
            ErrorKind::NotOurs,
            format_args!("{} {} exists and is left untouched: {why}", self.kind(), self.name),
        ))
    }

    async fn update(&self, existing: &Arc<Entry>) -> Result<Arc<Entry>, Error> {
        let text = existing.text();
        let title = Title::of(self.kind(), existing, &text);
        self.check_claim(&title)?;
        self.writer.check_churn(self.kind(), &self.name, || {
            fields::difference(&self.body, &existing.value(self.kind()).ok()?)
        })?;
        if self.removal == Removal::Reference
            && title.controller.as_ref().is_none_or(|owner| owner.uid != self.writer.uid())
        {
            // The collector strips references while the primary is deleted with `--cascade=orphan`.
            self.writer.confirm_primary().await?;
        }
        let updated = async {
            let existing = self.take_over_fields(existing, &title, &text).await?;
            self.send(self.next_body(&existing)?, Some(&existing)).await
        };
        match updated.await {
            Err(error) if error.kind() == ErrorKind::Conflict => {
                self.writer.state.lock().written.rare().found.remove(&self.object);
                self.view.shelf.fetch_as(self.writer.account(), &self.name).await.and(Err(error))
            }
            Err(error) if error.kind() == ErrorKind::Immutable => self.replace(existing, error).await,
            updated => updated,
        }
    }

    fn next_body(&self, existing: &Entry) -> Result<Value, Error> {
        let mut body = self.body.clone();
        let mut rests_on_live = false;
        if self.policy.create_only || !self.yielded.is_empty() {
            let text = existing.text();
            let (mut fields, live) =
                (Fields::of(&text, self.writer.identity.manager()), text.decode(self.kind(), &self.name)?);
            // What we own and leave out of an apply is removed, so it is sent as it is.
            if self.policy.create_only {
                (body, rests_on_live) = (fields.project(&live), true);
                body.as_object_mut().into_iter().for_each(|body| body::normalise(body, self.kind(), self.writer.uid()));
            }
            for pointer in self.yielded.iter().filter(|pointer| fields.release(pointer, &live)) {
                live.pointer(pointer).into_iter().for_each(|value| put(&mut body, pointer, value.clone()));
                rests_on_live = true;
            }
        }
        let mut body = self.marked(body);
        body["metadata"]["uid"] = (*existing.uid).into();
        if rests_on_live && existing.version != 0 {
            body["metadata"]["resourceVersion"] = existing.version.to_string().into();
        }
        Ok(body)
    }

    /// Deletes an object that cannot be changed, if that was asked for and its replacement would be accepted.
    async fn replace(&self, existing: &Entry, refusal: Error) -> Result<Arc<Entry>, Error> {
        let Some(recreate) = self.policy.recreate.filter(|_| self.removal != Removal::Never) else {
            return Err(refusal);
        };
        let shelf = &self.view.shelf;
        let trial = Request::on(Verb::Create, self.kind(), &self.name).param("dryRun", "All").body(&self.first_body());
        // The name is checked last, so "already exists" means that validation and admission passed.
        match shelf.cluster.send(trial.acting_as(self.writer.account())).await {
            Err(error) if error.kind() != ErrorKind::Conflict => return Err(error),
            _ => tracing::info!("replacing {} {}: {refusal}", self.kind(), self.name),
        }
        let propagation = if recreate == Recreate::OrphaningChildren { "Orphan" } else { "Background" };
        self.writer.delete(shelf, existing, false, propagation).await?;
        self.writer.count_write(self.kind(), &self.name);
        if self.writer.is_dry_run() {
            let entry = shelf.imagine(&self.first_body())?;
            self.writer.plan(self.kind(), &self.name, None, Some(&entry));
            return Ok(entry);
        }
        Err(Error::new(ErrorKind::Conflict, format_args!("{} {} is being replaced", self.kind(), self.name)))
    }
}

fn take(body: &mut Value, pointer: &str) -> Option<Value> {
    let parent = pointer.rsplit_once('/')?.0;
    body.pointer_mut(parent)?.as_object_mut()?.remove(&fields::steps(pointer).pop()?)
}

fn put(body: &mut Value, pointer: &str, value: Value) {
    let place = fields::steps(pointer).into_iter().try_fold(body, |parent, step| match parent {
        Value::Array(items) => items.get_mut(step.parse::<usize>().ok()?),
        Value::Object(_) | Value::Null => Some(&mut parent[step]),
        _ => None,
    });
    if let Some(place) = place {
        *place = value;
    }
}
