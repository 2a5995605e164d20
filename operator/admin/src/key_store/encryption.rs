//! Password-based decryption of keys and stores: PBES2 (RFC 8018), and the 3DES and RC2 schemes
//! (RFC 7292) that Java 8 and OpenSSL 1 write.
//!
//! `pkcs5` lacks the older schemes, and refuses a salt of over 32 bytes, which Java can write.

use std::num::NonZeroU32;

use cbc::cipher::block_padding::Pkcs7;
use cbc::cipher::{BlockModeDecrypt, KeyIvInit};
use der::asn1::{Any, AnyRef, ObjectIdentifier as Oid, OctetString};
use der::{Decode, Sequence, Tag, Tagged};
use pkcs12::cms::spki::AlgorithmIdentifierOwned;
use pkcs12::kdf::{Pkcs12KeyType, derive_key};
use pkcs12::pbe_params::{EncryptedPrivateKeyInfo, Pbes2Params, Pkcs12PbeParams};
use pkcs12::{
    MacData, PKCS_12_PBE_WITH_SHAAND3_KEY_TRIPLE_DES_CBC as SHA1_3DES,
    PKCS_12_PBEWITH_SHAAND40_BIT_RC2_CBC as SHA1_RC2_40,
};
use ring::{hmac, pbkdf2};
use rustls::pki_types::{PrivateKeyDer, PrivatePkcs8KeyDer};
use sha1::Sha1;
use sha2::{Sha256, Sha384, Sha512};

use super::StoreError::{self, TooManyRounds, UnsupportedEncryption, WrongPassword};

const PBES2: Oid = Oid::new_unwrap("1.2.840.113549.1.5.13");
const PBKDF2: Oid = Oid::new_unwrap("1.2.840.113549.1.5.12");
const HMAC_SHA1: Oid = Oid::new_unwrap("1.2.840.113549.2.7");
const HMAC_SHA256: Oid = Oid::new_unwrap("1.2.840.113549.2.9");
const HMAC_SHA384: Oid = Oid::new_unwrap("1.2.840.113549.2.10");
const HMAC_SHA512: Oid = Oid::new_unwrap("1.2.840.113549.2.11");
const DES_EDE3_CBC: Oid = Oid::new_unwrap("1.2.840.113549.3.7");
const AES_128_CBC: Oid = Oid::new_unwrap("2.16.840.1.101.3.4.1.2");
const AES_192_CBC: Oid = Oid::new_unwrap("2.16.840.1.101.3.4.1.22");
const AES_256_CBC: Oid = Oid::new_unwrap("2.16.840.1.101.3.4.1.42");
const SHA1: Oid = Oid::new_unwrap("1.3.14.3.2.26");
const SHA256: Oid = Oid::new_unwrap("2.16.840.1.101.3.4.2.1");
const SHA384: Oid = Oid::new_unwrap("2.16.840.1.101.3.4.2.2");
const SHA512: Oid = Oid::new_unwrap("2.16.840.1.101.3.4.2.3");

/// Bounds the work that one file can cause. Java uses 10,000 rounds an entry, once 100,000.
pub(super) const MAX_ROUNDS: u32 = 2_000_000;

type Cipher = fn(key: &[u8], iv: &[u8], ciphertext: &[u8]) -> Option<Vec<u8>>;
type Kdf = fn(&[u8], &[u8], Pkcs12KeyType, i32, usize) -> der::Result<Vec<u8>>;

/// RFC 8018, appendix A.2. The one in `pkcs12` requires `prf`, which is left out for SHA-1.
#[derive(Sequence)]
struct Pbkdf2Params {
    salt: OctetString,
    iterations: u32,
    key_length: Option<u16>,
    prf: Option<AlgorithmIdentifierOwned>,
}

/// Decrypts the parts of one file, within one budget of rounds.
pub(super) struct Decryptor<'a> {
    password: &'a str,
    rounds_left: u32,
}

impl<'a> Decryptor<'a> {
    pub(super) fn new(password: &'a str) -> Self {
        Self { password, rounds_left: MAX_ROUNDS }
    }

    /// Checks a PKCS #12 file's MAC against its contents.
    pub(super) fn verify(&mut self, mac: &MacData, contents: &[u8]) -> Result<(), StoreError> {
        let (kdf, algorithm): (Kdf, _) = match mac.mac.algorithm.oid {
            SHA1 => (derive_key::<Sha1>, hmac::HMAC_SHA1_FOR_LEGACY_USE_ONLY),
            SHA256 => (derive_key::<Sha256>, hmac::HMAC_SHA256),
            SHA384 => (derive_key::<Sha384>, hmac::HMAC_SHA384),
            SHA512 => (derive_key::<Sha512>, hmac::HMAC_SHA512),
            _ => return Err(UnsupportedEncryption),
        };
        let len = algorithm.digest_algorithm().output_len();
        let key = self.derive(kdf, Pkcs12KeyType::Mac, &mac.mac_salt, mac.iterations, len)?;
        hmac::verify(&hmac::Key::new(algorithm, &key), contents, mac.mac.digest.as_bytes())
            .map_err(|_| WrongPassword)
    }

