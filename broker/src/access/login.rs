//! Who must log in, and the exchange by which they do.

use std::cell::RefCell;
use std::io;
use std::sync::Arc;

use bytes::{BufMut, Bytes, BytesMut};
use evenkeel_metadata::access::Access;
use evenkeel_protocol::sasl::{Lookup, Mechanism, ServerSession};
use evenkeel_protocol::scram::{Algorithm, Credential};
use evenkeel_protocol::{CodecError, RequestHeader, decode_request, encode_response};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::{
    ApiKey, SaslAuthenticateResponse, SaslHandshakeRequest, SaslHandshakeResponse,
};

use super::AccessControl;
use super::accounts::decoy;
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
}

impl Login {
    pub(super) fn new(gate: Arc<AccessControl>, listener: Listener, is_tls: bool) -> Self {
        let mode = match listener {
            Listener::Internal => gate.settings.cluster_secret.as_ref().map(|_| LoginMode::Require),
            _ => gate.settings.logins.as_ref().map(|logins| logins.mode),
        };
        let offered = if is_tls { Mechanism::ALL } else { Mechanism::SCRAM };
        // This key makes decoys only while the cluster has no users, so it need not be secret.
        let decoy_key = || gate.control.state().cluster_id().unwrap_or_default().into();
        Self {
            session: mode.map(|_| ServerSession::new(offered, decoy_key())),
            is_excused: mode != Some(LoginMode::Require),
            is_plain: false,
            tested: Vec::new(),
            gate,
            listener,
        }
    }

    /// Who has logged in.
    pub fn user(&self) -> Option<&str> {
        self.session.as_ref()?.user()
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
        let why = match self.tested.first() {
            Some((user, ..)) => format!("the login of user {user:?} failed"),
            None => "a login failed: its user or its mechanism is unknown".to_owned(),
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
        let request = decode_request(body, version)?;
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
        self.is_excused = false;
        self.is_plain = response.error_code == 0 && &*request.mechanism == Mechanism::Plain.name();
        response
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
