//! A real, headless browser, driven by WebDriver: Chromium if the machine has it, or else Firefox from conda-forge.
//! Neither can look up a host name, so neither reaches beyond loopback.

use std::{
    env, fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    process::Command,
};

use base64::{Engine, prelude::BASE64_STANDARD};
use http::Request;
use serde_json::{Value, json};
use trueup_test::{Package, Process, ScratchDir, free_port};

use crate::web;

pub(crate) struct Browser {
    url: String,
    _driver: Process,
    _dir: ScratchDir,
}

fn on_path(program: &str) -> Option<PathBuf> {
    env::split_paths(&env::var_os("PATH")?).map(|dir| dir.join(program)).find(|file| file.is_file())
}

/// The command that starts its driver, and the capabilities to ask that for.
fn chromium(home: &Path) -> Option<(Command, Value)> {
    let browser = env::var_os("TRUEUP_CHROMIUM").map(PathBuf::from).or_else(|| on_path("chromium"))?;
    let quiet = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking \
        --disable-component-update --disable-sync --disable-dev-shm-usage";
    let mut flags: Vec<_> = quiet.split(' ').collect();
    flags.push("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1");
    // As root it does not start with its sandbox.
    flags.extend((fs::metadata(home).unwrap().uid() == 0).then_some("--no-sandbox"));
    let options = json!({"goog:chromeOptions": {"binary": browser, "args": flags}});
    Some((Command::new(on_path("chromedriver")?), options))
}

async fn firefox() -> (Command, Value) {
    let install = async |package, version, program| Package::new(package, version).program(program).await.unwrap();
    let browser = install("firefox", "157.0", "FirefoxApp/firefox").await;
    // The package expects these libraries of the system.
    let beside = [install("gtk3", "3.24.52", "gtk-launch").await, install("alsa-lib", "1.2.16.1", "aserver").await];
    let mut driver = Command::new(install("geckodriver", "0.37.1", "geckodriver").await);
    driver.env("LD_LIBRARY_PATH", env::join_paths(beside.map(|program| program.with_file_name("../lib"))).unwrap());
    let preferences = json!({"network.dns.disabled": true, "network.proxy.type": 0});
    (driver, json!({"moz:firefoxOptions": {"binary": browser, "args": ["-headless"], "prefs": preferences}}))
}

impl Browser {
    pub(crate) async fn start() -> Self {
        let dir = ScratchDir::new().unwrap();
        let (mut command, capabilities) = match chromium(dir.path()) {
            Some(chromium) => chromium,
            None => firefox().await,
        };
        let port = free_port().unwrap();
        command.arg(format!("--port={port}")).env("HOME", dir.path()).env("TMPDIR", dir.path());
        let mut driver = Process::spawn_logged(&mut command, dir.path().join("log")).unwrap();
        driver.wait_for_port(port).await.unwrap();

        let mut browser = Self { url: format!("http://127.0.0.1:{port}/session"), _driver: driver, _dir: dir };
        let session = browser.call("POST", "", json!({"capabilities": {"alwaysMatch": capabilities}})).await;
        browser.url += &format!("/{}", session["sessionId"].as_str().unwrap());
        browser.call("POST", "/window/rect", json!({"width": 1280, "height": 1000})).await;
        browser
    }

    async fn call(&self, method: &str, path: &str, body: Value) -> Value {
        let request = Request::builder().method(method).uri(format!("{}{path}", self.url));
        let body = if body.is_null() { String::new() } else { body.to_string() };
        let (status, answer) = web::send(request.header("content-type", "application/json").body(body).unwrap()).await;
        assert_eq!(status, 200, "{path}: {answer}");
        serde_json::from_str::<Value>(&answer).unwrap()["value"].take()
    }

    pub(crate) async fn open(&self, url: &str) {
        self.call("POST", "/url", json!({"url": url})).await;
    }

    pub(crate) async fn follow(&self, link: &str) {
        let found = self.call("POST", "/element", json!({"using": "link text", "value": link})).await;
        let element = found.as_object().unwrap().values().find_map(Value::as_str).unwrap();
        self.call("POST", &format!("/element/{element}/click"), json!({})).await;
    }

    /// The value of a JavaScript expression for each element `it` that a selector finds.
    pub(crate) async fn each(&self, selector: &str, expression: &str) -> Vec<Value> {
        let script = format!("return [...document.querySelectorAll(arguments[0])].map(it => {expression})");
        let values = self.call("POST", "/execute/sync", json!({"script": script, "args": [selector]})).await;
        serde_json::from_value(values).unwrap()
    }

    /// The text that a reader sees.
    pub(crate) async fn text(&self) -> String {
        self.each("body", "it.innerText").await[0].as_str().unwrap().into()
    }

    /// Leaves a picture in Cargo's folder for what tests make.
    pub(crate) async fn screenshot(&self, name: &str) {
        let png = BASE64_STANDARD.decode(self.call("GET", "/screenshot", Value::Null).await.as_str().unwrap());
        fs::write(Path::new(env!("CARGO_TARGET_TMPDIR")).join(name), png.unwrap()).unwrap();
    }
}
