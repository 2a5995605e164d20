//! Checks signed tokens (RFC 7519) by an issuer's published keys (RFC 7517). It does no I/O.

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use evenkeel_protocol::sasl::Bearer;
use ring::signature::{
    self, RsaParameters, RsaPublicKeyComponents, UnparsedPublicKey, VerificationAlgorithm,
};
use serde::Deserialize;
use serde_json::Value;

/// How far the issuer's clock may be ahead of ours.
const SKEW_MS: i64 = 30_000;
/// Bounds the work for a token that names no key.
const MAX_KEYS: usize = 100;

/// The refusal that newer keys might not give.
pub const UNSIGNED: &str = "none of the issuer's keys has signed the token";

/// What a token must say.
#[derive(Clone, Debug)]
pub struct Expected {
    pub issuer: String,
    pub audience: String,
    /// The claim that names the user.
    pub user_claim: String,
}

/// An issuer's keys for signatures.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Keys(Vec<Key>);

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default)]
struct Key {
    kty: String,
    kid: Option<String>,
    alg: Option<String>,
    r#use: Option<String>,
    crv: String,
    n: String,
    e: String,
    x: String,
    y: String,
}

/// Never `none` or an HMAC, whose secret would be a published key.
enum Algorithm {
    Rsa(&'static RsaParameters),
    Curve(&'static str, &'static dyn VerificationAlgorithm),
}

impl Algorithm {
    fn named(name: &str) -> Option<Self> {
        Some(match name {
            "RS256" => Self::Rsa(&signature::RSA_PKCS1_2048_8192_SHA256),
            "RS384" => Self::Rsa(&signature::RSA_PKCS1_2048_8192_SHA384),
            "RS512" => Self::Rsa(&signature::RSA_PKCS1_2048_8192_SHA512),
            "PS256" => Self::Rsa(&signature::RSA_PSS_2048_8192_SHA256),
            "PS384" => Self::Rsa(&signature::RSA_PSS_2048_8192_SHA384),
            "PS512" => Self::Rsa(&signature::RSA_PSS_2048_8192_SHA512),
            "ES256" => Self::Curve("P-256", &signature::ECDSA_P256_SHA256_FIXED),
            "ES384" => Self::Curve("P-384", &signature::ECDSA_P384_SHA384_FIXED),
            "EdDSA" => Self::Curve("Ed25519", &signature::ED25519),
            _ => return None,
        })
    }
}

impl Keys {
    /// Reads a key set, without the keys that are not for signatures. `None` if that leaves none.
    pub fn read(json: &[u8]) -> Option<Self> {
        let set: Value = serde_json::from_slice(json).ok()?;
        let keys = set["keys"].as_array()?.iter().filter_map(|key| Key::deserialize(key).ok());
        let signs = |key: &Key| {
            key.r#use.as_deref().is_none_or(|it| it == "sig")
                && ["RSA", "EC", "OKP"].contains(&key.kty.as_str())
        };
        Some(Self(keys.filter(signs).take(MAX_KEYS).collect())).filter(|keys| !keys.is_empty())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whom the token stands for, or why it is refused, in words that quote none of it.
    pub fn check(
        &self,
        token: &str,
        expected: &Expected,
        now_ms: i64,
    ) -> Result<Bearer, &'static str> {
        let malformed = "the token is no signed JWT";
        let (signed, signature) = token.rsplit_once('.').ok_or(malformed)?;
        let (header, claims) = signed.split_once('.').ok_or(malformed)?;
        let (header, claims) = object(header).zip(object(claims)).ok_or(malformed)?;
        let name = header["alg"].as_str().unwrap_or_default();
        let algorithm = Algorithm::named(name).filter(|_| header["crit"].is_null());
        let algorithm = algorithm
            .ok_or("the token's algorithm is none of RS256 to RS512, PS256 to PS512, ES256, ES384 and EdDSA")?;
        // The claims come first, so that another issuer's token has no keys fetched.
        let bearer = check_claims(&claims, expected, now_ms)?;
        let signature = decode(signature).ok_or(malformed)?;
        let has_signed = |key: &Key| {
            key.kid.as_deref().zip(header["kid"].as_str()).is_none_or(|(own, named)| own == named)
                && key.alg.as_deref().is_none_or(|own| own == name)
                && key.verify(&algorithm, signed.as_bytes(), &signature).is_some()
        };
        if self.0.iter().any(has_signed) { Ok(bearer) } else { Err(UNSIGNED) }
    }
}

impl Key {
    fn verify(&self, algorithm: &Algorithm, message: &[u8], signature: &[u8]) -> Option<()> {
        match *algorithm {
            Algorithm::Rsa(parameters) if self.kty == "RSA" => {
                let (n, e) = (decode(&self.n)?, decode(&self.e)?);
                // Java's BigInteger writes a byte for the sign.
                let n = n.strip_prefix(&[0]).unwrap_or(&n);
                RsaPublicKeyComponents { n, e: &e[..] }.verify(parameters, message, signature).ok()
            }
            Algorithm::Curve(curve, algorithm) if self.crv == curve => {
                let point = match self.kty.as_str() {
                    "EC" => [vec![4], decode(&self.x)?, decode(&self.y)?].concat(),
                    _ => decode(&self.x)?,
                };
                UnparsedPublicKey::new(algorithm, point).verify(message, signature).ok()
            }
            _ => None,
        }
    }
}

fn check_claims(claims: &Value, expected: &Expected, now_ms: i64) -> Result<Bearer, &'static str> {
    let issuer = claims["iss"].as_str().map(|it| it.trim_end_matches('/'));
    if issuer != Some(expected.issuer.trim_end_matches('/')) {
        return Err("the token is from another issuer");
    }
    let audiences = claims["aud"].as_array().map_or(std::slice::from_ref(&claims["aud"]), |it| it);
    if !audiences.iter().any(|audience| *audience == *expected.audience) {
        return Err("the token is for another audience");
    }
    let lifetime_ms =
        millis(&claims["exp"]).ok_or("the token has no expiry")?.saturating_sub(now_ms);
    if lifetime_ms <= 0 {
        return Err("the token has expired");
    }
    if claims
        .get("nbf")
        .is_some_and(|it| millis(it).is_none_or(|ms| ms > now_ms.saturating_add(SKEW_MS)))
    {
        return Err("the token is not valid yet");
    }
    // Many issuers let people type any address.
    let is_verified = |it: &Value| *it == true || it == "true";
    if expected.user_claim == "email" && !claims.get("email_verified").is_none_or(is_verified) {
        return Err("the token's email is not verified");
    }
    let user = claims[&expected.user_claim]
        .as_str()
        .ok_or("the token lacks the claim that names the user")?;
    Ok(Bearer { user: user.to_owned(), lifetime_ms })
}

