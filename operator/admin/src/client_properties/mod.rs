//! Turns a `client.properties`, in Java's names or librdkafka's, into a [`ClientConfig`].

mod jaas;

use std::io;
use std::time::Duration;

use evenkeel_protocol::client::{ClientConfig, Login};
use evenkeel_protocol::properties::{self, ParseError, Property};
use evenkeel_protocol::sasl::Mechanism;
use evenkeel_protocol::tls::{Certificates, Checks, ClientTls, Identity, pem};

use crate::key_store::{self, StoreError};

const SUPPORTED: &str = "use SCRAM-SHA-256, SCRAM-SHA-512, PLAIN or a client certificate";

/// Why a `client.properties` can't be used. It never quotes a password or a key.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum ClientPropertiesError {
    #[error(transparent)]
    Syntax(#[from] ParseError),
    #[error("line {line}: {key}: {reason}")]
    Invalid { line: usize, key: String, reason: String },
}

/// Reads a `client.properties`. Settings that have no bearing on a connection are ignored.
///
/// `read_file` gets each path that the file names, as written. Stores may be PEM, PKCS12 or
/// JKS, whatever type they are declared as. With none, the system's authorities are trusted.
pub fn read_client_properties(
    file: impl AsRef<[u8]>,
    read_file: impl Fn(&str) -> io::Result<Vec<u8>>,
) -> Result<ClientConfig, ClientPropertiesError> {
    let settings =
        ClientProperties { all: properties::parse(file.as_ref())?, read_file: &read_file };
    settings.refuse_providers()?;
    let mut config = ClientConfig::default();
    if let Some(id) = settings.value(&["client.id"]) {
        config.client_id = id.to_owned();
    }
    if let Some(timeout) = settings.find(&["request.timeout.ms"]) {
        let millis = value(timeout).parse().ok().filter(|millis| *millis > 0);
        let millis = millis.ok_or_else(|| invalid(timeout, "expected a positive number"))?;
        config.timeout = Duration::from_millis(millis);
    }
    if let Some(protocol) = settings.find(&["security.protocol"]) {
        let (sasl, tls) = match value(protocol).to_ascii_uppercase().as_str() {
            "PLAINTEXT" => (false, false),
            "SSL" => (false, true),
            "SASL_PLAINTEXT" => (true, false),
            "SASL_SSL" => (true, true),
            _ => {
                return Err(invalid(
                    protocol,
                    "expected PLAINTEXT, SSL, SASL_PLAINTEXT or SASL_SSL",
                ));
            }
        };
        config.sasl = sasl.then(|| settings.login(protocol)).transpose()?;
        config.tls = tls.then(|| settings.tls(protocol)).transpose()?;
    }
    Ok(config)
}

struct ClientProperties<'a> {
    all: Vec<Property>,
    read_file: &'a dyn Fn(&str) -> io::Result<Vec<u8>>,
}

