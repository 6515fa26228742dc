//! One operator process, behind a proxy of its own.

use std::{path::Path, process::Command};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};
use trueup_test::{Process, Proxy, TestNamespace, free_port};

pub(crate) struct Replica {
    pub(crate) process: Process,
    pub(crate) proxy: Proxy,
    port: u16,
}

impl Replica {
    /// Starts it in `dir`, where it also logs.
    pub(crate) async fn start(role: &str, ns: &TestNamespace, dir: &Path, flags: &[&str]) -> Self {
        let (proxy, port) = (ns.proxy(), free_port().unwrap());
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.env(crate::ROLE, role).current_dir(dir).arg("--kubeconfig").arg(proxy.kubeconfig());
        command.args(["--watch-namespaces", ns.name(), "--metrics-bind-address", &format!("127.0.0.1:{port}")]);
        let mut process = Process::spawn_logged(command.args(flags), dir.join(format!("{port}.log"))).unwrap();
        process.wait_for_port(port).await.unwrap();
        Self { process, proxy, port }
    }

    /// The sum of a metric's series.
    pub(crate) async fn metric(&self, name: &str) -> f64 {
        let (mut stream, mut page) = (TcpStream::connect(("127.0.0.1", self.port)).await.unwrap(), String::new());
        stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").await.unwrap();
        stream.read_to_string(&mut page).await.unwrap();
        let series = page.lines().filter(|line| line.split(['{', ' ']).next() == Some(name));
        series.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
    }
}
