//! A server's checks of its own certificate, which find a fault before a client does.

use std::path::Path;

use rustls::CertificateError;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};

use super::explain::explain;
use super::verify::{self, Checks, Verifier};
use super::{Certificates, TlsError, pem, reload, x509};

/// A server's certificate, and those that link it to its authority.
#[derive(Debug, Clone)]
pub struct Chain {
    leaf: CertificateDer<'static>,
    intermediates: Certificates,
    expiry_seconds: u64,
}

impl Chain {
    pub(super) fn new(certificates: &[CertificateDer<'static>]) -> Result<Self, TlsError> {
        let (leaf, rest) =
            certificates.split_first().ok_or_else(|| TlsError::new("found no certificate"))?;
        verify::parse(leaf).map_err(explain)?;
        let expiry_seconds = x509(leaf)
            .and_then(|leaf| u64::try_from(leaf.validity().not_after.timestamp()).ok())
            .ok_or_else(|| TlsError::new("its dates can't be read"))?;
        Ok(Self { leaf: leaf.clone(), intermediates: rest.to_vec(), expiry_seconds })
    }

    /// When the leaf expires, in seconds since 1970.
    pub fn expiry_seconds(&self) -> u64 {
        self.expiry_seconds
    }

    /// Fails if the leaf has expired.
    pub fn check_expiry(&self) -> Result<(), TlsError> {
        if UnixTime::now().as_secs() > self.expiry_seconds {
            return Err(explain(CertificateError::Expired.into()));
        }
        Ok(())
    }

    /// Fails unless a client that dials `host` would accept the leaf's names.
    pub fn check_name(&self, host: &str) -> Result<(), TlsError> {
        let name = ServerName::try_from(host)
            .map_err(|_| TlsError::new(format!("no certificate can be valid for {host}")))?;
        verify::check_name(&self.leaf, &name, true).map_err(explain)
    }

    /// Fails unless a client that trusts the authorities in this PEM file would accept it now.
    pub fn check_issuer(&self, authorities: &Path) -> Result<(), TlsError> {
        let trusted = pem::certificates(&reload::read(authorities)?)?;
        Verifier::new(trusted, Checks::Issuer)?
            .check_issuer(&self.leaf, &self.intermediates, UnixTime::now())
            .map_err(explain)
    }
}
