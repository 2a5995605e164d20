//! Whom the client trusts, and its own certificate.

use evenkeel_protocol::properties::Property;
use evenkeel_protocol::tls::{Certificates, Checks, ClientTls, Identity, pem};

use super::{ClientProperties, ClientPropertiesError, invalid, value};
use crate::key_store;

const KEY: [&str; 3] = ["ssl.keystore.key", "ssl.key.location", "ssl.key.pem"];

impl ClientProperties<'_> {
    pub(super) fn tls(&self, protocol: &Property) -> Result<ClientTls, ClientPropertiesError> {
        if let Some(setting) = self.find(&["ssl.crl.location"]) {
            return Err(invalid(setting, "revocation lists are not supported"));
        }
        let checks = self.checks()?;
        let (identities, trusted) = (self.identities()?, self.trusted()?);
        // With something to trust, only the client's own key can be at fault.
        let key = self.first_of(&["ssl.keystore.location"]).or(self.first_of(&KEY));
        let blamed = key.filter(|_| !trusted.is_empty()).unwrap_or(protocol);
        ClientTls::new(trusted, checks, identities).map_err(|error| invalid(blamed, error))
    }

    fn checks(&self) -> Result<Checks, ClientPropertiesError> {
        let verification = self.value(&["enable.ssl.certificate.verification"]);
        if verification.is_some_and(|on| on.eq_ignore_ascii_case("false")) {
            return Ok(Checks::Nothing);
        }
        let Some(setting) = self.last(&["ssl.endpoint.identification.algorithm"]) else {
            return Ok(Checks::IssuerAndName);
        };
        match value(setting).to_ascii_lowercase().as_str() {
            "https" => Ok(Checks::IssuerAndName),
            "" | "none" => Ok(Checks::Issuer),
            _ => Err(invalid(setting, "expected https, none, or nothing")),
        }
    }

    fn trusted(&self) -> Result<Certificates, ClientPropertiesError> {
        let names = [
            "ssl.truststore.location",
            "ssl.truststore.certificates",
            "ssl.ca.location",
            "ssl.ca.pem",
        ];
        match self.first_of(&names).filter(|setting| value(setting) != "probe") {
            Some(setting) => self.load(setting, |bytes| {
                key_store::trusted(bytes, self.value(&["ssl.truststore.password"]))
            }),
            None => Ok(rustls_native_certs::load_native_certs().certs),
        }
    }

    fn identities(&self) -> Result<Vec<Identity>, ClientPropertiesError> {
        let key_password = self.value(&["ssl.key.password"]);
        if let Some(setting) = self.find(&["ssl.keystore.location"]) {
            let password = self.value(&["ssl.keystore.password"]);
            return self
                .load(setting, |bytes| key_store::identities(bytes, password, key_password));
        }
        let chain = self.first_of(&[
            "ssl.keystore.certificate.chain",
            "ssl.certificate.location",
            "ssl.certificate.pem",
        ]);
        let key = self.first_of(&KEY);
        match (chain, key) {
            (None, None) => Ok(Vec::new()),
            (Some(chain), Some(key)) => Ok(vec![Identity {
                chain: self.load(chain, |bytes| Ok(pem::certificates(bytes)?))?,
                key: self.load(key, |bytes| key_store::pem_key(bytes, key_password))?,
            }]),
            (Some(chain), None) => Err(invalid(chain, "its private key is not set")),
            (None, Some(key)) => Err(invalid(key, "its certificate is not set")),
        }
    }
}
