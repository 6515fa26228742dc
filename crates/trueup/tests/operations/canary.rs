//! A Secret's value appears in nothing that an operator says, whatever goes wrong with it. This program starts itself
//! as that operator, so that what is searched is a real process's whole output, its dependencies' included.

#[path = "../fixture/mod.rs"]
mod fixture;
mod web;

use std::{
    collections::BTreeMap,
    env,
    net::SocketAddr,
    process::{Command, ExitCode},
};

use base64::{Engine, prelude::BASE64_STANDARD};
use futures::FutureExt;
use k8s_openapi::api::core::v1::{ConfigMap, Event, Secret};
use kube::{
    Api, ResourceExt,
    api::{DynamicObject, ObjectMeta, PostParams},
};
use libtest_mimic::{Arguments, Trial};
use serde_json::{Value, json};
use trueup::{Context, Result, Watch, object};
use trueup_test::{ControlPlane, Process, ScratchDir, TestNamespace, eventually, eventually_some, free_port};

use crate::fixture::{Script, Widget, operator, widget, widgets};

const AS_OPERATOR: &str = "CANARY_OPERATOR";
/// Its length is a multiple of three, so that its base64 starts that of any longer value.
const CANARY: &str = "tweetytweety";

/// What a pass does with the value, and what it must say of that.
const FAILURES: [(&str, &str); 9] = [
    ("invalid", "data[no spaces]"),
    ("mistyped", "withheld"),
    ("denied", "withheld"),
    ("denied-raw", "withheld"),
    ("in-a-label", "metadata.labels"),
    ("undecodable", "cannot be decoded at data.password"),
    ("undecodable-raw", "expected u32"),
    ("parsed", "expected u32"),
    ("unwrapped", "panicked"),
];

/// Refuses, or warns of, a labelled Secret, and quotes its value.
const POLICY: &str = r#"
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: echo}
spec:
  matchConstraints:
    resourceRules: [{apiGroups: [""], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [secrets]}]
  validations: [{expression: "false", reason: Forbidden, messageExpression: "'\"it\" cannot ' + string(object.data.password)"}]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: warn}
spec: {policyName: echo, validationActions: [Warn], matchResources: {objectSelector: {matchLabels: {case: warned}}}}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: deny}
spec: {policyName: echo, validationActions: [Deny], matchResources: {objectSelector: {matchLabels: {case: denied}}}}
"#;

/// A type that the Secret does not fit.
#[derive(Clone, Debug, kube::Resource, serde::Deserialize)]
#[resource(inherit = Secret)]
struct Pins {
    metadata: ObjectMeta,
    data: BTreeMap<String, u32>,
}

fn secret(name: &str, key: &str, value: &str) -> Result<Secret> {
    object!({"metadata": {"name": name, "labels": {"case": name}}, "stringData": {key: value}})
}

async fn mishandle(widget: &Widget, cx: &Context<Widget>) -> Result<()> {
    let (name, source) = (widget.name_any(), cx.require::<Secret>("source")?);
    let value = String::from_utf8(source.data.as_ref().ok_or("it is empty")?["password"].0.clone())?;
    match &*widget.spec.text {
        "copied" | "warned" | "denied" => _ = cx.apply(secret(&name, "password", &value)?).await?,
        "invalid" => _ = cx.apply(secret(&name, "no spaces", &value)?).await?,
        "mistyped" => {
            let body = json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "immutable": value});
            cx.apply(serde_json::from_value::<DynamicObject>(body)?).await?;
        }
        "denied-raw" => {
            let denied = secret("denied", "password", &value)?;
            Api::default_namespaced(cx.client()?).create(&PostParams::default(), &denied).await?;
        }
        "in-a-label" => {
            let map: ConfigMap = object!({"metadata": {"name": name, "labels": {"password": format!("{value}!")}}})?;
            cx.apply(map).await?;
        }
        "undecodable" => _ = cx.require::<Pins>("source")?.data.len(),
        "undecodable-raw" => _ = Api::<Pins>::default_namespaced(cx.client()?).get("source").await?,
        "parsed" => _ = serde_json::from_value::<u32>(value.into())?,
        "unwrapped" => _ = serde_json::from_value::<u32>(value.into()).unwrap(),
        _ => {}
    }
    cx.prune();
    Ok(())
}

fn assert_clean(what: &str, text: &str) {
    let bytes = format!("{:?}", CANARY.as_bytes());
    for form in [CANARY, &BASE64_STANDARD.encode(CANARY), bytes.trim_matches(['[', ']'])] {
        let leaks: Vec<_> = text.lines().filter(|line| line.contains(form)).collect();
        assert!(leaks.is_empty(), "the value is in {what}:\n{}", leaks.join("\n"));
    }
}

fn command(ns: &TestNamespace) -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    command.env_clear().env(AS_OPERATOR, "1").arg("--kubeconfig").arg(ns.access().kubeconfig());
    command.args(["--watch-namespaces", ns.name(), "--leader-elect=false", "--retry-first=5m"]);
    command.args(["--log-level=trace,kube_client::client=trace", "--log-format=json"]);
    command
}

/// As `kubectl apply` leaves a Secret: with its values in plain text in an annotation.
async fn annotate(ns: &TestNamespace, name: &str) {
    let applied = json!({"stringData": {"password": CANARY}}).to_string();
    let annotations = json!({"kubectl.kubernetes.io/last-applied-configuration": applied});
    ns.patch::<Secret>(name, json!({"metadata": {"annotations": annotations}})).await;
}

