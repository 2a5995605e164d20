//! Who must log in, and the exchange by which they do.

use std::cell::RefCell;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::{BufMut, Bytes, BytesMut};
use evenkeel_metadata::access::Access;
use evenkeel_protocol::sasl::{Lookup, Mechanism, ServerSession, bearer_token};
use evenkeel_protocol::scram::{Algorithm, Credential, LoginError};
use evenkeel_protocol::tls::ClientCertificate;
use evenkeel_protocol::{CodecError, RequestHeader, Stream, decode_request, encode_response};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::{
    ApiKey, SaslAuthenticateRequest, SaslAuthenticateResponse, SaslHandshakeRequest,
    SaslHandshakeResponse,
};
use tokio::time::Instant;

use super::AccessControl;
use super::accounts::{check_outsider, decoy};
use crate::settings::Listener;
use crate::settings::LoginMode;

/// One connection's login.
pub struct Login {
    gate: Arc<AccessControl>,
    listener: Listener,
    /// `None` where no login is offered.
    session: Option<ServerSession>,
    /// Whether the connection may go on without one. That ends once it begins one.
    is_excused: bool,
    is_plain: bool,
    /// The real credentials that the client was tested against.
    tested: Vec<(String, Algorithm, Credential)>,
    /// The user of its certificate, which counts unless it begins a login by SASL.
    certified: Option<String>,
    /// When its token or certificate expires.
    expires_at: Option<Instant>,
    /// Why its token or certificate is no login.
    refusal: Option<String>,
}

impl Login {
    pub(super) fn new(
        gate: Arc<AccessControl>,
        listener: Listener,
        stream: &Stream,
        peer: SocketAddr,
    ) -> Self {
        let (mode, has_issuer) = match listener {
            Listener::Internal => {
                (gate.settings.cluster_secret.as_ref().map(|_| LoginMode::Require), false)
            }
            _ => (gate.settings.logins.as_ref().map(|logins| logins.mode), gate.issuer().is_some()),
        };
        let mut offered =
            if stream.is_tls() { Mechanism::PASSWORDS } else { Mechanism::SCRAM }.to_vec();
        let is_private = stream.is_tls() || peer.ip().to_canonical().is_loopback();
        offered.extend((has_issuer && is_private).then_some(Mechanism::OAuthBearer));
        // This key makes decoys only while the cluster has no users, so it need not be secret.
        let decoy_key = || gate.control.state().cluster_id().unwrap_or_default().into();
        let mut login = Self {
            session: mode.map(|_| ServerSession::new(&offered, decoy_key())),
            is_excused: mode != Some(LoginMode::Require),
            is_plain: false,
            tested: Vec::new(),
            certified: None,
            expires_at: None,
            refusal: None,
            gate,
            listener,
        };
        stream.client_certificate().into_iter().for_each(|it| login.take_certificate(it));
        login
    }

    fn take_certificate(
        &mut self,
        ClientCertificate { common_name, expiry_ms }: ClientCertificate,
    ) {
        let named = common_name.ok_or("its subject must have one common name");
        match named.and_then(|user| check_outsider(&user).map(|()| user)) {
            Ok(user) => {
                (self.certified, self.is_excused) = (Some(user), false);
                self.expires_at = after(expiry_ms.saturating_sub(evenkeel_host::unix_ms()));
            }
            Err(why) => self.refusal = Some(format!("the certificate is no login: {why}")),
        }
    }

    /// Who has logged in.
    pub fn user(&self) -> Option<&str> {
        self.session.as_ref()?.user().or(self.certified.as_deref())
    }

    /// When its token or certificate expires, unless it logs in again.
    pub fn expires_at(&self) -> Option<Instant> {
        self.expires_at
    }

    /// Fails unless a request other than ApiVersions and the login's own may be served.
    pub fn admit(&self, api: ApiKey) -> io::Result<()> {
        let why = match (self.user(), &self.refusal) {
            (Some(user), _) if self.expires_at.is_some_and(|at| at <= Instant::now()) => {
                format!("the token or certificate of user {user:?} has expired")
            }
            _ if self.is_complete() => return Ok(()),
            (_, Some(refusal)) => refusal.clone(),
            _ => format!("{api:?} came before a login, which this listener requires"),
        };
        Err(io::Error::new(io::ErrorKind::PermissionDenied, why))
    }

    /// Whether requests beyond ApiVersions and the login's own may be served.
    pub fn is_complete(&self) -> bool {
        self.is_excused || self.user().is_some()
    }

    /// Whether it is served without a login, although one is offered.
    pub(super) fn is_skipped(&self) -> bool {
        self.is_excused && self.session.is_some()
    }

    pub fn has_failed(&self) -> bool {
        self.session.as_ref().is_some_and(ServerSession::has_failed)
    }

    /// Why it failed, for the log. An unknown name is left out: it may be a misplaced password.
    pub fn failure(&self) -> io::Error {
        let why = match (self.tested.first(), &self.refusal) {
            (Some((user, ..)), _) => format!("the login of user {user:?} failed"),
            (_, Some(refusal)) => refusal.clone(),
            _ => "a login failed: its user or its mechanism is unknown".to_owned(),
        };
        io::Error::new(io::ErrorKind::PermissionDenied, why)
    }

