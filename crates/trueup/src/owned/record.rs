//! What must be remembered of one primary beyond any object: its external resources, and the Jobs that have run.
//! A stored format, kept in a ConfigMap beside the ledger, where the primary's author can neither forge nor lose it.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::{
    Writer, digest,
    ledger::{Data, data_of, unread},
};
use crate::{Error, key::Name};

const VERSION: u32 = 1;
const KEY: &str = "record";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Record {
    v: u32,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) externals: Vec<Recorded>,
    /// For each Job that has run, a digest of the primary's UID, the dependent and the key.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub(crate) done: BTreeSet<String>,
}

/// One external resource.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Recorded {
    pub(crate) dependent: String,
    pub(crate) identity: String,
    /// The UID of the primary.
    pub(crate) uid: String,
    pub(crate) key: String,
    /// `None` while only the intent to create it is known.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) id: Option<String>,
    /// When it may last have come to exist, in seconds since 1970.
    pub(crate) since: i64,
    #[serde(default)]
    pub(crate) rank: u32,
    #[serde(default)]
    pub(crate) retain: bool,
}

impl Record {
    pub(super) fn parse(data: &Data, name: &Name) -> Result<Self, Error> {
        let Some(text) = data.get(KEY) else { return Ok(Self { v: VERSION, ..Self::default() }) };
        let unreadable = || {
            Error::config(format_args!("the record in ConfigMap {name} is damaged, or from a later release of trueup"))
        };
        serde_json::from_str::<Self>(text).ok().filter(|record| record.v == VERSION).ok_or_else(unreadable)
    }
}

impl Writer {
    /// The record and its ConfigMap's name, if there is one under any name of the controller.
    fn stored_record(&self) -> Result<Option<(Name, Data)>, Error> {
        let found =
            self.ledger.view.list(self.ledger.namespace(), Some((&crate::cache::Index::Owner, &self.owner_topics())));
        Ok(found.map_err(unread)?.entries.first().map(|entry| (entry.name.clone(), data_of(entry))))
    }

    pub(crate) fn record(&self) -> Result<Option<Record>, Error> {
        self.stored_record()?.map(|(name, data)| Record::parse(&data, &name)).transpose()
    }

    /// Stores a change to the record before it returns. `change` runs again if another replica was quicker.
    pub(crate) async fn edit_record(&self, change: impl Fn(&mut Record) + Sync) -> Result<(), Error> {
        let _alone = self.editing.lock().await;
        let owner = self.identity.owners(&self.name).next().unwrap_or_default();
        let fresh = || {
            Name::new(
                self.ledger.namespace(),
                &format!("{}-{}", self.ledger.installation.object_name, digest(&[&owner])),
            )
        };
        let name = self.stored_record()?.map_or_else(fresh, |(name, _)| name);
        let change = |data: &mut Data| {
            let mut record = Record::parse(data, &name)?;
            change(&mut record);
            data.remove(KEY);
            if !record.externals.is_empty() || !record.done.is_empty() {
                data.insert(KEY.into(), serde_json::to_string(&record).unwrap_or_default());
            }
            Ok(())
        };
        Box::pin(self.ledger.edit(&self.permit, &name, Some(owner), &change)).await
    }
}
