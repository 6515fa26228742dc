//! Requests that no API server would send, and certificates from files.

use std::fs;

use http::{Request, request::Builder};
use k8s_openapi::api::{coordination::v1::Lease, core::v1::ConfigMap};
use serde_json::{Value, json};
use tokio::net::TcpStream;
use trueup::{Operator, Webhook};
use trueup_test::{ScratchDir, TestOperator, eventually, free_port};

use crate::{PLANE, as_in_a_pod, caller, installation::dials, send, serves};

fn post(path: &str) -> Builder {
    Request::post(path).header("content-type", "application/json")
}

/// A certificate and its key.
fn issue() -> (String, String) {
    let issued = rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
    (issued.cert.pem(), issued.signing_key.serialize_pem())
}

/// Puts a new certificate and its key into a folder, and returns the certificate.
fn issue_into(folder: &ScratchDir) -> String {
    let (certificate, key) = issue();
    fs::write(folder.path().join("tls.crt"), &certificate).unwrap();
    fs::write(folder.path().join("tls.key"), key).unwrap();
    certificate
}

fn from_files(operator: fn() -> Operator, folder: &ScratchDir, port: u16) -> trueup_test::Launcher {
    let (folder, address) = (folder.path().to_owned(), format!("127.0.0.1:{port}"));
    as_in_a_pod(move || {
        operator()
            .webhook(Webhook::validating("maps", |_: &ConfigMap, _| Ok(())))
            .leader_election(false)
            .webhook_bind_address(&address)
            .webhook_cert_dir(&folder)
    })
}

#[tokio::test]
async fn certificate_files_are_reloaded_unless_they_are_unusable() {
    let (ns, folder, port) = (PLANE.namespace().await, ScratchDir::new().unwrap(), free_port().unwrap());
    let write = |name: &str, text: &str| fs::write(folder.path().join(name), text).unwrap();
    let launcher = from_files(|| Operator::new("files"), &folder, port);
    let failure = TestOperator::start(ns.proxy(), launcher.clone()).failure().await;
    assert!(failure.contains("tls.crt: No such file"), "{failure}");

    let (first, second) = (issue(), issue());
    write("tls.crt", &first.0);
    write("tls.key", &first.1);
    let operator = ns.run(launcher).await;
    eventually("it serves", async || serves(port, &first.0).await).await;
    write("tls.crt", &second.0);
    assert!(serves(port, &first.0).await);
    assert!(operator.logs().contains("the certificate from before stays in use"));
    write("tls.key", &second.1);
    assert!(serves(port, &second.0).await && !serves(port, &first.0).await);
    assert!(operator.proxy().writes().is_empty());
}

#[tokio::test]
async fn a_stopping_replica_answers_after_it_has_handed_over() {
    let (ns, folder, port) = (PLANE.namespace().await, ScratchDir::new().unwrap(), free_port().unwrap());
    let certificate = issue_into(&folder);
    let operator = Operator::new("leaving").webhook(Webhook::validating("maps", |_: &ConfigMap, _| Ok(())));
    let operator = operator.webhook_bind_address(&format!("127.0.0.1:{port}")).webhook_cert_dir(folder.path());
    let handle = operator.config(ns.access().config()).start().await.unwrap();
    eventually("it leads", async || handle.is_leader()).await;

    let called = async {
        let is_free = |lease: &Lease| json!(lease)["spec"]["holderIdentity"].as_str().is_none_or(str::is_empty);
        eventually("it has handed over", async || ns.list::<Lease>().await.iter().any(is_free)).await;
        assert!(serves(port, &certificate).await);
    };
    tokio::join!(handle.stop(), called);
    assert!(!serves(port, &certificate).await);
}

#[tokio::test]
async fn a_malformed_or_oversized_request_is_refused_with_its_cause() {
    let (ns, folder, port) = (PLANE.namespace().await, ScratchDir::new().unwrap(), free_port().unwrap());
    let certificate = issue_into(&folder);
    let _operator = ns.run(from_files(dials, &folder, port)).await;
    eventually("it serves", async || serves(port, &certificate).await).await;
    let (client, _silent) = (caller(port, &certificate), TcpStream::connect(("127.0.0.1", port)).await.unwrap());

    let kind = json!({"group": "", "version": "v1", "kind": "ConfigMap"});
    let request = json!({"uid": "u", "kind": kind, "operation": "CREATE", "object": {}});
    let good = json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": request});
    let but = |pointer: &str, value: Value| {
        let mut review = good.clone();
        *review.pointer_mut(pointer).unwrap() = value;
        review.to_string()
    };
    for (request, body, status, cause) in [
        (post("/admit/other"), good.to_string(), 404, "no webhook at this path"),
        (Request::get("/admit/maps"), String::new(), 405, "only POST"),
        (Request::post("/admit/maps"), good.to_string(), 415, "only application/json"),
        (post("/admit/maps"), "{".into(), 400, "no AdmissionReview of admission.k8s.io/v1: EOF"),
        (post("/admit/maps"), but("/request/object", json!("@")).replace("\"@\"", &"[".repeat(9999)), 400, "recursion"),
        (post("/admit/maps"), but("/request", json!({})), 400, "missing field `uid`"),
        (post("/admit/maps"), but("/apiVersion", json!("v0")), 400, "another `apiVersion`"),
        (post("/admit/maps"), but("/request/kind/kind", json!("Pod")), 400, "only CREATE and UPDATE of ConfigMap"),
        (post("/admit/maps"), but("/request/object", json!(7)), 400, "has no object"),
        (post("/admit/maps"), " ".repeat(17 << 20), 413, "larger than 16 MiB"),
        (post("/convert"), good.to_string(), 400, "no ConversionReview"),
        (post("/admit/maps"), good.to_string(), 200, r#""allowed":true"#),
    ] {
        let answer = send(&client, request, body).await.expect(cause);
        assert!(answer.0 == status && answer.1.contains(cause), "{cause}: {answer:?}");
    }

    let convert = async |version: &str, spec: Value| {
        let metadata = json!({"name": "a", "uid": "u", "labels": {"kept": "yes"}});
        let dial = json!({"apiVersion": "example.com/v1", "kind": "Dial", "metadata": metadata, "spec": spec});
        let request = json!({"uid": "u", "desiredAPIVersion": version, "objects": [dial]});
        let review = json!({"apiVersion": "apiextensions.k8s.io/v1", "kind": "ConversionReview", "request": request});
        let (_, answer) = send(&client, post("/convert"), review.to_string()).await.unwrap();
        serde_json::from_str::<Value>(&answer).unwrap()["response"].take()
    };
    for (version, spec, cause) in [
        ("example.com/v9", json!({"ones": 1}), "nothing converts Dial from example.com/v1 to example.com/v9"),
        ("example.com/v2", json!({"ones": "x"}), "Dial a: it cannot be decoded at spec.ones: expected i32"),
        ("example.com/v2", json!({"ones": 13}), "panicked: unlucky"),
    ] {
        assert_eq!(convert(version, spec).await["result"]["message"].as_str().unwrap().get(..cause.len()), Some(cause));
    }
    let converted = convert("example.com/v3", json!({"ones": 2, "newer": true})).await["convertedObjects"][0].take();
    assert_eq!(converted["spec"], json!({"hundredths": 200, "newer": true}));
    assert_eq!(converted["metadata"], json!({"name": "a", "uid": "u", "labels": {"kept": "yes"}}));
}
