//! The requests of transactional producers, and of those who look after them.

pub mod admin;
pub mod offsets;
pub mod producer;
pub mod writes;

use super::{Outcome, code};
