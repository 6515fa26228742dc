//! A real control plane on loopback: etcd, kube-apiserver, kube-controller-manager and a stand-in kubelet. It depends
//! on no test's runtime, and never reads the user's kubeconfig.

mod kubelet;
mod servers;

use std::{path::PathBuf, sync::Arc};

use anyhow::{Context, Result, anyhow, ensure};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::{
    Api, Client, Config, CustomResourceExt, ResourceExt,
    api::{Patch, PatchParams},
    core::GroupVersionKind,
};
use tokio::sync::{Mutex, OnceCell};

use self::{kubelet::Kubelet, servers::Servers};
use crate::{
    Access, ScratchDir, TestNamespace,
    manifest::{FIELD_MANAGER, explain},
    programs::kubernetes_version,
    wait::Pace,
};

/// Options for a [`ControlPlane`].
#[derive(Clone, Debug)]
#[must_use]
pub struct ControlPlaneBuilder {
    crds: Vec<CustomResourceDefinition>,
    version: String,
    controllers: bool,
    api_server_flags: Vec<String>,
    data_dir: Option<PathBuf>,
}

impl ControlPlaneBuilder {
    /// Installs the CRD of `K` before the controller manager starts, so that garbage collection knows it at once.
    pub fn crd<K: CustomResourceExt>(self) -> Self {
        self.crds([K::crd()])
    }

    /// Installs these CRDs, as [`crd`](Self::crd) does.
    pub fn crds(mut self, crds: impl IntoIterator<Item = CustomResourceDefinition>) -> Self {
        self.crds.extend(crds);
        self
    }

    /// The Kubernetes version. Default: `TRUEUP_KUBERNETES_VERSION`, or else 1.34.3.
    pub fn kubernetes_version(mut self, version: &str) -> Self {
        self.version = version.into();
        self
    }

    /// Starts no controller manager and no kubelet: no garbage collection, and no Pods. Default: both run.
    pub fn api_server_only(mut self) -> Self {
        self.controllers = false;
        self
    }

    /// Adds a flag, such as `--watch-cache=false`, after the API server's usual ones.
    pub fn api_server_flag(mut self, flag: impl Into<String>) -> Self {
        self.api_server_flags.push(flag.into());
        self
    }

    /// Keeps etcd's data in this folder, which is reused and never removed. Default: a [`ScratchDir`].
    pub fn data_dir(mut self, dir: impl Into<PathBuf>) -> Self {
        self.data_dir = Some(dir.into());
        self
    }

    /// Installs any missing program, starts everything, and returns once it is ready.
    pub async fn start(self) -> Result<ControlPlane> {
        let mut servers = Servers::prepare(&self).await?;
        let access = servers.admin().clone();
        servers.start_etcd().await?;
        servers.start_api_server().await?;
        install_crds(&access.client(), &self.crds).await?;
        servers.start_controllers().await?;
        let kubelet = self.controllers.then(|| Kubelet::start(access.clone())).transpose()?.map(Arc::new);
        Ok(ControlPlane { kubelet, servers: Arc::new(Mutex::new(servers)), access })
    }
}

/// A running control plane. It stops when its last clone and [`TestNamespace`] are dropped, or this process dies.
#[derive(Clone)]
pub struct ControlPlane {
    kubelet: Option<Arc<Kubelet>>,
    servers: Arc<Mutex<Servers>>,
    access: Access,
}

/// A copy of etcd's data, for [`ControlPlane::restore_etcd`].
#[derive(Debug)]
pub struct EtcdSnapshot(ScratchDir);

impl ControlPlane {
    /// Starts from the default options.
    pub fn builder() -> ControlPlaneBuilder {
        ControlPlaneBuilder {
            crds: Vec::new(),
            version: kubernetes_version(),
            controllers: true,
            api_server_flags: Vec::new(),
            data_dir: None,
        }
    }

    /// The administrator's access, in the namespace `default`.
    pub fn access(&self) -> &Access {
        &self.access
    }

    /// The administrator's [`Access::config`].
    pub fn config(&self) -> Config {
        self.access.config()
    }

