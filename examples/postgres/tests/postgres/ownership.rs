//! Whose a database is, and when it may be dropped.

use k8s_openapi::api::core::v1::Secret;
use postgres_operator::Database;
use serde_json::json;

use crate::{Login, PLANE, apply_database, delete, operator, postgres, provision};

#[tokio::test]
async fn namesakes_in_two_namespaces_and_long_names_stay_apart() {
    let (ns, postgres) = tokio::join!(PLANE.namespace(), postgres());
    let other = ns.sibling(&[]).await;
    let _operators = [ns.run(operator(postgres)).await, other.run(operator(postgres)).await];
    let [one, two] = ["1", "2"].map(|last| format!("select.from--{}-{last}", "x".repeat(80)));
    let ours = provision(&ns, &one, "Delete").await;
    let neighbours = [provision(&other, &one, "Delete").await, provision(&ns, &two, "Delete").await];

    for login in &neighbours {
        assert!(Login { database: ours.database.clone(), ..login.clone() }.connect(postgres).await.is_none());
    }
    let theirs = &neighbours[0];
    let forged = json!({"stringData": {"username": theirs.username, "database": theirs.database}});
    ns.patch::<Secret>(&format!("{one}-credentials"), forged).await;
    delete(&ns, &one).await;
    assert_eq!(postgres.holdings(&ours.database).await, [""; 0]);
    for login in &neighbours {
        login.run(postgres, "CREATE TABLE orders (id int)").await;
    }
}

#[tokio::test]
async fn what_it_did_not_create_is_never_taken_or_dropped() {
    let (ns, postgres) = tokio::join!(PLANE.namespace(), postgres());
    let _operator = ns.run(operator(postgres)).await;
    let [database, role, swapped] = ["database", "role", "swapped"].map(|name| format!("k8s_{}_{name}", ns.name()));
    // The operator has the right to drop each of these.
    postgres.run(&format!("CREATE DATABASE {database} OWNER operator")).await;
    postgres.run(&format!("CREATE ROLE {role} ADMIN operator")).await;
    provision(&ns, "swapped", "Delete").await;
    let swap =
        format!("ALTER DATABASE {swapped} RENAME TO old_{swapped}; ALTER DATABASE new_{swapped} RENAME TO {swapped}");
    postgres.run(&format!("CREATE DATABASE new_{swapped} OWNER operator")).await;
    postgres.run(&format!("{swap}; ALTER DATABASE old_{swapped} OWNER TO operator")).await;

    for name in ["database", "role", "swapped"] {
        apply_database(&ns, name, json!({"deletionPolicy": "Delete"})).await;
        ns.wait_until::<Database>(name, |db| json!(db.status).to_string().contains("NotOurs")).await;
        delete(&ns, name).await;
    }
    let of_operator = |name: &str| format!("database {name} of operator");
    let left = [of_operator(&database), of_operator(&swapped), of_operator(&format!("old_{swapped}"))];
    assert_eq!(postgres.holdings(ns.name()).await, [&left[..], &[format!("role {role}")]].concat());
}

#[tokio::test]
async fn a_retained_database_keeps_its_credentials_and_returns_only_to_their_holder() {
    let (ns, postgres) = tokio::join!(PLANE.namespace(), postgres());
    let _operator = ns.run(operator(postgres)).await;
    apply_database(&ns, "shop", json!({})).await;
    ns.wait_ready::<Database>("shop").await;
    let login = Login::of(&ns, "shop").await;
    login.run(postgres, "CREATE TABLE orders (id int)").await;

    delete(&ns, "shop").await;
    assert_eq!(ns.get::<Secret>("shop-credentials").await.metadata.owner_references, None);
    login.run(postgres, "SELECT FROM orders").await;
    assert_eq!(provision(&ns, "shop", "Retain").await, login);

    delete(&ns, "shop").await;
    ns.delete::<Secret>("shop-credentials").await;
    apply_database(&ns, "shop", json!({"deletionPolicy": "Delete"})).await;
    ns.wait_until::<Database>("shop", |db| json!(db.status).to_string().contains("NotOurs")).await;
    delete(&ns, "shop").await;
    login.run(postgres, "SELECT FROM orders").await;
}

#[tokio::test]
async fn the_policy_at_the_time_of_deletion_counts_even_if_no_pass_saw_it() {
    let (ns, postgres) = tokio::join!(PLANE.namespace(), postgres());
    let operator = ns.run(operator(postgres)).await;
    let (spared, doomed) = (provision(&ns, "spared", "Delete").await, provision(&ns, "doomed", "Retain").await);

    operator.stop().await;
    for (name, policy) in [("spared", "Retain"), ("doomed", "Delete")] {
        apply_database(&ns, name, json!({"deletionPolicy": policy})).await;
        ns.delete::<Database>(name).await;
    }
    operator.restart().await;
    ns.wait_gone::<Database>("spared").await;
    ns.wait_gone::<Database>("doomed").await;
    assert!(spared.connect(postgres).await.is_some());
    assert_eq!(postgres.holdings(&doomed.database).await, [""; 0]);
    assert_eq!(ns.names::<Secret>().await, ["spared-credentials"]);
}
