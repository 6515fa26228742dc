//! What `manifests` derives from declarations, scope and settings.

use k8s_openapi::api::core::v1::{Secret, Service};
use serde_json::{Value, json};
use trueup::{Controller, Operator, Scope, Watch};
use trueup_test::{eventually, rule};

use crate::{
    assert_contains,
    fixture::{PLANE, Script, operator, widgets},
    web,
};

macro_rules! sprocket {
    ($module:ident, $version:literal) => {
        mod $module {
            #[derive(
                kube::CustomResource, Clone, Debug, serde::Deserialize, serde::Serialize, schemars::JsonSchema,
            )]
            #[kube(group = "example.com", version = $version, kind = "Sprocket", namespaced)]
            pub(super) struct SprocketSpec {
                pub(super) teeth: u8,
            }
        }
    };
}
sprocket!(v1, "v1");
sprocket!(v2, "v2");

fn declared() -> Operator {
    let controller = widgets(Script::idle())
        .owns::<Service>()
        .reads_with(Watch::<Secret>::new().on_demand())
        .rule(rule("", &["pods/log"], &["get"]));
    operator(controller).namespace("home")
}

/// For each namespace, or `*` for the cluster, where a resource has any: `place: verbs`.
fn rights(operator: &Operator, resource: &str) -> Vec<String> {
    let mut rights = Vec::new();
    for role in operator.manifests("image").unwrap() {
        for rule in role["rules"].as_array().into_iter().flatten() {
            if rule["resources"].as_array().unwrap().contains(&json!(resource)) {
                let verbs: Vec<_> = rule["verbs"].as_array().unwrap().iter().filter_map(Value::as_str).collect();
                rights.push(format!("{}: {}", role["metadata"]["namespace"].as_str().unwrap_or("*"), verbs.join(" ")));
            }
        }
    }
    rights
}

#[test]
fn rights_follow_the_declarations_and_the_scope() {
    let everywhere = declared();
    assert_eq!(rights(&everywhere, "widgets"), ["*: get list patch watch"]);
    assert_eq!(rights(&everywhere, "services"), ["*: create delete get list patch watch"]);
    assert_eq!(rights(&everywhere, "secrets"), ["*: get list watch"]);
    assert_eq!(rights(&everywhere, "leases"), ["home: create", "home: get list update watch"]);
    assert!(rights(&everywhere, "namespaces").is_empty() && rights(&everywhere, "*").is_empty());
    assert_eq!(rights(&declared().scope(Scope::labelled("team=shop")), "namespaces"), ["*: list watch"]);

    let listed = declared().scope(Scope::namespaces(["a", "b"])).leader_election(false);
    assert_eq!(rights(&listed, "secrets"), ["a: get list watch", "b: get list watch"]);
    assert_eq!(rights(&listed, "pods/log"), ["a: get", "b: get"]);
    assert!(rights(&listed, "leases").is_empty());
    assert!(listed.manifests("image").unwrap().iter().all(|object| object["kind"] != "ClusterRole"));
}

#[test]
fn without_a_lease_the_deployment_never_runs_two_replicas() {
    let spec = |operator: Operator| operator.manifests("image").unwrap().pop().unwrap()["spec"].take();
    let (elected, alone) = (spec(declared()), spec(declared().leader_election(false)));
    assert_eq!((&elected["replicas"], &elected["strategy"]["type"]), (&json!(2), &json!("RollingUpdate")));
    assert_eq!((&alone["replicas"], &alone["strategy"]["type"]), (&json!(1), &json!("Recreate")));
}

#[test]
fn what_could_not_be_installed_is_refused() {
    for (operator, image, cause) in [
        (operator(widgets(Script::idle())), "image", "give one with --namespace"),
        (declared().namespace("Not_A_Name"), "image", "is not a namespace name"),
        (declared(), "two words", "is not an image"),
        (declared().health_probe_bind_address("127.0.0.1:8081"), "image", "the kubelet cannot probe"),
    ] {
        assert_contains(&operator.manifests(image).unwrap_err().to_string(), &[cause]);
    }
}

#[tokio::test]
async fn a_missing_crd_is_named_and_heals_once_the_one_with_all_versions_is_installed() {
    let sprockets = || {
        let script = Script::<v2::Sprocket>::sync(|sprocket, cx| {
            cx.event("Counted", format_args!("{} teeth", sprocket.spec.teeth));
            Ok(())
        });
        let operator = operator(Controller::new("sprockets", script));
        operator.crd::<v1::Sprocket>().crd::<v2::Sprocket>()
    };
    let ns = PLANE.namespace().await;
    let operator = ns.run_with_own_rights(move || sprockets().metrics_bind_address("127.0.0.1:0")).await;
    operator.wait_log("does not serve Sprocket in example.com/v2: install its CRD").await;
    let failing = async |count: &str| {
        let metrics = web::get(operator.handle().metrics_address().unwrap(), "/metrics").await.1;
        metrics.contains(&format!(r#"trueup_watches_failing{{group="example.com",kind="Sprocket"}} {count}"#))
    };
    assert!(failing("1").await);

    let crd = sprockets().namespace(ns.name()).manifests("image").unwrap().remove(1);
    let versions = crd["spec"]["versions"].as_array().unwrap().iter().map(|it| json!([it["name"], it["storage"]]));
    assert_eq!(versions.collect::<Value>(), json!([["v1", true], ["v2", false]]));
    ns.control_plane().install_crd(serde_json::from_value(crd).unwrap()).await.unwrap();
    ns.create(&v1::Sprocket::new("cog", v1::SprocketSpec { teeth: 12 })).await;
    ns.wait_event::<v1::Sprocket>("cog", "12 teeth").await;
    eventually("no watch is failing", async || failing("0").await).await;
}
