//! What a server can learn of its own certificate before any client refuses it.

use std::path::Path;
use std::time::Duration;

use rustls::client::verify_server_cert_signed_by_trust_anchor;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, Error, RootCertStore};

use super::check::explain;
use super::store::{self, Certificates};
use super::verify::{self, Checks, Verifier};
use super::{TlsError, reload};

/// A server's certificate, and those that link it to its authority.
#[derive(Debug, Clone)]
pub struct Chain {
    leaf: CertificateDer<'static>,
    intermediates: Certificates,
    expiry: UnixTime,
}

impl Chain {
    pub(super) fn new(certificates: &[CertificateDer<'static>]) -> Result<Self, TlsError> {
        let (leaf, rest) =
            certificates.split_first().ok_or_else(|| TlsError::new("found no certificate"))?;
        verify::parse(leaf).map_err(explain)?;
        let expiry = expiry_of(leaf).ok_or_else(|| TlsError::new("its dates can't be read"))?;
        Ok(Self { leaf: leaf.clone(), intermediates: rest.to_vec(), expiry })
    }

    /// When it expires, in seconds since 1970.
    pub fn expiry_seconds(&self) -> u64 {
        self.expiry.as_secs()
    }

    /// Fails if it has expired.
    pub fn check_expiry(&self) -> Result<(), TlsError> {
        if UnixTime::now() > self.expiry {
            return Err(explain(CertificateError::Expired.into()));
        }
        Ok(())
    }

    /// Fails unless a client that dials `host` would accept its names.
    pub fn check_name(&self, host: &str) -> Result<(), TlsError> {
        let name = ServerName::try_from(host)
            .map_err(|_| TlsError::new(format!("no certificate can be valid for {host}")))?;
        verify::check_name(&self.leaf, &name, true).map_err(explain)
    }

    /// Fails unless a client that trusts the authorities in this PEM file would accept it now.
    pub fn check_issuer(&self, authorities: &Path) -> Result<(), TlsError> {
        let trusted = store::pem_certificates(&reload::read(authorities)?)?;
        Verifier::new(trusted, Checks::Issuer)?
            .check_issuer(&self.leaf, &self.intermediates, UnixTime::now())
            .map_err(explain)
    }
}

/// webpki tells a certificate's last moment only when asked about a later one.
fn expiry_of(leaf: &CertificateDer<'_>) -> Option<UnixTime> {
    let parsed = ParsedCertificate::try_from(leaf).ok()?;
    let never = UnixTime::since_unix_epoch(Duration::MAX);
    match verify_server_cert_signed_by_trust_anchor(
        &parsed,
        &RootCertStore::empty(),
        &[],
        never,
        &[],
    ) {
        Err(Error::InvalidCertificate(CertificateError::ExpiredContext { not_after, .. })) => {
            Some(not_after)
        }
        _ => None,
    }
}
