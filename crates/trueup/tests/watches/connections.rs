//! Watches share connections, as many on each as the server allows.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::SeqCst},
};

use k8s_openapi::api::core::v1::Service;
use tokio::net::{TcpListener, TcpStream};
use trueup_test::ControlPlane;

use crate::stage::*;

/// Starts an operator on the server's own HTTP/2, which the kit's proxy would stand in for, and counts its connections.
async fn start(home: &TestNamespace, scope: Scope, operator: Operator) -> (trueup::Handle, Arc<AtomicUsize>) {
    let (listener, mut config) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), home.access().config());
    let (server, connections) = (config.cluster_url.authority().unwrap().to_string(), Arc::<AtomicUsize>::default());
    config.cluster_url = format!("https://{}", listener.local_addr().unwrap()).parse().unwrap();
    let counted = connections.clone();
    tokio::spawn(async move {
        while let Ok((mut near, _)) = listener.accept().await {
            counted.fetch_add(1, SeqCst);
            let mut far = TcpStream::connect(&server).await.unwrap();
            near.set_nodelay(true).and(far.set_nodelay(true)).unwrap();
            tokio::spawn(async move { tokio::io::copy_bidirectional(&mut near, &mut far).await });
        }
    });
    (operator.config(config).scope(scope).leader_election(false).start().await.unwrap(), connections)
}

/// Watches Secrets in 40 namespaces and the ledger, sees a change, and returns how many connections that took.
async fn connections_for_41_watches(home: &TestNamespace) -> usize {
    let journal = Journal::default();
    let scope = Scope::namespaces((1..40).map(|number| format!("empty-{number}")).chain([home.name().into()]));
    let survey = journal.survey(|cx| Ok(names(&cx.list(Query::<Secret>::all())?))).reads::<Secret>();
    let (handle, connections) = start(home, scope, operator(survey)).await;
    journal.wait_last("").await;
    home.apply_yaml("{apiVersion: v1, kind: Secret, metadata: {name: key}}").await;
    journal.wait_last("key").await;
    handle.stop().await;
    connections.load(SeqCst)
}

#[tokio::test]
async fn five_hundred_namespaces_with_four_kinds_fill_the_fewest_connections_that_the_server_allows() {
    let (home, journal) = (PLANE.namespace().await, Journal::default());
    let crowd = async |number| {
        let metadata = json!({"name": format!("{}-{number}", home.name()), "labels": {"team": home.name()}});
        home.create::<Namespace>(&serde_json::from_value(json!({"metadata": metadata})).unwrap()).await;
    };
    times(499, crowd).await;
    let last = member(&home).await;
    let controller = journal.inventory().reads::<ConfigMap>().reads::<Secret>().reads::<Service>();
    let (handle, connections) = start(&home, team(&home), operator(controller)).await;
    journal.wait_last("").await;
    last.create(&widget("w", "")).await;
    journal.wait_last("w").await;

    // 2,000 watches, that of Namespaces and that of the ledger, at kube-apiserver's default of 100 streams on each.
    assert_eq!(connections.load(SeqCst), 21);
    handle.stop().await;
}

#[tokio::test]
async fn a_server_with_another_limit_is_taken_at_its_word() {
    assert_eq!(connections_for_41_watches(&EDGE.namespace().await).await, 41_usize.div_ceil(16));
}

#[tokio::test]
async fn a_server_without_http_2_gets_a_connection_for_each_watch() {
    // The oldest supported servers lack this flag.
    let options = ControlPlane::builder().kubernetes_version("1.34.3");
    let options = options.api_server_only().api_server_flag("--disable-http2-serving");
    assert!(connections_for_41_watches(&options.start().await.unwrap().namespace().await).await >= 41);
}
