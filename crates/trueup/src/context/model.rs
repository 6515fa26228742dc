//! Drives the store, read tracking and the queue together through seeded interleavings of events, answers to our own
//! writes, relists, scope changes and passes, against a simple model of what each primary should have read last.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use k8s_openapi::api::core::v1::ConfigMap;
use kube::ResourceExt;

use super::{Context, Input, Query, Watch, given::Stage};
use crate::{
    Key,
    cache::simulation::{Simulation, Truth},
    key::Name,
    schedule::{Finish, Reads, Why},
};

const NAMESPACES: [&str; 2] = ["a", "b"];
const NAMES: [&str; 3] = ["x", "y", "z"];
const PRIMARIES: [&str; 4] = ["by-name", "by-label", "by-index", "all"];

/// The names and versions that a primary read, or `None` if it could not.
type Read = Option<Vec<(String, u64)>>;

struct World {
    stage: Stage,
    input: Arc<Input>,
    cluster: Simulation,
    scope: Vec<&'static str>,
    memories: BTreeMap<Name, Reads>,
    running: BTreeMap<Name, Context<()>>,
    last_read: BTreeMap<Name, Read>,
}

fn watch() -> Watch<ConfigMap> {
    Watch::new().index("colour", |map: &ConfigMap| map.labels().get("colour").cloned())
}

impl World {
    fn new() -> Self {
        let stage = Stage::new().unwrap();
        let input = stage.inputs.at_run_time(&watch().declared).unwrap();
        let (memories, running, last_read) = Default::default();
        let mut world = Self {
            cluster: Simulation::new(&input.view.shelf),
            stage,
            input,
            scope: Vec::new(),
            memories,
            running,
            last_read,
        };
        world.set_scope(NAMESPACES.into());
        world.primaries().for_each(|primary| world.stage.inputs.schedule.wake(&primary, Why::Start.into()));
        world
    }

    fn primaries(&self) -> impl Iterator<Item = Name> + use<> {
        NAMESPACES.into_iter().flat_map(|namespace| PRIMARIES.map(|name| Name::new(namespace, name)))
    }

    fn set_scope(&mut self, scope: Vec<&'static str>) {
        self.stage.inputs.operator_scope.set(scope.iter().copied());
        self.input.view.settle_offline();
        self.scope = scope;
    }

    /// Starts a pass, which reads at once and ends some steps later.
    fn start_pass(&mut self) -> bool {
        let Some(turn) = self.stage.inputs.schedule.try_next() else { return false };
        let pass = self.stage.pass(turn.name.clone(), self.memories.remove(&turn.name).unwrap_or_default());
        let cx = Context::new(Arc::new(pass), Arc::new(()));
        cx.reads(watch()).unwrap();
        let read = match turn.name.name() {
            "by-name" => cx.get(Key::<ConfigMap>::new("x").in_namespace(turn.name.namespace())).map(Vec::from_iter),
            "by-label" => cx.list(Query::all().local().label("colour", "red")),
            "by-index" => cx.list(Query::all().index("colour", "red")),
            _ => cx.list(Query::all()),
        };
        let describe = |map: &Arc<ConfigMap>| {
            (map.namespace().unwrap() + "/" + &map.name_any(), map.resource_version().unwrap().parse().unwrap())
        };
        self.last_read.insert(turn.name.clone(), read.ok().map(|maps| maps.iter().map(describe).collect()));
        assert!(self.running.insert(turn.name, cx).is_none(), "two passes for one primary");
        true
    }

    fn end_pass(&mut self, random: &mut fastrand::Rng) -> bool {
        let Some(name) = random.choice(self.running.keys()).cloned() else { return false };
        let cx = self.running.remove(&name).unwrap();
        let mut reads = std::mem::take(&mut cx.pass.notes.lock().reads);
        reads.end(cx.check_reads().is_ok(), false);
        self.memories.insert(name.clone(), reads);
        self.stage.inputs.schedule.finish(&name, Finish::default());
        true
    }

    async fn settle(&mut self, random: &mut fastrand::Rng) {
        while self.cluster.is_behind() {
            self.cluster.advance();
            self.cluster.answer(random);
        }
        for _ in 0..2 {
            while self.end_pass(random) || self.start_pass() {}
            tokio::time::advance(Duration::from_secs(3)).await;
        }
    }

    fn check_reads(&self) {
        for primary in self.primaries() {
            let local = |object: &Truth| object.name.namespace() == primary.namespace();
            let wanted = |object: &&Truth| match primary.name() {
                "by-name" => local(object) && object.name.name() == "x",
                "by-label" => local(object) && object.colour == "red",
                "by-index" => object.colour == "red",
                _ => true,
            };
            let in_scope = self.cluster.objects.values().filter(|object| self.scope.contains(&object.name.namespace()));
            let expected: Vec<_> =
                in_scope.filter(wanted).map(|object| (object.name.as_str().to_owned(), object.version)).collect();
            // A read in a namespace that left the scope may fail, but nothing of that namespace may linger in it.
            let may_fail =
                matches!(primary.name(), "by-name" | "by-label") && !self.scope.contains(&primary.namespace());
            let read = self.last_read[&primary].clone().or_else(|| may_fail.then(Vec::new));
            assert_eq!(read, Some(expected), "{primary} missed a wake-up");
        }
    }
}

async fn one_history(seed: u64) {
    let (mut world, random) = (World::new(), &mut fastrand::Rng::with_seed(seed));
    for _ in 0..300 {
        let name = Name::new(NAMESPACES[random.usize(..2)], NAMES[random.usize(..3)]);
        match random.u8(..100) {
            0..25 => world.cluster.write(&name, [None, Some("red"), Some("blue")][random.usize(..3)], random.bool()),
            25..52 => world.cluster.advance(),
            52..64 => world.cluster.answer(random),
            64..66 => world.cluster.relist(),
            66..68 => world.set_scope(NAMESPACES.into_iter().filter(|_| random.u8(..4) > 0).collect()),
            68..80 => _ = world.start_pass(),
            80..92 => _ = world.end_pass(random),
            92..97 => tokio::time::advance(Duration::from_millis(150)).await,
            _ => {
                world.settle(random).await;
                world.check_reads();
            }
        }
        world.cluster.check_own_writes();
    }
    for name in world.cluster.objects.clone().keys() {
        world.cluster.write(name, None, random.bool());
    }
    world.settle(random).await;
    world.check_reads();
    world.memories.clear();
    tokio::time::advance(Duration::from_hours(1)).await;
    let schedule = &world.stage.inputs.schedule;
    assert!(
        world.cluster.holds_nothing() && !schedule.has_readers() && schedule.load() == (0, 0, 0),
        "something was left in memory"
    );
}

#[tokio::test(start_paused = true)]
async fn no_wake_up_is_lost_no_read_goes_back_and_nothing_is_left_behind() {
    let histories = std::env::var("TRUEUP_HISTORIES").map_or(200, |count| count.parse().unwrap());
    for seed in 0..histories {
        // Shown only if the test fails.
        println!("seed {seed}");
        one_history(seed).await;
    }
}
