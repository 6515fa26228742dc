//! One request: how it is addressed, and what its refusal means.

use std::fmt::{self, Write as _};

use bytes::Bytes;
use http::{Method, header};
use kube::{client::Body, core::Status};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::{Account, LARGEST_OBJECT};
use crate::{
    Error, ErrorKind,
    key::{KindId, Name},
    redact,
};

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');
const JSON: &str = "application/json";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verb {
    Discover,
    Get,
    List,
    Watch,
    Create,
    Replace,
    Apply,
    Merge,
    Delete,
}

impl Verb {
    /// The verb in RBAC's terms, the HTTP method, and the type of the body.
    fn meaning(self) -> (&'static str, Method, &'static str) {
        match self {
            Self::Discover => ("discover", Method::GET, JSON),
            Self::Get => ("get", Method::GET, JSON),
            Self::List => ("list", Method::GET, JSON),
            Self::Watch => ("watch", Method::GET, JSON),
            Self::Create => ("create", Method::POST, JSON),
            Self::Replace => ("update", Method::PUT, JSON),
            Self::Apply => ("create or patch", Method::PATCH, "application/apply-patch+yaml"),
            Self::Merge => ("patch", Method::PATCH, "application/merge-patch+json"),
            Self::Delete => ("delete", Method::DELETE, JSON),
        }
    }
}

#[must_use]
pub(crate) struct Request<'a> {
    pub(crate) verb: Verb,
    kind: &'a KindId,
    namespace: &'a str,
    name: &'a str,
    subresource: &'a str,
    query: String,
    pub(crate) body: Bytes,
    metadata_only: bool,
    pub(super) account: Option<&'a Account>,
}

impl<'a> Request<'a> {
    pub(crate) fn new(verb: Verb, kind: &'a KindId, namespace: &'a str, name: &'a str) -> Self {
        let (query, body) = Default::default();
        Self { verb, kind, namespace, name, subresource: "", query, body, metadata_only: false, account: None }
    }

    pub(crate) fn on(verb: Verb, kind: &'a KindId, name: &'a Name) -> Self {
        Self::new(verb, kind, name.namespace(), name.name())
    }

    pub(crate) fn subresource(self, subresource: &'a str) -> Self {
        Self { subresource, ..self }
    }

    /// Sends it as this account. `None` is the operator itself.
    pub(crate) fn acting_as(self, account: Option<&'a Account>) -> Self {
        Self { account, ..self }
    }

    /// Adds a query parameter, unless its value is empty.
    pub(crate) fn param(mut self, key: &str, value: &str) -> Self {
        if !value.is_empty() {
            let separator = if self.query.is_empty() { '?' } else { '&' };
            _ = write!(self.query, "{separator}{key}={}", utf8_percent_encode(value, ESCAPED));
        }
        self
    }

    pub(crate) fn body(self, body: &serde_json::Value) -> Self {
        Self { body: serde_json::to_vec(body).unwrap_or_default().into(), ..self }
    }

    pub(crate) fn metadata_only(self, metadata_only: bool) -> Self {
        Self { metadata_only, ..self }
    }

    pub(super) fn to_http(&self, dry_run: bool) -> Result<http::Request<Body>, Error> {
        let invalid = |why: &str| Error::new(ErrorKind::Rejected, format_args!("cannot {self}: {why}"));
        if self.body.len() > LARGEST_OBJECT {
            return Err(invalid("it is larger than 32 MiB"));
        }
        let (_, method, content_type) = self.verb.meaning();
        let KindId { group, version, plural, .. } = self.kind;
        let mut uri = String::from(if group.is_empty() { "/api" } else { "/apis" });
        let namespaces = if self.namespace.is_empty() { "" } else { "namespaces" };
        let name = if self.verb == Verb::Create { "" } else { self.name };
        let parts = [group, version, namespaces, self.namespace, plural, name, self.subresource];
        let depth = if self.verb == Verb::Discover { 2 } else { parts.len() };
        for part in parts.into_iter().take(depth).filter(|part| !part.is_empty()) {
            if matches!(part, "." | "..") || part.contains(['/', '%']) {
                return Err(invalid("a name may not be a dot or two, nor hold / or %"));
            }
            _ = write!(uri, "/{}", utf8_percent_encode(part, ESCAPED));
        }
        uri += &self.query;
        if dry_run && method != Method::GET {
            uri += if self.query.is_empty() { "?dryRun=All" } else { "&dryRun=All" };
        }
        let accept = match (self.metadata_only, self.verb) {
            (false, _) => JSON,
            (true, Verb::List) => "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1",
            (true, _) => "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1",
        };
        let headers = [
            (header::ACCEPT, accept),
            (header::ACCEPT_ENCODING, "identity"),
            (header::CONTENT_TYPE, content_type),
            (header::USER_AGENT, concat!("trueup/", env!("CARGO_PKG_VERSION"))),
        ];
        let mut request = http::Request::new(self.body.clone().into());
        *request.method_mut() = method;
        *request.uri_mut() = uri.try_into().map_err(|_| invalid("its address is too long"))?;
        request.headers_mut().extend(headers.map(|(name, value)| (name, header::HeaderValue::from_static(value))));
        Ok(request)
    }

