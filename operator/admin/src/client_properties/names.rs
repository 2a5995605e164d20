//! Finds the settings that would be ignored, though they were meant to protect the connection.

use evenkeel_protocol::properties::Property;

use super::{ClientPropertiesError, bearer, invalid, value};

const KNOWN: &str = "
    security.protocol enable.ssl.certificate.verification https.ca.location https.ca.pem
    sasl.jaas.config sasl.mechanism sasl.mechanisms sasl.password sasl.username
    sasl.login.callback.handler.class sasl.oauthbearer.extensions sasl.oauthbearer.header.urlencode
    ssl.ca.location ssl.ca.pem ssl.certificate.location ssl.certificate.pem ssl.crl.location
    ssl.endpoint.identification.algorithm ssl.key.location ssl.key.password ssl.key.pem
    ssl.keystore.certificate.chain ssl.keystore.key ssl.keystore.location ssl.keystore.password
    ssl.keystore.type ssl.truststore.certificates ssl.truststore.location ssl.truststore.password
    ssl.truststore.type";

const PROTECTION: [&str; 7] = [
    "security.protocol",
    "sasl.jaas.config",
    "sasl.mechanism",
    "sasl.password",
    "ssl.ca.location",
    "ssl.keystore.location",
    "ssl.truststore.location",
];

/// For a file without `security.protocol`: refuses one that shows that it means more than PLAINTEXT.
pub(super) fn refuse_unintended_plaintext(all: &[Property]) -> Result<(), ClientPropertiesError> {
    for property in all.iter().filter(|it| !value(it).is_empty()) {
        let key = &property.key;
        // Such as `producer.NAME=`, `KAFKA_NAME=`, `export NAME=` and `-X NAME=`.
        let [own, next] = [key, value(property).split('=').next().unwrap_or_default()].map(dotted);
        let is_in = |name: &&str| {
            own.ends_with(name) || property.value.contains('=') && next.ends_with(name)
        };
        let reason = match PROTECTION.into_iter().find(is_in) {
            _ if key == "-----BEGIN" => "this is a PEM file; a client.properties names it".into(),
            _ if key.ends_with("LoginModule") => {
                "this is a JAAS file; a client.properties has that text in sasl.jaas.config".into()
            }
            Some(name) if name == key => {
                "security.protocol is unset, which means PLAINTEXT, so this would be ignored; set \
                 that to SSL, SASL_SSL, SASL_PLAINTEXT or PLAINTEXT"
                    .into()
            }
            Some(name) if !value(property).eq_ignore_ascii_case("PLAINTEXT") => {
                format!("this would be ignored, which means PLAINTEXT; begin the line with {name}=")
            }
            _ => continue,
        };
        return Err(invalid(property, reason));
    }
    Ok(())
}

fn dotted(name: &str) -> String {
    name.to_lowercase().replace(['_', '-'], ".")
}

/// Refuses a name that is nearly one of those, unless that one is set too.
pub(super) fn refuse_misspelt(all: &[Property]) -> Result<(), ClientPropertiesError> {
    let of_oauth = [&bearer::ENDPOINT[..], &bearer::ID, &bearer::SECRET, &bearer::SCOPE].concat();
    let known = Vec::from_iter(
        KNOWN.split_whitespace().chain(of_oauth.into_iter().filter(|it| it.starts_with("sasl."))),
    );
    let unset = Vec::from_iter(known.iter().filter(|&&name| all.iter().all(|it| it.key != name)));
    for property in all.iter().filter(|it| it.key.len() < 64 && !known.contains(&it.key.as_str())) {
        let plain = dotted(&property.key);
        let is_near = |name: &&&&str| {
            name.len().abs_diff(plain.len()) <= 2 && strsim::osa_distance(name, &plain) <= 2
        };
        if let Some(name) =
            unset.iter().filter(is_near).min_by_key(|name| strsim::osa_distance(name, &plain))
        {
            return Err(invalid(property, format!("no such setting; did you mean {name}?")));
        }
    }
    Ok(())
}
