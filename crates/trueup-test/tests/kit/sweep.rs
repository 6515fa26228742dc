//! The crash sweep, on a small operator that turns the ConfigMap `order` into a Secret `parcel` and a ConfigMap
//! `receipt`, written well and badly.

use std::{pin::pin, time::Duration};

use futures::TryStreamExt;
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube::{
    Api, Client, Config,
    api::{ObjectMeta, WatchParams},
};
use trueup_test::{CrashSweep, Launcher};

use crate::{PLANE, config_map};

#[derive(Clone, Copy, PartialEq)]
enum Habit {
    /// Looks for each thing before making it.
    Careful,
    /// Takes the receipt as proof of the parcel, whose name is generated.
    Duplicating,
}

async fn fulfil(config: Config, habit: Habit) -> anyhow::Result<()> {
    let client = Client::try_from(config)?;
    let (maps, secrets) = (Api::<ConfigMap>::default_namespaced(client.clone()), Api::default_namespaced(client));
    let mut orders = pin!(maps.watch(&WatchParams::default().fields("metadata.name=order"), "0").await?);
    while orders.try_next().await?.is_some() {
        if maps.get_opt("receipt").await?.is_some() {
            continue;
        }
        if habit == Habit::Duplicating || secrets.list(&Default::default()).await?.items.is_empty() {
            let parcel = Secret {
                metadata: ObjectMeta { generate_name: Some("parcel-".into()), ..Default::default() },
                string_data: Some([("code".into(), fastrand::u64(..).to_string())].into()),
                ..Default::default()
            };
            secrets.create(&Default::default(), &parcel).await?;
        }
        maps.create(&Default::default(), &config_map("receipt", "paid")).await?;
    }
    Ok(())
}

async fn sweep(habit: Habit) -> CrashSweep<'static> {
    let operator = Launcher::plain(move |config| fulfil(config, habit));
    CrashSweep::new(PLANE.get().await, operator).step("order", async |ns| {
        ns.create(&config_map("order", "1")).await;
        ns.wait_for::<ConfigMap>("receipt").await;
    })
}

fn blank_code(object: &mut serde_json::Value) {
    if object["kind"] == "Secret" {
        object["data"]["code"].take();
    }
}

#[tokio::test]
async fn a_careful_operator_survives_a_crash_at_each_write() {
    let report = sweep(Habit::Careful).await.normalise(blank_code).run().await;
    assert_eq!((report.writes, report.crashes), (2, 4));
}

#[tokio::test]
async fn an_operator_that_creates_twice_is_caught_with_the_write_and_the_difference() {
    let sweep = sweep(Habit::Duplicating).await.normalise(blank_code).patience(Duration::from_secs(2));
    let failure = format!("{:#}", sweep.try_run().await.unwrap_err());
    assert!(failure.contains("did not recover from a crash after `create secrets`"), "{failure}");
    assert!(failure.contains("+kind: Secret") && failure.contains("parcel-<generated>"), "{failure}");
}

#[tokio::test]
async fn a_generated_value_is_not_blamed_on_a_crash() {
    let sweep = sweep(Habit::Careful).await.patience(Duration::from_secs(2));
    let failure = format!("{:#}", sweep.try_run().await.unwrap_err());
    assert!(failure.contains("two undisturbed runs differ") && failure.contains("+  code:"), "{failure}");
}

#[tokio::test]
async fn state_outside_the_cluster_is_compared_too() {
    let sweep = sweep(Habit::Duplicating).await.patience(Duration::from_secs(2));
    let sweep = sweep
        .normalise(|object| *object = serde_json::Value::Null)
        .outside(async |ns| serde_json::json!({"parcels": ns.names::<Secret>().await.len()}));
    let failure = format!("{:#}", sweep.try_run().await.unwrap_err());
    assert!(failure.contains("-  parcels: 1\n+  parcels: 2"), "{failure}");
}
