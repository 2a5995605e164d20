//! Brokers' private connections, which share the internal listener with Kafka's protocol.
//!
//! 1. The dialler sends a preamble in the clear: magic, the handshake's version and [`Channel`].
//!    So the acceptor can hand the bare socket to the runtime that serves the channel.
//! 2. TLS, if configured.
//! 3. Each side sends a nonce and the versions of the messages that it speaks. The newest that
//!    both do holds for the connection.
//! 4. Each side proves that it knows the cluster secret, the dialler first, so that a stranger
//!    who connects gets nothing to guess against. Under TLS a proof holds for that session only.
//! 5. Size-prefixed postcard messages follow.

mod previous_release;

use std::io;
use std::ops::RangeInclusive;
use std::time::Duration;

use ring::hmac;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_rustls::TlsStream;

use crate::frame::{check_size, read_up_to};
use crate::secret::random_bytes;
use crate::tls::{ClientTls, ServerTls, begins_handshake};
use crate::{Secret, Stream};

/// Read as a Kafka frame's size this is over 1 GiB, and TLS starts with 0x16: one byte tells.
const MAGIC: [u8; 4] = *b"EVKL";
/// This never rises again: what changes from now on is negotiated.
const HANDSHAKE_VERSION: u8 = 2;
/// The versions of the messages that this release offers. Each is numbered as its format level.
const VERSIONS: RangeInclusive<u16> = 2..=2;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_HANDSHAKE_BYTES: usize = 256;
const DIALLER: &[u8] = b"evenkeel dialler";
const ACCEPTOR: &[u8] = b"evenkeel acceptor";

type Nonce = [u8; 32];
/// `None` from a broker that has no secret.
type Proof = Option<Vec<u8>>;

/// Each side's first message. A later release may add fields at its end.
#[derive(Serialize, Deserialize)]
struct Offer {
    nonce: Nonce,
    versions: RangeInclusive<u16>,
}

/// What a private connection carries.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Channel {
    Raft = 1,
    Control = 2,
    Replication = 3,
    Repair = 4,
    Transactions = 5,
    /// Where partitions end, for the lag of groups.
    Ends = 6,
}

/// What an accepted socket turned out to speak.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Protocol {
    /// Kafka's protocol, perhaps inside TLS. Nothing was consumed.
    Kafka,
    /// A private connection. Its preamble was consumed; [`accept`] comes next.
    Peer(Channel),
}

/// How brokers trust each other.
#[derive(Debug, Clone, Default)]
pub struct PeerSecurity {
    /// Both sides have the same one, or neither has one.
    pub secret: Option<Secret>,
    pub tls: Option<PeerTls>,
}

/// TLS between brokers.
#[derive(Debug, Clone)]
pub struct PeerTls {
    pub server: ServerTls,
    pub client: ClientTls,
    pub stage: TlsStage,
}

/// The steps by which a running cluster turns TLS on. Neighbouring steps work together.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TlsStage {
    /// Accepts both, and dials plaintext.
    Accept,
    /// Accepts both, and dials TLS.
    Dial,
    /// Refuses plaintext.
    Require,
}

/// Why a private connection could not be opened.
#[derive(Debug, thiserror::Error)]
pub enum PeerError {
    /// The host is up and nothing listens there, at any of its addresses: the process is gone.
    /// No other failure shows a broker to be down.
    #[error("connection refused")]
    Refused,
    #[error("the brokers don't share the same cluster secret")]
    WrongSecret,
    #[error("the other broker dialled without TLS, which this one requires")]
    TlsRequired,
    #[error("the other broker dialled with TLS, for which this one has no certificate")]
    TlsUnavailable,
    /// One side refused the other's certificate or terms.
    #[error("TLS failed: {0}")]
    Tls(io::Error),
    #[error(
        "the other broker speaks versions {0:?} and this one {VERSIONS:?}; upgrade one release at a time"
    )]
    NoCommonVersion(RangeInclusive<u16>),
    #[error("no handshake within {HANDSHAKE_TIMEOUT:?}")]
    TimedOut,
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl PeerError {
    /// Whether the two brokers' settings disagree, so that a person must act.
    pub fn is_mismatch(&self) -> bool {
        matches!(
            self,
            Self::WrongSecret
                | Self::TlsRequired
                | Self::TlsUnavailable
                | Self::Tls(_)
                | Self::NoCommonVersion(_)
        )
    }

    fn in_handshake(error: io::Error) -> Self {
        if error.kind() == io::ErrorKind::InvalidData { Self::Tls(error) } else { Self::Io(error) }
    }
}

/// Only a mismatch is `PermissionDenied`: a broker that stops in mid-handshake has done no wrong.
impl From<PeerError> for io::Error {
    fn from(error: PeerError) -> Self {
        match error {
            PeerError::Io(error) => error,
            error if error.is_mismatch() => Self::new(io::ErrorKind::PermissionDenied, error),
            error => Self::other(error),
        }
    }
}

