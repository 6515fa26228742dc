//! Starting, restarting and restoring a control plane.

use k8s_openapi::api::core::v1::ConfigMap;
use kube::Api;
use serde_json::json;
use trueup_test::{ControlPlane, Manifest};

async fn write(plane: &ControlPlane, name: &str) -> u64 {
    let manifest = Manifest::from_json(json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}}));
    let stored = manifest.unwrap().apply(&plane.client()).await.unwrap();
    stored.metadata.resource_version.unwrap().parse().unwrap()
}

async fn exists(plane: &ControlPlane, name: &str) -> bool {
    Api::<ConfigMap>::default_namespaced(plane.client()).get_opt(name).await.unwrap().is_some()
}

#[tokio::test]
async fn a_restart_keeps_objects_and_a_restore_takes_versions_backwards() {
    let plane = ControlPlane::builder().start().await.unwrap();
    write(&plane, "early").await;
    let snapshot = plane.snapshot_etcd().await.unwrap();
    let mut late = 0;
    for number in 0..50 {
        late = write(&plane, &format!("late-{number}")).await;
    }

    plane.stop_api_server().await;
    assert!(plane.client().apiserver_version().await.is_err());
    plane.restart_api_server().await.unwrap();
    assert!(exists(&plane, "late-0").await);

    plane.restore_etcd(&snapshot).await.unwrap();
    assert!(exists(&plane, "early").await);
    assert!(!exists(&plane, "late-0").await);
    assert!(write(&plane, "after").await < late);
}

#[tokio::test]
async fn a_server_that_cannot_start_is_quoted() {
    let outcome = ControlPlane::builder().api_server_flag("--no-such-flag").start().await;
    let error = outcome.err().unwrap().to_string();
    assert!(error.contains("kube-apiserver ended") && error.contains("unknown flag: --no-such-flag"), "{error}");
}

#[tokio::test]
async fn a_given_data_folder_outlives_its_control_plane() {
    let dir = trueup_test::ScratchDir::new().unwrap();
    let options = ControlPlane::builder().api_server_only().data_dir(dir.path().join("data"));
    let first = options.clone().start().await.unwrap();
    write(&first, "kept").await;
    let client = first.client();
    drop(first);
    assert!(client.apiserver_version().await.is_err());

    assert!(exists(&options.start().await.unwrap(), "kept").await);
}
