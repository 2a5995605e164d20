//! Checks a server's certificate as Kafka's Java client does, which is more lenient than browsers.

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};
use webpki::EndEntityCert;

use super::der::{Der, SET};
use super::store::Certificates;
use super::{TlsError, provider};

const VERSION_1: &str =
    "the server's certificate is X.509 version 1: reissue it with a subjectAltName";
const COMMON_NAME: &[u8] = b"\x55\x04\x03";

/// How much of a server's certificate is checked.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Checks {
    IssuerAndName,
    Issuer,
    Nothing,
}

#[derive(Debug)]
pub(super) struct Verifier {
    checks: Checks,
    trusted: Certificates,
    roots: RootCertStore,
    algorithms: WebPkiSupportedAlgorithms,
}

impl Verifier {
    pub(super) fn new(trusted: Certificates, checks: Checks) -> Result<Self, TlsError> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(trusted.iter().cloned());
        if roots.is_empty() && checks != Checks::Nothing {
            return Err(TlsError::new("found no usable certificate to trust"));
        }
        let algorithms = provider().signature_verification_algorithms;
        Ok(Self { checks, trusted, roots, algorithms })
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let fields = EndEntityCert::try_from(leaf).map_err(|error| match error {
            webpki::Error::UnsupportedCertVersion => Error::General(VERSION_1.to_owned()),
            _ => CertificateError::BadEncoding.into(),
        })?;
        let parsed = ParsedCertificate::try_from(leaf)?;
        if self.checks != Checks::Nothing {
            let issued = verify_server_cert_signed_by_trust_anchor(
                &parsed,
                &self.roots,
                intermediates,
                now,
                self.algorithms.all,
            );
            // A certificate that is itself in the trust store needs no issuer.
            issued.or_else(|error| {
                if is_about_issuer(&error) && self.trusted.contains(leaf) {
                    Ok(())
                } else {
                    Err(error)
                }
            })?;
        }
        if self.checks == Checks::IssuerAndName && !common_name_matches(&fields, name) {
            verify_server_name(&parsed, name)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

/// Self-signed certificates usually claim to be authorities. Dates are checked before either.
fn is_about_issuer(error: &Error) -> bool {
    match error {
        Error::InvalidCertificate(CertificateError::UnknownIssuer) => true,
        Error::InvalidCertificate(CertificateError::Other(other)) => {
            matches!(other.0.downcast_ref(), Some(webpki::Error::CaUsedAsEndEntity))
        }
        _ => false,
    }
}

/// The common name counts only in a certificate that lists no DNS name (RFC 2818).
fn common_name_matches(certificate: &EndEntityCert<'_>, name: &ServerName<'_>) -> bool {
    let (ServerName::DnsName(host), None) = (name, certificate.valid_dns_names().next()) else {
        return false;
    };
    let host = host.as_ref();
    let mut subject = Der(certificate.subject());
    let common_name = std::iter::from_fn(|| subject.enter(SET)?.identified())
        .filter(|(oid, _)| *oid == COMMON_NAME)
        .last()
        .and_then(|(_, mut value)| str::from_utf8(value.any()?).ok());
    common_name.is_some_and(|name| match (name.strip_prefix("*."), host.split_once('.')) {
        (Some(domain), Some((_, parent))) => domain.eq_ignore_ascii_case(parent),
        _ => name.eq_ignore_ascii_case(host),
    })
}
