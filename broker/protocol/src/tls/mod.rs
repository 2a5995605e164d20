//! TLS by rustls on ring, from PEM files that may be renewed while the program runs.

use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};
use std::time::Instant;
use std::{fmt, io};

use evenkeel_host::Socket;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::{CertificateDer, ServerName};
use tokio_rustls::{TlsAcceptor, TlsConnector};
use x509_parser::certificate::X509Certificate;

use crate::Stream;
pub use chain::Chain;
pub use check::{check_authorities, check_certificate};
pub use clients::ClientCertificate;
use clients::ClientVerifier;
use explain::{explain, explain_clients_alert, explain_hanging_up};
pub use identity::Identity;
use identity::OwnCertificates;
use reload::Reloading;
pub use verify::Checks;
use verify::Verifier;

mod chain;
mod check;
mod clients;
mod ecdsa;
mod explain;
mod identity;
pub mod pem;
mod reload;
mod verify;
mod version_1;

/// Certificates in DER.
pub type Certificates = Vec<CertificateDer<'static>>;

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
pub struct ServerTls(Arc<Reloading<Presented>>);

struct Presented {
    config: Arc<rustls::ServerConfig>,
    chain: Chain,
}

impl ServerTls {
    /// From a PEM chain and key. New connections use changed files within a second.
    ///
    /// A chain that fails `check` is an error now, and later leaves the previous one in use.
    pub fn from_files(
        certificate: &Path,
        key: &Path,
        check: impl Fn(&Chain) -> Result<(), TlsError> + Send + Sync + 'static,
    ) -> Result<Self, TlsError> {
        Self::open(vec![certificate.into(), key.into()], check)
    }

    /// The same, and it takes clients' certificates from the authorities in a third file.
    pub fn asking_clients(
        certificate: &Path,
        key: &Path,
        authorities: &Path,
        check: impl Fn(&Chain) -> Result<(), TlsError> + Send + Sync + 'static,
    ) -> Result<Self, TlsError> {
        // Alone first, so that its fault is not laid on the other two.
        check_authorities(&reload::read(authorities)?, true)
            .map_err(|error| error.about(authorities.display()))?;
        Self::open(vec![certificate.into(), key.into(), authorities.into()], check)
    }

    fn open(
        paths: Vec<PathBuf>,
        check: impl Fn(&Chain) -> Result<(), TlsError> + Send + Sync + 'static,
    ) -> Result<Self, TlsError> {
        let files = Reloading::open(paths, move |pem| {
            let identity = Identity::from_pem(&pem[0], &pem[1])?;
            let chain = Chain::new(&identity.chain)?;
            let builder = rustls::ServerConfig::builder_with_provider(provider())
                .with_safe_default_protocol_versions()
                .map_err(TlsError::new)?;
            let builder = match pem.get(2) {
                Some(authorities) => builder.with_client_cert_verifier(Arc::new(
                    ClientVerifier::new(pem::certificates(authorities)?)?,
                )),
                None => builder.with_no_client_auth(),
            };
            let config = builder.with_cert_resolver(identity.resolver()?);
            check(&chain)?;
            Ok(Presented { config: Arc::new(config), chain })
        })?;
        Ok(Self(Arc::new(files)))
    }

    /// The chain that a new connection would be shown.
    pub fn chain(&self) -> Chain {
        self.0.get(Instant::now()).chain.clone()
    }

    /// Shakes hands as the server. The caller bounds the wait.
    pub async fn accept(&self, socket: impl Into<Socket>) -> io::Result<Stream> {
        let socket = socket.into();
        socket.set_nodelay()?;
        let acceptor = TlsAcceptor::from(Arc::clone(&self.0.get(Instant::now()).config));
        let stream = Box::pin(acceptor.accept(socket)).await.map_err(explain_clients_alert)?;
        Ok(Stream::Tls(Box::new(stream.into())))
    }
}

/// Waits for an accepted socket's first byte, leaves it unread, and says whether it is TLS.
pub async fn begins_handshake(socket: &mut Socket) -> io::Result<bool> {
    Ok(socket.peek().await? == HANDSHAKE_RECORD)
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

    /// Trusts these certificates, and presents one of `identities` to a server that asks.
    pub fn new(
        trusted: Certificates,
        checks: Checks,
        identities: impl IntoIterator<Item = Identity>,
    ) -> Result<Self, TlsError> {
        client_config(trusted, checks, identities).map(Self::fixed)
    }

    fn fixed(config: rustls::ClientConfig) -> Self {
        Self(ClientSource::Fixed(Arc::new(config)))
    }

    /// Shakes hands with the server that was dialled as `host:port`. The caller bounds the wait.
    pub async fn connect(&self, address: &str, socket: impl Into<Socket>) -> io::Result<Stream> {
        let socket = socket.into();
        socket.set_nodelay()?;
        let host = address.rsplit_once(':').map_or(address, |(host, _)| host);
        let name =
            ServerName::try_from(host.trim_matches(['[', ']']).to_owned()).map_err(|_| {
                io::Error::other(rustls::Error::General(format!("{host} is no valid host name")))
            })?;
        let connecting = Box::pin(TlsConnector::from(self.config()).connect(name, socket));
        let stream = connecting.await.map_err(explain_hanging_up)?;
        Ok(Stream::Tls(Box::new(stream.into())))
    }

    /// What a new connection uses.
    pub fn config(&self) -> Arc<rustls::ClientConfig> {
        match &self.0 {
            ClientSource::Fixed(config) => Arc::clone(config),
            ClientSource::File(file) => file.get(Instant::now()),
        }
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

fn trusting(authorities: &[u8]) -> Result<rustls::ClientConfig, TlsError> {
    client_config(pem::certificates(authorities)?, Checks::IssuerAndName, None)
}

fn client_config(
    trusted: Certificates,
    checks: Checks,
    identities: impl IntoIterator<Item = Identity>,
) -> Result<rustls::ClientConfig, TlsError> {
    let builder = rustls::ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .map_err(TlsError::new)?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(Verifier::new(trusted, checks)?));
    Ok(builder.with_client_cert_resolver(Arc::new(OwnCertificates::new(identities)?)))
}

/// Unlike webpki, this reads version 1, and shows every field.
fn x509(certificate: &[u8]) -> Option<X509Certificate<'_>> {
    x509_parser::parse_x509_certificate(certificate).ok().map(|(_, parsed)| parsed)
}

#[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds without CMake")]
fn provider() -> Arc<CryptoProvider> {
    static PROVIDER: LazyLock<Arc<CryptoProvider>> = LazyLock::new(|| {
        let mut provider = rustls::crypto::ring::default_provider();
        let algorithms = &mut provider.signature_verification_algorithms;
        *algorithms = ecdsa::with_more(*algorithms);
        Arc::new(provider)
    });
    Arc::clone(&PROVIDER)
}

/// The sentence for an error of TLS that is `error` or among its causes.
pub fn cause_of(error: &(dyn std::error::Error + 'static)) -> Option<TlsError> {
    match (error.downcast_ref::<rustls::Error>(), error.downcast_ref::<io::Error>()) {
        (Some(error), _) => Some(explain(error.clone())),
        // Its `source` would skip the error that it wraps.
        (_, Some(error)) => cause_of(error.get_ref()?),
        _ => cause_of(error.source()?),
    }
}
