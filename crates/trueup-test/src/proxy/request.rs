//! A request in Kubernetes terms, read from its method and URL, and the patterns that pick requests out.

use std::{fmt, sync::Arc};

use bytes::Bytes;
use http::{HeaderMap, Method, header::CONTENT_TYPE};
use serde_json::Value;

/// One recorded request. It displays as `VERB RESOURCE[/SUBRESOURCE] [NAME]`, such as `patch webpages/status home`.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Request {
    /// Its place in the order of arrival at the proxy.
    pub id: u64,
    /// `get`, `list`, `watch`, `create`, `update`, `patch`, `delete` or `deletecollection`. An apply is a `patch`.
    pub verb: &'static str,
    /// The API group; empty for the core group.
    pub group: String,
    /// The API version, without the group.
    pub version: String,
    /// The plural name, such as `configmaps`; empty for discovery and other paths.
    pub resource: String,
    /// Such as `status`.
    pub subresource: Option<String>,
    /// `None` for a cluster-scoped kind, or all namespaces.
    pub namespace: Option<String>,
    /// The object's name; for a `create`, from the body.
    pub name: Option<String>,
    /// Whether the server was told to store nothing.
    pub dry_run: bool,
    /// The path and query.
    pub uri: http::Uri,
    /// The request's headers.
    pub headers: HeaderMap,
    /// The request's body.
    pub body: Bytes,
    /// The HTTP status, once there is one, even if a fault kept it from the caller.
    pub status: Option<u16>,
    /// The size of the response's body so far.
    pub response_bytes: usize,
}

impl Request {
    pub(super) fn parse(head: &http::request::Parts, body: Bytes) -> Self {
        let mut request = Self { uri: head.uri.clone(), headers: head.headers.clone(), body, ..Self::default() };
        let path: Vec<_> = head.uri.path().split('/').filter(|segment| !segment.is_empty()).collect();
        let (group, version, rest) = match path[..] {
            ["api", version, ref rest @ ..] => ("", version, rest),
            ["apis", group, version, ref rest @ ..] => (group, version, rest),
            _ => ("", "", &[][..]),
        };
        let (namespace, rest) = match rest {
            ["namespaces", _, "status" | "finalize"] => (None, rest),
            ["namespaces", namespace, rest @ ..] if !rest.is_empty() => (Some(namespace.to_string()), rest),
            _ => (None, rest),
        };
        let segment = |index: usize| rest.get(index).map(ToString::to_string);
        (request.group, request.version, request.namespace) = (group.into(), version.into(), namespace);
        (request.resource, request.name, request.subresource) =
            (segment(0).unwrap_or_default(), segment(1), segment(2));
        request.dry_run = request.query("dryRun").is_some();
        request.verb = match head.method {
            Method::POST => "create",
            Method::PUT => "update",
            Method::PATCH => "patch",
            Method::DELETE if request.name.is_some() => "delete",
            Method::DELETE => "deletecollection",
            _ if matches!(request.query("watch").as_deref(), Some("true" | "1")) => "watch",
            _ if request.name.is_some() || request.resource.is_empty() => "get",
            _ => "list",
        };
        if head.method == Method::DELETE {
            request.dry_run |= request.json()["dryRun"].as_array().is_some_and(|modes| !modes.is_empty());
        } else if head.method == Method::POST && request.name.is_none() {
            request.name = request.json()["metadata"]["name"].as_str().map(Into::into);
        }
        request
    }

    /// A query parameter, such as `labelSelector`.
    pub fn query(&self, key: &str) -> Option<String> {
        let mut pairs = form_urlencoded::parse(self.uri.query()?.as_bytes());
        pairs.find(|(name, _)| name == key).map(|(_, value)| value.into_owned())
    }

    /// The body as JSON; null if it is something else.
    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_default()
    }

    /// Whether it is a server-side apply.
    pub fn is_apply(&self) -> bool {
        self.headers.get(CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"application/apply-patch"))
    }

    /// Whether it is about a Lease.
    pub fn is_lease(&self) -> bool {
        self.group == "coordination.k8s.io" && self.resource == "leases"
    }

    /// Whether it is about an Event, in either API group.
    pub fn is_event(&self) -> bool {
        self.resource == "events" && matches!(&*self.group, "" | "events.k8s.io")
    }

    /// Whether it asks for a change. Dry runs, access reviews and requests about Leases do not count.
    pub fn is_write(&self) -> bool {
        let review = matches!(&*self.group, "authorization.k8s.io" | "authentication.k8s.io");
        !(matches!(self.verb, "get" | "list" | "watch") || self.dry_run || review || self.is_lease())
    }

    /// The resource, with its subresource if there is one.
    pub(crate) fn target(&self) -> String {
        match &self.subresource {
            Some(subresource) => format!("{}/{subresource}", self.resource),
            None if self.resource.is_empty() => self.uri.path().into(),
            None => self.resource.clone(),
        }
    }
}

