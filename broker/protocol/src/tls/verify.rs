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
use super::x509::Fields;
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
        if checks != Checks::Nothing && !trusted.iter().any(|it| Fields::of(it).is_some()) {
            return Err(TlsError::new("found no usable certificate to trust"));
        }
        // webpki would let any trusted certificate sign others, a single server's too.
        let authorities =
            trusted.iter().filter(|it| Fields::of(it).is_some_and(|it| it.is_authority()));
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(authorities.cloned());
        let algorithms = provider().signature_verification_algorithms;
        Ok(Self { checks, trusted, roots, algorithms })
    }

    pub(super) fn check_issuer(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<(), Error> {
        let issued = verify_server_cert_signed_by_trust_anchor(
            &ParsedCertificate::try_from(leaf)?,
            &self.roots,
            intermediates,
            now,
            self.algorithms.all,
        );
        // A certificate that is itself in the trust store needs no issuer.
        issued.or_else(|error| {
            if is_about_issuer(&error) && self.trusted.contains(leaf) { Ok(()) } else { Err(error) }
        })
    }

    fn constrains_names(&self, intermediates: &[CertificateDer<'_>]) -> bool {
        self.roots.roots.iter().any(|root| root.name_constraints.is_some())
            || intermediates.iter().any(|it| Fields::of(it).is_none_or(|it| it.constrains_names()))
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
        parse(leaf)?;
        if self.checks != Checks::Nothing {
            self.check_issuer(leaf, intermediates, now)?;
        }
        if self.checks == Checks::IssuerAndName {
            // webpki holds only the alternative names against an authority's constraints.
            check_name(leaf, name, !self.constrains_names(intermediates))?;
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

pub(super) fn parse<'a>(leaf: &'a CertificateDer<'a>) -> Result<EndEntityCert<'a>, Error> {
    EndEntityCert::try_from(leaf).map_err(|error| match error {
        webpki::Error::UnsupportedCertVersion => Error::General(VERSION_1.to_owned()),
        _ => CertificateError::BadEncoding.into(),
    })
}

pub(super) fn check_name(
    leaf: &CertificateDer<'_>,
    name: &ServerName<'_>,
    common_name_counts: bool,
) -> Result<(), Error> {
    if common_name_counts && common_name_matches(&parse(leaf)?, name) {
        return Ok(());
    }
    verify_server_name(&ParsedCertificate::try_from(leaf)?, name)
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
