//! The writes of a [`Context`].

use std::sync::Arc;

use k8s_openapi::api::core::v1::PodTemplateSpec;
use serde::Serialize;
use serde_json::Value;

use super::{Context, Input, Pass, Role, access::Read, name_of};
use crate::{
    Error, ErrorKind, Held, Object,
    cache::{Entry, Shelf},
    key::KindId,
    owned::{CLEANUP, Desired, Policy, digest, graft::graft},
};

/// Where the cache has an object that user code holds.
pub(super) struct Located {
    pub(super) shelf: Arc<Shelf>,
    pub(super) entry: Arc<Entry>,
    /// `None` for the primary.
    input: Option<Arc<Input>>,
}

pub(crate) fn to_json(object: &impl Serialize) -> Result<Value, Error> {
    serde_json::to_value(object)
        .map_err(|_| Error::config("an object cannot be written as JSON: a map's keys must be strings"))
}

impl Pass {
    /// Names and claims an object, and makes sure that the cache can tell whether it exists.
    pub(crate) fn declare(&self, input: &Input, body: Value, dependent: &Arc<str>) -> Result<Desired, Error> {
        self.when_readable(input, || input.view.check_attached())?;
        let desired = self.writer.declare(&input.view, body, dependent)?;
        // An apply that is skipped answers from the cache.
        self.authorise(input.kind(), Read::of(&desired.name))?;
        self.when_readable(input, || input.view.get(&desired.name))?;
        Ok(desired)
    }
}

impl<P> Context<P> {
    /// Makes an object of this primary's match `object`, and returns it as the cluster has it. No request is sent if
    /// nothing has changed. Its namespace defaults to the primary's, else the operator's. The kind must be declared
    /// with [`Controller::owns`](crate::Controller::owns).
    pub async fn apply<K: Object + Serialize>(&self, object: K) -> Result<Arc<K>, Error> {
        self.apply_in("", object).await
    }

    /// As [`apply`](Self::apply), in a cluster that was given to [`Operator::cluster`](crate::Operator::cluster).
    pub async fn apply_in<K: Object + Serialize>(&self, cluster: &str, object: K) -> Result<Arc<K>, Error> {
        let applied = async {
            self.check_reads()?;
            let body = to_json(&object)?;
            let kind = KindId { cluster: cluster.to_owned().into(), ..KindId::of_object::<K>(&body) };
            let input = self.pass.input(&kind, Role::Owned, &name_of(&object))?;
            let dependent = if self.graph.is_some() { CLEANUP } else { "" };
            let policy = Policy { dependent: dependent.into(), adopt: self.pass.adopt, ..Policy::default() };
            let desired = self.pass.declare(&input, body, &policy.dependent)?;
            let entry = self.pass.writer.apply(&input.view, desired, &policy).await?;
            Ok(input.decode(&entry)?.0)
        };
        applied.await.inspect_err(|_| self.pass.notes.lock().doubt = true)
    }

    /// Says that this pass has applied all that the primary should have. If the pass then ends well, objects from
    /// earlier calls of [`apply`](Self::apply) that it did not apply are deleted.
    pub fn prune(&self) {
        self.pass.notes.lock().prune_by_hand = true;
    }

    /// Changes an object without owning it: the primary, or one that was read. `edit` runs on its latest state, again
    /// if somebody else changes it meanwhile, and no request is sent if it changes nothing. Fields that `K` does not
    /// know are kept. Other kinds than the primary's must be declared with
    /// [`Controller::patches`](crate::Controller::patches). A change to the primary's own spec starts another pass.
    pub async fn patch<K: Object + Serialize>(
        &self,
        object: &impl Held<K>,
        edit: impl Fn(&mut K) + Sync,
    ) -> Result<Arc<K>, Error> {
        self.edit(object.borrow(), "", edit).await
    }

    /// As [`patch`](Self::patch), for the status subresource.
    pub async fn patch_status<K: Object + Serialize>(
        &self,
        object: &impl Held<K>,
        edit: impl Fn(&mut K) + Sync,
    ) -> Result<Arc<K>, Error> {
        self.edit(object.borrow(), "status", edit).await
    }

