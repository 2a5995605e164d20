//! TLS by rustls on ring, from PEM files that may be renewed while the program runs.

use std::path::Path;
use std::sync::Arc;
use std::time::Instant;
use std::{fmt, io};

use rustls::crypto::CryptoProvider;
use rustls::pki_types::ServerName;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use tokio::net::TcpStream;
use tokio_rustls::{TlsAcceptor, TlsConnector};

use crate::Stream;
use reload::Reloading;
use store::{Certificates, Identity};
pub(crate) use verify::Checks;
use verify::Verifier;

mod der;
mod jks;
mod pbe;
mod pkcs12;
mod reload;
pub(crate) mod store;
mod verify;

/// The first byte that a TLS client sends.
const HANDSHAKE_RECORD: u8 = 0x16;

/// Why certificates or keys can't be used.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct TlsError(String);

impl TlsError {
    fn new(reason: impl ToString) -> Self {
        Self(reason.to_string())
    }

    fn about(self, subject: impl fmt::Display) -> Self {
        Self(format!("{subject}: {}", self.0))
    }
}

/// A listener's certificate. Cheap to clone.
#[derive(Clone)]
pub struct ServerTls(Arc<Reloading<rustls::ServerConfig>>);

impl ServerTls {
    /// From a PEM chain and key. New connections use changed files within a second.
    pub fn from_files(certificate: &Path, key: &Path) -> Result<Self, TlsError> {
        let files = Reloading::open(vec![certificate.into(), key.into()], |pem| {
            let identity = Identity {
                chain: store::pem_certificates(&pem[0])?,
                key: store::pem_key(&pem[1], None)?,
            };
            Ok(rustls::ServerConfig::builder_with_provider(provider())
                .with_safe_default_protocol_versions()
                .map_err(TlsError::new)?
                .with_no_client_auth()
                .with_cert_resolver(presenting(identity)?))
        })?;
        Ok(Self(Arc::new(files)))
    }

    /// Shakes hands as the server. The caller bounds the wait.
    pub async fn accept(&self, socket: TcpStream) -> io::Result<Stream> {
        socket.set_nodelay(true)?;
        let acceptor = TlsAcceptor::from(self.0.get(Instant::now()));
        let stream = Box::pin(acceptor.accept(socket)).await?;
        Ok(Stream::Tls(Box::new(stream.into())))
    }

    /// Like [`accept`](Self::accept), but lets a client that starts in plaintext stay so.
    pub async fn accept_either(&self, socket: TcpStream) -> io::Result<Stream> {
        let mut first = [0];
        socket.peek(&mut first).await?;
        match first {
            [HANDSHAKE_RECORD] => self.accept(socket).await,
            _ => Stream::plain(socket),
        }
    }
}

/// Whom a client trusts, and its own certificate if it has one. Cheap to clone.
#[derive(Clone)]
pub struct ClientTls(ClientSource);

#[derive(Clone)]
enum ClientSource {
    Fixed(Arc<rustls::ClientConfig>),
    File(Arc<Reloading<rustls::ClientConfig>>),
}

impl ClientTls {
    /// Trusts the authorities in this PEM text.
    pub fn from_ca_pem(pem: &[u8]) -> Result<Self, TlsError> {
        trusting(pem).map(Self::fixed)
    }

    /// Trusts the authorities in a PEM file. New connections use a changed file within a second.
    pub fn from_ca_file(path: &Path) -> Result<Self, TlsError> {
        let file = Reloading::open(vec![path.into()], |pem| trusting(&pem[0]))?;
        Ok(Self(ClientSource::File(Arc::new(file))))
    }

    pub(crate) fn new(
        trusted: Certificates,
        checks: Checks,
        identity: Option<Identity>,
    ) -> Result<Self, TlsError> {
        client_config(trusted, checks, identity).map(Self::fixed)
    }

    fn fixed(config: rustls::ClientConfig) -> Self {
        Self(ClientSource::Fixed(Arc::new(config)))
    }

    /// Shakes hands with the server that was dialled as `host:port`. The caller bounds the wait.
    pub async fn connect(&self, address: &str, socket: TcpStream) -> io::Result<Stream> {
        socket.set_nodelay(true)?;
        let host = address.rsplit_once(':').map_or(address, |(host, _)| host);
        let name =
            ServerName::try_from(host.trim_matches(['[', ']']).to_owned()).map_err(|_| {
                io::Error::other(rustls::Error::General(format!("{host} is no valid host name")))
            })?;
        let config = match &self.0 {
            ClientSource::Fixed(config) => Arc::clone(config),
            ClientSource::File(file) => file.get(Instant::now()),
        };
        let stream = Box::pin(TlsConnector::from(config).connect(name, socket)).await?;
        Ok(Stream::Tls(Box::new(stream.into())))
    }
}

impl fmt::Debug for ServerTls {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ServerTls").finish_non_exhaustive()
    }
}

impl fmt::Debug for ClientTls {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ClientTls").finish_non_exhaustive()
    }
}

fn trusting(pem: &[u8]) -> Result<rustls::ClientConfig, TlsError> {
    client_config(store::pem_certificates(pem)?, Checks::IssuerAndName, None)
}

fn client_config(
    trusted: Certificates,
    checks: Checks,
    identity: Option<Identity>,
) -> Result<rustls::ClientConfig, TlsError> {
    let builder = rustls::ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .map_err(TlsError::new)?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(Verifier::new(trusted, checks)?));
    Ok(match identity {
        Some(identity) => builder.with_client_cert_resolver(presenting(identity)?),
        None => builder.with_no_client_auth(),
    })
}

#[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds without CMake")]
fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

/// A certificate that rustls can't parse (X.509 version 1) is presented all the same: the other
/// side may well accept it.
fn presenting(identity: Identity) -> Result<Arc<SingleCertAndKey>, TlsError> {
    let key = provider().key_provider.load_private_key(identity.key).map_err(|_| {
        TlsError::new("the key is not RSA of 2048 to 4096 bits, P-256, P-384 or Ed25519")
    })?;
    let certified = CertifiedKey::new(identity.chain, key);
    if certified.keys_match() == Err(rustls::InconsistentKeys::KeyMismatch.into()) {
        return Err(TlsError::new("the private key doesn't belong to the certificate"));
    }
    Ok(Arc::new(certified.into()))
}
