use evenkeel_log::*;

use crate::support::*;

const BATCH_BYTES: u64 = 77;

/// Three segments of five batches, closed cleanly.
fn stored() -> Rig {
    let mut rig = Rig::new(small());
    for _ in 0..15 {
        rig.now_ms += 1;
        rig.fill(1);
    }
    rig.restart_cleanly();
    rig
}

fn scrub(log: &mut Log) {
    let mut offset = 0;
    while let Some(mut job) = log.scrub_job(offset) {
        while job.run(100).unwrap() > 0 {}
        offset = log.finish_scrub(job);
    }
}

fn repair(rig: &mut Rig, mut replica: Option<&mut Rig>) -> std::io::Result<()> {
    while rig.damage().is_some() {
        let Some(mut job) = rig.repair_job()? else {
            rig.checkpoint()?;
            continue;
        };
        while let Some(missing) = job.missing()? {
            match &mut replica {
                Some(replica) => match replica.repair_read_job(missing.start)?.unwrap().run(100)? {
                    RepairData::Batches(bytes) => assert!(job.supply(&bytes)?),
                    RepairData::NothingBelow(offset) => job.skip(offset),
                },
                None => job.skip(missing.end),
            }
        }
        assert!(rig.finish_repair(&mut job)?);
    }
    rig.checkpoint()
}

#[test]
fn a_flipped_bit_is_found_and_repaired_from_a_replica() {
    let mut replica = stored();
    // Nothing vouches for the leader epoch, in bytes 12 to 15.
    for position in (0..12).chain(16..BATCH_BYTES) {
        let mut rig = stored();
        rig.flip_bits(&rig.files(".log")[1], BATCH_BYTES + position, 1);
        scrub(&mut rig);
        assert_eq!(rig.damage(), Some(6..10), "byte {position}");
        repair(&mut rig, Some(&mut replica)).unwrap();
        rig.restart();
        assert_eq!(rig.bytes_from(0), replica.bytes_from(0), "byte {position}");
    }
}

#[test]
fn damage_in_a_merged_segment_that_no_checkpoint_lists_yet_leaves_no_gap() {
    let mut rig = Rig::new(compacted());
    rig.fill(16);
    let mut replica = Rig::new(compacted());
    replica.fill(16);
    rig.checkpoint().unwrap();
    rig.set_config(LogConfig { segment_bytes: 4000, ..compacted() });
    let (limits, now_ms) = (rig.limits(), rig.now_ms);
    let mut job = rig.compaction_job(limits, now_ms).unwrap();
    job.run();
    assert!(!rig.finish_compaction(&mut job).unwrap(), "three segments are merged in one step");

    rig.flip_bits(&rig.files(".log")[0], 7 * BATCH_BYTES + 70, 1);
    rig.restart();
    assert_eq!(rig.damage(), Some(7..10));
    repair(&mut rig, Some(&mut replica)).unwrap();
    assert_eq!(rig.bytes_from(0), replica.bytes_from(0));
}

#[test]
fn damage_from_before_the_start_is_never_served_and_what_surrounds_it_is() {
    let mut rig = stored();
    rig.flip_bits(&rig.files(".log")[1], 2 * BATCH_BYTES + 70, 1);
    assert!(rig.read(5, 15, 1000, true).unwrap().unwrap().read_ahead().is_err());
    for _ in 0..2 {
        assert_eq!(rig.read(5, 15, 1000, true).unwrap().unwrap().next_offset, 7);
        assert!(matches!(rig.read(7, 15, 1000, true), Err(ReadError::Damaged { offset: 7 })));
        assert_eq!(rig.read(10, 15, 1000, true).unwrap().unwrap().next_offset, 15);
        rig.restart_cleanly();
    }
}

#[test]
fn a_lone_copy_is_set_aside_and_loses_only_the_bad_batches() {
    let mut rig = stored();
    for position in [BATCH_BYTES + 10, 4 * BATCH_BYTES + 70] {
        rig.flip_bits(&rig.files(".log")[2], position, 1);
    }
    scrub(&mut rig);
    repair(&mut rig, None).unwrap();
    rig.fill(1);
    assert_eq!(rig.offsets()[9..], [9, 10, 12, 13, 15]);
    assert_eq!(rig.disk.open(&rig.files(".damaged")[0]).unwrap().size().unwrap(), 5 * BATCH_BYTES);
}

