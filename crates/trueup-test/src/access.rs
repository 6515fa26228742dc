//! A way in to a test's API server: an address, an identity and a default namespace, in each form that clients want.

use std::{fs, path::PathBuf, sync::Arc};

use anyhow::Result;
use base64::{Engine, prelude::BASE64_STANDARD};
use hyper_util::{client::legacy::connect::HttpConnector, rt::TokioExecutor};
use kube::{Client, Config, client::ConfigExt};
use serde_json::json;

use crate::ScratchDir;

/// The certificate that a control plane and its proxies serve, and the folder for their files.
pub(crate) struct Site {
    pub(crate) dir: ScratchDir,
    pub(crate) tls: rcgen::CertifiedKey<rcgen::KeyPair>,
}

/// Where to connect and as whom.
#[derive(Clone)]
pub struct Access {
    pub(crate) site: Arc<Site>,
    pub(crate) port: u16,
    pub(crate) token: String,
    pub(crate) namespace: String,
}

impl Access {
    /// The server's address, such as `https://127.0.0.1:20443`.
    pub fn url(&self) -> String {
        format!("https://127.0.0.1:{}", self.port)
    }

    /// The bearer token.
    pub fn token(&self) -> &str {
        &self.token
    }

    /// The same access with another default namespace.
    #[must_use]
    pub fn in_namespace(&self, namespace: &str) -> Self {
        Self { namespace: namespace.into(), ..self.clone() }
    }

    /// The configuration for a client in this process.
    pub fn config(&self) -> Config {
        let mut config = Config::new(self.url().parse().expect("a loopback address is a valid URL"));
        config.default_namespace.clone_from(&self.namespace);
        config.root_cert = Some(vec![self.site.tls.cert.der().to_vec()]);
        config.auth_info.token = Some(self.token.clone().into());
        config
    }

    /// A new client. It belongs to the current Tokio runtime, so do not keep it for another test.
    pub fn client(&self) -> Client {
        Client::try_from(self.config()).expect("the kit's own configuration is valid")
    }

    /// Writes a kubeconfig for a child process, and returns its path. The file lasts as long as the control plane.
    pub fn kubeconfig(&self) -> PathBuf {
        let authority = BASE64_STANDARD.encode(self.site.tls.cert.pem());
        let kubeconfig = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "trueup",
            "clusters": [{"name": "trueup", "cluster": {"server": self.url(), "certificate-authority-data": authority}}],
            "users": [{"name": "trueup", "user": {"token": self.token}}],
            "contexts": [
                {"name": "trueup", "context": {"cluster": "trueup", "user": "trueup", "namespace": self.namespace}},
            ],
        });
        let path = self.site.dir.path().join(format!("kubeconfig-{}", random_name()));
        fs::write(&path, format!("{kubeconfig:#}"))
            .unwrap_or_else(|error| panic!("could not write {}: {error}", path.display()));
        path
    }
}

/// Eight letters and digits, fit for any Kubernetes name.
pub(crate) fn random_name() -> String {
    (0..8).map(|_| fastrand::digit(36)).collect()
}

pub(crate) type HttpClient =
    hyper_util::client::legacy::Client<hyper_rustls::HttpsConnector<HttpConnector>, http_body_util::Full<bytes::Bytes>>;

/// A bare HTTP/1.1 client that trusts what `config` trusts, and adds no identity and no retries.
pub(crate) fn http_client(config: &Config) -> Result<HttpClient> {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    let connector = config.rustls_https_connector_with_connector(tcp)?;
    Ok(hyper_util::client::legacy::Client::builder(TokioExecutor::new()).build(connector))
}

/// Lower-case hexadecimal.
pub(crate) fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
