//! Gives each `Database` a role and a database in PostgreSQL, and a Secret to log in with.

mod databases;
mod roles;
mod server;

use std::time::Duration;

use k8s_openapi::{api::core::v1::Secret, apimachinery::pkg::apis::meta::v1::Condition};
use kube::{CustomResource, ResourceExt};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use trueup::{Context, Controller, Dependent, Failure, Operator, Reconciler, Result, object};

use self::{databases::Databases, roles::Roles, server::Server};

#[derive(CustomResource, Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[kube(group = "example.com", version = "v1", kind = "Database", namespaced, status = "DatabaseStatus")]
#[serde(rename_all = "camelCase")]
pub struct DatabaseSpec {
    /// One of PostgreSQL's encodings. It cannot change once the database exists.
    #[serde(default = "utf8")]
    pub encoding: String,
    /// What becomes of the database, its role and its Secret when this object is deleted.
    #[serde(default)]
    pub deletion_policy: DeletionPolicy,
}

fn utf8() -> String {
    "UTF8".into()
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
pub enum DeletionPolicy {
    #[default]
    Retain,
    Delete,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct DatabaseStatus {
    pub observed_generation: i64,
    pub conditions: Vec<Condition>,
}

#[derive(clap::Args, Clone)]
pub struct Flags {
    /// The server, and a role that may create roles and databases: postgres://USER:PASSWORD@HOST/DATABASE
    #[arg(long, env = "DATABASE_URL", hide_env_values = true, value_name = "URL")]
    pub database_url: Option<String>,
    /// How often to look for changes made in PostgreSQL
    #[arg(long, env = "POSTGRES_POLL_INTERVAL", default_value = "30s", value_parser = humantime::parse_duration)]
    pub poll_interval: Duration,
}

pub fn wire(operator: Operator, flags: Flags) -> Operator {
    // `crds` and `manifests` need no server, so only the set-up step refuses a missing one.
    let config = server::config(flags.database_url.as_deref());
    let server = Server::new(config.clone().unwrap_or_default());

    let retained = |db: &Database, _: &Context<Database>| Ok(db.spec.deletion_policy == DeletionPolicy::Retain);
    let credentials = Dependent::new("credentials", credentials).create_only().retain_when(retained);
    let role = Dependent::external("role", Roles(server.clone()), role).after(&credentials);
    let database = Dependent::external("database", Databases(server), database).after(&role);
    let databases = Controller::new("databases", Provisioner)
        .dependent(credentials)
        .dependent(role.poll(flags.poll_interval).retain_when(retained))
        .dependent(database.poll(flags.poll_interval).retain_when(retained))
        .conditions();
    operator.crd::<Database>().setup(async { config }).controller(databases)
}

struct Provisioner;

impl Reconciler for Provisioner {
    type Primary = Database;
}

fn credentials(db: &Database, _: &Context<Database>) -> Result<Secret> {
    let mut random = [0; 16];
    getrandom::fill(&mut random).map_err(|error| format!("cannot make a password: {error}"))?;
    let (name, password) = (sql_name(db), format!("{:032x}", u128::from_be_bytes(random)));
    object!({
        "metadata": {"name": secret_name(db)},
        "stringData": {"username": name, "password": password, "database": name},
    })
}

/// The name never comes from the Secret, where anybody who may edit that could put another tenant's.
fn role(db: &Database, cx: &Context<Database>) -> Result<[roles::Role; 1]> {
    let name = secret_name(db);
    let unusable = || Failure::waiting(format!("the Secret {name} has no password: delete it to get a new one"));
    let secret = cx.owned::<Secret>(&name)?.ok_or_else(unusable)?;
    let password = secret.data.as_ref().and_then(|data| data.get("password")).filter(|it| !it.0.is_empty());
    let password = password.ok_or_else(unusable)?.0.clone();
    let fingerprint = digest([secret.uid().unwrap_or_default().as_bytes(), &password].concat());
    Ok([roles::Role { name: sql_name(db), password, fingerprint: format!("{fingerprint:032x}") }])
}

fn database(db: &Database, _: &Context<Database>) -> Result<[databases::Wanted; 1]> {
    Ok([databases::Wanted { name: sql_name(db), encoding: db.spec.encoding.clone() }])
}

fn secret_name(db: &Database) -> String {
    format!("{}-credentials", db.name_any())
}

/// The name of both the role and the database. Names in Kubernetes are ASCII with no underscore, so no two meet here.
fn sql_name(db: &Database) -> String {
    let name = format!("k8s_{}_{}", db.namespace().unwrap_or_default(), db.name_any());
    // PostgreSQL would cut it after 63 bytes.
    if name.len() <= 63 { name } else { format!("{name:.45}__{:016x}", digest(&name) as u64) }
}

fn digest(bytes: impl AsRef<[u8]>) -> u128 {
    Sha256::digest(bytes)[..16].iter().fold(0, |number, byte| number << 8 | u128::from(*byte))
}
