//! The requests of transactional producers, and of those who look after them.

pub mod admin;
pub mod offsets;
pub mod producer;
pub mod writes;

use kafka_protocol::ResponseError;

type Outcome<T = ()> = Result<T, ResponseError>;

fn code<T>(outcome: &Outcome<T>) -> i16 {
    outcome.as_ref().err().map_or(0, ResponseError::code)
}
