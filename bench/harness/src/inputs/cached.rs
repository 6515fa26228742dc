//! The kinds that the cache scenarios hold. The object `default/marker` is written last, and a contender prints its
//! version to show how far it has read.

use anyhow::Result;
use base64::{Engine, prelude::BASE64_STANDARD};
use fastrand::Rng;
use serde_json::{Value, json};

use super::{hex, pod::pod, settings};
use crate::cluster::{Cluster, each, name, text};

const NAMESPACES: usize = 20;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Cached {
    Pods,
    /// 100 kB of text each.
    ConfigMaps,
    /// 4 kB of random bytes each.
    Secrets,
    /// A custom resource whose spec is nested seven deep.
    Trees,
}

impl Cached {
    pub(crate) fn plural(self) -> &'static str {
        match self {
            Self::Pods => "pods",
            Self::ConfigMaps => "configmaps",
            Self::Secrets => "secrets",
            Self::Trees => "trees",
        }
    }

    pub(crate) fn collection(self, namespace: &str) -> String {
        let group = if self == Self::Trees { "apis/example.com" } else { "api" };
        format!("/{group}/v1/namespaces/{namespace}/{}", self.plural())
    }

    pub(crate) async fn cluster(self, size: usize) -> Result<Cluster> {
        let cluster = Cluster::seeded(&format!("{}-{size}", self.plural()), async || {
            let cluster = Cluster::empty().await?;
            if self == Self::Trees {
                cluster.plane.install_crd(serde_json::from_value(tree_crd())?).await?;
            }
            each(0..NAMESPACES, async |team| cluster.create_namespace(&format!("app-{team}"), json!({})).await).await?;
            self.fill(&cluster, size).await?;
            Ok(cluster)
        })
        .await?;
        cluster.warm([self.collection("default")]).await?;
        Ok(cluster)
    }

    /// Creates `size` objects, the marker among them.
    pub(crate) async fn fill(self, cluster: &Cluster, size: usize) -> Result<()> {
        each(1..size, async |index| self.create(cluster, index).await).await?;
        if size > 0 { self.create(cluster, 0).await } else { Ok(()) }
    }

    async fn create(self, cluster: &Cluster, index: usize) -> Result<()> {
        let (collection, object, status) = self.object(index);
        let manager = if self == Self::Pods { "kube-controller-manager" } else { "helm" };
        cluster.create(&collection, manager, &object).await?;
        if let Some(status) = status {
            cluster.merge(&format!("{collection}/{}/status", name(&object)), "kubelet", &status).await?;
        }
        Ok(())
    }

    /// Changes one object; index 0 is the marker.
    pub(crate) async fn touch(self, cluster: &Cluster, index: usize) -> Result<Value> {
        let (collection, object, _) = self.object(index);
        let patch = json!({"metadata": {"annotations": {"touched": hex(&mut Rng::new(), 16)}}});
        cluster.merge(&format!("{collection}/{}", name(&object)), "kubectl-annotate", &patch).await
    }

    /// What a contender prints once it has seen the marker as it is now.
    pub(crate) async fn marker_line(self, cluster: &Cluster) -> Result<String> {
        let marker = cluster.get(&format!("{}/marker", self.collection("default"))).await?;
        Ok(format!("saw {}", text(&marker["metadata"]["resourceVersion"])))
    }

    fn object(self, index: usize) -> (String, Value, Option<Value>) {
        let rng = &mut Rng::with_seed(index as u64);
        let metadata = json!({"name": format!("item-{index}")});
        let (mut object, status) = match self {
            Self::Pods => {
                let (pod, status) = pod(index);
                (pod, Some(status))
            }
            Self::ConfigMaps => (json!({"metadata": metadata, "data": {"app.conf": settings(rng, 100_000)}}), None),
            Self::Secrets => {
                let key: Vec<u8> = (0..4096).map(|_| rng.u8(..)).collect();
                (json!({"metadata": metadata, "data": {"key": BASE64_STANDARD.encode(key)}}), None)
            }
            Self::Trees => (
                json!({"apiVersion": "example.com/v1", "kind": "Tree", "metadata": metadata, "spec": tree(rng, 6)}),
                None,
            ),
        };
        if index == 0 {
            object["metadata"]["name"] = "marker".into();
            return (self.collection("default"), object, status);
        }
        (self.collection(&format!("app-{}", index / 20 % NAMESPACES)), object, status)
    }
}

fn tree(rng: &mut Rng, depth: usize) -> Value {
    let children: Vec<_> = (0..if depth > 0 { 2 } else { 0 }).map(|_| tree(rng, depth - 1)).collect();
    json!({"name": hex(rng, 6), "weight": rng.u16(..), "children": children})
}

fn tree_crd() -> Value {
    json!({
        "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
        "metadata": {"name": "trees.example.com"},
        "spec": {
            "group": "example.com", "scope": "Namespaced", "names": {"kind": "Tree", "plural": "trees"},
            "versions": [{
                "name": "v1", "served": true, "storage": true,
                "schema": {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}},
            }],
        },
    })
}
