//! Ingresses that cannot be served.

use k8s_openapi::api::{core::v1::Service, networking::v1::Ingress};
use serde_json::{Value, json};

use crate::{
    PLANE, address, apply_service, config, ingress,
    nginx::{Nginx, serve},
    operator, wait_served, wait_unserved,
};

#[tokio::test]
async fn each_gets_one_event_and_breaks_nothing() {
    let ns = PLANE.namespace().await;
    let operator = ns.run(operator).await;
    serve(&ns, "shop").await;
    serve(&ns, "rival").await;
    let headless = json!({"clusterIP": "None", "ports": [{"name": "http", "port": 80}]});
    ns.apply_json(json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": "headless"}, "spec": headless}))
        .await;
    ns.apply_json(ingress("shop", "example.com", &[("Prefix", "/shop", "shop")])).await;
    wait_served(&ns, "shop").await;
    let before = config(&ns).await;

    // Each has a sound route too, which must not be served either.
    let with = |name, path: &str, service| {
        ingress(name, "example.com", &[("Prefix", "/sound", "rival"), ("ImplementationSpecific", path, service)])
    };
    let edited = |name, pointer, key: &str, value: Value| {
        let mut ingress = with(name, "/x", "rival");
        ingress.pointer_mut(pointer).unwrap()[key] = value;
        ingress
    };
    let bucket = json!({"resource": {"apiGroup": "example.com", "kind": "Bucket", "name": "files"}});
    let backend = "/spec/rules/0/http/paths/1/backend/service";
    let refused = [
        (with("conflict", "/shop/", "rival"), "Conflict", "an older Ingress"),
        (with("missing", "/x", "nowhere"), "NoBackend", "/nowhere does not exist"),
        (with("headless", "/x", "headless"), "NoBackend", "no cluster IP"),
        (edited("port", backend, "port", json!({"number": 1})), "NoBackend", "no such port"),
        (with("newline", "/a\nb", "rival"), "Invalid", "control characters"),
        (with("long", &format!("/{}", "x".repeat(1024)), "rival"), "Invalid", "1024 bytes"),
        (with("twice", "/sound", "shop"), "Invalid", "two backends"),
        (edited("tls", "/spec", "tls", json!([{"hosts": ["example.com"]}])), "Invalid", "TLS"),
        (edited("bucket", "/spec", "defaultBackend", bucket), "Invalid", "must be a Service"),
    ];
    for (ingress, reason, text) in refused {
        let name = ns.apply_json(ingress).await.metadata.name.unwrap();
        assert_eq!(ns.wait_event::<Ingress>(&name, text).await.reason.unwrap(), reason);
        assert!(address(&ns.get(&name).await).is_null());
    }
    assert_eq!(config(&ns).await, before);

    ns.apply_json(ingress("later", "example.com", &[("Prefix", "/later", "rival")])).await;
    wait_served(&ns, "later").await;
    let requests = [("/shop", "shop"), ("/later", "rival"), ("/sound", "404")];
    Nginx::start(&ns).await.assert_routes(&requests.map(|(path, service)| ("example.com", path, service))).await;

    assert_eq!(operator.proxy().take_writes().await.iter().filter(|write| write.is_event()).count(), 9);
    operator.restart().await;
    operator.proxy().assert_no_writes().await;
}

#[tokio::test]
async fn an_ingress_has_the_address_exactly_while_it_is_served() {
    let ns = PLANE.namespace().await;
    let _operator = ns.run(operator).await;
    let claim = |name| ingress(name, "example.com", &[("Prefix", "/", "shop")]);
    ns.apply_json(claim("older")).await;
    ns.wait_event::<Ingress>("older", "NoBackend").await;
    apply_service(&ns, "shop", 80).await;
    assert_eq!(wait_served(&ns, "older").await, json!(ns.get::<Service>("gateway").await)["spec"]["clusterIP"]);

    ns.apply_json(claim("newer")).await;
    ns.wait_event::<Ingress>("newer", "Conflict").await;
    ns.patch::<Ingress>("older", json!({"spec": {"ingressClassName": "other"}})).await;
    wait_unserved(&ns, "older").await;
    wait_served(&ns, "newer").await;

    ns.patch::<Service>("gateway", json!({"spec": {"type": "LoadBalancer"}})).await;
    ns.patch_status::<Service>("gateway", json!({"loadBalancer": {"ingress": [{"ip": "192.0.2.1"}]}})).await;
    ns.wait_until("newer", |ingress| address(ingress) == "192.0.2.1").await;

    ns.delete::<Service>("shop").await;
    wait_unserved(&ns, "newer").await;
    assert!(!config(&ns).await.contains("example.com"));
}
