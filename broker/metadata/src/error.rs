//! Refusals, in Kafka's terms.

use kafka_protocol::ResponseError;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// One of Kafka's error codes, and a message for whoever asked.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct ApiError {
    #[serde(serialize_with = "to_code", deserialize_with = "from_code")]
    pub error: ResponseError,
    pub message: String,
}

impl ApiError {
    /// Messages quote what clients sent, and must still fit a Kafka string.
    const MAX_MESSAGE_BYTES: usize = 2048;

    /// An error with this message, cut short if it is very long.
    pub fn new(error: ResponseError, message: impl Into<String>) -> Self {
        let mut message: String = message.into();
        message.truncate(message.floor_char_boundary(Self::MAX_MESSAGE_BYTES));
        Self { error, message }
    }

    pub fn code(&self) -> i16 {
        self.error.code()
    }
}

fn to_code<S: Serializer>(error: &ResponseError, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_i16(error.code())
}

fn from_code<'de, D: Deserializer<'de>>(deserializer: D) -> Result<ResponseError, D::Error> {
    let code = i16::deserialize(deserializer)?;
    Ok(ResponseError::try_from_code(code).unwrap_or(ResponseError::UnknownServerError))
}

/// Returns an [`ApiError`] from the enclosing function.
macro_rules! refuse {
    ($error:ident, $($message:tt)+) => {
        return Err($crate::ApiError::new(
            kafka_protocol::ResponseError::$error,
            format!($($message)+),
        ))
    };
}
pub(crate) use refuse;
