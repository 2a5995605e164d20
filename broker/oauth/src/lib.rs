//! Tokens: getting them from an issuer, and checking them by its keys.

mod client_credentials;
mod http;
mod issuer;
pub mod jwt;

pub use client_credentials::ClientCredentials;
pub use http::{Http, is_loopback};
pub use issuer::Issuer;
pub use reqwest::Url;
