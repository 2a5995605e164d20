//! Fetch, for consumers. Followers have a protocol of their own, so no client can pose as one.

mod encode;
mod read;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use evenkeel_protocol::{CodecError, decode_request};
use evenkeel_replication::Isolation;
use futures::FutureExt;
use futures::future::OptionFuture;
use kafka_protocol::messages::FetchRequest;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, timeout_at};

use super::PendingResponse;
use crate::call::Call;
use crate::clock;
use crate::counts::COUNTS;
use crate::outgoing::Outgoing;
use read::{FetchReader, Fetched};

/// What a long poll holds for each partition, besides its session.
const PARKED_BYTES_PER_PARTITION: usize = 160;
/// A consumer that there is no memory to park is answered at once, and its next request waits
/// instead: for its `max_wait_ms`, or this if it is less.
const LONGEST_PAUSE: Duration = Duration::from_millis(500);
/// How long one waits that there is no memory to send records to.
const WITHHELD_PAUSE: Duration = Duration::from_millis(100);

pub(super) fn start(
    call: Call,
    correlation_id: i32,
    body: Bytes,
) -> Result<PendingResponse, CodecError> {
    let request: FetchRequest = decode_request(body, call.version)?;
    Ok(async move { Ok(answer(call, correlation_id, request).await) }.boxed())
}

/// The isolation level as requests number it.
pub(super) fn isolation(level: i8) -> Isolation {
    if level == 0 { Isolation::Uncommitted } else { Isolation::Committed }
}

async fn answer(mut call: Call, correlation_id: i32, request: FetchRequest) -> Outgoing {
    if let Some(meter) = &call.meter {
        meter.await_first_turn().await;
    }
    let mut session = match call.broker.fetch_sessions.check_out(&request, call.version) {
        Ok(session) => session,
        Err(error) => return encode::refusal(&call, correlation_id, error),
    };
    let deadline = clock::deadline_after(request.max_wait_ms);
    let min_bytes = request.min_bytes.max(0) as usize;
    let reader = FetchReader::new(&call, &request, &session).await;
    // Both hold the request's share of memory, which others may be waiting for.
    drop(request);
    call.client_id = Default::default();

    let (mut found, mut pause) = (reader.read(), Duration::ZERO);
    let (memory, allowance) = (&call.broker.memory, call.broker.allowance());
    if !is_final(&found, min_bytes) && Instant::now() < deadline {
        let bytes = session.bytes() + session.wants.len() * PARKED_BYTES_PER_PARTITION;
        match (bytes > allowance).then(|| memory.parked.charge(bytes)) {
            Some(None) => pause = LONGEST_PAUSE.min(deadline - Instant::now()),
            _charge => {
                drop((found, call.share.take()));
                found = poll(&reader, min_bytes, deadline).await;
            }
        }
    }
    if bytes_of(&found) > call.broker.allowance() && memory.withholds_records() {
        found.iter_mut().for_each(Fetched::withhold_records);
        pause = WITHHELD_PAUSE;
    }

    let bytes = bytes_of(&found);
    COUNTS.consumed_bytes.inc_by(bytes as u64);
    let news = read::take_news(&mut session, found);
    let slots = call.broker.config().max_fetch_sessions;
    let session_id = call.broker.fetch_sessions.check_in(session, slots);
    let mut answer = encode::response(&call, correlation_id, session_id, call.charge(bytes), news);
    answer.pause = pause;
    answer
}

/// Reads every partition, again and again until there is enough or time is up.
async fn poll(reader: &FetchReader, min_bytes: usize, deadline: Instant) -> Vec<Fetched> {
    let notify = Arc::new(Notify::new());
    let _watches: Vec<_> = reader
        .partitions()
        .map(|(partition, offset)| partition.watch(offset.saturating_add(1), &notify))
        .collect();
    let mut downloads = reader.tiering.downloads();
    loop {
        downloads.iter_mut().for_each(watch::Receiver::mark_unchanged);
        let found = reader.read();
        if is_final(&found, min_bytes) || Instant::now() >= deadline {
            return found;
        }
        let awaited = downloads.as_mut().filter(|_| found.iter().any(Fetched::is_remote));
        drop(found);
        let download = OptionFuture::from(awaited.map(watch::Receiver::changed));
        tokio::select! {
            _ = timeout_at(deadline, notify.notified()) => {}
            Some(_) = download => {}
        }
    }
}

fn is_final(found: &[Fetched], min_bytes: usize) -> bool {
    bytes_of(found) >= min_bytes || found.iter().any(Fetched::is_urgent) || found.is_empty()
}

fn bytes_of(found: &[Fetched]) -> usize {
    found.iter().map(Fetched::bytes).sum()
}
