//! Keeps the Secret that brokers read their certificate from.
//!
//! It is the operator's even when the certificate is the user's, so that a broken renewal never
//! reaches a broker, and a new CA is trusted everywhere before it is presented anywhere.

use std::collections::BTreeSet;

use k8s_openapi::{api::core::v1::Secret, jiff::Timestamp};
use kube::ResourceExt;

use super::{
    certificates::{self, Bundle, Mounted, certificates_in},
    external_tls::external_source,
    secrets::{OwnSecret, text},
};
use crate::{
    cluster::{
        names::{self, CA_KEY, CERTIFICATE_KEY, PRIVATE_KEY},
        provisioner::Provisioner,
    },
    conditions::ReadyState,
};

/// In the brokers' Secret while a change of CA is under way.
const PROPAGATION_KEY: &str = "changed-at";

/// The hosts that a certificate is for.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Hosts {
    /// What brokers dial each other by. A certificate without these is refused.
    pub brokers: Vec<String>,
    /// The names of their Services, which they go by if the certificate covers those.
    pub stable: Vec<String>,
    /// Those of them that running brokers go by. A certificate without these waits for a roll.
    pub stable_in_use: Vec<String>,
    /// What clients are told to dial, inside and outside. A certificate without these gets a warning.
    pub bootstrap: String,
    pub outside: Vec<String>,
    /// What else the operator's own certificates cover.
    pub aliases: Vec<String>,
}

/// The CAs in the brokers' Secret.
pub fn trust_in(secret: &Secret) -> String {
    certificates_in(&[&text(secret, CA_KEY)])
}

fn bundle_in(secret: &Secret) -> Bundle {
    let (chain, key) = (text(secret, CERTIFICATE_KEY), text(secret, PRIVATE_KEY));
    Bundle { chain, key, trust: trust_in(secret) }
}

fn keys_of(bundle: Bundle) -> Vec<(&'static str, String)> {
    vec![(CERTIFICATE_KEY, bundle.chain), (PRIVATE_KEY, bundle.key), (CA_KEY, bundle.trust)]
}

/// Those of the hosts that a certificate covers.
fn covered_by(bundle: &Bundle, hosts: &[String], now: Timestamp) -> BTreeSet<String> {
    let covers = |hosts: &[String]| bundle.check(hosts, now).is_ok();
    // An expired one is no reason to restart brokers under other names.
    let all = covers(hosts) || !covers(&[]);
    hosts.iter().filter(|host| all || covers(std::slice::from_ref(host))).cloned().collect()
}

