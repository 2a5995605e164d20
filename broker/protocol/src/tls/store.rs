//! Certificates and keys from PEM, PKCS #12 or JKS, told apart by their contents.

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

use super::{TlsError, jks, pbe, pkcs12};

pub(crate) type Certificates = Vec<CertificateDer<'static>>;

/// A certificate chain, leaf first, and the leaf's key.
pub(crate) struct Identity {
    pub(crate) chain: Certificates,
    pub(crate) key: PrivateKeyDer<'static>,
}

enum Format {
    Pem,
    Pkcs12,
    Jks,
}

fn format_of(store: &[u8]) -> Result<Format, TlsError> {
    match store {
        [0xfe, 0xed, 0xfe, 0xed, ..] => Ok(Format::Jks),
        [0xce, 0xce, 0xce, 0xce, ..] => Err(TlsError::new(
            "JCEKS is not supported: convert it with keytool -importkeystore -deststoretype PKCS12",
        )),
        [0x30, 0x80..=0x84, ..] => Ok(Format::Pkcs12),
        _ if String::from_utf8_lossy(store).contains("-----BEGIN ") => Ok(Format::Pem),
        _ => Err(TlsError::new("not a PEM, PKCS12 or JKS file")),
    }
}

/// The certificates in a trust store.
pub(crate) fn trusted(store: &[u8], password: Option<&str>) -> Result<Certificates, TlsError> {
    let found: Certificates = match format_of(store)? {
        Format::Pem => pem_certificates(store)?,
        Format::Jks => jks::read(store, password)?.trusted,
        Format::Pkcs12 => pkcs12::read(store, password.unwrap_or(""))?.trusted(),
    };
    if found.is_empty() {
        return Err(TlsError::new("it holds no trusted certificate"));
    }
    Ok(found)
}

/// The first key in a key store, if it holds any. `key_password` defaults to the store's.
pub(crate) fn identity(
    store: &[u8],
    password: Option<&str>,
    key_password: Option<&str>,
) -> Result<Option<Identity>, TlsError> {
    let key_password = key_password.or(password);
    Ok(match format_of(store)? {
        Format::Pem => {
            Some(Identity { chain: pem_certificates(store)?, key: pem_key(store, key_password)? })
        }
        Format::Jks => {
            let entry = jks::read(store, password)?.keys.into_iter().next();
            entry.map(|entry| entry.unlock(key_password.unwrap_or(""))).transpose()?
        }
        Format::Pkcs12 => pkcs12::read(store, password.or(key_password).unwrap_or(""))?
            .identity(key_password.unwrap_or(""))?,
    })
}

pub(crate) fn pem_certificates(pem: &[u8]) -> Result<Certificates, TlsError> {
    let text = String::from_utf8_lossy(pem);
    let found = pem_sections(&text)
        .filter(|(label, _)| *label == "CERTIFICATE")
        .map(|(_, body)| pem_body(body).map(CertificateDer::from))
        .collect::<Result<Certificates, _>>()?;
    if found.is_empty() {
        return Err(TlsError::new("found no PEM certificate"));
    }
    Ok(found)
}

pub(crate) fn pem_key(
    pem: &[u8],
    password: Option<&str>,
) -> Result<PrivateKeyDer<'static>, TlsError> {
    let text = String::from_utf8_lossy(pem);
    let (label, body) = pem_sections(&text)
        .find(|(label, _)| label.ends_with("PRIVATE KEY"))
        .ok_or_else(|| TlsError::new("found no PEM private key"))?;
    if body.contains("Proc-Type:") {
        return Err(pbe::unsupported());
    }
    let mut der = pem_body(body)?;
    if label == "ENCRYPTED PRIVATE KEY" {
        let password = password
            .ok_or_else(|| TlsError::new("the key is encrypted, and no password is set"))?;
        der = pkcs12::decrypt_key(&der, password)?;
    }
    PrivateKeyDer::try_from(der).map_err(|_| TlsError::new("the private key's format is unknown"))
}

/// Labels and bodies. Unlike rustls's reader this needs no line breaks, which PEM loses when it
/// is written into a `.properties` value.
fn pem_sections(text: &str) -> impl Iterator<Item = (&str, &str)> {
    text.split("-----BEGIN ").skip(1).filter_map(|section| section.split_once("-----"))
}

fn pem_body(body: &str) -> Result<Vec<u8>, TlsError> {
    body.split_once("-----END ")
        .and_then(|(base64, _)| BASE64.decode(base64.split_whitespace().collect::<String>()).ok())
        .ok_or_else(|| TlsError::new("a PEM section is cut short or damaged"))
}