impl fmt::Display for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.verb, self.target())?;
        // An Event's name is generated, so no test could state it.
        self.name.iter().filter(|_| !self.is_event()).try_for_each(|name| write!(f, " {name}"))
    }
}

/// Picks requests out. A resource is a plural name such as `"webpages"`, which does not match `"webpages/status"`.
#[derive(Clone)]
#[must_use]
pub struct Match(Arc<dyn Fn(&Request) -> bool + Send + Sync>);

impl Match {
    /// Every request.
    pub fn all() -> Self {
        Self(Arc::new(|_| true))
    }

    /// Every request that [`is_write`](Request::is_write).
    pub fn writes() -> Self {
        Self::all().when(Request::is_write)
    }

    /// Any verb on a resource.
    pub fn resource(resource: &str) -> Self {
        let resource = resource.to_owned();
        Self::all().when(move |request| request.target() == resource)
    }

    /// Any [write](Request::is_write) to a resource.
    pub fn write(resource: &str) -> Self {
        Self::resource(resource).when(Request::is_write)
    }

    /// Reading one object.
    pub fn get(resource: &str) -> Self {
        Self::verb("get", resource)
    }

    /// Listing a resource.
    pub fn list(resource: &str) -> Self {
        Self::verb("list", resource)
    }

    /// Watching a resource.
    pub fn watch(resource: &str) -> Self {
        Self::verb("watch", resource)
    }

    /// A POST. An object made by an apply is matched by [`patch`](Self::patch) instead.
    pub fn create(resource: &str) -> Self {
        Self::verb("create", resource)
    }

    /// A PUT.
    pub fn update(resource: &str) -> Self {
        Self::verb("update", resource)
    }

    /// A patch of any type, applies included.
    pub fn patch(resource: &str) -> Self {
        Self::verb("patch", resource)
    }

    /// Deleting one object.
    pub fn delete(resource: &str) -> Self {
        Self::verb("delete", resource)
    }

    /// Narrows it to one object's name.
    pub fn named(self, name: &str) -> Self {
        let name = Some(name.to_owned());
        self.when(move |request| request.name == name)
    }

    /// Narrows it to one namespace.
    pub fn in_namespace(self, namespace: &str) -> Self {
        let namespace = Some(namespace.to_owned());
        self.when(move |request| request.namespace == namespace)
    }

    /// Narrows it by any test. The test must not call the proxy.
    pub fn when(self, test: impl Fn(&Request) -> bool + Send + Sync + 'static) -> Self {
        Self(Arc::new(move |request| self.matches(request) && test(request)))
    }

    /// Whether it picks `request`.
    pub fn matches(&self, request: &Request) -> bool {
        (self.0)(request)
    }

    fn verb(verb: &'static str, resource: &str) -> Self {
        Self::resource(resource).when(move |request| request.verb == verb)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(method: &str, uri: &str, body: &'static str) -> Request {
        let (head, ()) = http::Request::builder().method(method).uri(uri).body(()).unwrap().into_parts();
        Request::parse(&head, body.into())
    }

    #[test]
    fn a_url_is_read_as_the_api_server_reads_it() {
        for (method, uri, shown, namespace) in [
            ("GET", "/api/v1/namespaces", "list namespaces", None),
            ("GET", "/api/v1/namespaces/shop", "get namespaces shop", None),
            ("PUT", "/api/v1/namespaces/shop/finalize", "update namespaces/finalize shop", None),
            ("GET", "/api/v1/namespaces/shop/pods?&watch=true", "watch pods", Some("shop")),
            ("GET", "/api/v1/pods?watch=false", "list pods", None),
            ("PATCH", "/apis/example.com/v1/namespaces/shop/pages/a/status", "patch pages/status a", Some("shop")),
            ("DELETE", "/api/v1/namespaces/shop/pods", "deletecollection pods", Some("shop")),
            ("GET", "/apis/apps/v1", "get /apis/apps/v1", None),
        ] {
            let request = parse(method, uri, "");
            assert_eq!((&*request.to_string(), request.namespace.as_deref()), (shown, namespace));
        }
    }

    #[test]
    fn dry_runs_and_leases_are_not_writes() {
        let pod = "/api/v1/namespaces/shop/pods/a";
        assert!(parse("DELETE", pod, "{}").is_write());
        assert!(!parse("DELETE", pod, r#"{"dryRun":["All"]}"#).is_write());
        assert!(!parse("PATCH", &format!("{pod}?dryRun=All"), "{}").is_write());
        assert!(!parse("PUT", "/apis/coordination.k8s.io/v1/namespaces/shop/leases/a", "{}").is_write());
    }
}
