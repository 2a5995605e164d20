//! Who must log in, and the exchange by which they do.

use std::io;
use std::sync::OnceLock;

use bytes::{BufMut, Bytes, BytesMut};
use evenkeel_wire::sasl::{Mechanism, ServerSession};
use evenkeel_wire::scram::{Algorithm, Credential};
use evenkeel_wire::{CodecError, RequestHeader, Secret, decode_request, encode_response};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::{ApiKey, SaslAuthenticateResponse, SaslHandshakeResponse};

use crate::call::Listener;

/// The user that the operator logs in as, with the cluster secret as its password.
const CLUSTER_USER: &str = "evenkeel-cluster";

/// The credentials that this broker accepts.
pub struct Logins {
    cluster_secret: Option<Secret>,
    /// Salting takes milliseconds, so it waits for the first login.
    sha256: OnceLock<Credential>,
    sha512: OnceLock<Credential>,
}

impl Logins {
    pub fn new(cluster_secret: Option<Secret>) -> Self {
        Self { cluster_secret, sha256: OnceLock::new(), sha512: OnceLock::new() }
    }

    /// The login of a new connection.
    pub(super) fn begin(&self, listener: Listener) -> Login {
        let secret = self.cluster_secret.clone().filter(|_| listener == Listener::Internal);
        Login { session: secret.map(|secret| ServerSession::new(Mechanism::SCRAM, secret)) }
    }

    fn lookup(&self, user: &str, algorithm: Algorithm) -> Option<Credential> {
        let secret = self.cluster_secret.as_ref().filter(|_| user == CLUSTER_USER)?;
        let stored = match algorithm {
            Algorithm::Sha256 => &self.sha256,
            Algorithm::Sha512 => &self.sha512,
        };
        Some(stored.get_or_init(|| Credential::new(algorithm, secret.expose())).clone())
    }
}

/// One connection's login.
pub(super) struct Login {
    /// `None` where no login is asked for.
    session: Option<ServerSession>,
}

impl Login {
    /// Whether requests beyond ApiVersions and the login's own may be served.
    pub fn is_complete(&self) -> bool {
        self.session.as_ref().is_none_or(|session| session.user().is_some())
    }

    pub fn has_failed(&self) -> bool {
        self.session.as_ref().is_some_and(ServerSession::has_failed)
    }

    /// Answers `frame` if it is one of the bare tokens that follow SaslHandshake version 0.
    pub fn answer_raw_token(&mut self, logins: &Logins, frame: &[u8]) -> Option<io::Result<Bytes>> {
        let session = self.session.as_mut().filter(|session| session.expects_raw_token())?;
        Some(match session.step(frame, &|user, algorithm| logins.lookup(user, algorithm)) {
            Ok(token) => {
                let mut answer = BytesMut::with_capacity(4 + token.len());
                answer.put_u32(token.len() as u32);
                answer.put_slice(&token);
                Ok(answer.freeze())
            }
            Err(error) => Err(io::Error::new(io::ErrorKind::PermissionDenied, error)),
        })
    }

    /// Answers SaslHandshake or SaslAuthenticate.
    pub fn answer(
        &mut self,
        logins: &Logins,
        header: &RequestHeader,
        body: Bytes,
    ) -> Result<Bytes, CodecError> {
        let (id, version) = (header.correlation_id, header.version);
        let not_asked_for = ResponseError::IllegalSaslState.code();
        if header.api_key == ApiKey::SaslHandshake {
            let response = match &mut self.session {
                Some(session) => session.handshake(&decode_request(body, version)?, version),
                None => SaslHandshakeResponse::default().with_error_code(not_asked_for),
            };
            return encode_response(id, version, &response);
        }
        let response = match &mut self.session {
            Some(session) => session
                .authenticate(&decode_request(body, version)?, &|user, algorithm| {
                    logins.lookup(user, algorithm)
                }),
            None => SaslAuthenticateResponse::default()
                .with_error_code(not_asked_for)
                .with_error_message(Some("this listener takes no logins".into())),
        };
        encode_response(id, version, &response)
    }
}
