//! An issuer's signing keys.

use std::process::Command;

use anyhow::{Result, anyhow, bail};
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use evenkeel_protocol::tls::pem;
use ring::rand::SystemRandom;
use ring::rsa::PublicKeyComponents;
use ring::signature::{self, EcdsaKeyPair, Ed25519KeyPair, KeyPair, RsaEncoding, RsaKeyPair};
use ring::{error, hmac};
use serde_json::{Value, json};
use uuid::Uuid;

use crate::paths::tool;
use crate::process::run;

/// One key of each kind.
#[derive(Debug)]
pub(super) struct SigningKeys {
    id: Uuid,
    rsa: RsaKeyPair,
    p256: EcdsaKeyPair,
    p384: EcdsaKeyPair,
    ed25519: Ed25519KeyPair,
}

impl SigningKeys {
    pub(super) async fn new() -> Result<Self> {
        let mut openssl = Command::new(tool("key-tools")?.join("bin/openssl"));
        openssl.args(["genpkey", "-algorithm", "RSA"]);
        let rsa = pem::Key::read(run(openssl).await?.as_bytes())?.into_plain()?;
        let random = SystemRandom::new();
        let on_curve = |algorithm| -> Result<_, error::Unspecified> {
            let document = EcdsaKeyPair::generate_pkcs8(algorithm, &random)?;
            Ok(EcdsaKeyPair::from_pkcs8(algorithm, document.as_ref(), &random)?)
        };
        let make = || -> Result<_, error::Unspecified> {
            Ok(Self {
                id: Uuid::new_v4(),
                rsa: RsaKeyPair::from_pkcs8(rsa.secret_der())?,
                p256: on_curve(&signature::ECDSA_P256_SHA256_FIXED_SIGNING)?,
                p384: on_curve(&signature::ECDSA_P384_SHA384_FIXED_SIGNING)?,
                ed25519: Ed25519KeyPair::from_seed_unchecked(&rand::random::<[u8; 32]>())?,
            })
        };
        make().map_err(|_| anyhow!("ring makes no keys"))
    }

    /// The public keys, as RFC 7517 writes them.
    pub(super) fn published(&self) -> [Value; 4] {
        let PublicKeyComponents::<Vec<u8>> { n, e } = self.rsa.public().into();
        let on_curve = |key: &EcdsaKeyPair, curve: &str, algorithm| {
            let point = &key.public_key().as_ref()[1..];
            let (x, y) = point.split_at(point.len() / 2);
            json!({"kty": "EC", "kid": self.id_for(algorithm), "crv": curve, "x": encode(x), "y": encode(y)})
        };
        let x = encode(self.ed25519.public_key());
        [
            json!({"kty": "RSA", "kid": self.id_for("RS256"), "use": "sig", "n": encode(n), "e": encode(e)}),
            on_curve(&self.p256, "P-256", "ES256"),
            on_curve(&self.p384, "P-384", "ES384"),
            json!({"kty": "OKP", "kid": self.id_for("EdDSA"), "crv": "Ed25519", "x": x}),
        ]
    }

    fn id_for(&self, algorithm: &str) -> String {
        format!("{}-{}", if algorithm.starts_with('E') { algorithm } else { "RSA" }, self.id)
    }

    /// A JWT. The secret of HS256 is the public RSA key, which anyone can know.
    pub(super) fn sign(&self, algorithm: &str, claims: &Value) -> Result<String> {
        let header = json!({"alg": algorithm, "typ": "JWT", "kid": self.id_for(algorithm)});
        let signed = format!("{}.{}", encode(header.to_string()), encode(claims.to_string()));
        let (message, random) = (signed.as_bytes(), SystemRandom::new());
        let by_rsa = |padding: &'static dyn RsaEncoding| {
            let mut signature = vec![0; self.rsa.public().modulus_len()];
            self.rsa.sign(padding, &random, message, &mut signature).map(|()| encode(signature))
        };
        let signature = match algorithm {
            "RS256" => by_rsa(&signature::RSA_PKCS1_SHA256),
            "RS384" => by_rsa(&signature::RSA_PKCS1_SHA384),
            "RS512" => by_rsa(&signature::RSA_PKCS1_SHA512),
            "PS256" => by_rsa(&signature::RSA_PSS_SHA256),
            "PS384" => by_rsa(&signature::RSA_PSS_SHA384),
            "PS512" => by_rsa(&signature::RSA_PSS_SHA512),
            "ES256" => self.p256.sign(&random, message).map(encode),
            "ES384" => self.p384.sign(&random, message).map(encode),
            "EdDSA" => Ok(encode(self.ed25519.sign(message))),
            "HS256" => {
                let secret = hmac::Key::new(hmac::HMAC_SHA256, self.rsa.public().as_ref());
                Ok(encode(hmac::sign(&secret, message)))
            }
            "none" => Ok(String::new()),
            _ => bail!("no key signs by {algorithm}"),
        };
        Ok(format!("{signed}.{}", signature.map_err(|_| anyhow!("ring can't sign"))?))
    }
}

fn encode(bytes: impl AsRef<[u8]>) -> String {
    BASE64_URL_SAFE_NO_PAD.encode(bytes)
}
