//! Repairing damaged segments with other replicas' batches, and giving ours to them.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use evenkeel_log::{Log, Repair, RepairData};
use evenkeel_metadata::{BrokerId, PartitionId};
use evenkeel_peer::{Channel, Inbound, Links, Rpc};
use evenkeel_replication::Replica;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::{checkpoint, log_failure, with_log};
use crate::replicas::{Partition, Replicas};

const RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// Each try copies the segment, so one that failed is not repeated at once.
const REST_AFTER_FAILURE: Duration = Duration::from_secs(10);
const RESPONSE_BYTES: usize = 4 << 20;

/// Asks a source replica for its batches from `offset` on.
#[derive(Serialize, Deserialize)]
struct RepairRequest {
    source: BrokerId,
    partition: PartitionId,
    offset: i64,
}

impl Rpc for RepairRequest {
    type Response = RepairResponse;
    const CHANNEL: Channel = Channel::Repair;
    const SILENCE_LIMIT: Duration = Duration::from_secs(30);
}

#[derive(Serialize, Deserialize)]
enum RepairResponse {
    Batches(Bytes),
    NothingBelow(i64),
    /// The replica is not open, or its disk failed. It may yet have the records.
    Unavailable,
}

/// The repairs under way, one task for each replica. They end when this is dropped.
pub(super) struct Repairs {
    tasks: JoinSet<()>,
    repairer: Arc<Repairer>,
}

struct Repairer {
    replicas: Arc<Replicas>,
    links: Links<RepairRequest>,
    running: Running,
}

type Running = Mutex<FxHashMap<PartitionId, Arc<Partition>>>;

impl Repairs {
    pub fn new(replicas: Arc<Replicas>) -> Self {
        let (links, running) = (Links::new(replicas.peers.clone()), Running::default());
        Self { tasks: JoinSet::new(), repairer: Arc::new(Repairer { replicas, links, running }) }
    }

    /// Repairs all of a replica's damage, unless that is being done.
    pub fn start(&mut self, partition: &Arc<Partition>) {
        while self.tasks.try_join_next().is_some() {}
        let known = self.repairer.running.lock().insert(partition.id, partition.clone());
        if known.is_none() {
            self.tasks.spawn(repair_all(self.repairer.clone(), partition.id));
        }
    }
}

async fn repair_all(repairer: Arc<Repairer>, id: PartitionId) {
    while let Some(partition) = still_damaged(id, &repairer.running) {
        let result = repair_one(&repairer, &partition).await;
        let was_overtaken = result.as_ref().is_err_and(|e| e.kind() == io::ErrorKind::Interrupted);
        // A failed disk refuses at once, and the log may commit nothing until it is repaired.
        let was_cheap = was_overtaken || partition.volume().health().failure.is_some();
        if log_failure(&partition, "repair a damaged segment", result).is_none() {
            sleep(if was_cheap { RETRY_INTERVAL } else { REST_AFTER_FAILURE }).await;
        }
    }
}

/// Checks and unlists under one lock, so that damage found just then starts a new task.
fn still_damaged(id: PartitionId, running: &Running) -> Option<Arc<Partition>> {
    let mut running = running.lock();
    let partition = running.remove(&id)?;
    with_log(&partition, Log::damage).ok()??;
    running.insert(id, partition.clone());
    Some(partition)
}

async fn repair_one(repairer: &Repairer, partition: &Arc<Partition>) -> io::Result<()> {
    let mut job = match with_log(partition, Log::repair_job)?? {
        Some(job) => job,
        None => {
            checkpoint(partition.clone()).await?;
            with_log(partition, Log::repair_job)??.ok_or(io::ErrorKind::Interrupted)?
        }
    };
    let mut lost = Vec::new();
    loop {
        let missing;
        (missing, job) =
            partition.volume().sync_elsewhere(move || Ok((job.missing()?, job))).await?;
        let Some(missing) = missing else { break };
        job = fill(repairer, partition, job, missing, &mut lost).await?;
    }
    let give_up =
        |replica: &mut Replica| Vec::from_iter(lost.iter().map(|it| replica.give_up(it.clone())));
    let committed = partition.with(give_up).unwrap_or_default();
    let shared = partition.clone();
    partition
        .volume()
        .sync_elsewhere(move || match with_log(&shared, |log| log.finish_repair(&mut job))?? {
            true => Ok(()),
            false => Err(io::ErrorKind::Interrupted.into()),
        })
        .await?;
    let (topic, index) = (&partition.topic, partition.id.index);
    if lost.is_empty() {
        tracing::info!(%topic, partition = index, "repaired a damaged segment");
    } else {
        tracing::warn!(%topic, partition = index, offsets = ?lost, "repaired a damaged segment, without some records");
    }
    for offsets in committed.into_iter().filter(|offsets| !offsets.is_empty()) {
        let cause = "no replica has these damaged records, so consumers will skip them";
        repairer.replicas.losses.report(partition, offsets, cause);
    }
    Ok(())
}

