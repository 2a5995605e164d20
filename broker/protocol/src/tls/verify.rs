//! Checks a server's certificate as Kafka's Java client does, which is more lenient than browsers.

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls13_signature_with_raw_key};
use rustls::pki_types::{CertificateDer, ServerName, SubjectPublicKeyInfoDer, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};
use webpki::{EndEntityCert, RawPublicKeyEntity};

use super::explain::{unsupported_key, unsupported_link};
use super::{Certificates, TlsError, provider, version_1, x509};

const VERSION_1: &str = "the certificate is X.509 version 1: reissue it with a subjectAltName";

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
    pub(super) roots: RootCertStore,
    algorithms: WebPkiSupportedAlgorithms,
}

impl Verifier {
    pub(super) fn new(trusted: Certificates, checks: Checks) -> Result<Self, TlsError> {
        if checks != Checks::Nothing && !trusted.iter().any(|it| x509(it).is_some()) {
            return Err(TlsError::new("found no usable certificate to trust"));
        }
        // webpki lets any trust anchor sign, so a trusted server's certificate must not become one.
        let authorities =
            trusted.iter().filter(|it| x509(it).is_some_and(|it| version_1::is_authority(&it)));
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
        if let Some(leaf) = version_1::parse(leaf) {
            let Self { trusted, algorithms, .. } = self;
            return version_1::check_issuer(
                &leaf,
                !intermediates.is_empty(),
                trusted,
                algorithms,
                now,
            );
        }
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
        if let Some(why) = unsupported_key(&x509(leaf).ok_or(CertificateError::BadEncoding)?) {
            return Err(Error::General(why));
        }
        if self.checks != Checks::Nothing {
            self.check_issuer(leaf, intermediates, now).map_err(|error| {
                let chain = [leaf].into_iter().chain(intermediates);
                unsupported_link(chain, &self.trusted).map_or(error, Error::General)
            })?;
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
        tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

/// By the certificate's key alone, since rustls's own check takes no version 1.
pub(super) fn tls12_signature(
    message: &[u8],
    certificate: &CertificateDer<'_>,
    signature: &DigitallySignedStruct,
) -> Result<HandshakeSignatureValid, Error> {
    let (key, known) = (key_of(certificate)?, provider().signature_verification_algorithms.mapping);
    let key = RawPublicKeyEntity::try_from(&key).map_err(|_| CertificateError::BadEncoding)?;
    let mut algorithms = known.iter().filter(|it| it.0 == signature.scheme).flat_map(|it| it.1);
    match algorithms.any(|&it| key.verify_signature(it, message, signature.signature()).is_ok()) {
        true => Ok(HandshakeSignatureValid::assertion()),
        false => Err(CertificateError::BadSignature.into()),
    }
}

pub(super) fn tls13_signature(
    message: &[u8],
    certificate: &CertificateDer<'_>,
    signature: &DigitallySignedStruct,
) -> Result<HandshakeSignatureValid, Error> {
    let algorithms = provider().signature_verification_algorithms;
    verify_tls13_signature_with_raw_key(message, &key_of(certificate)?, signature, &algorithms)
}

fn key_of<'a>(certificate: &'a CertificateDer<'a>) -> Result<SubjectPublicKeyInfoDer<'a>, Error> {
    Ok(x509(certificate)
        .ok_or(CertificateError::BadEncoding)?
        .tbs_certificate
        .subject_pki
        .raw
        .into())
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
    let is_version_1 = version_1::parse(leaf).is_some();
    if (is_version_1 || common_name_counts && parse(leaf)?.valid_dns_names().next().is_none())
        && common_name_matches(leaf, name)
    {
        return Ok(());
    }
    if is_version_1 {
        let (expected, presented) = (name.to_owned(), Vec::new());
        return Err(CertificateError::NotValidForNameContext { expected, presented }.into());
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