    pub(super) fn no_such_kind(&self) -> Error {
        let (kind, version) = (self.kind, self.kind.api_version());
        let remedy = "install its CRD (for the operator's own kinds, pipe its `crds` command to `kubectl apply -f -`)";
        Error::new(ErrorKind::NoSuchKind, format_args!("the cluster does not serve {kind} in {version}: {remedy}"))
    }

    pub(crate) fn refused(&self, code: u16, body: &[u8]) -> Error {
        let parsed = serde_json::from_slice::<Status>(body).ok();
        let about_object =
            parsed.as_ref().and_then(|status| status.details.as_ref()).is_some_and(|details| !details.name.is_empty());
        let status = parsed.unwrap_or_else(|| Status::failure(&format!("HTTP {code}"), "").with_code(code));
        let why = redact::status(&status, self.kind.is("", "Secret") && !self.body.is_empty());
        let causes = status.details.as_ref().map_or(&[][..], |details| &details.causes);
        let kind = match code {
            401 => {
                return Error::new(
                    ErrorKind::Forbidden,
                    format_args!("cannot {self}: the cluster does not accept our credentials; renew them"),
                );
            }
            403 if is_from_rbac(&status.message) => return self.lacks_right(&status.message),
            403 => ErrorKind::Forbidden,
            404 if !about_object && (self.subresource.is_empty() || self.name.is_empty()) => {
                return self.no_such_kind();
            }
            404 => ErrorKind::NotFound,
            409 | 410 => ErrorKind::Conflict,
            // How the server says that the UID precondition of an apply does not hold.
            422 if causes.iter().any(|cause| cause.field == "metadata.uid") => ErrorKind::Conflict,
            422 if !causes.is_empty() && causes.iter().all(|cause| is_immutability(&cause.message)) => {
                ErrorKind::Immutable
            }
            413 | 422 => ErrorKind::Rejected,
            500 if status.message.contains("failed to create typed patch object") => ErrorKind::Rejected,
            _ => ErrorKind::Unavailable,
        };
        Error::new(kind, format_args!("cannot {self}: {why}"))
    }

    fn lacks_right(&self, message: &str) -> Error {
        let user = message.split_once("User \"").and_then(|(_, rest)| rest.split('"').next()).unwrap_or("the operator");
        let verb = message.split_once("\" cannot ").and_then(|(_, rest)| rest.split(' ').next()).unwrap_or_default();
        let (plural, group) = (&self.kind.plural, &self.kind.group);
        if let Some(account) = self.account.filter(|_| verb == "impersonate") {
            let remedy = format!("grant {user} the verb \"impersonate\" on \"serviceaccounts\"");
            return Error::new(ErrorKind::Forbidden, format_args!("forbidden to act as {account}: {remedy}"));
        }
        let subresource = if self.subresource.is_empty() { String::new() } else { format!("/{}", self.subresource) };
        let remedy = format!("grant {user} the verb {verb:?} on \"{plural}{subresource}\" in the API group {group:?}");
        let hint = if self.account.is_none() { " (the `manifests` command prints the rights needed)" } else { "" };
        Error::new(ErrorKind::Forbidden, format_args!("forbidden to {self}: {remedy}{hint}"))
    }
}

/// Admission answers 403 too, in words of its own that may quote the object.
pub(super) fn is_from_rbac(message: &str) -> bool {
    let after_user = message.split_once("forbidden: User \"").and_then(|(_, rest)| rest.split_once('"'));
    after_user.is_some_and(|(_, rest)| rest.starts_with(" cannot "))
}

/// The server has no code for it, so this knows its phrases. Values are dropped first: they could hold one.
fn is_immutability(message: &str) -> bool {
    const PHRASES: [&str; 5] = [
        "immutable",
        "updates to statefulset spec",
        "pod updates may not change",
        "may not change once set",
        "cannot change roleRef",
    ];
    let message = redact::values(message);
    PHRASES.iter().any(|phrase| message.contains(phrase))
}

impl fmt::Display for Request<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ", self.verb.meaning().0)?;
        if !self.subresource.is_empty() {
            write!(f, "the {} of ", self.subresource)?;
        }
        match (self.namespace, self.name) {
            ("", "") => write!(f, "{}", self.kind),
            (namespace, "") => write!(f, "{} in the namespace {namespace}", self.kind),
            (namespace, name) => write!(f, "{} {}", self.kind, Name::new(namespace, name)),
        }
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::ConfigMap;

    use super::*;

    #[test]
    fn a_name_cannot_steer_a_request() {
        let kind = KindId::of::<ConfigMap>();
        let uri =
            |name| Request::new(Verb::Get, &kind, "shop", name).to_http(false).map(|request| request.uri().to_string());
        assert_eq!(uri("a?b#c").unwrap(), "/api/v1/namespaces/shop/configmaps/a%3Fb%23c");
        assert!(uri("../secrets/tls").is_err());
        assert!(uri("..").is_err());
    }
}
