//! What a Database makes, and how it is kept.

use k8s_openapi::api::core::v1::Secret;
use postgres_operator::Database;
use serde_json::json;
use trueup_test::{Match, TestOperator, eventually};

use crate::{Login, PLANE, apply_database, delete, operator, operator_for, postgres, provision, server::Postgres};

#[tokio::test]
async fn installed_from_its_manifests_it_lets_a_client_log_in_and_removes_all_in_the_end() {
    let (ns, postgres) = tokio::join!(PLANE.namespace(), postgres());
    let operator = ns.install(operator(postgres)).await;
    ns.apply_yaml(include_str!("../../samples/orders.yaml")).await;
    ns.wait_ready::<Database>("orders").await;

    let login = Login::of(&ns, "orders").await;
    login.run(postgres, "CREATE TABLE orders (id int)").await;
    assert!(Login { password: "wrong".into(), ..login.clone() }.connect(postgres).await.is_none());

    let _still_connected = login.connect(postgres).await.unwrap();
    delete(&ns, "orders").await;
    assert_eq!(postgres.holdings(ns.name()).await, [""; 0]);
    assert!(!ns.exists::<Secret>("orders-credentials").await);
    assert_eq!(operator.proxy().requests(Match::all().when(|request| request.status == Some(403))).len(), 0);
    assert!(!operator.logs().contains(&login.password));
}

#[tokio::test]
async fn the_password_survives_restarts_and_follows_the_secret() {
    let (ns, postgres) = tokio::join!(PLANE.namespace(), postgres());
    let operator = ns.run(operator(postgres)).await;
    let login = provision(&ns, "shop", "Retain").await;
    operator.proxy().take_writes().await;

    operator.restart().await;
    operator.proxy().assert_no_writes().await;
    assert_eq!(Login::of(&ns, "shop").await, login);
    login.run(postgres, "CREATE TABLE orders (id int)").await;

    let chosen = Login { password: r"it's; a \ password".into(), ..login.clone() };
    ns.patch::<Secret>("shop-credentials", json!({"stringData": {"password": chosen.password}})).await;
    eventually("the chosen password works", async || chosen.connect(postgres).await.is_some()).await;
    assert!(login.connect(postgres).await.is_none());

    ns.delete::<Secret>("shop-credentials").await;
    let fresh = Login::of(&ns, "shop").await;
    assert!(![&login.password, &chosen.password].contains(&&fresh.password));
    eventually("the fresh password works", async || fresh.connect(postgres).await.is_some()).await;
    fresh.run(postgres, "SELECT FROM orders").await;
}

#[tokio::test]
async fn a_role_or_a_database_dropped_behind_its_back_returns() {
    let (ns, postgres) = tokio::join!(PLANE.namespace(), postgres());
    let _operator = ns.run(operator(postgres)).await;
    let login = provision(&ns, "shop", "Retain").await;
    login.run(postgres, "CREATE TABLE orders (id int); GRANT SELECT ON orders TO PUBLIC").await;
    let name = &login.username;

    let admin = postgres.superuser_in(name).await;
    admin.batch_execute(&format!("REASSIGN OWNED BY {name} TO operator; DROP ROLE {name}")).await.unwrap();
    eventually("the role is back", async || login.connect(postgres).await.is_some()).await;
    login.run(postgres, "SELECT FROM orders").await;

    postgres.run(&format!("DROP DATABASE {name} WITH (FORCE)")).await;
    eventually("the database is back", async || login.connect(postgres).await.is_some()).await;
    assert_eq!(Login::of(&ns, "shop").await, login);
}

#[tokio::test]
async fn an_outage_shows_in_the_conditions_holds_a_deletion_and_heals() {
    let (ns, mut postgres) = tokio::join!(PLANE.namespace(), Postgres::new());
    let operator = ns.run(operator(&postgres)).await;
    let login = provision(&ns, "shop", "Retain").await;
    provision(&ns, "doomed", "Delete").await;

    postgres.stop().await;
    let says = |text: &'static str| move |db: &Database| json!(db.status).to_string().contains(text);
    ns.wait_until("shop", says("error connecting to server")).await;
    ns.wait_condition::<Database>("shop", "Ready", "False").await;
    ns.delete::<Database>("doomed").await;
    ns.wait_until("doomed", says("cannot remove")).await;

    postgres.start().await;
    ns.wait_ready::<Database>("shop").await;
    ns.wait_gone::<Database>("doomed").await;
    assert!(login.connect(&postgres).await.is_some());
    assert_eq!(postgres.holdings("doomed").await, [""; 0]);
    assert!(!operator.logs().contains("canary"));
}

#[tokio::test]
async fn an_encoding_is_set_once_and_stays_data() {
    let (ns, postgres) = tokio::join!(PLANE.namespace(), postgres());
    let _operator = ns.run(operator(postgres)).await;
    let stalls = async |encoding: &str, because: &str| {
        apply_database(&ns, "shop", json!({"encoding": encoding})).await;
        let why = ns.wait_condition::<Database>("shop", "Stalled", "True").await;
        assert!(why.contains(because), "{why}");
    };
    stalls("UTF8' OWNER postgres --", "is not an encoding").await;
    stalls("SJIS", "is not an encoding").await;
    assert_eq!(postgres.holdings(ns.name()).await, [format!("role k8s_{}_shop", ns.name())]);

    apply_database(&ns, "shop", json!({"encoding": "iso-8859-1"})).await;
    ns.wait_ready::<Database>("shop").await;
    stalls("UTF8", "set it back to LATIN1").await;
    let client = Login::of(&ns, "shop").await.connect(postgres).await.unwrap();
    assert_eq!(client.query_one("SHOW server_encoding", &[]).await.unwrap().get::<_, &str>(0), "LATIN1");
}

#[tokio::test]
async fn a_missing_or_malformed_url_is_refused_without_being_quoted() {
    let ns = PLANE.namespace().await;
    for url in [None, Some(""), Some("postgres://operator:canary@127.0.0.1:port")] {
        let why = TestOperator::start(ns.proxy(), operator_for(url.map(Into::into))).failure().await;
        assert!(why.contains("--database-url") && !why.contains("canary"), "{why}");
    }
}
