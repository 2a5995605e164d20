use std::io;
use std::time::Duration;

use crate::CodecError;

/// Why a call failed. Errors that a broker reports inside a response are not among these.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Nothing was sent.
    #[error("can't connect to {address}: {cause}")]
    Connect { address: String, cause: io::Error },
    /// The broker may or may not have acted on the request.
    #[error("lost the connection to {address}: {cause}")]
    Disconnected { address: String, cause: io::Error },
    /// The broker may or may not have acted on the request.
    #[error("no answer from {address} within {timeout:?}")]
    TimedOut { address: String, timeout: Duration },
    #[error("TLS with {address} failed: {reason}")]
    Tls { address: String, reason: String },
    #[error("can't log in to {address}: {reason}")]
    Login { address: String, reason: String },
    /// Nothing was sent, and the connection stays usable.
    #[error("{address} supports no version of {api} that this client does")]
    Unsupported { address: String, api: String },
    /// Nothing was sent, and the connection stays usable.
    #[error(transparent)]
    Request(CodecError),
    #[error("bad answer from {address}: {reason}")]
    Response { address: String, reason: String },
}

impl Error {
    /// Whether the same call on a new connection may succeed with nothing reconfigured.
    pub fn is_retriable(&self) -> bool {
        matches!(self, Self::Connect { .. } | Self::Disconnected { .. } | Self::TimedOut { .. })
    }

    /// Tells apart, in a failed read, write or handshake, what a new connection can't cure.
    pub(super) fn from_io(address: &str, cause: io::Error) -> Self {
        let address = address.to_owned();
        if let Some(reason) = crate::tls::cause_of(&cause) {
            Self::Tls { address, reason: reason.to_string() }
        } else if cause.kind() == io::ErrorKind::InvalidData {
            Self::Response { address, reason: cause.to_string() }
        } else {
            Self::Disconnected { address, cause }
        }
    }
}
