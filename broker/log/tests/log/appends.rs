use std::path::Path;

use evenkeel_log::*;

use crate::support::*;

#[test]
fn a_read_returns_whole_batches_within_both_limits() {
    let mut rig = Rig::new(LogConfig::default());
    let size = (0..4).map(|n| rig.produce(1, 0, 2 * n).unwrap()).count();
    let size = rig.size_bytes() as usize / size;
    let mut read = |offset, below, max_bytes, one| {
        let slice = rig.read(offset, below, max_bytes, one).unwrap();
        slice.map(|slice| (slice.position as usize / size, slice.len / size, slice.next_offset))
    };
    assert_eq!(read(3, 8, usize::MAX, false), Some((1, 3, 8)));
    assert_eq!(read(0, 4, usize::MAX, false), Some((0, 2, 4)));
    assert_eq!(read(0, 8, 3 * size - 1, false), Some((0, 2, 4)));
    assert_eq!(read(2, 8, 1, true), Some((1, 1, 4)));
    assert_eq!(read(2, 8, 1, false), None);
    assert_eq!(read(6, 4, usize::MAX, true), None, "between the high watermark and the end");
    assert_eq!(read(8, 8, usize::MAX, true), None);
    assert!(matches!(rig.read(9, 8, 1, true), Err(ReadError::OutOfRange)));
}

#[test]
fn a_read_at_the_tail_touches_no_file() {
    let mut rig = Rig::new(LogConfig::default());
    rig.fill(1000);
    let before = rig.disk.bytes_read();
    assert!(rig.read(950, 990, 500, true).unwrap().unwrap().recent);
    assert!(rig.read(999, 1000, 1, true).unwrap().is_some());
    assert_eq!(rig.disk.bytes_read(), before);
    rig.restart_cleanly();
    assert!(!rig.read(999, 1000, 500, true).unwrap().unwrap().recent);
}

#[test]
fn a_lookup_in_a_large_segment_reads_a_few_pages() {
    let mut rig = Rig::new(LogConfig { index_interval_bytes: 100, ..LogConfig::default() });
    for _ in 0..5000 {
        rig.now_ms += 1;
        rig.fill(1);
    }
    for offset in [1, 777, 2500, 4700] {
        let before = rig.disk.bytes_read();
        let slice = rig.read(offset, i64::MAX, 1, true).unwrap().unwrap();
        assert_eq!(rows_in(&slice.to_vec().unwrap())[0].0, offset);
        assert_eq!(rig.offset_for_time(1001 + offset, 5000).unwrap().unwrap().offset, offset);
        assert!(rig.disk.bytes_read() - before < 32 << 10);
    }
}

#[test]
fn a_time_finds_the_first_record_at_or_after_it_inside_a_compressed_batch() {
    let mut rig = Rig::new(small());
    let mut builder = BatchBuilder::new(Compression::Zstd);
    for timestamp in [10, 30, 20, 50, 50, 40] {
        builder.push(timestamp, None, None);
    }
    rig.append(&builder.finish()).unwrap();
    let found = TimedOffset { offset: 1, timestamp: 30, leader_epoch: 1 };
    assert_eq!(rig.offset_for_time(15, 6).unwrap(), Some(found));
    assert_eq!(rig.offset_for_time(51, 6).unwrap(), None);
    assert_eq!(rig.offset_of_max_time(6).unwrap().unwrap().offset, 3);
}

#[test]
fn an_epoch_ends_where_the_next_known_one_begins() {
    let mut rig = Rig::new(small());
    for epoch in [2, 4] {
        rig.epoch = epoch;
        rig.fill(10);
    }
    rig.begin_epoch(7);
    let ends = [1, 2, 3, 4, 6, 7, 8].map(|epoch| rig.end_of_epoch(epoch));
    assert_eq!(ends, [(1, 0), (2, 10), (2, 10), (4, 20), (4, 20), (7, 20), (7, 20)]);
    assert_eq!(rig.last_batch_epoch(), Some(4));
    rig.truncate_to(10).unwrap();
    assert_eq!((rig.last_batch_epoch(), rig.end_of_epoch(8)), (Some(2), (2, 10)));
}

#[test]
fn a_follower_takes_only_whole_sound_batches_that_continue_its_log() {
    let (mut leader, mut follower) = (Rig::new(small()), Rig::new(small()));
    leader.fill(3);
    leader.epoch = 2;
    leader.fill(1);
    let bytes = leader.bytes_from(0);
    let size = bytes.len() / 4;
    let mut corrupt = bytes.clone();
    corrupt[2 * size - 1] ^= 1;
    assert_eq!(follower.append_as_follower(&corrupt, 2, 0).unwrap_err().code(), 2);
    assert_eq!(follower.append_as_follower(&bytes[..3 * size - 1], 1, 0).unwrap(), 2 * size);
    assert!(follower.append_as_follower(&bytes[size..], 1, 0).is_err(), "an overlap");
    assert_eq!(
        follower.append_as_follower(&bytes[2 * size..], 1, 0).unwrap(),
        size,
        "a later epoch"
    );
    assert_eq!(follower.offsets(), [0, 1, 2]);
}

#[test]
fn a_new_replica_copies_a_log_that_starts_within_a_batch() {
    let mut leader = Rig::new(small());
    (0..3).for_each(|n| assert!(leader.produce(1, 0, 2 * n).is_ok()));
    leader.advance_start(3);
    assert_eq!(leader.replica().offsets(), [3, 4, 5]);
}

#[test]
fn a_full_disk_leaves_the_log_as_it_was() {
    let mut rig = Rig::new(small());
    rig.produce(1, 0, 0).unwrap();
    let space = rig.disk.space(Path::new(DIR)).unwrap();
    rig.disk.set_capacity(Some(space.total_bytes - space.usable_bytes + 30));
    assert_eq!(rig.produce(1, 0, 2).unwrap_err().code(), 56);
    assert_eq!(rig.offsets(), [0, 1]);
    rig.disk.set_capacity(None);
    assert!(!rig.produce(1, 0, 2).unwrap().duplicate);
    rig.restart();
    assert_eq!(rig.offsets(), [0, 1, 2, 3]);
}
