//! Roles. Each carries a comment, which it cannot edit itself: its ID, and a fingerprint of its password.

use std::time::Duration;

use postgres_protocol::{
    escape::{escape_identifier, escape_literal},
    password::scram_sha_256,
};
use trueup::{External, ExternalRef, Result};

use crate::server::{Server, not_ours};

pub(crate) struct Roles(pub(crate) Server);

pub(crate) struct Role {
    pub(crate) name: String,
    pub(crate) password: Vec<u8>,
    /// Salted with the Secret's UID, since every role can read comments.
    pub(crate) fingerprint: String,
}

#[derive(PartialEq)]
pub(crate) struct Found {
    comment: String,
    can_log_in: bool,
}

impl Roles {
    async fn named(&self, name: &str) -> Result<Option<Found>> {
        let query = "SELECT coalesce(shobj_description(oid, 'pg_authid'), ''), rolcanlogin \
                     FROM pg_roles WHERE rolname = $1";
        let Some(row) = self.0.row(query, &[&name]).await? else { return Ok(None) };
        Ok(Some(Found { comment: row.try_get(0)?, can_log_in: row.try_get(1)? }))
    }
}

fn id_of(resource: &ExternalRef) -> String {
    format!("{}/{}", resource.identity, resource.key)
}

fn name_in(id: &str) -> &str {
    id.split_once('/').map_or(id, |(name, _)| name)
}

/// Only a hash of the password is sent, so it shows in no log.
fn settings(id: &str, role: &Role) -> String {
    let (name, comment) = (escape_identifier(&role.name), escape_literal(&format!("{id} {}", role.fingerprint)));
    let password = escape_literal(&scram_sha_256(&role.password));
    format!("ALTER ROLE {name} LOGIN PASSWORD {password}; COMMENT ON ROLE {name} IS {comment}")
}

impl External for Roles {
    type Desired = Role;
    type Observed = Found;

    const LAG: Duration = Duration::ZERO;

    fn identity(&self, role: &Role) -> String {
        role.name.clone()
    }

    async fn create(&self, resource: &ExternalRef, role: &Role) -> Result<String> {
        let create = match self.named(&role.name).await? {
            // As its member, the operator can hand it a database without being a superuser.
            None => format!("CREATE ROLE {} ROLE CURRENT_USER;", escape_identifier(&role.name)),
            // It was retained, together with this very Secret.
            Some(found) if found.comment.ends_with(&role.fingerprint) => String::new(),
            Some(_) => return Err(not_ours("role", &role.name)),
        };
        let id = id_of(resource);
        self.0.create(resource, &(create + &settings(&id, role))).await?;
        Ok(id)
    }

    async fn find(&self, resource: &ExternalRef) -> Result<Option<String>> {
        self.0.check_not_creating(resource).await?;
        let id = id_of(resource);
        Ok(self.observe(&id).await?.map(|_| id))
    }

    async fn observe(&self, id: &str) -> Result<Option<Found>> {
        Ok(self.named(name_in(id)).await?.filter(|found| found.comment.starts_with(id)))
    }

    fn matches(&self, role: &Role, found: &Found) -> bool {
        found.can_log_in && found.comment.ends_with(&role.fingerprint)
    }

    async fn update(&self, id: &str, role: &Role, _: &Found) -> Result<()> {
        self.0.run(&settings(id, role)).await
    }

    async fn delete(&self, id: &str) -> Result<()> {
        self.0.run(&format!("DROP ROLE IF EXISTS {}", escape_identifier(name_in(id)))).await
    }
}
