//! SCRAM (RFC 5802) as Kafka has it: no channel binding, and passwords taken as UTF-8 without
//! SASLprep. No I/O: each step takes the other side's message and returns ours.

use std::fmt;
use std::num::NonZeroU32;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use ring::{digest, hmac, pbkdf2};
use subtle::ConstantTimeEq;

use crate::Secret;
use crate::secret::random_bytes;

/// The fewest iterations that Kafka allows, and its default.
pub const MIN_ITERATIONS: u32 = 4096;
/// The most iterations that Kafka stores.
pub const MAX_ITERATIONS: u32 = 16_384;
/// Other servers may ask for more than Kafka, but none may keep a client busy for long.
const MAX_CLIENT_ITERATIONS: u32 = 250_000;
const SALT_BYTES: usize = 24;

/// The hash function of a SCRAM mechanism.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Algorithm {
    Sha256,
    Sha512,
}

impl Algorithm {
    fn hmac(self, key: &[u8], text: &[u8]) -> Vec<u8> {
        let algorithm = match self {
            Self::Sha256 => hmac::HMAC_SHA256,
            Self::Sha512 => hmac::HMAC_SHA512,
        };
        hmac::sign(&hmac::Key::new(algorithm, key), text).as_ref().to_vec()
    }

    fn digest(self) -> &'static digest::Algorithm {
        match self {
            Self::Sha256 => &digest::SHA256,
            Self::Sha512 => &digest::SHA512,
        }
    }

    fn hash(self, bytes: &[u8]) -> Vec<u8> {
        digest::digest(self.digest(), bytes).as_ref().to_vec()
    }

    /// The salted password, which is what AlterUserScramCredentials carries.
    pub fn salt_password(self, password: &str, salt: &[u8], iterations: u32) -> Vec<u8> {
        let algorithm = match self {
            Self::Sha256 => pbkdf2::PBKDF2_HMAC_SHA256,
            Self::Sha512 => pbkdf2::PBKDF2_HMAC_SHA512,
        };
        let iterations = NonZeroU32::new(iterations).unwrap_or(NonZeroU32::MIN);
        let mut salted = vec![0; self.digest().output_len()];
        pbkdf2::derive(algorithm, iterations, salt, password.as_bytes(), &mut salted);
        salted
    }
}

