//! The test kit, tested through its public API.

mod control_plane;
mod namespace;
mod operator;
mod process;
mod proxy;
mod sweep;

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::ObjectMeta;
use trueup_test::{ControlPlane, SharedControlPlane};

static PLANE: SharedControlPlane = SharedControlPlane::new(ControlPlane::builder);

fn config_map(name: &str, value: &str) -> ConfigMap {
    ConfigMap {
        metadata: ObjectMeta { name: Some(name.into()), ..Default::default() },
        data: Some(BTreeMap::from([("value".into(), value.into())])),
        ..Default::default()
    }
}