impl ClientProperties<'_> {
    fn last(&self, names: &[&str]) -> Option<&Property> {
        self.all.iter().rfind(|property| names.contains(&property.key.as_str()))
    }

    /// The last setting with any of these names, unless it is empty.
    fn find(&self, names: &[&str]) -> Option<&Property> {
        self.last(names).filter(|property| !value(property).is_empty())
    }

    fn value(&self, names: &[&str]) -> Option<&str> {
        self.find(names).map(value)
    }

    /// A config provider's `${...}` would otherwise be sent as the password, and be called wrong.
    fn refuse_providers(&self) -> Result<(), ClientPropertiesError> {
        let placeholder = self.all.iter().find(|property| {
            ["sasl.", "ssl."].iter().any(|family| property.key.starts_with(family))
                && property.value.contains("${")
        });
        match placeholder.filter(|_| self.find(&["config.providers"]).is_some()) {
            Some(property) => {
                Err(invalid(property, "config providers are not supported: write the value itself"))
            }
            None => Ok(()),
        }
    }

    fn login(&self, protocol: &Property) -> Result<Login, ClientPropertiesError> {
        let mechanism = self.mechanism(protocol)?;
        if let Some(setting) = self.find(&["sasl.jaas.config"]) {
            let (module, mut options) =
                jaas::parse(value(setting)).map_err(|why| invalid(setting, why))?;
            if !module.ends_with("ScramLoginModule") && !module.ends_with("PlainLoginModule") {
                return Err(invalid(
                    setting,
                    "only ScramLoginModule and PlainLoginModule are supported",
                ));
            }
            if options.get("tokenauth").is_some_and(|on| on.eq_ignore_ascii_case("true")) {
                return Err(invalid(
                    setting,
                    format!("delegation tokens are not supported: {SUPPORTED}"),
                ));
            }
            let mut take = |name| {
                options.remove(name).ok_or_else(|| invalid(setting, format!("{name} is missing")))
            };
            return Ok(Login {
                mechanism,
                user: take("username")?,
                password: take("password")?.into(),
            });
        }
        match (self.value(&["sasl.username"]), self.value(&["sasl.password"])) {
            (Some(user), Some(password)) => {
                Ok(Login { mechanism, user: user.to_owned(), password: password.into() })
            }
            _ => Err(invalid(
                protocol,
                "a login needs sasl.jaas.config, or sasl.username and sasl.password",
            )),
        }
    }

    fn mechanism(&self, protocol: &Property) -> Result<Mechanism, ClientPropertiesError> {
        let Some(setting) = self.find(&["sasl.mechanism", "sasl.mechanisms"]) else {
            let reason = format!(
                "sasl.mechanism is unset, which means GSSAPI (Kerberos), and that is not supported: {SUPPORTED}"
            );
            return Err(invalid(protocol, reason));
        };
        let name = value(setting).to_ascii_uppercase();
        Mechanism::from_name(&name).ok_or_else(|| {
            let name = match name.as_str() {
                "GSSAPI" => "GSSAPI (Kerberos)",
                "AWS_MSK_IAM" => "AWS_MSK_IAM (AWS IAM)",
                "OAUTHBEARER" => "OAUTHBEARER (OAuth, and AWS IAM through it)",
                // A stray backslash can join the next line, password and all, to this one.
                other if other.len() > 20 || other.contains(['=', ' ']) => "this mechanism",
                other => other,
            };
            invalid(setting, format!("{name} is not supported: {SUPPORTED}"))
        })
    }

    fn tls(&self, protocol: &Property) -> Result<ClientTls, ClientPropertiesError> {
        if let Some(setting) = self.find(&["ssl.crl.location"]) {
            return Err(invalid(setting, "revocation lists are not supported"));
        }
        let checks = self.checks()?;
        let identity = self.identity()?;
        let tls = ClientTls::new(self.trusted()?, checks, identity);
        tls.map_err(|error| invalid(protocol, error))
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

    fn identity(&self) -> Result<Option<Identity>, ClientPropertiesError> {
        let key_password = self.value(&["ssl.key.password"]);
        if let Some(setting) = self.find(&["ssl.keystore.location"]) {
            let password = self.value(&["ssl.keystore.password"]);
            return self.load(setting, |bytes| key_store::identity(bytes, password, key_password));
        }
        let chain = self.first_of(&[
            "ssl.keystore.certificate.chain",
            "ssl.certificate.location",
            "ssl.certificate.pem",
        ]);
        let key = self.first_of(&["ssl.keystore.key", "ssl.key.location", "ssl.key.pem"]);
        match (chain, key) {
            (None, None) => Ok(None),
            (Some(chain), Some(key)) => Ok(Some(Identity {
                chain: self.load(chain, |bytes| Ok(pem::certificates(bytes)?))?,
                key: self.load(key, |bytes| key_store::pem_key(bytes, key_password))?,
            })),
            (Some(chain), None) => Err(invalid(chain, "its private key is not set")),
            (None, Some(key)) => Err(invalid(key, "its certificate is not set")),
        }
    }

    /// The setting with the earliest of these names that has a value.
    fn first_of(&self, names: &[&str]) -> Option<&Property> {
        names.iter().find_map(|name| self.find(&[name]))
    }

    /// Parses the file that a `.location` names, or any other setting's own text.
    fn load<T>(
        &self,
        setting: &Property,
        parse: impl FnOnce(&[u8]) -> Result<T, StoreError>,
    ) -> Result<T, ClientPropertiesError> {
        let text = value(setting);
        if !setting.key.ends_with(".location") {
            return parse(text.as_bytes()).map_err(|error| invalid(setting, error));
        }
        if text.contains("-----BEGIN") {
            return Err(invalid(setting, "expected a file's path, not its contents"));
        }
        let bytes =
            (self.read_file)(text).map_err(|error| invalid(setting, format!("{text}: {error}")))?;
        parse(&bytes).map_err(|error| invalid(setting, format!("{text}: {error}")))
    }
}

/// Kafka trims every setting, passwords too.
fn value(property: &Property) -> &str {
    property.value.trim_ascii()
}

fn invalid(property: &Property, reason: impl ToString) -> ClientPropertiesError {
    ClientPropertiesError::Invalid {
        line: property.line,
        key: property.key.clone(),
        reason: reason.to_string(),
    }
}
