use evenkeel_log::{BatchBuilder, CheckedBatch, Compression, LogConfig, Marker};
use evenkeel_metadata::{DiskFault, Entry, MetadataRecord};
use evenkeel_replication::{Acks, PendingWrite, Replica};
use kafka_protocol::ResponseError;

use crate::group::{Group, MAX_LAG_MS};

fn with_slow_disks(write_caching: bool, flush_messages: i64) -> Group {
    let config = LogConfig { write_caching, flush_messages, ..LogConfig::default() };
    let mut group = Group::with_config(config);
    group.slow_disks = vec![0, 1, 2];
    group
}

fn assert_waits_for_every_sync(group: &mut Group, pending: &PendingWrite) {
    for id in [1, 0, 2] {
        group.catch_up(1);
        group.catch_up(2);
        assert_eq!(group.leader().outcome(pending), None, "broker {id} has not synced");
        assert!(group.leader().high_watermark() < pending.appended.end_offset);
        assert!(group.at(id).wants_flush());
        group.sync(id);
    }
    group.catch_up(2);
    assert_eq!(group.leader().outcome(pending), Some(Ok(())));
}

#[test]
fn acks_all_waits_for_every_disk_in_the_isr_and_acks_1_for_none() {
    let mut group = with_slow_disks(false, i64::MAX);
    let quick = group.try_write("quick", Acks::Leader).unwrap();
    assert_eq!(group.leader().outcome(&quick), Some(Ok(())));
    let pending = group.write(1, "v");
    assert_waits_for_every_sync(&mut group, &pending);
}

#[test]
fn with_write_caching_nothing_is_synced_for_an_answer() {
    let mut group = with_slow_disks(true, i64::MAX);
    let pending = group.write(1, "v");
    group.catch_up(1);
    group.catch_up(2);
    assert_eq!(group.leader().outcome(&pending), Some(Ok(())));
    assert!((0..3).all(|id| !group.at(id).wants_flush()));
}

#[test]
fn flush_messages_1_outweighs_write_caching_and_holds_back_acks_1_too() {
    let mut group = with_slow_disks(true, 1);
    let quick = group.try_write("quick", Acks::Leader).unwrap();
    assert_eq!(group.leader().outcome(&quick), None);
    let pending = group.write(1, "v");
    assert_waits_for_every_sync(&mut group, &pending);
    assert_eq!(group.leader().outcome(&quick), Some(Ok(())));
}

#[test]
fn write_caching_does_not_apply_to_a_transactions_batches() {
    let mut group = with_slow_disks(true, i64::MAX);
    let marker = Marker { producer_id: 7, producer_epoch: 0, commit: true, coordinator_epoch: 0 };
    let now = group.now;
    let pending = group.leader().write(&CheckedBatch::marker(marker, 0), Acks::All, now).unwrap();
    assert_waits_for_every_sync(&mut group, &pending);

    let plain = group.write(1, "v");
    group.catch_up(1);
    group.catch_up(2);
    assert_eq!(group.leader().outcome(&plain), Some(Ok(())));
}

#[test]
fn a_write_whose_records_a_repair_gave_up_fails_though_the_high_watermark_passes_it() {
    let mut group = Group::new();
    let [before, lost, after] = [(); 3].map(|()| group.write(1, "v"));
    assert!(group.leader().give_up(1..2).is_empty(), "none of them was committed");
    group.catch_up(1);
    group.catch_up(2);
    let succeeded = [before, lost, after].map(|it| group.leader().outcome(&it).unwrap().is_ok());
    assert_eq!(succeeded, [true, false, true]);
    assert_eq!(group.leader().give_up(2..3), 2..3);
}

#[test]
fn a_throttled_copy_is_synced_as_it_goes() {
    let mut group = with_slow_disks(true, i64::MAX);
    group.change(|p| (p.isr, p.adding) = (vec![0, 1], vec![2]));
    group.write(10, "v");
    group.catch_up(1);
    group.copy_to(2, 2);
    assert!(!group.at(2).wants_flush());
    let end = group.at(2).note_throttled();
    assert!(group.at(2).wants_flush() && group.at(2).awaits_throttled_sync(end));
    group.sync(2);
    assert!(!group.at(2).wants_flush() && !group.at(2).awaits_throttled_sync(end));
}

