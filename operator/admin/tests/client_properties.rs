//! A `client.properties`, and the connections that it leads to.

#![allow(clippy::unwrap_used)]

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use evenkeel_admin::{ClientPropertiesError, Surroundings, read_client_properties};
use evenkeel_protocol::client::{ClientConfig, Connection, Login};
use evenkeel_protocol::scram::Algorithm;
use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair};
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;

/// Files by name: `ca.pem`, and `cert.pem` and `key.pem` for `localhost`.
struct Pki(BTreeMap<&'static str, String>);

impl Pki {
    fn new() -> Self {
        let mut ca = CertificateParams::default();
        ca.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let mut leaf = CertificateParams::new(["localhost".to_owned()]).unwrap();
        leaf.distinguished_name.push(DnType::CommonName, "server");
        let (ca_key, key) = (KeyPair::generate().unwrap(), KeyPair::generate().unwrap());
        Self(BTreeMap::from([
            ("ca.pem", ca.self_signed(&ca_key).unwrap().pem()),
            ("cert.pem", leaf.signed_by(&key, &Issuer::new(ca, ca_key)).unwrap().pem()),
            ("key.pem", key.serialize_pem()),
        ]))
    }

    #[allow(deprecated, reason = "ring is the only provider in this build")]
    fn server(&self, mutual: bool) -> ServerConfig {
        let certificate = |name| CertificateDer::from_pem_slice(self.0[name].as_bytes()).unwrap();
        let mut roots = rustls::RootCertStore::empty();
        roots.add(certificate("ca.pem")).unwrap();
        let clients = match mutual {
            true => WebPkiClientVerifier::builder(roots.into()).build().unwrap(),
            false => WebPkiClientVerifier::no_client_auth(),
        };
        let key = PrivateKeyDer::from_pem_slice(self.0["key.pem"].as_bytes()).unwrap();
        let builder = ServerConfig::builder().with_client_cert_verifier(clients);
        builder.with_single_cert(vec![certificate("cert.pem")], key).unwrap()
    }
}

fn load(pki: &Pki, text: &str) -> Result<ClientConfig, ClientPropertiesError> {
    let (files, missing) =
        (pki.0.clone(), || io::Error::new(io::ErrorKind::NotFound, "No such file"));
    let read = move |name: &str| Ok(files.get(name).ok_or_else(missing)?.clone().into());
    read_client_properties(text, &Surroundings::of_files(read))
}

/// Whether a client with these settings completes a handshake with `server`, dialled as `host`.
async fn connects(pki: &Pki, settings: &str, server: ServerConfig, host: &str) -> bool {
    let config = load(pki, &format!("security.protocol=SSL\n{settings}")).unwrap();
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = format!("{host}:{}", listener.local_addr().unwrap().port());
    let accepting =
        async { TlsAcceptor::from(Arc::new(server)).accept(listener.accept().await?.0).await };
    let (dialled, accepted) = tokio::join!(Connection::connect_raw(&address, &config), accepting);
    dialled.is_ok() && accepted.is_ok()
}

#[test]
fn a_login_is_read_in_javas_names_and_librdkafkas() {
    let java = r#"
        bootstrap.servers=kafka:9092
        security.protocol=SASL_PLAINTEXT
        sasl.mechanism=SCRAM-SHA-512
        sasl.jaas.config=org.apache.kafka.common.security.scram.ScramLoginModule required \
            /* the shop's **/ username = 'ann' \
            password="a;b=\\"c\\\\ \\101"; // ann's
    "#;
    let librdkafka = "security.protocol=sasl_plaintext \nsasl.mechanisms=SCRAM-SHA-512\nsasl.username=ann\nsasl.password=a;b=\"c\\\\ A";
    for text in [java, librdkafka] {
        let config = load(&Pki::new(), text).unwrap();
        let Some(Login::Scram { algorithm: Algorithm::Sha512, user, password }) = &config.sasl
        else {
            panic!("{config:?}");
        };
        assert!(user == "ann" && password.expose() == r#"a;b="c\ A"# && config.tls.is_none());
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
        ("sasl.mechanism=OAUTHBEARER".into(), "needs sasl.oauthbearer.token.endpoint.url"),
        ("sasl.mechanism=PLAIN \\\nsasl.password=hunter2".into(), "not supported"),
        ("sasl.mechanism=PLAIN".into(), "needs sasl.jaas.config"),
        ("security.protocol=TLS".into(), "expected PLAINTEXT"),
        (format!("{jaas} password=\"hunter2"), "never closed"),
        (format!("{jaas} \\ \n  password=\"hunter2\";"), "must end with a backslash"),
        (format!("{jaas} username=a\n  password=\"hunter2\";"), "must end with a backslash"),
        ("security.protocol=\"SSL\"".into(), "no quotes"),
        (format!("{jaas} password=hunter2;"), "username is missing"),
        (format!("{jaas} username=a password=hunter2 tokenauth=true;"), "delegation tokens"),
        (format!("{jaas} username=a password=\"${{env:P}}\";\nconfig.providers=env"), "providers"),
        (format!("{plain}\nssl.truststore.location=gone.jks"), "gone.jks: No such file"),
        (format!("{plain}\nssl.ca.location=C:\\keys\\ca.pem"), "each backslash twice"),
        (format!("{plain}\nsasl.client.callback.handler.class=com.example.Vault"), "a Java class"),
        (format!("{jaas} /* password=hunter2"), "a comment is never closed"),
        (
            "sasl.mechanism=OAUTHBEARER\nsasl.jaas.config=OAuthBearerLoginModule required oauth.access.token=hunter2;".into(),
            "put the token in a file",
        ),
        (format!("{plain}\nssl.crl.location=crl.pem"), "revocation lists"),
        (format!("{plain}\nssl.ca.location=key.pem"), "no PEM certificate"),
        (format!("{plain}\nssl.certificate.location=cert.pem"), "private key is not set"),
        (
            format!(
                "{plain}\nssl.ca.location=ca.pem\nssl.certificate.location=ca.pem\nssl.key.location=key.pem"
            ),
            "ssl.key.location: the private key doesn't belong",
        ),
    ] {
        let error =
            load(&pki, &format!("security.protocol=SASL_SSL\n{settings}")).unwrap_err().to_string();
        assert!(error.contains(expected) && !error.to_lowercase().contains("hunter2"), "{error}");
    }
}

#[test]
fn a_file_that_means_more_than_plaintext_is_never_read_as_that() {
    let pki = Pki::new();
    for (text, expected) in [
        ("sasl.password=hunter2", "security.protocol is unset"),
        ("security.protocl=SSL", "did you mean security.protocol?"),
        ("spring.kafka.properties.security.protocol=SSL", "with security.protocol="),
        ("KAFKA_SASL_PASSWORD: hunter2", "with sasl.password="),
        ("export KAFKA_SECURITY_PROTOCOL=SSL", "with security.protocol="),
        ("-X sasl.password=hunter2", "with sasl.password="),
        ("KafkaClient {\n a.PlainLoginModule required\n password=hunter2;\n};", "a JAAS file"),
        (&pki.0["key.pem"], "a PEM file"),
    ] {
        let error = load(&pki, text).unwrap_err().to_string();
        assert!(error.contains(expected) && !error.contains("hunter2"), "{error}");
    }
    for text in ["", "security.protocol=", "producer.security.protocol=PLAINTEXT\nacks=all"] {
        assert!(load(&pki, text).unwrap().tls.is_none());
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
        let settings = format!("ssl.ca.location=ca.pem\n{setting}");
        let accepts = |server: &Pki, host| connects(&pki, &settings, server.server(false), host);
        assert!(accepts(&pki, "localhost").await);
        assert_eq!(accepts(&pki, "127.0.0.1").await, wrong_name, "{setting}");
        assert_eq!(accepts(&stranger, "localhost").await, wrong_issuer, "{setting}");
    }
}

#[tokio::test]
async fn pem_works_from_files_and_written_into_the_values() {
    let mut pki = Pki::new();
    pki.0.insert("both.pem", format!("{}{}", pki.0["key.pem"], pki.0["cert.pem"]));
    let [ca, chain, key] =
        ["ca.pem", "cert.pem", "key.pem"].map(|name| pki.0[name].trim().replace('\n', " \\\n"));
    assert!(!connects(&pki, "ssl.ca.location=ca.pem", pki.server(true), "localhost").await);
    for settings in [
        "ssl.ca.location=ca.pem\nssl.certificate.location=cert.pem\nssl.key.location=key.pem",
        "ssl.truststore.location=ca.pem\nssl.keystore.location=both.pem",
        &format!(
            "ssl.truststore.certificates={ca}\nssl.keystore.certificate.chain={chain}\nssl.keystore.key={key}"
        ),
    ] {
        assert!(connects(&pki, settings, pki.server(true), "localhost").await, "{settings}");
    }
}
