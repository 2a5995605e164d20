//! Reads PKCS #12 key stores (RFC 7292).
//!
//! `p12-keystore` would do it too, at the price of over forty more crates.

use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer};

use super::TlsError;
use super::der::{Der, EXPLICIT_0, IMPLICIT_0, OCTETS, OID, SEQUENCE, SET};
use super::pbe::Unlocker;
use super::store::{Certificates, Identity};
use super::x509::Fields;

const DATA: &[u8] = b"\x2a\x86\x48\x86\xf7\x0d\x01\x07\x01";
const ENCRYPTED_DATA: &[u8] = b"\x2a\x86\x48\x86\xf7\x0d\x01\x07\x06";
const KEY_BAG: &[u8] = b"\x2a\x86\x48\x86\xf7\x0d\x01\x0c\x0a\x01\x01";
const ENCRYPTED_KEY_BAG: &[u8] = b"\x2a\x86\x48\x86\xf7\x0d\x01\x0c\x0a\x01\x02";
const CERTIFICATE_BAG: &[u8] = b"\x2a\x86\x48\x86\xf7\x0d\x01\x0c\x0a\x01\x03";
const LOCAL_KEY_ID: &[u8] = b"\x2a\x86\x48\x86\xf7\x0d\x01\x09\x15";
/// Java marks the entries that it trusts with this attribute.
const TRUSTED_USAGE: &[u8] = b"\x60\x86\x48\x01\x86\xf9\x66\xad\xca\x7b\x01\x01";
/// Ends the search for issuers, which may go round in a circle.
const LONGEST_CHAIN: usize = 10;

/// Ties a key to its certificate.
type KeyId = Option<Vec<u8>>;

#[derive(Default)]
pub(super) struct Store {
    certificates: Vec<Certificate>,
    first_key: Option<Key>,
}

struct Certificate {
    key_id: KeyId,
    marked_trusted: bool,
    der: CertificateDer<'static>,
}

struct Key {
    id: KeyId,
    encrypted: bool,
    der: Vec<u8>,
}

pub(super) fn read(file: &[u8], password: &str) -> Result<Store, TlsError> {
    let mut unlocker = Unlocker::new(password);
    let (contents, mac_data) = envelope(file).ok_or_else(damaged)?;
    if let Some(mac_data) = mac_data {
        unlocker.verify(mac_data, contents)?;
    }
    let mut store = Store::default();
    let mut safes = Der(contents).enter(SEQUENCE).ok_or_else(damaged)?;
    while !safes.0.is_empty() {
        let bags = match safes.identified().ok_or_else(damaged)? {
            (DATA, safe) => octets_in(safe).ok_or_else(damaged)?.to_vec(),
            (ENCRYPTED_DATA, safe) => {
                unlocker.decrypt(ciphertext_in(safe).ok_or_else(damaged)?, IMPLICIT_0)?
            }
            _ => return Err(damaged()),
        };
        store.add(&bags).ok_or_else(damaged)?;
    }
    Ok(store)
}

impl Store {
    /// As in Java, the authorities above a key's certificate aren't trusted for being in its chain.
    /// A store without keys can have no other purpose, whoever wrote it.
    pub(super) fn trusted(self) -> Certificates {
        let has_keys = self.first_key.is_some();
        let is_trusted = |it: &Certificate| !has_keys || it.marked_trusted || it.key_id.is_some();
        self.certificates.into_iter().filter(is_trusted).map(|it| it.der).collect()
    }

    /// The first key with its certificate, followed by that one's issuers.
    pub(super) fn identity(mut self, key_password: &str) -> Result<Option<Identity>, TlsError> {
        let Some(key) = self.first_key.take() else { return Ok(None) };
        let with_id = |id: &KeyId| self.certificates.iter().find(|it| it.key_id == *id);
        let leaf = with_id(&key.id).or_else(|| with_id(&None));
        let leaf = leaf.ok_or_else(|| TlsError::new("its key has no certificate"))?;
        let chain = std::iter::successors(Some(leaf), |last| self.issuer_of(last));
        let chain = chain.take(LONGEST_CHAIN).map(|it| it.der.clone()).collect();
        let der = if key.encrypted { decrypt_key(&key.der, key_password)? } else { key.der };
        Ok(Some(Identity { chain, key: PrivatePkcs8KeyDer::from(der).into() }))
    }

    fn issuer_of(&self, certificate: &Certificate) -> Option<&Certificate> {
        let issuer = Fields::of(&certificate.der).filter(|it| it.issuer != it.subject)?.issuer;
        self.certificates
            .iter()
            .find(|it| Fields::of(&it.der).is_some_and(|it| it.subject == issuer))
    }

    fn add(&mut self, bags: &[u8]) -> Option<()> {
        let mut bags = Der(bags).enter(SEQUENCE)?;
        while !bags.0.is_empty() {
            let (kind, mut bag) = bags.identified()?;
            let mut value = bag.enter(EXPLICIT_0)?;
            let id = attribute(bag, LOCAL_KEY_ID)
                .and_then(|mut values| values.take(OCTETS))
                .map(<[u8]>::to_vec);
            match kind {
                CERTIFICATE_BAG => {
                    self.certificates.push(Certificate {
                        key_id: id,
                        marked_trusted: attribute(bag, TRUSTED_USAGE).is_some(),
                        der: octets_in(value.identified()?.1)?.to_vec().into(),
                    });
                }
                KEY_BAG | ENCRYPTED_KEY_BAG => {
                    self.first_key.get_or_insert(Key {
                        id,
                        encrypted: kind != KEY_BAG,
                        der: value.0.to_vec(),
                    });
                }
                _ => {}
            }
        }
        Some(())
    }
}

/// Decrypts a PKCS #8 `EncryptedPrivateKeyInfo`.
pub(super) fn decrypt_key(der: &[u8], password: &str) -> Result<Vec<u8>, TlsError> {
    Unlocker::new(password).decrypt(Der(der).enter(SEQUENCE).ok_or_else(damaged)?, OCTETS)
}

fn envelope(file: &[u8]) -> Option<(&[u8], Option<Der<'_>>)> {
    let mut parts = Der(file).enter(SEQUENCE)?;
    let (3, (DATA, contents)) = (parts.number()?, parts.identified()?) else { return None };
    Some((octets_in(contents)?, parts.enter(SEQUENCE)))
}

fn octets_in(mut content: Der<'_>) -> Option<&[u8]> {
    content.enter(EXPLICIT_0)?.take(OCTETS)
}

fn ciphertext_in(mut content: Der<'_>) -> Option<Der<'_>> {
    let mut data = content.enter(EXPLICIT_0)?.enter(SEQUENCE)?;
    let (_version, mut info) = (data.number()?, data.enter(SEQUENCE)?);
    info.take(OID).map(|_| info)
}

fn attribute<'a>(mut bag: Der<'a>, wanted: &[u8]) -> Option<Der<'a>> {
    let mut attributes = bag.enter(SET)?;
    let (_, mut values) =
        std::iter::from_fn(|| attributes.identified()).find(|(oid, _)| *oid == wanted)?;
    values.enter(SET)
}

fn damaged() -> TlsError {
    TlsError::new("unreadable as PKCS12: it is damaged, or not in DER")
}
