//! Numbered requests and responses over one connection. A caller may give up on a call at any
//! moment without disturbing the others.

use std::collections::HashMap;
use std::io;
use std::time::Duration;

use evenkeel_protocol::{FrameReader, Stream, WriteHalf};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::AsyncWriteExt;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep_until};

use crate::handshake::Channel;
use crate::message::{decode, encode};

/// A snapshot travels as one message, and so does a batch of any size that its topic allows.
pub(crate) const MAX_MESSAGE_BYTES: usize = i32::MAX as usize;

/// A request of one of the protocols between brokers.
pub trait Rpc: Serialize + DeserializeOwned + Send + Sync + 'static {
    type Response: Serialize + DeserializeOwned + Send + Sync + 'static;
    const CHANNEL: Channel;
    /// How long the other side may owe a response and send nothing before the connection is
    /// given up. TCP alone would take minutes to notice, and be slow to resume after a partition.
    const SILENCE_LIMIT: Duration;
}

/// Why a call has no response.
#[derive(Clone, Debug, thiserror::Error)]
pub enum CallError {
    /// The other side never saw the request.
    #[error("{0}")]
    NotSent(String),
    /// It may have acted on it.
    #[error("the connection was lost")]
    Lost,
}

type Call<R> = (R, oneshot::Sender<<R as Rpc>::Response>);

/// The dialling side. It closes when its last clone is dropped.
pub struct RpcConnection<R: Rpc> {
    calls: mpsc::UnboundedSender<Call<R>>,
}

impl<R: Rpc> Clone for RpcConnection<R> {
    fn clone(&self) -> Self {
        Self { calls: self.calls.clone() }
    }
}

impl<R: Rpc> RpcConnection<R> {
    pub(crate) fn new(stream: Stream) -> Self {
        let (calls, queue) = mpsc::unbounded_channel();
        tokio::spawn(async move {
            if let Err(error) = drive::<R>(stream, queue).await {
                tracing::debug!(%error, "a connection to a broker ended");
            }
        });
        Self { calls }
    }

    pub async fn call(&self, request: R) -> Result<R::Response, CallError> {
        let (sender, response) = oneshot::channel();
        let closed = |_| CallError::NotSent("the connection is closed".into());
        self.calls.send((request, sender)).map_err(closed)?;
        response.await.map_err(|_| CallError::Lost)
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.calls.is_closed()
    }
}

async fn drive<R: Rpc>(
    stream: Stream,
    mut calls: mpsc::UnboundedReceiver<Call<R>>,
) -> io::Result<()> {
    let (source, sink) = stream.into_split();
    let mut responses = FrameReader::new(source, MAX_MESSAGE_BYTES);
    let (frames, outbox) = mpsc::unbounded_channel();
    let mut writing = std::pin::pin!(write_frames(sink, outbox));
    let mut waiting: HashMap<u64, oneshot::Sender<R::Response>> = HashMap::new();
    let (mut last_id, mut deadline) = (0_u64, Instant::now());
    loop {
        tokio::select! {
            // Responses come first, so that waking from a pause isn't taken for the other's silence.
            biased;
            frame = responses.next() => {
                let frame = frame?.ok_or(io::ErrorKind::UnexpectedEof)?;
                let (id, response): (u64, R::Response) = decode(&frame)?;
                if let Some(caller) = waiting.remove(&id) {
                    caller.send(response).ok();
                }
                deadline = deadline.max(Instant::now() + R::SILENCE_LIMIT);
            }
            ended = &mut writing => return ended,
            call = calls.recv() => {
                let Some((request, caller)) = call else { return Ok(()) };
                last_id += 1;
                let frame = encode(&(last_id, request))?;
                if waiting.is_empty() {
                    deadline = Instant::now() + R::SILENCE_LIMIT;
                }
                // Allows for a link as slow as 1 MB/s.
                deadline += Duration::from_micros(frame.len() as u64);
                waiting.insert(last_id, caller);
                frames.send(frame).ok();
            }
            () = sleep_until(deadline), if !waiting.is_empty() => {
                return Err(io::ErrorKind::TimedOut.into());
            }
        }
    }
}

async fn write_frames(
    mut sink: WriteHalf,
    mut frames: mpsc::UnboundedReceiver<Vec<u8>>,
) -> io::Result<()> {
    while let Some(frame) = frames.recv().await {
        sink.write_all(&frame).await?;
        sink.flush().await?;
    }
    Ok(())
}

/// Answers requests, each in a task of its own, until the connection ends.
pub(crate) async fn serve<R: Rpc, F>(stream: Stream, handle: impl Fn(R) -> F) -> io::Result<()>
where
    F: Future<Output = R::Response> + Send + 'static,
{
    let (source, sink) = stream.into_split();
    let mut requests = FrameReader::new(source, MAX_MESSAGE_BYTES);
    let (frames, outbox) = mpsc::unbounded_channel();
    let reading = async move {
        while let Some(frame) = requests.next().await? {
            let (id, request): (u64, R) = decode(&frame)?;
            let (handling, frames) = (handle(request), frames.clone());
            tokio::spawn(async move {
                match encode(&(id, handling.await)) {
                    Ok(frame) => drop(frames.send(frame)),
                    Err(error) => tracing::error!(%error, "cannot encode a response to a broker"),
                }
            });
        }
        Ok(())
    };
    tokio::select! {
        ended = reading => ended,
        ended = write_frames(sink, outbox) => ended,
    }
}
