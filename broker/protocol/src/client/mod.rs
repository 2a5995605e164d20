//! A client's connection to one Kafka broker, with one request in flight at a time.

use std::collections::BTreeMap;
use std::time::Duration;
use std::{fmt, io};

use bytes::Bytes;
use evenkeel_host::Socket;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::{ApiKey, ApiVersionsRequest};
use kafka_protocol::protocol::{Request, VersionRange};
use tokio::io::AsyncWriteExt;
use tokio::time::Instant;

use crate::tls::ClientTls;
use crate::{FrameReader, Stream, decode_response, encode_request};

mod error;
mod login;

pub use error::Error;
pub use login::{Login, TokenError, TokenFuture, TokenLogin};

/// Under what a TLS alert reads as, so that dialling a TLS port in plaintext is named as such.
const MAX_RESPONSE_BYTES: usize = 256 << 20;

/// How to reach and log in to a cluster's brokers.
#[derive(Debug, Clone)]
pub struct ClientConfig {
    pub client_id: String,
    /// The limit for connecting, login included, and then for each request.
    pub timeout: Duration,
    pub tls: Option<ClientTls>,
    pub sasl: Option<Login>,
}

impl Default for ClientConfig {
    fn default() -> Self {
        Self {
            client_id: "evenkeel".to_owned(),
            timeout: Duration::from_secs(30),
            tls: None,
            sasl: None,
        }
    }
}

/// A connection that knows the broker's versions and has logged in.
///
/// A call that fails or is dropped midway leaves it [broken](Self::is_broken): later calls fail
/// at once, and never get an earlier call's answer.
pub struct Connection {
    address: String,
    client_id: String,
    timeout: Duration,
    frames: FrameReader<Stream>,
    versions: BTreeMap<i16, VersionRange>,
    correlation_id: i32,
    broken: bool,
    /// No login is configured, and only ApiVersions, which needs none, has been answered.
    may_lack_login: bool,
    /// A while before the broker ends the session (KIP-368).
    renew_at: Option<Instant>,
}

impl Connection {
    /// Connects to `host:port`, asks for its versions, and logs in.
    pub async fn connect(address: &str, config: &ClientConfig) -> Result<Self, Error> {
        let connecting =
            Box::pin(async { Self::connect_raw(address, config).await?.greet(config).await });
        within(config.timeout, address, connecting).await
    }

    /// Like [`connect`](Self::connect), over a socket that leads to `address` through a tunnel.
    pub async fn connect_over(
        socket: impl Into<Socket>,
        address: &str,
        config: &ClientConfig,
    ) -> Result<Self, Error> {
        let socket = socket.into();
        let connecting =
            Box::pin(async { Self::over(socket, address, config).await?.greet(config).await });
        within(config.timeout, address, connecting).await
    }

    /// Connects, with TLS if configured, but sends no request. [`send`](Self::send) then knows no
    /// versions; [`send_at`](Self::send_at) works.
    pub async fn connect_raw(address: &str, config: &ClientConfig) -> Result<Self, Error> {
        let opening = async {
            let socket = evenkeel_host::connect(address)
                .await
                .map_err(|cause| Error::Connect { address: address.to_owned(), cause })?;
            Self::over(socket, address, config).await
        };
        within(config.timeout, address, opening).await
    }

    async fn greet(mut self, config: &ClientConfig) -> Result<Self, Error> {
        self.negotiate().await?;
        if let Some(login) = &config.sasl {
            self.log_in(login).await?;
        }
        self.may_lack_login = config.sasl.is_none();
        Ok(self)
    }

    async fn over(socket: Socket, address: &str, config: &ClientConfig) -> Result<Self, Error> {
        let stream = match &config.tls {
            Some(tls) => tls.connect(address, socket).await,
            None => Stream::plain(socket),
        };
        let stream = stream.map_err(|cause| Error::from_io(address, cause))?;
        Ok(Self {
            address: address.to_owned(),
            client_id: config.client_id.clone(),
            timeout: config.timeout,
            frames: FrameReader::new(stream, MAX_RESPONSE_BYTES),
            versions: BTreeMap::new(),
            correlation_id: 0,
            broken: false,
            may_lack_login: false,
            renew_at: None,
        })
    }

    /// The address that was dialled.
    pub fn address(&self) -> &str {
        &self.address
    }

    /// Whether a call failed or was dropped midway, so that a new connection is needed.
    pub fn is_broken(&self) -> bool {
        self.broken
    }

    /// Whether its login is about to expire, so that a new connection should take its place.
    pub fn is_expiring(&self) -> bool {
        self.renew_at.is_some_and(|at| at <= Instant::now())
    }

    /// Changes the limit for each later request.
    pub fn set_timeout(&mut self, timeout: Duration) {
        self.timeout = timeout;
    }

    /// The versions that the broker advertised, by API key.
    pub fn versions(&self) -> &BTreeMap<i16, VersionRange> {
        &self.versions
    }

    /// The highest version of `R` that both sides know.
    pub fn version_of<R: Request>(&self) -> Option<i16> {
        let common = self.versions.get(&R::KEY)?.intersect(&R::VERSIONS);
        (!common.is_empty()).then_some(common.max)
    }

