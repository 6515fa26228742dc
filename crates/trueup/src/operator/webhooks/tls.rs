//! Which certificate a new connection is served with. Files that cannot be used never replace a certificate that can.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::Arc,
};

use parking_lot::Mutex;
use tokio_rustls::{
    TlsAcceptor,
    rustls::{
        ServerConfig,
        crypto::{CryptoProvider, ring},
        pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    },
};

use crate::Error;

/// A certificate chain and its key.
#[derive(Clone)]
pub(super) struct Identity(pub(super) TlsAcceptor);

impl Identity {
    pub(super) fn parse(chain: &[u8], key: &[u8]) -> Result<Self, Error> {
        let chain = CertificateDer::pem_slice_iter(chain).collect::<Result<Vec<_>, _>>().ok();
        let chain = chain.filter(|chain| !chain.is_empty()).ok_or_else(|| Error::config("no certificate in PEM"))?;
        // The parser's error could quote a line of the key.
        let key = PrivateKeyDer::from_pem_slice(key).map_err(|_| Error::config("no private key in PEM"))?;
        #[allow(deprecated, reason = "`kube` uses ring too, and a process that wants another provider installs it")]
        let provider = CryptoProvider::get_default().cloned().unwrap_or_else(|| Arc::new(ring::default_provider()));
        let config = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, key));
        Ok(Self(Arc::new(config.map_err(Error::config)?).into()))
    }
}

type Files = Result<[Vec<u8>; 2], Error>;

#[derive(Default)]
pub(super) struct Tls {
    identity: Mutex<Option<Identity>>,
    /// A folder, and what it held when it was last read.
    folder: Option<(PathBuf, Mutex<Files>)>,
}

impl Tls {
    pub(super) fn from_folder(folder: &Path) -> Result<Self, Error> {
        let files = read(folder);
        let identity = Mutex::new(Some(load(folder, &files)?));
        Ok(Self { identity, folder: Some((folder.into(), Mutex::new(files))) })
    }

    pub(super) fn serve(&self, identity: Identity) {
        *self.identity.lock() = Some(identity);
    }

    pub(super) fn has_identity(&self) -> bool {
        self.identity.lock().is_some()
    }

    /// Connections are few and long-lived, so each can afford a look at the files, which no timer would make as soon.
    pub(super) fn identity(&self) -> Option<Identity> {
        if let Some((folder, known)) = &self.folder {
            let mut known = known.lock();
            let files = read(folder);
            if files != *known {
                match load(folder, &files) {
                    Ok(identity) => self.serve(identity),
                    Err(error) => tracing::warn!("{error}; the certificate from before stays in use"),
                }
                *known = files;
            }
        }
        self.identity.lock().clone()
    }
}

fn read(folder: &Path) -> Files {
    let read = |name| fs::read(folder.join(name)).map_err(|error| Error::config(format_args!("{name}: {error}")));
    Ok([read("tls.crt")?, read("tls.key")?])
}

fn load(folder: &Path, files: &Files) -> Result<Identity, Error> {
    files.clone().and_then(|[chain, key]| Identity::parse(&chain, &key)).map_err(|why| {
        Error::config(format_args!("cannot serve webhooks with tls.crt and tls.key in {} ({why})", folder.display()))
    })
}
