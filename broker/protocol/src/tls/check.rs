//! Checks a server's certificate before any listener presents it.

use std::time::Duration;

use rustls::client::danger::ServerCertVerifier;
use rustls::pki_types::{ServerName, UnixTime};
use rustls::{CertificateError, Error};

use super::verify::{Checks, Verifier};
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

/// rustls's messages include the current time, so the same fault would read differently each time.
pub(super) fn explain(error: Error) -> TlsError {
    use CertificateError::*;
    let fault = match error {
        Error::InvalidCertificate(fault) => fault,
        Error::General(reason) => return TlsError::new(reason),
        other => return TlsError::new(other),
    };
    TlsError::new(match fault {
        BadEncoding => "the certificate is damaged".to_owned(),
        Expired | ExpiredContext { .. } => "the certificate has expired".to_owned(),
        NotValidYet | NotValidYetContext { .. } => "the certificate is not valid yet".to_owned(),
        UnknownIssuer | BadSignature => "none of the CAs has signed the certificate".to_owned(),
        NotValidForNameContext { expected, .. } => {
            format!("the certificate does not cover {}", expected.to_str())
        }
        other => other.to_string(),
    })
}
