//! Reads PKCS #12 key stores (RFC 7292).
//!
//! `p12-keystore` decrypts every key with the store's password, so it can't open a store whose key
//! has its own `ssl.key.password`, not even as a trust store.

use der::asn1::{Any, ContextSpecific, ObjectIdentifier as Oid, OctetString};
use der::{Decode, Encode};
use evenkeel_protocol::tls::{Certificates, Identity};
use pkcs12::cms::encrypted_data::EncryptedData;
use pkcs12::safe_bag::SafeContents;
use pkcs12::{
    AuthenticatedSafe, CertBag, PKCS_12_CERT_BAG_OID, PKCS_12_KEY_BAG_OID,
    PKCS_12_PKCS8_KEY_BAG_OID, Pfx, SafeBag,
};
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer};
use x509_parser::parse_x509_certificate;

use super::StoreError;
use super::encryption::Decryptor;

const DATA: Oid = Oid::new_unwrap("1.2.840.113549.1.7.1");
const ENCRYPTED_DATA: Oid = Oid::new_unwrap("1.2.840.113549.1.7.6");
/// This attribute has the same value on a key and on its certificate.
const LOCAL_KEY_ID: Oid = Oid::new_unwrap("1.2.840.113549.1.9.21");
/// Java marks the certificates that it trusts with this attribute.
const TRUSTED_KEY_USAGE: Oid = Oid::new_unwrap("2.16.840.1.113894.746875.1.1");
/// Certificates may name each other as issuers, in a cycle.
const MAX_CHAIN_LENGTH: usize = 10;

#[derive(Default)]
pub(super) struct Store {
    certificates: Vec<Certificate>,
    keys: Vec<SafeBag>,
}

struct Certificate {
    key_id: Option<Any>,
    marked_trusted: bool,
    der: CertificateDer<'static>,
}

/// Checks the file's MAC and decrypts its certificates. Keys stay encrypted.
pub(super) fn read(file: &[u8], password: &str) -> Result<Store, StoreError> {
    let (pfx, _trailing_bytes) = Pfx::from_der_partial(file)?;
    let safes = pfx.auth_safe.content.decode_as::<OctetString>()?;
    let mut decryptor = Decryptor::new(password);
    if let Some(mac_data) = &pfx.mac_data {
        decryptor.verify(mac_data, safes.as_bytes())?;
    }
    let mut store = Store::default();
    for safe in AuthenticatedSafe::from_der(safes.as_bytes())? {
        let bags = match safe.content_type {
            DATA => safe.content.value().to_vec(),
            ENCRYPTED_DATA => {
                let info = safe.content.decode_as::<EncryptedData>()?.enc_content_info;
                let ciphertext = info.encrypted_content.ok_or(StoreError::DamagedPkcs12)?;
                decryptor.decrypt(&info.content_enc_alg, ciphertext.as_bytes())?
            }
            _ => return Err(StoreError::DamagedPkcs12),
        };
        SafeContents::from_der(&bags)?.into_iter().try_for_each(|bag| store.add(bag))?;
    }
    Ok(store)
}

impl Store {
    /// As in Java, a CA isn't trusted just for being in a key's chain. In a store without keys
    /// every certificate is trusted, because OpenSSL doesn't write Java's mark.
    pub(super) fn trusted(self) -> Certificates {
        let has_keys = !self.keys.is_empty();
        let is_trusted = |it: &Certificate| !has_keys || it.marked_trusted || it.key_id.is_some();
        self.certificates.into_iter().filter(is_trusted).map(|it| it.der).collect()
    }

    /// Each key, with its certificate and that certificate's issuers.
    pub(super) fn identities(
        &self,
        key_password: &str,
    ) -> impl ExactSizeIterator<Item = Result<Identity, StoreError>> {
        let mut decryptor = Decryptor::new(key_password);
        self.keys.iter().map(move |bag| self.identity(bag, &mut decryptor))
    }

    fn identity(
        &self,
        bag: &SafeBag,
        decryptor: &mut Decryptor<'_>,
    ) -> Result<Identity, StoreError> {
        let with_id = |id| self.certificates.iter().find(|it| it.key_id.as_ref() == id);
        let leaf = with_id(attribute(bag, LOCAL_KEY_ID)).or_else(|| with_id(None));
        let leaf = leaf.ok_or(StoreError::KeyWithoutCertificate)?;
        let chain = std::iter::successors(Some(leaf), |last| self.issuer_of(last));
        let chain = chain.take(MAX_CHAIN_LENGTH).map(|it| it.der.clone()).collect();
        let der = ContextSpecific::<Any>::from_der(&bag.bag_value)?.value.to_der()?;
        let key = match bag.bag_id {
            PKCS_12_KEY_BAG_OID => PrivatePkcs8KeyDer::from(der).into(),
            _ => decryptor.decrypt_key(&der)?,
        };
        Ok(Identity { chain, key })
    }

    fn issuer_of(&self, certificate: &Certificate) -> Option<&Certificate> {
        let (_, issued) = parse_x509_certificate(&certificate.der).ok()?;
        let issuer =
            Some(issued.issuer().as_raw()).filter(|it| *it != issued.subject().as_raw())?;
        self.certificates.iter().find(|it| {
            parse_x509_certificate(&it.der).is_ok_and(|(_, it)| it.subject().as_raw() == issuer)
        })
    }

    fn add(&mut self, bag: SafeBag) -> der::Result<()> {
        match bag.bag_id {
            PKCS_12_CERT_BAG_OID => {
                let der = ContextSpecific::<CertBag>::from_der(&bag.bag_value)?.value.cert_value;
                self.certificates.push(Certificate {
                    key_id: attribute(&bag, LOCAL_KEY_ID).cloned(),
                    marked_trusted: attribute(&bag, TRUSTED_KEY_USAGE).is_some(),
                    der: der.as_bytes().to_vec().into(),
                });
            }
            PKCS_12_KEY_BAG_OID | PKCS_12_PKCS8_KEY_BAG_OID => self.keys.push(bag),
            _ => {}
        }
        Ok(())
    }
}

fn attribute(bag: &SafeBag, oid: Oid) -> Option<&Any> {
    bag.bag_attributes.as_ref()?.iter().find(|it| it.oid == oid)?.values.iter().next()
}
