//! The client's side of a Kafka login.

use bytes::Bytes;
use itertools::Itertools;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::{SaslAuthenticateRequest, SaslHandshakeRequest};

use super::{Connection, Error, Login};
use crate::sasl::Mechanism;
use crate::scram;

impl Connection {
    pub(super) async fn log_in(&mut self, login: &Login) -> Result<(), Error> {
        self.sasl_handshake(login.mechanism).await?;
        match login.mechanism {
            Mechanism::Plain => {
                let token = format!("\0{}\0{}", login.user, login.password.expose());
                self.sasl_authenticate(token.into_bytes()).await.map(drop)
            }
            Mechanism::Scram(algorithm) => {
                let (client, first) = scram::Client::start(algorithm, &login.user, &login.password);
                let challenge = self.sasl_authenticate(first).await?;
                let (client, proof) = client.answer(&challenge).map_err(|e| self.login_error(e))?;
                let server_final = self.sasl_authenticate(proof).await?;
                client.finish(&server_final).map_err(|e| self.login_error(e))
            }
        }
    }

    async fn sasl_handshake(&mut self, mechanism: Mechanism) -> Result<(), Error> {
        const NO_LOGIN: &str = "this listener takes no login";
        if self.version_of::<SaslHandshakeRequest>().is_none() {
            return Err(self.login_error(NO_LOGIN));
        }
        let request = SaslHandshakeRequest::default().with_mechanism(mechanism.name().into());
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
        let response = self.send(&request).await?;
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
