//! Serves each WebPage, reading only from stores and writing only what differs.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use futures::{
    FutureExt, StreamExt, TryStreamExt,
    future::{BoxFuture, Shared},
};
use k8s_openapi::{
    NamespaceResourceScope,
    api::{
        apps::v1::Deployment,
        core::v1::{ConfigMap, Service},
        networking::v1::Ingress,
    },
    apimachinery::pkg::apis::meta::v1::{Condition, Time},
    jiff::Timestamp,
};
use kube::{
    Api, Client, CustomResource, Resource, ResourceExt,
    api::{Patch, PatchParams},
    runtime::{
        Config, Controller, WatchStreamExt,
        controller::Action,
        predicates,
        reflector::{ObjectRef, Store},
        watcher::Event,
    },
};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{
    Kind,
    child::{FIELD_MANAGER, Nginx, ensure, ours},
    reflect, retry,
};

#[derive(CustomResource, Clone, Debug, Serialize, Deserialize)]
#[kube(group = "example.com", version = "v1", kind = "WebPage", namespaced, status = "Status", schema = "disabled")]
pub struct Spec {
    html: String,
    replicas: i32,
    theme: Option<String>,
    exposed: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Status {
    ready_replicas: i32,
    observed_generation: Option<i64>,
    conditions: Vec<Condition>,
}

/// The pages that name each theme, both as (namespace, name). A store has no indexes of its own.
#[derive(Default)]
struct ThemeIndex(HashMap<(String, String), HashSet<String>>);

impl ThemeIndex {
    /// A page that moves to another theme stays listed under the old one too, which costs only an idle pass.
    fn record(&mut self, event: &Event<WebPage>) {
        let (Event::Apply(page) | Event::InitApply(page) | Event::Delete(page)) = event else { return };
        let Some(theme) = page.spec.theme.clone() else { return };
        let pages = self.0.entry((page.namespace().unwrap_or_default(), theme)).or_default();
        match event {
            Event::Delete(_) => pages.remove(&page.name_any()),
            _ => pages.insert(page.name_any()),
        };
    }

    fn woken_by(&self, config_map: &ConfigMap) -> Vec<ObjectRef<WebPage>> {
        let key = (config_map.namespace().unwrap_or_default(), config_map.name_any());
        let owners = config_map.owner_references().iter().filter(|owner| owner.kind == "WebPage");
        let names = owners.map(|owner| &owner.name).chain(self.0.get(&key).into_iter().flatten());
        names.map(|name| ObjectRef::new(name).within(&key.0)).collect()
    }
}

struct Stores {
    client: Client,
    config_maps: Store<ConfigMap>,
    deployments: Store<Deployment>,
    services: Store<Service>,
    ingresses: Store<Ingress>,
    /// The controller waits for its primary's store alone.
    synced: Shared<BoxFuture<'static, ()>>,
}

pub async fn run(client: Client) -> anyhow::Result<()> {
    let (pages, page_events) = reflect::<WebPage>(&client, Default::default());
    let (config_maps, config_map_events) = reflect::<ConfigMap>(&client, Default::default());
    let (deployments, deployment_events) = reflect(&client, ours());
    let (services, service_events) = reflect(&client, ours());
    let (ingresses, ingress_events) = reflect(&client, ours());
    let (a, b, c, d) = (config_maps.clone(), deployments.clone(), services.clone(), ingresses.clone());
    let synced = async move {
        _ = tokio::join!(a.wait_until_ready(), b.wait_until_ready(), c.wait_until_ready(), d.wait_until_ready());
        println!("synced");
    };
    let stores = Stores { client, config_maps, deployments, services, ingresses, synced: synced.boxed().shared() };

    let themes = Arc::new(Mutex::new(ThemeIndex::default()));
    let index = themes.clone();
    let changed_pages = page_events
        .inspect_ok(move |event| index.lock().record(event))
        .applied_objects()
        .predicate_filter(predicates::generation, Default::default());
    Controller::for_stream(changed_pages, pages)
        .with_config(Config::default().concurrency(16))
        .watches_stream(config_map_events.touched_objects(), move |config_map| themes.lock().woken_by(&config_map))
        .owns_stream(deployment_events.touched_objects())
        .owns_stream(service_events.touched_objects())
        .owns_stream(ingress_events.touched_objects())
        .run(reconcile, |_, error, _| retry(error), Arc::new(stores))
        .for_each(async |_| ())
        .await;
    Ok(())
}

async fn reconcile(page: Arc<WebPage>, stores: Arc<Stores>) -> kube::Result<Action> {
    stores.synced.clone().await;
    if page.metadata.deletion_timestamp.is_none() {
        let (name, namespace) = (page.name_any(), page.namespace().unwrap_or_default());
        Pass { page: &page, name, namespace, stores: &stores }.run().await?;
    }
    Ok(Action::await_change())
}

struct Pass<'a> {
    page: &'a WebPage,
    name: String,
    namespace: String,
    stores: &'a Stores,
}