#[test]
fn even_with_write_caching_a_copy_joins_only_once_synced_and_syncs_until_its_move_ends() {
    let mut group = with_slow_disks(true, i64::MAX);
    group.change(|p| (p.isr, p.adding) = (vec![0, 1], vec![2]));
    group.write(10, "v");
    group.catch_up(1);
    group.copy_to(2, 9);
    assert!(!group.at(2).wants_flush(), "nothing waits for a copy that is behind");
    group.catch_up(2);
    assert_eq!(group.proposed_isr(), None);
    assert!(group.at(2).wants_flush());
    group.sync(2);
    group.catch_up(2);
    assert_eq!(group.proposed_isr(), Some(vec![0, 1, 2]));

    group.change(|p| p.isr = vec![0, 1, 2]);
    let pending = group.write(1, "v");
    group.catch_up(1);
    group.catch_up(2);
    assert_eq!(group.leader().outcome(&pending), None);
    group.change(|p| p.adding.clear());
    group.catch_up(2);
    assert_eq!(group.leader().outcome(&pending), Some(Ok(())));
}

/// Writes every 10 ms for 10 s, while broker 2 needs `sync_ms` for each sync. Returns when it was
/// proposed for the ISR, and for how long writes waited for it.
fn join_under_load(sync_ms: u64) -> (Option<u64>, u64) {
    let mut group = Group::new();
    group.slow_disks = vec![2];
    group.change(|p| p.isr = vec![0, 1]);
    group.write(1, "v");
    group.catch_up(1);
    let (mut syncing, mut waited_ms) = (None, 0);
    for now_ms in (0..10_000).step_by(10) {
        let pending = group.write(1, "v");
        if let Some((_, job)) = syncing.take_if(|(until_ms, _)| *until_ms <= now_ms) {
            let flushed = evenkeel_log::FlushJob::run(job);
            assert!(group.at(2).with_log(|log| log.finish_flush(flushed)).is_ok());
        }
        for id in [2, 1, 1] {
            group.pull(id, usize::MAX);
        }
        if syncing.is_none() && group.at(2).wants_flush() {
            syncing = group.at(2).with_log(|log| log.flush_job()).map(|it| (now_ms + sync_ms, it));
        }
        if group.proposed_isr().is_some() {
            return (Some(now_ms), waited_ms);
        }
        waited_ms += if group.leader().outcome(&pending).is_none() { 10 } else { 0 };
        group.wait(10);
    }
    (None, waited_ms)
}

#[test]
fn a_follower_with_a_slow_disk_joins_although_writes_never_pause() {
    for sync_ms in [10, 400, 1500] {
        let (joined_ms, _) = join_under_load(sync_ms);
        assert!(joined_ms.is_some_and(|at_ms| at_ms <= 4 * sync_ms), "{sync_ms}: {joined_ms:?}");
    }
}

#[test]
fn a_returning_follower_whose_disk_hangs_delays_writes_only_once() {
    assert_eq!(join_under_load(60_000), (None, 250));
}

#[test]
fn a_replica_that_leads_with_less_than_it_once_knew_to_be_committed_reports_the_loss() {
    let restart_with_mark = |group: &mut Group, id: usize| {
        let log = group.replicas.remove(id).into_log();
        group.replicas.insert(id, Replica::new(id as i32, log, 8, MAX_LAG_MS));
    };
    let mut group = Group::new();
    group.write(5, "v");
    group.catch_up(1);
    group.catch_up(2);
    restart_with_mark(&mut group, 1);
    restart_with_mark(&mut group, 2);
    group.change(|_| {});
    group.write(3, "v");
    group.catch_up(2);

    group.elect(2);
    assert_eq!(group.at(2).take_lost(), None, "it has copied them again");
    group.elect(1);
    assert_eq!(group.at(1).take_lost(), Some(5..8));
    group.change(|_| {});
    assert_eq!(group.at(1).take_lost(), None);
}