/// Why a login failed. The text is safe to log and to send to the other side.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum LoginError {
    #[error("invalid user name or password")]
    InvalidCredentials,
    #[error("the server could not prove that it knows the password")]
    ServerNotProven,
    #[error("malformed login: {0}")]
    Malformed(&'static str),
    #[error("{0}")]
    Token(&'static str),
}

/// What a server stores for one user and algorithm. It isn't enough to log in with.
#[derive(Clone, PartialEq, Eq)]
pub struct Credential {
    pub salt: Vec<u8>,
    pub iterations: u32,
    pub stored_key: Vec<u8>,
    pub server_key: Vec<u8>,
}

impl Credential {
    /// From a password, with a random salt and the default iterations. Takes milliseconds.
    pub fn new(algorithm: Algorithm, password: &str) -> Self {
        Self::from_password(algorithm, password, &random_bytes::<SALT_BYTES>(), MIN_ITERATIONS)
    }

    fn from_password(algorithm: Algorithm, password: &str, salt: &[u8], iterations: u32) -> Self {
        let salted = algorithm.salt_password(password, salt, iterations);
        Self::from_salted_password(algorithm, &salted, salt, iterations)
    }

    /// From the result of [`Algorithm::salt_password`].
    pub fn from_salted_password(
        algorithm: Algorithm,
        salted: &[u8],
        salt: &[u8],
        iterations: u32,
    ) -> Self {
        Self {
            salt: salt.to_vec(),
            iterations,
            stored_key: algorithm.hash(&algorithm.hmac(salted, b"Client Key")),
            server_key: algorithm.hmac(salted, b"Server Key"),
        }
    }

    /// Whether this was made from `password`. Takes milliseconds.
    pub fn matches(&self, algorithm: Algorithm, password: &str) -> bool {
        let given = Self::from_password(algorithm, password, &self.salt, self.iterations);
        given.stored_key.ct_eq(&self.stored_key).into()
    }

    /// A credential for a user who doesn't exist. Its salt is the same each time, as a real one's
    /// is, and no password matches it.
    pub(crate) fn decoy(algorithm: Algorithm, key: &[u8], user: &str) -> Self {
        Self {
            salt: algorithm.hmac(key, format!("decoy salt {user}").as_bytes())[..SALT_BYTES]
                .to_vec(),
            iterations: MIN_ITERATIONS,
            stored_key: algorithm.hash(&random_bytes::<32>()),
            server_key: Vec::new(),
        }
    }

    /// A decoy with this credential's iterations, and a salt of the same length and alphabet, so
    /// that a challenge doesn't reveal who exists. Java's tools write salts in base 36.
    pub fn look_alike(&self, algorithm: Algorithm, key: &[u8], user: &str) -> Self {
        const DIGITS: &[u8] = b"0123456789abcdefghijklmnopqrstuvwxyz";
        let is_text = self.salt.iter().all(|byte| DIGITS.contains(byte));
        let salt = (0u32..)
            .flat_map(|block| algorithm.hmac(key, format!("salt {block} {user}").as_bytes()))
            .map(|byte| if is_text { DIGITS[usize::from(byte) % DIGITS.len()] } else { byte })
            .take(self.salt.len());
        Self {
            salt: salt.collect(),
            iterations: self.iterations,
            ..Self::decoy(algorithm, key, user)
        }
    }
}

impl fmt::Debug for Credential {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Credential").field("iterations", &self.iterations).finish_non_exhaustive()
    }
}

/// A client that has sent its first message.
#[derive(Debug)]
pub struct Client {
    algorithm: Algorithm,
    password: Secret,
    nonce: String,
    first_bare: String,
}

/// A client that has sent its proof, and awaits the server's.
pub struct ClientAwaitingProof {
    signature: Vec<u8>,
}

impl Client {
    /// Returns the client and its first message.
    pub fn start(algorithm: Algorithm, user: &str, password: &Secret) -> (Self, Vec<u8>) {
        Self::start_with_nonce(algorithm, user, password, new_nonce())
    }

    fn start_with_nonce(
        algorithm: Algorithm,
        user: &str,
        password: &Secret,
        nonce: String,
    ) -> (Self, Vec<u8>) {
        let first_bare = format!("n={},r={nonce}", user.replace('=', "=3D").replace(',', "=2C"));
        let message = format!("n,,{first_bare}").into_bytes();
        (Self { algorithm, password: password.clone(), nonce, first_bare }, message)
    }

    /// Answers the server's challenge with the client's final message.
    pub fn answer(self, server_first: &[u8]) -> Result<(ClientAwaitingProof, Vec<u8>), LoginError> {
        let algorithm = self.algorithm;
        let server_first = text(server_first)?;
        let mut parts = server_first.split(',');
        let nonce = attribute(parts.next(), "r=")?;
        let salt = unbase64(attribute(parts.next(), "s=")?)?;
        let iterations = attribute(parts.next(), "i=")?
            .parse()
            .ok()
            .filter(|count| (MIN_ITERATIONS..=MAX_CLIENT_ITERATIONS).contains(count))
            .ok_or(LoginError::Malformed("the iteration count is out of range"))?;
        if !nonce.starts_with(&self.nonce) || nonce.len() == self.nonce.len() {
            return Err(LoginError::Malformed("the server's nonce doesn't extend the client's"));
        }
        let salted = algorithm.salt_password(self.password.expose(), &salt, iterations);
        let keys = Credential::from_salted_password(algorithm, &salted, &salt, iterations);
        let without_proof = format!("c=biws,r={nonce}");
        let auth_message = format!("{},{server_first},{without_proof}", self.first_bare);
        let proof = xor(
            &algorithm.hmac(&salted, b"Client Key"),
            &algorithm.hmac(&keys.stored_key, auth_message.as_bytes()),
        );
        let signature = algorithm.hmac(&keys.server_key, auth_message.as_bytes());
        let message = format!("{without_proof},p={}", BASE64.encode(proof));
        Ok((ClientAwaitingProof { signature }, message.into_bytes()))
    }
}

