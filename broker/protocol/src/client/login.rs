//! The client's side of a Kafka login.

use bytes::Bytes;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::{SaslAuthenticateRequest, SaslHandshakeRequest};

use super::{Connection, Error, Login};
use crate::sasl::Mechanism;
use crate::scram;

impl Connection {
    pub(super) async fn log_in(&mut self, login: &Login) -> Result<(), Error> {
        self.choose(login.mechanism).await?;
        match login.mechanism {
            Mechanism::Plain => {
                let token = format!("\0{}\0{}", login.user, login.password.expose());
                self.exchange(token.into_bytes()).await.map(drop)
            }
            Mechanism::Scram(algorithm) => {
                let (client, first) = scram::Client::start(algorithm, &login.user, &login.password);
                let challenge = self.exchange(first).await?;
                let (client, proof) = client.answer(&challenge).map_err(|e| self.refused(e))?;
                let outcome = self.exchange(proof).await?;
                client.finish(&outcome).map_err(|e| self.refused(e))
            }
        }
    }

    async fn choose(&mut self, mechanism: Mechanism) -> Result<(), Error> {
        const NO_LOGIN: &str = "this listener takes no login";
        if self.version_of::<SaslHandshakeRequest>().is_none() {
            return Err(self.refused(NO_LOGIN));
        }
        let request = SaslHandshakeRequest::default().with_mechanism(mechanism.name().into());
        let response = self.send(&request).await?;
        match ResponseError::try_from_code(response.error_code) {
            None => Ok(()),
            Some(ResponseError::IllegalSaslState) => Err(self.refused(NO_LOGIN)),
            Some(ResponseError::UnsupportedSaslMechanism) => {
                let offered: Vec<_> = response.mechanisms.iter().map(|m| m.as_str()).collect();
                Err(self.refused(format!("it offers [{}], not {mechanism}", offered.join(", "))))
            }
            Some(error) => Err(self.refused(error)),
        }
    }

    async fn exchange(&mut self, token: Vec<u8>) -> Result<Bytes, Error> {
        let request = SaslAuthenticateRequest::default().with_auth_bytes(token.into());
        let response = self.send(&request).await?;
        match (ResponseError::try_from_code(response.error_code), response.error_message) {
            (None, _) => Ok(response.auth_bytes),
            (Some(_), Some(message)) if !message.is_empty() => Err(self.refused(message)),
            (Some(error), _) => Err(self.refused(error)),
        }
    }

    fn refused(&self, reason: impl ToString) -> Error {
        Error::Login { address: self.address.clone(), reason: reason.to_string() }
    }
}