    /// The administrator's [`Access::client`].
    pub fn client(&self) -> Client {
        self.access.client()
    }

    /// The administrator's [`Access::kubeconfig`].
    pub fn kubeconfig(&self) -> PathBuf {
        self.access.kubeconfig()
    }

    /// Makes a fresh namespace for one test.
    pub async fn namespace(&self) -> TestNamespace {
        TestNamespace::new(self.clone(), &[]).await
    }

    /// Installs or updates a CRD, and waits until it is served. The garbage collector takes up to a minute to notice a
    /// new kind: prefer [`ControlPlaneBuilder::crd`].
    pub async fn install_crd(&self, crd: CustomResourceDefinition) -> Result<()> {
        install_crds(&self.client(), &[crd]).await
    }

    /// Keeps new Pods in a namespace pending, until [`release_pods`](Self::release_pods).
    pub fn hold_pods(&self, namespace: &str) {
        self.kubelet.iter().for_each(|kubelet| kubelet.hold(namespace));
    }

    /// Lets held Pods become ready.
    pub fn release_pods(&self, namespace: &str) {
        self.kubelet.iter().for_each(|kubelet| kubelet.release(namespace));
    }

    /// Stops the API server dead, until [`restart_api_server`](Self::restart_api_server).
    pub async fn stop_api_server(&self) {
        self.servers.lock().await.stop_api_server();
    }

    /// Stops the API server dead if it runs, and starts it on the same port. Older watch positions then get a 410.
    pub async fn restart_api_server(&self) -> Result<()> {
        self.servers.lock().await.start_api_server().await
    }

    /// Copies etcd's data as it is now.
    pub async fn snapshot_etcd(&self) -> Result<EtcdSnapshot> {
        let copy = ScratchDir::new()?;
        self.servers.lock().await.save(copy.path()).await.context("could not copy etcd's data")?;
        Ok(EtcdSnapshot(copy))
    }

    /// Restarts everything on a snapshot, with no revision bump: resource versions go backwards.
    pub async fn restore_etcd(&self, snapshot: &EtcdSnapshot) -> Result<()> {
        self.servers.lock().await.restore(snapshot.0.path()).await.context("could not restore etcd's data")
    }
}

/// One control plane for all the tests of a binary: put it in a `static`. It starts on first use.
pub struct SharedControlPlane {
    options: fn() -> ControlPlaneBuilder,
    started: OnceCell<Result<ControlPlane>>,
}

impl SharedControlPlane {
    /// Describes the control plane, without starting it.
    pub const fn new(options: fn() -> ControlPlaneBuilder) -> Self {
        Self { options, started: OnceCell::const_new() }
    }

    /// The control plane. A test that restarts or restores one should start its own instead.
    ///
    /// # Panics
    /// If it could not start.
    pub async fn get(&self) -> &ControlPlane {
        let started = self.started.get_or_init(|| (self.options)().start()).await;
        started.as_ref().unwrap_or_else(|error| panic!("the control plane did not start: {error:#}"))
    }

    /// Makes a fresh namespace for one test.
    pub async fn namespace(&self) -> TestNamespace {
        self.get().await.namespace().await
    }
}

async fn install_crds(client: &Client, crds: &[CustomResourceDefinition]) -> Result<()> {
    let api = Api::<CustomResourceDefinition>::all(client.clone());
    for crd in crds {
        let name = crd.name_any();
        let applied = api.patch(&name, &PatchParams::apply(FIELD_MANAGER).force(), &Patch::Apply(crd)).await;
        applied.map_err(|error| anyhow!("could not install the CRD {name}: {}", explain(&error)))?;
    }
    for crd in crds {
        for version in crd.spec.versions.iter().filter(|version| version.served) {
            let kind = GroupVersionKind::gvk(&crd.spec.group, &version.name, &crd.spec.names.kind);
            let mut pace = Pace::new();
            while kube::discovery::pinned_kind(client, &kind).await.is_err() {
                ensure!(pace.again().await, "the CRD {} was not served in time: do its names clash?", crd.name_any());
            }
        }
    }
    Ok(())
}
