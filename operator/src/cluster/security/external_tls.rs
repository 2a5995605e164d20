//! Keeps the Secret of the certificate that only clients outside are shown.
//!
//! It is a copy, so that a broken renewal or a deleted Secret keeps no broker from starting.

use evenkeel_crds::KafkaCluster;
use k8s_openapi::{api::core::v1::Secret, jiff::Timestamp};

use super::{
    certificates::Bundle,
    secrets::{OwnSecret, text},
};
use crate::cluster::{
    names::{self, CERTIFICATE_KEY, PRIVATE_KEY},
    provisioner::Provisioner,
};

/// The name of the user's Secret.
pub fn external_source(cluster: &KafkaCluster) -> Option<&str> {
    cluster.spec.expose.as_ref()?.tls_secret_name.as_deref()
}

/// Returns the copy, if one is wanted and there is one fit to mount.
pub async fn provide(
    provisioner: &mut Provisioner<'_>,
    hosts: &[String],
    has_tls: bool,
) -> anyhow::Result<Option<Secret>> {
    let cluster = provisioner.api.cluster;
    let Some(name) = external_source(cluster) else { return Ok(None) };
    let Some(own) = OwnSecret::open(provisioner, names::external_certificates(cluster)).await?
    else {
        return Ok(None);
    };
    let found = match provisioner.api.get(name).await? {
        _ if !has_tls => Err("the cluster has no TLS; set tls.enabled".to_owned()),
        Some(secret) => usable(&secret, hosts),
        None => Err("it does not exist".to_owned()),
    };
    match found {
        Ok(Bundle { chain, key, .. }) => {
            own.write(provisioner, vec![(CERTIFICATE_KEY, chain), (PRIVATE_KEY, key)]).await
        }
        Err(why) => {
            let message =
                format!("Secret {name}, of spec.expose.tlsSecretName, can't be used: {why}.");
            provisioner.stall("InvalidConfig", message);
            Ok(own.stored)
        }
    }
}

fn usable(secret: &Secret, hosts: &[String]) -> Result<Bundle, String> {
    let [chain, key] = [CERTIFICATE_KEY, PRIVATE_KEY].map(|name| {
        Some(text(secret, name)).filter(|it| !it.is_empty()).ok_or(format!("it has no key {name}"))
    });
    // Whom to trust is the clients' business.
    let bundle = Bundle { trust: chain.clone()?, chain: chain?, key: key? };
    bundle.check(hosts, Timestamp::now()).map_err(|error| error.to_string())?;
    Ok(bundle)
}
