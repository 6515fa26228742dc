//! Everything that installs an operator: its Namespace, CRDs, account, rights and Deployment.

use std::net::IpAddr;

use serde_json::{Value, json};

use super::{
    Operator,
    endpoints::Address,
    rbac::{self, EVERYWHERE},
};
use crate::Error;

const RBAC: &str = "rbac.authorization.k8s.io";

impl Operator {
    /// The objects that install the operator in its [`namespace`](Self::namespace), in the order to apply them:
    /// Namespace, CRDs, ServiceAccount, the least rights that its declarations and scope need, and a Deployment of
    /// `image`. Needs no cluster.
    pub fn manifests(&self, image: &str) -> Result<Vec<Value>, Error> {
        self.manifests_with(image, Vec::new())
    }

    /// `flags` are passed on to the container.
    pub(super) fn manifests_with(&self, image: &str, flags: Vec<String>) -> Result<Vec<Value>, Error> {
        self.validate()?;
        let unplaced = || Error::config("there is no namespace to install the operator in: give one with --namespace");
        let namespace = self.namespace.as_deref().ok_or_else(unplaced)?;
        if image.is_empty() || image.contains(char::is_whitespace) {
            return Err(Error::config(format_args!("{image:?} is not an image: write it like `example.com/name:1.0`")));
        }
        if rbac::may_hold_own_namespace(self, namespace) {
            tracing::warn!(
                "keep primaries out of the namespace {namespace}: deleting it removes the operator first, and their finalizers then hold it until you run `release`"
            );
        }
        let installation = self.installation(namespace);
        // Two installations in one namespace differ by their instance, and any two may meet in another.
        let unique = &installation.object_name;
        let name =
            if self.instance.as_ref().is_none_or(|instance| instance == namespace) { &self.name } else { unique };
        let labels = json!({"app.kubernetes.io/name": self.name, "app.kubernetes.io/instance": unique});
        let metadata = json!({"name": name, "namespace": namespace, "labels": labels});

        let mut objects = vec![json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": namespace}})];
        objects.extend(self.crds.iter().map(|crd| json!(crd)));
        objects.push(json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata}));
        for (place, rules) in rbac::rules(self, namespace) {
            let (version, mut metadata) = (format!("{RBAC}/v1"), json!({"name": unique, "labels": labels}));
            let kind = if place == EVERYWHERE { "ClusterRole" } else { "Role" };
            if place != EVERYWHERE {
                metadata["namespace"] = place.into();
            }
            objects.push(json!({"apiVersion": version, "kind": kind, "metadata": metadata, "rules": rules}));
            objects.push(json!({
                "apiVersion": version, "kind": format!("{kind}Binding"), "metadata": metadata,
                "roleRef": {"apiGroup": RBAC, "kind": kind, "name": unique},
                "subjects": [{"kind": "ServiceAccount", "name": name, "namespace": namespace}],
            }));
        }
        let spread = json!({
            "maxSkew": 1, "topologyKey": "kubernetes.io/hostname", "whenUnsatisfiable": "ScheduleAnyway",
            "labelSelector": {"matchLabels": labels},
        });
        let pod = json!({
            "serviceAccountName": name,
            "securityContext": {
                "runAsNonRoot": true, "runAsUser": 65532, "runAsGroup": 65532,
                "seccompProfile": {"type": "RuntimeDefault"},
            },
            "topologySpreadConstraints": [spread],
            "containers": [self.container(image, namespace, flags)?],
        });
        // Without a Lease, only the rollout keeps two replicas from running at once.
        let (replicas, strategy) = if self.leader_election { (2, "RollingUpdate") } else { (1, "Recreate") };
        objects.push(json!({
            "apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata,
            "spec": {
                "replicas": replicas, "strategy": {"type": strategy}, "selector": {"matchLabels": labels},
                "template": {"metadata": {"labels": labels}, "spec": pod},
            },
        }));
        #[cfg(feature = "webhooks")]
        self.add_webhooks(&mut objects, namespace, &labels)?;
        Ok(objects)
    }

    fn container(&self, image: &str, namespace: &str, flags: Vec<String>) -> Result<Value, Error> {
        let (mut args, mut ports) = (vec![format!("--namespace={namespace}")], Vec::new());
        let mut is_probed = false;
        for (flag, name, address, usual) in [
            ("health-probe", "health", &self.addresses.health, 8081),
            ("metrics", "metrics", &self.addresses.metrics, 8080),
        ] {
            let (option, mut given) = (format!("--{flag}-bind-address="), flags.iter());
            let port = match address {
                Address::At { host, port } => {
                    if *port == 0 || !(host.is_empty() || host.parse().is_ok_and(|ip: IpAddr| ip.is_unspecified())) {
                        // Metrics behind a sidecar proxy are rightly out of reach.
                        if name == "metrics" {
                            continue;
                        }
                        return Err(Error::config(format_args!(
                            "the kubelet cannot probe {host}:{port}: give an address like {option}:{usual}"
                        )));
                    }
                    *port
                }
                Address::Off if given.any(|given| given.starts_with(&option)) => continue,
                Address::Off => {
                    args.push(format!("{option}:{usual}"));
                    usual
                }
            };
            ports.push(json!({"name": name, "containerPort": port}));
            is_probed |= name == "health";
        }
        // The kubelet would take `$(NAME)` for a variable.
        args.extend(flags.iter().map(|flag| flag.replace('$', "$$")));
        let mut container = json!({
            "name": "operator", "image": image, "args": args, "ports": ports,
            "resources": {"requests": {"cpu": "10m", "memory": "32Mi"}},
            "securityContext": {
                "allowPrivilegeEscalation": false, "readOnlyRootFilesystem": true, "capabilities": {"drop": ["ALL"]},
            },
            "terminationMessagePolicy": "FallbackToLogsOnError",
        });
        let probes = [
            ("startupProbe", "/healthz", 2, 150),
            ("livenessProbe", "/healthz", 20, 3),
            ("readinessProbe", "/readyz", 5, 3),
        ];
        for (probe, path, period, failures) in probes.into_iter().filter(|_| is_probed) {
            container[probe] = json!({
                "httpGet": {"path": path, "port": "health"},
                "periodSeconds": period, "timeoutSeconds": 2, "failureThreshold": failures,
            });
        }
        Ok(container)
    }
}
