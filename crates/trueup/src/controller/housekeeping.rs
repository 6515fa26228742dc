//! What a controller does besides passes: starts once its watches have synced, follows leadership, and acts on the
//! ledger, by watching the kinds that earlier versions owned and the primaries that left its scope with a finalizer.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;

use super::{Running, former::Former};
use crate::{
    Error, ErrorKind,
    cache::{Cache, Filter, LiveScope, Notice, ViewSpec},
    cluster::Permit,
    context::Role,
    key::Name,
    schedule::Why,
};

/// The namespaces outside the scope that are watched for a while, because a primary there is being cleaned up.
pub(super) struct Pins {
    pub(super) scope: Arc<LiveScope>,
    counts: Mutex<BTreeMap<String, usize>>,
}

pub(super) struct Pin(Arc<Pins>, String);

impl Pins {
    pub(super) fn new(cache: &Cache) -> Arc<Self> {
        Arc::new(Self { scope: LiveScope::fixed(cache, [""; 0]), counts: Mutex::default() })
    }

    pub(super) fn pin(self: &Arc<Self>, namespace: &str) -> Pin {
        self.count(namespace, 1);
        Pin(self.clone(), namespace.into())
    }

    fn count(&self, namespace: &str, change: isize) {
        let mut counts = self.counts.lock();
        let count = counts.remove(namespace).unwrap_or(0).saturating_add_signed(change);
        counts.extend((count > 0).then(|| (namespace.to_owned(), count)));
        self.scope.set(counts.keys().map(String::as_str));
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        self.0.count(&self.1, -1);
    }
}

#[derive(Default)]
struct House {
    former: Vec<Former>,
    stray_scope: Option<Arc<LiveScope>>,
    stray_namespaces: BTreeSet<String>,
    recorded: bool,
}

impl Running {
    pub(super) async fn keep_house(self: &Arc<Self>) {
        let (mut house, mut ledger, mut gate) =
            (House::default(), self.around.ledger.changes.clone(), self.around.gate.changes());
        loop {
            let scope_changed = self.inputs.scopes[0].changed.notified();
            // Asked first: a ledger that arrives during `tidy` has not been acted on.
            let has_ledger = self.around.ledger.view.is_settled();
            let trouble = self
                .tidy(&mut house)
                .await
                .err()
                .filter(|error| !matches!(error.kind(), ErrorKind::Forbidden | ErrorKind::NotLeader));
            if !*self.started.borrow() && has_ledger && self.is_settled(&house) {
                tracing::info!(controller = &*self.name, "started");
                gate.mark_unchanged();
                self.started.send_replace(true);
                self.wake_all();
                self.start_workers();
            }
            tokio::select! {
                _ = gate.changed() => {
                    self.memories.lock().retain(|name, _| self.around.gate.permit(name).is_some());
                    self.wake_all();
                }
                () = self.schedule.all_wanted.notified() => self.each_primary(|name| self.schedule.wake(name, Why::Trigger.into())),
                () = self.inputs.changed.notified() => {}
                _ = ledger.changed() => {}
                () = scope_changed => house.former.retain(Former::is_watched),
                () = tokio::time::sleep(Duration::from_secs(2)), if trouble.is_some() || house.former.iter().any(Former::is_watched) => {}
            }
        }
    }

    /// Another cluster may be unreachable for long, so only the passes that use it wait for it.
    fn is_settled(&self, house: &House) -> bool {
        let views = self.inputs.declared.iter().map(|input| &input.view).filter(|view| view.kind().cluster.is_empty());
        views.chain(&self.primaries).chain([&self.around.ledger.view]).all(|view| view.is_settled())
            && house.former.iter().all(Former::is_settled)
    }

    fn each_primary(&self, wake: impl Fn(&Name)) {
        match &self.primaries {
            Some(primaries) => primaries.readable_entries().iter().for_each(|entry| wake(&entry.name)),
            None => wake(&Name::singleton()),
        }
    }

    fn wake_all(&self) {
        let strays = self.strays.lock().clone();
        let strays = strays.iter().flat_map(|strays| strays.readable_entries()).filter(|entry| self.awaits_us(entry));
        self.primaries
            .iter()
            .flat_map(|primaries| primaries.readable_entries())
            .chain(strays)
            .for_each(|entry| self.wake_at_start(&entry));
        // A record may have outlived its primary.
        let records = self.around.ledger.view.readable_entries();
        let named = records.iter().filter_map(|record| self.inputs.identity.primary_of(&record.owner));
        named
            .chain(self.primaries.is_none().then(Name::singleton))
            .for_each(|name| self.schedule.wake(&name, Why::Start.into()));
    }

