//! Keeps an OpenID Connect issuer's keys, and checks tokens by them.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use evenkeel_protocol::sasl::Bearer;
use parking_lot::Mutex;
use reqwest::Url;
use serde_json::{Value, json};
use tokio::sync::{Notify, watch};
use tokio::time::{sleep, timeout};

use crate::jwt::{Expected, Keys, UNSIGNED};
use crate::{Http, is_loopback};

/// A key that the issuer withdraws is refused after this long at the latest.
const REFRESH_AFTER: Duration = Duration::from_secs(60);
const RETRY_AFTER: Duration = Duration::from_secs(10);
/// Strangers can have the keys fetched, but no more often than this.
const LEAST_PAUSE: Duration = Duration::from_secs(1);
/// How long a login with an unknown key waits for newer ones.
const PATIENCE: Duration = Duration::from_secs(7);

/// An issuer, and its keys as they were last seen. Nothing takes them away but newer ones.
#[derive(Debug)]
pub struct Issuer {
    expected: Expected,
    discovery: Url,
    http: Http,
    keys: Mutex<Arc<Keys>>,
    wanted: Notify,
    /// Rises when a fetch begins and when it ends, so it is odd during one.
    fetches: watch::Sender<u64>,
}

impl Issuer {
    /// Sends no request. The error says what is wrong with the issuer's URL.
    pub fn new(expected: Expected, http: Http) -> Result<Self, String> {
        let path = "/.well-known/openid-configuration";
        let discovery = trusted_url(&format!("{}{path}", expected.issuer.trim_end_matches('/')))?;
        if !discovery.path().ends_with(path) || discovery.path().matches(path).count() > 1 {
            return Err("it must be the tokens' `iss`, with no query and no /.well-known".into());
        }
        let (keys, wanted, fetches) = Default::default();
        Ok(Self { expected, discovery, http, keys, wanted, fetches })
    }

    /// Whom a token stands for. If no known key has signed it, the keys are fetched again first.
    pub async fn check(&self, token: &str) -> Result<Bearer, &'static str> {
        let check = || {
            let keys = self.keys.lock().clone();
            keys.check(token, &self.expected, evenkeel_host::unix_ms())
        };
        let mut fetches = self.fetches.subscribe();
        let next_ends_at = fetches.borrow().next_multiple_of(2) + 2;
        let verdict = check();
        if verdict != Err(UNSIGNED) {
            return verdict;
        }
        self.wanted.notify_one();
        let _ = timeout(PATIENCE, fetches.wait_for(|&count| count >= next_ends_at)).await;
        if self.keys.lock().is_empty() {
            return Err("the broker can't get the issuer's keys; see its log");
        }
        check()
    }

    /// Keeps the keys fresh, and a copy in `file` for a restart while the issuer is down.
    pub async fn run(&self, file: PathBuf) {
        let stored = tokio::fs::read(&file).await.unwrap_or_default();
        let of_issuer = serde_json::from_slice(&stored)
            .is_ok_and(|it: Value| it["issuer"] == *self.expected.issuer);
        *self.keys.lock() = Arc::new(Keys::read(&stored).filter(|_| of_issuer).unwrap_or_default());
        let mut last_failure = None;
        loop {
            self.fetches.send_modify(|count| *count += 1);
            let failure = self.refresh(&file).await.err();
            self.fetches.send_modify(|count| *count += 1);
            if let Some(error) = failure.as_ref().filter(|_| failure != last_failure) {
                let issuer = &self.expected.issuer;
                tracing::warn!(issuer, error, "can't get the issuer's keys");
            }
            let pause = if failure.is_some() { RETRY_AFTER } else { REFRESH_AFTER };
            last_failure = failure;
            sleep(LEAST_PAUSE).await;
            let _ = timeout(pause - LEAST_PAUSE, self.wanted.notified()).await;
        }
    }

    async fn refresh(&self, file: &Path) -> Result<(), String> {
        let found = self.get(&self.discovery).await?;
        let name = found["issuer"].as_str().unwrap_or_default();
        if name.trim_end_matches('/') != self.expected.issuer.trim_end_matches('/') {
            return Err(format!("it calls itself {:?}", format!("{name:.200}")));
        }
        let url = trusted_url(found["jwks_uri"].as_str().unwrap_or_default());
        let set = self.get(&url.map_err(|why| format!("its jwks_uri: {why}"))?).await?;
        let copy = json!({"issuer": self.expected.issuer, "keys": set["keys"]}).to_string();
        // An empty list is an answer too: the last key may be the one that has leaked.
        set["keys"].as_array().ok_or("its key set has no list of keys")?;
        let keys = Keys::read(copy.as_bytes()).unwrap_or_default();
        let earlier = std::mem::replace(&mut *self.keys.lock(), Arc::new(keys.clone()));
        if *earlier != keys {
            tracing::info!(issuer = self.expected.issuer, "the issuer has new keys");
            // A disk that hangs must not hold up the next fetch.
            let file = file.to_owned();
            evenkeel_host::spawn_blocking(move || {
                if let Err(error) = store(&file, &copy) {
                    tracing::warn!(%error, "can't store the issuer's keys");
                }
            });
        }
        if keys.is_empty() { Err("it publishes no key for signatures".into()) } else { Ok(()) }
    }

    async fn get(&self, url: &Url) -> Result<Value, String> {
        match self.http.send(url, |client, url| client.get(url)).await? {
            (status, _) if !status.is_success() => Err(format!("{url} answers {status}")),
            (_, body) => serde_json::from_slice(&body).map_err(|_| format!("{url} is no JSON")),
        }
    }
}

fn store(file: &Path, json: &str) -> std::io::Result<()> {
    let draft = file.with_extension("new");
    std::fs::write(&draft, json)?;
    std::fs::File::open(&draft)?.sync_all()?;
    std::fs::rename(draft, file)
}

/// Whoever could change the keys on their way could log in as anyone.
fn trusted_url(text: &str) -> Result<Url, String> {
    let is_safe = |url: &Url| url.scheme() == "https" || url.scheme() == "http" && is_loopback(url);
    let url = Url::parse(text).ok().filter(is_safe);
    url.ok_or_else(|| "it must be a URL with https://, or with http:// on loopback".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_come_only_by_https_or_from_this_machine() {
        let takes = |issuer: &str| {
            let (audience, user_claim) = ("kafka".into(), "sub".into());
            Issuer::new(Expected { issuer: issuer.into(), audience, user_claim }, Http::default())
                .is_ok()
        };
        for good in ["https://id.example/realms/a/", "http://localhost:8080", "http://[::1]"] {
            assert!(takes(good), "{good}");
        }
        for bad in [
            "id.example",
            "http://id.example",
            "http://localhost.example",
            "http://localhost@id.example",
            "https://id.example?realm=a",
            "https://id.example/.well-known/openid-configuration",
        ] {
            assert!(!takes(bad), "{bad}");
        }
    }
}
