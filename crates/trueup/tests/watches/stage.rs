//! What the stories share: a journal of passes, operators with a scope of their own, and ways to look at one.

use std::{
    collections::BTreeSet,
    io::{Read, Write},
    net::{SocketAddr, TcpStream},
    sync::Arc,
    time::Duration,
};

pub(crate) use futures::FutureExt;
use futures::StreamExt;
pub(crate) use k8s_openapi::api::core::v1::{ConfigMap, Namespace, Secret};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::{Api, api::ApiResource, core::GroupVersionKind};
pub(crate) use kube::{ResourceExt, api::DynamicObject};
use parking_lot::Mutex;
pub(crate) use serde_json::{Value, json};
pub(crate) use trueup::{Context, Controller, Dependent, Key, Kind, Operator, Query, Result, Scope, Watch, object};
use trueup_test::{ControlPlane, Launcher, Proxy, SharedControlPlane};
pub(crate) use trueup_test::{Fault, Match, TestNamespace, TestOperator, eventually, rule};

pub(crate) use crate::fixture::{PLANE, Script, Widget, config_map, operator, text_of, widget};

/// A second cluster, which allows few streams on a connection.
pub(crate) static EDGE: SharedControlPlane = SharedControlPlane::new(|| {
    ControlPlane::builder().api_server_only().api_server_flag("--http2-max-streams-per-connection=16")
});

/// What passes saw, in order.
#[derive(Clone, Default)]
pub(crate) struct Journal(Arc<Mutex<Vec<String>>>);

impl Journal {
    pub(crate) fn note(&self, entry: impl Into<String>) {
        self.0.lock().push(entry.into());
    }

    pub(crate) fn entries(&self) -> Vec<String> {
        self.0.lock().clone()
    }

    pub(crate) async fn wait_last(&self, entry: &str) {
        let is_last = async || self.0.lock().last().is_some_and(|last| last == entry);
        eventually(&format!("the last pass notes {entry:?}"), is_last).await;
    }

    pub(crate) async fn wait_any(&self, entry: &str) {
        eventually(&format!("a pass notes {entry:?}"), async || self.0.lock().iter().any(|noted| noted == entry)).await;
    }

    /// A global reconciler that notes what `look` returns.
    pub(crate) fn survey(
        &self,
        look: impl Fn(&Context<()>) -> Result<String> + Send + Sync + 'static,
    ) -> Controller<Script<()>> {
        let journal = self.clone();
        global(Script::sync(move |(), cx| look(cx).map(|seen| journal.note(seen))))
    }

    /// A global reconciler that notes the names of all Widgets in scope.
    pub(crate) fn inventory(&self) -> Controller<Script<()>> {
        self.survey(|cx| Ok(names(&cx.list(Query::<Widget>::all())?))).reads::<Widget>()
    }

    /// A controller of Widgets that notes the name of each.
    pub(crate) fn roll_call(&self) -> Controller<Script> {
        let journal = self.clone();
        widgets(Script::sync(move |widget: &Widget, _| {
            journal.note(widget.name_any());
            Ok(())
        }))
    }
}

/// Sorted, with spaces between.
pub(crate) fn names<K: ResourceExt>(objects: &[Arc<K>]) -> String {
    let mut names: Vec<_> = objects.iter().map(|object| object.name_any()).collect();
    names.sort();
    names.join(" ")
}

const RETRY: (Duration, Duration) = (Duration::from_millis(50), Duration::from_millis(300));

pub(crate) fn global(script: Script<()>) -> Controller<Script<()>> {
    Controller::singleton("global", script).backoff(RETRY.0, RETRY.1)
}

pub(crate) fn widgets(script: Script) -> Controller<Script> {
    crate::fixture::widgets(script).backoff(RETRY.0, RETRY.1)
}

/// A ConfigMap with the Widget's name and text.
pub(crate) fn copy() -> Dependent<Widget, ConfigMap> {
    Dependent::new("copy", |widget: &Widget, _| Ok(config_map(&widget.name_any(), &widget.spec.text)))
}

/// A controller of Widgets that keeps a [`copy`] of each.
pub(crate) fn copier() -> Controller<Script> {
    widgets(Script::idle()).dependent(copy())
}

/// An operator in this scope that serves probes and metrics, and elects no leader.
pub(crate) fn launcher(scope: Scope, build: impl Fn() -> Operator + Send + Sync + 'static) -> Launcher {
    Launcher::custom(move |namespace| {
        let operator = build().namespace(namespace).scope(scope.clone()).leader_election(false);
        operator.metrics_bind_address("127.0.0.1:0").health_probe_bind_address("127.0.0.1:0")
    })
}

/// Runs a [`launcher`] in the test's namespace alone.
pub(crate) async fn run(ns: &TestNamespace, build: impl Fn() -> Operator + Send + Sync + 'static) -> TestOperator {
    ns.run(launcher(Scope::own_namespace(), build)).await
}

/// The namespaces whose label `team` is the name of `home`.
pub(crate) fn team(home: &TestNamespace) -> Scope {
    Scope::labelled(format!("team={}", home.name()))
}

/// A new namespace in the [`team`] of `home`.
pub(crate) async fn member(home: &TestNamespace) -> TestNamespace {
    home.sibling(&[("team", home.name())]).await
}

pub(crate) fn only(namespaces: &[&TestNamespace]) -> Scope {
    Scope::namespaces(namespaces.iter().map(|ns| ns.name()))
}

pub(crate) async fn edit(ns: &TestNamespace, name: &str, spec: Value) {
    ns.patch::<Widget>(name, json!({"spec": spec})).await;
}