#[test]
fn two_damaged_replicas_lose_only_what_both_lack() {
    let (mut one, mut other) = (stored(), stored());
    for (rig, batches) in [(&mut one, [0, 2, 3]), (&mut other, [0, 1, 4])] {
        for batch in batches {
            rig.flip_bits(&rig.files(".log")[1], batch * BATCH_BYTES + 70, 1);
        }
        scrub(rig);
    }
    repair(&mut one, Some(&mut other)).unwrap();
    assert_eq!(one.offsets(), Vec::from_iter((0..15).filter(|&offset| offset != 5)));
}

/// Compacts one of two replicas, damages its first batch, and repairs it from the other.
fn repaired_from_an_uncompacted_replica(write: fn(&mut Rig)) -> Rig {
    let mut rig = Rig::new(LogConfig { producer_expiration_ms: 1, ..compacted() });
    write(&mut rig);
    let mut replica = rig.replica();
    rig.now_ms += 1;
    rig.roll().unwrap();
    let limits = CompactionLimits { compacted_everywhere: 0, ..rig.limits() };
    assert!(rig.compact_within(limits).unwrap());
    assert!(!rig.offsets().contains(&1));
    rig.flip_bits(&rig.files(".log")[0], 30, 1);
    scrub(&mut rig);
    repair(&mut rig, Some(&mut replica)).unwrap();
    rig.restart();
    assert!(rig.offsets().contains(&1));
    rig
}

#[test]
fn an_aborted_record_that_a_repair_brings_back_is_still_aborted() {
    let mut rig = repaired_from_an_uncompacted_replica(|rig| {
        rig.put("a", Some("kept"));
        rig.put_in_transaction(1, "b", "aborted");
        rig.end_transaction(1, false);
    });
    let listed = rig.aborted_between(0, 3);
    assert_eq!(Vec::from_iter(listed.iter().map(|it| it.first_offset)), [1]);
    rig.compact();
    assert_eq!(rig.offsets(), [0]);
}

#[test]
fn a_deleted_value_that_a_repair_brings_back_goes_before_its_tombstone() {
    let mut rig = repaired_from_an_uncompacted_replica(|rig| {
        rig.put("a", Some("kept"));
        rig.put("b", Some("deleted"));
        rig.put("b", None);
    });
    rig.now_ms += 100;
    while rig.compact() {}
    assert_eq!(rig.offsets(), [0]);
}

#[test]
fn a_replica_whose_log_has_diverged_repairs_nothing() {
    let (mut rig, mut diverged) = (stored(), Rig { epoch: 2, ..Rig::new(small()) });
    diverged.fill(15);
    rig.flip_bits(&rig.files(".log")[0], 70, 1);
    scrub(&mut rig);
    let mut job = rig.repair_job().unwrap().unwrap();
    assert_eq!(job.missing().unwrap(), Some(0..1));
    assert!(!job.supply(&diverged.bytes_from(0)).unwrap());
}

#[test]
fn a_missing_or_shortened_segment_is_damage_not_a_shorter_log() {
    let mut replica = stored();
    for segment in 0..3 {
        for remove in [false, true] {
            let mut rig = stored();
            let path = &rig.files(".log")[segment];
            if remove { rig.disk.remove(path) } else { rig.disk.open(path).unwrap().truncate(100) }
                .unwrap();
            rig.restart();
            assert_eq!((rig.start_offset(), rig.end_offset()), (0, 15));
            assert!(rig.damage().is_some());
            repair(&mut rig, Some(&mut replica)).unwrap();
            assert_eq!(rig.rows(), replica.rows());
        }
    }
}

#[test]
fn a_missing_last_segment_is_damage_even_after_a_roll_that_was_cut_short() {
    let (mut rig, mut replica) = (stored(), stored());
    let last = rig.files(".log").pop().unwrap();
    rig.disk.remove(&last).unwrap();
    rig.disk.create(&last.with_file_name(format!("{:020}.producers", 15))).unwrap();
    rig.restart();
    assert_eq!(rig.damage(), Some(10..15));
    repair(&mut rig, Some(&mut replica)).unwrap();
    assert_eq!(rig.rows(), replica.rows());
}

