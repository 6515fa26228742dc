//! What has passed through a proxy, and what is open in it now.

use std::{collections::BTreeMap, sync::Arc};

use parking_lot::{Mutex, MutexGuard};
use tokio::{sync::mpsc, time::Instant};

use super::{Request, watch::Order};

#[derive(Default)]
pub(super) struct Books {
    pub(super) log: BTreeMap<u64, Request>,
    pub(super) watches: BTreeMap<u64, (Request, mpsc::UnboundedSender<Order>)>,
    pub(super) open_connections: usize,
    pub(super) accepted_connections: usize,
    /// Requests that await a response. Here and in `last_active`, Lease renewals do not count: they never stop.
    pub(super) in_flight: usize,
    pub(super) last_active: Option<Instant>,
    arrived: u64,
}

#[derive(Clone, Default)]
pub(super) struct Traffic(Arc<Mutex<Books>>);

/// Corrects the books when it is dropped, however its task ends.
pub(super) struct Entry(Traffic, fn(&mut Books));

impl Drop for Entry {
    fn drop(&mut self) {
        (self.1)(&mut self.0.books());
    }
}

impl Traffic {
    pub(super) fn books(&self) -> MutexGuard<'_, Books> {
        self.0.lock()
    }

    /// Numbers and logs a request.
    pub(super) fn arrive(&self, request: &mut Request) {
        let mut books = self.books();
        request.id = books.arrived;
        books.arrived += 1;
        books.log.insert(request.id, request.clone());
    }

    /// Edits a request's record, unless the log was cleared since.
    pub(super) fn amend(&self, id: u64, edit: impl FnOnce(&mut Request)) {
        self.books().log.get_mut(&id).map(edit);
    }

    pub(super) fn in_flight(&self, request: &Request) -> Option<Entry> {
        (!request.is_lease()).then(|| {
            self.books().in_flight += 1;
            Entry(self.clone(), |books| {
                books.in_flight -= 1;
                books.last_active = Some(Instant::now());
            })
        })
    }

    pub(super) fn connection(&self) -> Entry {
        let mut books = self.books();
        books.open_connections += 1;
        books.accepted_connections += 1;
        Entry(self.clone(), |books| books.open_connections -= 1)
    }
}
