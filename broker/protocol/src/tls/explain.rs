//! Why a certificate or a handshake is refused, in one sentence.

use std::io;

use rustls::pki_types::CertificateDer;
use rustls::{AlertDescription, CertificateError, Error};
use x509_parser::certificate::X509Certificate;
use x509_parser::der_parser::Oid;
use x509_parser::objects::{oid_registry, oid2sn};
use x509_parser::public_key::PublicKey;

use super::{TlsError, x509};

const KEYS: &str = "RSA of 2048 bits or more, P-256, P-384, P-521 or Ed25519";

const RSA: &str = "1.2.840.113549.1.1.1";
const ELLIPTIC: &str = "1.2.840.10045.2.1";
const ED25519: &str = "1.3.101.112";
const ECDSA_SHA1: &str = "1.2.840.10045.4.1";
const CURVES: [&str; 3] = ["1.2.840.10045.3.1.7", "1.3.132.0.34", "1.3.132.0.35"];
/// RSASSA-PSS; RSA, and then ECDSA, with SHA-256, SHA-384 and SHA-512; Ed25519.
const SIGNATURES: &str = "1.2.840.113549.1.1.10 1.2.840.113549.1.1.11 1.2.840.113549.1.1.12 \
    1.2.840.113549.1.1.13 1.2.840.10045.4.3.2 1.2.840.10045.4.3.3 1.2.840.10045.4.3.4 1.3.101.112";

/// rustls's own messages list identifiers by the dozen, or include the current time.
pub(super) fn explain(error: Error) -> TlsError {
    use AlertDescription as Alert;
    TlsError::new(match error {
        Error::InvalidCertificate(fault) => of_certificate(fault),
        Error::General(reason) => reason,
        Error::AlertReceived(Alert::HandshakeFailure) => format!(
            "it needs a client certificate, or shares no cipher or kind of key with this client, \
             which takes {KEYS} (and P-521 only in TLS 1.3)"
        ),
        Error::AlertReceived(Alert::ProtocolVersion) => "it speaks neither TLS 1.2 nor 1.3".into(),
        Error::AlertReceived(Alert::CertificateRequired) => "it needs a client certificate".into(),
        Error::AlertReceived(
            Alert::BadCertificate | Alert::UnknownCA | Alert::CertificateUnknown,
        ) => "it needs a client certificate that is in date, and from a CA that it trusts".into(),
        other => other.to_string(),
    })
}

/// Kafka sends no alert when it finds that it can't sign with its key. Trying again may still help.
pub(super) fn explain_hanging_up(error: io::Error) -> io::Error {
    if error.kind() != io::ErrorKind::UnexpectedEof {
        return error;
    }
    let why = format!(
        "it hung up in the TLS handshake: it is stopping, speaks no TLS, or has a key that is not {KEYS}"
    );
    io::Error::new(error.kind(), why)
}

/// [`explain`] reads an alert as a server's. From a client, the same ones mean something else.
pub(super) fn explain_clients_alert(error: io::Error) -> io::Error {
    use AlertDescription as Alert;
    let Some(Error::AlertReceived(alert)) = error.get_ref().and_then(|it| it.downcast_ref()) else {
        return error;
    };
    let why = match alert {
        Alert::BadCertificate | Alert::UnknownCA | Alert::CertificateUnknown => {
            "the other side doesn't trust this broker's certificate, or its names".to_owned()
        }
        _ => format!("the other side gave up, with the alert {alert:?}"),
    };
    io::Error::new(error.kind(), Error::General(why))
}

fn of_certificate(fault: CertificateError) -> String {
    use CertificateError::*;
    match fault {
        BadEncoding => "the certificate is damaged".to_owned(),
        Expired | ExpiredContext { .. } => "the certificate has expired".to_owned(),
        NotValidYet | NotValidYetContext { .. } => "the certificate is not valid yet".to_owned(),
        UnknownIssuer | BadSignature => "none of the CAs has signed the certificate".to_owned(),
        NotValidForNameContext { expected, .. } => {
            format!("the certificate does not cover {}", expected.to_str())
        }
        UnsupportedSignatureAlgorithmContext { .. }
        | UnsupportedSignatureAlgorithmForPublicKeyContext { .. } => {
            "the certificate's signature has parameters that are not supported, such as an unusual \
             length of salt in RSASSA-PSS"
                .to_owned()
        }
        InvalidPurpose | InvalidPurposeContext { .. } => {
            "the certificate's extended key usage must list serverAuth for a server, and clientAuth \
             for a client"
                .to_owned()
        }
        Other(other) => match other.0.downcast_ref() {
            Some(webpki::Error::CaUsedAsEndEntity) => {
                "the certificate is marked as a CA's, and is not itself in the trust store".to_owned()
            }
            Some(webpki::Error::UnsupportedCriticalExtension) => {
                "a certificate has a critical extension that is not supported, such as policies".to_owned()
            }
            _ => format!("the certificate is refused: {other}"),
        },
        other => other.to_string(),
    }
}

/// What is wrong with the kind of key that a certificate has, if anything.
pub(super) fn unsupported_key(certificate: &X509Certificate<'_>) -> Option<String> {
    let (key, algorithm) = (certificate.public_key(), &certificate.public_key().algorithm);
    let curve = algorithm.parameters.as_ref().and_then(|it| it.as_oid().ok());
    let kind = match (algorithm.algorithm.to_id_string().as_str(), key.parsed(), curve) {
        (ED25519, ..) => return None,
        (RSA, Ok(PublicKey::RSA(rsa)), _) if (2048..=8192).contains(&rsa.key_size()) => {
            return None;
        }
        (RSA, Ok(PublicKey::RSA(rsa)), _) => format!("RSA of {} bits", rsa.key_size()),
        (ELLIPTIC, _, Some(curve)) if CURVES.contains(&&*curve.to_id_string()) => return None,
        (ELLIPTIC, _, Some(curve)) => format!("on the curve {}", name_of(&curve)),
        _ => name_of(&algorithm.algorithm),
    };
    Some(format!("the key of {} is {kind}, and must be {KEYS}", subject_of(certificate)))
}

/// The first signature or key in `chain`, or among its issuers, that can't be checked.
pub(super) fn unsupported_link<'a>(
    chain: impl Iterator<Item = &'a CertificateDer<'a>>,
    trusted: &[CertificateDer<'_>],
) -> Option<String> {
    chain.filter_map(|it| x509(it)).find_map(|issued| {
        let mut issuers = trusted.iter().filter_map(|it| x509(it));
        let issuer = issuers.find(|it| it.subject() == issued.issuer());
        let signature = &issued.signature_algorithm.algorithm;
        let is_known = SIGNATURES.split_whitespace().any(|it| it == signature.to_id_string());
        let weak = (!is_known && issued.subject() != issued.issuer()).then(|| {
            let (subject, name) = (subject_of(&issued), name_of(signature));
            format!(
                "{subject} is signed with {name}; have it signed with SHA-256, SHA-384 or SHA-512"
            )
        });
        unsupported_key(&issued).or_else(|| unsupported_key(&issuer?)).or(weak)
    })
}

fn subject_of(certificate: &X509Certificate<'_>) -> String {
    format!("the certificate {:?}", format!("{:.80}", certificate.subject().to_string()))
}

fn name_of(oid: &Oid<'_>) -> String {
    match (oid2sn(oid, oid_registry()), oid.to_id_string()) {
        (Ok(name), _) => name.to_owned(),
        (_, number) if number == ECDSA_SHA1 => "ecdsa-with-SHA1".to_owned(),
        (_, number) => format!("{number:.40}"),
    }
}
