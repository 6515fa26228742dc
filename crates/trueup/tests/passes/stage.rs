//! What the stories share: a journal of what passes saw, a latch that holds them, and short ways to make controllers.

use std::{fmt::Display, sync::Arc, time::Duration};

pub(crate) use futures::FutureExt;
use futures::{StreamExt, future::BoxFuture};
pub(crate) use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
pub(crate) use kube::ResourceExt;
use parking_lot::Mutex;
use serde_json::Value;
pub(crate) use serde_json::json;
use tokio::sync::watch;
use trueup::Reconciler;
pub(crate) use trueup::{Context, Controller, Failure, Query, Result, Watch};
use trueup_test::Object;
pub(crate) use trueup_test::{Fault, Match, TestNamespace, TestOperator, eventually};

pub(crate) use crate::fixture::{PLANE, Script, Widget, config_map, operator, text_of, widget, widgets};

/// A delay that no test outlasts.
pub(crate) const NEVER: Duration = Duration::from_hours(1);
pub(crate) const SOON: Duration = Duration::from_millis(10);

/// Lets scripts capture a value by copy.
pub(crate) fn leak<T>(value: T) -> &'static T {
    Box::leak(Box::new(value))
}

/// What the user's code has seen, a line at a time.
#[derive(Clone, Copy)]
pub(crate) struct Journal(&'static Mutex<Vec<String>>);

impl Journal {
    pub(crate) fn new() -> Self {
        Self(leak(Mutex::default()))
    }

    pub(crate) fn note(self, who: &impl ResourceExt, what: impl Display) {
        let line = format!("{} {what}", who.name_any());
        eprintln!("journal: {line}");
        self.0.lock().push(line);
    }

    pub(crate) fn lines(self) -> Vec<String> {
        self.0.lock().clone()
    }

    pub(crate) fn count(self, line: &str) -> usize {
        self.0.lock().iter().filter(|noted| *noted == line).count()
    }

    pub(crate) fn take(self) -> Vec<String> {
        std::mem::take(&mut self.0.lock())
    }

    pub(crate) async fn wait(self, line: &str) {
        eventually(&format!("the journal says {line:?}"), async || self.count(line) > 0).await;
    }

    /// Waits for these lines, asserts that no others come, and starts a fresh page.
    pub(crate) async fn expect(self, operator: &TestOperator, lines: &[&str]) {
        let complete =
            || lines.iter().all(|line| self.count(line) >= lines.iter().filter(|same| *same == line).count());
        eventually(&format!("the journal says {lines:?}"), async || complete()).await;
        settle(operator).await;
        assert_same(self.take(), lines);
    }
}

/// Holds up the user's code while it is shut.
#[derive(Clone, Copy)]
pub(crate) struct Latch(&'static watch::Sender<bool>);

impl Latch {
    pub(crate) fn new_shut() -> Self {
        Self(leak(watch::Sender::new(false)))
    }

    pub(crate) fn open(self) {
        self.0.send_replace(true);
    }

    pub(crate) fn shut(self) {
        self.0.send_replace(false);
    }

    pub(crate) fn is_open(self) -> bool {
        *self.0.borrow()
    }

    pub(crate) async fn pass(self) {
        self.0.subscribe().wait_for(|open| *open).await.unwrap();
    }
}

pub(crate) async fn stage() -> (TestNamespace, Journal) {
    (PLANE.namespace().await, Journal::new())
}

/// A controller of Widgets whose reconciler awaits nothing.
pub(crate) fn reading(
    step: impl Fn(&Widget, &Context<Widget>) -> Result<()> + Send + Sync + 'static,
) -> Controller<Script> {
    widgets(Script::sync(step))
}

pub(crate) fn writing(
    step: impl for<'a> Fn(&'a Widget, &'a Context<Widget>) -> BoxFuture<'a, Result<()>> + Send + Sync + 'static,
) -> Controller<Script> {
    widgets(Script::new(step))
}

/// Notes `what` for each pass.
pub(crate) fn noting<P: ResourceExt>(journal: Journal, what: &'static str) -> Script<P> {
    Script::sync(move |primary, _| {
        journal.note(primary, what);
        Ok(())
    })
}

/// A reconciler with a script for cleanup too.
pub(crate) struct Tidy<P = Widget> {
    pub(crate) reconcile: Script<P>,
    pub(crate) cleanup: Script<P>,
}

impl<P: Send + Sync + 'static> Reconciler for Tidy<P> {
    type Primary = P;

    async fn reconcile(&self, primary: &P, cx: &Context<P>) -> Result<()> {
        self.reconcile.reconcile(primary, cx).await
    }
}

impl<P: Send + Sync + 'static> Tidy<P> {
    pub(crate) async fn cleanup(&self, primary: &P, cx: &Context<P>) -> Result<()> {
        self.cleanup.reconcile(primary, cx).await
    }
}

