//! An OpenID Connect issuer on loopback: it publishes keys, and grants tokens for client credentials.

mod keys;

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};
use std::{fs, io};

use anyhow::{Context, Result};
use axum::Router;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode, Uri};
use axum::serve::Listener;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use evenkeel_protocol::Stream;
use evenkeel_protocol::tls::ServerTls;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::net::TcpListener;
use tokio::task::JoinHandle;

use self::keys::SigningKeys;
use crate::authority::Authority;

const HOUR: Duration = Duration::from_secs(3600);

/// An issuer. Any client with [`Self::CLIENT_SECRET`] gets tokens whose `sub` is its id.
#[derive(Debug)]
pub struct MockIssuer {
    state: Arc<Mutex<IssuerState>>,
    task: JoinHandle<io::Result<()>>,
    files: TempDir,
}

#[derive(Debug)]
struct IssuerState {
    url: String,
    /// All are published, and the last signs.
    keys: Vec<SigningKeys>,
    is_down: bool,
    key_fetches: usize,
    next_lifetimes: BTreeMap<String, Duration>,
    /// The forms that each client was granted a token for.
    grants: BTreeMap<String, Vec<String>>,
}

impl MockIssuer {
    /// The `aud` of its tokens.
    pub const AUDIENCE: &str = "kafka";
    /// Every client's secret.
    pub const CLIENT_SECRET: &str = "secret-of-the-client";

    /// Serves HTTP, or HTTPS with a certificate from `authority`.
    pub async fn start(authority: Option<&Authority>) -> Result<Self> {
        let (listener, files) =
            (TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?, tempfile::tempdir()?);
        let scheme = if authority.is_some() { "https" } else { "http" };
        let state = Arc::new(Mutex::new(IssuerState {
            url: format!("{scheme}://{}/realms/shop", listener.local_addr()?),
            keys: vec![SigningKeys::new().await?],
            is_down: false,
            key_fetches: 0,
            next_lifetimes: BTreeMap::new(),
            grants: BTreeMap::new(),
        }));
        let routes = Router::new().fallback(serve).with_state(state.clone());
        let task = match authority {
            None => tokio::spawn(axum::serve(listener, routes).into_future()),
            Some(authority) => {
                let file = |name| files.path().join(name);
                authority.issue("127.0.0.1")?.write_to(files.path())?;
                fs::write(file("ca.crt"), authority.pem())?;
                let tls = ServerTls::from_files(&file("tls.crt"), &file("tls.key"), |_| Ok(()))?;
                tokio::spawn(axum::serve(TlsListener(listener, tls), routes).into_future())
            }
        };
        Ok(Self { state, task, files })
    }

    /// The `iss` of its tokens.
    pub fn url(&self) -> String {
        self.state.lock().url.clone()
    }

    /// Where clients get tokens.
    pub fn token_url(&self) -> String {
        format!("{}/token", self.url())
    }

    /// Where it publishes its keys.
    pub fn keys_url(&self) -> String {
        format!("{}/keys", self.url())
    }

    /// The file with the authority of its certificate, if it serves HTTPS.
    pub fn ca_file(&self) -> String {
        self.files.path().join("ca.crt").display().to_string()
    }

    /// The flags with which Evenkeel's brokers take its tokens, but for `--oidc-ca`.
    pub fn flags(&self) -> Vec<String> {
        vec![format!("--oidc-issuer={}", self.url()), format!("--oidc-audience={}", Self::AUDIENCE)]
    }

    /// `JAVA_TOOL_OPTIONS`, without which Kafka 4 asks no issuer.
    pub fn java_options(&self) -> String {
        let urls = [self.token_url(), self.keys_url()].join(",");
        format!("-Dorg.apache.kafka.sasl.oauthbearer.allowed.urls={urls}")
    }

    /// Whether `text` has a token's header or claims. Random ids may hold their first letters too.
    pub fn has_token(text: &str) -> bool {
        regex::Regex::new(r"eyJ[\w-]{24,}").expect("it is valid").is_match(text)
    }

    /// The claims of a good token.
    pub fn claims(&self, user: &str, lifetime: Duration) -> Result<Value> {
        self.state.lock().claims(user, lifetime)
    }

    /// A token with any claims, by an algorithm of RFC 7518.
    pub fn sign(&self, algorithm: &str, claims: &Value) -> Result<String> {
        self.state.lock().sign(algorithm, claims)
    }

    /// A good token that lasts an hour.
    pub fn token(&self, user: &str) -> Result<String> {
        self.sign("RS256", &self.claims(user, HOUR)?)
    }

