//! Neither a move nor a restart makes anything younger.

use evenkeel_log::*;

use crate::support::*;

/// The replica that a move adds, once it has caught up.
fn moved(leader: &mut Rig) -> Rig {
    let mut new = Rig::new(*leader.config());
    new.now_ms = leader.now_ms;
    new.restart_at(leader.start_offset()).unwrap();
    while let Some(slice) = leader.read(new.end_offset(), i64::MAX, 1 << 20, true).unwrap() {
        new.append_catching_up(&slice.to_vec().unwrap(), leader.epoch, leader.now_ms).unwrap();
    }
    new
}

fn move_away(rig: &mut Rig) {
    *rig = moved(rig);
}

const UPSETS: [fn(&mut Rig); 3] = [move_away, Rig::restart, Rig::restart_cleanly];

fn expire(rig: &mut Rig) {
    let (end_offset, now_ms) = (rig.end_offset(), rig.now_ms);
    rig.expire(end_offset, now_ms).unwrap();
}

#[test]
fn no_record_outlives_segment_ms_and_retention_ms_together() {
    for upset in UPSETS {
        for every in [1, 3, 7, 10] {
            let config = LogConfig { segment_ms: 8000, retention_ms: Some(8000), ..small() };
            let mut rig = Rig::new(LogConfig { segment_bytes: 1 << 20, ..config });
            // The record at offset N is written in second N.
            for second in 0..60 {
                rig.now_ms = second * 1000;
                rig.fill(1);
                if second % every == 0 {
                    upset(&mut rig);
                }
                expire(&mut rig);
                let oldest = second - rig.start_offset();
                assert!((second.min(8)..=16).contains(&oldest), "{oldest} s, upset every {every}");
            }
        }
    }
}

#[test]
fn compaction_and_tombstones_keep_their_deadlines() {
    for upset in UPSETS {
        let config =
            LogConfig { max_compaction_lag_ms: 5000, delete_retention_ms: 3000, ..compacted() };
        let mut rig = Rig::new(config);
        rig.put("key", Some("value"));
        rig.put("key", None);
        for second in 1..=8 {
            rig.now_ms += 1000;
            upset(&mut rig);
            // A new replica's first pass shows how far it is compacted, and its second acts on that.
            for _ in 0..2 {
                expire(&mut rig);
                rig.checkpoint().unwrap();
                let (limits, now_ms) = (rig.limits(), rig.now_ms);
                if let Some(mut job) = rig.compaction_job(limits, now_ms) {
                    job.run();
                    assert!(!rig.finish_compaction(&mut job).unwrap());
                }
            }
            let left = 2 - usize::from(second >= 5) - usize::from(second >= 8);
            assert_eq!(rig.rows().len(), left, "after {second} s");
        }
    }
}

#[test]
fn an_idle_producer_expires_on_time() {
    for upset in UPSETS {
        let mut rig = Rig::new(LogConfig { producer_expiration_ms: 8000, ..small() });
        rig.produce(4, 0, 0).unwrap();
        rig.now_ms += 5000;
        upset(&mut rig);
        for (wait_ms, producers) in [(0, 1), (2999, 1), (1, 0)] {
            rig.now_ms += wait_ms;
            expire(&mut rig);
            assert_eq!(rig.producers().count(), producers);
        }
    }
}

#[test]
fn a_producer_of_old_timestamps_can_retry_on_a_new_replica() {
    let mut rig = Rig::new(LogConfig { retention_ms: None, ..LogConfig::default() });
    rig.now_ms = 1 << 40;
    let batch = batch_of(plain().producer(4, 0, 0), 0, &[("ancient", None)]);
    rig.append(&batch).unwrap();
    move_away(&mut rig);
    expire(&mut rig);
    rig.now_ms += 10 * 60 * 1000;
    expire(&mut rig);
    assert!(rig.append(&batch).unwrap().duplicate);
}

#[test]
fn old_timestamps_make_a_new_replica_no_more_segments_than_their_span_calls_for() {
    let (mut leader, mut new) = (Rig::new(LogConfig::default()), Rig::new(LogConfig::default()));
    for offset in 0..10 {
        leader.fill(1);
        new.append_catching_up(&leader.bytes_from(offset), leader.epoch, 1 << 40).unwrap();
    }
    new.flush().unwrap();
    assert_eq!(new.files(".log").len(), 1);
}

#[test]
fn records_without_a_timestamp_keep_the_date_that_they_were_given() {
    let mut rig = Rig::new(LogConfig { retention_ms: Some(100), ..small() });
    rig.append(&batch_of(plain(), -1, &[("key", None)])).unwrap();
    move_away(&mut rig);
    rig.checkpoint().unwrap();
    for start_offset in [0, 0, 1] {
        expire(&mut rig);
        assert_eq!(rig.start_offset(), start_offset);
        rig.restart_cleanly();
        rig.now_ms += 60;
    }
}
