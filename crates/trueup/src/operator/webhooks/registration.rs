//! What the API server is told: where to call, for which requests, and for which never. Pure.

use k8s_openapi::{
    api::admissionregistration::v1::{MutatingWebhookConfiguration, ValidatingWebhookConfiguration},
    apiextensions_apiserver::pkg::apis::apiextensions::v1::{CustomResourceConversion, CustomResourceDefinition},
};
use serde_json::{Value, json};

use super::Webhook;
use crate::{Operator, cache::Rule, key::KindId, owned::Installation, selector::Selector};

pub(super) const ADMIT: &str = "/admit/";
pub(super) const CONVERT: &str = "/convert";
/// Denies everything with a 409, by which the operator tells that a configuration is in force.
pub(super) const PROBE: &str = "/probe";
pub(super) const PROBE_LABEL: &str = "trueup.dev/probe";

/// The Service of a CRD that was printed with no installation in mind. Until an operator puts its own in, conversions
/// fail with this name, where the strategy `None` would garble objects.
const UNCLAIMED: &str = "operator-has-not-started";

const SYSTEM_NAMESPACES: [&str; 2] = ["kube-system", "kube-node-lease"];

/// False for an update of nothing but finalizers and owners. Neither a rule that has since been tightened nor a
/// stopped operator may hold up a deletion.
const CHANGES_CONTENT: &str = "request.operation != 'UPDATE' || size(object) != size(oldObject) \
    || object.exists(k, k != 'metadata' && !(k in oldObject && object[k] == oldObject[k])) \
    || ['labels', 'annotations'].exists(k, k in object.metadata \
    ? !(k in oldObject.metadata && object.metadata[k] == oldObject.metadata[k]) : k in oldObject.metadata)";

/// Where one installation's webhooks are served, and the names of their objects.
pub(super) struct Site {
    pub(super) namespace: String,
    /// Of both configurations. The names of the ledger, the Leases and the Secret begin with it.
    pub(super) name: String,
    pub(super) secret: String,
    pub(super) service: String,
    pub(super) port: u16,
    pub(super) on_loopback: bool,
}

impl Site {
    pub(super) fn new(installation: &Installation, namespace: &str, port: u16, on_loopback: bool) -> Self {
        let name = installation.object_name.clone();
        // A Service's name must begin with a letter, which an operator's need not.
        let (secret, service) = (format!("{name}-webhooks"), format!("webhooks-{}", installation.id));
        Self { namespace: namespace.into(), name, secret, service, port, on_loopback }
    }

    pub(super) fn host(&self) -> String {
        format!("{}.{}.svc", self.service, self.namespace)
    }

    fn client_config(&self, path: &str) -> Value {
        match self.on_loopback {
            true => json!({"url": format!("https://127.0.0.1:{}{path}", self.port)}),
            false => {
                json!({"service": {"namespace": self.namespace, "name": self.service, "port": self.port, "path": path}})
            }
        }
    }

    /// A CRD's `spec.conversion`.
    pub(super) fn conversion(&self) -> Value {
        conversion(&self.client_config(CONVERT))
    }

    /// Whether a CRD's `spec.conversion` leads here.
    pub(super) fn converts(&self, conversion: &Value) -> bool {
        let (stored, own) = (&conversion["webhook"]["clientConfig"], self.client_config(CONVERT));
        ["/url", "/service/namespace", "/service/name"].iter().all(|path| stored.pointer(path) == own.pointer(path))
    }

    /// A webhook that only a write to the operator's Secret with this label meets.
    pub(super) fn probe(&self, label: &str) -> Value {
        json!({
            "name": "probe.trueup.dev", "clientConfig": self.client_config(PROBE), "failurePolicy": "Ignore",
            "admissionReviewVersions": ["v1"], "sideEffects": "None",
            "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "resources": ["secrets"], "operations": ["UPDATE"]}],
            "objectSelector": {"matchLabels": {PROBE_LABEL: label}},
        })
    }
}

fn conversion(client_config: &Value) -> Value {
    json!({"strategy": "Webhook", "webhook": {"conversionReviewVersions": ["v1"], "clientConfig": client_config}})
}

pub(super) fn unclaimed_conversion() -> CustomResourceConversion {
    let unclaimed = conversion(&json!({"service": {"namespace": "default", "name": UNCLAIMED}}));
    serde_json::from_value(unclaimed).unwrap_or_default()
}