pub(crate) async fn run<R: Reconciler>(
    ns: &TestNamespace,
    controller: impl Fn() -> Controller<R> + Send + Sync + 'static,
) -> TestOperator {
    ns.run(move || operator(controller())).await
}

/// Gives a pass that should not come the time to, which is longer than wake-ups from lists are paced.
pub(crate) async fn settle(operator: &TestOperator) {
    operator.proxy().quiet_for(Duration::from_millis(200)).await;
}

/// Waits for these writes, asserts that there are no others but the ledger's, and clears the record.
pub(crate) async fn expect_writes(operator: &TestOperator, expected: &[&str]) {
    let made = || {
        let writes = operator.proxy().writes().into_iter().map(|write| write.to_string());
        writes.filter(|write| !write.contains("configmaps test-operator-")).collect::<Vec<_>>()
    };
    eventually(&format!("the operator has sent {expected:?}"), async || made().len() >= expected.len()).await;
    settle(operator).await;
    assert_same(made(), expected);
    operator.proxy().clear();
}

#[track_caller]
fn assert_same(mut found: Vec<String>, expected: &[&str]) {
    let mut expected = expected.to_vec();
    found.sort();
    expected.sort_unstable();
    assert_eq!(found, expected);
}

pub(crate) async fn create_all<K: Object>(ns: &TestNamespace, objects: impl IntoIterator<Item = K>) {
    futures::stream::iter(objects).for_each_concurrent(32, |object| async move { _ = ns.create(&object).await }).await;
}

pub(crate) async fn edit(ns: &TestNamespace, name: &str, spec: Value) {
    ns.patch::<Widget>(name, json!({"spec": spec})).await;
}

pub(crate) async fn set_text(ns: &TestNamespace, map: &str, text: &str) {
    ns.patch::<ConfigMap>(map, json!({"data": {"text": text}})).await;
}

pub(crate) async fn annotate(ns: &TestNamespace, name: &str, key: &str, value: Option<&str>) {
    ns.patch::<Widget>(name, json!({"metadata": {"annotations": {key: value}}})).await;
}

pub(crate) fn labelled<K: ResourceExt>(mut object: K, key: &str, value: &str) -> K {
    object.labels_mut().insert(key.into(), value.into());
    object
}

pub(crate) fn secret(name: &str, kind: &str, text: &str) -> Secret {
    serde_json::from_value(json!({"metadata": {"name": name}, "type": kind, "stringData": {"text": text}})).unwrap()
}

pub(crate) fn text_or_nothing(map: Option<Arc<ConfigMap>>) -> String {
    map.as_deref().map_or("nothing", text_of).into()
}

pub(crate) fn names<K: ResourceExt>(objects: &[Arc<K>]) -> String {
    format!("[{}]", objects.iter().map(|object| object.name_any()).collect::<Vec<_>>().join(" "))
}

pub(crate) fn condition(widget: &Widget, kind: &str) -> Option<Condition> {
    widget.status.as_ref()?.conditions.iter().find(|condition| condition.type_ == kind).cloned()
}

/// Waits until a Widget is not ready for this reason, and returns the message.
pub(crate) async fn unready(ns: &TestNamespace, name: &str, reason: &str) -> String {
    let message = |widget: &Widget| {
        let ready = condition(widget, "Ready")?;
        (ready.observed_generation == widget.metadata.generation && ready.status == "False" && ready.reason == reason)
            .then_some(ready.message)
    };
    message(&ns.wait_until(name, |widget| message(widget).is_some()).await).unwrap()
}