pub(crate) async fn wait_text(ns: &TestNamespace, name: &str, text: &str) {
    ns.wait_until::<ConfigMap>(name, |map| text_of(map) == text).await;
}

/// Runs `each` for every number below `count`, several at a time.
pub(crate) async fn times(count: usize, each: impl AsyncFn(usize)) {
    futures::stream::iter(0..count).for_each_concurrent(8, |number| each(number)).await;
}

pub(crate) fn open_watches(proxy: &Proxy, watches: &Match) -> usize {
    proxy.open_watches().iter().filter(|watch| watches.matches(watch)).count()
}

pub(crate) async fn wait_watches(operator: &TestOperator, watches: Match, count: usize) {
    let reached = async || open_watches(operator.proxy(), &watches) == count;
    eventually(&format!("{count} such watches are open"), reached).await;
}

/// Waits until a resource is watched in exactly these namespaces.
pub(crate) async fn wait_watched(operator: &TestOperator, resource: &str, namespaces: &[&TestNamespace]) {
    let expected: BTreeSet<_> = namespaces.iter().map(|ns| Some(ns.name().to_owned())).collect();
    eventually(&format!("{resource} are watched in {expected:?} alone"), async || {
        let watches = operator.proxy().open_watches().into_iter().filter(|watch| watch.resource == resource);
        watches.map(|watch| watch.namespace).collect::<BTreeSet<_>>() == expected
    })
    .await;
}

fn fetch(address: Option<SocketAddr>, path: &str) -> String {
    let (mut stream, mut answer) = (TcpStream::connect(address.unwrap()).unwrap(), String::new());
    write!(stream, "GET {path} HTTP/1.0\r\n\r\n").unwrap();
    stream.read_to_string(&mut answer).unwrap();
    answer.split_once("\r\n\r\n").unwrap().1.into()
}

/// The sum of a metric's series for one kind.
pub(crate) fn metric(operator: &TestOperator, name: &str, kind: &str) -> usize {
    let (text, label) = (fetch(operator.handle().metrics_address(), "/metrics"), format!("kind=\"{kind}\""));
    let series = text.lines().filter(|line| line.starts_with(&format!("{name}{{")) && line.contains(&label));
    series.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap() as usize).sum()
}

pub(crate) fn health(operator: &TestOperator) -> Value {
    serde_json::from_str(&fetch(operator.handle().health_probe_address(), "/healthz")).unwrap()
}

/// The kind `Monitor`, with any content and no compiled type, in an API group of one test's own.
#[derive(Clone)]
pub(crate) struct Monitors {
    pub(crate) group: String,
}

impl Monitors {
    pub(crate) fn of(ns: &TestNamespace) -> Self {
        Self { group: format!("{}.example.com", ns.name()) }
    }

    pub(crate) fn api_version(&self) -> String {
        format!("{}/v1", self.group)
    }

    pub(crate) fn kind(&self) -> Kind {
        Kind::named(&self.api_version(), "Monitor")
    }

    pub(crate) fn api(&self, ns: &TestNamespace) -> Api<DynamicObject> {
        let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(&self.group, "v1", "Monitor"));
        Api::default_namespaced_with(ns.client(), &resource)
    }

    pub(crate) async fn install(&self, ns: &TestNamespace) {
        let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
        let crd = json!({
            "metadata": {"name": format!("monitors.{}", self.group)},
            "spec": {
                "group": self.group, "scope": "Namespaced", "names": {"kind": "Monitor", "plural": "monitors"},
                "versions": [{"name": "v1", "served": true, "storage": true, "schema": schema}],
            },
        });
        ns.control_plane().install_crd(serde_json::from_value(crd).unwrap()).await.unwrap();
    }

    pub(crate) async fn uninstall(&self, ns: &TestNamespace) {
        let name = format!("monitors.{}", self.group);
        ns.delete::<CustomResourceDefinition>(&name).await;
        ns.wait_gone::<CustomResourceDefinition>(&name).await;
    }

    pub(crate) async fn apply(&self, ns: &TestNamespace, name: &str, text: &str) {
        let (version, spec) = (self.api_version(), json!({"text": text}));
        ns.apply_json(json!({"apiVersion": version, "kind": "Monitor", "metadata": {"name": name}, "spec": spec}))
            .await;
    }

    /// Waits until one has this text, or with `None` until it is gone.
    pub(crate) async fn wait_text(&self, ns: &TestNamespace, name: &str, text: Option<&str>) {
        eventually(&format!("the Monitor {name} has the text {text:?}"), async || {
            let found = self.api(ns).get_opt(name).await;
            found.is_ok_and(|found| found.as_ref().and_then(|found| found.data["spec"]["text"].as_str()) == text)
        })
        .await;
    }

    /// A Monitor with the Widget's name and text.
    pub(crate) fn dependent(watch: impl Into<Watch<DynamicObject>>) -> Dependent<Widget, DynamicObject> {
        let desired = |widget: &Widget, _: &Context<Widget>| object!({"metadata": {"name": widget.name_any()}, "spec": {"text": widget.spec.text}});
        Dependent::new("monitor", desired).watch(watch)
    }
}

/// Sends a request as the administrator, and returns the status code and the body as they came.
pub(crate) async fn raw(ns: &TestNamespace, method: &str, path: &str, content: &str, body: String) -> (u16, String) {
    let request = http::Request::builder().method(method).uri(path).header("content-type", content);
    let response = ns.client().send(request.body(body.into_bytes().into()).unwrap()).await.unwrap();
    let code = response.status().as_u16();
    (code, String::from_utf8(response.into_body().collect_bytes().await.unwrap().into()).unwrap())
}
