//! A certificate authority that lasts as long as a test.

use std::fs;
use std::path::Path;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::Result;
use evenkeel_protocol::tls::{Checks, ClientTls, Identity, pem};
use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair};
use uuid::Uuid;

/// Signs certificates.
#[derive(Debug)]
pub struct Authority {
    issuer: Issuer<'static, KeyPair>,
    pem: String,
}

/// A certificate and its key, in PEM.
#[derive(Debug, Clone)]
pub struct Certified {
    /// The certificate.
    pub certificate: String,
    /// Its key, as PKCS #8.
    pub key: String,
}

impl Authority {
    /// A new one, with a name of its own.
    pub fn new() -> Result<Self> {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, Uuid::new_v4().to_string());
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let key = KeyPair::generate()?;
        Ok(Self { pem: params.self_signed(&key)?.pem(), issuer: Issuer::new(params, key) })
    }

    /// Its own certificate.
    pub fn pem(&self) -> &str {
        &self.pem
    }

    /// For a client that trusts it alone.
    pub fn client_tls(&self) -> Result<ClientTls> {
        Ok(ClientTls::from_ca_pem(self.pem.as_bytes())?)
    }

    /// A certificate for one host name, address or user.
    pub fn issue(&self, host: &str) -> Result<Certified> {
        self.issue_until(host, 4000)
    }

    /// One that expires when `year` begins.
    pub fn issue_until(&self, host: &str, year: i32) -> Result<Certified> {
        self.sign(host, |params| params.not_after = rcgen::date_time_ymd(year, 1, 1))
    }

    /// One that expires soon.
    pub fn issue_for(&self, host: &str, lifetime: Duration) -> Result<Certified> {
        let end = rcgen::date_time_ymd(1970, 1, 1) + UNIX_EPOCH.elapsed()? + lifetime;
        self.sign(host, |params| params.not_after = end)
    }

    fn sign(&self, host: &str, change: impl FnOnce(&mut CertificateParams)) -> Result<Certified> {
        let mut params = CertificateParams::new([host.to_owned()])?;
        params.distinguished_name.push(DnType::CommonName, host);
        change(&mut params);
        let key = KeyPair::generate()?;
        let certificate = params.signed_by(&key, &self.issuer)?.pem();
        Ok(Certified { certificate, key: key.serialize_pem() })
    }
}

impl Certified {
    /// For a client that presents it, and trusts the authorities in this PEM text.
    pub fn client_tls(&self, authorities: &str) -> Result<ClientTls> {
        let chain = pem::certificates(self.certificate.as_bytes())?;
        let identity = Identity { chain, key: pem::Key::read(self.key.as_bytes())?.into_plain()? };
        let trusted = pem::certificates(authorities.as_bytes())?;
        Ok(ClientTls::new(trusted, Checks::IssuerAndName, [identity])?)
    }

    /// Writes `tls.crt` and `tls.key`.
    pub fn write_to(&self, dir: &Path) -> Result<()> {
        fs::create_dir_all(dir)?;
        fs::write(dir.join("tls.crt"), &self.certificate)?;
        Ok(fs::write(dir.join("tls.key"), &self.key)?)
    }
}
