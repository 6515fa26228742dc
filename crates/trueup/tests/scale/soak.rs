//! Ten minutes of seeded edits, deletions, faults and restarts over 500 primaries. The second half has no restarts, so
//! that one process's memory can be followed. `TRUEUP_SOAK_SECONDS` and `TRUEUP_SOAK_SEED` vary it.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube::{
    ResourceExt,
    api::{DeleteParams, Patch, PatchParams, PostParams},
};
use serde_json::json;
use trueup::{Context, Dependent, Operator, Result, object};
use trueup_test::{ControlPlane, Fault, Match, Proxy, ScratchDir, TestNamespace, eventually};

use crate::{
    fixture::{self, Script, Widget, config_map, text_of, widget, widgets},
    replica::Replica,
};

const PRIMARIES: usize = 500;
const THEMES: usize = 20;

/// The ConfigMaps that a Widget should have, by name.
fn wanted(widget: &Widget, theme: &str) -> Vec<(String, String)> {
    let (name, text) = (widget.name_any(), &widget.spec.text);
    let members = (0..widget.spec.count).map(|member| (format!("{name}-{member}"), text.clone()));
    [(format!("{name}-main"), format!("{text} {theme}"))].into_iter().chain(members).collect()
}

async fn clean_up(_: &Script, _: &Widget, _: &Context<Widget>) -> Result<()> {
    Ok(())
}

pub(crate) fn operator() -> Operator {
    let maps = Dependent::many("maps", |widget: &Widget, cx| {
        let theme = cx.require::<ConfigMap>(widget.spec.other.as_deref().unwrap_or_default())?;
        Ok(wanted(widget, text_of(&theme)).iter().map(|(name, text)| config_map(name, text)).collect::<Vec<_>>())
    });
    let password = Dependent::new("password", |widget: &Widget, _| -> Result<Secret> {
        object!({"metadata": {"name": widget.name_any()}, "stringData": {"password": fastrand::u64(..).to_string()}})
    });
    let controller = widgets(Script::idle()).reads::<ConfigMap>().cleanup(clean_up);
    fixture::operator(controller.dependent(maps.after(&password)).dependent(password.create_only()))
}

/// One change by a user. It may meet an object that is not there, which is as good as any other outcome.
async fn edit(ns: &TestNamespace, random: &mut fastrand::Rng) {
    let (widgets, maps, params) = (ns.api::<Widget>(), ns.api::<ConfigMap>(), &PatchParams::default());
    let (name, theme) = (format!("w{}", random.usize(..PRIMARIES)), format!("theme-{}", random.usize(..THEMES)));
    let (text, child) = (random.u32(..).to_string(), format!("{name}-{}", ["main", "0", "1"][random.usize(..3)]));
    let spec = json!({"spec": {"text": text, "count": random.u8(..4), "other": theme}});
    let data = Patch::Merge(json!({"data": {"text": text}}));
    match random.u8(..100) {
        0..45 => _ = widgets.patch(&name, params, &Patch::Merge(spec)).await,
        45..55 => _ = maps.patch(&child, params, &data).await,
        55..65 => _ = maps.delete(&child, &DeleteParams::default()).await,
        65..66 => _ = maps.patch(&theme, params, &data).await,
        66..70 => _ = widgets.delete(&name, &DeleteParams::default()).await,
        _ => _ = widgets.create(&PostParams::default(), &themed(&name, theme)).await,
    }
}

fn themed(name: &str, theme: String) -> Widget {
    let mut widget = widget(name, "new");
    widget.spec.other = Some(theme);
    widget
}

fn disturb(proxy: &Proxy, random: &mut fastrand::Rng) {
    let (watches, late) =
        (Match::watch(["widgets", "configmaps", "secrets"][random.usize(..3)]), Duration::from_secs(1));
    let faults =
        [Fault::DropRequest, Fault::DropResponse, Fault::DelayResponse(late), Fault::Status(429), Fault::Status(500)];
    proxy.lift_faults();
    match random.u8(..6) {
        0 => _ = proxy.cut_watches(watches),
        1 => _ = proxy.expire_watches(watches),
        2 => _ = proxy.lag_events(watches, late),
        3 => _ = proxy.hold_events(watches),
        _ => {
            _ = proxy.always(Match::writes().when(|request| request.id % 3 == 0), faults[random.usize(..faults.len())])
        }
    }
}