/// When a token says that it expires, for the client that it was issued to.
pub fn unchecked_expiry_ms(token: &str) -> Option<i64> {
    millis(&object(token.split('.').nth(1)?)?["exp"])
}

fn millis(seconds: &Value) -> Option<i64> {
    seconds.as_f64().map(|seconds| (seconds * 1000.0) as i64)
}

fn object(part: &str) -> Option<Value> {
    serde_json::from_slice(&decode(part)?).ok().filter(Value::is_object)
}

fn decode(text: &str) -> Option<Vec<u8>> {
    BASE64_URL_SAFE_NO_PAD.decode(text.trim_end_matches('=')).ok()
}

#[cfg(test)]
mod tests {
    use ring::rand::SystemRandom;
    use ring::signature::{Ed25519KeyPair, KeyPair};
    use serde_json::json;

    use super::*;

    const NOW_MS: i64 = 1_000_000;

    fn encode(bytes: impl AsRef<[u8]>) -> String {
        BASE64_URL_SAFE_NO_PAD.encode(bytes)
    }

    fn new_key() -> Ed25519KeyPair {
        let document = Ed25519KeyPair::generate_pkcs8(&SystemRandom::new()).unwrap();
        Ed25519KeyPair::from_pkcs8(document.as_ref()).unwrap()
    }

    fn token(key: &Ed25519KeyPair, header: &Value, changes: &Value) -> String {
        let mut claims =
            json!({"iss": "https://id/", "aud": ["a", "kafka"], "exp": 1060, "email": "ann"});
        claims.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        let signed = format!("{}.{}", encode(header.to_string()), encode(claims.to_string()));
        format!("{signed}.{}", encode(key.sign(signed.as_bytes())))
    }

    fn check(key: &Ed25519KeyPair, token: &str) -> Result<Bearer, &'static str> {
        let published =
            json!({"kty": "OKP", "crv": "Ed25519", "kid": "1", "x": encode(key.public_key())});
        let set = json!({"keys": [{"kty": "oct", "k": "AA"}, {"kty": 7}, published]});
        let expected = Expected {
            issuer: "https://id".into(),
            audience: "kafka".into(),
            user_claim: "email".into(),
        };
        Keys::read(set.to_string().as_bytes()).unwrap().check(token, &expected, NOW_MS)
    }

    #[test]
    fn a_token_is_taken_only_if_every_claim_holds() {
        let (key, header) = (new_key(), json!({"alg": "EdDSA", "kid": "1"}));
        let with = |changes: Value| check(&key, &token(&key, &header, &changes));
        assert_eq!(
            with(json!({"nbf": 1020})),
            Ok(Bearer { user: "ann".into(), lifetime_ms: 60_000 })
        );
        for (changes, cause) in [
            (json!({"iss": "https://id.other"}), "another issuer"),
            (json!({"aud": "kafka2"}), "another audience"),
            (json!({"aud": null}), "another audience"),
            (json!({"exp": 1000}), "has expired"),
            (json!({"exp": "9999"}), "no expiry"),
            (json!({"nbf": 1031}), "not valid yet"),
            (json!({"nbf": "0"}), "not valid yet"),
            (json!({"email_verified": false}), "not verified"),
            (json!({"email": ["ann"]}), "lacks the claim"),
        ] {
            assert!(with(changes.clone()).unwrap_err().contains(cause), "{changes}");
        }
    }

    #[test]
    fn no_other_key_or_algorithm_and_no_changed_character_passes() {
        let (key, nothing) = (new_key(), json!({}));
        for algorithm in ["none", "HS256", "ES256", "RS256"] {
            assert!(check(&key, &token(&key, &json!({"alg": algorithm}), &nothing)).is_err());
        }
        let header = json!({"alg": "EdDSA"});
        assert_eq!(check(&key, &token(&new_key(), &header, &nothing)), Err(UNSIGNED));
        let good = token(&key, &header, &nothing);
        assert!(check(&key, &good).is_ok());
        for at in 0..good.len() {
            let mut changed = good.clone();
            changed.replace_range(at..=at, if &good[at..=at] == "A" { "Q" } else { "A" });
            assert!(check(&key, &changed).is_err(), "{changed}");
        }
    }
}
