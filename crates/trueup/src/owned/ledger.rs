//! The ledger: one ConfigMap that says which kinds each controller has made objects of, and in which namespaces it has
//! put finalizers, so that a later version can find both. A stored format. Losing it can leak, never delete.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use k8s_openapi::api::core::v1::ConfigMap;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::sync::watch;

use super::{Identity, Installation, Writer, graft::merge_patch};
use crate::{
    Error, ErrorKind,
    cache::{Cache, Entry, Filter, LiveScope, Notice, OWNER, View, ViewSpec, json},
    cluster::{Cluster, Permit, Request, Verb},
    key::{KindId, Name},
    selector::Selector,
};

/// Marks the ledger and the records of an installation.
const LABEL: &str = "trueup.dev/ledger";
const VERSION: u32 = 1;

pub(super) type Data = BTreeMap<String, String>;

/// A kind that a controller has made objects of.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct OwnedKind {
    v: u32,
    pub(crate) controller: String,
    cluster: String,
    api_version: String,
    kind: String,
    /// It was watched in the controller's scope, so it may have objects anywhere in that.
    #[serde(default)]
    pub(crate) in_scope: bool,
    /// Where it has objects that a watch of the controller's scope did not show. The empty name stands for anywhere.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub(crate) namespaces: BTreeSet<String>,
}

impl OwnedKind {
    fn new(controller: &str, kind: &KindId, in_scope: bool) -> Self {
        let (cluster, api_version, namespaces) = (kind.cluster.to_string(), kind.api_version(), BTreeSet::new());
        Self {
            v: VERSION,
            controller: controller.into(),
            cluster,
            api_version,
            kind: kind.kind.to_string(),
            in_scope,
            namespaces,
        }
    }

    pub(crate) fn kind(&self) -> KindId {
        KindId { cluster: self.cluster.clone().into(), ..KindId::named(&self.api_version, &self.kind) }
    }

    fn key(&self) -> String {
        ["kind", &self.controller, &self.cluster, &self.kind().group, &self.kind].join("_")
    }

    fn stored_in(&self, data: &Data) -> Option<Self> {
        serde_json::from_str(data.get(&self.key())?).ok()
    }

    fn add_to(mut self, data: &mut Data) {
        if let Some(before) = self.stored_in(data) {
            self.in_scope |= before.in_scope;
            self.namespaces.extend(before.namespaces);
        }
        data.insert(self.key(), serde_json::to_string(&self).unwrap_or_default());
    }
}

fn finalizer_key(controller: &str, namespace: &str) -> String {
    ["finalizers", controller, namespace].join("_")
}

/// The ledger as last read. Keys that this release cannot read are left as they are.
#[derive(Default)]
pub(crate) struct Pages {
    version: u64,
    /// With the identity of each kind.
    pub(crate) kinds: Vec<(u64, OwnedKind)>,
    /// For each controller, the namespaces where primaries hold its finalizers. The empty name stands for anywhere.
    pub(crate) finalizers: BTreeMap<String, BTreeSet<String>>,
}

impl Pages {
    pub(super) fn parse(data: &Data) -> Self {
        let mut pages = Self::default();
        for (key, text) in data {
            if let Some((controller, namespace)) = key.strip_prefix("finalizers_").and_then(|rest| rest.split_once('_'))
            {
                pages.finalizers.entry(controller.into()).or_default().insert(namespace.into());
            } else if let Some(kind) = serde_json::from_str::<OwnedKind>(text).ok().filter(|kind| kind.v == VERSION) {
                pages.kinds.push((kind.kind().identity(), kind));
            }
        }
        pages
    }

    fn find(&self, controller: &str, kind: &KindId) -> Option<&OwnedKind> {
        let identity = kind.identity();
        self.kinds
            .iter()
            .find(|(known, kind)| *known == identity && kind.controller == controller)
            .map(|(_, kind)| kind)
    }
}

pub(crate) struct Ledger {
    cache: Arc<Cache>,
    pub(super) installation: Installation,
    name: Name,
    /// Of the ledger and the records.
    pub(crate) view: Arc<View>,
    pages: Mutex<Arc<Pages>>,
    editing: tokio::sync::Mutex<()>,
    /// Tells of each change to the ledger.
    pub(crate) changes: watch::Receiver<()>,
}

pub(super) fn data_of(entry: &Entry) -> Data {
    json::decode(entry.text().object(), &["data"]).unwrap_or_default()
}

