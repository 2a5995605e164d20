//! Which certificates a client believes.

use evenkeel_protocol::tls::ClientTls;
use rcgen::{
    BasicConstraints, CertificateParams, DnType, GeneralSubtree, IsCa, Issuer, KeyPair,
    NameConstraints,
};

use crate::support::{Pki, shake_hands};

fn named(common_name: &str, dns_names: &[&str], is_ca: IsCa) -> (CertificateParams, KeyPair) {
    let dns_names: Vec<_> = dns_names.iter().map(|name| name.to_string()).collect();
    let mut params = CertificateParams::new(dns_names).unwrap();
    params.distinguished_name.push(DnType::CommonName, common_name);
    params.is_ca = is_ca;
    (params, KeyPair::generate().unwrap())
}

/// Whether a client that trusts `trusted` accepts a server with this chain and key as `host`.
async fn believes(trusted: &str, chain: &str, key: &KeyPair, host: &str) -> bool {
    let pki = Pki::new();
    pki.write("cert.pem", chain);
    pki.write("key.pem", key.serialize_pem());
    shake_hands(&ClientTls::from_ca_pem(trusted.as_bytes()).unwrap(), &pki.server(), host).await
}

#[test]
fn a_server_knows_when_its_certificate_expires() {
    for (year, seconds, is_valid) in [(2001, 978_307_200, false), (2100, 4_102_444_800, true)] {
        let (mut params, key) = named("server", &["a.test"], IsCa::NoCa);
        params.not_after = rcgen::date_time_ymd(year, 1, 1);
        let pki = Pki::new();
        pki.write("cert.pem", params.self_signed(&key).unwrap().pem());
        pki.write("key.pem", key.serialize_pem());
        let chain = pki.server().chain();
        assert_eq!((chain.expiry_seconds(), chain.check_expiry().is_ok()), (seconds, is_valid));
    }
}

#[tokio::test]
async fn a_trusted_server_cannot_vouch_for_another() {
    for is_ca in [IsCa::NoCa, IsCa::ExplicitNoCa] {
        let (pinned, pinned_key) = named("pinned", &["a.test"], is_ca);
        let trusted = pinned.self_signed(&pinned_key).unwrap().pem();
        assert!(believes(&trusted, &trusted, &pinned_key, "a.test").await);
        let (other, key) = named("other", &["b.test"], IsCa::NoCa);
        let signed = other.signed_by(&key, &Issuer::new(pinned, pinned_key)).unwrap().pem();
        assert!(!believes(&trusted, &signed, &key, "b.test").await);
    }
}

#[tokio::test]
async fn a_common_name_does_not_escape_an_authoritys_constraints() {
    let authority = |name| named(name, &[], IsCa::Ca(BasicConstraints::Unconstrained));
    let ((root, root_key), (mut team, team_key)) = (authority("root"), authority("team"));
    team.name_constraints = Some(NameConstraints {
        permitted_subtrees: vec![GeneralSubtree::DnsName("team.test".into())],
        excluded_subtrees: Vec::new(),
    });
    let root_pem = root.self_signed(&root_key).unwrap().pem();
    let team_pem = team.signed_by(&team_key, &Issuer::new(root, root_key)).unwrap().pem();
    let team = Issuer::new(team, team_key);
    for (host, dns_names, expected) in
        [("a.team.test", &["a.team.test"][..], true), ("a.bank.test", &[][..], false)]
    {
        let (leaf, key) = named(host, dns_names, IsCa::NoCa);
        let leaf = leaf.signed_by(&key, &team).unwrap().pem();
        assert_eq!(believes(&root_pem, &format!("{leaf}{team_pem}"), &key, host).await, expected);
        assert_eq!(believes(&team_pem, &leaf, &key, host).await, expected);
    }
}
