//! A Kubernetes operator SDK. A reconciler reads and declares; the SDK remembers both.
#![deny(missing_docs)]

mod cache;
mod cluster;
mod context;
mod controller;
mod dependents;
mod error;
#[cfg(test)]
mod fuzz;
mod key;
mod metrics;
mod operator;
mod owned;
mod redact;
mod schedule;
mod selector;
mod sources;

pub use k8s_openapi;
pub use kube;
pub use prometheus_client;

#[cfg(feature = "webhooks")]
pub use self::operator::{Admission, Webhook};
pub use self::{
    cache::Scope,
    context::{Context, Given, Outcome, Query, Watch},
    controller::{Controller, Reconciler},
    dependents::{Dependent, External, ExternalRef},
    error::{Error, ErrorKind, Failure, Result},
    key::{Held, Key, Kind, Lookup, Object},
    operator::{Handle, Operator, Plan},
    sources::{Source, Trigger},
};

/// Compiles the code in the manual.
#[cfg(doctest)]
mod manual {
    macro_rules! pages {
        ($($page:ident: $path:literal,)*) => {$(
            #[doc = include_str!(concat!("../../../", $path))]
            mod $page {}
        )*};
    }
    pages! {
        base_api: "docs/base-api.md",
        dependents: "docs/dependents.md",
        external: "docs/external.md",
        migrating: "docs/migrating.md",
        production: "docs/production.md",
        readme: "README.md",
        recipes: "docs/recipes.md",
        reconcilers: "docs/reconcilers.md",
        scope: "docs/scope.md",
        tutorial: "docs/tutorial.md",
    }
    #[cfg(feature = "webhooks")]
    pages! {
        webhooks: "docs/webhooks.md",
    }
}

#[doc(hidden)]
pub mod __private {
    pub use serde_json::json;

    use crate::{Error, ErrorKind, cache::json::parse, redact};

    pub fn from_json<K: serde::de::DeserializeOwned>(json: serde_json::Value) -> Result<K, Error> {
        let refuse = |why: String| {
            Error::new(
                ErrorKind::Rejected,
                format_args!(
                    "`object!` cannot make a {}: {why}",
                    std::any::type_name::<K>().rsplit("::").next().unwrap_or_default()
                ),
            )
        };
        let mut unknown = None;
        let mut note = |path: serde_ignored::Path<'_>| _ = unknown.get_or_insert_with(|| path.to_string());
        let object = K::deserialize(serde_ignored::Deserializer::new(&json, &mut note))
            .map_err(|error| refuse(parse::<K>(&json.to_string()).err().unwrap_or_else(|| redact::serde(&error))))?;
        unknown.map_or(Ok(object), |path| Err(refuse(format!("{}: no such field", path.replace("?.", "")))))
    }
}

/// Makes a typed object from JSON, as it would stand in a manifest. A field that the type does not have, or a value
/// of the wrong type, is an error that names its path.
///
/// ```
/// # use trueup::{Result, k8s_openapi::api::core::v1::Service, object};
/// fn service(name: &str) -> Result<Service> {
///     object!({"metadata": {"name": name}, "spec": {"selector": {"app": name}, "ports": [{"port": 80}]}})
/// }
/// # assert!(service("a").is_ok());
/// ```
#[macro_export]
macro_rules! object {
    ($($json:tt)+) => {
        $crate::__private::from_json($crate::__private::json!($($json)+)).map_err($crate::Failure::from)
    };
}
