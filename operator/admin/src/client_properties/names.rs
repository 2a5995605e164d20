//! Finds the settings that would be ignored, though they were meant to protect the connection.

use evenkeel_protocol::properties::Property;

use super::{ClientPropertiesError, bearer, invalid};

const KNOWN: &str = "
    security.protocol enable.ssl.certificate.verification https.ca.location https.ca.pem
    sasl.jaas.config sasl.mechanism sasl.mechanisms sasl.password sasl.username
    sasl.login.callback.handler.class sasl.oauthbearer.extensions sasl.oauthbearer.header.urlencode
    ssl.ca.location ssl.ca.pem ssl.certificate.location ssl.certificate.pem ssl.crl.location
    ssl.endpoint.identification.algorithm ssl.key.location ssl.key.password ssl.key.pem
    ssl.keystore.certificate.chain ssl.keystore.key ssl.keystore.location ssl.keystore.password
    ssl.keystore.type ssl.truststore.certificates ssl.truststore.location ssl.truststore.password
    ssl.truststore.type";

/// Refuses a name that is nearly one of those, unless that one is set too.
pub(super) fn refuse_misspelt(all: &[Property]) -> Result<(), ClientPropertiesError> {
    let of_oauth = [&bearer::ENDPOINT[..], &bearer::ID, &bearer::SECRET, &bearer::SCOPE].concat();
    let known = Vec::from_iter(
        KNOWN.split_whitespace().chain(of_oauth.into_iter().filter(|it| it.starts_with("sasl."))),
    );
    let unset = Vec::from_iter(known.iter().filter(|&&name| all.iter().all(|it| it.key != name)));
    for property in all.iter().filter(|it| it.key.len() < 64 && !known.contains(&it.key.as_str())) {
        let plain = property.key.to_lowercase().replace(['_', '-'], ".");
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
