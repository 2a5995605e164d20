use std::path::Path;

use evenkeel_log::*;

use crate::support::*;

#[test]
fn old_segments_go_but_never_past_the_high_watermark() {
    let mut rig = Rig::new(LogConfig { retention_ms: Some(100), ..small() });
    rig.fill(10);
    rig.now_ms = 2000;
    rig.fill(7);
    let mut start_after = |high_watermark, now_ms| {
        rig.expire(high_watermark, now_ms).unwrap();
        rig.start_offset()
    };
    assert_eq!(start_after(17, 1100), 0);
    assert_eq!(start_after(9, 1101), 5);
    assert_eq!(start_after(17, 1101), 10);
    assert_eq!(start_after(17, 2101), 17);
    assert!(matches!(rig.read(16, 17, 1, true), Err(ReadError::OutOfRange)));

    assert!(rig.needs_checkpoint());
    rig.checkpoint().unwrap();
    assert_eq!(rig.files(".log").len(), 1);
    rig.power_cut(0);
    assert_eq!((rig.start_offset(), rig.end_offset(), rig.last_batch_epoch()), (17, 17, Some(1)));
}

#[test]
fn retention_by_size_keeps_at_least_that_much() {
    let mut rig = Rig::new(LogConfig { retention_bytes: Some(500), ..small() });
    rig.fill(21);
    rig.expire(21, 1000).unwrap();
    assert_eq!((rig.start_offset(), rig.size_bytes()), (10, 11 * 77));
}

#[test]
fn a_topic_that_only_compacts_keeps_old_segments() {
    let mut rig =
        Rig::new(LogConfig { delete: false, compact: true, retention_ms: Some(1), ..small() });
    rig.fill(12);
    rig.expire(12, 9000).unwrap();
    assert_eq!(rig.start_offset(), 0);
}

#[test]
fn a_segment_rolls_when_its_first_append_is_old() {
    let mut rig = Rig::new(LogConfig { segment_ms: 100, ..LogConfig::default() });
    for (now_ms, segments) in [(1000, 1), (1099, 1), (1100, 2), (1199, 2)] {
        rig.now_ms = now_ms;
        rig.fill(1);
        assert_eq!(rig.files(".log").len(), segments);
    }
}

#[test]
fn jitter_takes_another_share_off_each_segments_age() {
    let config = LogConfig { segment_ms: 100, segment_jitter_ms: 50, ..LogConfig::default() };
    let (mut rig, mut rolled_at_ms) = (Rig::new(config), Vec::new());
    for now_ms in 1000..2000 {
        rig.now_ms = now_ms;
        rig.fill(1);
        rolled_at_ms.resize(rig.files(".log").len(), now_ms);
    }
    let ages_ms = Vec::from_iter(rolled_at_ms.windows(2).map(|pair| pair[1] - pair[0]));
    assert!(ages_ms.iter().all(|age_ms| (51..=100).contains(age_ms)), "{ages_ms:?}");
    assert!(ages_ms.iter().any(|age_ms| *age_ms != ages_ms[0]), "{ages_ms:?}");
}

#[test]
fn retention_frees_a_disk_with_no_room_for_a_checkpoint() {
    let mut rig = Rig::new(LogConfig { retention_ms: Some(100), ..small() });
    rig.fill(20);
    let space = rig.disk.space(Path::new(DIR)).unwrap();
    rig.disk.set_capacity(Some(space.total_bytes - space.usable_bytes));
    rig.expire(20, 9000).unwrap();
    rig.checkpoint().unwrap();
    rig.fill(5);
}

#[test]
fn a_producer_outlives_its_records_and_expires_by_the_brokers_clock() {
    let mut rig =
        Rig::new(LogConfig { retention_ms: Some(1), producer_expiration_ms: 500, ..small() });
    rig.append(&batch_of(plain().producer(4, 0, 0), 0, &[("ancient", None)])).unwrap();
    rig.expire(1, 1499).unwrap();
    rig.restart_cleanly();
    assert_eq!((rig.size_bytes(), rig.producers().count()), (0, 1));
    rig.expire(1, 1500).unwrap();
    assert_eq!(rig.producers().count(), 0);
}
