//! Whether this replica may work on a primary: one permit for each shard, and without sharding one shard.
//! Caches run regardless.

use tokio::sync::watch;

use crate::{cluster::Permit, key::Name};

type Permits = Vec<Option<Permit>>;

pub(crate) struct Gate(watch::Sender<Permits>);

impl Gate {
    pub(crate) fn new(shards: usize) -> Self {
        Self(watch::Sender::new(vec![None; shards]))
    }

    pub(crate) fn permit(&self, primary: &Name) -> Option<Permit> {
        let permits = self.0.borrow();
        permits.get(Name::shard(primary.as_str(), permits.len()))?.clone().filter(|permit| permit.check().is_ok())
    }

    pub(crate) fn shards(&self) -> usize {
        self.0.borrow().len()
    }

    pub(crate) fn is_open(&self) -> bool {
        self.0.borrow().iter().flatten().any(|permit| permit.check().is_ok())
    }

    pub(crate) fn open(&self, shard: usize, permit: Permit) {
        self.0.send_modify(|permits| permits[shard] = Some(permit));
    }

    /// Starts no more passes of a shard. Those that run go on.
    pub(crate) fn shut(&self, shard: usize) {
        self.0.send_modify(|permits| permits[shard] = None);
    }

    /// Ends every permit, and so every pass.
    pub(crate) fn shut_all(&self) {
        self.0.send_modify(|permits| permits.iter_mut().filter_map(Option::take).for_each(|permit| permit.end()));
    }

    /// Tells of each time that the gate opens or shuts.
    pub(crate) fn changes(&self) -> watch::Receiver<Permits> {
        self.0.subscribe()
    }
}
