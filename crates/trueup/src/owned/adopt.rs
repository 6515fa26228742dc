//! Takes over the fields that others wrote before us. Until they are ours, no apply of ours could remove one.

use std::sync::Arc;

use serde_json::{Value, json};

use super::{
    apply::Apply,
    fields::{self, Fields},
    stamp::Title,
};
use crate::{
    Error,
    cache::{Entry, Text, json},
    cluster::{Request, Verb},
};

impl Apply<'_> {
    /// Moves to our manager the fields of its former names and, on adoption, those of whoever wrote what we now write.
    pub(super) async fn take_over_fields(
        &self,
        existing: &Arc<Entry>,
        title: &Title,
        text: &Text,
    ) -> Result<Arc<Entry>, Error> {
        let identity = &self.writer.identity;
        let former = identity.managers.get(1..).unwrap_or_default();
        let adopting = self.policy.adopt && !self.policy.create_only && title.stamp().is_none();
        if self.writer.is_dry_run()
            || !(adopting || former.iter().any(|manager| fields::entry_of(text, manager).is_some()))
        {
            return Ok(existing.clone());
        }
        // The cache keeps only our own entries.
        let (shelf, account) = (&self.view.shelf, self.writer.account());
        let read = Request::on(Verb::Get, self.kind(), &self.name).metadata_only(true).acting_as(account);
        let live = shelf.cluster.send(read).await?;
        let mut entries = json::decode::<Vec<Value>>(&live, &["metadata", "managedFields"]).unwrap_or_default();
        let taken = |entry: &mut Value| {
            let ours =
                entry["operation"] == "Apply" && identity.managers.iter().any(|manager| entry["manager"] == **manager);
            entry["subresource"].is_null()
                && (ours || (adopting && Fields(entry["fieldsV1"].clone()).overlap(&self.body)))
        };
        let mut fields = Fields(json!({}));
        entries.extract_if(.., taken).for_each(|mut entry| fields.absorb(&Fields(entry["fieldsV1"].take())));
        // Our next apply would remove it, and with it a promise that somebody else made.
        fields.release("/metadata/finalizers", &Value::Null);
        if fields == Fields(json!({})) {
            return Ok(existing.clone());
        }
        entries.push(json!({
            "manager": identity.manager(), "operation": "Apply", "apiVersion": self.kind().api_version(),
            "fieldsType": "FieldsV1", "fieldsV1": fields.0,
        }));
        let version = json::decode::<Value>(&live, &["metadata", "resourceVersion"]);
        let patch = json!({"metadata": {"uid": existing.uid, "resourceVersion": version, "managedFields": entries}});
        let request = Request::on(Verb::Merge, self.kind(), &self.name).body(&patch);
        self.writer.write(account, shelf, &self.name, Some(existing), request, false).await
    }
}
