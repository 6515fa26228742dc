//! Changes to objects that we do not own, the primary included. Each is a merge patch that names the UID and the
//! version it was worked out from, and is worked out afresh on a conflict, so it erases nobody's edit and lands on no
//! successor.

use std::sync::Arc;

use serde_json::{Value, json};

use super::{Primary, Writer, fields, graft::merge_patch, writer::gone};
use crate::{
    Error, ErrorKind,
    cache::{Entry, Shelf, json},
    cluster::{Account, Request, Verb},
};

const ATTEMPTS: usize = 8;

impl Writer {
    /// Sends the patch that `patch_of` gives for the object's latest state, if any. `None` if the object is gone.
    async fn edit(
        &self,
        account: Option<&Account>,
        shelf: &Shelf,
        mut entry: Arc<Entry>,
        subresource: &str,
        patch_of: &(dyn Fn(&Entry) -> Result<Option<Value>, Error> + Sync),
    ) -> Result<Option<Arc<Entry>>, Error> {
        let (kind, name) = (shelf.kind(), entry.name.clone());
        for _ in 0..ATTEMPTS {
            let Some(mut patch) = patch_of(&entry)? else { return Ok(Some(entry)) };
            patch["metadata"]["uid"] = (*entry.uid).into();
            patch["metadata"]["resourceVersion"] = match entry.version {
                0 => json::decode(entry.text().object(), &["metadata", "resourceVersion"]).unwrap_or_default(),
                version => version.to_string().into(),
            };
            let request = Request::on(Verb::Merge, kind, &name).subresource(subresource).body(&patch);
            let refusal = match self.write(account, shelf, &name, Some(&entry), request, true).await {
                Err(error) if matches!(error.kind(), ErrorKind::Conflict | ErrorKind::NotFound) => error,
                written => return written.map(Some),
            };
            match Box::pin(shelf.fetch_as(account, &name)).await?.filter(|live| live.uid == entry.uid) {
                None => return Ok(None),
                Some(_) if refusal.kind() == ErrorKind::NotFound => {
                    return Err(Error::config(format_args!(
                        "{kind} has no {subresource} subresource: enable it in the CRD"
                    )));
                }
                Some(live) => entry = live,
            }
        }
        Err(Error::new(
            ErrorKind::Conflict,
            format_args!("{kind} {name} changed {ATTEMPTS} times while it was being patched"),
        ))
    }

    async fn edit_primary(
        &self,
        primary: &Primary,
        subresource: &str,
        patch_of: &(dyn Fn(&Entry) -> Result<Option<Value>, Error> + Sync),
    ) -> Result<Option<Arc<Entry>>, Error> {
        let _alone = self.editing.lock().await;
        let edited = self.edit(None, &primary.shelf, self.latest(primary), subresource, patch_of).await?;
        self.state.lock().edited.clone_from(&edited);
        Ok(edited)
    }

    /// Lets `change` edit the JSON of an object, or with `subresource` of its status alone.
    pub(crate) async fn patch(
        &self,
        shelf: &Shelf,
        entry: Arc<Entry>,
        subresource: &str,
        change: &(dyn Fn(&Entry, &mut Value) -> Result<(), Error> + Sync),
    ) -> Result<Arc<Entry>, Error> {
        let (kind, name, version) = (shelf.kind(), entry.name.clone(), entry.version);
        let patch_of = |entry: &Entry| {
            let stored = entry.value(kind)?;
            let mut wanted = stored.clone();
            change(entry, &mut wanted)?;
            let mut patch = merge_patch(&stored, &wanted);
            if subresource == "status" {
                patch = patch.and_then(|patch| Some(json!({"status": patch.get("status")?})));
            }
            match &patch {
                Some(patch) => self.check_churn(kind, &name, || fields::difference(patch, &stored))?,
                None => _ = self.schedule.metrics.skipped.inc(),
            }
            Ok(patch)
        };
        let edited = match self
            .primary
            .as_ref()
            .filter(|primary| primary.entry.uid == entry.uid && primary.shelf.kind() == kind)
        {
            Some(primary) => self.edit_primary(primary, subresource, &patch_of).await?,
            None => self.edit(self.account(), shelf, entry, subresource, &patch_of).await?,
        };
        let edited = edited.ok_or_else(|| gone(kind, &name))?;
        if edited.version != version {
            self.count_write(kind, &name);
        }
        Ok(edited)
    }

