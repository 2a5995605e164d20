//! Checks the certificates that clients log in with.

use std::sync::Arc;

use rustls::client::danger::HandshakeSignatureValid;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::WebPkiClientVerifier;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{DigitallySignedStruct, DistinguishedName, Error, SignatureScheme};

use super::verify::{self, Checks, Verifier};
use super::{Certificates, TlsError, provider, version_1, x509};

/// What a client's certificate, which a CA has vouched for, says of it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ClientCertificate {
    /// `None` unless its subject has exactly one.
    pub common_name: Option<String>,
    /// When it expires, in Unix time.
    pub expiry_ms: i64,
}

impl ClientCertificate {
    pub(crate) fn read(leaf: &CertificateDer<'_>) -> Option<Self> {
        let leaf = x509(leaf)?;
        let names = Vec::from_iter(leaf.subject().iter_common_name());
        let name = names.first().filter(|_| names.len() == 1).and_then(|it| it.as_str().ok());
        let expiry_ms = leaf.validity().not_after.timestamp().saturating_mul(1000);
        Some(Self { common_name: name.map(str::to_owned), expiry_ms })
    }
}

/// Asks for a certificate, and lets a client without one go on to SASL.
#[derive(Debug)]
pub(super) struct ClientVerifier {
    authorities: Verifier,
    webpki: Arc<dyn ClientCertVerifier>,
}

impl ClientVerifier {
    pub(super) fn new(trusted: Certificates) -> Result<Self, TlsError> {
        let authorities = Verifier::new(trusted, Checks::Issuer)?;
        let roots = Arc::new(authorities.roots.clone());
        let webpki = WebPkiClientVerifier::builder_with_provider(roots, provider()).build();
        let webpki = webpki.map_err(|_| TlsError::new("none of its certificates is a CA's"))?;
        Ok(Self { authorities, webpki })
    }
}

impl ClientCertVerifier for ClientVerifier {
    fn client_auth_mandatory(&self) -> bool {
        false
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        self.webpki.root_hint_subjects()
    }

    fn verify_client_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        if version_1::parse(leaf).is_none() {
            return self.webpki.verify_client_cert(leaf, intermediates, now);
        }
        let issued = self.authorities.check_issuer(leaf, intermediates, now);
        issued.map(|()| ClientCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify::tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify::tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.webpki.supported_verify_schemes()
    }
}
