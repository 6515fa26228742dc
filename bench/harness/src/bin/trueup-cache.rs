//! Our contender in the cache scenarios: holds every object of the kind in `CACHE_KIND`, and prints each new version
//! of `default/marker`.

use std::{marker::PhantomData, process::ExitCode};

use k8s_openapi::api::core::v1::{ConfigMap, Pod, Secret};
use kube::{CustomResource, ResourceExt};
use serde::{Deserialize, Serialize};
use trueup::{Context, Controller, Object, Operator, Reconciler, Result};

#[derive(CustomResource, Clone, Debug, Serialize, Deserialize)]
#[kube(group = "example.com", version = "v1", kind = "Tree", namespaced, schema = "disabled")]
struct Branch {
    name: String,
    weight: u16,
    children: Vec<Branch>,
}

struct Marker<K>(PhantomData<K>);

impl<K: Object<DynamicType = ()>> Reconciler for Marker<K> {
    type Primary = ();

    async fn reconcile(&self, _: &(), cx: &Context<()>) -> Result<()> {
        let marker = cx.get::<K>("marker")?;
        if let Some(version) = marker.and_then(|marker| marker.resource_version()) {
            println!("saw {version}");
        }
        Ok(())
    }
}

fn holding<K: Object<DynamicType = ()>>() -> Operator {
    Operator::new("trueup-cache").controller(Controller::singleton("marker", Marker::<K>(PhantomData)).reads::<K>())
}

#[tokio::main]
async fn main() -> ExitCode {
    let operator = match std::env::var("CACHE_KIND").as_deref() {
        Ok("pods") => holding::<Pod>(),
        Ok("configmaps") => holding::<ConfigMap>(),
        Ok("secrets") => holding::<Secret>(),
        Ok("trees") => holding::<Tree>(),
        _ => {
            eprintln!("set CACHE_KIND to pods, configmaps, secrets or trees");
            return ExitCode::FAILURE;
        }
    };
    operator.main().await
}
