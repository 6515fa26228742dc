//! A real nginx that runs the gateway's configuration, and loopback backends for it.

use std::process::Command;

use k8s_openapi::api::core::v1::Service;
use serde_json::json;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
};
use trueup_test::{Package, Process, ScratchDir, TestNamespace, free_port};

use crate::{apply_service, config};

/// Makes a Service whose port, on loopback, answers with its name and the path that it was asked for.
pub(crate) async fn serve(ns: &TestNamespace, name: &'static str) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    apply_service(ns, name, listener.local_addr().unwrap().port()).await;
    tokio::spawn(async move {
        loop {
            let mut lines = BufReader::new(listener.accept().await.unwrap().0).lines();
            let request = lines.next_line().await.unwrap().unwrap();
            while lines.next_line().await.unwrap().is_some_and(|header| !header.is_empty()) {}
            let answer = format!("HTTP/1.0 200 OK\r\n\r\n{name} {}", request.split(' ').nth(1).unwrap());
            lines.get_mut().write_all(answer.as_bytes()).await.unwrap();
        }
    });
}

/// The body of a 200, or else the status code.
pub(crate) async fn get(port: u16, host: &str, path: &str) -> String {
    let (mut stream, mut answer) = (TcpStream::connect(("127.0.0.1", port)).await.unwrap(), String::new());
    stream.write_all(format!("GET {path} HTTP/1.0\r\nHost: {host}\r\n\r\n").as_bytes()).await.unwrap();
    stream.read_to_string(&mut answer).await.unwrap();
    match answer.split(' ').nth(1).unwrap() {
        "200" => answer.split_once("\r\n\r\n").unwrap().1.into(),
        status => status.into(),
    }
}

pub(crate) struct Nginx {
    pub(crate) port: u16,
    pub(crate) admin_port: u16,
    _process: Process,
    _dir: ScratchDir,
}

impl Nginx {
    /// Runs the configuration as it is now. There is no cluster network, so its addresses become loopback ones.
    pub(crate) async fn start(ns: &TestNamespace) -> Self {
        let (dir, port, admin_port) = (ScratchDir::new().unwrap(), free_port().unwrap(), free_port().unwrap());
        let folders = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"].map(|what| format!("{what}_temp_path .;"));
        let mut config = (config(ns).await)
            .replacen("http {", &format!("http {{ access_log off; {}", folders.concat()), 1)
            .replace("listen 80;", &format!("listen 127.0.0.1:{port};"))
            .replace("listen 8080;", &format!("listen 127.0.0.1:{admin_port};"));
        for service in ns.list::<Service>().await {
            let cluster_ip = json!(service)["spec"]["clusterIP"].as_str().unwrap().to_owned();
            config = config.replace(&format!("http://{cluster_ip}:"), "http://127.0.0.1:");
        }
        assert_eq!(config.matches("http://").count(), config.matches("http://127.0.0.1:").count(), "{config}");
        std::fs::write(dir.path().join("nginx.conf"), config).unwrap();

        let mut command = Command::new(Package::new("nginx", "1.29.7").program("nginx").await.unwrap());
        command.arg("-p").arg(dir.path()).args(["-c", "nginx.conf", "-e", "stderr"]);
        // Only root heeds `user`, whose default group not every system has.
        command.args(["-g", "daemon off; master_process off; pid nginx.pid; user root;"]);
        let mut process = Process::spawn_logged(&mut command, dir.path().join("log")).unwrap();
        process.wait_for_port(port).await.unwrap();
        process.wait_for_port(admin_port).await.unwrap();
        Self { port, admin_port, _process: process, _dir: dir }
    }

    /// Each request is a host, a path, and the Service that must get that very path, or else "404".
    pub(crate) async fn assert_routes(&self, requests: &[(&str, &str, &str)]) {
        for &(host, path, service) in requests {
            let expected = if service == "404" { service.into() } else { format!("{service} {path}") };
            assert_eq!(get(self.port, host, path).await, expected, "{host}{path}");
        }
    }
}
