//! Installs an operator as its users would, from its own manifests.

use anyhow::{Context, Result};
use tokio::{fs, process::Command};
use trueup::{Operator, Scope};

use super::TestNamespace;
use crate::{Launcher, Package, TestOperator, access::random_name, programs::run};

impl TestNamespace {
    /// Passes the operator's `manifests` for this namespace to `kubectl apply`, runs it as the ServiceAccount that they
    /// bind, and waits until it is ready. Unlike [`run`](Self::run), it leaves leader election as the operator has it.
    ///
    /// The manifests' Deployment is there too, with Pods that run nothing.
    pub async fn install(&self, operator: impl Fn() -> Operator + Send + Sync + 'static) -> TestOperator {
        let placed = move |namespace: &str| {
            operator().namespace(namespace).scope(Scope::namespaces([namespace])).webhooks_on_loopback()
        };
        let account = self.apply_manifests(placed(self.name())).await;
        let identity = self.identity(&account.unwrap_or_else(|error| panic!("could not install: {error:#}"))).await;
        // Rights come into force in the order of their writing, so these empty grants wait for the manifests' own.
        identity.grant([]).await;
        identity.grant_cluster_wide([]).await;
        let operator = TestOperator::start(identity.proxy(), Launcher::custom(placed));
        operator.ready().await;
        operator
    }

    /// Returns the name of the account that the Deployment runs as.
    async fn apply_manifests(&self, operator: Operator) -> Result<String> {
        let manifests = operator.manifests("example.com/operator:test")?;
        let folder = self.access.site.dir.path();
        let file = folder.join(format!("manifests-{}.yaml", random_name()));
        fs::write(&file, serde_saphyr::to_string_multiple(&manifests)?).await?;
        let mut kubectl = Command::new(Package::kubectl().program("kubectl").await?);
        kubectl.arg("--kubeconfig").arg(self.access.kubeconfig()).arg("--cache-dir").arg(folder.join("kubectl"));
        run(kubectl.args(["apply", "--filename"]).arg(file)).await?;
        let mut accounts = manifests.iter().map(|object| &object["spec"]["template"]["spec"]["serviceAccountName"]);
        Ok(accounts.find_map(|account| account.as_str()).context("the manifests run no Pod")?.into())
    }
}
