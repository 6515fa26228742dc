//! What is refused before anything is served, and manifests that need no cluster.

use booking_operator::{Booking, operator, v1alpha1};
use k8s_openapi::api::core::v1::{ConfigMap, Node};
use serde_json::json;
use tokio::process::Command;
use trueup::{Operator, Scope, Webhook};
use trueup_test::Manifest;

use crate::{assert_refused, find, installation::two_of_three_dials};

fn maps(name: &str) -> Webhook {
    Webhook::validating(name, |_: &ConfigMap, _| Ok(()))
}

#[test]
fn a_mistake_in_the_wiring_is_named() {
    let nodes = || Webhook::validating("nodes", |_: &Node, _| Ok(()));
    let lacking = Operator::new("a").crd::<Booking>().conversion(v1alpha1::upgrade, v1alpha1::downgrade);
    for (operator, cause) in [
        (operator().webhook(maps("Maps")), "the webhook's name \"Maps\""),
        (operator().webhook(maps("check")), "two webhooks are named \"check\""),
        (operator().webhook(maps("maps").labels("a in b")), "is malformed"),
        (operator().webhook(nodes()), "could keep the operator from starting: add `.fail_open()`"),
        (operator().webhook(maps("maps")).scope(Scope::own_namespace()), "would never be called"),
        (operator().webhook_bind_address("127.0.0.1:9443"), "could not reach the webhooks"),
        (operator().webhook_cert_dir("certs"), "give an absolute path"),
        (lacking, "add both with `.crd::<K>()` before it"),
        (two_of_three_dials(), "nothing converts Dial from example.com/v2 to example.com/v3"),
    ] {
        assert_refused(operator.namespace("home").manifests("image"), cause);
    }
    operator().webhook(nodes().fail_open()).namespace("home").manifests("image").unwrap();
}

#[tokio::test]
async fn with_a_certificate_folder_the_manifests_leave_certificates_to_cert_manager() {
    let flags = ["manifests", "--image=image", "--namespace=home", "--webhook-cert-dir=/certs"];
    let program = std::env::var_os("CARGO_BIN_EXE_booking-operator").unwrap();
    let output = Command::new(program).args(flags).output().await.unwrap();
    let printed = String::from_utf8(output.stdout).unwrap();
    let manifests: Vec<_> = Manifest::from_yaml(&printed).unwrap().iter().map(|one| json!(one.object())).collect();

    let (certificate, service) = (find(&manifests, "Certificate"), &find(&manifests, "Service")["metadata"]["name"]);
    let pod = &find(&manifests, "Deployment")["spec"]["template"]["spec"];
    assert_eq!(certificate["spec"]["dnsNames"][0], format!("{}.home.svc", service.as_str().unwrap()));
    assert_eq!(certificate["spec"]["issuerRef"]["name"], find(&manifests, "Issuer")["metadata"]["name"]);
    assert_eq!(certificate["spec"]["secretName"], pod["volumes"][0]["secret"]["secretName"]);
    assert_eq!(pod["containers"][0]["volumeMounts"][0]["mountPath"], "/certs");
    assert!(pod["containers"][0]["args"].as_array().unwrap().contains(&json!("--webhook-cert-dir=/certs")));
    let source = format!("home/{}", certificate["metadata"]["name"].as_str().unwrap());
    for kind in ["CustomResourceDefinition", "MutatingWebhookConfiguration", "ValidatingWebhookConfiguration"] {
        assert_eq!(find(&manifests, kind)["metadata"]["annotations"]["cert-manager.io/inject-ca-from"], source);
    }
    assert!(!printed.contains("secrets") && !printed.contains("webhookconfigurations"), "{printed}");
}