impl ClientAwaitingProof {
    /// Checks that the server knows the credential too.
    pub fn finish(self, server_final: &[u8]) -> Result<(), LoginError> {
        let server_final = text(server_final)?;
        if server_final.starts_with("e=") {
            return Err(LoginError::InvalidCredentials);
        }
        let signature = unbase64(attribute(server_final.split(',').next(), "v=")?)?;
        bool::from(signature.ct_eq(&self.signature))
            .then_some(())
            .ok_or(LoginError::ServerNotProven)
    }
}

/// A server that has sent its challenge.
#[derive(Debug)]
pub(crate) struct Server {
    algorithm: Algorithm,
    user: String,
    credential: Credential,
    /// The client's GS2 header, which its final message must repeat.
    header: String,
    nonce: String,
    auth_message: String,
}

impl Server {
    /// Reads the client's first message, and returns the server and its challenge.
    ///
    /// An unknown user is challenged like any other, with a salt derived from `decoy_key`, and
    /// fails only at the end.
    pub(crate) fn start(
        algorithm: Algorithm,
        client_first: &[u8],
        decoy_key: &[u8],
        lookup: impl FnOnce(&str) -> Option<Credential>,
        server_nonce: &str,
    ) -> Result<(Self, Vec<u8>), LoginError> {
        let mut parts = text(client_first)?.splitn(3, ',');
        let (Some(binding @ ("n" | "y")), Some(authorization_id), Some(bare)) =
            (parts.next(), parts.next(), parts.next())
        else {
            return Err(LoginError::Malformed("not a SCRAM message without channel binding"));
        };
        let mut parts = bare.split(',');
        let name = attribute(parts.next(), "n=")?;
        let nonce = format!("{}{server_nonce}", attribute(parts.next(), "r=")?);
        if !authorization_id.is_empty() && authorization_id.strip_prefix("a=") != Some(name) {
            return Err(LoginError::Malformed("the authorization id differs from the user name"));
        }
        let user = unescape(name)?;
        let decoy = Credential::decoy(algorithm, decoy_key, &user);
        let credential = lookup(&user).unwrap_or(decoy);
        let salt = BASE64.encode(&credential.salt);
        let challenge = format!("r={nonce},s={salt},i={}", credential.iterations);
        let header = format!("{binding},{authorization_id},");
        let auth_message = format!("{bare},{challenge}");
        Ok((
            Self { algorithm, user, credential, header, nonce, auth_message },
            challenge.into_bytes(),
        ))
    }

    /// Checks the client's proof, and returns the user's name and the server's final message.
    pub(crate) fn finish(self, client_final: &[u8]) -> Result<(String, Vec<u8>), LoginError> {
        let (without_proof, proof) = text(client_final)?
            .rsplit_once(",p=")
            .ok_or(LoginError::Malformed("the proof is missing"))?;
        let mut parts = without_proof.split(',');
        let header = unbase64(attribute(parts.next(), "c=")?)?;
        // librdkafka before 2.6.1 puts its own nonce in front a second time.
        let fresh = attribute(parts.next(), "r=")?.ends_with(&self.nonce);
        if header != self.header.as_bytes() || !fresh {
            return Err(LoginError::Malformed("the final message belongs to another login"));
        }
        let auth_message = format!("{},{without_proof}", self.auth_message);
        let Credential { stored_key, server_key, .. } = &self.credential;
        let signature = self.algorithm.hmac(stored_key, auth_message.as_bytes());
        let proof = unbase64(proof)?;
        let proven = self.algorithm.hash(&xor(&proof, &signature)).ct_eq(stored_key);
        if proof.len() != signature.len() || !bool::from(proven) {
            return Err(LoginError::InvalidCredentials);
        }
        let ours = BASE64.encode(self.algorithm.hmac(server_key, auth_message.as_bytes()));
        Ok((self.user, format!("v={ours}").into_bytes()))
    }
}

