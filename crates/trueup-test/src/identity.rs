//! A ServiceAccount whose rights a test grants and revokes. Each change returns only once the API server acts on it.

use k8s_openapi::api::{
    authentication::v1::TokenRequest,
    authorization::v1::SubjectAccessReview,
    core::v1::ServiceAccount,
    rbac::v1::{ClusterRole, PolicyRule, Role},
};
use kube::Api;
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::{Access, Proxy, TestNamespace, access::random_name, eventually, namespace::convert};

const RBAC: &str = "rbac.authorization.k8s.io/v1";

/// An RBAC rule, such as `rule("apps", &["deployments"], &["list", "watch"])`. The core group is `""`.
pub fn rule(group: &str, resources: &[&str], verbs: &[&str]) -> PolicyRule {
    convert(json!({"apiGroups": [group], "resources": resources, "verbs": verbs}))
}

/// A restricted identity, from [`TestNamespace::identity`].
pub struct Identity {
    home: TestNamespace,
    name: String,
    access: Access,
    grants: Mutex<Vec<Grant>>,
}

/// A role and its binding. Each also allows a made-up resource named after it, which shows when it is in force.
struct Grant {
    name: String,
    /// `None` for the whole cluster.
    namespace: Option<TestNamespace>,
}

impl Identity {
    pub(crate) async fn new(home: TestNamespace, name: &str) -> Self {
        home.apply_json(json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": name}})).await;
        let request: TokenRequest = convert(json!({"spec": {"audiences": [], "expirationSeconds": 86_400}}));
        let issued = home.api::<ServiceAccount>().create_token_request(name, &Default::default(), &request).await;
        let issued = json!(issued.unwrap_or_else(|error| panic!("could not get a token for {name}: {error}")));
        let access = Access { token: convert(&issued["status"]["token"]), ..home.access().clone() };
        Self { home, name: name.into(), access, grants: Mutex::default() }
    }

    /// Its user name: `system:serviceaccount:NAMESPACE:NAME`.
    pub fn user(&self) -> String {
        format!("system:serviceaccount:{}:{}", self.home.name(), self.name)
    }

    /// Access as this identity, straight to the API server.
    pub fn access(&self) -> &Access {
        &self.access
    }

    /// Starts a proxy whose [`access`](Proxy::access) is this identity's.
    pub fn proxy(&self) -> Proxy {
        Proxy::start(&self.access)
    }

    /// Adds rights in its own namespace.
    pub async fn grant(&self, rules: impl IntoIterator<Item = PolicyRule>) {
        self.grant_in(&self.home, rules).await;
    }

    /// Adds rights in another namespace.
    pub async fn grant_in(&self, namespace: &TestNamespace, rules: impl IntoIterator<Item = PolicyRule>) {
        self.bind(Some(namespace.clone()), rules.into_iter().collect()).await;
    }

    /// Adds rights in every namespace, and on cluster-scoped kinds.
    pub async fn grant_cluster_wide(&self, rules: impl IntoIterator<Item = PolicyRule>) {
        self.bind(None, rules.into_iter().collect()).await;
    }

    /// Adds the rights of the Roles and ClusterRoles in what [`trueup::Operator::manifests`] gives.
    pub async fn grant_manifests(&self, manifests: &[Value]) {
        for role in manifests.iter().filter(|object| object["kind"] == "Role" || object["kind"] == "ClusterRole") {
            let namespace = role["metadata"]["namespace"].as_str().map(|name| self.home.existing(name));
            self.bind(namespace, convert(&role["rules"])).await;
        }
    }

    /// Takes away all rights granted through this value. Watches that are already open stay open.
    pub async fn revoke_all(&self) {
        let grants = std::mem::take(&mut *self.grants.lock());
        for grant in grants {
            match &grant.namespace {
                Some(namespace) => namespace.delete::<Role>(&grant.name).await,
                None => self.home.delete::<ClusterRole>(&grant.name).await,
            }
            eventually("a revoked right is refused", async || !self.holds(&grant).await).await;
        }
    }

    async fn bind(&self, namespace: Option<TestNamespace>, mut rules: Vec<PolicyRule>) {
        let grant = Grant { name: format!("grant-{}", random_name()), namespace };
        let kind = if grant.namespace.is_some() { "Role" } else { "ClusterRole" };
        let (target, metadata) = (grant.namespace.as_ref().unwrap_or(&self.home), json!({"name": grant.name}));
        rules.push(rule("test.trueup.dev", &[&grant.name], &["get"]));
        target.apply_json(json!({"apiVersion": RBAC, "kind": kind, "metadata": metadata, "rules": rules})).await;
        let binding = json!({
            "apiVersion": RBAC, "kind": format!("{kind}Binding"), "metadata": metadata,
            "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": kind, "name": grant.name},
            "subjects": [{"kind": "ServiceAccount", "namespace": self.home.name(), "name": self.name}],
        });
        target.apply_json(binding).await;
        eventually("a granted right is in force", async || self.holds(&grant).await).await;
        self.grants.lock().push(grant);
    }

    async fn holds(&self, grant: &Grant) -> bool {
        let namespace = grant.namespace.as_ref().map(TestNamespace::name);
        let asked = json!({"group": "test.trueup.dev", "resource": grant.name, "verb": "get", "namespace": namespace});
        let review: SubjectAccessReview = convert(json!({"spec": {"user": self.user(), "resourceAttributes": asked}}));
        let answer = Api::all(self.home.client()).create(&Default::default(), &review).await;
        let answer = answer.unwrap_or_else(|error| panic!("could not review the rights of {}: {error}", self.name));
        answer.status.is_some_and(|status| status.allowed)
    }
}
