use std::fs;

use evenkeel_protocol::tls::{ClientTls, ServerTls};
use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair};
use tempfile::TempDir;
use tokio::net::{TcpListener, TcpStream};

/// A folder with `ca.pem`, and `cert.pem` and `key.pem` for `localhost`.
pub struct Pki(pub TempDir);

impl Pki {
    pub fn new() -> Self {
        let pki = Self(TempDir::new().unwrap());
        pki.issue("server", &["localhost"]);
        pki
    }

    /// Replaces all three files, under a new authority.
    pub fn issue(&self, common_name: &str, names: &[&str]) {
        let mut authority = CertificateParams::default();
        authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let authority_key = KeyPair::generate().unwrap();
        self.write("ca.pem", authority.self_signed(&authority_key).unwrap().pem());
        let names: Vec<_> = names.iter().map(|name| name.to_string()).collect();
        let mut leaf = CertificateParams::new(names).unwrap();
        leaf.distinguished_name.push(DnType::CommonName, common_name);
        let key = KeyPair::generate().unwrap();
        self.write(
            "cert.pem",
            leaf.signed_by(&key, &Issuer::new(authority, authority_key)).unwrap().pem(),
        );
        self.write("key.pem", key.serialize_pem());
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.0.path().join(name), contents).unwrap();
    }

    pub fn text(&self, name: &str) -> String {
        fs::read_to_string(self.0.path().join(name)).unwrap()
    }

    pub fn server(&self) -> ServerTls {
        ServerTls::from_files(
            &self.0.path().join("cert.pem"),
            &self.0.path().join("key.pem"),
            |_| Ok(()),
        )
        .unwrap()
    }

    pub fn client(&self) -> ClientTls {
        ClientTls::from_ca_file(&self.0.path().join("ca.pem")).unwrap()
    }
}

/// A listener on loopback, and its address by the name `localhost`.
pub async fn listen() -> (TcpListener, String) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = format!("localhost:{}", listener.local_addr().unwrap().port());
    (listener, address)
}

pub async fn socket_pair() -> (TcpStream, TcpStream) {
    let (listener, _) = listen().await;
    let dialled = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
    (dialled, listener.accept().await.unwrap().0)
}

/// Whether `client` accepts `server` under the name `host`.
pub async fn shake_hands(client: &ClientTls, server: &ServerTls, host: &str) -> bool {
    let (dialled, accepted) = socket_pair().await;
    let address = format!("{host}:9092");
    let (dialled, accepted) =
        tokio::join!(client.connect(&address, dialled), server.accept(accepted));
    dialled.is_ok() && accepted.is_ok()
}
