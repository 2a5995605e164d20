//! Reads a partition's log into a machine.

use std::ops::Range;
use std::sync::Arc;

use anyhow::Context;
use evenkeel_coordinator::Machine;
use evenkeel_log::batch::{Batch, batches};

use crate::replicas::Partition;

/// After a failover, a hundred partitions may load at once.
const READ_BYTES: usize = 128 << 10;

/// Replays these offsets. It blocks on the disk.
pub(super) fn replay<M: Machine>(
    partition: &Arc<Partition>,
    mut offsets: Range<i64>,
    machine: &mut M,
) -> anyhow::Result<()> {
    while !offsets.is_empty() {
        let slice = partition.with(|replica| {
            replica.with_log(|log| log.read(offsets.start, offsets.end, READ_BYTES, true))
        })??;
        let slice = slice.with_context(|| format!("the log ends at offset {}", offsets.start))?;
        for batch in batches(&slice.to_vec()?) {
            let batch = batch?;
            let at = || format!("at offset {}", batch.header.base_offset());
            replay_batch(batch, machine).with_context(at)?;
        }
        offsets.start = slice.next_offset;
    }
    Ok(())
}

fn replay_batch<M: Machine>(batch: Batch<'_>, machine: &mut M) -> anyhow::Result<()> {
    let producer_id = batch.header.producer_id();
    if batch.header.is_control() {
        // Compaction may have left it empty.
        if let Some(marker) = batch.marker() {
            machine.handle_marker(producer_id, marker.commit);
        }
        return Ok(());
    }
    let mut records = batch.records()?;
    while let Some(record) = records.next_record()? {
        let key = record.key.context("a record has no key")?;
        match batch.header.is_transactional() {
            true => machine.replay_in_transaction(producer_id, key, record.value)?,
            false => machine.replay(key, record.value)?,
        }
    }
    Ok(())
}
