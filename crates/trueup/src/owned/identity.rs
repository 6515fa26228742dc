//! The names by which an installation and its controllers are known in a cluster. All are stored formats.

use sha2::{Digest, Sha256};

use crate::{cache::MANAGER_PREFIX, key::Name};

/// On a primary, `"true"` stops all work on it.
pub(crate) const PAUSED: &str = "trueup.dev/paused";
/// On a primary that is being deleted, `"true"` lets it go without cleanup.
pub(crate) const SKIP_CLEANUP: &str = "trueup.dev/skip-cleanup";
/// On a primary, the keys of external resources to stop tracking.
pub(crate) const FORGET: &str = "trueup.dev/forget";
/// On an owned object, `disabled` exempts it from pruning.
pub(super) const PRUNE: &str = "trueup.dev/prune";

/// The first 128 bits of the SHA-256 of `parts`, each followed by a zero byte, in hexadecimal.
pub(crate) fn digest(parts: &[&str]) -> String {
    let sum = parts.iter().fold(Sha256::new(), |sum, part| sum.chain_update(part).chain_update([0])).finalize();
    sum.iter().take(16).map(|byte| format!("{byte:02x}")).collect()
}

#[derive(Clone, Debug)]
pub(crate) struct Installation {
    /// `operator/instance`.
    pub(crate) name: String,
    /// Stands for the name where only a few letters and digits fit.
    pub(crate) id: String,
    /// The name of the ledger and of the Lease.
    pub(crate) object_name: String,
}

impl Installation {
    /// The label by which owned objects are watched.
    pub(crate) const LABEL: &str = "trueup.dev/installation";

    pub(crate) fn new(operator: &str, instance: &str) -> Self {
        let id = digest(&[operator, instance])[..12].to_owned();
        Self { name: format!("{operator}/{instance}"), object_name: format!("{operator}-{id}"), id }
    }
}

/// One controller of one installation.
pub(crate) struct Identity {
    pub(crate) installation: Installation,
    /// Its name, then those that it had before.
    pub(crate) names: Vec<String>,
    /// For each name, its field manager, which is also the finalizer for cleanup.
    pub(crate) managers: Vec<String>,
    /// For each name, the finalizer for dependents.
    pub(crate) teardown_finalizers: Vec<String>,
    /// `managers`, and those of an operator that this one replaced.
    pub(crate) cleanup_finalizers: Vec<String>,
}

impl Identity {
    /// A finalizer's name may have 63 characters after the slash.
    pub(crate) const LONGEST_NAME: usize = 39;

    pub(crate) fn new(installation: Installation, names: Vec<String>, former_finalizers: &[String]) -> Self {
        let managers: Vec<_> = names.iter().map(|name| format!("{MANAGER_PREFIX}{name}-{}", installation.id)).collect();
        let teardown_finalizers = managers.iter().map(|manager| format!("{manager}.dependents")).collect();
        let cleanup_finalizers = [&managers, former_finalizers].concat();
        Self { installation, names, managers, teardown_finalizers, cleanup_finalizers }
    }

    pub(crate) fn name(&self) -> &str {
        self.names.first().map_or("", String::as_str)
    }

    pub(crate) fn manager(&self) -> &str {
        self.managers.first().map_or("", String::as_str)
    }

    pub(crate) fn is_finalizer(&self, finalizer: &str) -> bool {
        self.cleanup_finalizers.iter().chain(&self.teardown_finalizers).any(|ours| ours == finalizer)
    }

    /// How objects name this primary as theirs: the present form, then the former ones.
    pub(crate) fn owners(&self, primary: &Name) -> impl Iterator<Item = String> {
        self.names.iter().map(|name| [name, primary.as_str()].join("/"))
    }

    /// The primary that an object names, if it names this controller.
    pub(crate) fn primary_of(&self, owner: &str) -> Option<Name> {
        let (controller, primary) = owner.split_once('/')?;
        self.names.iter().any(|name| name == controller).then(|| Name::parse(primary))?
    }
}
