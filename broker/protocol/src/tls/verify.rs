//! Checks a server's certificate as Kafka's Java client does, which is more lenient than browsers.

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};
use webpki::EndEntityCert;
use x509_parser::x509::X509Version;

use super::{Certificates, TlsError, provider, x509};

const VERSION_1: &str =
    "the server's certificate is X.509 version 1: reissue it with a subjectAltName";

/// How much of a server's certificate is checked.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Checks {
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
        if checks != Checks::Nothing && !trusted.iter().any(|it| x509(it).is_some()) {
            return Err(TlsError::new("found no usable certificate to trust"));
        }
        // webpki lets any trust anchor sign, so a trusted server's certificate must not become one.
        // Version 1, which old roots use, can't say whether it is a CA.
        let authorities = trusted
            .iter()
            .filter(|it| x509(it).is_some_and(|it| it.version() == X509Version::V1 || it.is_ca()));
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
            || intermediates
                .iter()
                .any(|it| x509(it).is_none_or(|it| !matches!(it.name_constraints(), Ok(None))))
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
            // webpki checks name constraints only against alternative names, so a common name
            // could escape them.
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
    // The common name counts only in a certificate that lists no DNS name (RFC 2818).
    if common_name_counts
        && parse(leaf)?.valid_dns_names().next().is_none()
        && common_name_matches(leaf, name)
    {
        return Ok(());
    }
    verify_server_name(&ParsedCertificate::try_from(leaf)?, name)
}

/// The errors that a self-signed certificate causes, which usually claims to be a CA. webpki checks
/// the dates first, so neither error hides an expired certificate.
fn is_about_issuer(error: &Error) -> bool {
    match error {
        Error::InvalidCertificate(CertificateError::UnknownIssuer) => true,
        Error::InvalidCertificate(CertificateError::Other(other)) => {
            matches!(other.0.downcast_ref(), Some(webpki::Error::CaUsedAsEndEntity))
        }
        _ => false,
    }
}

fn common_name_matches(leaf: &CertificateDer<'_>, name: &ServerName<'_>) -> bool {
    let (ServerName::DnsName(host), Some(leaf)) = (name, x509(leaf)) else { return false };
    let host = host.as_ref();
    let common_name = leaf.subject().iter_common_name().last();
    let common_name = common_name.and_then(|name| str::from_utf8(name.as_slice()).ok());
    common_name.is_some_and(|name| match (name.strip_prefix("*."), host.split_once('.')) {
        (Some(domain), Some((_, parent))) => domain.eq_ignore_ascii_case(parent),
        _ => name.eq_ignore_ascii_case(host),
    })
}
