//! What webhooks add to `manifests`: a Service, the configurations, rights, and with a certificate folder what has
//! cert-manager fill it.

use std::net::IpAddr;

use k8s_openapi::{
    api::core::v1::Secret, apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
};
use kube::ResourceExt;
use serde_json::{Value, json};

use super::{USUAL_PORT, registration::Site};
use crate::{Error, Operator, context::Declared, key::KindId, operator::endpoints::Address};

/// Verbs on a kind in the operator's namespace, or on a cluster-scoped one: on the object of one name, or on any.
pub(crate) type Right = (KindId, Option<String>, &'static [&'static str]);

impl Operator {
    pub(crate) fn webhook_reads(&self) -> impl Iterator<Item = &Declared> {
        self.webhooks.admission.iter().flat_map(|webhook| &webhook.reads)
    }

    pub(crate) fn webhook_rights(&self, namespace: &str) -> Vec<Right> {
        if self.webhooks.is_empty() || self.webhooks.cert_dir().is_some() {
            return Vec::new();
        }
        let site = self.site(namespace, USUAL_PORT);
        let keep = |kind, name: String| -> Right { (kind, Some(name), &["get", "list", "watch", "patch"]) };
        let create = |kind| -> Right { (kind, None, &["create"]) };
        let mut rights = vec![create(KindId::of::<Secret>()), keep(KindId::of::<Secret>(), site.secret.clone())];
        for configuration in self.configurations(&site) {
            rights.extend(site.on_loopback.then(|| create(configuration.kind.clone())));
            rights.push(keep(configuration.kind, site.name.clone()));
        }
        rights.extend(self.converted_crds().map(|crd| keep(KindId::of::<CustomResourceDefinition>(), crd.name_any())));
        rights
    }

    /// Completes the manifests. The configurations come last, so that nothing before them meets a webhook.
    pub(crate) fn add_webhooks(&self, objects: &mut Vec<Value>, namespace: &str, labels: &Value) -> Result<(), Error> {
        if self.webhooks.is_empty() || self.webhooks.on_loopback {
            return Ok(());
        }
        let site = self.site(namespace, self.webhook_port()?);
        self.check_coverage(&site)?;
        let folder = self.webhooks.cert_dir();
        if let Some(folder) = folder.filter(|folder| folder.is_relative()) {
            let folder = folder.display();
            return Err(Error::config(format_args!("cannot mount a Secret at {folder}: give an absolute path")));
        }
        let ask_for_bundle = |object: &mut Value| {
            if folder.is_some() {
                let source = format!("{namespace}/{}", site.secret);
                object["metadata"]["annotations"]["cert-manager.io/inject-ca-from"] = source.into();
            }
        };
        for object in objects.iter_mut() {
            let is_this = |crd: &CustomResourceDefinition| object["metadata"]["name"] == crd.name_any();
            if object["kind"] == "CustomResourceDefinition" && self.converted_crds().any(is_this) {
                object["spec"]["conversion"] = site.conversion();
                ask_for_bundle(object);
            } else if object["kind"] == "Deployment" {
                self.equip(&mut object["spec"]["template"]["spec"], &site);
            }
        }
        let metadata = |name: &str| json!({"name": name, "namespace": namespace, "labels": labels});
        objects.push(json!({
            "apiVersion": "v1", "kind": "Service", "metadata": metadata(&site.service),
            "spec": {"selector": labels, "ports": [{"name": "webhooks", "port": site.port, "targetPort": "webhooks"}]},
        }));
        if folder.is_some() {
            let (name, version) = (&site.secret, "cert-manager.io/v1");
            let certificate = json!({"secretName": name, "dnsNames": [site.host()], "issuerRef": {"name": name}});
            for (kind, spec) in [("Issuer", json!({"selfSigned": {}})), ("Certificate", certificate)] {
                objects.push(json!({"apiVersion": version, "kind": kind, "metadata": metadata(name), "spec": spec}));
            }
        }
        for configuration in self.configurations(&site) {
            let mut object = configuration.object(&json!({"name": site.name, "labels": labels}));
            ask_for_bundle(&mut object);
            objects.push(object);
        }
        Ok(())
    }

    pub(super) fn site(&self, namespace: &str, port: u16) -> Site {
        Site::new(&self.installation(namespace), namespace, port, self.webhooks.on_loopback)
    }

    fn webhook_port(&self) -> Result<u16, Error> {
        match self.webhooks.address() {
            Address::At { host, port: port @ 1.. }
                if host.is_empty() || host.parse().is_ok_and(|ip: IpAddr| ip.is_unspecified()) =>
            {
                Ok(port)
            }
            _ => Err(Error::config(format_args!(
                "the API server could not reach the webhooks: give an address like --webhook-bind-address=:{USUAL_PORT}"
            ))),
        }
    }

    fn check_coverage(&self, site: &Site) -> Result<(), Error> {
        let Some(scope) = self.scope_names(site) else { return Ok(()) };
        let mut namespaced = self.webhooks.admission.iter().filter(|webhook| webhook.kind.namespaced);
        match namespaced.find(|webhook| scope.iter().all(|name| self.spared(webhook, site).contains(name))) {
            None => Ok(()),
            Some(webhook) => Err(Error::config(format_args!(
                "the webhook {:?} would never be called, as it spares the namespaces that the operator needs in order \
                 to start: watch another, or add `.fail_open()`",
                webhook.name
            ))),
        }
    }

    fn equip(&self, pod: &mut Value, site: &Site) {
        let container = &mut pod["containers"][0];
        if let Some(ports) = container["ports"].as_array_mut() {
            ports.push(json!({"name": "webhooks", "containerPort": site.port}));
        }
        if let Some(folder) = self.webhooks.cert_dir() {
            let path = folder.to_string_lossy();
            container["volumeMounts"] = json!([{"name": "webhooks", "mountPath": path, "readOnly": true}]);
            pod["volumes"] = json!([{"name": "webhooks", "secret": {"secretName": site.secret}}]);
        }
        pod["terminationGracePeriodSeconds"] = 40.into();
    }
}
