//! Undoes the password-based encryption of keys and stores: PBES2 with AES (RFC 8018), and the
//! 3DES and RC2 schemes (RFC 7292) that Java 8 and OpenSSL 1 write.

use std::num::NonZeroU32;

use cbc::cipher::block_padding::Pkcs7;
use cbc::cipher::{BlockModeDecrypt, KeyIvInit};
use ring::{digest, hmac, pbkdf2};

use super::TlsError;
use super::der::{Der, OCTETS, SEQUENCE};

const PBES2: &[u8] = b"\x2a\x86\x48\x86\xf7\x0d\x01\x05\x0d";
const PBKDF2: &[u8] = b"\x2a\x86\x48\x86\xf7\x0d\x01\x05\x0c";
const SHA1_3DES: &[u8] = b"\x2a\x86\x48\x86\xf7\x0d\x01\x0c\x01\x03";
const SHA1_RC2_40: &[u8] = b"\x2a\x86\x48\x86\xf7\x0d\x01\x0c\x01\x06";
const HMAC_SHA1: &[u8] = b"\x2a\x86\x48\x86\xf7\x0d\x02\x07";
const HMAC_SHA256: &[u8] = b"\x2a\x86\x48\x86\xf7\x0d\x02\x09";
const HMAC_SHA512: &[u8] = b"\x2a\x86\x48\x86\xf7\x0d\x02\x0b";
const DES_EDE3_CBC: &[u8] = b"\x2a\x86\x48\x86\xf7\x0d\x03\x07";
const AES_128_CBC: &[u8] = b"\x60\x86\x48\x01\x65\x03\x04\x01\x02";
const AES_256_CBC: &[u8] = b"\x60\x86\x48\x01\x65\x03\x04\x01\x2a";
const SHA1: &[u8] = b"\x2b\x0e\x03\x02\x1a";
const SHA256: &[u8] = b"\x60\x86\x48\x01\x65\x03\x04\x02\x01";
const SHA512: &[u8] = b"\x60\x86\x48\x01\x65\x03\x04\x02\x03";

/// Bounds the work that one file can cause. Java uses 10,000 rounds an entry, once 100,000.
const MAX_ROUNDS: u32 = 2_000_000;

type Cipher = fn(key: &[u8], iv: &[u8], data: &[u8]) -> Option<Vec<u8>>;

/// What RFC 7292 derives bytes for.
#[derive(Clone, Copy)]
enum Purpose {
    Key = 1,
    Iv = 2,
    Mac = 3,
}

/// Opens the parts of one file.
pub(super) struct Unlocker<'a> {
    password: &'a str,
    rounds_left: u32,
}

impl<'a> Unlocker<'a> {
    pub(super) fn new(password: &'a str) -> Self {
        Self { password, rounds_left: MAX_ROUNDS }
    }

    /// Decrypts an algorithm followed by its ciphertext, into a DER sequence.
    pub(super) fn decrypt(&mut self, mut encrypted: Der<'_>, tag: u8) -> Result<Vec<u8>, TlsError> {
        let (cipher, key, iv) = self.cipher(&mut encrypted).ok_or_else(|| self.refusal())?;
        let data = encrypted.take(tag).ok_or_else(unsupported)?;
        // One wrong password in 256 still gives valid padding.
        let is_sequence = |plain: &Vec<u8>| {
            let mut der = Der(plain);
            der.take(SEQUENCE).is_some() && der.0.is_empty()
        };
        cipher(&key, &iv, data).filter(is_sequence).ok_or_else(wrong_password)
    }

    /// Checks a PKCS #12 file's `MacData` against its contents.
    pub(super) fn verify(&mut self, mac_data: Der<'_>, contents: &[u8]) -> Result<(), TlsError> {
        let (key, mac) = self.mac(mac_data).ok_or_else(|| self.refusal())?;
        hmac::verify(&key, contents, mac).map_err(|_| wrong_password())
    }

