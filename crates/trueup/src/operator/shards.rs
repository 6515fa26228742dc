//! Shares the shards out. Each replica keeps a Lease that says it is there, works out its quota from how many are,
//! takes free shards up to it, and gives up those beyond it once their passes have ended.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use foldhash::HashMap;
use futures::future::join_all;
use tokio::{task::JoinSet, time::timeout};
use tokio_util::sync::CancellationToken;

use super::lease::{Leases, Seat, Sighting};
use crate::{
    Error,
    cache::{Cache, Filter},
    cluster::Permit,
    controller::Surroundings,
    key::Name,
    schedule::Gate,
    selector::Selector,
};

/// Marks the Leases of the shards and the replicas, with the installation and the number of shards.
const LABEL: &str = "trueup.dev/shards";

pub(super) struct Shards {
    leases: Leases,
    shards: Vec<Seat>,
    presence: Seat,
    cache: Arc<Cache>,
    gate: Arc<Gate>,
}

struct Held {
    permit: Permit,
    give_up: CancellationToken,
}

/// How many of `shards` the replica at `place` among `replicas` should hold. The quotas add up to all.
fn quota(shards: usize, replicas: usize, place: usize) -> usize {
    shards / replicas + usize::from(place < shards % replicas)
}

impl Shards {
    pub(super) fn open(
        around: &Surroundings,
        holder: &str,
        nonce: &str,
        duration: Duration,
    ) -> Result<Arc<Self>, Error> {
        let (cache, name, count) = (&around.cache, &around.installation.object_name, around.cache.shards.count());
        let filter = Filter {
            labels: Selector::equal(LABEL, &format!("{}-{count}", around.installation.id)),
            ..Filter::default()
        };
        let leases = Leases::open(cache, filter, holder, duration)?;
        let shards = (0..count).map(|shard| leases.seat(&format!("{name}-shard-{shard}-of-{count}"))).collect();
        let presence = leases.seat(&format!("{name}-replica-{nonce}"));
        Ok(Arc::new(Self { leases, shards, presence, cache: cache.clone(), gate: around.gate.clone() }))
    }

    /// Holds this replica's share for as long as it is polled. No shard's permit outlasts `term`.
    pub(super) async fn share(self: &Arc<Self>, term: &Permit) {
        let (mut tasks, this) = (JoinSet::new(), self.clone());
        tasks.spawn(async move {
            loop {
                this.presence.hold(&this.presence.campaign().await).await;
            }
        });
        let (mut held, mut sightings, mut changes) =
            (BTreeMap::<usize, Held>::new(), HashMap::default(), self.leases.changes.clone());
        loop {
            changes.mark_unchanged();
            held.retain(|_, held| !held.give_up.is_cancelled() || held.permit.check().is_ok());
            if let Ok(quota) = self.quota(&mut sightings).await {
                held.values()
                    .filter(|held| !held.give_up.is_cancelled())
                    .skip(quota)
                    .for_each(|held| held.give_up.cancel());
                let mut taken = Vec::new();
                for (shard, seat) in self.shards.iter().enumerate() {
                    // Every Lease is looked at, so that it is known how long each has been silent.
                    let Ok((None, lease)) = seat.look(sightings.entry(seat.name.clone()).or_default()) else {
                        continue;
                    };
                    if held.len() < quota
                        && !held.contains_key(&shard)
                        && let Ok(deadline) = seat.take(lease).await
                    {
                        let (permit, give_up) = (Permit::until(deadline, Some(term)), CancellationToken::new());
                        tasks.spawn(self.clone().serve(shard, permit.clone(), give_up.clone()));
                        held.insert(shard, Held { permit, give_up });
                        taken.push(shard);
                    }
                }
                // The caches are marked as behind before any pass can read them.
                self.cache.keep_shards(held.keys().copied());
                for (shard, held) in held.iter().filter(|(shard, _)| taken.contains(shard)) {
                    tracing::info!("took shard {shard} of {}", self.shards.len());
                    self.gate.open(*shard, held.permit.clone());
                }
            }
            tokio::select! {
                _ = tasks.join_next() => {}
                _ = timeout(self.leases.duration / 15, changes.changed()) => {}
            }
        }
    }

    async fn serve(self: Arc<Self>, shard: usize, permit: Permit, give_up: CancellationToken) {
        let seat = &self.shards[shard];
        let drained = async {
            give_up.cancelled().await;
            self.gate.shut(shard);
            permit.drain().await;
        };
        tokio::select! {
            () = seat.hold(&permit) => self.gate.shut(shard),
            () = drained => tracing::info!("gave up shard {shard} of {}", self.shards.len()),
        }
        permit.end();
        seat.release().await;
        give_up.cancel();
    }

    /// Counts the replicas, and clears away those that have died.
    async fn quota(&self, sightings: &mut HashMap<Name, Sighting>) -> Result<usize, Error> {
        let view = &self.leases.view;
        let leases = view.list("", None)?.entries;
        sightings.retain(|name, _| {
            self.shards.iter().any(|seat| seat.name == *name) || leases.iter().any(|lease| lease.name == *name)
        });
        let (mut replicas, mut place) = (1, 0);
        for other in leases
            .iter()
            .filter(|lease| lease.name != self.presence.name && !self.shards.iter().any(|seat| seat.name == lease.name))
        {
            match self.leases.seat(other.name.name()).look(sightings.entry(other.name.clone()).or_default())? {
                (Some(_), _) => {
                    (replicas, place) = (replicas + 1, place + usize::from(other.name < self.presence.name))
                }
                (None, _) => {
                    _ = timeout(self.leases.duration / 5, view.shelf.delete(None, other, true, "Background")).await
                }
            }
        }
        Ok(quota(self.shards.len(), replicas, place))
    }

    /// Frees this replica's shards. Their permits must have ended.
    pub(super) async fn leave(&self) {
        if let Ok(Some(presence)) = self.leases.view.get(&self.presence.name) {
            _ = self.leases.view.shelf.delete(None, &presence, false, "Background").await;
        }
        join_all(self.shards.iter().map(Seat::release)).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quotas_add_up_to_all_shards_and_differ_by_one_at_most() {
        for (shards, replicas) in (2..40).flat_map(|shards| (1..50).map(move |replicas| (shards, replicas))) {
            let quotas: Vec<_> = (0..replicas).map(|place| quota(shards, replicas, place)).collect();
            assert_eq!(quotas.iter().sum::<usize>(), shards);
            assert!(quotas[0] - quotas[replicas - 1] <= 1);
        }
    }
}