pub(super) fn is_unclaimed(conversion: &Value) -> bool {
    conversion["strategy"] != "Webhook" || conversion["webhook"]["clientConfig"]["service"]["name"] == UNCLAIMED
}

/// The webhooks of one kind of configuration.
pub(super) struct Configuration {
    pub(super) kind: KindId,
    pub(super) webhooks: Vec<Value>,
}

impl Configuration {
    pub(super) fn object(&self, metadata: &Value) -> Value {
        let (version, kind) = (self.kind.api_version(), &self.kind.kind);
        json!({"apiVersion": version, "kind": kind, "metadata": metadata, "webhooks": self.webhooks})
    }
}

impl Operator {
    pub(super) fn converted_crds(&self) -> impl Iterator<Item = &CustomResourceDefinition> {
        self.crds.iter().filter(|crd| {
            self.webhooks.conversions.iter().any(|step| step.from.is(&crd.spec.group, &crd.spec.names.kind))
        })
    }

    /// On loopback there are always both, so that they replace those of an earlier version.
    pub(super) fn configurations(&self, site: &Site) -> Vec<Configuration> {
        let configuration = |(mutates, kind)| {
            let webhooks = self.webhooks.admission.iter().filter(|webhook| webhook.mutates == mutates);
            Configuration { kind, webhooks: webhooks.map(|webhook| self.entry(webhook, site)).collect() }
        };
        [(true, KindId::of::<MutatingWebhookConfiguration>()), (false, KindId::of::<ValidatingWebhookConfiguration>())]
            .into_iter()
            .map(configuration)
            .filter(|configuration| site.on_loopback || !configuration.webhooks.is_empty())
            .collect()
    }

    /// The operator's scope as a selector's expressions, if it is a label selector.
    pub(super) fn scope_labels(&self) -> Option<Vec<Value>> {
        let Rule::Selected(selector, None) = &self.scope.0 else { return None };
        selector.parse::<Selector>().ok()?.expressions()
    }

    /// The namespaces of the operator's scope, if they are fixed.
    pub(super) fn scope_names<'a>(&'a self, site: &'a Site) -> Option<Vec<&'a str>> {
        match &self.scope.0 {
            Rule::OwnNamespace => Some(vec![&site.namespace]),
            Rule::Namespaces(names) => Some(names.iter().map(String::as_str).collect()),
            _ => None,
        }
    }

    /// The namespaces that a webhook is never called for. No Pod of an operator on loopback needs sparing.
    pub(super) fn spared<'a>(&self, webhook: &Webhook, site: &'a Site) -> Vec<&'a str> {
        let home = (!site.on_loopback && !webhook.fails_open).then_some(site.namespace.as_str());
        if self.defines(&webhook.kind) { Vec::new() } else { SYSTEM_NAMESPACES.into_iter().chain(home).collect() }
    }

    fn entry(&self, webhook: &Webhook, site: &Site) -> Value {
        let Webhook { name, kind, operations, labels, .. } = webhook;
        let by_name = |operator, names: Vec<&str>| {
            let expression = json!({"key": "kubernetes.io/metadata.name", "operator": operator, "values": names});
            (!names.is_empty()).then_some(expression)
        };
        let mut namespaces = Vec::from_iter(by_name("NotIn", self.spared(webhook, site)));
        if kind.namespaced {
            namespaces.extend(self.scope_labels().unwrap_or_default());
            namespaces.extend(self.scope_names(site).and_then(|names| by_name("In", names)));
        }
        let mut conditions = vec![json!({"name": "changes-content", "expression": CHANGES_CONTENT})];
        if site.on_loopback && kind.namespaced && !self.defines(kind) {
            let Site { namespace, name, .. } = site;
            let own = format!("request.namespace == '{namespace}' && request.name.startsWith('{name}')");
            conditions
                .push(json!({"name": "not-the-operators", "expression": format!("!has(request.name) || !({own})")}));
        }
        json!({
            "name": format!("{name}.{}.trueup.dev", self.name),
            "clientConfig": site.client_config(&format!("{ADMIT}{name}")),
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "failurePolicy": if webhook.fails_open { "Ignore" } else { "Fail" },
            "rules": [{
                "apiGroups": [kind.group], "apiVersions": [kind.version], "resources": [kind.plural],
                "operations": operations,
            }],
            "namespaceSelector": {"matchExpressions": namespaces},
            "objectSelector": {"matchExpressions": labels},
            "matchConditions": conditions,
        })
    }
}
