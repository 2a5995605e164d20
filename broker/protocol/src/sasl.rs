//! The server's side of a Kafka login, without I/O.
//!
//! A connection passes SaslHandshake to [`ServerSession::handshake`]. After version 1 the tokens
//! come in SaslAuthenticate requests; after version 0 they come as bare frames, for as long as
//! [`ServerSession::expects_raw_token`]. After sending each answer, the caller closes the
//! connection if [`ServerSession::has_failed`].
//!
//! Checking a bearer token may take I/O, so the caller does it: while
//! [`ServerSession::awaits_bearer`], it passes its verdict to [`ServerSession::judge_bearer`] first.

use std::mem;

use derive_more::Display;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::{
    SaslAuthenticateRequest, SaslAuthenticateResponse, SaslHandshakeRequest, SaslHandshakeResponse,
};

use crate::Secret;
use crate::scram::{self, Algorithm, Credential, LoginError};

/// A way to log in.
#[derive(Debug, Clone, Copy, Display, PartialEq, Eq, Hash)]
#[display("{}", self.name())]
pub enum Mechanism {
    /// Sends the password itself: offer it only under TLS.
    Plain,
    Scram(Algorithm),
    /// Sends a token that anyone could use again: likewise.
    OAuthBearer,
}

impl Mechanism {
    /// Those that take a password, for a listener with TLS.
    pub const PASSWORDS: &[Self] =
        &[Self::Scram(Algorithm::Sha256), Self::Scram(Algorithm::Sha512), Self::Plain];
    /// The mechanisms that are safe without TLS.
    pub const SCRAM: &[Self] = &[Self::Scram(Algorithm::Sha256), Self::Scram(Algorithm::Sha512)];

    /// The name in SaslHandshake and in `sasl.mechanism`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Plain => "PLAIN",
            Self::Scram(Algorithm::Sha256) => "SCRAM-SHA-256",
            Self::Scram(Algorithm::Sha512) => "SCRAM-SHA-512",
            Self::OAuthBearer => "OAUTHBEARER",
        }
    }

    /// The mechanism of that name, if it is supported.
    pub fn from_name(name: &str) -> Option<Self> {
        Self::PASSWORDS.iter().copied().chain([Self::OAuthBearer]).find(|it| it.name() == name)
    }
}

/// Finds a user's stored credential. PLAIN passwords are checked against these too.
pub type Lookup<'a> = &'a dyn Fn(&str, Algorithm) -> Option<Credential>;

/// Whom a token stands for, and for how much longer.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Bearer {
    pub user: String,
    pub lifetime_ms: i64,
}

/// One connection's login.
#[derive(Debug)]
pub struct ServerSession {
    offered: Vec<Mechanism>,
    decoy_key: Secret,
    raw_tokens: bool,
    state: LoginState,
    /// The last token that it logged in with. Its user may log in again (KIP-368).
    bearer: Option<Bearer>,
}

#[derive(Debug)]
enum LoginState {
    New,
    Chosen(Mechanism),
    Challenged(Box<scram::Server>),
    Judged(Result<Bearer, LoginError>),
    LoggedIn(String),
    Failed,
}

impl ServerSession {
    /// `decoy_key` makes up salts for unknown users. It should be the same on every broker and
    /// across restarts, as real salts are.
    pub fn new(offered: &[Mechanism], decoy_key: Secret) -> Self {
        let (offered, state) = (offered.to_vec(), LoginState::New);
        Self { offered, decoy_key, raw_tokens: false, state, bearer: None }
    }

    /// Who has logged in, once someone has.
    pub fn user(&self) -> Option<&str> {
        match &self.state {
            LoginState::LoggedIn(user) => Some(user),
            LoginState::Failed => None,
            _ => self.bearer.as_ref().map(|bearer| bearer.user.as_str()),
        }
    }

    /// Whether the next token is one for [`bearer_token`].
    pub fn awaits_bearer(&self) -> bool {
        matches!(self.state, LoginState::Chosen(Mechanism::OAuthBearer))
    }

    /// Says what the token of the next [`step`](Self::step) proves. Returns the verdict that counts.
    pub fn judge_bearer(
        &mut self,
        verdict: Result<Bearer, LoginError>,
    ) -> Result<Bearer, LoginError> {
        let verdict = verdict.and_then(|bearer| match self.user() {
            Some(earlier) if earlier != bearer.user => {
                Err(LoginError::Token("the new token is another user's"))
            }
            _ => Ok(bearer),
        });
        if self.awaits_bearer() {
            self.state = LoginState::Judged(verdict.clone());
        }
        verdict
    }

    /// Whether the connection is to be closed. There is no second attempt.
    pub fn has_failed(&self) -> bool {
        matches!(self.state, LoginState::Failed)
    }

    /// Whether the next frame is a token for [`step`](Self::step), not a request.
    pub fn expects_raw_token(&self) -> bool {
        self.raw_tokens && self.is_under_way()
    }

    fn is_under_way(&self) -> bool {
        matches!(
            self.state,
            LoginState::Chosen(_) | LoginState::Challenged(_) | LoginState::Judged(_)
        )
    }

