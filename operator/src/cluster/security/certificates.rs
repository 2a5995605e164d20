//! Decides which certificate the brokers present, and whom they trust meanwhile.

use evenkeel_protocol::tls::{TlsError, check_certificate};
use itertools::Itertools;
use k8s_openapi::jiff::{SignedDuration, Timestamp, tz::Offset};
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose, SerialNumber, date_time_ymd,
};

const LEAF_DAYS: i64 = 90;
const AUTHORITY_DAYS: i64 = 3650;

/// How long the kubelets get to hand a changed Secret to every pod.
const PROPAGATION: SignedDuration = SignedDuration::from_secs(60);

const BEGIN: &str = "-----BEGIN CERTIFICATE-----";
const END: &str = "-----END CERTIFICATE-----";

/// A certificate chain, its key, and the CAs to trust, all in PEM.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Bundle {
    pub chain: String,
    pub key: String,
    pub trust: String,
}

impl Bundle {
    /// Whether a broker that has this bundle can dial another that has it, as each of `hosts`.
    pub fn check(&self, hosts: &[String], at: Timestamp) -> Result<(), TlsError> {
        self.check_against(&self.trust, hosts, at)
    }

    fn check_against(&self, trust: &str, hosts: &[String], at: Timestamp) -> Result<(), TlsError> {
        let seconds = at.as_second().unsigned_abs();
        let (chain, key) = (self.chain.as_bytes(), self.key.as_bytes());
        check_certificate(chain, key, trust.as_bytes(), hosts, seconds)
    }
}

/// The certificates in these texts, each once, and nothing else that the texts hold.
pub fn certificates_in(texts: &[&str]) -> String {
    let sections = texts.iter().flat_map(|text| text.split(BEGIN).skip(1));
    let mut all = String::new();
    for (body, _) in sections.filter_map(|section| section.split_once(END)) {
        let certificate = format!("{BEGIN}\n{}\n{END}\n", body.split_whitespace().join("\n"));
        if !all.contains(&certificate) {
            all.push_str(&certificate);
        }
    }
    all
}

/// The operator's CA for the cluster `owner`. In the last third of its life it is signed anew with
/// the same key, so clients that hold the old certificate go on trusting the brokers.
pub fn authority(owner: &str, current: Option<Bundle>, now: Timestamp) -> anyhow::Result<Bundle> {
    let key = current.as_ref().and_then(|current| KeyPair::from_pem(&current.key).ok());
    let lasts = |current: &Bundle| current.check(&[], now + days(AUTHORITY_DAYS / 3)).is_ok();
    if let Some(current) = current.filter(lasts) {
        return Ok(current);
    }
    let key = key.map_or_else(KeyPair::generate, Ok)?;
    let chain = authority_params(owner, now).self_signed(&key)?.pem();
    Ok(Bundle { trust: chain.clone(), chain, key: key.serialize_pem() })
}

/// The brokers' certificate from the operator's CA: `current`, if it covers `hosts` and has a third
/// of its life left.
pub fn leaf(
    owner: &str,
    authority: &Bundle,
    current: Option<&Bundle>,
    hosts: &[String],
    now: Timestamp,
) -> anyhow::Result<Bundle> {
    let trust = authority.chain.clone();
    // A pattern is not a name that a client could dial.
    let examples: Vec<_> = hosts.iter().map(|host| host.replace('*', "any")).collect();
    let lasts = |current: &&Bundle| {
        current.check_against(&trust, &examples, now + days(LEAF_DAYS / 3)).is_ok()
    };
    if let Some(current) = current.filter(lasts) {
        return Ok(Bundle { trust, ..current.clone() });
    }
    let mut params = valid_for(CertificateParams::new(hosts)?, LEAF_DAYS, now);
    params.distinguished_name.push(DnType::CommonName, "Evenkeel broker");
    params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
    params.use_authority_key_identifier_extension = true;
    let issuer = Issuer::new(authority_params(owner, now), KeyPair::from_pem(&authority.key)?);
    let key = KeyPair::generate()?;
    Ok(Bundle { chain: params.signed_by(&key, &issuer)?.pem(), key: key.serialize_pem(), trust })
}

fn authority_params(owner: &str, now: Timestamp) -> CertificateParams {
    let mut params = valid_for(CertificateParams::default(), AUTHORITY_DAYS, now);
    params.distinguished_name.push(DnType::CommonName, format!("Evenkeel CA {owner}"));
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    params
}

fn valid_for(mut params: CertificateParams, life_days: i64, now: Timestamp) -> CertificateParams {
    let midnight = |time: Timestamp| {
        let date = Offset::UTC.to_datetime(time);
        date_time_ymd(date.year().into(), date.month().unsigned_abs(), date.day().unsigned_abs())
    };
    // From yesterday, for clients whose clocks are behind.
    params.not_before = midnight(now - days(1));
    params.not_after = midnight(now + days(life_days));
    params.serial_number = Some(SerialNumber::from_slice(&rand::random::<[u8; 16]>()));
    params
}

fn days(count: i64) -> SignedDuration {
    SignedDuration::from_hours(24 * count)
}

