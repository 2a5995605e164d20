//! The ECDSA that Java takes and ring lacks: the curve P-521, and SHA-512 on any curve.

use std::sync::{Arc, LazyLock};

use der::{Decode, Encode, Sequence, asn1::UintRef};
use p521::ecdsa::signature::hazmat::PrehashVerifier;
use ring::digest::{self, SHA256, SHA384, SHA512};
use rustls::crypto::WebPkiSupportedAlgorithms;
use rustls::pki_types::{
    AlgorithmIdentifier, InvalidSignature, SignatureVerificationAlgorithm, SubjectPublicKeyInfoDer,
    alg_id,
};
use rustls::sign::{Signer, SigningKey, public_key_to_spki};
use rustls::{SignatureAlgorithm, SignatureScheme};

type Algorithm = &'static dyn SignatureVerificationAlgorithm;

/// Takes a key, a digest and `r || s`.
type Check = fn(&[u8], &[u8], &[u8]) -> Option<()>;

/// A curve's identifier, the length of its numbers, and its check.
#[derive(Debug)]
struct Curve(AlgorithmIdentifier, usize, Check);

macro_rules! curve {
    ($curve:ident, $id:ident, $bytes:literal) => {
        Curve(alg_id::$id, $bytes, |key, digest, signature| {
            let key = $curve::ecdsa::VerifyingKey::from_sec1_bytes(key).ok()?;
            key.verify_prehash(digest, &$curve::ecdsa::Signature::from_slice(signature).ok()?).ok()
        })
    };
}

static P256: Curve = curve!(p256, ECDSA_P256, 32);
static P384: Curve = curve!(p384, ECDSA_P384, 48);
static P521: Curve = curve!(p521, ECDSA_P521, 66);

#[derive(Debug)]
struct Ecdsa(&'static Curve, AlgorithmIdentifier, &'static digest::Algorithm);

/// TLS 1.3 tries only the first of a scheme's algorithms.
static MORE: [Ecdsa; 5] = [
    Ecdsa(&P521, alg_id::ECDSA_SHA512, &SHA512),
    Ecdsa(&P256, alg_id::ECDSA_SHA512, &SHA512),
    Ecdsa(&P384, alg_id::ECDSA_SHA512, &SHA512),
    Ecdsa(&P521, alg_id::ECDSA_SHA256, &SHA256),
    Ecdsa(&P521, alg_id::ECDSA_SHA384, &SHA384),
];

/// RFC 3279, section 2.2.3.
#[derive(Sequence)]
struct SignatureValue<'a> {
    r: UintRef<'a>,
    s: UintRef<'a>,
}

impl SignatureVerificationAlgorithm for Ecdsa {
    fn verify_signature(
        &self,
        key: &[u8],
        message: &[u8],
        signature: &[u8],
    ) -> Result<(), InvalidSignature> {
        let Self(&Curve(_, bytes, verify), _, hash) = *self;
        let widen = |number: &[u8]| [&vec![0; bytes.saturating_sub(number.len())], number].concat();
        let SignatureValue { r, s } =
            SignatureValue::from_der(signature).map_err(|_| InvalidSignature)?;
        if r.as_bytes().len().max(s.as_bytes().len()) > bytes {
            return Err(InvalidSignature);
        }
        let signature = [widen(r.as_bytes()), widen(s.as_bytes())].concat();
        verify(key, digest::digest(hash, message).as_ref(), &signature).ok_or(InvalidSignature)
    }

    fn public_key_alg_id(&self) -> AlgorithmIdentifier {
        self.0.0
    }

    fn signature_alg_id(&self) -> AlgorithmIdentifier {
        self.1
    }
}

/// `of_ring`, and these.
pub(super) fn with_more(of_ring: WebPkiSupportedAlgorithms) -> WebPkiSupportedAlgorithms {
    static OURS: LazyLock<Vec<Algorithm>> =
        LazyLock::new(|| MORE.iter().map(|it| it as Algorithm).collect());
    let sha512 = (SignatureScheme::ECDSA_NISTP521_SHA512, &OURS[..3]);
    WebPkiSupportedAlgorithms {
        all: [of_ring.all, &OURS].concat().leak(),
        mapping: [of_ring.mapping, &[sha512]].concat().leak(),
    }
}

/// A private key on P-521.
#[derive(Clone, Debug)]
pub(super) struct P521Key(p521::ecdsa::SigningKey);

impl P521Key {
    pub(super) fn load(scalar: &[u8]) -> Option<Arc<dyn SigningKey>> {
        // A shorter one is of another curve.
        let key = p521::ecdsa::SigningKey::from_slice(scalar).ok().filter(|_| scalar.len() > 48)?;
        Some(Arc::new(Self(key)))
    }
}

impl SigningKey for P521Key {
    fn choose_scheme(&self, offered: &[SignatureScheme]) -> Option<Box<dyn Signer>> {
        offered.contains(&self.scheme()).then(|| Box::new(self.clone()) as _)
    }

    fn public_key(&self) -> Option<SubjectPublicKeyInfoDer<'_>> {
        let point = self.0.verifying_key().to_sec1_point(false);
        Some(public_key_to_spki(&alg_id::ECDSA_P521, point.as_bytes()))
    }

    fn algorithm(&self) -> SignatureAlgorithm {
        SignatureAlgorithm::ECDSA
    }
}

impl Signer for P521Key {
    fn sign(&self, message: &[u8]) -> Result<Vec<u8>, rustls::Error> {
        let signature: p521::ecdsa::Signature =
            p521::ecdsa::signature::Signer::sign(&self.0, message);
        let (r, s) = signature.split_bytes();
        let encode = || SignatureValue { r: UintRef::new(&r)?, s: UintRef::new(&s)? }.to_der();
        encode().map_err(|error| rustls::Error::General(error.to_string()))
    }

    fn scheme(&self) -> SignatureScheme {
        SignatureScheme::ECDSA_NISTP521_SHA512
    }
}
