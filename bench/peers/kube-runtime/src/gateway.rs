//! Renders the Ingresses of our class into one configuration. A controller needs a primary, so this is a plain loop
//! that the stores' events wake; those that come during a pass make one more.

use std::{
    collections::BTreeMap,
    fmt::Write,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    sync::Arc,
    time::Duration,
};

use futures::{StreamExt, TryStreamExt};
use k8s_openapi::api::{
    apps::v1::Deployment,
    core::v1::{ConfigMap, Service},
    networking::v1::Ingress,
};
use kube::{
    Api, Client, ResourceExt,
    api::Patch,
    runtime::{
        reflector::{ObjectRef, Store},
        watcher,
    },
};
use serde_json::json;
use tokio::sync::Notify;

use crate::{
    Kind,
    child::{Nginx, ensure, ours},
    reflect,
};

const KEY: (&str, &str) = ("default", "gateway");
const NGINX: Nginx =
    Nginx { app: "gateway", replicas: 1, volume: "conf", config_map: "gateway", mount_path: "/etc/nginx" };

struct Gateway {
    client: Client,
    ingresses: Store<Ingress>,
    services: Store<Service>,
    config_maps: Store<ConfigMap>,
    deployments: Store<Deployment>,
}

pub async fn run(client: Client) -> anyhow::Result<()> {
    let changed = Arc::new(Notify::new());
    let (ingresses, services, config_maps, deployments) = tokio::try_join!(
        follow(&client, Default::default(), &changed),
        follow(&client, Default::default(), &changed),
        follow(&client, ours(), &changed),
        follow(&client, ours(), &changed),
    )?;
    let gateway = Gateway { client, ingresses, services, config_maps, deployments };
    loop {
        changed.notified().await;
        while let Err(error) = gateway.reconcile().await {
            tracing::warn!(%error, "the pass failed");
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }
}

async fn follow<K: Kind>(client: &Client, config: watcher::Config, changed: &Arc<Notify>) -> anyhow::Result<Store<K>> {
    let ((store, events), changed) = (reflect(client, config), changed.clone());
    tokio::spawn(events.for_each(move |_| {
        changed.notify_one();
        async {}
    }));
    store.wait_until_ready().await?;
    Ok(store)
}

impl Gateway {
    async fn reconcile(&self) -> kube::Result<()> {
        let client = &self.client;
        let ingresses = self.ingresses.state_filter(|ingress| {
            ingress.spec.as_ref().is_some_and(|spec| spec.ingress_class_name.as_deref() == Some("trueup"))
        });
        let conf = self.render(&ingresses);
        let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one(&conf).to_string();
        let current = |live: &ConfigMap| live.data.as_ref().and_then(|data| data.get("nginx.conf")) == Some(&conf);
        ensure(client, &self.config_maps, KEY, current, || json!({"data": {"nginx.conf": conf}})).await?;

        let current = |live: &Deployment| {
            let annotations = live.spec.as_ref().and_then(|spec| spec.template.metadata.as_ref()?.annotations.as_ref());
            NGINX.runs_in(live) && annotations.and_then(|all| all.get("conf")) == Some(&hash)
        };
        let desired = || {
            let mut server = NGINX.deployment();
            server["spec"]["template"]["metadata"]["annotations"] = json!({"conf": hash});
            server
        };
        ensure(client, &self.deployments, KEY, current, desired).await?;

        let service = ensure(client, &self.services, KEY, |live| NGINX.is_exposed_by(live), || NGINX.service()).await?;
        let address = cluster_ip(&service);
        let status = Patch::Merge(json!({"status": {"loadBalancer": {"ingress": [{"ip": address}]}}}));
        let stale = ingresses.iter().filter(|ingress| published(ingress) != address);
        let publish = async |ingress: &Arc<Ingress>| {
            let api = Api::<Ingress>::namespaced(client.clone(), &ingress.namespace().unwrap_or_default());
            api.patch_status(&ingress.name_any(), &Default::default(), &status).await.map(drop)
        };
        futures::stream::iter(stale).map(Ok).try_for_each_concurrent(16, publish).await
    }

    fn render(&self, ingresses: &[Arc<Ingress>]) -> String {
        let mut hosts = BTreeMap::<&str, Vec<_>>::new();
        for ingress in ingresses {
            let namespace = ingress.metadata.namespace.as_deref().unwrap_or_default();
            for rule in ingress.spec.iter().flat_map(|spec| spec.rules.iter().flatten()) {
                let routes = rule.http.iter().flat_map(|http| &http.paths).filter_map(|entry| {
                    let backend = entry.backend.service.as_ref()?;
                    let service = self.services.get(&ObjectRef::new(&backend.name).within(namespace))?;
                    Some((entry.path.as_deref()?, service, backend.port.as_ref()?.number?))
                });
                hosts.entry(rule.host.as_deref().unwrap_or_default()).or_default().extend(routes);
            }
        }
        let mut conf = String::from("events {}\nhttp {\n");
        for (host, routes) in hosts {
            _ = write!(conf, "server {{\n  listen 80;\n  server_name \"{host}\";\n  location / {{ return 404; }}\n");
            for (path, service, port) in routes {
                let ip = cluster_ip(&service).unwrap_or_default();
                let path = path.replace('\\', r"\\").replace('"', r#"\""#);
                _ = writeln!(conf, "  location = \"{path}\" {{ proxy_pass http://{ip}:{port}; }}");
                _ = writeln!(conf, "  location \"{path}/\" {{ proxy_pass http://{ip}:{port}; }}");
            }
            conf += "}\n";
        }
        conf + "}\n"
    }
}

fn cluster_ip(service: &Service) -> Option<&str> {
    service.spec.as_ref()?.cluster_ip.as_deref()
}

fn published(ingress: &Ingress) -> Option<&str> {
    ingress.status.as_ref()?.load_balancer.as_ref()?.ingress.as_ref()?.first()?.ip.as_deref()
}
