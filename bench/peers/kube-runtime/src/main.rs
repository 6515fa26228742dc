//! The benchmark's operators, written on kube-runtime. The first argument picks one.

mod cache;
mod child;
mod gateway;
mod webpage;

use std::{fmt::Debug, time::Duration};

use futures::{Stream, StreamExt};
use kube::{
    Api, Client, Resource,
    runtime::{WatchStreamExt, controller::Action, reflector, reflector::Store, watcher},
};
use serde::de::DeserializeOwned;

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).with_max_level(tracing::Level::WARN).init();
    let client = Client::try_default().await?;
    match std::env::args().nth(1).as_deref() {
        Some("cache") => cache::run(client).await,
        Some("webpage") => webpage::run(client).await,
        Some("aggregate") => gateway::run(client).await,
        _ => anyhow::bail!("name a mode: cache, webpage or aggregate"),
    }
}

trait Kind: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + Sync + 'static {}
impl<K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + Sync + 'static> Kind for K {}

/// A store without managedFields, and the stream that fills it.
fn reflect<K: Kind>(
    client: &Client,
    config: watcher::Config,
) -> (Store<K>, impl Stream<Item = watcher::Result<watcher::Event<K>>> + Send + use<K>) {
    let (store, writer) = reflector::store();
    let events = watcher(Api::<K>::all(client.clone()), config)
        .default_backoff()
        .modify(|object| object.meta_mut().managed_fields = None)
        .reflect(writer);
    (store, events.boxed())
}

fn retry(error: &kube::Error) -> Action {
    tracing::warn!(%error, "the pass failed");
    Action::requeue(Duration::from_secs(1))
}