    /// Deletes this very object, and in the background what it owns. One that is gone already is no error. Kinds that
    /// are not owned must be declared with [`Controller::deletes`](crate::Controller::deletes).
    pub async fn delete<K: Object>(&self, object: &impl Held<K>) -> Result<(), Error> {
        self.check_reads()?;
        let located = match self.locate(object.borrow()) {
            Err(error) if error.kind() == ErrorKind::Conflict => return Ok(()),
            located => located?,
        };
        let kind = located.shelf.kind();
        let owned =
            |input: &Arc<Input>| input.declared.role == Role::Owned && self.pass.writer.owns(kind, &located.entry);
        if !located.shelf.cluster.is_offline()
            && !self
                .pass
                .usable_inputs()
                .iter()
                .any(|input| input.kind() == kind && (input.declared.may_delete || owned(input)))
        {
            return Err(self.undeclared("deleted", &located, "deletes"));
        }
        if located.entry.deleting {
            return Ok(());
        }
        match self.pass.writer.delete(&located.shelf, &located.entry, false, "Background").await {
            Err(error) if error.kind() != ErrorKind::Conflict => Err(error),
            _ => Ok(()),
        }
    }

    /// Makes a workload roll when the data of a ConfigMap or a Secret changes, by an annotation on its Pod template.
    /// The hash in it is salted with the object's UID, so it cannot be used to guess a Secret.
    pub fn restart_on<K: Object + Serialize>(
        &self,
        template: &mut PodTemplateSpec,
        object: &impl Held<K>,
    ) -> Result<(), Error> {
        let object: &K = object.borrow();
        let (body, name) = (to_json(object)?, name_of(object));
        let sorted = |key| body[key].as_object().into_iter().flatten().collect::<std::collections::BTreeMap<_, _>>();
        let data = serde_json::to_string(&[sorted("data"), sorted("binaryData")]).unwrap_or_default();
        let key =
            format!("trueup.dev/data-{}", &digest(&[body["kind"].as_str().unwrap_or_default(), name.name()])[..12]);
        let annotations = template.metadata.get_or_insert_default().annotations.get_or_insert_default();
        annotations.insert(key, digest(&[object.meta().uid.as_deref().unwrap_or_default(), &data]));
        Ok(())
    }

    /// Finds an object by its UID, which also tells its kind and its cluster.
    pub(super) fn locate(&self, object: &impl Object) -> Result<Located, Error> {
        let (writer, name, uid) = (&self.pass.writer, name_of(object), object.meta().uid.as_deref());
        let uid = uid
            .ok_or_else(|| Error::config(format_args!("{name} has no UID: pass an object that this pass has read")))?;
        if let Some(primary) = writer.primary.as_ref().filter(|primary| *primary.entry.uid == *uid) {
            return Ok(Located { shelf: primary.shelf.clone(), entry: writer.latest(primary), input: None });
        }
        let found = self.pass.usable_inputs().into_iter().filter_map(|input| {
            let entry = input.view.get(&name).ok()?.filter(|entry| *entry.uid == *uid)?;
            Some(Located { shelf: input.view.shelf.clone(), entry, input: Some(input) })
        });
        let gone = || Error::new(ErrorKind::Conflict, format_args!("{name} was deleted or replaced during the pass"));
        found.max_by_key(|located| located.input.as_ref().map(|input| input.declared.may_patch)).ok_or_else(gone)
    }

    fn undeclared(&self, did: &str, located: &Located, method: &str) -> Error {
        let (controller, kind, name) = (self.pass.writer.identity.name(), located.shelf.kind(), &located.entry.name);
        Error::config(format_args!(
            "controller {controller:?} {did} {kind} {name}, but does not declare that: add `.{method}::<{}>()`",
            kind.kind
        ))
    }

    async fn edit<K: Object + Serialize>(
        &self,
        object: &K,
        subresource: &str,
        edit: impl Fn(&mut K) + Sync,
    ) -> Result<Arc<K>, Error> {
        self.check_reads()?;
        let located = self.locate(object)?;
        if let Some(input) = &located.input {
            // A kind that is opened at run time, or lives in another cluster, has no line in `manifests` to protect.
            let in_manifests = self.pass.inputs.is_declared(input) && input.kind().cluster.is_empty();
            if in_manifests && !input.declared.may_patch {
                return Err(self.undeclared("patched", &located, "patches"));
            }
            self.pass.authorise(input.kind(), Read::of(&located.entry.name))?;
            input.view.whole(&located.entry)?;
        }
        let Located { shelf, entry, .. } = located;
        let change = |entry: &Entry, stored: &mut Value| {
            let mut typed: K = entry.text().decode(shelf.kind(), &entry.name)?;
            let before = to_json(&typed)?;
            edit(&mut typed);
            graft(stored, &before, &to_json(&typed)?);
            Ok(())
        };
        let patched = self.pass.writer.patch(&shelf, entry, subresource, &change).await?;
        Ok(shelf.decode(&patched)?.0)
    }
}