/// What the pods mount.
#[derive(Clone, PartialEq, Eq)]
pub struct Mounted {
    pub bundle: Bundle,
    /// When a change was made that every pod must have before the next.
    pub propagating_since: Option<Timestamp>,
}

/// The next thing to mount on the way to `wanted`. Pods learn of it one by one, so a new CA comes
/// in three changes: trust it too, present its certificate, and stop trusting the old one.
pub fn stage(mounted: Option<Mounted>, wanted: Bundle, now: Timestamp) -> Mounted {
    let Some(old) = mounted.filter(|old| old.bundle.check(&[], now).is_ok()) else {
        return Mounted { bundle: wanted, propagating_since: None };
    };
    let trust = certificates_in(&[&wanted.trust, &old.bundle.trust]);
    if wanted.check_against(&old.bundle.trust, &[], now).is_err() {
        Mounted { bundle: Bundle { trust, ..old.bundle }, propagating_since: Some(now) }
    } else if old.propagating_since.is_some_and(|since| now < since + PROPAGATION) {
        old
    } else if old.bundle.check_against(&wanted.trust, &[], now).is_err() {
        Mounted { bundle: Bundle { trust, ..wanted }, propagating_since: Some(now) }
    } else {
        Mounted { bundle: wanted, propagating_since: None }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOW: Timestamp = Timestamp::constant(1_800_000_000, 0);

    fn hosts(names: &[&str]) -> Vec<String> {
        names.iter().map(|name| (*name).to_owned()).collect()
    }

    fn issue(authority: &Bundle, current: Option<&Bundle>, at: Timestamp) -> Bundle {
        leaf("demo", authority, current, &hosts(&["*.brokers.example", "10.0.0.1"]), at).unwrap()
    }

    fn new_authority() -> Bundle {
        authority("demo", None, NOW).unwrap()
    }

    #[test]
    fn a_certificate_is_renewed_a_month_before_it_ends_or_for_a_new_address() {
        let ca = new_authority();
        let first = issue(&ca, None, NOW);
        first.check(&hosts(&["demo-7.brokers.example", "10.0.0.1"]), NOW).unwrap();
        assert!(issue(&ca, Some(&first), NOW + days(58)) == first);
        let renewed = issue(&ca, Some(&first), NOW + days(61));
        renewed.check(&[], NOW + days(149)).unwrap();
        let moved = hosts(&["10.0.0.2"]);
        leaf("demo", &ca, Some(&first), &moved, NOW).unwrap().check(&moved, NOW).unwrap();
    }

    #[test]
    fn clients_of_the_old_ca_certificate_trust_what_the_renewed_one_signs() {
        let (old, later) = (new_authority(), NOW + days(3000));
        assert!(authority("demo", Some(old.clone()), NOW + days(2000)).unwrap() == old);
        let renewed = authority("demo", Some(old.clone()), later).unwrap();
        assert!(renewed.chain != old.chain);
        issue(&renewed, None, later).check_against(&old.trust, &[], later).unwrap();
    }

    #[test]
    fn what_is_wrong_with_a_bundle_is_named() {
        let (good, other) = (issue(&new_authority(), None, NOW), new_authority());
        let fault = |bundle: &Bundle, host: &str, at| {
            bundle.check(&hosts(&[host]), at).unwrap_err().to_string()
        };
        assert_eq!(fault(&good, "a.example", NOW), "the certificate does not cover a.example");
        assert_eq!(fault(&good, "10.0.0.1", NOW + days(91)), "the certificate has expired");
        let wrong_key = Bundle { key: other.key, ..good.clone() };
        assert!(fault(&wrong_key, "10.0.0.1", NOW).contains("key doesn't belong"));
        let wrong_ca = Bundle { trust: other.trust, ..good };
        assert!(fault(&wrong_ca, "10.0.0.1", NOW).contains("none of the CAs"));
    }

    #[test]
    fn a_renewal_by_the_same_ca_is_mounted_at_once() {
        let ca = new_authority();
        let (old, new) = (stage(None, issue(&ca, None, NOW), NOW), issue(&ca, None, NOW));
        assert!(stage(Some(old), new.clone(), NOW).bundle == new);
    }

    #[test]
    fn pods_one_change_apart_trust_each_other_while_the_ca_is_replaced() {
        let wanted = issue(&new_authority(), None, NOW);
        let mut mounted = stage(None, issue(&new_authority(), None, NOW), NOW);
        let mut changed_at = Vec::new();
        for second in (0..300).step_by(20) {
            let now = NOW + SignedDuration::from_secs(second);
            let next = stage(Some(mounted.clone()), wanted.clone(), now);
            next.bundle.check_against(&mounted.bundle.trust, &[], now).unwrap();
            mounted.bundle.check_against(&next.bundle.trust, &[], now).unwrap();
            changed_at.extend((next != mounted).then_some(second));
            mounted = next;
        }
        assert!(mounted.bundle == wanted);
        assert_eq!(changed_at, [0, 60, 120]);
    }

    #[test]
    fn a_key_beside_the_cas_is_never_passed_on() {
        let ca = new_authority();
        assert_eq!(certificates_in(&[&format!("{}{}", ca.key, ca.chain), &ca.chain]), ca.chain);
    }
}
