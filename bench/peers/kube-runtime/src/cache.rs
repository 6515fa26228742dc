//! Holds every object of the kind in `CACHE_KIND`, and prints each new version of `default/marker`.

use std::pin::pin;

use futures::StreamExt;
use k8s_openapi::api::core::v1::{ConfigMap, Pod, Secret};
use kube::{
    Client, CustomResource, ResourceExt,
    runtime::{reflector::ObjectRef, watcher::Event},
};
use serde::{Deserialize, Serialize};

use crate::{Kind, reflect};

#[derive(CustomResource, Clone, Debug, Serialize, Deserialize)]
#[kube(group = "example.com", version = "v1", kind = "Tree", namespaced, schema = "disabled")]
pub struct Branch {
    name: String,
    weight: u16,
    children: Vec<Branch>,
}

pub async fn run(client: Client) -> anyhow::Result<()> {
    match std::env::var("CACHE_KIND")?.as_str() {
        "pods" => hold::<Pod>(client).await,
        "configmaps" => hold::<ConfigMap>(client).await,
        "secrets" => hold::<Secret>(client).await,
        "trees" => hold::<Tree>(client).await,
        other => anyhow::bail!("cannot cache {other}: choose pods, configmaps, secrets or trees"),
    }
    Ok(())
}

async fn hold<K: Kind>(client: Client) {
    let (store, events) = reflect::<K>(&client, Default::default());
    let mut events = pin!(events);
    while let Some(event) = events.next().await {
        match event {
            Ok(Event::InitDone) => println!("synced"),
            Ok(Event::Apply(object)) if object.meta().name.as_deref() == Some("marker") => {}
            Ok(_) => continue,
            Err(error) => tracing::warn!(%error, "the watch failed"),
        }
        if let Some(marker) = store.get(&ObjectRef::new("marker").within("default")) {
            println!("saw {}", marker.resource_version().unwrap_or_default());
        }
    }
}
