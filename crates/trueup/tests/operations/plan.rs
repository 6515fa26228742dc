//! `plan`: what it shows, and that it changes nothing.

use std::{collections::BTreeSet, sync::Arc};

use futures::FutureExt;
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube::Api;
use parking_lot::Mutex;
use serde_json::json;
use tokio::sync::Notify;
use trueup::{Dependent, External, ExternalRef, Failure, Operator, Plan, Result, object};
use trueup_test::{Match, TestNamespace};

use crate::{
    assert_contains, confined,
    fixture::{PLANE, Script, Widget, config_map, operator, widget, widgets},
};

/// A system outside Kubernetes that holds names.
#[derive(Clone, Default)]
struct Registry(Arc<Mutex<BTreeSet<String>>>);

impl External for Registry {
    type Desired = String;
    type Observed = ();

    fn identity(&self, name: &String) -> String {
        name.clone()
    }

    async fn create(&self, _: &ExternalRef, name: &String) -> Result<String> {
        self.0.lock().insert(name.clone());
        Ok(name.clone())
    }

    async fn observe(&self, id: &str) -> Result<Option<()>> {
        Ok(self.0.lock().contains(id).then_some(()))
    }

    fn matches(&self, _: &String, (): &()) -> bool {
        true
    }

    async fn update(&self, _: &str, _: &String, (): &()) -> Result<()> {
        Err("a name has nothing to update".into())
    }

    async fn delete(&self, id: &str) -> Result<()> {
        self.0.lock().remove(id);
        Ok(())
    }
}

/// Each release has a ConfigMap and an external resource of its own, and puts its name in what they all have.
fn release(name: &'static str, registry: &Registry) -> Operator {
    let login = move |_: &Widget, _: &_| -> Result<Secret> {
        object!({"metadata": {"name": "login"}, "stringData": {"password": name, "user": "admin"}})
    };
    let controller = widgets(Script::idle())
        .dependent(Dependent::new("common", move |_: &Widget, _| Ok(config_map("common", name))))
        .dependent(Dependent::new(name, move |_: &Widget, _| Ok(config_map(name, ""))).after("common"))
        .dependent(Dependent::new("login", move |widget, cx| login(widget, cx)))
        .dependent(Dependent::external("names", registry.clone(), move |_: &Widget, _| Ok([name.to_owned()])));
    operator(controller)
}

/// Also checks that it took no Lease, and that each write was a dry run.
async fn plan(ns: &TestNamespace, operator: Operator) -> Plan {
    let proxy = ns.proxy();
    let plan = confined(operator, ns.name()).config(proxy.config()).plan().await.unwrap();
    let forbidden = proxy.requests(Match::all().when(|request| request.is_write() || request.is_lease()));
    assert!(forbidden.is_empty(), "{forbidden:?}");
    plan
}

#[tokio::test]
async fn a_plan_shows_what_an_upgrade_then_does_and_changes_nothing() {
    let (ns, registry) = (PLANE.namespace().await, Registry::default());
    let version = |name| {
        let registry = registry.clone();
        move || release(name, &registry)
    };
    let lines = |lines: &[&str]| lines.iter().map(|line| line.replace("NS", ns.name())).collect::<Vec<_>>();
    let state = async || {
        json!([ns.list::<ConfigMap>().await, ns.list::<Secret>().await, ns.list::<Widget>().await, *registry.0.lock()])
    };
    ns.create(&widget("one", "")).await;
    let before = state().await;
    let install = plan(&ns, version("old")()).await;
    let created = ["create ConfigMap NS/common", "create ConfigMap NS/old", "create Secret NS/login"];
    assert_eq!(
        install.changes(),
        lines(&[&created[..], &["change Widget NS/one", "create external names old"]].concat())
    );
    assert_eq!(state().await, before);

    let running = ns.run(version("old")).await;
    ns.wait_ready::<Widget>("one").await;
    let before = state().await;
    assert_eq!(plan(&ns, version("old")()).await.to_string(), "No changes.\n");
    let upgrade = plan(&ns, version("new")()).await;
    let expected = [
        "change ConfigMap NS/common",
        "create ConfigMap NS/new",
        "delete ConfigMap NS/old",
        "change Secret NS/login",
        "create external names new",
        "delete external names old",
    ];
    let shown = upgrade.to_string();
    assert_eq!(upgrade.changes(), lines(&expected), "{shown}");
    assert_contains(&shown, &["-  text: old\n+  text: new\n", "2 to create, 2 to change, 0 to replace, 2 to delete."]);
    assert_contains(
        &shown.replace(['"', '\''], ""),
        &["-  password: *** (before)\n+  password: *** (after)\n   user: ***\n"],
    );
    assert_eq!(state().await, before);

    running.restart_as(version("new")).await;
    ns.wait_gone::<ConfigMap>("old").await;
    running.proxy().quiet().await;
    assert_eq!(json!(*registry.0.lock()), json!(["new"]));
    assert_eq!(plan(&ns, version("new")()).await.to_string(), "No changes.\n");
}

