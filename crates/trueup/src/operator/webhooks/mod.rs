//! Admission and conversion webhooks. Every replica serves them, from before its controllers start, and nothing that
//! the operator needs in order to start can wait on them.

mod admission;
mod certificates;
mod conversion;
mod keeper;
mod manifests;
mod registration;
mod server;
mod tls;
mod webhook;

use std::{path::PathBuf, time::Duration};

use kube::CustomResourceExt;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

use self::conversion::Conversion;
pub(super) use self::server::Server;
pub use self::{admission::Admission, webhook::Webhook};
use super::{Operator, endpoints::Address};
use crate::{Error, ErrorKind, Object, Result, key::KindId, schedule::Backoff};

const USUAL_PORT: u16 = 9443;

/// For looking again at something that is on its way.
const SOON: Backoff = Backoff { first: Duration::from_millis(10), longest: Duration::from_millis(500) };

/// All that an operator was told about webhooks.
#[derive(Default)]
pub(super) struct Webhooks {
    admission: Vec<Webhook>,
    conversions: Vec<Conversion>,
    address: Option<Address>,
    cert_dir: Option<PathBuf>,
    on_loopback: bool,
}

impl Webhooks {
    fn is_empty(&self) -> bool {
        self.admission.is_empty() && self.conversions.is_empty()
    }

    fn address(&self) -> Address {
        match &self.address {
            _ if self.on_loopback => Address::At { host: "127.0.0.1".into(), port: 0 },
            Some(address) => address.clone(),
            None => Address::At { host: String::new(), port: USUAL_PORT },
        }
    }

    /// `None` if the operator issues its own certificate.
    fn cert_dir(&self) -> Option<&PathBuf> {
        self.cert_dir.as_ref().filter(|_| !self.on_loopback)
    }

    pub(super) fn take_flags(&mut self, flags: &Flags) {
        self.address = flags.webhook_bind_address.clone().or(self.address.take());
        self.cert_dir = flags.webhook_cert_dir.clone().or(self.cert_dir.take());
        self.on_loopback |= flags.webhooks_on_loopback;
    }
}

#[derive(clap::Args)]
#[group(id = "WebhookFlags")]
pub(super) struct Flags {
    /// Serve webhooks here, or with 0 nowhere [default: :9443, if there are any]
    #[arg(long, env = "TRUEUP_WEBHOOK_BIND_ADDRESS", value_name = "ADDRESS")]
    webhook_bind_address: Option<Address>,
    /// Serve webhooks with the tls.crt and tls.key in this folder [default: a self-issued certificate]
    #[arg(long, env = "TRUEUP_WEBHOOK_CERT_DIR", value_name = "FOLDER")]
    webhook_cert_dir: Option<PathBuf>,
    /// Register the webhooks by a 127.0.0.1 URL, with an API server on this machine
    #[arg(long, env = "TRUEUP_WEBHOOKS_ON_LOOPBACK")]
    webhooks_on_loopback: bool,
}

impl Operator {
    /// Adds an admission webhook.
    pub fn webhook(mut self, webhook: Webhook) -> Self {
        self.webhooks.admission.push(webhook);
        self
    }

    /// Converts between two versions of a kind, both of which were added with [`crd`](Self::crd). With more versions,
    /// call it for enough pairs to link them all.
    ///
    /// The metadata is carried over for you. Server-side apply also converts partial objects, whose required fields
    /// then hold blank values: the functions must accept those.
    pub fn conversion<A, B>(
        mut self,
        there: impl Fn(A) -> Result<B> + Send + Sync + 'static,
        back: impl Fn(B) -> Result<A> + Send + Sync + 'static,
    ) -> Self
    where
        A: Object<DynamicType = ()> + CustomResourceExt + Serialize,
        B: Object<DynamicType = ()> + CustomResourceExt + Serialize,
    {
        let pair = [Conversion::new(there), Conversion::new(back)];
        match pair[0].find_crd(&mut self.crds) {
            Ok(crd) => crd.spec.conversion = Some(registration::unclaimed_conversion()),
            Err(error) => _ = self.mistake.get_or_insert(error),
        }
        self.webhooks.conversions.extend(pair);
        self
    }

    /// Serves webhooks at an address such as `:9443`, or with `0` nowhere. Default: `:9443`, if there are any.
    pub fn webhook_bind_address(mut self, address: &str) -> Self {
        self.webhooks.address = Some(self.address(address));
        self
    }

    /// Serves webhooks with the `tls.crt` and `tls.key` in this folder, which are reloaded when they change. Default:
    /// a certificate that the operator issues, keeps in a Secret, renews and publishes.
    pub fn webhook_cert_dir(mut self, folder: impl Into<PathBuf>) -> Self {
        self.webhooks.cert_dir = Some(folder.into());
        self
    }

    /// Serves any webhooks on a free port of 127.0.0.1, and registers them by that URL with an API server on this
    /// machine. [`start`](Self::start) returns once they are in force. The test kit and `trueup dev` set this.
    pub fn webhooks_on_loopback(mut self) -> Self {
        self.webhooks.on_loopback = true;
        self
    }

    pub(super) fn validate_webhooks(&self) -> Result<(), Error> {
        let Webhooks { admission, conversions, .. } = &self.webhooks;
        for (at, webhook) in admission.iter().enumerate() {
            webhook.validate(self.defines(&webhook.kind))?;
            if admission[..at].iter().any(|other| other.name == webhook.name) {
                let name = &webhook.name;
                return Err(Error::config(format_args!("two webhooks are named {name:?}: give each its own name")));
            }
        }
        self.converted_crds().try_for_each(|crd| conversion::check_linked(conversions, crd))
    }

    /// Whether a kind is one of the operator's own, none of which it needs in order to start.
    fn defines(&self, kind: &KindId) -> bool {
        self.crds.iter().any(|crd| kind.is(&crd.spec.group, &crd.spec.names.kind))
    }
}

fn decode<K: DeserializeOwned>(what: &str, object: &Value) -> Result<K, Error> {
    crate::cache::json::parse(&object.to_string())
        .map_err(|why| Error::new(ErrorKind::Undecodable, format_args!("{what} cannot be decoded at {why}")))
}

/// Runs a user's function where neither its time nor its panic touches anything else.
async fn isolated<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    let logger = tracing::dispatcher::get_default(Clone::clone);
    let ended = tokio::task::spawn_blocking(move || tracing::dispatcher::with_default(&logger, work)).await;
    ended
        .map_err(|error| error.try_into_panic().map_or_else(Into::into, |panic| crate::Failure::from_panic(&*panic)))?
}