/// Returns the brokers' Secret, if there is one fit to mount, and the stable names that both its
/// certificate and the next cover. `in_use` says that the brokers run
/// with it, or last did. It is renewed only while TLS `is_wanted`.
pub async fn provide(
    provisioner: &mut Provisioner<'_>,
    hosts: &Hosts,
    in_use: bool,
    is_wanted: bool,
) -> anyhow::Result<Option<(Secret, BTreeSet<String>)>> {
    let (cluster, now) = (provisioner.api.cluster, Timestamp::now());
    let Some(own) = OwnSecret::open(provisioner, names::certificates(cluster)).await? else {
        return Ok(None);
    };
    let current = own.stored.as_ref().map(bundle_in);
    let wanted = match cluster.spec.tls.as_ref().map_or("", |tls| tls.secret_name.as_str()) {
        _ if !is_wanted => None,
        "" => from_our_ca(provisioner, current.as_ref(), hosts, now).await?,
        name => from_the_user(provisioner, name, hosts, now).await?,
    };
    let in_use = own.stored.as_ref().filter(|_| in_use);
    let usable = wanted.as_ref().map(|wanted| covered_by(wanted, &hosts.stable, now));
    let with_names = |secret: Secret| {
        let names = usable.clone().map_or_else(|| hosts.stable.clone(), Vec::from_iter);
        let covered = covered_by(&bundle_in(&secret), &names, now);
        (secret, covered)
    };
    let Some(wanted) = wanted else { return Ok(in_use.cloned().map(with_names)) };
    if in_use.is_some() && wanted.check(&hosts.stable_in_use, now).is_err() {
        let message = "The new certificate lacks the names of the brokers' Services, so they first \
                       restart under their pods' names.";
        provisioner.obstacles.push(ReadyState::progressing("Restarting", message));
        return Ok(in_use.cloned().map(with_names));
    }

    let mounted = in_use.map(|secret| Mounted {
        bundle: bundle_in(secret),
        propagating_since: text(secret, PROPAGATION_KEY).parse().ok(),
    });
    let presented = mounted.as_ref().map(|mounted| mounted.bundle.chain.clone());
    let next = certificates::stage(mounted, wanted.clone(), now);
    let is_renewal = presented.is_some_and(|chain| chain != next.bundle.chain);
    if next.bundle.chain != wanted.chain {
        let message = "The brokers learn to trust a new CA before they present its certificate.";
        provisioner.obstacles.push(ReadyState::progressing("ChangingCa", message));
    }
    let mut keys = keys_of(next.bundle);
    keys.extend(next.propagating_since.map(|since| (PROPAGATION_KEY, since.to_string())));
    let written = own.write(provisioner, keys).await?;
    if is_renewal {
        let message = "The brokers take up a new certificate, with no restart.";
        provisioner.api.event("CertificateRenewed", message);
    }
    Ok(written.map(with_names))
}

async fn from_our_ca(
    provisioner: &mut Provisioner<'_>,
    current: Option<&Bundle>,
    hosts: &Hosts,
    now: Timestamp,
) -> anyhow::Result<Option<Bundle>> {
    let cluster = provisioner.api.cluster;
    let Some(own) = OwnSecret::open(provisioner, names::authority(cluster)).await? else {
        return Ok(None);
    };
    let owner = cluster.name_any();
    let authority = certificates::authority(&owner, own.stored.as_ref().map(bundle_in), now)?;
    if own.write(provisioner, keys_of(authority.clone())).await?.is_none() {
        return Ok(None);
    }
    // Wildcards among the aliases cover the brokers, however many there come to be.
    let covered = [std::slice::from_ref(&hosts.bootstrap), &hosts.outside, &hosts.aliases].concat();
    certificates::leaf(&owner, &authority, current, &covered, now).map(Some)
}

async fn from_the_user(
    provisioner: &mut Provisioner<'_>,
    name: &str,
    hosts: &Hosts,
    now: Timestamp,
) -> anyhow::Result<Option<Bundle>> {
    let secret = provisioner.api.get(name).await?;
    match usable(secret.as_ref(), &hosts.brokers, now) {
        Ok(bundle) => {
            let mut dialled = vec![hosts.bootstrap.clone()];
            if external_source(provisioner.api.cluster).is_none() {
                dialled.extend_from_slice(&hosts.outside);
            }
            if let Err(why) = bundle.check(&dialled, now) {
                let message = format!("In Secret {name}, {why}, so clients can't dial that.");
                provisioner.api.warn("NameNotCovered", &message);
            }
            Ok(Some(bundle))
        }
        Err(why) => {
            let message = format!("Secret {name}, of spec.tls.secretName, can't be used: {why}.");
            provisioner.stall("InvalidConfig", message);
            Ok(None)
        }
    }
}

fn usable(secret: Option<&Secret>, hosts: &[String], now: Timestamp) -> Result<Bundle, String> {
    let secret = secret.ok_or("it does not exist")?;
    let mut keys = [CERTIFICATE_KEY, PRIVATE_KEY, CA_KEY].into_iter();
    if let Some(key) = keys.find(|key| text(secret, key).is_empty()) {
        return Err(format!("it has no key {key}"));
    }
    let bundle = bundle_in(secret);
    bundle.check(hosts, now).map_err(|error| error.to_string())?;
    Ok(bundle)
}