/// Settles the first of the missing offsets. It gives none up while a replica has yet to answer.
async fn fill(
    Repairer { replicas, links, .. }: &Repairer,
    partition: &Arc<Partition>,
    mut job: Repair,
    missing: Range<i64>,
    lost: &mut Vec<Range<i64>>,
) -> io::Result<Repair> {
    let mut has_warned = false;
    loop {
        // What the store has is read from there. Other replicas may have dropped it.
        let _ = partition.with(|replica| {
            let uploaded_end = replica.uploaded_end().min(missing.end);
            if uploaded_end > missing.start {
                replica.with_log(|log| log.offload_to(uploaded_end));
            }
        });
        let (offset, damage) =
            with_log(partition, |log| (missing.start.max(log.start_offset()), log.damage()))?;
        if offset >= missing.end || damage.is_none() {
            job.skip(missing.end);
            return Ok(job);
        }
        let (mut nothing_below, mut silent) = (missing.end, Vec::new());
        let sources = replicas.state().partition(partition.id).map(|p| p.replicas.to_vec());
        for source in sources.ok_or(io::ErrorKind::Interrupted)? {
            if source == replicas.me {
                continue;
            }
            let request = RepairRequest { source, partition: partition.id, offset };
            match links.call_broker(source, request).await {
                Ok(RepairResponse::Batches(bytes)) => {
                    let helped;
                    (helped, job) = partition
                        .volume()
                        .sync_elsewhere(move || Ok((job.supply(&bytes)?, job)))
                        .await?;
                    if helped {
                        return Ok(job);
                    }
                }
                Ok(RepairResponse::NothingBelow(end)) => {
                    nothing_below = end.clamp(offset + 1, nothing_below)
                }
                _ => silent.push(source),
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
                "repairing a damaged segment waits for these brokers; if they are gone for good, \
                 remove them from the partition's replicas"
            );
        }
        sleep(RETRY_INTERVAL).await;
    }
}

/// Answers another broker that is repairing its segments, until its connection ends.
pub async fn serve_repairs(replicas: Arc<Replicas>, inbound: Inbound) -> io::Result<()> {
    let handle = |request: RepairRequest| {
        let partition = replicas.get(request.partition).filter(|_| request.source == replicas.me);
        let found =
            evenkeel_host::spawn_blocking(move || look_up(&partition?, request.offset).ok());
        async { found.await.ok().flatten().unwrap_or(RepairResponse::Unavailable) }
    };
    inbound.serve(handle).await
}

fn look_up(partition: &Arc<Partition>, offset: i64) -> io::Result<RepairResponse> {
    let (job, start_offset) =
        with_log(partition, |log| (log.repair_read_job(offset), log.start_offset()))?;
    // The records are not lost, and the asker will hear that they are uploaded.
    let partition_start = partition.read(Replica::start_offset).ok().flatten();
    if offset < start_offset && partition_start != Some(start_offset) {
        return Ok(RepairResponse::Unavailable);
    }
    Ok(match job?.map(|job| job.run(RESPONSE_BYTES)).transpose()? {
        Some(RepairData::Batches(bytes)) => RepairResponse::Batches(bytes.into()),
        Some(RepairData::NothingBelow(offset)) => RepairResponse::NothingBelow(offset),
        None if offset < start_offset => RepairResponse::NothingBelow(start_offset),
        None => RepairResponse::NothingBelow(i64::MAX),
    })
}