pub(crate) fn new_nonce() -> String {
    random_bytes::<18>().iter().map(|byte| format!("{byte:02x}")).collect()
}

pub(crate) fn text(message: &[u8]) -> Result<&str, LoginError> {
    str::from_utf8(message).map_err(|_| LoginError::Malformed("the message is not UTF-8"))
}

fn attribute<'a>(part: Option<&'a str>, prefix: &str) -> Result<&'a str, LoginError> {
    part.and_then(|part| part.strip_prefix(prefix))
        .filter(|value| !value.is_empty())
        .ok_or(LoginError::Malformed("a SCRAM attribute is missing"))
}

fn unbase64(value: &str) -> Result<Vec<u8>, LoginError> {
    BASE64.decode(value).map_err(|_| LoginError::Malformed("a SCRAM attribute is not base64"))
}

fn unescape(name: &str) -> Result<String, LoginError> {
    if name.split('=').skip(1).all(|rest| rest.starts_with("2C") || rest.starts_with("3D")) {
        Ok(name.replace("=2C", ",").replace("=3D", "="))
    } else {
        Err(LoginError::Malformed("the user name has an unescaped '='"))
    }
}

fn xor(left: &[u8], right: &[u8]) -> Vec<u8> {
    left.iter().zip(right).map(|(a, b)| a ^ b).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const SERVER_FIRST: &[u8] =
        b"r=rOprNGfwEbeRWgbNEkqO%hvYDpWUa2RaTCAfuxFIlj)hNlF$k0,s=W22ZaJ0SNY7soEsUEjb6gQ==,i=4096";

    fn client() -> (Client, Vec<u8>) {
        Client::start_with_nonce(
            Algorithm::Sha256,
            "user",
            &"pencil".into(),
            "rOprNGfwEbeRWgbNEkqO".into(),
        )
    }

    #[test]
    fn both_sides_reproduce_the_example_of_rfc_7677() {
        let salt = unbase64("W22ZaJ0SNY7soEsUEjb6gQ==").unwrap();
        let lookup =
            |_: &str| Some(Credential::from_password(Algorithm::Sha256, "pencil", &salt, 4096));
        let (client, first) = client();
        let nonce = "%hvYDpWUa2RaTCAfuxFIlj)hNlF$k0";
        let (server, challenge) =
            Server::start(Algorithm::Sha256, &first, b"", lookup, nonce).unwrap();
        assert_eq!(challenge, SERVER_FIRST);
        let (client, proof) = client.answer(&challenge).unwrap();
        assert!(proof.ends_with(b",p=dHzbZapWIk4jUhN+Ute9ytag9zjfMHgsqmmiz7AndVQ="));
        let (user, last) = server.finish(&proof).unwrap();
        assert_eq!(user, "user");
        assert_eq!(last, b"v=6rriTRBi23WpRR/wtup+mMhUZUn/dB5nLTJRsjl95G4=");
        assert_eq!(client.finish(&last), Ok(()));
    }

    #[test]
    fn a_server_without_the_credential_is_found_out() {
        let (client, _) = client().0.answer(SERVER_FIRST).unwrap();
        assert_eq!(client.finish(b"v=AAAA"), Err(LoginError::ServerNotProven));
    }

    #[test]
    fn a_weak_endless_or_foreign_challenge_gets_no_proof() {
        let challenge = text(SERVER_FIRST).unwrap();
        for (good, bad) in [("i=4096", "i=1"), ("i=4096", "i=2000000000"), ("r=r", "r=x")] {
            assert!(client().0.answer(challenge.replace(good, bad).as_bytes()).is_err(), "{bad}");
        }
    }
}