#[test]
fn a_follower_that_has_no_room_still_deletes_what_its_leader_deleted() {
    let mut group = Group::new();
    group.write(5, "v");
    group.catch_up(1);
    group.catch_up(2);
    group.disks[2].set_reserve(Some(u64::MAX / 2));
    group.write(1, "v");
    group.leader().with_log(|log| log.advance_start(4));

    let (served, now) = (group.ask(2, usize::MAX), group.now);
    let records = served.records.unwrap().to_vec().unwrap();
    assert!(group.at(2).accept(&served.answer, &records, now).is_err());
    assert_eq!(group.at(2).log().start_offset(), 4);
}

#[test]
fn a_follower_whose_disk_is_bad_is_not_proposed_although_it_lacks_nothing() {
    let mut group = Group::new();
    group.change(|p| p.isr = vec![0, 1]);
    for (fault, proposed) in [(Some(DiskFault::Full), None), (None, Some(vec![0, 1, 2]))] {
        let records = vec![MetadataRecord::DiskFault { broker: 2, fault }];
        group.cluster.apply(&Entry { base_version: group.cluster.version(), records }).unwrap();
        group.catch_up(2);
        assert_eq!(group.proposed_isr(), proposed);
    }
}

#[test]
fn a_write_behind_a_refused_one_is_refused_alike_and_not_as_out_of_order() {
    let mut group = Group::new();
    let send = |group: &mut Group, sequence| {
        let mut batch = BatchBuilder::new(Compression::None).producer(7, 0, sequence);
        batch.push(0, None, Some(b"v"));
        let now = group.now;
        group.leader().write(&batch.finish(), Acks::All, now).err().map(|it| it.into_response())
    };
    assert_eq!(send(&mut group, 0), None);

    group.disks[0].fail_from(0);
    assert_eq!(send(&mut group, 1), Some(ResponseError::KafkaStorageError));
    assert_eq!(send(&mut group, 2), Some(ResponseError::KafkaStorageError));
    group.disks[0].heal();
    assert_eq!(send(&mut group, 1), None);

    group.change(|placement| placement.isr = vec![0]);
    assert_eq!(send(&mut group, 2), Some(ResponseError::NotEnoughReplicas));
    group.change(|placement| placement.isr = vec![0, 1]);
    assert_eq!(send(&mut group, 3), Some(ResponseError::NotEnoughReplicas));

    group.wait(30_000);
    assert_eq!(send(&mut group, 3), Some(ResponseError::OutOfOrderSequenceNumber));
}

#[test]
fn writes_never_wait_for_a_follower_whose_disk_is_bad_to_join() {
    let mut group = Group::new();
    group.change(|p| p.isr = vec![0, 1]);
    let records = vec![MetadataRecord::DiskFault { broker: 2, fault: Some(DiskFault::Unusable) }];
    group.cluster.apply(&Entry { base_version: group.cluster.version(), records }).unwrap();
    let pending = group.write(1, "v");
    assert!(group.ask(2, usize::MAX).records.is_some());
    group.catch_up(1);
    assert_eq!(group.leader().outcome(&pending), Some(Ok(())));
}

#[test]
fn a_write_behind_one_that_came_before_its_leader_knew_to_lead_is_not_out_of_order() {
    let mut group = Group::new();
    let send = |group: &mut Group, to, sequence| {
        let mut batch = BatchBuilder::new(Compression::None).producer(7, 0, sequence);
        batch.push(0, None, Some(b"v"));
        let now = group.now;
        group.at(to).write(&batch.finish(), Acks::All, now).err().map(|it| it.into_response())
    };
    assert_eq!(send(&mut group, 0, 0), None);
    group.pull(1, usize::MAX);
    assert_eq!(send(&mut group, 1, 1), Some(ResponseError::NotLeaderOrFollower));
    group.elect(1);
    assert_eq!(send(&mut group, 1, 2), Some(ResponseError::NotLeaderOrFollower));
    assert_eq!([0, 1, 2].map(|sequence| send(&mut group, 1, sequence)), [None; 3]);
    assert_eq!(group.leader().log().end_offset(), 3);
}