impl Pass<'_> {
    async fn run(&self) -> kube::Result<()> {
        let (spec, name, stores) = (&self.page.spec, self.name.as_str(), self.stores);
        let html = format!("{name}-html");
        let mount_path = "/usr/share/nginx/html";
        let nginx = Nginx { app: name, replicas: spec.replicas, volume: "html", config_map: &html, mount_path };
        self.own(&stores.services, name, |live| nginx.is_exposed_by(live), || nginx.service()).await?;

        let theme =
            spec.theme.as_ref().map(|theme| stores.config_maps.get(&ObjectRef::new(theme).within(&self.namespace)));
        let css = match &theme {
            Some(None) => return self.report(0, false, "ThemeMissing").await,
            Some(Some(theme)) => file(theme, "style.css").unwrap_or_default(),
            None => "",
        };
        let current = |live: &_| file(live, "index.html") == Some(&spec.html) && file(live, "style.css") == Some(css);
        self.own(&stores.config_maps, &html, current, || json!({"data": {"index.html": spec.html, "style.css": css}}))
            .await?;

        let server = self.own(&stores.deployments, name, |live| nginx.runs_in(live), || nginx.deployment()).await?;
        let status = server.status.as_ref();
        let replicas = status.and_then(|status| status.ready_replicas).unwrap_or_default();
        let observed = status.and_then(|status| status.observed_generation);
        let ready = observed == server.metadata.generation && replicas == spec.replicas;
        self.ingress(ready).await?;
        self.report(replicas, ready, if ready { "Available" } else { "Progressing" }).await
    }

    async fn ingress(&self, server_ready: bool) -> kube::Result<()> {
        let (name, ingresses) = (self.name.as_str(), &self.stores.ingresses);
        if !self.page.spec.exposed {
            if ingresses.get(&ObjectRef::new(name).within(&self.namespace)).is_some_and(|live| self.owns(&*live)) {
                let api = Api::<Ingress>::namespaced(self.stores.client.clone(), &self.namespace);
                api.delete(name, &Default::default()).await?;
            }
        } else if server_ready {
            let current = |live: &Ingress| {
                let backend = live.spec.as_ref().and_then(|spec| spec.default_backend.as_ref()?.service.as_ref());
                backend.is_some_and(|service| service.name == name)
            };
            let desired = || json!({"spec": {"defaultBackend": {"service": {"name": name, "port": {"number": 80}}}}});
            self.own(ingresses, name, current, desired).await?;
        }
        Ok(())
    }

    fn owns(&self, live: &impl Resource) -> bool {
        live.owner_references().iter().any(|owner| Some(&owner.uid) == self.page.metadata.uid.as_ref())
    }

    async fn own<K: Kind<Scope = NamespaceResourceScope>>(
        &self,
        store: &Store<K>,
        name: &str,
        current: impl FnOnce(&K) -> bool,
        desired: impl FnOnce() -> Value,
    ) -> kube::Result<Arc<K>> {
        let owned = || {
            let mut child = desired();
            child["metadata"]["ownerReferences"] = json!([self.page.controller_owner_ref(&())]);
            child
        };
        ensure(&self.stores.client, store, (&self.namespace, name), |live| self.owns(live) && current(live), owned)
            .await
    }

    async fn report(&self, ready_replicas: i32, ready: bool, reason: &str) -> kube::Result<()> {
        let observed_generation = self.page.metadata.generation;
        let conditions = [("Ready", ready), ("Reconciling", !ready), ("Stalled", false)].map(|(kind, holds)| {
            let status = if holds { "True" } else { "False" };
            let mut stored = self.page.status.iter().flat_map(|status| &status.conditions);
            let since = stored.find(|old| old.type_ == kind && old.status == status);
            Condition {
                type_: kind.into(),
                status: status.into(),
                reason: reason.into(),
                message: String::new(),
                observed_generation,
                last_transition_time: since
                    .map_or_else(|| Time(Timestamp::now()), |old| old.last_transition_time.clone()),
            }
        });
        let status = Status { ready_replicas, observed_generation, conditions: conditions.into() };
        if self.page.status.as_ref() != Some(&status) {
            let body = json!({"apiVersion": "example.com/v1", "kind": "WebPage", "metadata": {"name": self.name}, "status": status});
            let api = Api::<WebPage>::namespaced(self.stores.client.clone(), &self.namespace);
            api.patch_status(&self.name, &PatchParams::apply(FIELD_MANAGER).force(), &Patch::Apply(body)).await?;
        }
        Ok(())
    }
}

fn file<'a>(config_map: &'a ConfigMap, name: &str) -> Option<&'a str> {
    config_map.data.as_ref()?.get(name).map(String::as_str)
}