#[tokio::test]
async fn the_raw_client_makes_dry_runs_and_no_event_status_or_notice_of_deletion_goes_out() {
    let ns = PLANE.namespace().await;
    // The name of a subresource that has no dry run.
    let untouched = ns.create(&config_map("proxy", "")).await;
    ns.create(&widget("one", "")).await;
    ns.create(&widget("doomed", "")).await;
    let (admin, deleted, effects) = (ns.clone(), Arc::new(Notify::new()), Arc::new(Mutex::new(Vec::new())));
    let (heard, seen) = (effects.clone(), effects.clone());
    let script = Script::<Widget>::new(move |widget, cx| {
        let (admin, deleted, effects) = (admin.clone(), deleted.clone(), seen.clone());
        async move {
            if widget.metadata.name.as_deref() == Some("doomed") {
                admin.delete::<Widget>("doomed").await;
                deleted.notify_one();
                return Ok(());
            }
            deleted.notified().await;
            let maps = Api::<ConfigMap>::default_namespaced(cx.client()?);
            maps.create(&Default::default(), &config_map("made", "")).await?;
            maps.replace("proxy", &Default::default(), &config_map("proxy", "replaced")).await?;
            maps.delete("proxy", &Default::default()).await?;
            maps.delete_collection(&Default::default(), &Default::default()).await?;
            cx.event("Ran", "it ran");
            effects.lock().push(if cx.is_dry_run() { "dry run" } else { "real run" });
            Ok(())
        }
        .boxed()
    });
    let controller = widgets(script).on_deleted(move |_| {
        heard.lock().push("on_deleted");
        async {}
    });

    assert_eq!(plan(&ns, operator(controller)).await.to_string(), "No changes.\n");
    assert_eq!(*effects.lock(), ["dry run"]);
    assert_eq!(ns.list::<ConfigMap>().await, [untouched]);
    assert!(ns.get::<Widget>("one").await.status.is_none() && ns.events::<Widget>("one").await.is_empty());
}

#[tokio::test]
async fn a_plan_names_the_primaries_that_wait_are_paused_or_fail() {
    let ns = PLANE.namespace().await;
    for name in ["fails", "paused", "waits"] {
        ns.create(&widget(name, name)).await;
    }
    ns.patch::<Widget>("paused", json!({"metadata": {"annotations": {"trueup.dev/paused": "true"}}})).await;
    let script = Script::<Widget>::sync(|widget, _| match &*widget.spec.text {
        "waits" => Err(Failure::waiting("not yet")),
        _ => Err("it broke".into()),
    });

    let plan = plan(&ns, operator(widgets(script))).await;
    assert_eq!(plan.failures(), [format!("widgets {}/fails: it broke", ns.name())]);
    let waits = ["waiting: widgets NS/paused: the annotation trueup.dev/paused", "waiting: widgets NS/waits: not yet"];
    assert_contains(&plan.to_string().replace(ns.name(), "NS"), &[waits[0], waits[1], "The plan is incomplete"]);
}
