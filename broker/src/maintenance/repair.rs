//! Mending damaged segments with other replicas' batches, and giving ours to them.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use evenkeel_log::{Found, Log, Repair};
use evenkeel_metadata::{BrokerId, PartitionId};
use evenkeel_protocol::Stream;
use evenkeel_protocol::peer::{self, Channel};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::{blocking, checkpoint, complain, tend};
use crate::broker::Broker;
use crate::replicas::Partition;

const RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// Each try copies the segment, so one that failed is not repeated at once.
const REST_AFTER_FAILURE: Duration = Duration::from_secs(10);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(30);
const DONATION_BYTES: usize = 4 << 20;

/// The one message that a connection on [`Channel::Repair`] carries to the donor.
#[derive(Serialize, Deserialize)]
struct Ask {
    donor: BrokerId,
    partition: PartitionId,
    offset: i64,
}

#[derive(Serialize, Deserialize)]
enum Answer {
    Batches(Bytes),
    NothingBelow(i64),
    /// The replica is not open, or its disk failed. It may yet have the records.
    Unavailable,
}

/// The repairs under way, one task for each replica. They end when this is dropped.
#[derive(Default)]
pub(super) struct Repairs {
    tasks: JoinSet<()>,
    running: Running,
}

type Running = Arc<Mutex<FxHashMap<PartitionId, Arc<Partition>>>>;

impl Repairs {
    /// Mends all of a replica's damage, unless that is being done.
    pub fn start(&mut self, broker: &Arc<Broker>, partition: &Arc<Partition>) {
        while self.tasks.try_join_next().is_some() {}
        let known = self.running.lock().insert(partition.id, partition.clone());
        if known.is_none() {
            self.tasks.spawn(mend_all(broker.clone(), partition.id, self.running.clone()));
        }
    }
}

async fn mend_all(broker: Arc<Broker>, id: PartitionId, running: Running) {
    while let Some(partition) = still_damaged(id, &running) {
        let result = mend_one(&broker, &partition).await;
        let was_overtaken = result.as_ref().is_err_and(|e| e.kind() == io::ErrorKind::Interrupted);
        if complain(&partition, "mend a damaged segment", result).is_none() {
            sleep(if was_overtaken { RETRY_INTERVAL } else { REST_AFTER_FAILURE }).await;
        }
    }
}

/// Looks and signs off under one lock, so that damage found just then starts a new task.
fn still_damaged(id: PartitionId, running: &Running) -> Option<Arc<Partition>> {
    let mut running = running.lock();
    let partition = running.remove(&id)?;
    tend(&partition, Log::damage).ok()??;
    running.insert(id, partition.clone());
    Some(partition)
}

async fn mend_one(broker: &Broker, partition: &Arc<Partition>) -> io::Result<()> {
    let shared = partition.clone();
    let job = blocking(move || match tend(&shared, Log::repair_job)?? {
        Some(job) => Ok(job),
        None => {
            checkpoint(&shared)?;
            tend(&shared, Log::repair_job)??.ok_or(io::ErrorKind::Interrupted.into())
        }
    });
    let (mut job, mut lost) = (job.await?, Vec::new());
    loop {
        let missing;
        (missing, job) = blocking(move || Ok((job.missing()?, job))).await?;
        let Some(missing) = missing else { break };
        job = fill(broker, partition, job, missing, &mut lost).await?;
    }
    let shared = partition.clone();
    blocking(move || match tend(&shared, |log| log.finish_repair(&mut job))?? {
        true => Ok(()),
        false => Err(io::ErrorKind::Interrupted.into()),
    })
    .await?;
    let (topic, index) = (&partition.topic, partition.id.index);
    if lost.is_empty() {
        tracing::info!(%topic, partition = index, "mended a damaged segment");
    }
    for offsets in lost {
        let cause = "no replica has these damaged records, so consumers will skip them";
        broker.replicas.losses.report(partition, offsets, cause);
    }
    Ok(())
}

