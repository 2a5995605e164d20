//! Reads certificates and private keys from PEM.

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use rustls::pki_types::PrivateKeyDer;

use super::{Certificates, TlsError};

/// A private key as PEM holds it.
pub enum Key {
    Plain(Vec<u8>),
    /// A PKCS #8 `EncryptedPrivateKeyInfo`.
    Encrypted(Vec<u8>),
}

impl Key {
    /// The first private key in `pem`.
    pub fn read(pem: &[u8]) -> Result<Self, TlsError> {
        let text = String::from_utf8_lossy(pem);
        let (label, body) = sections(&text)
            .find(|(label, _)| label.ends_with("PRIVATE KEY"))
            .ok_or_else(|| TlsError::new("found no PEM private key"))?;
        if body.contains("Proc-Type:") {
            return Err(TlsError::new(
                "its encryption is not supported: export it again with OpenSSL 3's or keytool's \
                 defaults",
            ));
        }
        let der = decode(body)?;
        Ok(if label == "ENCRYPTED PRIVATE KEY" { Self::Encrypted(der) } else { Self::Plain(der) })
    }

    /// Fails if the key is encrypted.
    pub fn into_plain(self) -> Result<PrivateKeyDer<'static>, TlsError> {
        match self {
            Self::Plain(der) => PrivateKeyDer::try_from(der)
                .map_err(|_| TlsError::new("the private key's format is unknown")),
            Self::Encrypted(_) => {
                Err(TlsError::new("the key is encrypted, and no password is set"))
            }
        }
    }
}

/// Every certificate in `pem`, of which there must be one at least.
pub fn certificates(pem: &[u8]) -> Result<Certificates, TlsError> {
    let text = String::from_utf8_lossy(pem);
    let found = sections(&text)
        .filter(|(label, _)| *label == "CERTIFICATE")
        .map(|(_, body)| decode(body).map(Into::into))
        .collect::<Result<Certificates, _>>()?;
    if found.is_empty() {
        return Err(TlsError::new("found no PEM certificate"));
    }
    Ok(found)
}

/// Each section's label and body. rustls's reader needs line breaks, which PEM loses when it is
/// written into a `.properties` value.
fn sections(text: &str) -> impl Iterator<Item = (&str, &str)> {
    text.split("-----BEGIN ").skip(1).filter_map(|section| section.split_once("-----"))
}

fn decode(body: &str) -> Result<Vec<u8>, TlsError> {
    body.split_once("-----END ")
        .and_then(|(base64, _)| BASE64.decode(base64.split_whitespace().collect::<String>()).ok())
        .ok_or_else(|| TlsError::new("a PEM section is cut short or damaged"))
}
