//! Two replicas of one operator. Who wrote when is judged from the API server's own order of events.

use std::{
    process::Command,
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use futures::{FutureExt, StreamExt};
use k8s_openapi::api::{coordination::v1::Lease, core::v1::ConfigMap};
use kube::{
    Api, ResourceExt,
    api::{ApiResource, DynamicObject, Patch, WatchEvent},
};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::Semaphore;
use trueup_test::{
    Fault, Launcher, Match, Object, Package, Process, ScratchDir, TestNamespace, TestOperator, eventually,
};

use crate::{
    confined,
    fixture::{PLANE, Script, Widget, config_map, operator, widget, widgets},
};

const SHORT: Duration = Duration::from_secs(3);
/// No test outlasts this, so whoever leads next was handed the Lease.
const LONG: Duration = Duration::from_hours(1);

/// Every value that one field has had in a namespace's objects of a kind, with its resourceVersion.
#[derive(Clone, Default)]
struct Timeline(Arc<Mutex<Vec<(u64, String)>>>);

impl Timeline {
    async fn of<K: Object>(ns: &TestNamespace, pointer: &'static str) -> Self {
        let api = Api::<DynamicObject>::default_namespaced_with(ns.client(), &ApiResource::erase::<K>(&()));
        let now = api.list(&Default::default()).await.unwrap().metadata.resource_version.unwrap();
        let (timeline, mut events) = (Self::default(), api.watch(&Default::default(), &now).await.unwrap().boxed());
        let states = timeline.0.clone();
        tokio::spawn(async move {
            while let Some(Ok(event)) = events.next().await {
                if let WatchEvent::Added(object) | WatchEvent::Modified(object) = event
                    && let Some(value) = object.data.pointer(pointer).and_then(Value::as_str)
                {
                    states.lock().push((version(&object), value.into()));
                }
            }
        });
        timeline
    }

    fn at(&self, version: u64) -> String {
        self.0.lock().iter().rfind(|(at, _)| *at <= version).map(|(_, value)| value.clone()).unwrap_or_default()
    }

    async fn reach(&self, version: u64) {
        eventually("the watch catches up", async || self.0.lock().last().is_some_and(|(at, _)| *at >= version)).await;
    }
}

fn version(object: &impl ResourceExt) -> u64 {
    object.resource_version().unwrap().parse().unwrap()
}

struct Replica {
    name: &'static str,
    operator: TestOperator,
    /// Each running pass holds a reference.
    passes: Arc<()>,
}

/// Replicas that sign one ConfigMap for as long as they lead.
struct Election {
    ns: TestNamespace,
    holders: Timeline,
    writers: Timeline,
}

impl Election {
    async fn new() -> Self {
        let ns = PLANE.namespace().await;
        ns.create(&config_map("signed", "")).await;
        ns.create(&widget("one", "")).await;
        let holders = Timeline::of::<Lease>(&ns, "/spec/holderIdentity").await;
        Self { holders, writers: Timeline::of::<ConfigMap>(&ns, "/data/writer").await, ns }
    }

    /// A pass makes so many writes, and ignores their errors.
    async fn join(&self, name: &'static str, lease: Duration, writes: usize) -> Replica {
        let passes = Arc::new(());
        let running: Weak<()> = Arc::downgrade(&passes);
        let script = Script::<Widget>::new(move |_, cx| {
            let running = running.upgrade();
            async move {
                let (_running, maps) = (running, Api::<ConfigMap>::default_namespaced(cx.client()?));
                for _ in 0..writes {
                    let signature = json!({"data": {"writer": name, "text": fastrand::u64(..).to_string()}});
                    _ = maps.patch("signed", &Default::default(), &Patch::Merge(signature)).await;
                    tokio::time::sleep(Duration::from_millis(100)).await;
                }
                cx.requeue_after(Duration::from_millis(1));
                Ok(())
            }
            .boxed()
        });
        let launcher =
            Launcher::custom(move |ns| confined(operator(widgets(script.clone())), ns).lease_duration(lease));
        Replica { name, operator: self.ns.run(launcher).await, passes }
    }

    /// Waits for a new write by one of these.
    async fn wait_for_write(&self, by: &[&Replica]) {
        let before = version(&self.ns.get::<ConfigMap>("signed").await);
        let is_theirs = |map: &ConfigMap| by.iter().any(|replica| json!(map)["data"]["writer"] == replica.name);
        self.ns.wait_until::<ConfigMap>("signed", |map| version(map) > before && is_theirs(map)).await;
    }

    async fn lease(&self) -> Lease {
        self.ns.list::<Lease>().await.remove(0)
    }

    async fn assert_only_holders_wrote(&self, replicas: [&Replica; 2]) {
        replicas.iter().for_each(|replica| replica.operator.kill());
        self.writers.reach(version(&self.ns.get::<ConfigMap>("signed").await)).await;
        let writes = self.writers.0.lock().clone();
        self.holders.reach(version(&self.lease().await)).await;
        for Replica { name, operator, .. } in replicas {
            let claims = operator.proxy().requests(Match::resource("leases"));
            let identities: Vec<_> = claims.iter().map(|claim| claim.json()["spec"]["holderIdentity"].take()).collect();
            for (version, _) in writes.iter().filter(|(_, writer)| writer == name) {
                let holder = self.holders.at(*version);
                assert!(!holder.is_empty() && identities.contains(&json!(holder)), "{name} wrote while {holder:?} led");
            }
        }
    }
}

#[tokio::test]
async fn a_leader_whose_lease_requests_stall_stops_in_time_and_a_killed_one_is_replaced() {
    let election = Election::new().await;
    let first = election.join("first", SHORT, usize::MAX).await;
    election.wait_for_write(&[&first]).await;
    let second = election.join("second", SHORT, usize::MAX).await;

    let stall = first.operator.proxy().always(Match::resource("leases"), Fault::HoldRequest);
    election.wait_for_write(&[&second]).await;
    eventually("the old leader's pass is dropped", async || Arc::strong_count(&first.passes) == 1).await;
    first.operator.wait_log("lost the Lease").await;
    assert!(!first.operator.handle().is_leader());

    stall.lift();
    second.operator.kill();
    election.wait_for_write(&[&first]).await;
    election.assert_only_holders_wrote([&first, &second]).await;
}

#[tokio::test]
async fn after_all_lease_requests_have_failed_for_longer_than_the_lease_one_replica_leads_again() {
    let election = Election::new().await;
    let replicas = [&election.join("first", SHORT, 1).await, &election.join("second", SHORT, 1).await];
    election.wait_for_write(&replicas).await;

    let proxies = replicas.map(|replica| replica.operator.proxy());
    for proxy in proxies {
        proxy.always(Match::resource("leases"), Fault::Status(500));
        proxy.cut_watches(Match::watch("leases"));
    }
    // A standby tries to write the Lease only once that has run out.
    for proxy in proxies {
        proxy.wait_for(Match::update("leases").when(|request| request.status == Some(500))).await;
    }
    let leaders = || replicas.iter().filter(|replica| replica.operator.handle().is_leader()).count();
    eventually("nobody leads", async || leaders() == 0).await;

    proxies.iter().for_each(|proxy| proxy.lift_faults());
    eventually("one replica leads", async || leaders() == 1).await;
    election.wait_for_write(&replicas).await;
    election.assert_only_holders_wrote(replicas).await;
}

#[tokio::test]
async fn a_graceful_stop_hands_over_to_a_standby_whose_cache_is_warm() {
    let election = Election::new().await;
    let first = election.join("first", LONG, 1).await;
    election.wait_for_write(&[&first]).await;
    let second = election.join("second", LONG, 1).await;
    second.operator.wait_log("standing by").await;
    assert!(second.operator.proxy().writes().is_empty() && !second.operator.handle().is_leader());
    let lists = || second.operator.proxy().requests(Match::list("widgets")).len();
    assert_eq!(lists(), 1);

    let stopping = Instant::now();
    first.operator.stop().await;
    eventually("the standby leads", async || second.operator.handle().is_leader()).await;
    println!("the hand-over took {:?}", stopping.elapsed());
    election.wait_for_write(&[&second]).await;
    assert_eq!(lists(), 1);
    election.assert_only_holders_wrote([&first, &second]).await;
}

#[tokio::test]
async fn the_lease_passes_to_and_is_kept_by_a_client_go_program() {
    let election = Election::new().await;
    let ours = election.join("first", LONG, 1).await;
    election.wait_for_write(&[&ours]).await;
    let (before, proxy, dir) = (election.lease().await, election.ns.proxy(), ScratchDir::new().unwrap());

    let kubernetes = election.ns.client().apiserver_version().await.unwrap().git_version;
    let kubernetes = kubernetes.trim_start_matches('v').split(['-', '+']).next().unwrap();
    let program = Package::new("kubernetes-server", kubernetes).program("kube-controller-manager").await.unwrap();
    let mut command = Command::new(program);
    command.arg("--kubeconfig").arg(proxy.kubeconfig()).args(["--secure-port=0", "--controllers=ttl"]);
    command.args(["--leader-elect-resource-namespace", election.ns.name()]);
    command.args(["--leader-elect-resource-name", &before.name_any(), "--leader-elect-retry-period=200ms"]);
    command.args(["--leader-elect-lease-duration=1h", "--leader-elect-renew-deadline=30m"]);
    let mut theirs = Process::spawn_logged(&mut command, dir.path().join("log")).unwrap();
    theirs.wait_until(async || proxy.requests(Match::get("leases")).len() >= 3).await.unwrap();
    assert_eq!(election.lease().await, before);

    ours.operator.stop().await;
    let transitions = |lease: &Lease| lease.spec.as_ref().unwrap().lease_transitions;
    election.ns.wait_until::<Lease>(&before.name_any(), |lease| transitions(lease) == Some(1)).await;
    let next = election.join("second", LONG, 1).await;
    next.operator.wait_log("standing by").await;
    assert_eq!(transitions(&election.lease().await), Some(1));
    election.assert_only_holders_wrote([&ours, &next]).await;
}

#[tokio::test]
async fn a_stop_lets_a_running_pass_finish_under_the_lease_and_a_restart_carries_on() {
    let ns = PLANE.namespace().await;
    let (begun, allowed) = (Arc::new(Semaphore::new(0)), Arc::new(Semaphore::new(0)));
    let signals = (begun.clone(), allowed.clone());
    let script = Script::<Widget>::new(move |widget, cx| {
        let (begun, allowed) = signals.clone();
        async move {
            begun.add_permits(1);
            let _allowed = allowed.acquire().await?;
            cx.update_status(|status| status.text.clone_from(&widget.spec.text));
            Ok(())
        }
        .boxed()
    });
    let launcher = Launcher::custom(move |ns| confined(operator(widgets(script.clone())), ns).lease_duration(LONG));
    let operator = ns.run(launcher).await;
    ns.create(&widget("slow", "finished")).await;
    eventually("the pass has begun", async || begun.available_permits() == 1).await;
    let holder = async || ns.list::<Lease>().await.remove(0).spec.unwrap().holder_identity.unwrap();

    tokio::join!(biased; operator.stop(), async {
        operator.proxy().quiet().await;
        assert_ne!(holder().await, "");
        allowed.add_permits(1);
    });
    assert_eq!(ns.get::<Widget>("slow").await.status.unwrap().text, "finished");
    assert_eq!(holder().await, "");

    ns.apply(&widget("slow", "changed while it was down")).await;
    operator.restart().await;
    assert_eq!(ns.wait_ready::<Widget>("slow").await.status.unwrap().text, "changed while it was down");
}
