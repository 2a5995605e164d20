//! The crate through its public API, on real sockets and files.

#![allow(clippy::unwrap_used)]

mod client;
mod properties;
mod sasl;
mod stream;
mod support;
mod trust;
