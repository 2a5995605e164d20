//! Pairs a private key with its certificate, for rustls to present.

use std::sync::Arc;

use der::asn1::{Any, BitString, OctetString};
use der::{Decode, Encode, Sequence};
use itertools::Itertools;
use pkcs8::PrivateKeyInfoRef;
use rustls::SignatureScheme;
use rustls::client::ResolvesClientCert;
use rustls::pki_types::{PrivateKeyDer, PrivateSec1KeyDer};
use rustls::sign::{CertifiedKey, SingleCertAndKey};

use super::ecdsa::P521Key;
use super::explain::unsupported_key;
use super::{Certificates, TlsError, pem, provider, x509};

/// A certificate chain, leaf first, and the leaf's key.
pub struct Identity {
    pub chain: Certificates,
    pub key: PrivateKeyDer<'static>,
}

impl Identity {
    pub(super) fn from_pem(chain: &[u8], key: &[u8]) -> Result<Self, TlsError> {
        Ok(Self { chain: pem::certificates(chain)?, key: pem::Key::read(key)?.into_plain()? })
    }

    pub(super) fn resolver(&self) -> Result<Arc<SingleCertAndKey>, TlsError> {
        Ok(Arc::new(self.certified()?.into()))
    }

    /// Fails unless the key is the leaf's. A leaf that rustls can't parse (X.509 version 1) is
    /// presented all the same, since the peer may accept it.
    fn certified(&self) -> Result<CertifiedKey, TlsError> {
        let leaf = self.chain.first().and_then(|leaf| x509(leaf));
        let leaf = leaf.ok_or_else(|| TlsError::new("the certificate is missing or damaged"))?;
        if let Some(why) = unsupported_key(&leaf) {
            return Err(TlsError::new(why));
        }
        let public_key = &leaf.public_key().subject_public_key.data;
        let load = |key| provider().key_provider.load_private_key(key).ok();
        let key = load(self.key.clone_key())
            .or_else(|| load(with_public_key(&self.key, public_key)?))
            .or_else(|| P521Key::load(elliptic(&self.key)?.private_key.as_bytes()))
            .ok_or_else(|| {
                TlsError::new("the key is not this certificate's, or is RSA of over 4096 bits")
            })?;
        let certified = CertifiedKey::new(self.chain.clone(), key);
        if certified.keys_match() == Err(rustls::InconsistentKeys::KeyMismatch.into()) {
            return Err(TlsError::new("the private key doesn't belong to the certificate"));
        }
        Ok(certified)
    }
}

/// A client's certificates. As Java does, it presents the first from a CA that the server names.
#[derive(Debug)]
pub(super) struct OwnCertificates(Vec<Arc<CertifiedKey>>);

impl OwnCertificates {
    /// Leaves out those that can't be used, and fails if that is all of them.
    pub(super) fn new(identities: impl IntoIterator<Item = Identity>) -> Result<Self, TlsError> {
        let (usable, faults): (Vec<_>, Vec<_>) =
            identities.into_iter().map(|it| it.certified().map(Arc::new)).partition_result();
        match faults.into_iter().next() {
            Some(fault) if usable.is_empty() => Err(fault),
            _ => Ok(Self(usable)),
        }
    }
}

impl ResolvesClientCert for OwnCertificates {
    fn resolve(&self, authorities: &[&[u8]], _: &[SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        let is_wanted = |own: &&Arc<CertifiedKey>| {
            own.cert
                .iter()
                .filter_map(|it| x509(it))
                .any(|it| authorities.contains(&it.issuer().as_raw()))
        };
        // The server's refusal of a wrong one says more than its refusal of none.
        self.0.iter().find(is_wanted).or(self.0.first()).cloned()
    }

    fn has_certs(&self) -> bool {
        !self.0.is_empty()
    }
}

/// RFC 5915, section 3.
#[derive(Sequence)]
struct EcPrivateKey {
    version: u8,
    private_key: OctetString,
    #[asn1(context_specific = "0", optional = "true")]
    parameters: Option<Any>,
    #[asn1(context_specific = "1", optional = "true")]
    public_key: Option<BitString>,
}

fn elliptic(key: &PrivateKeyDer<'_>) -> Option<EcPrivateKey> {
    let sec1 = match key {
        PrivateKeyDer::Pkcs8(_) => {
            PrivateKeyInfoRef::from_der(key.secret_der()).ok()?.private_key.as_bytes()
        }
        _ => key.secret_der(),
    };
    EcPrivateKey::from_der(sec1).ok()
}

/// Java writes an elliptic-curve key without its public key, which ring requires and then checks.
fn with_public_key(key: &PrivateKeyDer<'_>, public_key: &[u8]) -> Option<PrivateKeyDer<'static>> {
    let public_key = Some(BitString::from_bytes(public_key).ok()?);
    let whole = EcPrivateKey { parameters: None, public_key, ..elliptic(key)? };
    Some(PrivateSec1KeyDer::from(whole.to_der().ok()?).into())
}
