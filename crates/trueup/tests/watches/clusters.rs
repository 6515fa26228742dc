//! A second cluster: read, watched and written as the first, and no burden on others while it is away.

use trueup_test::Proxy;

use crate::stage::*;

/// A namespace in each cluster, and the proxy in front of the second.
struct Pair {
    home: TestNamespace,
    edge: TestNamespace,
    link: Proxy,
}

impl Pair {
    async fn new() -> Self {
        let (home, edge) = (PLANE.namespace().await, EDGE.namespace().await);
        Self { link: edge.proxy(), home, edge }
    }

    /// An operator whose controller is wired from the name of the namespace in the second cluster.
    fn version(&self, wire: fn(&str) -> Controller<Script>) -> trueup_test::Launcher {
        let config = self.link.config();
        launcher(Scope::own_namespace(), move || {
            operator(wire(&config.default_namespace)).cluster("edge", std::future::ready(Ok(config.clone())))
        })
    }
}

fn remote() -> Kind<ConfigMap> {
    Kind::new().in_cluster("edge")
}

fn remote_in(namespace: &str) -> Watch<ConfigMap> {
    Watch::from(remote()).scope(Scope::namespaces([namespace]))
}

/// Keeps a copy at home, and `count` copies in the second cluster.
fn mirror(namespace: &str) -> Controller<Script> {
    let there = namespace.to_owned();
    let copies = move |widget: &Widget, _: &Context<Widget>| {
        let copy = |number| {
            let mut copy = config_map(&format!("{}-{number}", widget.name_any()), &widget.spec.text);
            copy.metadata.namespace = Some(there.clone());
            copy
        };
        Ok((0..widget.spec.count).map(copy).collect::<Vec<_>>())
    };
    copier().dependent(Dependent::many("copies", copies).watch(remote_in(namespace)))
}

#[tokio::test]
async fn an_object_in_another_cluster_is_read_and_wakes_the_primary() {
    let pair = Pair::new().await;
    let Pair { home, edge, .. } = &pair;
    let version = pair.version(|namespace| {
        let there = namespace.to_owned();
        let copy = Dependent::new("copy", move |_: &Widget, cx| {
            Ok(config_map("copy", text_of(&*cx.require(remote().key("origin").in_namespace(&there))?)))
        });
        widgets(Script::idle()).reads_with(remote_in(namespace)).dependent(copy)
    });
    let _operator = home.run(version).await;
    home.create(&widget("w", "")).await;
    let message = home.wait_condition::<Widget>("w", "Ready", "False").await;
    assert!(message.contains(&format!("ConfigMap@edge {}/origin does not exist", edge.name())), "{message}");

    for text in ["one", "two"] {
        edge.apply(&config_map("origin", text)).await;
        wait_text(home, "copy", text).await;
    }
}

#[tokio::test]
async fn objects_in_another_cluster_are_repaired_pruned_and_torn_down_and_strangers_left_alone() {
    let pair = Pair::new().await;
    let Pair { home, edge, link } = &pair;
    let operator = home.run(pair.version(mirror)).await;
    let converge = async |name, count: i32| {
        edit(home, name, json!({"count": count})).await;
        home.wait_ready::<Widget>(name).await;
    };
    for name in ["a", "b"] {
        home.create(&widget(name, "one")).await;
        converge(name, 2).await;
    }
    assert_eq!(edge.get::<ConfigMap>("a-0").await.owner_references(), [], "that cluster's collector would remove it");
    edge.apply(&config_map("a-0", "tampered")).await;
    wait_text(edge, "a-0", "one").await;

    edge.create(&config_map("a-2", "a stranger's")).await;
    edit(home, "a", json!({"count": 3})).await;
    assert!(home.wait_condition::<Widget>("a", "Ready", "False").await.contains("left untouched"));
    converge("a", 1).await;
    assert_eq!(edge.names::<ConfigMap>().await, ["a-0", "a-2", "b-0", "b-1"]);

    link.clear();
    operator.restart().await;
    link.wait_for(Match::watch("configmaps")).await;
    link.assert_no_writes().await;
    home.delete::<Widget>("b").await;
    home.wait_gone::<Widget>("b").await;
    assert_eq!(edge.names::<ConfigMap>().await, ["a-0", "a-2"]);

    operator.restart_as(pair.version(|_| copier())).await;
    edge.wait_gone::<ConfigMap>("a-0").await;
    home.wait_until::<Widget>("a", |widget| widget.finalizers().is_empty()).await;
    assert_eq!(text_of(&edge.get("a-2").await), "a stranger's");
}

#[tokio::test]
async fn an_unreachable_cluster_holds_back_only_the_passes_that_use_it() {
    let pair = Pair::new().await;
    let Pair { home, edge, link } = &pair;
    let unanswered = link.always(Match::all(), Fault::HoldRequest);
    let operator = home.run(pair.version(mirror)).await;
    for name in ["far", "near"] {
        home.create(&widget(name, "one")).await;
    }
    edit(home, "far", json!({"count": 1})).await;
    home.wait_ready::<Widget>("near").await;

    link.refuse_connections().await;
    unanswered.lift();
    let message = home.wait_condition::<Widget>("far", "Ready", "False").await;
    assert!(message.contains("cannot reach the cluster"), "{message}");
    link.accept_connections();
    wait_text(edge, "far-0", "one").await;

    // Nor does a primary go, and leave its objects behind, while there is no telling what they are.
    link.refuse_connections().await;
    operator.kill();
    for name in ["far", "near"] {
        home.delete::<Widget>(name).await;
    }
    operator.restart().await;
    home.wait_gone::<Widget>("near").await;
    home.wait_condition::<Widget>("far", "Ready", "False").await;
    link.accept_connections();
    home.wait_gone::<Widget>("far").await;
    assert!(!edge.exists::<ConfigMap>("far-0").await);
}
