//! Opens the gate while this replica leads, or for the shards that it holds.
//!
//! Replicas that agree on a number of shards hold the installation's Lease together, under one name. To any other
//! replica that is a rival like any leader, so replicas that disagree never work at the same time.

use std::{sync::Arc, time::Duration};

use prometheus_client::metrics::gauge::Gauge;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{
    lease::{Leases, Seat},
    shards::Shards,
};
use crate::{Error, cache::Filter, controller::Surroundings, schedule::Gate};

pub(super) struct Leadership {
    seat: Seat,
    shards: Option<Arc<Shards>>,
    gate: Arc<Gate>,
    leading: Gauge,
    resign: CancellationToken,
    task: TaskTracker,
}

impl Leadership {
    pub(super) fn open(around: &Surroundings, duration: Duration) -> Result<Arc<Self>, Error> {
        let (cache, name) = (&around.cache, &around.installation.object_name);
        let nonce = format!("{:016x}", getrandom::u64().unwrap_or_else(|_| fastrand::u64(..)));
        let replica = format!("{}_{nonce}", gethostname::gethostname().to_string_lossy());
        let count = cache.shards.count();
        let shards = (count > 1).then(|| Shards::open(around, &replica, &nonce, duration)).transpose()?;
        let holder = if count > 1 { format!("{count}-shards") } else { replica };
        let seat = Leases::open(
            cache,
            Filter { fields: format!("metadata.name={name}"), ..Filter::default() },
            &holder,
            duration,
        )?
        .seat(name);
        let leading = cache.metrics.leader.get_or_create_owned(&vec![("name", name.clone())]);
        let (resign, task) = Default::default();
        Ok(Arc::new(Self { seat, shards, gate: around.gate.clone(), leading, resign, task }))
    }

    pub(super) fn start(self: &Arc<Self>, stop: &CancellationToken) {
        let this = self.clone();
        self.task.spawn(stop.clone().run_until_cancelled_owned(async move {
            while this.resign.run_until_cancelled(this.term()).await.is_some() {
                this.step_down();
            }
            this.step_down();
            let release = async {
                match &this.shards {
                    // The installation's Lease is left to run out: others may still hold it.
                    Some(shards) => shards.leave().await,
                    None => this.seat.release().await,
                }
            };
            _ = tokio::time::timeout(Duration::from_secs(3), release).await;
        }));
        self.task.close();
    }

    async fn term(&self) {
        let permit = self.seat.campaign().await;
        tracing::info!("leading, with the Lease {}", self.seat.name);
        self.leading.set(1);
        let work = async {
            match &self.shards {
                Some(shards) => shards.share(&permit).await,
                None => self.gate.open(0, permit.clone()),
            }
            std::future::pending().await
        };
        tokio::select! {
            () = self.seat.hold(&permit) => {}
            () = work => {}
        }
    }

    fn step_down(&self) {
        self.gate.shut_all();
        self.leading.set(0);
    }

    /// Stops leading, and frees its Leases for others.
    pub(super) async fn resign(&self) {
        self.resign.cancel();
        self.task.wait().await;
    }
}
