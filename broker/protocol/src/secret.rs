//! Text that must stay out of logs, and the randomness that logins need.

use std::fmt;

use derive_more::From;
use ring::rand::{SecureRandom, SystemRandom};

/// A password or a shared key. It has no `Display`, and its `Debug` hides it.
#[derive(Clone, From, PartialEq, Eq)]
#[from(String, &str)]
pub struct Secret(String);

impl Secret {
    /// The text itself.
    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("[hidden]")
    }
}

pub(crate) fn random_bytes<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    SystemRandom::new().fill(&mut bytes).expect("the operating system supplies random bytes");
    bytes
}
