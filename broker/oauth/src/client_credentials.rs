//! Gets access tokens by OAuth's client credentials grant (RFC 6749), and renews them in time.

use std::time::Duration;

use evenkeel_protocol::Secret;
use evenkeel_protocol::client::TokenError;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::header::{ACCEPT, CONTENT_TYPE};
use reqwest::{StatusCode, Url};
use serde_json::Value;
use tokio::sync::Mutex;
use tokio::time::Instant;

use crate::{Http, jwt};

const ENCODED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'*');
/// For a token that doesn't say how long it lasts, and the most for one that does.
const LIFETIMES: [Duration; 2] = [Duration::from_secs(60), Duration::from_secs(86_400)];
/// The least time between two requests, while the issuer fails.
const RETRY_AFTER: Duration = Duration::from_secs(1);

/// A client of an issuer.
#[derive(Debug)]
pub struct ClientCredentials {
    url: Url,
    http: Http,
    id: String,
    secret: Secret,
    form: String,
    cached: Mutex<Cached>,
}

#[derive(Debug, Default)]
struct Cached {
    /// With the time at which it expires.
    token: Option<(Secret, Instant)>,
    failure: Option<TokenError>,
    ask_at: Option<Instant>,
}

impl ClientCredentials {
    /// `parameters`, such as `scope`, go into each request. The id and the secret are sent as
    /// they are, as Kafka's clients send them, unless `urlencodes`.
    pub fn new(
        url: Url,
        http: Http,
        (id, secret): (&str, &str),
        urlencodes: bool,
        parameters: &[(&str, &str)],
    ) -> Self {
        let encode = |text| utf8_percent_encode(text, ENCODED).to_string();
        let [id, secret] = [id, secret].map(|it| if urlencodes { encode(it) } else { it.into() });
        let parameters =
            parameters.iter().map(|(name, value)| format!("&{name}={}", encode(value)));
        let form = format!("grant_type=client_credentials{}", String::from_iter(parameters));
        Self { url, http, id, secret: secret.into(), form, cached: Mutex::default() }
    }

    /// A token with a fifth or more of its life left; or, while the issuer fails, any that is valid.
    pub async fn token(&self) -> Result<Secret, TokenError> {
        let mut cached = self.cached.lock().await;
        let began = Instant::now();
        if cached.ask_at.is_none_or(|at| at <= began) {
            match self.ask().await {
                Ok((token, lifetime)) => {
                    let ask_at = Some(began + lifetime * 4 / 5);
                    *cached =
                        Cached { token: Some((token, began + lifetime)), failure: None, ask_at };
                }
                Err(error) => {
                    (cached.failure, cached.ask_at) =
                        (Some(error), Some(Instant::now() + RETRY_AFTER))
                }
            }
        }
        let Cached { token, failure, .. } = &*cached;
        let valid =
            token.as_ref().filter(|(_, expiry)| failure.is_none() || Instant::now() < *expiry);
        let none = || TokenError::Unavailable("the last token was refused".into());
        valid.map(|(token, _)| token.clone()).ok_or_else(|| failure.clone().unwrap_or_else(none))
    }

    /// Has a new token asked for soon, since the issuer may have changed its keys.
    pub fn forget(&self) {
        if let Ok(mut cached) = self.cached.try_lock() {
            cached.ask_at = cached.ask_at.min(Some(Instant::now() + RETRY_AFTER));
        }
    }

    async fn ask(&self) -> Result<(Secret, Duration), TokenError> {
        let asking = self.http.send(&self.url, |client, url| {
            let request = client.post(url).basic_auth(&self.id, Some(self.secret.expose()));
            let request = request.header(CONTENT_TYPE, "application/x-www-form-urlencoded");
            request.header(ACCEPT, "application/json").body(self.form.clone())
        });
        let issuer = format!("the issuer at {}", self.url.origin().ascii_serialization());
        let unavailable = |why| TokenError::Unavailable(format!("no token from {issuer}: {why}"));
        let (status, body) = asking.await.map_err(unavailable)?;
        let answer: Value = serde_json::from_slice(&body).unwrap_or_default();
        if status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS {
            return Err(unavailable(format!("it answers {status}")));
        }
        let token = answer["access_token"].as_str().filter(|_| status.is_success());
        let Some(token) = token.filter(|token| token.bytes().all(|it| it.is_ascii_graphic()))
        else {
            // Only OAuth's own code: the URL may be that of a page which its author may not read.
            let is_code = |it: &&str| {
                it.len() < 40 && it.bytes().all(|b| b.is_ascii_lowercase() || b == b'_')
            };
            let code = answer["error"].as_str().filter(is_code).unwrap_or("no access_token");
            return Err(TokenError::Refused(format!("{issuer} answers {status}, with {code}")));
        };
        // Some issuers write the number as text.
        let said = &answer["expires_in"];
        let said = said.as_u64().or_else(|| said.as_str()?.parse().ok()).map(Duration::from_secs);
        let left_ms =
            jwt::unchecked_expiry_ms(token).map(|ms| ms.saturating_sub(evenkeel_host::unix_ms()));
        let left = left_ms.and_then(|ms| u64::try_from(ms).ok()).map(Duration::from_millis);
        let [usual, most] = LIFETIMES;
        Ok((token.into(), said.into_iter().chain(left).min().unwrap_or(usual).min(most)))
    }
}
