//! The certificates that an operator issues to itself: a stored format, and no I/O.
//!
//! Each is self-signed, and is trusted from one renewal before it is served until one renewal after. So a renewal needs
//! no agreement between the replicas and the API servers on when it happens.

use std::time::Duration;

use base64::{Engine, prelude::BASE64_STANDARD};
use rcgen::{CertificateParams, DnType, ExtendedKeyUsagePurpose, KeyPair};
use serde::{Deserialize, Serialize};

use super::tls::Identity;
use crate::Error;

const VERSION: u32 = 1;
const LIFETIME: u64 = 365 * 24 * 3600;
/// For an API server whose clock is behind.
const BACKDATING: u64 = 24 * 3600;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Certificates {
    v: u32,
    host: String,
    previous: String,
    current: Issued,
    next: Issued,
}

/// Times are in seconds since 1970.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Issued {
    certificate: String,
    key: String,
    issued: u64,
    expires: u64,
}

impl Issued {
    fn new(host: &str, now: u64) -> Result<Self, Error> {
        let expires = now + LIFETIME;
        let issue = || {
            let time = |seconds| rcgen::date_time_ymd(1970, 1, 1) + Duration::from_secs(seconds);
            let (key, mut params) = (KeyPair::generate()?, CertificateParams::new([host.into(), "127.0.0.1".into()])?);
            (params.not_before, params.not_after) = (time(now.saturating_sub(BACKDATING)), time(expires));
            // Some clients look a trusted certificate up by its subject alone.
            params.distinguished_name.push(DnType::CommonName, format!("trueup webhooks {:x}", fastrand::u64(..)));
            params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
            Ok(Self { certificate: params.self_signed(&key)?.pem(), key: key.serialize_pem(), issued: now, expires })
        };
        issue().map_err(|error: rcgen::Error| Error::config(format_args!("cannot issue a certificate: {error}")))
    }

    fn identity(&self) -> Result<Identity, Error> {
        Identity::parse(self.certificate.as_bytes(), self.key.as_bytes())
    }
}

impl Certificates {
    pub(super) fn new(host: &str, now: u64) -> Result<Self, Error> {
        let (current, next) = (Issued::new(host, now)?, Issued::new(host, now)?);
        Ok(Self { v: VERSION, host: host.into(), previous: String::new(), current, next })
    }

    /// `None` unless a Secret's value holds usable certificates for this host.
    pub(super) fn decode(value: &str, host: &str) -> Option<Self> {
        let this: Self = serde_json::from_slice(&BASE64_STANDARD.decode(value).ok()?).ok()?;
        (this.host == host && this.current.identity().is_ok() && this.next.identity().is_ok()).then_some(this)
    }

    pub(super) fn encode(&self) -> String {
        BASE64_STANDARD.encode(serde_json::to_vec(self).unwrap_or_default())
    }

    pub(super) fn identity(&self) -> Result<Identity, Error> {
        self.current.identity()
    }

    /// The value of a `caBundle`.
    pub(super) fn bundle(&self) -> String {
        BASE64_STANDARD.encode([&*self.previous, &self.current.certificate, &self.next.certificate].concat())
    }

    /// Half way through the time in which the next certificate could take over.
    pub(super) fn due(&self) -> u64 {
        self.next.issued.midpoint(self.current.expires).min(self.current.expires)
    }

    pub(super) fn has_expired(&self, now: u64) -> bool {
        self.current.expires <= now
    }

    pub(super) fn renewed(self, now: u64) -> Result<Self, Error> {
        let next = Issued::new(&self.host, now)?;
        Ok(Self { previous: self.current.certificate, current: self.next, next, ..self })
    }
}
