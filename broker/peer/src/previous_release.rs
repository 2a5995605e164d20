//! The protocol of release 0.1, where it differs. It can't negotiate, so each side opens with a bare
//! nonce. Three of its channels have no `Hello`, and two of those carry one call to a connection.
//!
//! A broker dials with it until it has seen the format level rise. So it is accepted after that
//! too: a broker that is blank, or was away, must get in to learn the level, and a broker of 0.1
//! to be told by the controller why it is refused.
//!
//! The release after this one deletes the module. While a cluster is rolled to that one, a blank
//! broker must run it too.

use std::io;

use evenkeel_protocol::Stream;
use tokio::time::timeout;

use crate::handshake::{Channel, Established, MAX_HANDSHAKE_BYTES, Nonce, Openings};
use crate::message::{receive, send};
use crate::rpc::{CallError, MAX_MESSAGE_BYTES, Rpc};

pub const HANDSHAKE_VERSION: u8 = 1;
const FORMAT_LEVEL: u16 = 1;

pub fn may_be_running(format_level: u16) -> bool {
    format_level <= FORMAT_LEVEL
}

/// Whether a dialler's first message is this handshake's. An offer is longer.
pub fn sent(opening: &[u8]) -> bool {
    opening.len() == size_of::<Nonce>()
}

pub async fn open(stream: &mut Stream) -> io::Result<Openings> {
    let ours: Nonce = rand::random();
    send(stream, &ours).await?;
    let theirs: Nonce = receive(stream, MAX_HANDSHAKE_BYTES).await?;
    Ok([ours.into(), theirs.into()])
}

pub async fn answer(stream: &mut Stream, theirs: Vec<u8>) -> io::Result<Openings> {
    let ours: Nonce = rand::random();
    send(stream, &ours).await?;
    Ok([theirs, ours.into()])
}

pub fn lacks_hello(connection: &Established, channel: Channel) -> bool {
    connection.is_previous_release && (channel == Channel::Replication || has_single_calls(channel))
}

pub fn has_single_calls(channel: Channel) -> bool {
    matches!(channel, Channel::Repair | Channel::HighWatermarks)
}

pub async fn call_once<R: Rpc>(mut stream: Stream, request: R) -> Result<R::Response, CallError> {
    let call = async {
        send(&mut stream, &request).await?;
        receive(&mut stream, MAX_MESSAGE_BYTES).await
    };
    timeout(R::SILENCE_LIMIT, call).await.ok().and_then(Result::ok).ok_or(CallError::Lost)
}

pub async fn serve_once<R: Rpc, F: Future<Output = R::Response>>(
    mut stream: Stream,
    handle: impl Fn(R) -> F,
) -> io::Result<()> {
    let request = timeout(R::SILENCE_LIMIT, receive(&mut stream, MAX_MESSAGE_BYTES)).await??;
    let handling = handle(request);
    let response = handling.await;
    timeout(R::SILENCE_LIMIT, send(&mut stream, &response)).await?
}
