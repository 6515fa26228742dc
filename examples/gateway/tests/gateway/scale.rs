//! What one change costs among many Ingresses.

use futures::{StreamExt, stream};
use k8s_openapi::api::networking::v1::Ingress;
use trueup::kube::core::Request;
use trueup_test::{ControlPlane, eventually};

use crate::{apply_service, config, ingress, nginx::get, operator};

#[tokio::test]
async fn with_ten_thousand_ingresses_cached_a_pass_after_one_change_decodes_one() {
    const INGRESSES: usize = 10_000;
    let plane = ControlPlane::builder().api_server_only().start().await.unwrap();
    let ns = plane.namespace().await;
    apply_service(&ns, "shop", 80).await;
    // With its Service's name taken the gateway has no address, which spares 10,000 writes to publish it.
    apply_service(&ns, "gateway", 80).await;
    let numbered = |n, path: &str| ingress(&format!("shop-{n}"), "example.com", &[("Exact", path, "shop")]);
    let ingresses = Request::new(format!("/apis/networking.k8s.io/v1/namespaces/{}/ingresses", ns.name()));
    let create = async |n| {
        let request = ingresses.create(&Default::default(), numbered(n, &format!("/{n}")).to_string().into());
        ns.client().request_text(request.unwrap()).await.unwrap();
    };
    stream::iter(0..INGRESSES).for_each_concurrent(32, create).await;

    let operator = ns.run(|| operator().metrics_bind_address("127.0.0.1:0")).await;
    assert_eq!(config(&ns).await.matches("proxy_pass").count(), INGRESSES);
    let decoded = async || -> usize {
        let metrics = get(operator.handle().metrics_address().unwrap().port(), "localhost", "/metrics").await;
        let line = metrics.lines().find(|line| line.starts_with("trueup_cache_decodes") && line.contains("Ingress"));
        line.unwrap().rsplit(' ').next().unwrap().parse().unwrap()
    };
    let before = decoded().await;
    assert!(before >= INGRESSES, "{before}");

    let moved: Ingress = serde_json::from_value(numbered(5000, "/moved")).unwrap();
    ns.apply(&moved).await;
    eventually("the change is rendered", async || config(&ns).await.contains("/moved")).await;
    assert_eq!(decoded().await - before, 1);
}
