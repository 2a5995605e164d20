//! Keeps the Secret of the CAs that vouch for clients, and for the issuer of their tokens.
//!
//! It is a checked copy, so that a broken renewal or a deleted Secret keeps no broker from starting.

use evenkeel_crds::KafkaClusterSpec;
use evenkeel_protocol::tls::check_authorities;
use k8s_openapi::api::core::v1::Secret;

use super::{
    certificates::certificates_in,
    secrets::{OwnSecret, text},
};
use crate::cluster::{
    names::{self, CA_KEY, CLIENT_CA_KEY, ISSUER_CA_KEY},
    provisioner::Provisioner,
};

/// For each that the spec asks for: its key in the copy, the user's Secret, and its field.
pub fn sources(spec: &KafkaClusterSpec) -> Vec<(&'static str, &str, &'static str)> {
    let clients = spec
        .client_certificates
        .iter()
        .map(|it| (CLIENT_CA_KEY, &*it.ca_secret_name, "clientCertificates"));
    let issuer = spec.oidc.iter().map(|it| (ISSUER_CA_KEY, &*it.ca_secret_name, "oidc"));
    clients.chain(issuer).filter(|(_, name, _)| !name.is_empty()).collect()
}

/// Returns the copy, if one is wanted. It lacks a key for which there has been nothing fit to mount.
pub async fn provide(
    provisioner: &mut Provisioner<'_>,
    is_secured: bool,
) -> anyhow::Result<Option<Secret>> {
    let cluster = provisioner.api.cluster;
    let sources = sources(&cluster.spec);
    if !is_secured && (cluster.spec.oidc.is_some() || !sources.is_empty()) {
        let message =
            "oidc and clientCertificates need TLS and logins; set tls.enabled and auth: SCRAM.";
        provisioner.stall("InvalidConfig", message.to_owned());
    }
    if sources.is_empty() {
        return Ok(None);
    }
    let Some(own) = OwnSecret::open(provisioner, names::authorities(cluster)).await? else {
        return Ok(None);
    };
    // A pod that has yet to restart may still name a key that the spec no longer asks for.
    let last =
        |key| own.stored.as_ref().map(|secret| text(secret, key)).filter(|it| !it.is_empty());
    let mut keys = std::collections::BTreeMap::from_iter(
        [CLIENT_CA_KEY, ISSUER_CA_KEY].into_iter().filter_map(|key| Some((key, last(key)?))),
    );
    for (key, name, field) in sources {
        let found =
            provisioner.api.get::<Secret>(name).await?.ok_or("it does not exist".to_owned());
        let checked = found.and_then(|secret| {
            let pem = certificates_in(&[&text(&secret, CA_KEY)]);
            let checked = check_authorities(pem.as_bytes(), key == CLIENT_CA_KEY);
            checked.map(|()| pem).map_err(|error| format!("in {CA_KEY}, {error}"))
        });
        match checked {
            Ok(pem) => drop(keys.insert(key, pem)),
            Err(why) => provisioner.stall(
                "InvalidConfig",
                format!("Secret {name}, of spec.{field}, can't be used: {why}."),
            ),
        }
    }
    if keys.is_empty() {
        return Ok(None);
    }
    own.write(provisioner, keys.into_iter().collect()).await
}
