//! Numbered requests and answers over one connection. A caller may give up on a call at any
//! moment without disturbing the others.

use std::collections::HashMap;
use std::io;
use std::time::Duration;

use evenkeel_protocol::{FrameReader, Stream, WriteHalf, peer};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::AsyncWriteExt;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep_until};

/// A snapshot travels as one message.
const MAX_MESSAGE_BYTES: usize = 1 << 30;

/// A request of one of the protocols between brokers.
pub trait Question: Serialize + DeserializeOwned + Send + Sync + 'static {
    type Answer: Serialize + DeserializeOwned + Send + Sync + 'static;
    const CHANNEL: peer::Channel;
    /// How long the other side may owe an answer and send nothing before the connection is
    /// given up. TCP alone would take minutes to notice, and be slow to resume after a partition.
    const PATIENCE: Duration;
}

/// Why a call has no answer.
#[derive(Clone, Debug, thiserror::Error)]
pub enum CallError {
    /// The other side never saw the request.
    #[error("{0}")]
    NotSent(String),
    /// It may have acted on it.
    #[error("the connection was lost")]
    Lost,
}

type Call<Q> = (Q, oneshot::Sender<<Q as Question>::Answer>);

/// The dialling side. It closes when its last clone is dropped.
pub struct Connection<Q: Question> {
    calls: mpsc::UnboundedSender<Call<Q>>,
}

impl<Q: Question> Clone for Connection<Q> {
    fn clone(&self) -> Self {
        Self { calls: self.calls.clone() }
    }
}

impl<Q: Question> Connection<Q> {
    pub fn new(stream: Stream) -> Self {
        let (calls, queue) = mpsc::unbounded_channel();
        tokio::spawn(async move {
            if let Err(error) = drive::<Q>(stream, queue).await {
                tracing::debug!(%error, "a connection to a broker ended");
            }
        });
        Self { calls }
    }

    pub async fn call(&self, question: Q) -> Result<Q::Answer, CallError> {
        let (sender, answer) = oneshot::channel();
        let closed = |_| CallError::NotSent("the connection is closed".into());
        self.calls.send((question, sender)).map_err(closed)?;
        answer.await.map_err(|_| CallError::Lost)
    }

    pub fn is_closed(&self) -> bool {
        self.calls.is_closed()
    }
}

async fn drive<Q: Question>(
    stream: Stream,
    mut calls: mpsc::UnboundedReceiver<Call<Q>>,
) -> io::Result<()> {
    let (source, sink) = stream.into_split();
    let mut answers = FrameReader::new(source, MAX_MESSAGE_BYTES);
    let (frames, outbox) = mpsc::unbounded_channel();
    let mut writing = std::pin::pin!(write_frames(sink, outbox));
    let mut waiting: HashMap<u64, oneshot::Sender<Q::Answer>> = HashMap::new();
    let (mut last_id, mut deadline) = (0_u64, Instant::now());
    loop {
        tokio::select! {
            // Answers come first, so that waking from a pause isn't taken for the other's silence.
            biased;
            frame = answers.next() => {
                let frame = frame?.ok_or(io::ErrorKind::UnexpectedEof)?;
                let (id, answer): (u64, Q::Answer) = peer::decode(&frame)?;
                if let Some(caller) = waiting.remove(&id) {
                    caller.send(answer).ok();
                }
                deadline = deadline.max(Instant::now() + Q::PATIENCE);
            }
            ended = &mut writing => return ended,
            call = calls.recv() => {
                let Some((question, caller)) = call else { return Ok(()) };
                last_id += 1;
                let frame = peer::encode(&(last_id, question))?;
                if waiting.is_empty() {
                    deadline = Instant::now() + Q::PATIENCE;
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
pub async fn serve<Q: Question, F>(stream: Stream, answer: impl Fn(Q) -> F) -> io::Result<()>
where
    F: Future<Output = Q::Answer> + Send + 'static,
{
    let (source, sink) = stream.into_split();
    let mut questions = FrameReader::new(source, MAX_MESSAGE_BYTES);
    let (frames, outbox) = mpsc::unbounded_channel();
    let reading = async move {
        while let Some(frame) = questions.next().await? {
            let (id, question): (u64, Q) = peer::decode(&frame)?;
            let (answering, frames) = (answer(question), frames.clone());
            tokio::spawn(async move {
                match peer::encode(&(id, answering.await)) {
                    Ok(frame) => drop(frames.send(frame)),
                    Err(error) => tracing::error!(%error, "cannot encode an answer to a broker"),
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
