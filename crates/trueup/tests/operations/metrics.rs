//! `/metrics`: what it counts, and that Prometheus accepts it.

use std::{collections::BTreeSet, fs, net::SocketAddr, path::Path, process::Command, time::Duration};

use futures::FutureExt;
use k8s_openapi::api::core::v1::ConfigMap;
use serde_json::json;
use trueup::{
    Dependent, Failure, Operator,
    prometheus_client::metrics::{counter::Counter, family::Family},
};
use trueup_test::{Launcher, Package, Process, ScratchDir, eventually, eventually_some, free_port};

use crate::{
    assert_contains, confined,
    fixture::{PLANE, Script, Widget, config_map, operator, widget, widgets},
    web,
};

const AWKWARD: &str = "a \"quoted\"\nline\\";

type Visits = Family<Vec<(&'static str, String)>, Counter>;

fn measured(visits: Visits) -> Operator {
    let counted = visits.clone();
    let script = Script::<Widget>::new(move |widget, _| {
        counted.get_or_create(&vec![("path", AWKWARD.into())]).inc();
        async move {
            match &*widget.spec.text {
                "fail" => Err("it failed".into()),
                "give up" => Err(Failure::terminal("it is hopeless")),
                "panic" => panic!("on purpose"),
                "hang" => std::future::pending().await,
                _ => Ok(()),
            }
        }
        .boxed()
    });
    let parts = Dependent::many("parts", |widget: &Widget, _| {
        Ok((0..widget.spec.count).map(|number| config_map(&format!("unique-part-{number}"), "")))
    });
    let controller = widgets(script).dependent(parts).concurrency(3).backoff(Duration::from_hours(1), Duration::MAX);
    operator(controller).metrics_bind_address("127.0.0.1:0").metric("shop_visits", "Visits,\nby path", visits)
}

/// The sum of the series that start like this.
fn sum(metrics: &str, series: &str) -> f64 {
    let lines = metrics.lines().filter(|line| line.starts_with(series));
    lines.map(|line| line.rsplit_once(' ').unwrap().1.parse::<f64>().unwrap()).sum()
}

/// What `promtool check metrics` asks of names, beyond their parsing. conda-forge's Prometheus comes without it.
fn assert_conventional(metrics: &str) {
    let (mut families, mut series, mut family) = (BTreeSet::new(), BTreeSet::new(), ("", ""));
    for line in metrics.lines().filter(|line| !line.starts_with("# HELP ")) {
        if let Some(declared) = line.strip_prefix("# TYPE ") {
            let (name, kind) = declared.split_once(' ').unwrap();
            assert!(families.insert(name) && metrics.contains(&format!("# HELP {name} ")), "{line}");
            assert!(name.chars().all(|c| c.is_ascii_lowercase() || c == '_'), "{line}");
            assert_eq!(name.ends_with("_total"), kind == "counter", "{line}");
            assert!(!["_bucket", "_count", "_sum"].iter().any(|suffix| name.ends_with(suffix)), "{line}");
            family = (name, kind);
        } else {
            let suffixes = if family.1 == "histogram" { &["_bucket", "_count", "_sum"][..] } else { &[""] };
            let suffix = line.split(['{', ' ']).next().unwrap().strip_prefix(family.0);
            assert!(suffix.is_some_and(|suffix| suffixes.contains(&suffix)), "{line} is not of {family:?}");
            assert!(series.insert(line.rsplit_once(' ').unwrap().0), "{line} is there twice");
        }
    }
}

/// Prometheus stores nothing of a scrape in which any line is malformed.
async fn assert_prometheus_ingests(target: SocketAddr) {
    let (dir, address) = (ScratchDir::new().unwrap(), SocketAddr::from(([127, 0, 0, 1], free_port().unwrap())));
    let job = json!({"job_name": "operator", "scrape_interval": "2s", "static_configs": [{"targets": [target]}]});
    fs::write(dir.path().join("prometheus.yml"), json!({"scrape_configs": [job]}).to_string()).unwrap();
    let mut command = Command::new(Package::new("prometheus", "2.34.0").program("prometheus").await.unwrap());
    command.current_dir(dir.path()).arg(format!("--web.listen-address={address}"));
    let mut prometheus = Process::spawn_logged(&mut command, dir.path().join("log")).unwrap();
    prometheus.wait_for_port(address.port()).await.unwrap();

    let stored = eventually_some("Prometheus has stored a scrape", async || {
        web::json(address, "/api/v1/query?query=shop_visits_total").await["data"]["result"].get(0).cloned()
    })
    .await;
    assert_eq!(stored["metric"]["path"], AWKWARD);
}

#[tokio::test]
async fn metrics_count_what_happened_under_controller_runtimes_names_and_prometheus_accepts_them() {
    let ns = PLANE.namespace().await;
    let launcher = Launcher::custom(|ns| confined(measured(Visits::default()), ns).lease_duration(Duration::MAX));
    let operator = ns.run(launcher).await;
    // Winning the Lease wakes every primary, which would add to the counts of the others.
    ns.create(&widget("unique-0", "fine")).await;
    ns.wait_ready::<Widget>("unique-0").await;
    for (number, text) in (1..).zip(["fail", "give up", "panic", "hang"]) {
        ns.create(&widget(&format!("unique-{number}"), text)).await;
    }
    ns.patch::<Widget>("unique-0", json!({"spec": {"count": 3}})).await;
    ns.wait_ready::<Widget>("unique-0").await;
    ns.patch::<Widget>("unique-0", json!({"spec": {"count": 1}})).await;
    ns.wait_gone::<ConfigMap>("unique-part-2").await;

    let address = operator.handle().metrics_address().unwrap();
    let scrape = async || web::get(address, "/metrics").await.1;
    for (series, value) in [
        (r#"controller_runtime_reconcile_total{controller="widgets",result="error"}"#, 3.0),
        (r#"controller_runtime_reconcile_errors_total{controller="widgets"}"#, 3.0),
        (r#"controller_runtime_terminal_reconcile_errors_total{controller="widgets"}"#, 1.0),
        (r#"controller_runtime_reconcile_panics_total{controller="widgets"}"#, 1.0),
        (r#"controller_runtime_max_concurrent_reconciles{controller="widgets"}"#, 3.0),
        (r#"controller_runtime_active_workers{controller="widgets"}"#, 1.0),
        (r#"workqueue_retries_total{controller="widgets",name="widgets"}"#, 2.0),
        (r#"leader_election_master_status{name="test-operator-"#, 1.0),
        (r#"trueup_objects_pruned_total{controller="widgets"}"#, 2.0),
        (r#"trueup_cache_objects{group="example.com",kind="Widget"}"#, 5.0),
    ] {
        eventually(&format!("{series} is {value}"), async || sum(&scrape().await, series) == value).await;
    }
    let metrics = scrape().await;
    for series in [
        r#"controller_runtime_reconcile_total{controller="widgets",result="success"}"#,
        "controller_runtime_reconcile_time_seconds_count{",
        "workqueue_adds_total{",
        "workqueue_queue_duration_seconds_count{",
        "workqueue_work_duration_seconds_count{",
        "workqueue_unfinished_work_seconds{",
        "workqueue_longest_running_processor_seconds{",
        r#"rest_client_requests_total{code="200",host="127.0.0.1:"#,
        "trueup_writes_skipped_total{",
        "trueup_cache_bytes{",
        "trueup_watch_silence_seconds{",
        "shop_visits_total{",
    ]
    .into_iter()
    .chain(
        ["process_cpu_seconds_total ", "process_resident_memory_bytes "]
            .into_iter()
            .filter(|_| cfg!(target_os = "linux")),
    ) {
        assert!(sum(&metrics, series) > 0.0, "{series} is not above zero in:\n{metrics}");
    }
    assert_contains(&metrics, &[r#"workqueue_depth{controller="widgets",name="widgets"}"#]);
    assert!(!metrics.contains("unique") && !metrics.contains(ns.name()), "a label names an object:\n{metrics}");

    fs::write(Path::new(env!("CARGO_TARGET_TMPDIR")).join("metrics.txt"), &metrics).unwrap();
    assert_conventional(&metrics);
    assert_prometheus_ingests(address).await;
}

#[test]
fn a_metric_whose_name_is_malformed_or_taken_is_refused() {
    for name in ["", "9lives", "two words", "workqueue_depth", "shop_visits"] {
        let operator = measured(Visits::default()).namespace("shop").metric(name, "Help", Visits::default());
        assert_contains(&operator.manifests("image").unwrap_err().to_string(), &[&format!("metric name {name:?}")]);
    }
}
