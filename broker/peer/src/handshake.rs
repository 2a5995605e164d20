//! How a connection between brokers opens, on the internal listener that Kafka's protocol shares.
//!
//! 1. The dialler sends a preamble in the clear: magic, the handshake's version and [`Channel`].
//!    So the acceptor can hand the bare socket to the runtime that serves the channel.
//! 2. TLS, if configured.
//! 3. Each side sends a nonce and the versions of the messages that it speaks. The newest that
//!    both do holds for the connection.
//! 4. Each side proves that it knows the cluster secret, the dialler first, so that a stranger
//!    who connects gets nothing to guess against. Under TLS a proof holds for that session only.

use std::io;
use std::ops::RangeInclusive;
use std::time::Duration;

use evenkeel_host::Socket;
use evenkeel_metadata::FormatLevel;
use evenkeel_protocol::tls::{ClientTls, ServerTls, begins_handshake, cause_of};
use evenkeel_protocol::{Secret, Stream};
use ring::hmac;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::message::{decode, invalid, receive, receive_frame, send};
use crate::previous_release;

/// Read as a Kafka frame's size this is over 1 GiB, and TLS starts with 0x16: one byte tells.
const MAGIC: [u8; 4] = *b"EVKL";
/// This never rises again: what changes from now on is negotiated.
const HANDSHAKE_VERSION: u8 = 2;
/// The versions of the messages that this release offers. Each is numbered as its format level.
const VERSIONS: RangeInclusive<u16> = 2..=2;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
pub(crate) const MAX_HANDSHAKE_BYTES: usize = 256;
const DIALLER: &[u8] = b"evenkeel dialler";
const ACCEPTOR: &[u8] = b"evenkeel acceptor";

pub(crate) type Nonce = [u8; 32];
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
    /// Where partitions end, for the lag of groups. Only below format level 2.
    HighWatermarks = 6,
    /// The catalog, backups and restores. Only from format level 2 on.
    Tiering = 7,
    /// Where partitions start and end, for the lag of groups. Only from format level 2 on.
    OffsetRanges = 8,
}

/// A connection whose two ends know the cluster secret.
#[derive(Debug)]
pub(crate) struct Established {
    pub stream: Stream,
    /// Whether it was opened in the previous release's way, and so speaks that release's protocol.
    pub is_previous_release: bool,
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
pub enum HandshakeError {
    /// The host is up and nothing listens there, at any of its addresses: the process is gone.
    #[error("connection refused")]
    Refused,
    #[error("the brokers don't share the same cluster secret")]
    WrongSecret,
    #[error("the other broker dialled without TLS, which this one requires")]
    TlsRequired,
    #[error("the other broker dialled with TLS, for which this one has no certificate")]
    TlsUnavailable,
    /// One side refused the other's certificate or terms.
    #[error("TLS failed: {}", cause_of(.0).map_or(.0.to_string(), |it| it.to_string()))]
    Tls(io::Error),
    #[error(
        "the other broker speaks versions {0:?} and this one {VERSIONS:?}; upgrade one release at a time"
    )]
    NoCommonVersion(RangeInclusive<u16>),
    #[error("no handshake within {0:?}")]
    TimedOut(Duration),
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl HandshakeError {
    fn in_handshake(error: io::Error) -> Self {
        if error.kind() == io::ErrorKind::InvalidData { Self::Tls(error) } else { Self::Io(error) }
    }
}

/// Only settings that disagree are `PermissionDenied`: a broker that stops midway has done no wrong.
impl From<HandshakeError> for io::Error {
    fn from(error: HandshakeError) -> Self {
        match error {
            HandshakeError::Io(error) => error,
            HandshakeError::Refused | HandshakeError::TimedOut(_) => Self::other(error),
            _ => Self::new(io::ErrorKind::PermissionDenied, format!("refused a broker: {error}")),
        }
    }
}

/// The channel of an accepted socket, whose preamble is then consumed. `None`, with nothing consumed,
/// if it speaks Kafka's protocol. The caller bounds the wait.
pub async fn classify(socket: &mut Socket) -> io::Result<Option<Channel>> {
    socket.set_nodelay()?;
    if socket.peek().await? != MAGIC[0] {
        return Ok(None);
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
        Channel::HighWatermarks,
        Channel::Tiering,
        Channel::OffsetRanges,
    ]
    .into_iter()
    .find(|known| *known as u8 == channel)
    .map(Some)
    .ok_or_else(|| invalid(format!("channel {channel} is unknown")))
}

