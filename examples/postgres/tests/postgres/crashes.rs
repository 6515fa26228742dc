//! The operator is stopped dead at each of its writes. Each statement in PostgreSQL lies between two of them.

use k8s_openapi::api::core::v1::ServiceAccount;
use postgres_operator::Database;
use serde_json::json;
use trueup::{Controller, Dependent, Operator, Reconciler, Result, object};
use trueup_test::CrashSweep;

use crate::{PLANE, apply_database, delete, operator, postgres, provision};

/// A version that made a kind of object which today's does not mention.
fn earlier_version() -> Operator {
    struct Databases;
    impl Reconciler for Databases {
        type Primary = Database;
    }
    let account = |_: &_, _: &_| -> Result<ServiceAccount> { object!({"metadata": {"name": "backup"}}) };
    let databases = Controller::new("databases", Databases).dependent(Dependent::new("account", account));
    Operator::new("postgres-operator").controller(databases)
}

#[tokio::test]
async fn a_crash_at_any_write_leaves_no_duplicate_and_no_leak() {
    let (plane, postgres) = tokio::join!(PLANE.get(), postgres());
    let report = CrashSweep::new(plane, earlier_version)
        .parallel_runs(24)
        .step("create", async |ns| {
            apply_database(ns, "shop", json!({})).await;
            ns.wait_for::<ServiceAccount>("backup").await;
        })
        .upgrade(operator(postgres), async |ns| {
            ns.wait_ready::<Database>("shop").await;
            ns.wait_gone::<ServiceAccount>("backup").await;
        })
        .step("change", async |ns| provision(ns, "shop", "Delete").await.run(postgres, "SELECT").await)
        .step("delete", async |ns| {
            delete(ns, "shop").await;
            assert_eq!(postgres.holdings(ns.name()).await, [""; 0]);
        })
        .outside(async |ns| json!(postgres.holdings(ns.name()).await))
        .normalise(|object| {
            if object["kind"] == "Secret" {
                object["data"]["password"].take();
            }
        })
        .run()
        .await;
    assert!(report.crashes >= 30, "{report:?}");
}
