//! The control plane's three processes: their keys, ports and flags, and how each is known to be ready.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
    sync::Arc,
    time::Duration,
};

use anyhow::Result;
use kube::Client;
use rustix::process::Signal;

use super::ControlPlaneBuilder;
use crate::{
    Access, Package, Process, ScratchDir,
    access::{Site, hex},
    free_port, programs,
};

/// The built-in controllers that make sense without nodes.
const CONTROLLERS: &str = "garbagecollector,namespace,deployment,replicaset,statefulset,job,endpoint,endpointslice,\
                           serviceaccount,clusterrole-aggregation,pvc-protection,pv-protection";

/// A program, how to start it again, and its process while it runs.
struct Server {
    command: Command,
    log: PathBuf,
    process: Option<Process>,
}

impl Server {
    fn new(program: PathBuf, dir: &Path) -> Result<Self> {
        let log = dir.join(program.file_name().unwrap_or_default()).with_extension("log");
        let mut command = Command::new(std::path::absolute(program)?);
        // The user's ETCD_*, proxy and in-cluster variables must not redirect these servers.
        command.current_dir(dir).env_clear();
        Ok(Self { command, log, process: None })
    }

    fn restart(&mut self) -> Result<&mut Process> {
        self.process = None;
        Ok(self.process.insert(Process::spawn_logged(&mut self.command, &self.log)?))
    }

    fn signal(&mut self, signal: Signal) {
        if let Some(process) = &mut self.process {
            process.signal(signal);
        }
    }
}

pub(super) struct Servers {
    controllers: Option<Server>,
    api_server: Server,
    etcd: Server,
    etcd_port: u16,
    data_dir: PathBuf,
    admin: Access,
}

impl Servers {
    pub(super) async fn prepare(options: &ControlPlaneBuilder) -> Result<Self> {
        let kubernetes = Package::kubernetes_server(&options.version);
        let admin = write_credentials()?;
        let dir = admin.site.dir.path();
        let data_dir = std::path::absolute(options.data_dir.clone().unwrap_or_else(|| dir.join("etcd")))?;

        let etcd = Package::etcd().program("etcd").await?;
        // The pinned etcd cannot serve streaming lists, and with them on, even a plain watch from version 0 fails.
        let gates = programs::is_pinned_etcd(&etcd).then_some("--feature-gates=WatchList=false");
        let mut etcd = Server::new(etcd, dir)?;
        let etcd_port = free_port()?;
        let etcd_url = format!("http://127.0.0.1:{etcd_port}");
        etcd.command
            .arg("--data-dir")
            .arg(&data_dir)
            .args(["--listen-client-urls", &etcd_url, "--advertise-client-urls", &etcd_url])
            .args(["--listen-peer-urls=http://127.0.0.1:0", "--quota-backend-bytes=8589934592"])
            // A lone member still waits out an election before it serves.
            .args(["--heartbeat-interval=20", "--election-timeout=200"]);
        if cfg!(target_arch = "aarch64") {
            etcd.command.env("ETCD_UNSUPPORTED_ARCH", "arm64");
        }

        let mut api_server = Server::new(kubernetes.program("kube-apiserver").await?, dir)?;
        api_server
            .command
            .args(["--etcd-servers", &etcd_url, "--secure-port", &admin.port.to_string()])
            .args(["--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"])
            .args(["--cert-dir=.", "--tls-cert-file=tls.crt", "--tls-private-key-file=tls.key"])
            .args(["--authorization-mode=RBAC", "--token-auth-file=tokens.csv"])
            .args(["--service-account-key-file=accounts.pub", "--service-account-signing-key-file=accounts.key"])
            .args(["--service-account-issuer=https://kubernetes.default.svc", "--service-cluster-ip-range=10.0.0.0/16"])
            .args(["--disable-admission-plugins=ServiceAccount", "--allow-privileged=true"])
            .args(gates)
            .args(&options.api_server_flags);

        let mut controllers = None;
        if options.controllers {
            let server = Server::new(kubernetes.program("kube-controller-manager").await?, dir)?;
            controllers
                .insert(server)
                .command
                .arg("--kubeconfig")
                .arg(admin.kubeconfig())
                .args(["--controllers", CONTROLLERS, "--secure-port=0", "--leader-elect=false"])
                .args(["--kube-api-qps=1000", "--kube-api-burst=2000"]);
        }
        Ok(Self { controllers, api_server, etcd, etcd_port, data_dir, admin })
    }

    pub(super) fn admin(&self) -> &Access {
        &self.admin
    }

    pub(super) async fn start_etcd(&mut self) -> Result<()> {
        self.etcd.restart()?.wait_for_port(self.etcd_port).await
    }

    pub(super) async fn start_api_server(&mut self) -> Result<()> {
        let client = self.admin.client();
        let ready =
            async move || serves(&client, "/readyz").await && serves(&client, "/api/v1/namespaces/default").await;
        self.api_server.restart()?.wait_until(ready).await
    }

    pub(super) fn stop_api_server(&mut self) {
        self.api_server.process = None;
    }

    pub(super) async fn start_controllers(&mut self) -> Result<()> {
        let Some(controllers) = &mut self.controllers else { return Ok(()) };
        let client = self.admin.client();
        let working = async move || serves(&client, "/api/v1/namespaces/default/serviceaccounts/default").await;
        controllers.restart()?.wait_until(working).await
    }

    /// Copies the data of a frozen etcd: what a crash would leave, which every etcd version recovers from.
    pub(super) async fn save(&mut self, to: &Path) -> Result<()> {
        self.etcd.signal(Signal::STOP);
        let copied = copy_member(&self.data_dir, to).await;
        self.etcd.signal(Signal::CONT);
        copied
    }

    pub(super) async fn restore(&mut self, from: &Path) -> Result<()> {
        for server in self.controllers.iter_mut().chain([&mut self.api_server, &mut self.etcd]) {
            server.process = None;
        }
        fs::remove_dir_all(self.data_dir.join("member"))?;
        copy_member(from, &self.data_dir).await?;
        self.start_etcd().await?;
        self.start_api_server().await?;
        self.start_controllers().await
    }
}

fn write_credentials() -> Result<Access> {
    let dir = ScratchDir::new()?;
    let tls = rcgen::generate_simple_self_signed(["127.0.0.1".into(), "localhost".into()])?;
    let accounts = rcgen::KeyPair::generate()?;
    let mut secret = [0; 16];
    getrandom::fill(&mut secret).map_err(anyhow::Error::msg)?;
    let token = hex(&secret);
    for (name, contents) in [
        ("tls.crt", tls.cert.pem()),
        ("tls.key", tls.signing_key.serialize_pem()),
        ("accounts.pub", accounts.public_key_pem()),
        ("accounts.key", accounts.serialize_pem()),
        ("tokens.csv", format!("{token},admin,admin,system:masters\n")),
    ] {
        fs::write(dir.path().join(name), contents)?;
    }
    Ok(Access { site: Arc::new(Site { dir, tls }), port: free_port()?, token, namespace: "default".into() })
}

async fn serves(client: &Client, path: &str) -> bool {
    let Ok(request) = http::Request::get(path).body(Vec::new().into()) else { return false };
    let response = tokio::time::timeout(Duration::from_secs(5), client.send(request)).await;
    matches!(response, Ok(Ok(response)) if response.status().is_success())
}

async fn copy_member(from: &Path, to: &Path) -> Result<()> {
    programs::run(tokio::process::Command::new("cp").arg("-pR").arg(from.join("member")).arg(to)).await
}
