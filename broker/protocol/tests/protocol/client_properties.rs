use std::sync::Arc;

use evenkeel_protocol::client::{ClientConfig, ConfigError, Login};
use evenkeel_protocol::sasl::Mechanism;
use evenkeel_protocol::scram::Algorithm;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;

use crate::support::{Pki, shake_hands, socket_pair};

fn load(pki: &Pki, text: &str) -> Result<ClientConfig, ConfigError> {
    ClientConfig::from_properties(text, |name| std::fs::read(pki.0.path().join(name)))
}

/// Whether these settings get through to a server that demands a client certificate.
#[allow(deprecated, reason = "ring is the only provider in this build")]
async fn passes_mutual_tls(pki: &Pki, settings: &str) -> bool {
    let certificate = |name| CertificateDer::from_pem_slice(pki.text(name).as_bytes()).unwrap();
    let mut roots = rustls::RootCertStore::empty();
    roots.add(certificate("ca.pem")).unwrap();
    let key = PrivateKeyDer::from_pem_slice(pki.text("key.pem").as_bytes()).unwrap();
    let server = rustls::ServerConfig::builder()
        .with_client_cert_verifier(WebPkiClientVerifier::builder(roots.into()).build().unwrap())
        .with_single_cert(vec![certificate("cert.pem")], key)
        .unwrap();
    let client = load(pki, &format!("security.protocol=SSL\n{settings}")).unwrap().tls.unwrap();
    let (dialled, accepted) = socket_pair().await;
    let accepting = tokio_rustls::TlsAcceptor::from(Arc::new(server)).accept(accepted);
    tokio::try_join!(client.connect("localhost:1", dialled), accepting).is_ok()
}

#[test]
fn a_login_is_read_in_javas_names_and_librdkafkas() {
    let java = r#"
        bootstrap.servers=kafka:9092
        security.protocol=SASL_PLAINTEXT
        sasl.mechanism=SCRAM-SHA-512
        sasl.jaas.config=org.apache.kafka.common.security.scram.ScramLoginModule required \
            username = 'ann' \
            password="a;b=\\"c\\\\ \\101";
    "#;
    let librdkafka = "security.protocol=sasl_plaintext \nsasl.mechanisms=SCRAM-SHA-512\nsasl.username=ann\nsasl.password=a;b=\"c\\\\ A";
    let login = Login {
        mechanism: Mechanism::Scram(Algorithm::Sha512),
        user: "ann".into(),
        password: r#"a;b="c\ A"#.into(),
    };
    for text in [java, librdkafka] {
        let config = load(&Pki::new(), text).unwrap();
        assert!(config.sasl.as_ref() == Some(&login) && config.tls.is_none());
        assert!(!format!("{config:?}").contains("a;b"));
    }
}

#[test]
fn what_cannot_work_is_refused_by_name_without_quoting_a_password() {
    let pki = Pki::new();
    let plain = "sasl.mechanism=PLAIN\nsasl.username=ann\nsasl.password=hunter2";
    let jaas = "sasl.mechanism=PLAIN\nsasl.jaas.config=PlainLoginModule required";
    for (settings, expected) in [
        (String::new(), "Kerberos"),
        (
            "sasl.mechanism=GSSAPI".into(),
            "line 2: sasl.mechanism: GSSAPI (Kerberos) is not supported",
        ),
        ("sasl.mechanism=AWS_MSK_IAM".into(), "AWS IAM"),
        ("sasl.mechanism=OAUTHBEARER".into(), "OAuth"),
        ("sasl.mechanism=PLAIN \\\nsasl.password=hunter2".into(), "not supported"),
        ("sasl.mechanism=PLAIN".into(), "needs sasl.jaas.config"),
        ("security.protocol=TLS".into(), "expected PLAINTEXT"),
        (format!("{jaas} password=\"hunter2"), "never closed"),
        (format!("{jaas} password=hunter2;"), "username is missing"),
        (format!("{jaas} username=a password=hunter2 tokenauth=true;"), "delegation tokens"),
        (format!("{jaas} username=a password=\"${{env:P}}\";\nconfig.providers=env"), "providers"),
        (format!("{plain}\nssl.truststore.location=gone.jks"), "gone.jks: No such file"),
        (format!("{plain}\nssl.crl.location=crl.pem"), "revocation lists"),
        (format!("{plain}\nssl.ca.location=key.pem"), "no PEM certificate"),
        (format!("{plain}\nssl.certificate.location=cert.pem"), "private key is not set"),
        (
            format!(
                "{plain}\nssl.ca.location=ca.pem\nssl.certificate.location=ca.pem\nssl.key.location=key.pem"
            ),
            "doesn't belong",
        ),
    ] {
        let error =
            load(&pki, &format!("security.protocol=SASL_SSL\n{settings}")).unwrap_err().to_string();
        assert!(error.contains(expected) && !error.to_lowercase().contains("hunter2"), "{error}");
    }
}

#[tokio::test]
async fn each_check_of_the_server_can_be_turned_off_alone() {
    let (pki, stranger) = (Pki::new(), Pki::new());
    for (setting, wrong_name, wrong_issuer) in [
        ("", false, false),
        ("ssl.endpoint.identification.algorithm=", true, false),
        ("ssl.endpoint.identification.algorithm=none", true, false),
        ("enable.ssl.certificate.verification=false", true, true),
    ] {
        let tls = load(&pki, &format!("security.protocol=SSL\nssl.ca.location=ca.pem\n{setting}"))
            .unwrap()
            .tls
            .unwrap();
        assert!(shake_hands(&tls, &pki.server(), "localhost").await);
        assert_eq!(shake_hands(&tls, &pki.server(), "other").await, wrong_name, "{setting}");
        assert_eq!(
            shake_hands(&tls, &stranger.server(), "localhost").await,
            wrong_issuer,
            "{setting}"
        );
    }
}

#[tokio::test]
async fn pem_works_from_files_and_written_into_the_values() {
    let pki = Pki::new();
    pki.write("both.pem", pki.text("key.pem") + &pki.text("cert.pem"));
    let [ca, chain, key] =
        ["ca.pem", "cert.pem", "key.pem"].map(|name| pki.text(name).trim().replace('\n', " \\\n"));
    assert!(!passes_mutual_tls(&pki, "ssl.ca.location=ca.pem").await);
    for settings in [
        "ssl.ca.location=ca.pem\nssl.certificate.location=cert.pem\nssl.key.location=key.pem",
        "ssl.truststore.location=ca.pem\nssl.keystore.location=both.pem",
        &format!(
            "ssl.truststore.certificates={ca}\nssl.keystore.certificate.chain={chain}\nssl.keystore.key={key}"
        ),
    ] {
        assert!(passes_mutual_tls(&pki, settings).await, "{settings}");
    }
}
