//! The connection to PostgreSQL. Values go in as parameters, and through `escape` where a statement takes none.

use std::time::Duration;

use deadpool_postgres::{
    Manager, Pool, Runtime,
    tokio_postgres::{Config, NoTls, Row, types::ToSql},
};
use trueup::{ExternalRef, Failure, Result};

/// The error never quotes the URL, which holds a password.
pub(crate) fn config(url: Option<&str>) -> Result<Config> {
    let config = url.and_then(|url| url.parse::<Config>().ok());
    let config = config.filter(|config| !config.get_hosts().is_empty() || !config.get_hostaddrs().is_empty());
    Ok(config.ok_or("set --database-url or DATABASE_URL to postgres://USER:PASSWORD@HOST/DATABASE")?)
}

/// Somebody else has our name. No watch shows when that ends, so the SDK tries again with backoff.
pub(crate) fn not_ours(what: &str, name: &str) -> Failure {
    let remedy = "drop it, or give this Database another name";
    Failure::waiting(format!("the {what} {name} exists and is left untouched, as it is not this Database's: {remedy}"))
        .reason("NotOurs")
}

#[derive(Clone)]
pub(crate) struct Server(Pool);

impl Server {
    /// Connects at first use, and again after an outage.
    pub(crate) fn new(config: Config) -> Self {
        let pool = Pool::builder(Manager::new(config, NoTls)).max_size(8).create_timeout(Some(Duration::from_secs(10)));
        Self(pool.runtime(Runtime::Tokio1).build().expect("the pool has a runtime for its timeout"))
    }

    async fn client(&self) -> Result<deadpool_postgres::Client> {
        self.0.get().await.map_err(|error| Failure::from(error).reason("NoConnection"))
    }

    pub(crate) async fn row(&self, query: &str, values: &[&(dyn ToSql + Sync)]) -> Result<Option<Row>> {
        let client = self.client().await?;
        Ok(client.query(&client.prepare_cached(query).await?, values).await?.pop())
    }

    /// Several statements run as one transaction.
    pub(crate) async fn run(&self, statements: &str) -> Result<()> {
        Ok(self.client().await?.batch_execute(statements).await?)
    }

    /// As [`run`](Self::run), so that [`check_not_creating`](Self::check_not_creating) can see it.
    pub(crate) async fn create(&self, resource: &ExternalRef, statements: &str) -> Result<()> {
        self.run(&format!("/* {} */ {statements}", resource.key)).await
    }

    /// A statement outlives the operator that sent it. Until it ends, nobody can say whether its resource exists.
    pub(crate) async fn check_not_creating(&self, resource: &ExternalRef) -> Result<()> {
        let query = "SELECT FROM pg_stat_activity WHERE usename = session_user AND state = 'active' \
                     AND starts_with(query, '/* ' || $1::text)";
        match self.row(query, &[&resource.key]).await? {
            Some(_) => Err(format!("{} is still being created", resource.identity).into()),
            None => Ok(()),
        }
    }
}
