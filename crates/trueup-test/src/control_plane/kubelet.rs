//! Stands in for the kubelet, and runs no container: a pending Pod becomes ready, or succeeds if it belongs to a Job,
//! and a deleted Pod goes. A Pod in any other phase is left alone, so a test can set its own.

use std::{collections::HashSet, net::Ipv4Addr, pin::pin, time::Duration};

use anyhow::Result;
use futures::TryStreamExt;
use k8s_openapi::{api::core::v1::Pod, apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
use kube::{
    Api, Client, ResourceExt,
    api::{DeleteParams, Patch, Preconditions, WatchEvent},
};
use serde_json::{Value, json};
use tokio::sync::watch;

use crate::{Access, background::Background};

/// The namespaces whose Pods stay pending.
type Held = HashSet<String>;

pub(super) struct Kubelet {
    held: watch::Sender<Held>,
    _thread: Background,
}

impl Kubelet {
    pub(super) fn start(access: Access) -> Result<Self> {
        let (held, mut changes) = watch::channel(Held::new());
        let thread = Background::new("kubelet")?;
        thread.spawn(async move {
            let mut node = Node { client: access.client(), held: changes.clone(), started: 0 };
            loop {
                tokio::select! {
                    _ = node.follow() => tokio::time::sleep(Duration::from_millis(200)).await,
                    changed = changes.changed() => if changed.is_err() { return },
                }
            }
        });
        Ok(Self { held, _thread: thread })
    }

    pub(super) fn hold(&self, namespace: &str) {
        self.held.send_modify(|held| _ = held.insert(namespace.into()));
    }

    pub(super) fn release(&self, namespace: &str) {
        self.held.send_modify(|held| _ = held.remove(namespace));
    }
}

struct Node {
    client: Client,
    held: watch::Receiver<Held>,
    started: u32,
}

impl Node {
    /// Tends every Pod, then each change, until the watch ends.
    async fn follow(&mut self) -> kube::Result<()> {
        let pods = Api::<Pod>::all(self.client.clone());
        let list = pods.list(&Default::default()).await?;
        for pod in &list.items {
            self.tend(pod).await?;
        }
        let version = list.metadata.resource_version.unwrap_or_default();
        let mut events = pin!(pods.watch(&Default::default(), &version).await?);
        while let Some(event) = events.try_next().await? {
            if let WatchEvent::Added(pod) | WatchEvent::Modified(pod) = event {
                self.tend(&pod).await?;
            }
        }
        Ok(())
    }

    async fn tend(&mut self, pod: &Pod) -> kube::Result<()> {
        let (namespace, name) = (pod.namespace().unwrap_or_default(), pod.name_any());
        let pods = Api::<Pod>::namespaced(self.client.clone(), &namespace);
        let pending = pod.status.as_ref().and_then(|status| status.phase.as_deref()) == Some("Pending");
        let outcome = if let Some(grace) = pod.metadata.deletion_grace_period_seconds {
            if grace == 0 {
                return Ok(());
            }
            let same_pod = Preconditions { uid: pod.uid(), resource_version: None };
            pods.delete(&name, &DeleteParams::default().grace_period(0).preconditions(same_pod)).await.map(drop)
        } else if pending && !self.held.borrow().contains(&namespace) {
            self.started += 1;
            let address = Ipv4Addr::from_bits(Ipv4Addr::new(10, 128, 0, 0).to_bits() + self.started);
            let patch =
                json!({"metadata": {"resourceVersion": pod.resource_version()}, "status": started(pod, address)});
            pods.patch_status(&name, &Default::default(), &Patch::Merge(patch)).await.map(drop)
        } else {
            return Ok(());
        };
        match outcome {
            // A conflict brings another event, and a refusal must not hold up the other Pods.
            Err(kube::Error::Api(status)) if status.code < 500 => Ok(()),
            other => other,
        }
    }
}

fn started(pod: &Pod, address: Ipv4Addr) -> Value {
    let now = Time(Timestamp::now());
    let runs = !pod.owner_references().iter().any(|owner| owner.kind == "Job");
    let (phase, ready, state) = if runs {
        ("Running", "True", json!({"running": {"startedAt": now}}))
    } else {
        let exit = json!({"exitCode": 0, "reason": "Completed", "startedAt": now, "finishedAt": now});
        ("Succeeded", "False", json!({"terminated": exit}))
    };
    let conditions = [("PodScheduled", "True"), ("Initialized", "True"), ("ContainersReady", ready), ("Ready", ready)]
        .map(|(kind, status)| json!({"type": kind, "status": status, "lastTransitionTime": now}));
    let containers: Vec<_> = (pod.spec.iter().flat_map(|spec| &spec.containers))
        .map(|container| {
            json!({
                "name": container.name, "image": container.image, "imageID": "",
                "ready": runs, "started": runs, "restartCount": 0, "state": state,
            })
        })
        .collect();
    json!({
        "phase": phase, "conditions": conditions, "containerStatuses": containers,
        "startTime": now, "podIP": address, "podIPs": [{"ip": address}],
    })
}