/// Only the members of a set ever stop being declared.
fn assert_no_wrong_deletion(proxy: &Proxy) {
    for request in proxy.requests(Match::all().when(|request| request.verb == "delete")) {
        let name = request.name.as_deref().unwrap();
        assert!(name.starts_with('w') && request.resource == "configmaps" && !name.ends_with("-main"), "{request}");
    }
    proxy.clear();
}

/// A password is made once in the life of its primary.
async fn assert_passwords_last(ns: &TestNamespace, passwords: &mut BTreeMap<String, String>) {
    for secret in ns.list::<Secret>().await {
        let password = format!("{:?} {:?}", secret.uid(), secret.data);
        assert_eq!(*passwords.entry(secret.owner_references()[0].uid.clone()).or_insert(password.clone()), password);
    }
}

async fn is_converged(ns: &TestNamespace) -> bool {
    let (widgets, mut maps) = (ns.list::<Widget>().await, ns.list::<ConfigMap>().await);
    maps.retain(|map| !map.name_any().starts_with("test-operator"));
    let (themes, children): (BTreeMap<_, _>, BTreeMap<_, _>) = maps
        .iter()
        .map(|map| (map.name_any(), text_of(map).to_owned()))
        .partition(|(name, _)| name.starts_with("theme-"));
    let is_ready = |widget: &Widget| {
        let status = widget.status.clone().unwrap_or_default();
        status.conditions.iter().any(|ready| ready.type_ == "Ready" && ready.status == "True")
            && Some(status.observed_generation) == widget.metadata.generation
    };
    let expected = widgets.iter().flat_map(|widget| wanted(widget, &themes[widget.spec.other.as_ref().unwrap()]));
    let names: BTreeSet<_> = widgets.iter().map(ResourceExt::name_any).collect();
    children == expected.collect()
        && widgets.iter().all(is_ready)
        && names == ns.names::<Secret>().await.into_iter().collect()
}

fn resident_kib(replica: &Replica) -> u64 {
    let size = std::process::Command::new("ps").args(["-o", "rss=", "-p", &replica.process.id().to_string()]).output();
    String::from_utf8(size.unwrap().stdout).unwrap().trim().parse().unwrap()
}

pub(crate) async fn run() {
    let setting = |name, default| std::env::var(name).map_or(default, |value| value.parse().unwrap());
    let length = Duration::from_secs(setting("TRUEUP_SOAK_SECONDS", 600));
    let random = &mut fastrand::Rng::with_seed(setting("TRUEUP_SOAK_SEED", 1));
    let plane = ControlPlane::builder().crd::<Widget>().start().await.unwrap();
    let (ns, dir) = (&plane.namespace().await, ScratchDir::new().unwrap());
    for theme in 0..THEMES {
        ns.create(&config_map(&format!("theme-{theme}"), "plain")).await;
    }
    for index in 0..PRIMARIES {
        ns.create(&themed(&format!("w{index}"), format!("theme-{}", index % THEMES))).await;
    }
    let start = async || Replica::start("soak", ns, dir.path(), &["--leader-elect=false", "--retry-longest=5s"]).await;
    let (mut replica, started, mut passwords, mut sizes) = (start().await, Instant::now(), BTreeMap::new(), Vec::new());
    let (mut pace, mut edits, mut restarts) = (tokio::time::interval(Duration::from_millis(50)), 0_u32, 0);
    while started.elapsed() < length {
        pace.tick().await;
        edit(ns, random).await;
        edits += 1;
        if edits.is_multiple_of(60) {
            disturb(&replica.proxy, random);
            assert_no_wrong_deletion(&replica.proxy);
        }
        if edits.is_multiple_of(200) {
            assert_passwords_last(ns, &mut passwords).await;
            if started.elapsed() > length / 2 {
                sizes.push(resident_kib(&replica));
            } else if random.bool() {
                replica.process.kill();
                assert_no_wrong_deletion(&replica.proxy);
                (replica, restarts) = (start().await, restarts + 1);
            }
        }
    }
    replica.proxy.lift_faults();
    eventually("every primary has exactly its children", async || is_converged(ns).await).await;
    assert_passwords_last(ns, &mut passwords).await;
    replica.proxy.quiet().await;
    assert_no_wrong_deletion(&replica.proxy);
    replica.proxy.assert_no_writes().await;
    println!("{edits} edits, {} faults, {restarts} restarts; resident KiB: {sizes:?}", edits / 60);
    assert!(sizes[sizes.len() - 1] < sizes[sizes.len() / 3] * 11 / 10, "memory grows");
}
