//! A cluster's certificates, and how its clients come to trust them.

use std::fs;
use std::path::PathBuf;

use anyhow::Result;

use super::{Broker, Cluster};
use crate::authority::Authority;

impl Cluster {
    /// Signs the certificate of each broker that has none in its [`Broker::tls_dir`].
    pub fn authority(&self) -> &Authority {
        &self.authority
    }

    /// The authority's certificate, in PEM.
    pub fn ca_file(&self) -> PathBuf {
        self.dir().join("ca.crt")
    }

    /// The `KEY=VALUE` settings with which Java's client speaks TLS to this cluster.
    pub fn tls_properties(&self) -> Vec<String> {
        vec![
            "security.protocol=SSL".into(),
            "ssl.truststore.type=PEM".into(),
            format!("ssl.truststore.location={}", self.ca_file().display()),
        ]
    }

    pub(super) fn certify(&self, broker: &Broker) -> Result<()> {
        let dir = broker.tls_dir();
        if broker.tls_mode.is_some() && !dir.exists() {
            self.authority.issue(&broker.host.to_string())?.write_to(&dir)?;
            fs::write(dir.join("ca.crt"), self.authority.pem())?;
        }
        Ok(())
    }
}