impl Ledger {
    pub(crate) fn open(cache: &Arc<Cache>, installation: Installation) -> Result<Arc<Self>, Error> {
        let filter = Filter { labels: Selector::equal(LABEL, &installation.id), ..Filter::default() };
        let scopes = vec![LiveScope::fixed(cache, [cache.namespace.as_str()])];
        let (sender, changes) = watch::channel(());
        let view = cache.open(ViewSpec { kind: KindId::of::<ConfigMap>(), filter, scopes, optional: false }, move |notice| {
            if !matches!(notice, Notice::Changed { old, new, .. } if new.or(old).is_some_and(|record| !record.owner.is_empty())) {
                sender.send_replace(());
            }
        })?;
        let (name, pages, editing) =
            (Name::new(&cache.namespace, &installation.object_name), Mutex::default(), Default::default());
        Ok(Arc::new(Self { cache: cache.clone(), installation, name, view, pages, editing, changes }))
    }

    pub(crate) fn namespace(&self) -> &str {
        &self.cache.namespace
    }

    pub(crate) fn cluster(&self, name: &str) -> Result<&Arc<Cluster>, Error> {
        self.cache.cluster(name)
    }

    pub(super) fn is_dry_run(&self) -> bool {
        self.view.shelf.cluster.dry_run
    }

    /// The object that a global reconciler's Events are about. It is created if nothing has needed it yet.
    pub(super) async fn address(&self, permit: &Permit) -> (KindId, Name, String) {
        if matches!(self.get(&self.name), Ok(None)) {
            // If that fails, the Event is still worth having.
            _ = self
                .edit_pages(permit, |data| _ = data.insert("events".into(), json!({"v": VERSION}).to_string()))
                .await;
        }
        let uid = self.get(&self.name).ok().flatten().map(|entry| entry.uid.to_string());
        (self.view.kind().clone(), self.name.clone(), uid.unwrap_or_default())
    }

    pub(super) fn get(&self, name: &Name) -> Result<Option<Arc<Entry>>, Error> {
        self.view.get(name).map_err(unread)
    }

    pub(crate) fn pages(&self) -> Result<Arc<Pages>, Error> {
        let Some(entry) = self.get(&self.name)? else { return Ok(Arc::default()) };
        let mut pages = self.pages.lock();
        if pages.version != entry.version {
            *pages = Arc::new(Pages { version: entry.version, ..Pages::parse(&data_of(&entry)) });
        }
        Ok(pages.clone())
    }

    /// Lets `change` edit the data of the ledger or a record, again if another replica was quicker.
    pub(super) async fn edit(
        &self,
        permit: &Permit,
        name: &Name,
        owner: Option<String>,
        change: &(dyn Fn(&mut Data) -> Result<(), Error> + Sync),
    ) -> Result<(), Error> {
        let (shelf, mut current) = (&self.view.shelf, self.get(name)?);
        let mut attempts = 0;
        loop {
            let before = current.as_deref().map(data_of).unwrap_or_default();
            let mut after = before.clone();
            change(&mut after)?;
            let renamed = current.as_ref().zip(owner.as_ref()).is_some_and(|(record, owner)| *record.owner != **owner);
            let patch = merge_patch(&json!(before), &json!(after)).or(renamed.then(|| json!({})));
            let Some(data) = patch.filter(|_| !self.is_dry_run()) else { return Ok(()) };
            permit.check()?;
            let metadata = json!({
                "name": name.name(), "labels": {LABEL: self.installation.id},
                "annotations": owner.iter().map(|owner| (OWNER, owner)).collect::<BTreeMap<_, _>>(),
                "resourceVersion": current.as_ref().map(|entry| entry.version.to_string()),
            });
            let request = Request::on(if current.is_some() { Verb::Merge } else { Verb::Create }, shelf.kind(), name);
            let sent = match &current {
                Some(record) if after.is_empty() && owner.is_some() => {
                    shelf.delete(None, record, true, "Background").await.map(drop)
                }
                _ => shelf.exchange(name, request.body(&json!({"metadata": metadata, "data": data}))).await.map(drop),
            };
            match sent {
                Err(error)
                    if attempts < 8
                        && (error.kind() == ErrorKind::Conflict
                            || (error.kind() == ErrorKind::NotFound && current.is_some())) =>
                {
                    (current, attempts) = (shelf.fetch(name).await?, attempts + 1);
                }
                sent => return sent,
            }
        }
    }