    async fn tidy(self: &Arc<Self>, house: &mut House) -> Result<(), Error> {
        let (ledger, identity) = (&self.around.ledger, &self.inputs.identity);
        let pages = ledger.pages()?;
        self.watch_former(&mut house.former, &pages.kinds).await;
        let held: BTreeSet<_> =
            identity.names.iter().filter_map(|name| pages.finalizers.get(name)).flatten().cloned().collect();
        self.watch_strays(house, &held)?;

        let Some(permit) = self.around.gate.permit(&Name::singleton()).filter(|_| self.is_settled(house)) else {
            return Ok(());
        };
        if !house.recorded {
            let owned = self
                .inputs
                .declared
                .iter()
                .filter(|input| input.declared.role == Role::Owned && !input.declared.optional);
            ledger
                .record_declared(
                    &permit,
                    identity,
                    &owned
                        .map(|input| (input.kind().clone(), input.declared.scopes.iter().any(Option::is_none)))
                        .collect::<Vec<_>>(),
                )
                .await?;
            house.recorded = true;
        }
        self.retire_former(&mut house.former, &permit).await?;
        self.retire_strays(house, &permit).await
    }

    /// Watches the metadata of primaries wherever one may hold our finalizer without being in scope.
    fn watch_strays(self: &Arc<Self>, house: &mut House, held: &BTreeSet<String>) -> Result<(), Error> {
        let (scope, Some(primaries)) = (&self.inputs.scopes[0], &self.primaries) else { return Ok(()) };
        let filtered = primaries.spec.filter.selects();
        let is_covered = |namespace: &str| {
            if namespace.is_empty() {
                scope.is_cluster() || !primaries.kind().namespaced
            } else {
                scope.contains(namespace)
            }
        };
        house.stray_namespaces =
            held.iter().filter(|namespace| scope.is_known() && (filtered || !is_covered(namespace))).cloned().collect();
        if house.stray_namespaces.is_empty() {
            (house.stray_scope, *self.strays.lock()) = (None, None);
            return Ok(());
        }
        let namespaces = house.stray_namespaces.iter().map(String::as_str);
        if let Some(scope) = &house.stray_scope {
            scope.set(namespaces);
            return Ok(());
        }
        let (scope, this) =
            (house.stray_scope.insert(LiveScope::fixed(&self.around.cache, namespaces)), Arc::downgrade(self));
        let filter = Filter { on_demand: true, ..Filter::default() };
        let spec = ViewSpec {
            kind: primaries.spec.kind.clone(),
            filter,
            scopes: vec![scope.clone()],
            optional: primaries.spec.optional,
        };
        let listener = move |notice: Notice<'_>| {
            let Some(this) = this.upgrade() else { return };
            let Notice::Changed { old, new, .. } = notice else { return this.inputs.changed.notify_one() };
            this.note_orphaning(old, new);
            let marks = |entry: Option<&Arc<crate::cache::Entry>>| entry.map(|entry| (entry.deleting, entry.marks));
            if let Some(entry) =
                old.into_iter().chain(new).find(|entry| this.awaits_us(entry) && marks(old) != marks(new))
            {
                this.schedule.wake(&entry.name, Why::Primary.into());
                this.inputs.changed.notify_one();
            }
        };
        *self.strays.lock() = Some(self.around.cache.open(spec, listener)?);
        Ok(())
    }

    /// Strikes from the ledger each namespace out of scope where no primary holds a finalizer of ours.
    async fn retire_strays(&self, house: &House, permit: &Permit) -> Result<(), Error> {
        let (scope, identity, Some(strays)) =
            (&self.inputs.scopes[0], &self.inputs.identity, self.strays.lock().clone())
        else {
            return Ok(());
        };
        let is_outside = |namespace: &&String| {
            if namespace.is_empty() {
                !scope.is_cluster() && strays.kind().namespaced
            } else {
                !scope.contains(namespace)
            }
        };
        for namespace in house.stray_namespaces.iter().filter(is_outside) {
            let Some(listing) =
                strays.list(namespace, None).ok().filter(|_| !namespace.is_empty() || strays.covers_cluster())
            else {
                continue;
            };
            if !listing.entries.iter().any(|entry| entry.finalizers().any(|finalizer| identity.is_finalizer(finalizer)))
            {
                for name in &identity.names {
                    self.around.ledger.strike_finalizers(permit, name, namespace).await?;
                }
            }
        }
        Ok(())
    }
}
