//! A deleted key never returns, whatever log a follower comes back with.

#![allow(clippy::unwrap_used)]

use evenkeel_log::batch::batches;
use evenkeel_log::{BatchBuilder, CompactionLimits, Compression, LogConfig};
use evenkeel_metadata::{BrokerId, Partition};
use evenkeel_replication::{Acks, Replica};

use crate::group::{Group, MAX_LAG_MS};

/// Every replica holds a value of the key `gone`. Each batch has a segment of its own.
fn table() -> Group {
    let mut group = Group::with_config(LogConfig {
        compact: true,
        segment_bytes: 1,
        delete_retention_ms: 0,
        min_cleanable_dirty_ratio: 0.0,
        ..LogConfig::default()
    });
    put(&mut group, "gone", Some("old"));
    group.catch_up(1);
    group.catch_up(2);
    group
}

fn put(group: &mut Group, key: &str, value: Option<&str>) {
    let mut batch = BatchBuilder::new(Compression::None);
    batch.push(0, Some(key.as_bytes()), value.map(str::as_bytes));
    let now = group.now;
    group.leader().write(&batch.finish(), Acks::Leader, now).unwrap();
}

fn compact(replica: &mut Replica) {
    let limits = CompactionLimits {
        high_watermark: replica.high_watermark(),
        compacted_everywhere: replica.compacted_everywhere(),
        max_keys: 100,
    };
    replica.with_log(|log| {
        log.close().unwrap();
        let Some(mut job) = log.compaction_job(limits, 0) else { return };
        job.run();
        while log.finish_compaction(&mut job).unwrap() {
            job.run();
        }
        log.close().unwrap();
    });
}

fn keys(group: &mut Group, id: BrokerId) -> Vec<String> {
    let (mut offset, mut keys) = (0, Vec::new());
    while let Some(slice) =
        group.at(id).with_log(|log| log.read(offset, log.end_offset(), usize::MAX, true)).unwrap()
    {
        offset = slice.next_offset;
        for batch in batches(&slice.to_vec().unwrap()) {
            let mut records = batch.unwrap().records().unwrap();
            while let Some(record) = records.next_record().unwrap() {
                keys.push(String::from_utf8(record.key.unwrap().into()).unwrap());
            }
        }
    }
    keys
}

/// Moves the table off broker 2, deletes the key for good, and moves it back. Broker 2 is told
/// nothing, and its replica is returned as it was.
fn delete_behind_broker_2(group: &mut Group) -> Replica {
    let away = group.replicas.pop().unwrap();
    group.change(|p| {
        *p = Partition { replicas: vec![0, 1], isr: vec![0, 1], leader_epoch: 1, ..p.clone() }
    });
    put(group, "gone", None);
    put(group, "kept", Some("1"));
    for _ in 0..3 {
        group.catch_up(1);
        group.replicas.iter_mut().for_each(compact);
    }
    assert_eq!(keys(group, 0), ["kept"]);
    group.change(|p| p.replicas.push(2));
    away
}

#[test]
fn a_follower_that_sees_its_removal_and_addition_as_one_change_starts_over() {
    let mut group = table();
    let unaware = delete_behind_broker_2(&mut group);
    group.replicas.push(unaware);
    group.change(|_| {});
    group.catch_up(2);
    assert_eq!(keys(&mut group, 2), ["kept"]);
    assert_eq!(group.at(2).take_lost(), None);
}

#[test]
fn a_follower_that_is_started_on_an_old_log_starts_over() {
    let mut group = table();
    let old = delete_behind_broker_2(&mut group).into_log();
    group.replicas.push(Replica::new(2, old, 1, MAX_LAG_MS));
    group.change(|_| {});
    // Batch by batch, so that it meets the gap again with a log that is no longer empty.
    (0..8).for_each(|_| group.pull(2, 1));
    assert_eq!(keys(&mut group, 2), ["kept"]);
}

#[test]
fn a_follower_that_has_only_lagged_keeps_its_log() {
    let mut group = table();
    group.change(|p| p.isr = vec![0, 1]);
    (0..3).for_each(|_| put(&mut group, "busy", Some("1")));
    group.catch_up(1);
    compact(group.leader());
    assert_eq!(keys(&mut group, 0), ["gone", "busy", "busy"]);
    group.pull(2, usize::MAX);
    assert!(group.at(2).log().end_offset() > 1);
}
