//! Pairs a private key with its certificate, for rustls to present.

use std::sync::Arc;

use rustls::pki_types::{PrivateKeyDer, PrivateSec1KeyDer};
use rustls::sign::{CertifiedKey, SingleCertAndKey};

use super::der::{self, BITS, Der, EXPLICIT_1, INTEGER, OCTETS, SEQUENCE};
use super::store::Identity;
use super::x509::Fields;
use super::{TlsError, provider};

/// A certificate that rustls can't parse (X.509 version 1) is presented all the same: the other
/// side may well accept it.
pub(super) fn presenting(identity: Identity) -> Result<Arc<SingleCertAndKey>, TlsError> {
    let leaf = identity.chain.first().and_then(|leaf| Fields::of(leaf));
    let leaf = leaf.ok_or_else(|| TlsError::new("the certificate is missing or damaged"))?;
    let load = |key| provider().key_provider.load_private_key(key).ok();
    let key = load(identity.key.clone_key())
        .or_else(|| load(with_public_half(&identity.key, leaf.public_key)?))
        .ok_or_else(|| {
            TlsError::new(
                "the key is not this certificate's, or not RSA of 2048 to 4096 bits, P-256, P-384 \
                 or Ed25519",
            )
        })?;
    let certified = CertifiedKey::new(identity.chain, key);
    if certified.keys_match() == Err(rustls::InconsistentKeys::KeyMismatch.into()) {
        return Err(TlsError::new("the private key doesn't belong to the certificate"));
    }
    Ok(Arc::new(certified.into()))
}

/// Java stores an elliptic-curve key without its public half, which ring wants and then checks.
fn with_public_half(key: &PrivateKeyDer<'_>, public: &[u8]) -> Option<PrivateKeyDer<'static>> {
    let mut fields = Der(key.secret_der()).enter(SEQUENCE)?;
    if matches!(key, PrivateKeyDer::Pkcs8(_)) {
        let (_version, _algorithm) = (fields.number()?, fields.identified()?);
        fields = fields.enter(OCTETS)?.enter(SEQUENCE)?;
    }
    let secret = fields.number().and(fields.take(OCTETS))?;
    let parts = [
        der::short(INTEGER, &[1])?,
        der::short(OCTETS, secret)?,
        der::short(EXPLICIT_1, &der::short(BITS, public)?)?,
    ];
    Some(PrivateSec1KeyDer::from(der::short(SEQUENCE, &parts.concat())?).into())
}
