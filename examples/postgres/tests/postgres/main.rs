//! The PostgreSQL operator on a real control plane and a real PostgreSQL.

mod crashes;
mod databases;
mod ownership;
mod server;

use std::time::Duration;

use deadpool_postgres::tokio_postgres::Client;
use k8s_openapi::api::core::v1::Secret;
use postgres_operator::{Database, Flags, wire};
use serde_json::{Value, json};
use tokio::sync::OnceCell;
use trueup::Operator;
use trueup_test::{ControlPlane, SharedControlPlane, TestNamespace};

use self::server::Postgres;

// With no garbage collector, whatever goes was removed by the operator.
static PLANE: SharedControlPlane =
    SharedControlPlane::new(|| ControlPlane::builder().crd::<Database>().api_server_only());

async fn postgres() -> &'static Postgres {
    static POSTGRES: OnceCell<Postgres> = OnceCell::const_new();
    POSTGRES.get_or_init(Postgres::new).await
}

fn operator_for(database_url: Option<String>) -> impl Fn() -> Operator + Send + Sync + use<> {
    let flags = Flags { database_url, poll_interval: Duration::from_millis(500) };
    move || wire(Operator::new("postgres-operator"), flags.clone())
}

fn operator(postgres: &Postgres) -> impl Fn() -> Operator + Send + Sync + use<> {
    operator_for(Some(postgres.url()))
}

async fn apply_database(ns: &TestNamespace, name: &str, spec: Value) {
    ns.apply_json(
        json!({"apiVersion": "example.com/v1", "kind": "Database", "metadata": {"name": name}, "spec": spec}),
    )
    .await;
}

async fn provision(ns: &TestNamespace, name: &str, policy: &str) -> Login {
    apply_database(ns, name, json!({"deletionPolicy": policy})).await;
    ns.wait_ready::<Database>(name).await;
    Login::of(ns, name).await
}

async fn delete(ns: &TestNamespace, name: &str) {
    ns.delete::<Database>(name).await;
    ns.wait_gone::<Database>(name).await;
}

/// What a Database's Secret holds.
#[derive(Clone, Debug, PartialEq)]
struct Login {
    username: String,
    password: String,
    database: String,
}

impl Login {
    async fn of(ns: &TestNamespace, name: &str) -> Self {
        let data = ns.wait_for::<Secret>(&format!("{name}-credentials")).await.data.unwrap();
        let [username, password, database] =
            ["username", "password", "database"].map(|key| String::from_utf8(data[key].0.clone()).unwrap());
        Self { username, password, database }
    }

    async fn connect(&self, postgres: &Postgres) -> Option<Client> {
        postgres.connect(&self.username, &self.password, &self.database).await.ok()
    }

    /// Logs in and runs statements, both of which must succeed.
    async fn run(&self, postgres: &Postgres, statements: &str) {
        let client = postgres.connect(&self.username, &self.password, &self.database).await.unwrap();
        client.batch_execute(statements).await.unwrap();
    }
}