    /// Sends `request` at the highest common version, and returns its answer.
    pub async fn send<R: Request>(&mut self, request: &R) -> Result<R::Response, Error> {
        let version = self.version_of::<R>().ok_or_else(|| self.unsupported(R::KEY))?;
        self.send_at(version, request).await
    }

    /// Sends `request` at `version`, advertised or not, and returns its answer.
    pub async fn send_at<R: Request>(
        &mut self,
        version: i16,
        request: &R,
    ) -> Result<R::Response, Error> {
        let frame = self.encode(version, request)?;
        let answer = self.round_trip(&frame).await?;
        self.decode::<R>(answer, version)
    }

    /// Writes bytes as they are, such as a frame from [`encode_request`], and awaits no answer.
    pub async fn send_raw(&mut self, bytes: &[u8]) -> Result<(), Error> {
        self.begin()?;
        let writing = async {
            write(self.frames.get_mut(), bytes).await.map_err(|e| Error::from_io(&self.address, e))
        };
        within(self.timeout, &self.address, writing).await?;
        self.broken = false;
        Ok(())
    }

    /// Reads the next frame, for [`decode_response`]. It may be dropped or time out harmlessly.
    pub async fn receive_raw(&mut self) -> Result<Bytes, Error> {
        let reading = async {
            read(&mut self.frames, self.may_lack_login)
                .await
                .map_err(|e| Error::from_io(&self.address, e))
        };
        within(self.timeout, &self.address, reading).await
    }

    async fn negotiate(&mut self) -> Result<(), Error> {
        let request = ApiVersionsRequest::default()
            .with_client_software_name("evenkeel".into())
            .with_client_software_version(env!("CARGO_PKG_VERSION").into());
        let frame = self.encode(3, &request)?;
        let answer = self.round_trip(&frame).await?;
        // A broker from before version 3 refuses in the layout of version 0, which all know.
        let too_new = ResponseError::UnsupportedVersion.code().to_be_bytes();
        let response = if answer.get(4..6) == Some(&too_new) {
            self.send_at(0, &ApiVersionsRequest::default()).await?
        } else {
            self.decode::<ApiVersionsRequest>(answer, 3)?
        };
        if let Some(error) = ResponseError::try_from_code(response.error_code) {
            return Err(self.bad_answer(format!("ApiVersions failed with {error}")));
        }
        for api in response.api_keys {
            self.versions
                .insert(api.api_key, VersionRange { min: api.min_version, max: api.max_version });
        }
        Ok(())
    }

    fn encode<R: Request>(&mut self, version: i16, request: &R) -> Result<Bytes, Error> {
        self.correlation_id = self.correlation_id.wrapping_add(1) & i32::MAX;
        encode_request(self.correlation_id, &self.client_id, version, request)
            .map_err(Error::Request)
    }

    fn decode<R: Request>(&mut self, answer: Bytes, version: i16) -> Result<R::Response, Error> {
        match decode_response::<R>(answer, version) {
            Ok((id, response)) if id == self.correlation_id => Ok(response),
            Ok((id, _)) => {
                Err(self.bad_answer(format!("it answers request {id}, not the last one")))
            }
            Err(error) => Err(self.bad_answer(error.to_string())),
        }
    }

    async fn round_trip(&mut self, frame: &[u8]) -> Result<Bytes, Error> {
        self.begin()?;
        let call = async {
            let failed = |cause| Error::from_io(&self.address, cause);
            write(self.frames.get_mut(), frame).await.map_err(failed)?;
            read(&mut self.frames, self.may_lack_login).await.map_err(failed)
        };
        let answer = within(self.timeout, &self.address, call).await?;
        self.broken = false;
        self.may_lack_login = false;
        Ok(answer)
    }

    /// Counts the connection as broken until the call that begins here completes.
    fn begin(&mut self) -> Result<(), Error> {
        if std::mem::replace(&mut self.broken, true) {
            let cause = io::Error::other("an earlier call on it did not finish");
            return Err(Error::from_io(&self.address, cause));
        }
        Ok(())
    }

    fn bad_answer(&mut self, reason: String) -> Error {
        self.broken = true;
        Error::Response { address: self.address.clone(), reason }
    }

    fn unsupported(&self, key: i16) -> Error {
        let api =
            ApiKey::try_from(key).map_or_else(|()| format!("API {key}"), |api| format!("{api:?}"));
        Error::Unsupported { address: self.address.clone(), api }
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connection").field("address", &self.address).finish_non_exhaustive()
    }
}

async fn write(stream: &mut Stream, bytes: &[u8]) -> io::Result<()> {
    stream.write_all(bytes).await?;
    stream.flush().await
}

async fn read(frames: &mut FrameReader<Stream>, may_lack_login: bool) -> io::Result<Bytes> {
    // Kafka hangs up without a word on a client that skips the login.
    let reason = if may_lack_login {
        "the broker closed it at the first request: does it need a login?"
    } else {
        "the broker closed it"
    };
    let closed = || io::Error::new(io::ErrorKind::UnexpectedEof, reason);
    frames.next().await?.ok_or_else(closed)
}

async fn within<T>(
    timeout: Duration,
    address: &str,
    call: impl Future<Output = Result<T, Error>>,
) -> Result<T, Error> {
    tokio::time::timeout(timeout, call)
        .await
        .unwrap_or_else(|_| Err(Error::TimedOut { address: address.to_owned(), timeout }))
}
