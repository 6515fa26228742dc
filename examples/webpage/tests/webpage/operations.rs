//! The operator as a program: its commands, flags, logs and exit codes.

use std::{
    env, fs,
    io::{Read, Write},
    net::TcpStream,
    path::Path,
    process::Command,
};

use k8s_openapi::api::{
    apps::v1::Deployment,
    core::v1::{ConfigMap, Service},
    networking::v1::Ingress,
};
use serde_json::{Value, json};
use trueup_test::{
    ControlPlane, Fault, Match, Package, Process, Proxy, ScratchDir, Signal, TestNamespace, eventually, free_port,
};
use webpage_operator::WebPage;

use crate::{PLANE, apply_page, wait_served};

/// The program, with none of this machine's settings.
fn program(arguments: &[&str]) -> Command {
    let mut command = Command::new(env::var_os("CARGO_BIN_EXE_webpage-operator").unwrap());
    command.env_clear().args(arguments);
    command
}

fn connected(kubeconfig: &Path, arguments: &[&str]) -> Command {
    let mut command = program(arguments);
    command.env("KUBECONFIG", kubeconfig);
    command
}

fn confined(ns: &TestNamespace, proxy: &Proxy, arguments: &[&str]) -> Command {
    let mut command = connected(&proxy.kubeconfig(), arguments);
    command.args(["--watch-namespaces", ns.name(), "--leader-elect=false"]);
    command
}

/// Checks the exit code, and returns standard output and standard error.
#[track_caller]
fn run(command: &mut Command, code: i32) -> [String; 2] {
    let output = command.output().unwrap();
    let printed = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert_eq!(output.status.code(), Some(code), "{command:?}:\n{}", printed.concat());
    printed
}

fn spawn(command: &mut Command) -> (Process, ScratchDir) {
    let dir = ScratchDir::new().unwrap();
    (Process::spawn_logged(command, dir.path().join("log")).unwrap(), dir)
}

/// Empty until something listens.
fn fetch(port: u16, path: &str) -> String {
    let mut answer = String::new();
    if let Ok(mut stream) = TcpStream::connect(("127.0.0.1", port)) {
        _ = write!(stream, "GET {path} HTTP/1.0\r\n\r\n").and_then(|()| stream.read_to_string(&mut answer));
    }
    answer
}

/// The lines of a JSON log that have been written whole.
fn records(operator: &Process) -> Vec<Value> {
    let log = operator.output();
    let lines = log.split_inclusive('\n').filter(|line| line.ends_with('\n'));
    lines.map(|line| serde_json::from_str(line).expect(line)).collect()
}

#[track_caller]
fn assert_contains(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in:\n{text}");
    }
}

