//! The client's side of a Kafka login.

use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use bytes::Bytes;
use itertools::Itertools;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::{SaslAuthenticateRequest, SaslHandshakeRequest};
use tokio::time::Instant;

use super::{Connection, Error};
use crate::Secret;
use crate::sasl::Mechanism;
use crate::scram::{self, Algorithm};

/// How a client logs in by SASL.
#[derive(Debug, Clone)]
pub enum Login {
    Plain { user: String, password: Secret },
    Scram { algorithm: Algorithm, user: String, password: Secret },
    Token(Arc<dyn TokenLogin>),
}

/// A login by one message, whose proof comes from elsewhere and expires.
pub trait TokenLogin: fmt::Debug + Send + Sync {
    /// The name in SaslHandshake.
    fn mechanism(&self) -> &'static str;

    /// The message for the broker of this name.
    fn message<'a>(&'a self, host: &'a str) -> TokenFuture<'a>;

    /// A broker has refused the last message, so the next should have a new proof.
    fn forget(&self) {}
}

/// A message of a [`TokenLogin`] in the making.
pub type TokenFuture<'a> = Pin<Box<dyn Future<Output = Result<Vec<u8>, TokenError>> + Send + 'a>>;

/// Why there is no proof to log in with.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum TokenError {
    /// Asking again may help.
    #[error("{0}")]
    Unavailable(String),
    #[error("{0}")]
    Refused(String),
}

impl Login {
    /// Logs in to Evenkeel's brokers as the user whose password is the cluster secret.
    pub fn with_cluster_secret(secret: &str) -> Self {
        let user = "evenkeel-cluster".to_owned();
        Self::Scram { algorithm: Algorithm::Sha256, user, password: secret.into() }
    }

    /// By SCRAM if that is the mechanism, and else by PLAIN.
    pub fn with_password(mechanism: Mechanism, user: &str, password: &str) -> Self {
        let (user, password) = (user.to_owned(), password.into());
        match mechanism {
            Mechanism::Scram(algorithm) => Self::Scram { algorithm, user, password },
            _ => Self::Plain { user, password },
        }
    }
}

impl Connection {
    pub(super) async fn log_in(&mut self, login: &Login) -> Result<(), Error> {
        match login {
            Login::Plain { user, password } => {
                self.sasl_handshake(Mechanism::Plain.name()).await?;
                let token = format!("\0{user}\0{}", password.expose());
                self.sasl_authenticate(token.into_bytes()).await.map(drop)
            }
            Login::Scram { algorithm, user, password } => {
                self.sasl_handshake(Mechanism::Scram(*algorithm).name()).await?;
                let (client, first) = scram::Client::start(*algorithm, user, password);
                let challenge = self.sasl_authenticate(first).await?;
                let (client, proof) = client.answer(&challenge).map_err(|e| self.login_error(e))?;
                let server_final = self.sasl_authenticate(proof).await?;
                client.finish(&server_final).map_err(|e| self.login_error(e))
            }
            Login::Token(login) => self.log_in_by_token(&**login).await,
        }
    }

    async fn log_in_by_token(&mut self, login: &dyn TokenLogin) -> Result<(), Error> {
        self.sasl_handshake(login.mechanism()).await?;
        let host = self.address.rsplit_once(':').map_or(&*self.address, |(host, _)| host);
        let message = login.message(host).await.map_err(|error| match error {
            TokenError::Refused(why) => self.login_error(why),
            TokenError::Unavailable(why) => {
                Error::Connect { address: self.address.clone(), cause: io::Error::other(why) }
            }
        })?;
        let mut answer = self.sasl_authenticate(message).await;
        // RFC 7628 has a refusal come as a challenge.
        if let Ok(refusal) = &answer
            && !refusal.is_empty()
            && login.mechanism() == Mechanism::OAuthBearer.name()
        {
            let said = String::from_utf8_lossy(refusal).replace(char::is_control, " ");
            answer = Err(self.login_error(format!("it refuses the token: {said:.200}")));
        }
        if matches!(answer, Err(Error::Login { .. })) {
            login.forget();
        }
        answer.map(drop)
    }

    async fn sasl_handshake(&mut self, mechanism: &'static str) -> Result<(), Error> {
        const NO_LOGIN: &str = "this listener takes no login";
        if self.version_of::<SaslHandshakeRequest>().is_none() {
            return Err(self.login_error(NO_LOGIN));
        }
        let request = SaslHandshakeRequest::default().with_mechanism(mechanism.into());
        let response = self.send(&request).await?;
        match ResponseError::try_from_code(response.error_code) {
            None => Ok(()),
            Some(ResponseError::IllegalSaslState) => Err(self.login_error(NO_LOGIN)),
            Some(ResponseError::UnsupportedSaslMechanism) => {
                let offered = response.mechanisms.iter().join(", ");
                Err(self.login_error(format!("it offers [{offered}], not {mechanism}")))
            }
            Some(error) => Err(self.login_error(error)),
        }
    }

    async fn sasl_authenticate(&mut self, token: Vec<u8>) -> Result<Bytes, Error> {
        let request = SaslAuthenticateRequest::default().with_auth_bytes(token.into());
        let (began, response) = (Instant::now(), self.send(&request).await?);
        let lifetime_ms = u64::try_from(response.session_lifetime_ms).ok().filter(|&ms| ms > 0);
        self.renew_at = lifetime_ms.and_then(|ms| began.checked_add(Duration::from_millis(ms / 2)));
        match (ResponseError::try_from_code(response.error_code), response.error_message) {
            (None, _) => Ok(response.auth_bytes),
            (Some(_), Some(message)) if !message.is_empty() => Err(self.login_error(message)),
            (Some(error), _) => Err(self.login_error(error)),
        }
    }

    fn login_error(&self, reason: impl ToString) -> Error {
        Error::Login { address: self.address.clone(), reason: reason.to_string() }
    }
}
