//! Users, as far as logins know them.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::Access;
use super::acl::numbered;

numbered! {
    /// A SCRAM mechanism.
    Mechanism { Sha256 = 1, Sha512 = 2 }
}

impl Mechanism {
    pub const ALL: [Self; 2] = [Self::Sha256, Self::Sha512];
}

/// What SCRAM stores of a password. It is enough to check one, and not enough to log in.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Credential {
    pub salt: Vec<u8>,
    pub iterations: u32,
    pub stored_key: Vec<u8>,
    pub server_key: Vec<u8>,
}

impl fmt::Debug for Credential {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("[hidden]")
    }
}

/// Sets a credential, or with none, deletes it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CredentialChange {
    pub user: String,
    pub mechanism: Mechanism,
    pub credential: Option<Credential>,
}

/// Random bytes from which every broker makes up the same salt for a user who does not exist.
///
/// Anyone can ask for such a salt, so a key that someone chose could be guessed offline.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct DecoyKey(pub [u8; 32]);

impl fmt::Debug for DecoyKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("[hidden]")
    }
}

impl Access {
    pub fn credential(&self, user: &str, mechanism: Mechanism) -> Option<&Credential> {
        self.credentials.get(&(user.to_owned(), mechanism))
    }

    /// Every credential, by user.
    pub fn credentials(&self) -> impl Iterator<Item = (&str, Mechanism, &Credential)> {
        self.credentials.iter().map(|((user, mechanism), it)| (user.as_str(), *mechanism, it))
    }

    /// It comes with the first user.
    pub fn decoy_key(&self) -> Option<&DecoyKey> {
        self.decoy_key.as_ref()
    }

    pub(crate) fn credential_count(&self) -> usize {
        self.credentials.len()
    }
}