#[tokio::test]
async fn kubectl_accepts_the_manifests_and_their_rights_suffice_to_run_plan_and_release() {
    // It watches the whole cluster, and starts without its CRD.
    let plane = ControlPlane::builder().start().await.unwrap();
    let (home, shop, dir) = (plane.namespace().await, plane.namespace().await, ScratchDir::new().unwrap());
    home.set_label("pod-security.kubernetes.io/warn", Some("restricted")).await;
    let kubectl = Package::kubectl().program("kubectl").await.unwrap();
    let apply = |printed: &mut Command, flags: &[&str]| {
        let file = dir.path().join("objects.yaml");
        fs::write(&file, &run(printed, 0)[0]).unwrap();
        let mut apply = Command::new(&kubectl);
        apply.env_clear().env("HOME", dir.path()).env("KUBECONFIG", plane.kubeconfig());
        run(apply.args(["apply", "--warnings-as-errors", "-f"]).arg(file).args(flags), 0)
    };
    let mut manifests = program(&["manifests", "--image", "example.com/pages:1", "--namespace", home.name()]);
    apply(manifests.arg("--lease-duration=1h").env("TRUEUP_CONCURRENCY", "4"), &["--server-side"]);
    assert_contains(&apply(&mut program(&["crds"]), &["--server-side"])[0], &["/webpages.example.com"]);
    // To YAML 1.1, which kubectl reads, this name is a boolean.
    let odd =
        apply(&mut program(&["manifests", "--image=1e3", "-n", "no", "--watch-namespaces=no"]), &["--dry-run=client"]);
    assert_contains(&odd[0], &["namespace/no created", "deployment.apps/webpage-operator created"]);

    let pod = json!(home.get::<Deployment>("webpage-operator").await)["spec"]["template"]["spec"].take();
    let container = &pod["containers"][0];
    assert_eq!(container["securityContext"]["readOnlyRootFilesystem"], true);
    let arguments: Vec<_> = container["args"].as_array().unwrap().iter().filter_map(Value::as_str).collect();
    let (addresses, arguments): (Vec<_>, Vec<_>) = arguments.iter().partition(|it| it.contains("-bind-address"));
    assert_eq!(addresses, ["--health-probe-bind-address=:8081", "--metrics-bind-address=:8080"]);
    assert_eq!(arguments[1..], ["--lease-duration=1h", "--concurrency=4"]);

    let account = home.identity(pod["serviceAccountName"].as_str().unwrap()).await;
    // Rights come into force in the order of their writing, so these empty grants wait for the manifests' own.
    account.grant([]).await;
    account.grant_cluster_wide([]).await;
    let proxy = account.proxy();
    let (kubeconfig, port) = (proxy.kubeconfig(), free_port().unwrap());
    let pod = |command: &str| connected(&kubeconfig, &[&[command], &arguments[..]].concat());
    let (mut operator, _log) = spawn(pod("run").arg(format!("--health-probe-bind-address=127.0.0.1:{port}")));
    for probe in ["startupProbe", "livenessProbe", "readinessProbe"] {
        let path = container[probe]["httpGet"]["path"].as_str().unwrap();
        operator.wait_until(async || fetch(port, path).starts_with("HTTP/1.0 200")).await.unwrap();
    }
    shop.apply_yaml(include_str!("../../samples/hello.yaml")).await;
    shop.wait_ready::<WebPage>("hello").await;
    shop.delete::<Service>("hello").await;
    shop.wait_for::<Service>("hello").await;
    shop.patch::<WebPage>("hello", json!({"spec": {"exposed": false, "html": "changed"}})).await;
    shop.wait_gone::<Ingress>("hello").await;
    assert_eq!(run(&mut pod("plan"), 0)[0], "No changes.\n");
    assert_contains(&run(&mut pod("release"), 2)[1], &["is held by", "stop the operator first"]);

    assert_eq!(operator.terminate().await.unwrap().code(), Some(0));
    assert_contains(&run(&mut pod("release"), 0)[0], &["no finalizer of this installation is left"]);
    let refused = proxy.requests(Match::all().when(|request| request.status == Some(403)));
    assert!(refused.is_empty(), "{refused:?}");
}

#[tokio::test]
async fn plan_exits_as_kubectl_diff_does() {
    let ns = PLANE.namespace().await;
    let proxy = ns.proxy();
    assert_eq!(run(&mut confined(&ns, &proxy, &["plan"]), 0)[0], "No changes.\n");

    apply_page(&ns, "shop", json!({"html": "open", "exposed": true})).await;
    let [plan, _] = run(&mut confined(&ns, &proxy, &["plan"]), 1);
    assert_contains(
        &plan,
        &[&format!("# create Ingress {}/shop\n", ns.name()), "+  index.html: open\n", "4 to create"],
    );

    apply_page(&ns, "no.service.may.have.dots", json!({"html": "open"})).await;
    assert_contains(&run(&mut confined(&ns, &proxy, &["plan"]), 2)[0], &["failed: pages", "metadata.name"]);
    let powerless = ns.identity("nobody").await.proxy();
    assert_contains(&run(&mut confined(&ns, &powerless, &["plan"]), 2)[1], &["error: forbidden to list"]);
    assert!(proxy.writes().is_empty() && ns.names::<ConfigMap>().await.is_empty());
}

#[tokio::test]
async fn no_cluster_a_bad_kubeconfig_and_a_bad_flag_each_name_the_cause_and_the_remedy() {
    let (ns, dir) = (PLANE.namespace().await, ScratchDir::new().unwrap());
    let proxy = ns.proxy();
    let (good, token) = (fs::read_to_string(proxy.kubeconfig()).unwrap(), proxy.access().token());
    let refusal = |kubeconfig: &str, arguments: &[&str]| {
        let file = dir.path().join("kubeconfig");
        fs::write(&file, kubeconfig).unwrap();
        let [_, refusal] =
            run(connected(&file, arguments).args(["--log-level=trace", "--watch-namespaces", ns.name()]), 2);
        assert!(!refusal.contains(token), "{refusal}");
        refusal
    };
    let (cause, remedy) = ("cannot load the kubeconfig", "name another with --kubeconfig");
    assert_contains(&refusal(&format!("users: [{{user: {{token: {token}"), &[]), &[cause, remedy]);
    assert_contains(&refusal(&good, &["--kubeconfig", "missing.yaml"]), &[cause, "missing.yaml", remedy]);
    assert_contains(&refusal(&good, &["--context", "elsewhere"]), &[cause, "elsewhere", remedy]);
    assert_contains(&refusal(&good.replace(token, "stale"), &[]), &["does not accept our credentials; renew them"]);
    assert_contains(&refusal(&good, &["--concurrency=0"]), &["--concurrency", "1..=4096"]);
    assert_contains(&refusal(&good, &["--retry-first=0s"]), &["--retry-first", "longer than zero"]);

    proxy.refuse_connections().await;
    let unreachable = format!("cannot reach the cluster at {}", proxy.access().url());
    assert_contains(&refusal(&good, &[]), &[&unreachable, "refused", "check that the cluster is up"]);
}

