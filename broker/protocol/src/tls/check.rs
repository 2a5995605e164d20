//! Checks a server's certificate before any listener presents it.

use std::time::Duration;

use rustls::client::danger::ServerCertVerifier;
use rustls::pki_types::{ServerName, UnixTime};

use super::clients::ClientVerifier;
use super::explain::explain;
use super::verify::{self, Checks, Verifier};
use super::{Identity, TlsError, pem};

/// Whether a client that trusts `authorities` and dials each of `hosts` would accept a server with
/// this chain and key, at `unix_seconds`. All three are PEM.
pub fn check_certificate(
    chain: &[u8],
    key: &[u8],
    authorities: &[u8],
    hosts: &[String],
    unix_seconds: u64,
) -> Result<(), TlsError> {
    let identity = Identity::from_pem(chain, key)?;
    identity.resolver()?;
    let chain = identity.chain;
    verify::parse(&chain[0]).map_err(explain)?;
    let trusted = pem::certificates(authorities)?;
    let now = UnixTime::since_unix_epoch(Duration::from_secs(unix_seconds));
    let verify = |verifier: &Verifier, host: &str| {
        let name = ServerName::try_from(host)
            .map_err(|_| TlsError::new(format!("{host} is no valid host name")))?;
        let verified = verifier.verify_server_cert(&chain[0], &chain[1..], &name, &[], now);
        verified.map(drop).map_err(explain)
    };
    verify(&Verifier::new(trusted.clone(), Checks::Issuer)?, "unchecked")?;
    let by_name = Verifier::new(trusted, Checks::IssuerAndName)?;
    hosts.iter().try_for_each(|host| verify(&by_name, host))
}

/// Whether servers, or `for_clients` clients, could be checked by the authorities in this PEM text.
pub fn check_authorities(authorities: &[u8], for_clients: bool) -> Result<(), TlsError> {
    let trusted = pem::certificates(authorities)?;
    match for_clients {
        true => ClientVerifier::new(trusted).map(drop),
        false => Verifier::new(trusted, Checks::Issuer).map(drop),
    }
}
