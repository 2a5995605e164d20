//! Small JSON answers over HTTP, within limits of time and size.

use std::net::IpAddr;
use std::time::Duration;

use evenkeel_protocol::tls::{self, Checks, ClientTls};
use reqwest::redirect::Policy;
use reqwest::{Client, RequestBuilder, StatusCode, Url};

const TIMEOUT: Duration = Duration::from_secs(5);
const MAX_BYTES: usize = 1 << 20;

/// Asks an issuer.
#[derive(Clone, Debug, Default)]
pub struct Http {
    /// `None` trusts the system's authorities.
    pub trust: Option<ClientTls>,
}

/// Whether the URL's host is this machine.
pub fn is_loopback(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost" || host.parse().is_ok_and(|address: IpAddr| address.is_loopback())
}

impl Http {
    /// Sends the request that `make` builds for `url`. An error is a cause, and quotes no answer.
    pub(crate) async fn send(
        &self,
        url: &Url,
        make: impl FnOnce(Client, Url) -> RequestBuilder,
    ) -> Result<(StatusCode, Vec<u8>), String> {
        let mut response = make(self.client(url)?, url.clone()).send().await.map_err(cause)?;
        let mut body = Vec::new();
        while let Some(chunk) = response.chunk().await.map_err(cause)? {
            if body.len() + chunk.len() > MAX_BYTES {
                return Err("its answer is larger than 1 MiB".into());
            }
            body.extend(chunk);
        }
        Ok((response.status(), body))
    }

    /// A new one each time, since calls are minutes apart and the authorities' file may change.
    fn client(&self, url: &Url) -> Result<Client, String> {
        let tls = match &self.trust {
            Some(trust) => Ok(trust.clone()),
            None if url.scheme() == "http" => ClientTls::new(Vec::new(), Checks::Nothing, None),
            None => {
                let system = rustls_native_certs::load_native_certs().certs;
                ClientTls::new(system, Checks::IssuerAndName, None)
            }
        };
        let tls = tls.map_err(|error| format!("the system's CAs: {error}"))?.config();
        // A redirect could lead to plain HTTP, or take a secret to another host.
        let builder = Client::builder().redirect(Policy::none()).timeout(TIMEOUT);
        let builder = builder.tls_backend_preconfigured((*tls).clone());
        if is_loopback(url) { builder.no_proxy() } else { builder }.build().map_err(cause)
    }
}

fn cause(error: reqwest::Error) -> String {
    if error.is_timeout() {
        return format!("no answer within {TIMEOUT:?}");
    }
    let error: &dyn std::error::Error = &error.without_url();
    let root = std::iter::successors(Some(error), |it| it.source()).last().unwrap_or(error);
    tls::cause_of(error).map_or_else(|| root.to_string(), |why| why.to_string())
}