async fn prepare() -> TestNamespace {
    let (mut options, mut policy) = (ControlPlane::builder().api_server_only().crd::<Widget>(), POLICY.to_owned());
    if env::var("TRUEUP_KUBERNETES_VERSION").is_ok_and(|version| version.contains("1.29.")) {
        options = options.api_server_flag("--feature-gates=ValidatingAdmissionPolicy=true");
        options = options.api_server_flag("--runtime-config=admissionregistration.k8s.io/v1beta1=true");
        policy = policy.replace("k8s.io/v1", "k8s.io/v1beta1");
    }
    let ns = options.start().await.unwrap().namespace().await;
    ns.apply_yaml(&policy).await;
    let (trial, denied) = (PostParams { dry_run: true, ..Default::default() }, secret("denied", "password", CANARY));
    let refusal = eventually_some("the policy is in force", async || {
        ns.api::<Secret>().create(&trial, denied.as_ref().unwrap()).await.err().map(|error| error.to_string())
    })
    .await;
    assert!(refusal.contains(CANARY) || refusal.contains(&BASE64_STANDARD.encode(CANARY)), "no echo in {refusal}");

    ns.create(&secret("source", "password", CANARY).unwrap()).await;
    annotate(&ns, "source").await;
    for case in FAILURES.map(|(case, _)| case).into_iter().chain(["copied", "warned"]) {
        ns.create(&widget(case, case)).await;
    }
    ns
}

async fn check_a_run(ns: &TestNamespace) {
    let (dir, mut command) = (ScratchDir::new().unwrap(), command(ns));
    let [probes, metrics, page] = ["health-probe", "metrics", "inspect"].map(|flag| {
        let address = SocketAddr::from(([127, 0, 0, 1], free_port().unwrap()));
        command.arg(format!("--{flag}-bind-address={address}"));
        address
    });
    let mut operator = Process::spawn_logged(&mut command, dir.path().join("log")).unwrap();
    operator.wait_for_port(page.port()).await.unwrap();
    ns.wait_ready::<Widget>("copied").await;
    ns.wait_ready::<Widget>("warned").await;
    for (case, said) in FAILURES {
        let why = ns.wait_condition::<Widget>(case, "Ready", "False").await;
        assert!(why.contains(said), "{case}: {why}");
        let primary = format!("?controller=widgets&name={}/{case}", ns.name());
        let is_shown = async || web::json(page, &format!("/primary.json{primary}")).await.to_string().contains(said);
        eventually("the failure is on the inspection page", is_shown).await;
        for path in ["/primary", "/primary.json"] {
            assert_clean(path, &web::get(page, &format!("{path}{primary}")).await.1);
        }
    }
    for (address, path) in [(probes, "/healthz"), (metrics, "/metrics"), (page, "/"), (page, "/index.json")] {
        let (status, body) = web::get(address, path).await;
        assert_eq!(status, 200);
        assert_clean(path, &body);
    }
    assert!(operator.terminate().await.unwrap().success());

    let log = operator.output();
    assert_clean("the log", &log);
    let lines: Vec<Value> = log.lines().map(|line| serde_json::from_str(line).expect(line)).collect();
    let is_a_dependencys = |line: &Value| line["target"].as_str().is_some_and(|target| !target.starts_with("trueup"));
    assert!(lines.iter().any(|line| line["level"] == "TRACE" && is_a_dependencys(line)));
    assert!(lines.iter().any(|line| line["location"].as_str().is_some_and(|at| at.contains("canary.rs"))));
    let events = json!(ns.list::<Event>().await).to_string();
    assert!(events.contains("cannot be decoded"), "{events}");
    assert_clean("an Event", &events);
    assert_clean("a status", &json!(ns.list::<Widget>().await).to_string());
}

async fn check_a_plan(ns: &TestNamespace) {
    ns.patch::<Secret>("source", json!({"stringData": {"password": format!("{CANARY}2")}})).await;
    ns.create(&widget("another", "copied")).await;
    ns.patch::<Widget>("copied", json!({"spec": {"text": "nothing"}})).await;
    annotate(ns, "copied").await;

    let output = command(ns).arg("plan").output().unwrap();
    let [plan, log] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert_eq!(output.status.code(), Some(2), "{plan}");
    assert!(plan.contains("1 to create, 1 to change, 0 to replace, 1 to delete."), "{plan}");
    assert_eq!(plan.matches("\nfailed: ").count(), FAILURES.len(), "{plan}");
    assert_clean("the plan", &plan);
    assert_clean("the plan's log", &log);
}

fn main() -> ExitCode {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    if env::var_os(AS_OPERATOR).is_some() {
        let controller = widgets(Script::new(|widget, cx| mishandle(widget, cx).boxed()));
        let controller = controller.reads_with(Watch::<Secret>::new().on_demand()).owns::<Secret>().owns::<ConfigMap>();
        return runtime.block_on(operator(controller).main());
    }
    let trial = Trial::test("a_secrets_value_appears_in_nothing_that_the_operator_says", move || {
        runtime.block_on(async {
            let ns = prepare().await;
            check_a_run(&ns).await;
            check_a_plan(&ns).await;
            Ok(())
        })
    });
    libtest_mimic::run(&Arguments::from_args(), vec![trial]).exit_code()
}
