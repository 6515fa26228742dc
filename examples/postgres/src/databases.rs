//! Databases. `CREATE DATABASE` shares a transaction with nothing, and an owner can edit the comment, so what marks one
//! as ours is its OID: we choose it from the name, where anybody else gets the next free one.

use std::time::Duration;

use postgres_protocol::escape::{escape_identifier, escape_literal};
use trueup::{External, ExternalRef, Failure, Result};

use crate::{
    digest,
    server::{Server, not_ours},
};

pub(crate) struct Databases(pub(crate) Server);

pub(crate) struct Wanted {
    /// Also the name of the role that owns it, and its ID.
    pub(crate) name: String,
    pub(crate) encoding: String,
}

#[derive(PartialEq)]
pub(crate) struct Found {
    is_marked: bool,
    owner: String,
    encoding: String,
    is_private: bool,
}

/// From the upper half of the range, far from where PostgreSQL starts counting, and never its last value.
fn oid(name: &str) -> u32 {
    (1 << 31) + (digest(name) % ((1 << 31) - 1)) as u32
}

impl Databases {
    async fn named(&self, name: &str) -> Result<Option<Found>> {
        let query = "SELECT oid = $2, pg_get_userbyid(datdba), pg_encoding_to_char(encoding), \
                     datallowconn AND NOT has_database_privilege('public', oid, 'CONNECT') \
                     FROM pg_database WHERE datname = $1";
        let Some(row) = self.0.row(query, &[&name, &oid(name)]).await? else { return Ok(None) };
        let (is_marked, is_private) = (row.try_get(0)?, row.try_get(3)?);
        Ok(Some(Found { is_marked, owner: row.try_get(1)?, encoding: row.try_get(2)?, is_private }))
    }

    /// PostgreSQL's own spelling of an encoding, and whether the server's default locale is made for it.
    async fn encoding(&self, given: &str) -> Result<(String, bool)> {
        // Those from SJIS on are for clients only.
        let query = "SELECT pg_encoding_to_char(wanted), encoding = wanted \
                     FROM pg_database, pg_char_to_encoding($1::text::name) wanted \
                     WHERE datname = 'template0' AND wanted >= 0 AND wanted < pg_char_to_encoding('SJIS')";
        let row = if given.contains('\0') { None } else { self.0.row(query, &[&given]).await? };
        let row =
            row.ok_or_else(|| Failure::terminal(format!("{given:?} is not an encoding for a database: try UTF8")))?;
        Ok((row.try_get(0)?, row.try_get(1)?))
    }

    /// Lets in its owner, and no other tenant.
    async fn hand_over(&self, name: &str) -> Result<()> {
        let name = escape_identifier(name);
        let owned = format!("ALTER DATABASE {name} OWNER TO {name}; REVOKE ALL ON DATABASE {name} FROM PUBLIC");
        self.0.run(&format!("{owned}; ALTER DATABASE {name} ALLOW_CONNECTIONS true")).await
    }
}

impl External for Databases {
    type Desired = Wanted;
    type Observed = Found;

    const LAG: Duration = Duration::ZERO;

    fn identity(&self, wanted: &Wanted) -> String {
        wanted.name.clone()
    }

    async fn create(&self, resource: &ExternalRef, wanted: &Wanted) -> Result<String> {
        match self.named(&wanted.name).await? {
            // It was retained, with the role that has just proved to be ours.
            Some(found) if found.is_marked && found.owner == wanted.name => {
                self.update(&wanted.name, wanted, &found).await?;
            }
            Some(_) => return Err(not_ours("database", &wanted.name)),
            None => {
                let (encoding, is_default) = self.encoding(&wanted.encoding).await?;
                let (name, encoding) = (escape_identifier(&wanted.name), escape_literal(&encoding));
                let locale = if is_default { "" } else { "LOCALE_PROVIDER libc LOCALE 'C'" };
                let options = format!("OID {} ENCODING {encoding} {locale} ALLOW_CONNECTIONS false", oid(&wanted.name));
                self.0
                    .create(resource, &format!("CREATE DATABASE {name} OWNER {name} TEMPLATE template0 {options}"))
                    .await?;
                self.hand_over(&wanted.name).await?;
            }
        }
        Ok(wanted.name.clone())
    }

    async fn find(&self, resource: &ExternalRef) -> Result<Option<String>> {
        self.0.check_not_creating(resource).await?;
        Ok(self.observe(&resource.identity).await?.map(|found| found.owner).filter(|owner| *owner == resource.identity))
    }

    async fn observe(&self, name: &str) -> Result<Option<Found>> {
        Ok(self.named(name).await?.filter(|found| found.is_marked))
    }

    fn matches(&self, wanted: &Wanted, found: &Found) -> bool {
        let plain = |name: &str| name.replace(['-', '_'], "").to_uppercase();
        found.is_private && found.owner == wanted.name && plain(&found.encoding) == plain(&wanted.encoding)
    }

    async fn update(&self, name: &str, wanted: &Wanted, found: &Found) -> Result<()> {
        self.hand_over(name).await?;
        if self.encoding(&wanted.encoding).await?.0 != found.encoding {
            let why = format!("a database's encoding cannot change: set it back to {}", found.encoding);
            return Err(Failure::terminal(why).reason("Immutable"));
        }
        Ok(())
    }

    async fn delete(&self, name: &str) -> Result<()> {
        self.0.run(&format!("DROP DATABASE IF EXISTS {} WITH (FORCE)", escape_identifier(name))).await
    }
}