/// Settles the first of the missing offsets. It gives none up while a replica has yet to answer.
async fn fill(
    broker: &Broker,
    partition: &Arc<Partition>,
    mut job: Repair,
    missing: Range<i64>,
    lost: &mut Vec<Range<i64>>,
) -> io::Result<Repair> {
    let mut has_warned = false;
    loop {
        let (offset, damage) =
            tend(partition, |log| (missing.start.max(log.start_offset()), log.damage()))?;
        if offset >= missing.end || damage.is_none() {
            job.skip(missing.end);
            return Ok(job);
        }
        let (mut nothing_below, mut silent) = (missing.end, Vec::new());
        let replicas = broker.control.state().partition(partition.id).map(|p| p.replicas.to_vec());
        for donor in replicas.ok_or(io::ErrorKind::Interrupted)? {
            if donor == broker.settings.node_id {
                continue;
            }
            match timeout(
                ANSWER_TIMEOUT,
                ask(broker, Ask { donor, partition: partition.id, offset }),
            )
            .await
            {
                Ok(Ok(Answer::Batches(bytes))) => {
                    let helped;
                    (helped, job) = blocking(move || Ok((job.supply(&bytes)?, job))).await?;
                    if helped {
                        return Ok(job);
                    }
                }
                Ok(Ok(Answer::NothingBelow(end))) => {
                    nothing_below = end.clamp(offset + 1, nothing_below)
                }
                _ => silent.push(donor),
            }
        }
        if silent.is_empty() {
            job.skip(nothing_below);
            lost.push(offset..nothing_below);
            return Ok(job);
        }
        if !std::mem::replace(&mut has_warned, true) {
            tracing::warn!(
                topic = %partition.topic, partition = partition.id.index, offset, brokers = ?silent,
                "mending a damaged segment waits for these brokers; if they are gone for good, \
                 remove them from the partition's replicas"
            );
        }
        sleep(RETRY_INTERVAL).await;
    }
}

async fn ask(broker: &Broker, ask: Ask) -> io::Result<Answer> {
    let address =
        broker.control.state().broker(ask.donor).and_then(|donor| {
            donor.registration.internal_address.as_ref().map(ToString::to_string)
        });
    let address = address.ok_or(io::ErrorKind::AddrNotAvailable)?;
    let level = broker.control.state().format_level();
    let dialled = peer::dial(&address, Channel::Repair, level, &broker.replicas.security).await;
    let mut stream = dialled.map_err(io::Error::other)?;
    peer::send(&mut stream, &ask).await?;
    peer::receive(&mut stream, i32::MAX as usize).await
}

/// Answers another broker that is mending a segment.
pub async fn donate(broker: &Broker, mut stream: Stream) -> io::Result<()> {
    let ask: Ask = timeout(ANSWER_TIMEOUT, peer::receive(&mut stream, 64)).await??;
    let answer = match broker.replicas.get(ask.partition) {
        Some(partition) if ask.donor == broker.settings.node_id => {
            blocking(move || look_up(&partition, ask.offset)).await.unwrap_or(Answer::Unavailable)
        }
        _ => Answer::Unavailable,
    };
    timeout(ANSWER_TIMEOUT, peer::send(&mut stream, &answer)).await?
}

fn look_up(partition: &Arc<Partition>, offset: i64) -> io::Result<Answer> {
    let (job, start_offset) =
        tend(partition, |log| (log.donation_job(offset), log.start_offset()))?;
    Ok(match job?.map(|job| job.run(DONATION_BYTES)).transpose()? {
        Some(Found::Batches(bytes)) => Answer::Batches(bytes.into()),
        Some(Found::NothingBelow(offset)) => Answer::NothingBelow(offset),
        None if offset < start_offset => Answer::NothingBelow(start_offset),
        None => Answer::NothingBelow(i64::MAX),
    })
}
