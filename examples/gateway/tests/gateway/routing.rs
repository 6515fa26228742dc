//! Where nginx sends a request.

use serde_json::json;

use crate::{
    PLANE, backend, config, ingress,
    nginx::{Nginx, get, serve},
    operator, wait_served,
};

#[tokio::test]
async fn nginx_routes_by_host_and_path_as_the_ingresses_of_our_class_say() {
    let ns = PLANE.namespace().await;
    let _operator = ns.run(operator).await;
    for service in ["shop", "cart", "lobby"] {
        serve(&ns, service).await;
    }
    let mut foreign = ingress("foreign", "foreign.example.com", &[("Prefix", "/", "shop")]);
    foreign["spec"]["ingressClassName"] = "other".into();
    ns.apply_json(foreign).await;
    let mut fallback = ingress("fallback", "", &[]);
    fallback["spec"] = json!({"ingressClassName": "trueup", "defaultBackend": backend("lobby")});
    for ingress in [
        ingress("shop", "shop.example.com", &[("Prefix", "/", "shop"), ("Prefix", "/cart/", "cart")]),
        ingress("exact", "shop.example.com", &[("Exact", "/cart/help", "lobby")]),
        ingress(
            "tenants",
            "*.tenants.example.com",
            &[("ImplementationSpecific", "/a", "shop"), ("Exact", "/a", "cart")],
        ),
        fallback,
    ] {
        wait_served(&ns, &ns.apply_json(ingress).await.metadata.name.unwrap()).await;
    }

    let nginx = Nginx::start(&ns).await;
    let requests = [
        ("shop.example.com", "/?q=1", "shop"),
        ("shop.example.com", "/cart", "cart"),
        ("shop.example.com", "/cart/help/more", "cart"),
        ("shop.example.com", "/cart/help", "lobby"),
        ("shop.example.com", "/cartoon", "shop"),
        ("one.tenants.example.com", "/a", "cart"),
        ("one.tenants.example.com", "/a/b", "shop"),
        ("one.tenants.example.com", "/b", "404"),
        ("two.one.tenants.example.com", "/a", "lobby"),
        ("foreign.example.com", "/", "lobby"),
    ];
    nginx.assert_routes(&requests).await;
    assert_eq!(get(nginx.admin_port, "gateway-admin", "/healthz").await, "204");
    assert!(!config(&ns).await.contains("foreign"));
}

#[tokio::test]
async fn hosts_and_paths_stay_data() {
    let ns = PLANE.namespace().await;
    let _operator = ns.run(operator).await;
    serve(&ns, "shop").await;
    let longest_path = format!("/{}", "\"".repeat(1023));
    let paths = [r#"/a" { return 418; } location "/b"#, r"/c\", r"/d\n", "/$host", "/e; # f", "/ü", &longest_path];
    let routes = paths.map(|path| ("ImplementationSpecific", path, "shop"));
    let longest_host = ["x".repeat(63), "y".repeat(63), "z".repeat(63), "w".repeat(61)].join(".");
    // To nginx, `$hostname` would be the machine's name, and the dots of a pattern any character.
    for (name, host) in [("word", "hostname"), ("long", &*longest_host), ("pattern", "*.a.example.com")] {
        ns.apply_json(ingress(name, host, &routes)).await;
        wait_served(&ns, name).await;
    }

    let nginx = Nginx::start(&ns).await;
    for path in paths {
        let escaped = |byte| if byte == b'/' { "/".into() } else { format!("%{byte:02X}") };
        let path: String = path.bytes().map(escaped).collect();
        nginx.assert_routes(&["hostname", &longest_host, "b.a.example.com"].map(|host| (host, &*path, "shop"))).await;
        nginx.assert_routes(&[("b.a-example.com", &path, "404")]).await;
    }
    nginx.assert_routes(&["/a", "/b", "/e", "/hostname"].map(|path| ("hostname", path, "404"))).await;
}