    async fn edit_pages(&self, permit: &Permit, change: impl Fn(&mut Data) + Sync) -> Result<(), Error> {
        let _alone = self.editing.lock().await;
        let change = |data: &mut Data| {
            change(data);
            Ok(())
        };
        Box::pin(self.edit(permit, &self.name, None, &change)).await
    }

    /// Enters a controller's declared kinds in one write, so that no pass has to, and those of its former names. Each
    /// comes with whether it is watched in the controller's scope.
    pub(crate) async fn record_declared(
        &self,
        permit: &Permit,
        identity: &Identity,
        kinds: &[(KindId, bool)],
    ) -> Result<(), Error> {
        let change = |data: &mut Data| {
            for (_, entry) in Pages::parse(data).kinds {
                if identity.names.iter().skip(1).any(|former| *former == entry.controller) {
                    data.remove(&entry.key());
                    OwnedKind { controller: identity.name().into(), ..entry }.add_to(data);
                }
            }
            kinds.iter().for_each(|(kind, in_scope)| OwnedKind::new(identity.name(), kind, *in_scope).add_to(data));
        };
        self.edit_pages(permit, change).await
    }

    pub(super) async fn record_kind(&self, writer: &Writer, view: &View, namespace: &str) -> Result<(), Error> {
        let (controller, kind) = (writer.identity.name(), view.kind());
        let in_scope = view.spec.scopes.iter().any(|scope| Arc::ptr_eq(scope, &writer.scope));
        let listed = || !in_scope && view.spec.scopes.iter().all(|scope| scope.is_fixed());
        let outside =
            (!writer.scope.contains(namespace) || listed()).then(|| if view.covers_cluster() { "" } else { namespace });
        if self.pages()?.find(controller, kind).is_some_and(|known| {
            (known.in_scope || !in_scope) && outside.is_none_or(|outside| known.namespaces.contains(outside))
        }) {
            return Ok(());
        }
        let entry = OwnedKind {
            namespaces: outside.map(String::from).into_iter().collect(),
            ..OwnedKind::new(controller, kind, in_scope)
        };
        self.edit_pages(&writer.permit, |data| entry.clone().add_to(data)).await
    }

    pub(super) async fn record_finalizer(&self, writer: &Writer) -> Result<(), Error> {
        let (controller, namespace) =
            (writer.identity.name(), if writer.scope.is_cluster() { "" } else { writer.name.namespace() });
        if self.pages()?.finalizers.get(controller).is_some_and(|namespaces| namespaces.contains(namespace)) {
            return Ok(());
        }
        self.edit_pages(&writer.permit, |data| {
            _ = data.insert(finalizer_key(controller, namespace), json!({"v": VERSION}).to_string())
        })
        .await
    }

    /// Strikes out a kind, if `is_unused` still holds once no pass can be entering it.
    pub(crate) async fn strike_kind(
        &self,
        permit: &Permit,
        kind: &OwnedKind,
        is_unused: impl Fn() -> bool + Sync,
    ) -> Result<(), Error> {
        self.edit_pages(permit, |data| _ = is_unused().then(|| data.remove(&kind.key()))).await
    }

    /// Strikes out the places that `kind` names, under the same condition, and keeps the kind.
    pub(crate) async fn strike_places(
        &self,
        permit: &Permit,
        kind: &OwnedKind,
        is_unused: impl Fn() -> bool + Sync,
    ) -> Result<(), Error> {
        let change = |data: &mut Data| {
            if let Some(known) = kind.stored_in(data).filter(|_| is_unused()) {
                let (in_scope, namespaces) = (known.in_scope && !kind.in_scope, &known.namespaces - &kind.namespaces);
                data.remove(&kind.key());
                OwnedKind { in_scope, namespaces, ..known }.add_to(data);
            }
        };
        self.edit_pages(permit, change).await
    }

    pub(crate) async fn strike_finalizers(
        &self,
        permit: &Permit,
        controller: &str,
        namespace: &str,
    ) -> Result<(), Error> {
        self.edit_pages(permit, |data| _ = data.remove(&finalizer_key(controller, namespace))).await
    }
}

/// No pass is registered to hear of the ledger's sync, so it must come back by itself.
pub(super) fn unread(error: Error) -> Error {
    if error.kind() == ErrorKind::NotSynced {
        Error::new(ErrorKind::NotSynced, "the ledger is still being read").retry_after(Duration::from_millis(500))
    } else {
        error
    }
}