#[tokio::test]
async fn concurrency_comes_from_the_environment_unless_a_flag_is_given() {
    let ns = PLANE.namespace().await;
    for number in 0..5 {
        apply_page(&ns, &format!("page-{number}"), json!({"html": "", "replicas": 0})).await;
    }
    for (flags, passes) in [(&[][..], 2), (&["--concurrency=3"], 3)] {
        let (proxy, port) = (ns.proxy(), free_port().unwrap());
        let held = proxy.always(Match::patch("services"), Fault::HoldRequest);
        let mut command = confined(&ns, &proxy, flags);
        command.env("TRUEUP_CONCURRENCY", "2").env("TRUEUP_METRICS_BIND_ADDRESS", format!("127.0.0.1:{port}"));
        let (mut operator, _log) = spawn(&mut command);
        let queued = format!("workqueue_depth{{controller=\"pages\",name=\"pages\"}} {}\n", 5 - passes);
        operator.wait_until(async || held.hits() >= passes && fetch(port, "/metrics").contains(&queued)).await.unwrap();
        assert_eq!(held.hits(), passes);
    }
}

#[tokio::test]
async fn retries_follow_the_flags_and_a_json_warning_says_which_pass_failed_and_what_woke_it() {
    let ns = PLANE.namespace().await;
    let proxy = ns.proxy();
    proxy.always(Match::patch("services"), Fault::Status(500));
    apply_page(&ns, "shop", json!({"html": "", "replicas": 0})).await;
    let start = |variables: &[(&str, &str)], flags: &[&str]| {
        spawn(confined(&ns, &proxy, flags).args(["--log-format=json", "--log-level=warn"]).envs(variables.to_vec()))
    };

    // By default, the thirtieth attempt would come after more than an hour.
    let (mut operator, _log) = start(&[("TRUEUP_RETRY_FIRST", "1ms")], &["--retry-longest=2ms"]);
    eventually("it has made thirty attempts", async || records(&operator).iter().any(|it| it["attempt"] == 30)).await;
    let record = records(&operator).into_iter().find(|record| record["attempt"] == 30).unwrap();
    let pass =
        json!({"name": "pass", "controller": "pages", "primary": format!("{}/shop", ns.name()), "woken_by": "retry"});
    assert_eq!((&record["level"], &record["span"]), (&json!("WARN"), &pass));
    operator.kill();

    let (operator, _log) = start(&[("TRUEUP_RETRY_LONGEST", "1h")], &["--retry-first=1h"]);
    eventually("a pass has failed", async || !records(&operator).is_empty()).await;
    proxy.quiet().await;
    assert!(records(&operator).iter().all(|record| record["attempt"] == 1), "{}", operator.output());
}

#[tokio::test]
async fn a_text_log_says_what_woke_each_pass_and_an_interrupt_exits_with_zero() {
    let ns = PLANE.namespace().await;
    let proxy = ns.proxy();
    let (mut operator, _log) = spawn(confined(&ns, &proxy, &["--resync=1s"]).env("RUST_LOG", "trueup=debug"));
    apply_page(&ns, "shop", json!({"html": "", "theme": "sunny", "replicas": 0})).await;
    ns.wait_condition::<WebPage>("shop", "Ready", "False").await;
    ns.apply_yaml("{apiVersion: v1, kind: ConfigMap, metadata: {name: sunny}, data: {style.css: gold}}").await;
    wait_served(&ns, "shop", "style.css", "gold").await;

    let pass = format!("pass{{controller=\"pages\" primary={}/shop woken_by=", ns.name());
    for cause in [format!("read ConfigMap {}/sunny", ns.name()), "resync".into()] {
        let says_so = |line: &str| line.contains(&pass) && line.contains(&cause);
        eventually(&format!("a pass is woken by {cause}"), async || operator.output().lines().any(says_so)).await;
    }
    operator.signal(Signal::INT);
    assert_eq!(operator.wait().await.unwrap().code(), Some(0));
    assert!(!operator.output().contains('\u{1b}'), "a file has no colours");
}