/// Waits for an accepted socket's first bytes to tell its protocol. The caller bounds the wait.
pub async fn classify(socket: &mut TcpStream) -> io::Result<Protocol> {
    socket.set_nodelay(true)?;
    let mut first = [0];
    if socket.peek(&mut first).await? == 0 {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    if first[0] != MAGIC[0] {
        return Ok(Protocol::Kafka);
    }
    let mut preamble = [0; 6];
    socket.read_exact(&mut preamble).await?;
    let [magic @ .., version, channel] = preamble;
    if magic != MAGIC {
        return Err(invalid("neither Kafka's protocol nor a broker's preamble"));
    }
    if version != HANDSHAKE_VERSION && version != previous_release::HANDSHAKE_VERSION {
        return Err(invalid(format!(
            "the other broker speaks format {version}, and this one {HANDSHAKE_VERSION}"
        )));
    }
    [
        Channel::Raft,
        Channel::Control,
        Channel::Replication,
        Channel::Repair,
        Channel::Transactions,
        Channel::Ends,
    ]
    .into_iter()
    .find(|known| *known as u8 == channel)
    .map(Protocol::Peer)
    .ok_or_else(|| invalid(format!("channel {channel} is unknown")))
}

/// Opens a private connection to `host:port`, in a cluster that is known to have reached
/// `format_level`. Gives up after 10 s.
pub async fn dial(
    address: &str,
    channel: Channel,
    format_level: u16,
    security: &PeerSecurity,
) -> Result<Stream, PeerError> {
    in_time(async {
        let mut socket = connect(address).await?;
        socket.set_nodelay(true)?;
        let as_before = previous_release::may_be_running(format_level);
        let version =
            if as_before { previous_release::HANDSHAKE_VERSION } else { HANDSHAKE_VERSION };
        socket.write_all(&[&MAGIC[..], &[version, channel as u8]].concat()).await?;
        let mut stream = match &security.tls {
            Some(tls) if tls.stage != TlsStage::Accept => {
                tls.client.connect(address, socket).await.map_err(PeerError::in_handshake)?
            }
            _ => Stream::Plain(socket),
        };
        let openings = match as_before {
            true => previous_release::open(&mut stream).await?,
            false => open(&mut stream).await?,
        };
        let challenge = Challenge::new(security, &stream, &openings)?;
        send(&mut stream, &challenge.prove(DIALLER)).await?;
        let verdict: Option<Proof> = receive(&mut stream, MAX_HANDSHAKE_BYTES).await?;
        match verdict {
            Some(proof) if challenge.verify(ACCEPTOR, &proof) => Ok(stream),
            _ => Err(PeerError::WrongSecret),
        }
    })
    .await
}

/// Completes a private connection whose preamble [`classify`] consumed. Gives up after 10 s.
pub async fn accept(socket: TcpStream, security: &PeerSecurity) -> Result<Stream, PeerError> {
    in_time(async {
        let mut stream = match (&security.tls, begins_handshake(&socket).await?) {
            (Some(tls), true) => {
                tls.server.accept(socket).await.map_err(PeerError::in_handshake)?
            }
            (None, true) => return Err(PeerError::TlsUnavailable),
            (Some(tls), false) if tls.stage == TlsStage::Require => {
                return Err(PeerError::TlsRequired);
            }
            (_, false) => Stream::plain(socket)?,
        };
        let theirs = receive_frame(&mut stream, MAX_HANDSHAKE_BYTES).await?;
        let openings = match previous_release::sent(&theirs) {
            true => previous_release::answer(&mut stream, theirs).await?,
            false => answer(&mut stream, theirs).await?,
        };
        let challenge = Challenge::new(security, &stream, &openings)?;
        let proof: Proof = receive(&mut stream, MAX_HANDSHAKE_BYTES).await?;
        let verdict = challenge.verify(DIALLER, &proof).then(|| challenge.prove(ACCEPTOR));
        send(&mut stream, &verdict).await?;
        verdict.map(|_| stream).ok_or(PeerError::WrongSecret)
    })
    .await
}

/// The dialler's first message and the acceptor's, as they were sent.
type Openings = [Vec<u8>; 2];

async fn open(stream: &mut Stream) -> Result<Openings, PeerError> {
    let ours = offer(stream).await?;
    let theirs = receive_frame(stream, MAX_HANDSHAKE_BYTES).await?;
    agree(&theirs).map(|()| [ours, theirs])
}

/// Makes its offer even if there is no common version, so that both sides can say why.
async fn answer(stream: &mut Stream, theirs: Vec<u8>) -> Result<Openings, PeerError> {
    let ours = offer(stream).await?;
    agree(&theirs).map(|()| [theirs, ours])
}

async fn offer(stream: &mut Stream) -> io::Result<Vec<u8>> {
    let offer = Offer { nonce: random_bytes(), versions: VERSIONS };
    send(stream, &offer).await?;
    postcard::to_stdvec(&offer).map_err(invalid)
}

fn agree(offer: &[u8]) -> Result<(), PeerError> {
    let Offer { versions, .. } = decode(offer)?;
    let newest = VERSIONS.end().min(versions.end());
    match VERSIONS.contains(newest) && versions.contains(newest) {
        true => Ok(()),
        false => Err(PeerError::NoCommonVersion(versions)),
    }
}

/// Writes one message and flushes. Not cancel-safe.
pub async fn send<T: Serialize + ?Sized>(
    sink: &mut (impl AsyncWrite + Unpin),
    message: &T,
) -> io::Result<()> {
    let frame = encode(message)?;
    sink.write_all(&frame).await?;
    sink.flush().await
}

/// Reads one message of at most `max_size` bytes, and nothing beyond it.
///
/// Not cancel-safe: in a `select!`, use a [`FrameReader`](crate::FrameReader) and [`decode`].
pub async fn receive<T: DeserializeOwned>(
    source: &mut (impl AsyncRead + Unpin),
    max_size: usize,
) -> io::Result<T> {
    decode(&receive_frame(source, max_size).await?)
}

async fn receive_frame(
    source: &mut (impl AsyncRead + Unpin),
    max_size: usize,
) -> io::Result<Vec<u8>> {
    let size = check_size(source.read_u32().await? as usize, max_size)?;
    let mut body = Vec::new();
    read_up_to(source, &mut body, size).await?;
    Ok(body)
}

/// One message as [`send`] writes it, size included.
pub fn encode<T: Serialize + ?Sized>(message: &T) -> io::Result<Vec<u8>> {
    let mut frame = postcard::to_extend(message, vec![0; 4]).map_err(invalid)?;
    let size = u32::try_from(frame.len() - 4).map_err(|_| invalid("a message is over 4 GiB"))?;
    frame[..4].copy_from_slice(&size.to_be_bytes());
    Ok(frame)
}

/// The message in a frame, its size already removed.
pub fn decode<'a, T: Deserialize<'a>>(frame: &'a [u8]) -> io::Result<T> {
    postcard::from_bytes(frame).map_err(invalid)
}

/// Unlike `TcpStream::connect`, which reports the last address's error, this calls it a refusal
/// only if every address refused.
async fn connect(address: &str) -> Result<TcpStream, PeerError> {
    let mut failure = None;
    for resolved in tokio::net::lookup_host(address).await? {
        match TcpStream::connect(resolved).await {
            Ok(socket) => return Ok(socket),
            Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => {
                failure.get_or_insert(PeerError::Refused);
            }
            // This machine lacks the address family, which says nothing about the other one.
            Err(error) if error.kind() == io::ErrorKind::AddrNotAvailable && resolved.is_ipv6() => {
            }
            Err(error) => failure = Some(error.into()),
        }
    }
    Err(failure
        .unwrap_or_else(|| io::Error::other(format!("{address} has no usable address")).into()))
}

async fn in_time(
    handshake: impl Future<Output = Result<Stream, PeerError>>,
) -> Result<Stream, PeerError> {
    // Boxed, or the TLS handshake's kilobytes would sit in every caller's future for good.
    tokio::time::timeout(HANDSHAKE_TIMEOUT, Box::pin(handshake))
        .await
        .unwrap_or(Err(PeerError::TimedOut))
}

/// What both sides sign: both first messages and, under TLS, a value unique to the session.
struct Challenge {
    key: Option<hmac::Key>,
    text: Vec<u8>,
}

impl Challenge {
    fn new(
        security: &PeerSecurity,
        stream: &Stream,
        [dialler, acceptor]: &Openings,
    ) -> io::Result<Self> {
        const LABEL: &[u8] = b"EXPORTER-evenkeel-peer";
        let session = match stream {
            Stream::Plain(_) => Ok([0; 32]),
            Stream::Tls(tls) => match &**tls {
                TlsStream::Client(tls) => {
                    tls.get_ref().1.export_keying_material([0; 32], LABEL, None)
                }
                TlsStream::Server(tls) => {
                    tls.get_ref().1.export_keying_material([0; 32], LABEL, None)
                }
            },
        };
        let key = |secret: &Secret| hmac::Key::new(hmac::HMAC_SHA256, secret.expose().as_bytes());
        Ok(Self {
            key: security.secret.as_ref().map(key),
            text: [&dialler[..], acceptor, &session.map_err(invalid)?].concat(),
        })
    }

    fn prove(&self, role: &[u8]) -> Proof {
        let key = self.key.as_ref()?;
        Some(hmac::sign(key, &[role, &self.text].concat()).as_ref().to_vec())
    }

    fn verify(&self, role: &[u8], proof: &Proof) -> bool {
        match (&self.key, proof) {
            (Some(key), Some(tag)) => hmac::verify(key, &[role, &self.text].concat(), tag).is_ok(),
            (key, proof) => key.is_none() && proof.is_none(),
        }
    }
}

fn invalid(reason: impl ToString) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, reason.to_string())
}
