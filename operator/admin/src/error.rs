//! Why a call failed, and whether to try again.

use std::time::Duration;

use evenkeel_planner::{BrokerId, Failure, FailureKind};
use evenkeel_protocol::client;
use kafka_protocol::{ResponseError, protocol::StrBytes};

/// Why a call failed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The connection failed.
    #[error(transparent)]
    Client(#[from] client::Error),
    /// A broker was given up on, so as not to hold up the rest.
    #[error("no answer from {address} within {waited:?}")]
    Slow { address: String, waited: Duration },
    /// The cluster answered with an error.
    #[error("{message}")]
    Response { code: ResponseError, message: String },
    /// The answer left out what was asked about.
    #[error("the broker's answer left it out")]
    Incomplete,
    /// The request is for one broker, which doesn't run.
    #[error("broker {0} is not running")]
    BrokerDown(BrokerId),
    /// There is no address to try.
    #[error("no broker is running, or none is known")]
    NoBrokers,
}

impl Error {
    /// Whether trying again is likely to help.
    pub fn kind(&self) -> FailureKind {
        use ResponseError::*;
        match self {
            Self::Client(client::Error::Login { .. })
            | Self::Response {
                code: ClusterAuthorizationFailed | TopicAuthorizationFailed, ..
            } => FailureKind::Denied,
            Self::Client(client::Error::Unsupported { .. } | client::Error::Request(_)) => {
                FailureKind::Refused
            }
            Self::Response { code: BrokerNotAvailable | ReassignmentInProgress, .. } => {
                FailureKind::Transient
            }
            Self::Response { code, .. } if !code.is_retriable() => FailureKind::Refused,
            _ => FailureKind::Transient,
        }
    }

    pub(crate) fn failure(&self) -> Failure {
        Failure { kind: self.kind(), message: self.to_string() }
    }
}

/// Turns an answer's error code, and its message if it has one, into a result.
pub(crate) fn check(code: i16, message: Option<&StrBytes>) -> Result<(), Error> {
    let Some(code) = ResponseError::try_from_code(code) else { return Ok(()) };
    let message = message.filter(|message| !message.is_empty());
    Err(Error::Response {
        code,
        message: message.map_or_else(|| code.to_string(), |m| m.to_string()),
    })
}

/// Like [`check`], but `already` means that what was asked for is so.
pub(crate) fn check_unless(
    already: ResponseError,
    code: i16,
    message: Option<&StrBytes>,
) -> Result<(), Error> {
    if code == already.code() { Ok(()) } else { check(code, message) }
}
