//! A running Pod of a Deployment, about 6 kB as JSON. Each app has 20 replicas, and its own image and settings.

use fastrand::Rng;
use serde_json::{Value, json};

use super::hex;

const REPLICAS: usize = 20;

/// The Pod as its ReplicaSet creates it, and the status that its kubelet then writes.
pub(super) fn pod(index: usize) -> (Value, Value) {
    let (app_rng, rng) = (&mut Rng::with_seed((index / REPLICAS) as u64), &mut Rng::with_seed(!(index as u64)));
    let app = format!("service-{}", hex(app_rng, 6));
    let revision = hex(app_rng, 10);
    let version = format!("{}.{}.{}", app_rng.u8(..9), app_rng.u8(..40), app_rng.u8(..20));
    let image = format!("registry.example.com/shop/{app}:{version}");
    let uid = [8, 4, 4, 4, 12].map(|digits| hex(app_rng, digits)).join("-");
    let digest = hex(app_rng, 64);
    let token = format!("kube-api-access-{}", hex(rng, 5));
    let mut env = vec![json!({"name": "POD_NAME", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}})];
    for name in ["DATABASE_URL", "CACHE_URL", "QUEUE_URL", "TRACING_URL"].iter().take(app_rng.usize(1..=4)) {
        env.push(json!({"name": name, "value": format!("tcp://{}.shop.svc:{}", hex(app_rng, 8), app_rng.u16(1024..))}));
    }
    let created = json!({
        "metadata": {
            "name": format!("{app}-{revision}-{}{:02}", hex(rng, 3), index % REPLICAS),
            "generateName": format!("{app}-{revision}-"),
            "labels": {"app.kubernetes.io/name": app, "app.kubernetes.io/version": version, "pod-template-hash": revision},
            "annotations": {"checksum/config": hex(app_rng, 64), "prometheus.io/scrape": "true"},
            "ownerReferences": [{
                "apiVersion": "apps/v1", "kind": "ReplicaSet", "name": format!("{app}-{revision}"), "uid": uid,
                "controller": true, "blockOwnerDeletion": true,
            }],
        },
        "spec": {
            "nodeName": format!("node-{}", rng.u8(..200)),
            "serviceAccountName": app,
            "containers": [{
                "name": "app", "image": image, "env": env,
                "ports": [{"name": "http", "containerPort": 8080}],
                "resources": {
                    "requests": {"cpu": format!("{}m", app_rng.u32(1..20) * 50), "memory": "256Mi"},
                    "limits": {"memory": format!("{}Mi", app_rng.u32(2..8) * 128)},
                },
                "readinessProbe": {"httpGet": {"path": "/readyz", "port": "http"}},
                "volumeMounts": [
                    {"name": token, "mountPath": "/var/run/secrets/kubernetes.io/serviceaccount", "readOnly": true},
                ],
            }],
            "volumes": [{"name": token, "projected": {"sources": [
                {"serviceAccountToken": {"expirationSeconds": 3607, "path": "token"}},
                {"configMap": {"name": "kube-root-ca.crt", "items": [{"key": "ca.crt", "path": "ca.crt"}]}},
            ]}}],
        },
    });
    let since = format!("2026-03-{:02}T{:02}:{:02}:{:02}Z", rng.u8(1..29), rng.u8(..24), rng.u8(..60), rng.u8(..60));
    let conditions = ["Initialized", "Ready", "ContainersReady", "PodScheduled"]
        .map(|kind| json!({"type": kind, "status": "True", "lastTransitionTime": since}));
    let address = format!("10.{}.{}.{}", rng.u8(128..), rng.u8(..), rng.u8(1..));
    let status = json!({"status": {
        "phase": "Running", "conditions": conditions, "startTime": since,
        "hostIP": format!("192.168.0.{}", rng.u8(1..)), "podIP": address, "podIPs": [{"ip": address}],
        "containerStatuses": [{
            "name": "app", "ready": true, "started": true, "restartCount": 0, "state": {"running": {"startedAt": since}},
            "image": image, "imageID": format!("registry.example.com/shop/{app}@sha256:{digest}"),
            "containerID": format!("containerd://{}", hex(rng, 64)),
        }],
    }});
    (created, status)
}
