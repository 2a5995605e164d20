//! A certificate authority that lasts as long as a test.

use std::fs;
use std::path::Path;

use anyhow::Result;
use evenkeel_protocol::tls::ClientTls;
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

    /// A certificate for one host name or address.
    pub fn issue(&self, host: &str) -> Result<Certified> {
        self.issue_until(host, 4000)
    }

    /// One that expires when `year` begins.
    pub fn issue_until(&self, host: &str, year: i32) -> Result<Certified> {
        let mut params = CertificateParams::new([host.to_owned()])?;
        params.distinguished_name.push(DnType::CommonName, host);
        params.not_after = rcgen::date_time_ymd(year, 1, 1);
        let key = KeyPair::generate()?;
        let certificate = params.signed_by(&key, &self.issuer)?.pem();
        Ok(Certified { certificate, key: key.serialize_pem() })
    }
}

impl Certified {
    /// Writes `tls.crt` and `tls.key`.
    pub fn write_to(&self, dir: &Path) -> Result<()> {
        fs::create_dir_all(dir)?;
        fs::write(dir.join("tls.crt"), &self.certificate)?;
        Ok(fs::write(dir.join("tls.key"), &self.key)?)
    }
}