    /// Answers SaslHandshake.
    pub fn handshake(
        &mut self,
        request: &SaslHandshakeRequest,
        version: i16,
    ) -> SaslHandshakeResponse {
        let chosen = Mechanism::from_name(&request.mechanism).filter(|m| self.offered.contains(m));
        let error_code = match (&self.state, chosen) {
            (LoginState::New, Some(mechanism)) => {
                self.state = LoginState::Chosen(mechanism);
                self.raw_tokens = version == 0;
                0
            }
            (LoginState::LoggedIn(_), Some(Mechanism::OAuthBearer))
                if self.bearer.is_some() && version > 0 =>
            {
                (self.state, self.raw_tokens) = (LoginState::Chosen(Mechanism::OAuthBearer), false);
                0
            }
            (LoginState::New, None) => self.refuse(ResponseError::UnsupportedSaslMechanism),
            _ => self.refuse(ResponseError::IllegalSaslState),
        };
        SaslHandshakeResponse::default()
            .with_error_code(error_code)
            .with_mechanisms(self.offered.iter().map(|m| m.name().into()).collect())
    }

    /// Answers SaslAuthenticate. Checking a PLAIN password takes milliseconds.
    pub fn authenticate(
        &mut self,
        request: &SaslAuthenticateRequest,
        lookup: Lookup<'_>,
    ) -> SaslAuthenticateResponse {
        let response = SaslAuthenticateResponse::default();
        if !self.is_under_way() {
            return response
                .with_error_code(self.refuse(ResponseError::IllegalSaslState))
                .with_error_message(Some("no login is under way on this connection".into()));
        }
        match self.step(&request.auth_bytes, lookup) {
            Ok(token) => response
                .with_error_message(None)
                .with_auth_bytes(token.into())
                .with_session_lifetime_ms(self.bearer.as_ref().map_or(0, |it| it.lifetime_ms)),
            Err(error) => response
                .with_error_code(ResponseError::SaslAuthenticationFailed.code())
                .with_error_message(Some(format!("Authentication failed: {error}").into())),
        }
    }

    /// Returns the response to one token. After a version 0 handshake, the caller sends it as a
    /// bare frame, even if it is empty.
    pub fn step(&mut self, token: &[u8], lookup: Lookup<'_>) -> Result<Vec<u8>, LoginError> {
        let decoy_key = self.decoy_key.expose().as_bytes();
        let (state, answer) = match mem::replace(&mut self.state, LoginState::Failed) {
            LoginState::Chosen(Mechanism::Plain) => {
                (LoginState::LoggedIn(check_plain(token, decoy_key, lookup)?), Vec::new())
            }
            LoginState::Chosen(Mechanism::Scram(algorithm)) => {
                let (lookup, nonce) = (|user: &str| lookup(user, algorithm), scram::new_nonce());
                let (server, challenge) =
                    scram::Server::start(algorithm, token, decoy_key, lookup, &nonce)?;
                (LoginState::Challenged(Box::new(server)), challenge)
            }
            LoginState::Challenged(server) => {
                let (user, proof) = server.finish(token)?;
                (LoginState::LoggedIn(user), proof)
            }
            LoginState::Judged(verdict) => {
                (LoginState::LoggedIn(self.bearer.insert(verdict?).user.clone()), Vec::new())
            }
            _ => return Err(LoginError::Malformed("no login is under way")),
        };
        self.state = state;
        Ok(answer)
    }

    /// As in Kafka, a stray request doesn't end a session that has logged in.
    fn refuse(&mut self, error: ResponseError) -> i16 {
        if self.user().is_none() {
            self.state = LoginState::Failed;
        }
        error.code()
    }
}

/// The first message of OAUTHBEARER (RFC 7628), with these extensions (KIP-342).
pub fn bearer_message(token: &str, extensions: &[(String, String)]) -> Vec<u8> {
    let extensions = extensions.iter().map(|(name, value)| format!("{name}={value}\x01"));
    format!("n,,\x01auth=Bearer {token}\x01{}\x01", String::from_iter(extensions)).into_bytes()
}

/// The token in such a message, and the user that the client asks to act as, if it names one.
pub fn bearer_token(message: &[u8]) -> Result<(&str, Option<&str>), LoginError> {
    let malformed = LoginError::Malformed("an OAUTHBEARER message needs auth=Bearer and a token");
    let mut parts = scram::text(message)?.split('\x01');
    let header = parts.next().and_then(|header| header.strip_prefix("n,")?.strip_suffix(','));
    let auth = parts.find_map(|part| part.strip_prefix("auth=")?.split_once(' '));
    match header.zip(auth) {
        Some((acts_as, (scheme, token))) if scheme.eq_ignore_ascii_case("bearer") => {
            Ok((token.trim(), acts_as.strip_prefix("a=")))
        }
        _ => Err(malformed),
    }
}

fn check_plain(token: &[u8], decoy_key: &[u8], lookup: Lookup<'_>) -> Result<String, LoginError> {
    let mut parts = scram::text(token)?.splitn(3, '\0');
    let (Some(authorization_id), Some(user), Some(password)) =
        (parts.next(), parts.next(), parts.next())
    else {
        return Err(LoginError::Malformed("a PLAIN message has three parts"));
    };
    if !authorization_id.is_empty() && authorization_id != user {
        return Err(LoginError::Malformed("the authorization id differs from the user name"));
    }
    // Both hashes are always computed, so that the time taken doesn't reveal which the user has.
    let matches = [Algorithm::Sha256, Algorithm::Sha512].map(|algorithm| {
        let decoy = Credential::decoy(algorithm, decoy_key, user);
        lookup(user, algorithm).unwrap_or(decoy).matches(algorithm, password)
    });
    matches.contains(&true).then(|| user.to_owned()).ok_or(LoginError::InvalidCredentials)
}
