//! Three replicas share 3,000 primaries while one is killed, one is added and one is cut off, beside a replica that
//! knows nothing of shards.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, File},
    io::Write,
    path::Path,
    time::Duration,
};

use futures::{FutureExt, StreamExt};
use k8s_openapi::api::{
    coordination::v1::Lease,
    core::v1::{ConfigMap, Secret},
};
use kube::ResourceExt;
use serde_json::json;
use trueup::{Controller, Dependent, Operator};
use trueup_test::{ControlPlane, ScratchDir, TestNamespace, eventually};

use crate::{
    fixture::{self, Script, Widget, config_map, widget},
    replica::Replica,
};

const PRIMARIES: usize = 3000;
const SHARDS: usize = 12;
const LEASE: &str = "--lease-duration=7s";

fn append(file: &str, line: String) -> std::io::Result<()> {
    File::options().create(true).append(true).open(file)?.write_all(line.as_bytes())
}

/// Each pass signs the file of the present round. One primary in fifty is nearly always in a pass that holds a file
/// lock, so that a shard with two holders is noticed within a fraction of a second.
pub(crate) fn operator() -> Operator {
    let script = Script::new(|widget: &Widget, cx| {
        async move {
            let (name, round) = (widget.name_any(), cx.require::<Secret>("round")?.labels()["round"].clone());
            append(&round, format!("{} {name}\n", std::process::id()))?;
            if widget.spec.on {
                let lock = File::create(format!("{name}.lock"))?;
                if lock.try_lock().is_err() {
                    append("overlaps", format!("{name} in the round {round}\n"))?;
                }
                tokio::time::sleep(Duration::from_millis(400)).await;
                cx.requeue_after(Duration::from_millis(10));
            }
            Ok(())
        }
        .boxed()
    });
    let child = Dependent::new("child", |widget: &Widget, _| Ok(config_map(&widget.name_any(), &widget.spec.text)));
    fixture::operator(Controller::new("widgets", script).reads::<Secret>().dependent(child).concurrency(80))
}

async fn wait_for_even_shares(ns: &TestNamespace, replicas: usize) {
    eventually(&format!("{replicas} replicas hold even shares"), async || {
        let mut held = BTreeMap::<_, usize>::new();
        for lease in ns.list::<Lease>().await.into_iter().filter(|lease| lease.name_any().contains("-shard-")) {
            *held.entry(lease.spec.unwrap().holder_identity.unwrap()).or_default() += 1;
        }
        !held.contains_key("") && held.into_values().eq(vec![SHARDS / replicas; replicas])
    })
    .await;
}

async fn begin_round(ns: &TestNamespace, round: &str) {
    let metadata = json!({"name": "round", "labels": {"round": round}});
    ns.apply_json(json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata})).await;
}

/// Wakes every primary, waits until each has had a pass, and returns how many each process served.
async fn serve_all(ns: &TestNamespace, dir: &Path, round: &str) -> BTreeMap<u32, usize> {
    begin_round(ns, round).await;
    let mut served = BTreeMap::new();
    eventually(&format!("every primary is served in the round {round}"), async || {
        let text = fs::read_to_string(dir.join(round)).unwrap_or_default();
        let passes: BTreeSet<_> = text.lines().filter_map(|line| line.split_once(' ')).collect();
        served.clear();
        passes.iter().for_each(|(process, _)| *served.entry(process.parse().unwrap()).or_default() += 1);
        passes.iter().map(|(_, name)| name).collect::<BTreeSet<_>>().len() == PRIMARIES
    })
    .await;
    assert_eq!(fs::read_to_string(dir.join("overlaps")).unwrap_or_default(), "", "two replicas shared a primary");
    served
}

fn assert_served_by(served: &BTreeMap<u32, usize>, replicas: &[&Replica]) {
    let expected: BTreeSet<_> = replicas.iter().map(|replica| replica.process.id()).collect();
    assert_eq!(served.keys().copied().collect::<BTreeSet<_>>(), expected);
}

pub(crate) async fn run() {
    let plane = ControlPlane::builder().api_server_only().crd::<Widget>().start().await.unwrap();
    let (ns, scratch) = (&plane.namespace().await, ScratchDir::new().unwrap());
    let (dir, shards) = (scratch.path(), format!("--shards={SHARDS}"));
    let sharded = async || Replica::start("sharding", ns, dir, &[LEASE, &shards]).await;
    begin_round(ns, "created").await;
    let create = async |index: usize| {
        let mut widget = widget(&format!("widget-{index}"), "text");
        widget.spec.on = index.is_multiple_of(50);
        ns.create(&widget).await;
    };
    futures::stream::iter(0..PRIMARIES).for_each_concurrent(16, create).await;
    let (mut first, mut second, mut third) = (sharded().await, sharded().await, sharded().await);
    let unsharded = Replica::start("sharding", ns, dir, &[LEASE]).await;
    serve_all(ns, dir, "created").await;
    wait_for_even_shares(ns, 3).await;

    let served = serve_all(ns, dir, "three").await;
    assert_served_by(&served, &[&first, &second, &third]);
    assert_eq!(ns.names::<ConfigMap>().await.iter().filter(|name| name.starts_with("widget-")).count(), PRIMARIES);
    let whole = async || unsharded.metric("trueup_cache_objects").await > (2 * PRIMARIES) as f64;
    eventually("the standby's cache is whole", whole).await;
    let all_bytes = unsharded.metric("trueup_cache_bytes").await;
    for replica in [&first, &second, &third] {
        let (primaries, bytes) = (served[&replica.process.id()], replica.metric("trueup_cache_bytes").await);
        println!("a replica serves {primaries} of {PRIMARIES} primaries, and caches {bytes} of {all_bytes} bytes");
        assert!(primaries.abs_diff(PRIMARIES / 3) < PRIMARIES / 20 && bytes < all_bytes / 2.0);
        replica.proxy.clear();
    }

    first.process.kill();
    assert_served_by(&serve_all(ns, dir, "killed").await, &[&second, &third]);

    let mut added = sharded().await;
    wait_for_even_shares(ns, 3).await;
    assert_served_by(&serve_all(ns, dir, "added").await, &[&second, &third, &added]);

    // It goes on working until its own clock stops it.
    second.proxy.silence_connections();
    second.proxy.refuse_connections().await;
    assert_served_by(&serve_all(ns, dir, "cut-off").await, &[&third, &added]);

    second.process.kill();
    assert!(third.process.terminate().await.unwrap().success() && added.process.terminate().await.unwrap().success());
    assert_served_by(&serve_all(ns, dir, "unsharded").await, &[&unsharded]);
    for replica in [&first, &second, &third, &added, &unsharded] {
        assert_eq!(replica.proxy.writes().iter().map(ToString::to_string).collect::<Vec<_>>(), [""; 0]);
    }
}
