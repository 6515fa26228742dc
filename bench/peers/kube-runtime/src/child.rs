//! Keeps one object as it should be, and describes the nginx that both operators run.

use std::sync::Arc;

use k8s_openapi::{
    NamespaceResourceScope,
    api::{apps::v1::Deployment, core::v1::Service},
};
use kube::{
    Api, Client,
    api::{Patch, PatchParams},
    runtime::{
        reflector::{ObjectRef, Store},
        watcher,
    },
};
use serde_json::{Value, json};

use crate::Kind;

/// All peers share the field manager and the label, so they can share a settled cluster.
pub const FIELD_MANAGER: &str = "peer";
const LABEL: &str = "app.kubernetes.io/managed-by";
const IMAGE: &str = "nginx:1.29-alpine";

pub fn ours() -> watcher::Config {
    watcher::Config::default().labels(&format!("{LABEL}={FIELD_MANAGER}"))
}

/// Applies the desired object unless the cached one is current.
pub async fn ensure<K: Kind<Scope = NamespaceResourceScope>>(
    client: &Client,
    store: &Store<K>,
    (namespace, name): (&str, &str),
    current: impl FnOnce(&K) -> bool,
    desired: impl FnOnce() -> Value,
) -> kube::Result<Arc<K>> {
    if let Some(live) = store.get(&ObjectRef::new(name).within(namespace)).filter(|live| current(live)) {
        return Ok(live);
    }
    let mut body = desired();
    (body["apiVersion"], body["kind"]) = (K::api_version(&()).into(), K::kind(&()).into());
    body["metadata"]["name"] = name.into();
    body["metadata"]["labels"] = json!({LABEL: FIELD_MANAGER});
    let api = Api::<K>::namespaced(client.clone(), namespace);
    api.patch(name, &PatchParams::apply(FIELD_MANAGER).force(), &Patch::Apply(body)).await.map(Arc::new)
}

/// An nginx that mounts one ConfigMap.
pub struct Nginx<'a> {
    pub app: &'a str,
    pub replicas: i32,
    pub volume: &'a str,
    pub config_map: &'a str,
    pub mount_path: &'a str,
}

impl Nginx<'_> {
    pub fn deployment(&self) -> Value {
        json!({"spec": {
            "replicas": self.replicas,
            "selector": {"matchLabels": {"app": self.app}},
            "template": {"metadata": {"labels": {"app": self.app}}, "spec": {
                "containers": [{
                    "name": "nginx", "image": IMAGE, "ports": [{"containerPort": 80}],
                    "volumeMounts": [{"name": self.volume, "mountPath": self.mount_path}],
                }],
                "volumes": [{"name": self.volume, "configMap": {"name": self.config_map}}],
            }},
        }})
    }

    pub fn service(&self) -> Value {
        json!({"spec": {"selector": {"app": self.app}, "ports": [{"port": 80}]}})
    }

    pub fn runs_in(&self, live: &Deployment) -> bool {
        let Some(spec) = &live.spec else { return false };
        let Some(pod) = &spec.template.spec else { return false };
        let ([nginx], Some([volume])) = (&pod.containers[..], pod.volumes.as_deref()) else { return false };
        spec.replicas == Some(self.replicas)
            && nginx.image.as_deref() == Some(IMAGE)
            && matches!(nginx.ports.as_deref(), Some([port]) if port.container_port == 80)
            && matches!(nginx.volume_mounts.as_deref(), Some([mount]) if mount.mount_path == self.mount_path)
            && volume.config_map.as_ref().is_some_and(|source| source.name == self.config_map)
    }

    pub fn is_exposed_by(&self, live: &Service) -> bool {
        live.spec.as_ref().is_some_and(|spec| {
            spec.selector.as_ref().and_then(|selector| selector.get("app")).is_some_and(|app| app == self.app)
                && matches!(spec.ports.as_deref(), Some([port]) if port.port == 80)
        })
    }
}