#[test]
fn a_crash_at_any_step_of_a_repair_leaves_the_damage_known_or_repaired() {
    let mut replica = stored();
    for step in 0.. {
        let mut rig = stored();
        rig.flip_bits(&rig.files(".log")[2], 70, 1);
        scrub(&mut rig);
        rig.checkpoint().unwrap();
        rig.disk.fail_from(step);
        let _ = repair(&mut rig, Some(&mut replica));
        let reached = rig.disk.heal();
        rig.power_cut(step);
        repair(&mut rig, Some(&mut replica)).unwrap();
        assert_eq!(rig.rows(), replica.rows(), "step {step}");
        if !reached {
            break;
        }
    }
}

#[test]
fn a_wrong_or_missing_index_misleads_no_lookup() {
    for (suffix, size) in [(".index", 16), (".timeindex", 24)] {
        for position in 0..=size {
            let mut rig = stored();
            let path = &rig.files(suffix)[1];
            if position == size {
                rig.disk.remove(path).unwrap();
            } else {
                rig.flip_bits(path, position, 1 << (position % 8));
            }
            for offset in 0..15 {
                let slice = rig.read(offset, 15, 1, true).unwrap().unwrap();
                assert_eq!(rows_in(&slice.to_vec().unwrap())[0].0, offset);
                assert_eq!(rig.offset_for_time(1001 + offset, 15).unwrap().unwrap().offset, offset);
            }
            assert_eq!((rig.damage(), rig.files(suffix).len()), (None, 3));
        }
    }
}

#[test]
fn what_a_failed_sync_left_unwritten_is_part_of_the_next() {
    let mut rig = Rig::new(small());
    rig.fill(3);
    rig.disk.fail_syncs();
    assert!(rig.flush().is_err() && rig.flush().is_err());
    rig.disk.heal();
    assert_eq!((rig.damage(), rig.flushed_offset()), (None, 0));
    rig.flush().unwrap();
    assert_eq!(rig.flushed_offset(), 3);
    rig.power_cut(0);
    assert_eq!(rig.offsets(), [0, 1, 2]);
}

#[test]
fn a_cut_after_a_sync_that_lost_its_writes_keeps_what_was_synced_before() {
    let mut rig = Rig::new(LogConfig::default());
    rig.fill(3);
    rig.flush().unwrap();
    rig.fill(2);
    rig.disk.fail_from(0);
    assert!(rig.flush().is_err());
    rig.disk.heal();
    assert_eq!(rig.damage(), Some(3..5));
    rig.truncate_to(4).unwrap();
    rig.power_cut(0);
    assert_eq!(rig.offsets(), [0, 1, 2]);
}

#[test]
fn writes_that_an_abandoned_flush_lost_are_found_by_the_next() {
    let mut rig = Rig::new(small());
    rig.fill(3);
    rig.disk.fail_from(0);
    drop(rig.flush_job().unwrap().run());
    rig.disk.heal();
    assert!(rig.flush().is_err());
    assert_eq!((rig.damage(), rig.flushed_offset()), (Some(0..3), 0));
    repair(&mut rig, None).unwrap();
    rig.flush().unwrap();
    rig.power_cut(0);
    assert_eq!(rig.offsets(), [0, 1, 2]);
}

#[test]
fn if_it_cannot_be_written_again_it_counts_as_damaged_until_it_is_repaired() {
    let mut rig = Rig::new(small());
    rig.fill(3);
    rig.disk.fail_from(0);
    assert!(rig.flush().is_err());
    rig.disk.heal();
    rig.flush().unwrap();
    assert_eq!(
        (rig.damage(), rig.flushed_offset()),
        (Some(0..3), 0),
        "a second sync proves nothing"
    );
    repair(&mut rig, None).unwrap();
    rig.flush().unwrap();
    assert_eq!(rig.flushed_offset(), 3);
    rig.power_cut(0);
    assert_eq!(rig.offsets(), [0, 1, 2]);
}
