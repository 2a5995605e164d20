//! Fetch, for consumers. Followers have a protocol of their own, so no client can pose as one.

mod encode;
mod read;
mod session;

use std::sync::Arc;

use bytes::Bytes;
use evenkeel_replication::Isolation;
use evenkeel_wire::{CodecError, decode_request};
use futures::FutureExt;
use kafka_protocol::messages::FetchRequest;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

pub use session::Sessions;

use super::Answer;
use crate::call::Call;
use crate::clock;
use crate::metrics::COUNTS;
use crate::net::Outgoing;
use read::{Found, Reader};
use session::Session;

pub(super) fn start(call: Call, correlation_id: i32, body: Bytes) -> Result<Answer, CodecError> {
    let request: FetchRequest = decode_request(body, call.version)?;
    Ok(async move { Ok(answer(&call, correlation_id, &request).await) }.boxed())
}

/// The isolation level as requests number it.
pub(super) fn isolation(level: i8) -> Isolation {
    if level == 0 { Isolation::Uncommitted } else { Isolation::Committed }
}

async fn answer(call: &Call, correlation_id: i32, request: &FetchRequest) -> Outgoing {
    if let Some(meter) = &call.meter {
        meter.await_first_turn().await;
    }
    let sessions = &call.broker.fetch_sessions;
    let mut session = match sessions.check_out(request, call.version) {
        Ok(session) => session,
        Err(error) => return encode::refusal(call, correlation_id, error),
    };
    let found = poll(call, request, &session).await;
    let bytes = found.iter().map(Found::bytes).sum::<usize>();
    COUNTS.consumed_bytes.inc_by(bytes as u64);
    let news = session.take_news(found);
    let session_id = sessions.check_in(session, call.broker.config().max_fetch_sessions);
    encode::response(call, correlation_id, session_id, call.charge(bytes), news)
}

/// Reads every partition of the session, again and again until there is enough or time is up.
async fn poll(call: &Call, request: &FetchRequest, session: &Session) -> Vec<Found> {
    let deadline = clock::deadline_after(request.max_wait_ms);
    let reader = Reader::new(call, request, session).await;
    let is_final = |found: &[Found]| {
        let bytes: usize = found.iter().map(Found::bytes).sum();
        bytes >= request.min_bytes.max(0) as usize
            || found.iter().any(Found::is_urgent)
            || found.is_empty()
    };
    let found = reader.read();
    if is_final(&found) || Instant::now() >= deadline {
        return found;
    }
    let bell = Arc::new(Notify::new());
    let _watches: Vec<_> = reader
        .partitions()
        .map(|(partition, offset)| partition.watch(offset.saturating_add(1), &bell))
        .collect();
    loop {
        let found = reader.read();
        if is_final(&found) || timeout_at(deadline, bell.notified()).await.is_err() {
            return found;
        }
    }
}