    /// Lets `change` edit the primary's status, and writes it if it differs. `change` says whether it may.
    pub(crate) async fn write_status(&self, change: &(dyn Fn(&mut Value) -> bool + Sync)) -> Result<(), Error> {
        let Some(primary) = self.primary.as_ref().filter(|_| !self.is_dry_run()) else { return Ok(()) };
        let patch_of = |entry: &Entry| {
            let text = entry.text();
            let stored = || json::decode(text.object(), &["status"]).filter(Value::is_object).unwrap_or(json!({}));
            let mut wanted = stored();
            let patch = change(&mut wanted).then(|| merge_patch(&stored(), &wanted)).flatten();
            Ok(patch.map(|patch| json!({"status": patch})))
        };
        self.edit_primary(primary, "status", &patch_of).await.map(drop)
    }

    /// Makes the primary hold the first of `names` and none of the rest, or with `held` false none at all.
    /// Removal goes by value, whoever added the finalizer.
    pub(crate) async fn set_finalizer(&self, names: &[String], held: bool) -> Result<(), Error> {
        let (Some(primary), Some(current)) = (&self.primary, names.first()) else { return Ok(()) };
        if held {
            self.ledger.record_finalizer(self).await?;
        }
        let wanted = |entry: &Entry| {
            let unwanted =
                |finalizer: &str| names.iter().any(|name| name == finalizer) && !(held && finalizer == current);
            let missing = held && !entry.finalizers().any(|finalizer| finalizer == current);
            // The server lets nothing add a finalizer to an object that is being deleted.
            let differs = !(held && entry.deleting) && (missing || entry.finalizers().any(unwanted));
            differs.then(|| {
                entry
                    .finalizers()
                    .filter(|finalizer| !unwanted(finalizer))
                    .chain(missing.then_some(&**current))
                    .collect::<Value>()
            })
        };
        let mut latest = Some(self.latest(primary));
        if latest.as_deref().and_then(wanted).is_some() {
            let patch_of =
                |entry: &Entry| Ok(wanted(entry).map(|finalizers| json!({"metadata": {"finalizers": finalizers}})));
            latest = Box::pin(self.edit_primary(primary, "", &patch_of)).await?;
        }
        match latest {
            Some(latest) if latest.finalizers().any(|finalizer| names.iter().any(|name| name == finalizer)) => Ok(()),
            _ if held => Err(gone(primary.shelf.kind(), &self.name)),
            _ => Ok(()),
        }
    }

    /// Keeps the primary until we have removed what no owner reference would.
    pub(crate) async fn hold_for_teardown(&self) -> Result<(), Error> {
        self.state.lock().needs_teardown = true;
        self.set_finalizer(&self.identity.teardown_finalizers, true).await
    }

    /// Deletes this very object. Returns whether it is gone already.
    pub(crate) async fn delete(
        &self,
        shelf: &Shelf,
        entry: &Entry,
        unchanged: bool,
        propagation: &str,
    ) -> Result<bool, Error> {
        self.permit.check()?;
        let deleted = Box::pin(shelf.delete(self.account(), entry, unchanged, propagation)).await;
        match &deleted {
            Ok(_) => self.plan(shelf.kind(), &entry.name, Some(entry), None),
            // So that the next pass decides on what is there now.
            Err(error) if error.kind() == ErrorKind::Conflict => {
                _ = Box::pin(shelf.fetch_as(self.account(), &entry.name)).await?
            }
            Err(_) => {}
        }
        deleted
    }
}