    /// Whether the credential that it logged in with has been deleted or replaced.
    pub(super) fn is_revoked(&self, access: &Access) -> bool {
        let accounts = &self.gate.accounts;
        self.user().is_some()
            && self.tested.iter().any(|(user, algorithm, credential)| {
                accounts.find(self.listener, access, user, *algorithm).as_ref() != Some(credential)
            })
    }

    /// Whether the next frame is one of the bare tokens that follow SaslHandshake version 0.
    pub fn expects_raw_token(&self) -> bool {
        self.session.as_ref().is_some_and(ServerSession::expects_raw_token)
    }

    /// Answers a bare token. A wrong one gets no bytes, since there is no way to say so.
    pub async fn answer_raw_token(&mut self, token: &[u8]) -> Bytes {
        self.judge_bearer(token).await;
        let Some(Ok(token)) = self.step(|session, lookup| session.step(token, lookup)).await else {
            return Bytes::new();
        };
        let mut answer = BytesMut::with_capacity(4 + token.len());
        answer.put_u32(token.len() as u32);
        answer.put_slice(&token);
        answer.freeze()
    }

    /// Answers SaslHandshake or SaslAuthenticate.
    pub async fn answer(
        &mut self,
        header: &RequestHeader,
        body: Bytes,
    ) -> Result<Bytes, CodecError> {
        let (id, version) = (header.correlation_id, header.version);
        if header.api_key == ApiKey::SaslHandshake {
            let response = self.handshake(&decode_request(body, version)?, version);
            return encode_response(id, version, &response);
        }
        let request: SaslAuthenticateRequest = decode_request(body, version)?;
        self.judge_bearer(&request.auth_bytes).await;
        let response = self.step(|session, lookup| session.authenticate(&request, lookup)).await;
        let response = response.unwrap_or_else(|| {
            SaslAuthenticateResponse::default()
                .with_error_code(ResponseError::IllegalSaslState.code())
                .with_error_message(Some("this listener takes no logins".into()))
        });
        encode_response(id, version, &response)
    }

    fn handshake(&mut self, request: &SaslHandshakeRequest, version: i16) -> SaslHandshakeResponse {
        let Some(session) = &mut self.session else {
            let not_offered = ResponseError::IllegalSaslState.code();
            return SaslHandshakeResponse::default().with_error_code(not_offered);
        };
        let response = session.handshake(request, version);
        if session.user().is_none() {
            (self.certified, self.expires_at, self.refusal) = (None, None, None);
        }
        self.is_excused = false;
        self.is_plain = response.error_code == 0 && &*request.mechanism == Mechanism::Plain.name();
        response
    }

    async fn judge_bearer(&mut self, message: &[u8]) {
        let session = self.session.as_mut().filter(|session| session.awaits_bearer());
        let Some((session, issuer)) = session.zip(self.gate.issuer()) else { return };
        let check = async {
            let (token, acts_as) = bearer_token(message)?;
            let bearer = issuer.check(token).await.map_err(LoginError::Token)?;
            check_outsider(&bearer.user).map_err(LoginError::Token)?;
            match acts_as.is_none_or(|user| user.is_empty() || user == bearer.user) {
                true => Ok(bearer),
                false => Err(LoginError::Token("the token is not that of the authorization id")),
            }
        };
        let verdict = session.judge_bearer(Box::pin(check).await);
        self.expires_at = verdict.as_ref().ok().and_then(|bearer| after(bearer.lifetime_ms));
        self.refusal = verdict.as_ref().err().map(|why| format!("a login by token failed: {why}"));
    }

    async fn step<T>(
        &mut self,
        step: impl FnOnce(&mut ServerSession, Lookup<'_>) -> T,
    ) -> Option<T> {
        let (session, gate) = (self.session.as_mut()?, &self.gate);
        let turn = if self.is_plain { gate.salting.acquire().await.ok() } else { None };
        let state = self.gate.control.state();
        let (listener, tested) = (self.listener, RefCell::new(&mut self.tested));
        let lookup = |user: &str, algorithm: Algorithm| {
            // Made for every user, so that the time taken tells nothing.
            let decoy = decoy(state.access(), user, algorithm);
            let real = gate.accounts.find(listener, state.access(), user, algorithm);
            tested.borrow_mut().extend(real.clone().map(|it| (user.to_owned(), algorithm, it)));
            real.or(decoy)
        };
        Some(match turn {
            Some(_) => evenkeel_host::block_in_place(|| step(session, &lookup)),
            None => step(session, &lookup),
        })
    }
}

/// `None` is too far off to matter.
fn after(ms: i64) -> Option<Instant> {
    const YEAR: Duration = Duration::from_secs(365 * 86_400);
    let time = Duration::from_millis(ms.max(0).unsigned_abs());
    (time < YEAR).then(|| Instant::now() + time)
}
