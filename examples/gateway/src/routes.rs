//! The routing table. An Ingress enters it whole or not at all, and never displaces one that is there.

use std::{
    collections::{BTreeMap, HashMap},
    net::SocketAddr,
    sync::Arc,
};

use k8s_openapi::api::{
    core::v1::{Service, ServicePort},
    networking::v1::{Ingress, IngressBackend},
};
use trueup::{Context, Key};

/// Escaped, a path must fit the 4 kB that nginx allows a word.
const LONGEST_PATH: usize = 1024;

#[derive(Default)]
pub(crate) struct Routes<'a> {
    pub(crate) table: BTreeMap<Route<'a>, SocketAddr>,
    /// By namespace and name, since many routes share a Service.
    services: HashMap<(&'a str, &'a str), Option<Arc<Service>>>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Route<'a> {
    /// Empty for any host that no other route names.
    pub(crate) host: &'a str,
    /// A prefix has no slash at its end.
    pub(crate) path: &'a str,
    pub(crate) exact: bool,
}

/// Why an Ingress is not served.
pub(crate) struct Refusal {
    pub(crate) reason: &'static str,
    pub(crate) message: String,
}

fn refuse(reason: &'static str, message: impl Into<String>) -> Refusal {
    Refusal { reason, message: message.into() }
}

impl<'a> Routes<'a> {
    pub(crate) fn add(&mut self, ingress: &'a Ingress, cx: &Context<()>) -> Result<(), Refusal> {
        let namespace = ingress.metadata.namespace.as_deref().unwrap_or_default();
        let mut own = BTreeMap::new();
        for (route, backend) in wanted(ingress)? {
            let target = self.resolve(namespace, backend, cx)?;
            let named = || format!("the path {:?} of the host {:?}", route.path, route.host);
            if self.table.contains_key(&route) {
                return Err(refuse("Conflict", format!("an older Ingress has {}: choose another", named())));
            }
            if own.insert(route, target).is_some_and(|other| other != target) {
                return Err(refuse("Invalid", format!("{} has two backends: remove one", named())));
            }
        }
        self.table.extend(own);
        Ok(())
    }

    fn resolve(
        &mut self,
        namespace: &'a str,
        backend: &'a IngressBackend,
        cx: &Context<()>,
    ) -> Result<SocketAddr, Refusal> {
        let backend = backend.service.as_ref().ok_or_else(|| refuse("Invalid", "each backend must be a Service"))?;
        let name = backend.name.as_str();
        let unusable = |why| refuse("NoBackend", format!("the Service {namespace}/{name} {why}"));
        // After a failed read the context writes nothing, so that cannot pass for a missing Service.
        let read = || cx.get(Key::<Service>::new(name).in_namespace(namespace)).ok().flatten();
        let service = self.services.entry((namespace, name)).or_insert_with(read);
        let spec = service.as_ref().and_then(|service| service.spec.as_ref());
        let spec = spec.ok_or_else(|| unusable("does not exist"))?;

        let is_wanted = |port: &&ServicePort| {
            let wanted = backend.port.as_ref();
            wanted.is_some_and(|it| it.number == Some(port.port) || (it.name.is_some() && it.name == port.name))
        };
        let port = spec.ports.iter().flatten().find(is_wanted).and_then(|port| port.port.try_into().ok());
        // nginx would not start with a name that it cannot resolve.
        let ip = spec.cluster_ip.as_ref().and_then(|ip| ip.parse().ok());
        let ip = ip.ok_or_else(|| unusable("has no cluster IP"))?;
        Ok(SocketAddr::new(ip, port.ok_or_else(|| unusable("has no such port"))?))
    }
}

/// The API server has checked that hosts are DNS names. A path can be nearly anything.
fn wanted(ingress: &Ingress) -> Result<Vec<(Route<'_>, &IngressBackend)>, Refusal> {
    let Some(spec) = &ingress.spec else { return Ok(Vec::new()) };
    if spec.tls.as_ref().is_some_and(|tls| !tls.is_empty()) {
        return Err(refuse("Invalid", "this gateway has no TLS: remove `spec.tls` to be served over plain HTTP"));
    }
    let anything = Route { host: "", path: "", exact: false };
    let mut routes: Vec<_> = spec.default_backend.iter().map(|backend| (anything, backend)).collect();
    for rule in spec.rules.iter().flatten() {
        for entry in rule.http.iter().flat_map(|http| &http.paths) {
            let (path, exact) = (entry.path.as_deref().unwrap_or_default(), entry.path_type == "Exact");
            if path.len() > LONGEST_PATH || path.contains(char::is_control) {
                let rule = format!("a path may have up to {LONGEST_PATH} bytes, and no control characters");
                return Err(refuse("Invalid", rule));
            }
            let path = if exact { path } else { path.trim_end_matches('/') };
            routes.push((Route { host: rule.host.as_deref().unwrap_or_default(), path, exact }, &entry.backend));
        }
    }
    Ok(routes)
}