/// Opens a private connection to `host:port`, in a cluster that is known to have reached
/// `format_level`. Gives up after 10 s.
pub(crate) async fn dial(
    address: &str,
    channel: Channel,
    format_level: FormatLevel,
    security: &PeerSecurity,
) -> Result<Established, HandshakeError> {
    in_time(async {
        let mut socket = match evenkeel_host::connect(address).await {
            Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => {
                return Err(HandshakeError::Refused);
            }
            connected => connected?,
        };
        socket.set_nodelay()?;
        let is_previous_release = previous_release::may_be_running(format_level);
        let version = if is_previous_release {
            previous_release::HANDSHAKE_VERSION
        } else {
            HANDSHAKE_VERSION
        };
        socket.write_all(&[&MAGIC[..], &[version, channel as u8]].concat()).await?;
        let mut stream = match &security.tls {
            Some(tls) if tls.stage != TlsStage::Accept => {
                tls.client.connect(address, socket).await.map_err(HandshakeError::in_handshake)?
            }
            _ => Stream::Plain(socket),
        };
        let openings = match is_previous_release {
            true => previous_release::open(&mut stream).await?,
            false => open(&mut stream).await?,
        };
        let challenge = Challenge::new(security, &stream, &openings)?;
        send(&mut stream, &challenge.prove(DIALLER)).await?;
        let verdict: Option<Proof> = receive(&mut stream, MAX_HANDSHAKE_BYTES).await?;
        match verdict {
            Some(proof) if challenge.verify(ACCEPTOR, &proof) => {
                Ok(Established { stream, is_previous_release })
            }
            _ => Err(HandshakeError::WrongSecret),
        }
    })
    .await
}

/// Completes a private connection whose preamble [`classify`] consumed. Gives up after 10 s.
pub(crate) async fn accept(
    mut socket: Socket,
    security: &PeerSecurity,
) -> Result<Established, HandshakeError> {
    in_time(async {
        let mut stream = match (&security.tls, begins_handshake(&mut socket).await?) {
            (Some(tls), true) => {
                tls.server.accept(socket).await.map_err(HandshakeError::in_handshake)?
            }
            (None, true) => return Err(HandshakeError::TlsUnavailable),
            (Some(tls), false) if tls.stage == TlsStage::Require => {
                return Err(HandshakeError::TlsRequired);
            }
            (_, false) => Stream::plain(socket)?,
        };
        let theirs = receive_frame(&mut stream, MAX_HANDSHAKE_BYTES).await?;
        let is_previous_release = previous_release::sent(&theirs);
        let openings = match is_previous_release {
            true => previous_release::answer(&mut stream, theirs).await?,
            false => answer(&mut stream, theirs).await?,
        };
        let challenge = Challenge::new(security, &stream, &openings)?;
        let proof: Proof = receive(&mut stream, MAX_HANDSHAKE_BYTES).await?;
        let verdict = challenge.verify(DIALLER, &proof).then(|| challenge.prove(ACCEPTOR));
        send(&mut stream, &verdict).await?;
        verdict
            .map(|_| Established { stream, is_previous_release })
            .ok_or(HandshakeError::WrongSecret)
    })
    .await
}

/// The dialler's first message and the acceptor's, as they were sent.
pub(crate) type Openings = [Vec<u8>; 2];

async fn open(stream: &mut Stream) -> Result<Openings, HandshakeError> {
    let ours = offer(stream).await?;
    let theirs = receive_frame(stream, MAX_HANDSHAKE_BYTES).await?;
    agree(&theirs).map(|()| [ours, theirs])
}

/// Makes its offer even if there is no common version, so that both sides can say why.
async fn answer(stream: &mut Stream, theirs: Vec<u8>) -> Result<Openings, HandshakeError> {
    let ours = offer(stream).await?;
    agree(&theirs).map(|()| [theirs, ours])
}

async fn offer(stream: &mut Stream) -> io::Result<Vec<u8>> {
    let offer = Offer { nonce: rand::random(), versions: VERSIONS };
    send(stream, &offer).await?;
    postcard::to_stdvec(&offer).map_err(invalid)
}

fn agree(offer: &[u8]) -> Result<(), HandshakeError> {
    let Offer { versions, .. } = decode(offer)?;
    let newest = VERSIONS.end().min(versions.end());
    match VERSIONS.contains(newest) && versions.contains(newest) {
        true => Ok(()),
        false => Err(HandshakeError::NoCommonVersion(versions)),
    }
}

async fn in_time(
    handshake: impl Future<Output = Result<Established, HandshakeError>>,
) -> Result<Established, HandshakeError> {
    // Boxed, or the TLS handshake's kilobytes would sit in every caller's future for good.
    tokio::time::timeout(HANDSHAKE_TIMEOUT, Box::pin(handshake))
        .await
        .unwrap_or(Err(HandshakeError::TimedOut(HANDSHAKE_TIMEOUT)))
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
        let session = stream.channel_binding(b"EXPORTER-evenkeel-peer");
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