    fn mac<'d>(&mut self, mut mac_data: Der<'d>) -> Option<(hmac::Key, &'d [u8])> {
        let mut digest_info = mac_data.enter(SEQUENCE)?;
        let algorithm = match digest_info.identified()?.0 {
            SHA1 => hmac::HMAC_SHA1_FOR_LEGACY_USE_ONLY,
            SHA256 => hmac::HMAC_SHA256,
            SHA512 => hmac::HMAC_SHA512,
            _ => return None,
        };
        let hash = algorithm.digest_algorithm();
        let (salt, rounds) = (mac_data.take(OCTETS)?, mac_data.number().unwrap_or(1));
        let key = self.derive(hash, Purpose::Mac, salt, rounds, hash.output_len())?;
        Some((hmac::Key::new(algorithm, &key), digest_info.take(OCTETS)?))
    }

    fn cipher(&mut self, encrypted: &mut Der<'_>) -> Option<(Cipher, Vec<u8>, Vec<u8>)> {
        let (scheme, mut rest) = encrypted.identified()?;
        let mut parameters = rest.enter(SEQUENCE)?;
        let (cipher, key_len): (Cipher, _) = match scheme {
            PBES2 => return self.pbes2(parameters),
            SHA1_3DES => (decrypt::<cbc::Decryptor<des::TdesEde3>>, 24),
            SHA1_RC2_40 => (decrypt::<cbc::Decryptor<rc2::Rc2>>, 5),
            _ => return None,
        };
        let (salt, rounds) = (parameters.take(OCTETS)?, parameters.number()?);
        let mut derive = |purpose, len| {
            self.derive(&digest::SHA1_FOR_LEGACY_USE_ONLY, purpose, salt, rounds, len)
        };
        Some((cipher, derive(Purpose::Key, key_len)?, derive(Purpose::Iv, 8)?))
    }

    fn pbes2(&mut self, mut parameters: Der<'_>) -> Option<(Cipher, Vec<u8>, Vec<u8>)> {
        let (PBKDF2, mut rest) = parameters.identified()? else { return None };
        let mut kdf = rest.enter(SEQUENCE)?;
        let (salt, rounds, _key_len) = (kdf.take(OCTETS)?, kdf.number()?, kdf.number());
        let algorithm = match kdf.identified().map_or(HMAC_SHA1, |(oid, _)| oid) {
            HMAC_SHA1 => pbkdf2::PBKDF2_HMAC_SHA1,
            HMAC_SHA256 => pbkdf2::PBKDF2_HMAC_SHA256,
            HMAC_SHA512 => pbkdf2::PBKDF2_HMAC_SHA512,
            _ => return None,
        };
        let (scheme, mut iv) = parameters.identified()?;
        let (cipher, key_len): (Cipher, _) = match scheme {
            AES_128_CBC => (decrypt::<cbc::Decryptor<aes::Aes128>>, 16),
            AES_256_CBC => (decrypt::<cbc::Decryptor<aes::Aes256>>, 32),
            DES_EDE3_CBC => (decrypt::<cbc::Decryptor<des::TdesEde3>>, 24),
            _ => return None,
        };
        let mut key = vec![0; key_len];
        pbkdf2::derive(algorithm, self.spend(rounds)?, salt, self.password.as_bytes(), &mut key);
        Some((cipher, key, iv.take(OCTETS)?.to_vec()))
    }

    /// RFC 7292, appendix B.2.
    fn derive(
        &mut self,
        hash: &'static digest::Algorithm,
        purpose: Purpose,
        salt: &[u8],
        rounds: u32,
        len: usize,
    ) -> Option<Vec<u8>> {
        let rounds = self.spend(rounds)?.get();
        let block_len = hash.block_len();
        let in_blocks = |bytes: &[u8]| -> Vec<u8> {
            bytes.iter().copied().cycle().take(bytes.len().next_multiple_of(block_len)).collect()
        };
        let password: Vec<u8> =
            self.password.encode_utf16().chain([0]).flat_map(u16::to_be_bytes).collect();
        let mut input =
            [vec![purpose as u8; block_len], in_blocks(salt), in_blocks(&password)].concat();
        let mut output = Vec::new();
        while output.len() < len {
            let part = (1..rounds)
                .fold(digest::digest(hash, &input), |last, _| digest::digest(hash, last.as_ref()));
            output.extend(part.as_ref());
            let addend = in_blocks(part.as_ref());
            for block in input[block_len..].chunks_mut(block_len) {
                let mut carry = 1;
                for (byte, add) in block.iter_mut().zip(&addend).rev() {
                    [carry, *byte] =
                        (u16::from(*byte) + u16::from(*add) + u16::from(carry)).to_be_bytes();
                }
            }
        }
        output.truncate(len);
        Some(output)
    }

    fn spend(&mut self, rounds: u32) -> Option<NonZeroU32> {
        // Each part hashes the password anew, so a long one must not be free.
        let for_password = u32::try_from(self.password.len()).unwrap_or(u32::MAX);
        self.rounds_left = self.rounds_left.saturating_sub(rounds).saturating_sub(for_password);
        NonZeroU32::new(rounds).filter(|_| self.rounds_left > 0)
    }

    fn refusal(&self) -> TlsError {
        match self.rounds_left {
            0 => TlsError::new(format!("opening it takes over {MAX_ROUNDS} rounds of hashing")),
            _ => unsupported(),
        }
    }
}

fn decrypt<Mode: KeyIvInit + BlockModeDecrypt>(
    key: &[u8],
    iv: &[u8],
    data: &[u8],
) -> Option<Vec<u8>> {
    Mode::new_from_slices(key, iv).ok()?.decrypt_padded_vec::<Pkcs7>(data).ok()
}

pub(super) fn unsupported() -> TlsError {
    TlsError::new(
        "its encryption is not supported: export it again with OpenSSL 3's or keytool's defaults",
    )
}

fn wrong_password() -> TlsError {
    TlsError::new("the password is wrong or missing")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounds_and_a_long_password_draw_on_one_budget() {
        assert_eq!(Unlocker::new("short").spend(u32::MAX), None);
        let password = "x".repeat(MAX_ROUNDS as usize / 4);
        let mut unlocker = Unlocker::new(&password);
        assert_eq!((0..100).filter_map(|_| unlocker.spend(1)).count(), 3);
        assert!(unlocker.refusal().to_string().contains("rounds of hashing"));
    }
}