    /// Decrypts a PKCS #8 `EncryptedPrivateKeyInfo`.
    pub(super) fn decrypt_key(&mut self, der: &[u8]) -> Result<PrivateKeyDer<'static>, StoreError> {
        let info = EncryptedPrivateKeyInfo::from_der(der)?;
        let key = self.decrypt(&info.encryption_algorithm, info.encrypted_data.as_bytes())?;
        Ok(PrivatePkcs8KeyDer::from(key).into())
    }

    /// Returns the plaintext, which must be a DER sequence.
    pub(super) fn decrypt(
        &mut self,
        scheme: &AlgorithmIdentifierOwned,
        ciphertext: &[u8],
    ) -> Result<Vec<u8>, StoreError> {
        let (cipher, key, iv) = match scheme.oid {
            PBES2 => self.pbes2(parameters(scheme)?.decode_as()?)?,
            SHA1_3DES => self.legacy(scheme, decrypt::<cbc::Decryptor<des::TdesEde3>>, 24)?,
            SHA1_RC2_40 => self.legacy(scheme, decrypt::<cbc::Decryptor<rc2::Rc2>>, 5)?,
            _ => return Err(UnsupportedEncryption),
        };
        // One wrong password in 256 still gives valid padding.
        cipher(&key, &iv, ciphertext)
            .filter(|plain| AnyRef::from_der(plain).is_ok_and(|it| it.tag() == Tag::Sequence))
            .ok_or(WrongPassword)
    }

    fn pbes2(&mut self, scheme: Pbes2Params) -> Result<(Cipher, Vec<u8>, Vec<u8>), StoreError> {
        let (cipher, key_len): (Cipher, _) = match (scheme.kdf.oid, scheme.encryption.oid) {
            (PBKDF2, AES_128_CBC) => (decrypt::<cbc::Decryptor<aes::Aes128>>, 16),
            (PBKDF2, AES_192_CBC) => (decrypt::<cbc::Decryptor<aes::Aes192>>, 24),
            (PBKDF2, AES_256_CBC) => (decrypt::<cbc::Decryptor<aes::Aes256>>, 32),
            (PBKDF2, DES_EDE3_CBC) => (decrypt::<cbc::Decryptor<des::TdesEde3>>, 24),
            _ => return Err(UnsupportedEncryption),
        };
        let kdf: Pbkdf2Params = parameters(&scheme.kdf)?.decode_as()?;
        let prf = match kdf.prf.map_or(HMAC_SHA1, |prf| prf.oid) {
            HMAC_SHA1 => pbkdf2::PBKDF2_HMAC_SHA1,
            HMAC_SHA256 => pbkdf2::PBKDF2_HMAC_SHA256,
            HMAC_SHA384 => pbkdf2::PBKDF2_HMAC_SHA384,
            HMAC_SHA512 => pbkdf2::PBKDF2_HMAC_SHA512,
            _ => return Err(UnsupportedEncryption),
        };
        let (rounds, mut key) = (self.spend(kdf.iterations)?, vec![0; key_len]);
        pbkdf2::derive(prf, rounds, kdf.salt.as_bytes(), self.password.as_bytes(), &mut key);
        Ok((cipher, key, parameters(&scheme.encryption)?.value().to_vec()))
    }

    fn legacy(
        &mut self,
        scheme: &AlgorithmIdentifierOwned,
        cipher: Cipher,
        key_len: usize,
    ) -> Result<(Cipher, Vec<u8>, Vec<u8>), StoreError> {
        let Pkcs12PbeParams { salt, iterations } = parameters(scheme)?.decode_as()?;
        let mut derive =
            |usage, len| self.derive(derive_key::<Sha1>, usage, &salt, iterations, len);
        Ok((cipher, derive(Pkcs12KeyType::EncryptionKey, key_len)?, derive(Pkcs12KeyType::Iv, 8)?))
    }

    fn derive(
        &mut self,
        kdf: Kdf,
        usage: Pkcs12KeyType,
        salt: &OctetString,
        rounds: i32,
        len: usize,
    ) -> Result<Vec<u8>, StoreError> {
        self.spend(rounds.cast_unsigned())?;
        // `derive_key_utf8` would refuse characters beyond U+FFFF, which OpenSSL accepts.
        let password: Vec<u8> =
            self.password.encode_utf16().chain([0]).flat_map(u16::to_be_bytes).collect();
        Ok(kdf(&password, salt.as_bytes(), usage, rounds, len)?)
    }

    fn spend(&mut self, rounds: u32) -> Result<NonZeroU32, StoreError> {
        // Each part of a file hashes the password again, so the password's length counts too.
        let for_password = u32::try_from(self.password.len()).unwrap_or(u32::MAX);
        self.rounds_left = self.rounds_left.saturating_sub(rounds).saturating_sub(for_password);
        match self.rounds_left {
            0 => Err(TooManyRounds),
            _ => NonZeroU32::new(rounds).ok_or(UnsupportedEncryption),
        }
    }
}

fn parameters(algorithm: &AlgorithmIdentifierOwned) -> Result<&Any, StoreError> {
    algorithm.parameters.as_ref().ok_or(UnsupportedEncryption)
}

fn decrypt<Mode: KeyIvInit + BlockModeDecrypt>(
    key: &[u8],
    iv: &[u8],
    ciphertext: &[u8],
) -> Option<Vec<u8>> {
    Mode::new_from_slices(key, iv).ok()?.decrypt_padded_vec::<Pkcs7>(ciphertext).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounds_and_a_long_password_draw_on_one_budget() {
        assert_eq!(Decryptor::new("short").spend(u32::MAX), Err(TooManyRounds));
        let password = "x".repeat(MAX_ROUNDS as usize / 4);
        let mut decryptor = Decryptor::new(&password);
        assert_eq!((0..100).filter_map(|_| decryptor.spend(1).ok()).count(), 3);
        assert_eq!(decryptor.spend(1), Err(TooManyRounds));
    }
}
