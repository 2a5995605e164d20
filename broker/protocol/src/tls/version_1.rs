//! Certificates of X.509 version 1, which `openssl x509 -req` makes and webpki refuses.

use rustls::crypto::WebPkiSupportedAlgorithms;
use rustls::pki_types::{CertificateDer, SubjectPublicKeyInfoDer, UnixTime};
use rustls::{CertificateError, Error};
use webpki::RawPublicKeyEntity;
use x509_parser::certificate::X509Certificate;
use x509_parser::x509::X509Version;

use super::x509;

/// The certificate, if it is of version 1.
pub(super) fn parse<'a>(certificate: &'a CertificateDer<'a>) -> Option<X509Certificate<'a>> {
    x509(certificate).filter(|it| it.version() == X509Version::V1)
}

/// Whether it may sign others. Version 1, which old roots use, can't say.
pub(super) fn is_authority(certificate: &X509Certificate<'_>) -> bool {
    certificate.version() == X509Version::V1 || certificate.is_ca()
}

/// Passes a leaf that is within its dates, and trusted itself or signed by a trusted authority.
pub(super) fn check_issuer(
    leaf: &X509Certificate<'_>,
    has_intermediates: bool,
    trusted: &[CertificateDer<'_>],
    algorithms: &WebPkiSupportedAlgorithms,
    now: UnixTime,
) -> Result<(), Error> {
    let (validity, now) = (leaf.validity(), i64::try_from(now.as_secs()).unwrap_or(i64::MAX));
    if now < validity.not_before.timestamp() {
        return Err(CertificateError::NotValidYet.into());
    } else if now > validity.not_after.timestamp() {
        return Err(CertificateError::Expired.into());
    }
    let vouches = |it: X509Certificate<'_>| {
        // A common name could escape the constraints.
        let is_free = is_authority(&it) && matches!(it.name_constraints(), Ok(None));
        it.as_raw() == leaf.as_raw()
            || is_free && it.subject() == leaf.issuer() && has_signed(&it, leaf, algorithms)
    };
    match trusted.iter().filter_map(|it| x509(it)).any(vouches) {
        true => Ok(()),
        false if has_intermediates => Err(Error::General(
            "the certificate is X.509 version 1, so the CA that signed it must itself be in the \
             trust store"
                .to_owned(),
        )),
        false => Err(CertificateError::UnknownIssuer.into()),
    }
}

fn has_signed(
    issuer: &X509Certificate<'_>,
    leaf: &X509Certificate<'_>,
    algorithms: &WebPkiSupportedAlgorithms,
) -> bool {
    let key = SubjectPublicKeyInfoDer::from(issuer.public_key().raw);
    let (signed, signature) = (leaf.tbs_certificate.as_ref(), &leaf.signature_value.data);
    RawPublicKeyEntity::try_from(&key).is_ok_and(|key| {
        algorithms.all.iter().any(|&it| key.verify_signature(it, signed, signature).is_ok())
    })
}