    /// Signs with new keys from now on, and publishes them beside the old.
    pub async fn add_keys(&self) -> Result<()> {
        let keys = SigningKeys::new().await?;
        self.state.lock().keys.push(keys);
        Ok(())
    }

    /// Publishes only the keys that it signs with.
    pub fn withdraw_old_keys(&self) {
        let keys = &mut self.state.lock().keys;
        keys.drain(..keys.len() - 1);
    }

    /// It then publishes an empty list, and can sign nothing until [`Self::add_keys`].
    pub fn withdraw_all_keys(&self) {
        self.state.lock().keys.clear();
    }

    /// While it is down, it answers every request with 503.
    pub fn set_down(&self, is_down: bool) {
        self.state.lock().is_down = is_down;
    }

    /// The next token that this client is granted lasts this long, and not an hour.
    pub fn shorten_next_token(&self, client: &str, lifetime: Duration) {
        self.state.lock().next_lifetimes.insert(client.into(), lifetime);
    }

    /// The form of each request that this client was granted a token for.
    pub fn grants(&self, client: &str) -> Vec<String> {
        self.state.lock().grants.get(client).cloned().unwrap_or_default()
    }

    /// How often it has handed out its keys.
    pub fn key_fetches(&self) -> usize {
        self.state.lock().key_fetches
    }
}

impl Drop for MockIssuer {
    fn drop(&mut self) {
        self.task.abort();
    }
}

impl IssuerState {
    fn claims(&self, user: &str, lifetime: Duration) -> Result<Value> {
        // Rounded up, so that a token lasts no less than its answer says.
        let now = UNIX_EPOCH.elapsed()?.as_secs();
        let (audience, expiry) = (MockIssuer::AUDIENCE, now + 1 + lifetime.as_secs());
        Ok(json!({"iss": self.url, "aud": audience, "sub": user, "iat": now, "exp": expiry}))
    }

    fn sign(&self, algorithm: &str, claims: &Value) -> Result<String> {
        self.keys.last().context("it has keys")?.sign(algorithm, claims)
    }

    fn grant(&mut self, headers: &HeaderMap, form: String) -> Option<Value> {
        let basic = headers.get("authorization")?.to_str().ok()?.strip_prefix("Basic ")?;
        let basic = String::from_utf8(BASE64_STANDARD.decode(basic).ok()?).ok()?;
        let client = basic.strip_suffix(MockIssuer::CLIENT_SECRET)?.strip_suffix(':')?;
        form.split('&').find(|&field| field == "grant_type=client_credentials")?;
        let lifetime = self.next_lifetimes.remove(client).unwrap_or(HOUR);
        let token = self.sign("RS256", &self.claims(client, lifetime).ok()?).ok()?;
        self.grants.entry(client.into()).or_default().push(form);
        Some(
            json!({"access_token": token, "token_type": "Bearer", "expires_in": lifetime.as_secs()}),
        )
    }
}

async fn serve(
    State(state): State<Arc<Mutex<IssuerState>>>,
    uri: Uri,
    headers: HeaderMap,
    form: String,
) -> (StatusCode, [(&'static str, &'static str); 1], String) {
    let mut state = state.lock();
    let (status, answer) = match uri.path().strip_prefix("/realms/shop") {
        _ if state.is_down => (StatusCode::SERVICE_UNAVAILABLE, json!({})),
        Some("/.well-known/openid-configuration") => (
            StatusCode::OK,
            json!({"issuer": state.url, "jwks_uri": format!("{}/keys", state.url)}),
        ),
        Some("/keys") => {
            state.key_fetches += 1;
            let keys = Vec::from_iter(state.keys.iter().flat_map(SigningKeys::published));
            (StatusCode::OK, json!({"keys": keys}))
        }
        Some("/token") => match state.grant(&headers, form) {
            Some(answer) => (StatusCode::OK, answer),
            None => (StatusCode::UNAUTHORIZED, json!({"error": "invalid_client"})),
        },
        _ => (StatusCode::NOT_FOUND, json!({})),
    };
    (status, [("content-type", "application/json")], answer.to_string())
}

struct TlsListener(TcpListener, ServerTls);

impl Listener for TlsListener {
    type Io = Stream;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (Stream, SocketAddr) {
        loop {
            let (socket, peer) = Listener::accept(&mut self.0).await;
            if let Ok(stream) = self.1.accept(socket).await {
                return (stream, peer);
            }
        }
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.0.local_addr()
    }
}
