//! Turns a `client.properties`, in Java's names or librdkafka's, into a [`ClientConfig`].

mod bearer;
mod iam;
mod jaas;
mod names;
mod sasl;
mod surroundings;
mod tls;

use std::io::ErrorKind;
use std::time::Duration;

use evenkeel_protocol::client::ClientConfig;
use evenkeel_protocol::properties::{self, ParseError, Property};

pub use self::surroundings::Surroundings;
use crate::key_store::StoreError;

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
/// Stores may be PEM, PKCS12 or JKS, whatever type they are declared as. With none, the system's
/// authorities are trusted. No request is sent until a connection logs in.
pub fn read_client_properties(
    file: impl AsRef<[u8]>,
    surroundings: &Surroundings,
) -> Result<ClientConfig, ClientPropertiesError> {
    let all = properties::parse(file.as_ref())?;
    names::refuse_misspelt(&all)?;
    let mut settings = ClientProperties { all, options: Vec::new(), surroundings };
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
    if let Some(protocol) = &settings.find(&["security.protocol"]).cloned() {
        let (sasl, tls) = match value(protocol).to_ascii_uppercase().as_str() {
            "PLAINTEXT" => (false, false),
            "SSL" => (false, true),
            "SASL_PLAINTEXT" => (true, false),
            "SASL_SSL" => (true, true),
            _ => {
                let expected = "expected PLAINTEXT, SSL, SASL_PLAINTEXT or SASL_SSL, with no quotes \
                                and no comment";
                return Err(invalid(protocol, expected));
            }
        };
        config.sasl = sasl.then(|| settings.login(protocol)).transpose()?;
        config.tls = tls.then(|| settings.tls(protocol)).transpose()?;
    } else {
        names::refuse_unintended_plaintext(&settings.all)?;
    }
    Ok(config)
}

struct ClientProperties<'a> {
    all: Vec<Property>,
    /// Those in `sasl.jaas.config`.
    options: Vec<Property>,
    surroundings: &'a Surroundings,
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

    /// The setting with the earliest of these names that has a value.
    fn first_of(&self, names: &[&str]) -> Option<&Property> {
        names.iter().find_map(|name| self.find(&[name]))
    }

    /// The same, among the JAAS options too.
    fn option(&self, names: &[&str]) -> Option<&Property> {
        let in_jaas = |name| self.options.iter().find(|it| it.key == name && !value(it).is_empty());
        names.iter().find_map(|&name| self.find(&[name]).or_else(|| in_jaas(name)))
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
        let bytes = (self.surroundings.read_file)(text).map_err(|error| {
            let advice = match (error.kind(), text.as_bytes()) {
                (ErrorKind::IsADirectory, _) => {
                    "; name a file, or leave it out to trust the system's authorities"
                }
                (_, [_, b':', next, ..]) if !b"/\\".contains(next) => {
                    "; write each backslash twice, or as /"
                }
                _ => "",
            };
            invalid(setting, format!("{text}: {error}{advice}"))
        })?;
        parse(&bytes).map_err(|error| invalid(setting, format!("{text}: {error}")))
    }
}

/// Kafka trims every setting, passwords too.
fn value(property: &Property) -> &str {
    property.value.trim_ascii()
}

fn invalid(property: &Property, reason: impl ToString) -> ClientPropertiesError {
    // Both may quote the file, and a terminal would obey a control character.
    let printable = |text: &str| text.replace(char::is_control, "\u{fffd}");
    ClientPropertiesError::Invalid {
        line: property.line,
        key: printable(&property.key),
        reason: printable(&reason.to_string()),
    }
}
