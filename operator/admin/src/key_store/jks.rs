//! Reads Java's JKS key stores.
//!
//! The `jks` crate reserves memory for claimed lengths and mangles passwords beyond ASCII.

use der::Decode;
use evenkeel_protocol::tls::{Certificates, Identity};
use pkcs12::pbe_params::EncryptedPrivateKeyInfo;
use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, SHA1_OUTPUT_LEN, digest};
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer};

use super::StoreError::{self, DamagedJks, WrongKeyPassword, WrongStorePassword};

const KEY_ENTRY: u32 = 1;
const TRUSTED_ENTRY: u32 = 2;
/// The format mixes this constant into the digest that ends the file.
const DIGEST_SALT: &[u8] = b"Mighty Aphrodite";

#[derive(Default)]
pub(super) struct Store {
    pub(super) trusted: Certificates,
    pub(super) keys: Vec<KeyEntry>,
}

pub(super) struct KeyEntry {
    encrypted: Vec<u8>,
    chain: Certificates,
}

/// As in Java, without a password the file's digest goes unchecked.
pub(super) fn read(file: &[u8], password: Option<&str>) -> Result<Store, StoreError> {
    let (body, check) = file.split_last_chunk::<SHA1_OUTPUT_LEN>().ok_or(DamagedJks)?;
    let store = Reader(body).store().ok_or(DamagedJks)?;
    if password.is_some_and(|password| sha1(password, &[DIGEST_SALT, body].concat()) != check) {
        return Err(WrongStorePassword);
    }
    Ok(store)
}

impl KeyEntry {
    /// The data is a salt, the ciphertext and a checksum. The keystream is a chain of SHA-1 digests
    /// that starts from the salt.
    pub(super) fn decrypt(self, password: &str) -> Result<Identity, StoreError> {
        let info = EncryptedPrivateKeyInfo::from_der(&self.encrypted).map_err(|_| DamagedJks)?;
        let data = info.encrypted_data.as_bytes();
        let (salt, rest) = data.split_first_chunk::<SHA1_OUTPUT_LEN>().ok_or(DamagedJks)?;
        let (cipher, check) = rest.split_last_chunk::<SHA1_OUTPUT_LEN>().ok_or(DamagedJks)?;
        let stream =
            std::iter::successors(Some(salt.to_vec()), |block| Some(sha1(password, block)));
        let key: Vec<u8> =
            cipher.iter().zip(stream.skip(1).flatten()).map(|(a, b)| a ^ b).collect();
        if sha1(password, &key) != check {
            return Err(WrongKeyPassword);
        }
        Ok(Identity { chain: self.chain, key: PrivatePkcs8KeyDer::from(key).into() })
    }
}

fn sha1(password: &str, rest: &[u8]) -> Vec<u8> {
    let mut input: Vec<u8> = password.encode_utf16().flat_map(u16::to_be_bytes).collect();
    input.extend(rest);
    digest(&SHA1_FOR_LEGACY_USE_ONLY, &input).as_ref().to_vec()
}

struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    fn store(&mut self) -> Option<Store> {
        let (_magic, version) = (self.number(4)?, self.number(4)?);
        let mut store = Store::default();
        for _ in 0..self.number(4)? {
            let (kind, _alias, _created) =
                (self.number(4)?, self.sized(2)?, self.0.split_off(..8)?);
            match kind {
                KEY_ENTRY => {
                    let encrypted = self.sized(4)?.to_vec();
                    let chain = (0..self.number(4)?).map(|_| self.certificate(version));
                    store.keys.push(KeyEntry { encrypted, chain: chain.collect::<Option<_>>()? });
                }
                TRUSTED_ENTRY => store.trusted.push(self.certificate(version)?),
                _ => return None,
            }
        }
        // Java trusts the certificate of a key entry too, so one file can be both stores.
        store.trusted.extend(store.keys.iter().filter_map(|key| key.chain.first().cloned()));
        Some(store)
    }

    fn certificate(&mut self, version: u32) -> Option<CertificateDer<'static>> {
        if version >= 2 {
            let _type_name = self.sized(2)?;
        }
        Some(self.sized(4)?.to_vec().into())
    }

    fn sized(&mut self, prefix_bytes: usize) -> Option<&'a [u8]> {
        let len = self.number(prefix_bytes)?;
        self.0.split_off(..len as usize)
    }

    fn number(&mut self, bytes: usize) -> Option<u32> {
        Some(self.0.split_off(..bytes)?.iter().fold(0, |high, byte| high << 8 | u32::from(*byte)))
    }
}
