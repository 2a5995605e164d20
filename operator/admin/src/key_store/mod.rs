//! Certificates and keys from PEM, PKCS #12 or JKS, told apart by their contents.

mod encryption;
mod jks;
mod p12;

use evenkeel_protocol::tls::{Certificates, Identity, TlsError, pem};
use itertools::Itertools;
use rustls::pki_types::PrivateKeyDer;

/// Bounds the work that one file can cause.
const MAX_KEYS: usize = 32;

/// Why a store or a key can't be opened.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum StoreError {
    #[error("not a PEM, PKCS12 or JKS file")]
    UnknownFormat,
    #[error(
        "JCEKS is not supported: convert it with keytool -importkeystore -deststoretype PKCS12"
    )]
    Jceks,
    #[error("a lone certificate in DER is not supported: convert it with openssl x509 -inform der")]
    Der,
    #[error(transparent)]
    Pem(#[from] TlsError),
    #[error("unreadable as PKCS12: it is damaged, or not in DER")]
    DamagedPkcs12,
    #[error("the JKS file is cut short or damaged")]
    DamagedJks,
    #[error(
        "its encryption is not supported: export it again with OpenSSL 3's or keytool's defaults"
    )]
    UnsupportedEncryption,
    #[error("opening it takes over {} rounds of hashing", encryption::MAX_ROUNDS)]
    TooManyRounds,
    #[error("it holds over {MAX_KEYS} keys: export the one for Kafka")]
    TooManyKeys,
    #[error("the password is wrong or missing")]
    WrongPassword,
    #[error("the store's password is wrong")]
    WrongStorePassword,
    #[error("the key's password is wrong")]
    WrongKeyPassword,
    #[error("it holds no trusted certificate")]
    NothingTrusted,
    #[error("its key has no certificate")]
    KeyWithoutCertificate,
}

impl From<der::Error> for StoreError {
    fn from(_: der::Error) -> Self {
        Self::DamagedPkcs12
    }
}

enum Format {
    Pem,
    Pkcs12,
    Jks,
}

fn format_of(store: &[u8]) -> Result<Format, StoreError> {
    match store {
        [0xfe, 0xed, 0xfe, 0xed, ..] => Ok(Format::Jks),
        [0xce, 0xce, 0xce, 0xce, ..] => Err(StoreError::Jceks),
        [0x30, 0x82, _, _, 0x30, ..] => Err(StoreError::Der),
        [0x30, 0x80..=0x84, ..] => Ok(Format::Pkcs12),
        _ if String::from_utf8_lossy(store).contains("-----BEGIN ") => Ok(Format::Pem),
        _ => Err(StoreError::UnknownFormat),
    }
}

/// The certificates in a trust store.
pub(crate) fn trusted(store: &[u8], password: Option<&str>) -> Result<Certificates, StoreError> {
    let found = match format_of(store)? {
        Format::Pem => pem::certificates(store)?,
        Format::Jks => jks::read(store, password)?.trusted,
        Format::Pkcs12 => p12::read(store, password.unwrap_or(""))?.trusted(),
    };
    if found.is_empty() { Err(StoreError::NothingTrusted) } else { Ok(found) }
}

/// The keys in a key store. `key_password` defaults to the store's.
pub(crate) fn identities(
    store: &[u8],
    password: Option<&str>,
    key_password: Option<&str>,
) -> Result<Vec<Identity>, StoreError> {
    let key_password = key_password.or(password);
    match format_of(store)? {
        Format::Pem => Ok(vec![Identity {
            chain: pem::certificates(store)?,
            key: pem_key(store, key_password)?,
        }]),
        Format::Jks => {
            let keys = jks::read(store, password)?.keys;
            those_that_open(keys.into_iter().map(|key| key.decrypt(key_password.unwrap_or(""))))
        }
        Format::Pkcs12 => {
            let store = p12::read(store, password.or(key_password).unwrap_or(""))?;
            those_that_open(store.identities(key_password.unwrap_or("")))
        }
    }
}

/// Keys may have different passwords. It is an error only if none opens.
fn those_that_open(
    keys: impl ExactSizeIterator<Item = Result<Identity, StoreError>>,
) -> Result<Vec<Identity>, StoreError> {
    if keys.len() > MAX_KEYS {
        return Err(StoreError::TooManyKeys);
    }
    let (open, faults): (Vec<_>, Vec<_>) = keys.partition_result();
    match faults.into_iter().next() {
        Some(fault) if open.is_empty() => Err(fault),
        _ => Ok(open),
    }
}

/// The first private key in PEM text, which may be encrypted.
pub(crate) fn pem_key(
    text: &[u8],
    password: Option<&str>,
) -> Result<PrivateKeyDer<'static>, StoreError> {
    match (pem::Key::read(text)?, password) {
        (pem::Key::Encrypted(der), Some(password)) => {
            encryption::Decryptor::new(password).decrypt_key(&der)
        }
        (key, _) => Ok(key.into_plain()?),
    }
}
