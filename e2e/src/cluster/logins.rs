//! How clients log in to a cluster.

use std::fs;
use std::path::PathBuf;

use anyhow::Result;
use evenkeel_protocol::client::{ClientConfig, Login};
use evenkeel_protocol::sasl::Mechanism;
use evenkeel_protocol::scram::Algorithm;

use super::Cluster;
use crate::authority::Authority;
use crate::client::Client;

/// The password of `admin`, in a cluster with logins.
pub const ADMIN_PASSWORD: &str = "the-admins-own-words";

pub(super) fn scram(user: &str, password: &str) -> Login {
    let mechanism = Mechanism::Scram(Algorithm::Sha256);
    Login::with_password(mechanism, user, password)
}

impl Cluster {
    /// How to connect as this user, by SCRAM-SHA-256.
    pub fn config_for(&self, user: &str, password: &str) -> ClientConfig {
        ClientConfig { sasl: Some(scram(user, password)), ..self.client_config() }
    }

    /// A client that logs in as this user.
    pub fn client_as(&self, user: &str, password: &str) -> Client {
        self.client().with_config(self.config_for(user, password))
    }

    /// From their next start, the brokers take this authority's certificates as logins. Returns the
    /// file that they read it from.
    pub fn trust_clients_of(&mut self, authority: &Authority) -> Result<PathBuf> {
        let file = self.dir().join("client-ca.crt");
        fs::write(&file, authority.pem())?;
        for id in self.ids() {
            self.broker_mut(id).flags.push(format!("--tls-client-ca={}", file.display()));
        }
        Ok(file)
    }

    /// A client that does not log in.
    pub fn stranger(&self) -> Client {
        self.client().with_config(ClientConfig { sasl: None, ..self.client_config() })
    }
}
