use std::collections::BTreeMap;

use evenkeel_log::batch::batches;
use evenkeel_log::*;

use crate::support::*;

fn markers(rig: &mut Rig) -> usize {
    batches(&rig.bytes_from(0)).filter_map(|batch| batch.unwrap().marker()).count()
}

/// What a consumer of the whole log ends up with.
fn table(rig: &mut Rig) -> BTreeMap<String, String> {
    let latest: BTreeMap<_, _> =
        rig.rows().into_iter().map(|(_, key, value)| (key, value)).collect();
    latest.into_iter().filter_map(|(key, value)| Some((key, value?))).collect()
}

#[test]
fn the_last_value_of_each_key_stays_at_its_offset_in_every_codec() {
    for codec in Compression::ALL {
        let mut rig = Rig::new(compacted());
        for value in ["1", "2", "3", "4", "5", "6"] {
            let rows = [("a", Some(value)), (value, Some("only")), ("b", Some(value))];
            rig.append(&batch_of(BatchBuilder::new(codec), 7, &rows)).unwrap();
        }
        rig.roll().unwrap();
        assert!(rig.compact());
        assert_eq!(rig.offsets(), [1, 4, 7, 10, 13, 15, 16, 17]);
        assert_eq!(rig.replica().rows(), rig.rows());
        assert_eq!((rig.compacted_offset(), rig.compact()), (18, false));
    }
}

#[test]
fn a_tombstone_stays_for_its_time_and_until_every_replica_has_compacted_past_it() {
    let mut rig = Rig::new(compacted());
    rig.put("k", Some("v"));
    rig.put("k", None);
    rig.roll().unwrap();
    rig.compact();
    rig.now_ms += 99;
    assert!(!rig.compact());
    rig.now_ms += 1;
    rig.fill(1);
    rig.roll().unwrap();
    assert!(
        rig.compact_within(CompactionLimits { compacted_everywhere: 1, ..rig.limits() }).unwrap()
    );
    assert_eq!(rig.rows()[0], row(1, "k", None));
    assert_eq!(rig.offset_for_time(0, 3).unwrap().unwrap().timestamp, 1000);
    assert!(rig.compact());
    assert_eq!((rig.offsets(), rig.compact()), (vec![2], false));
}

#[test]
fn the_dirty_ratio_and_the_lags_decide_when() {
    let config = LogConfig {
        min_cleanable_dirty_ratio: 0.5,
        min_compaction_lag_ms: 50,
        max_compaction_lag_ms: 500,
        ..compacted()
    };
    let mut rig = Rig::new(config);
    rig.fill(20);
    rig.roll().unwrap();
    assert!(!rig.compact(), "too young");
    rig.now_ms += 50;
    assert!(rig.compact());
    rig.put("0000", Some("new"));
    rig.roll().unwrap();
    rig.now_ms += 499;
    assert!(!rig.compact(), "too clean");
    rig.now_ms += 1;
    assert!(rig.compact());
    assert_eq!(rig.offsets()[0], 1);
}

#[test]
fn an_uncommitted_record_makes_no_committed_one_obsolete() {
    let mut rig = Rig::new(compacted());
    (0..10).for_each(|n| assert_eq!(rig.put("k", Some("some value")), n));
    rig.roll().unwrap();
    rig.compact_within(CompactionLimits { high_watermark: 6, ..rig.limits() }).unwrap();
    assert_eq!(rig.offsets(), [4, 5, 6, 7, 8, 9]);
}

#[test]
fn a_small_key_map_gets_there_in_several_passes() {
    let mut rig = Rig::new(compacted());
    for _ in 0..3 {
        let rows = ["a", "b", "c", "d", "e"].map(|key| (key, Some("v")));
        rig.append(&batch_of(plain(), 0, &rows)).unwrap();
    }
    rig.roll().unwrap();
    let limits = CompactionLimits { max_keys: 2, ..rig.limits() };
    assert_eq!((0..20).take_while(|_| rig.compact_within(limits).unwrap()).count(), 8);
    assert_eq!(rig.offsets(), [10, 11, 12, 13, 14]);
}

#[test]
fn a_new_replica_learns_producers_and_epochs_from_a_compacted_log() {
    let mut rig = Rig::new(compacted());
    rig.produce(1, 0, 0).unwrap();
    rig.epoch = 2;
    for key in ["a", "b", "a", "b"] {
        rig.put(key, Some("later"));
    }
    rig.roll().unwrap();
    rig.compact();
    let mut replica = rig.replica();
    assert_eq!((replica.offsets(), replica.end_of_epoch(1)), (vec![4, 5], (1, 2)));
    assert!(replica.produce(1, 0, 0).unwrap().duplicate);
}

#[test]
fn aborted_records_go_and_a_marker_outlasts_its_data() {
    let mut rig = Rig::new(LogConfig { producer_expiration_ms: 1, ..compacted() });
    rig.put_in_transaction(1, "k", "committed");
    rig.end_transaction(1, true);
    rig.put_in_transaction(2, "k", "aborted");
    rig.end_transaction(2, false);
    rig.roll().unwrap();
    rig.put_in_transaction(3, "k", "open");
    rig.now_ms += 1;
    rig.roll().unwrap();
    rig.compact();
    assert_eq!((rig.offsets(), markers(&mut rig)), (vec![0, 4], 2));

    rig.now_ms += 100;
    rig.compact();
    assert_eq!((rig.aborted_between(0, 5), markers(&mut rig)), (vec![], 2));
    rig.compact();
    assert_eq!((rig.offsets(), markers(&mut rig)), (vec![0, 4], 1));
    assert_eq!(rig.replica().stable_offset(5), 4);
}

#[test]
fn a_pass_that_a_truncation_overtook_changes_nothing() {
    let mut rig = Rig::new(compacted());
    (0..12).for_each(|n| assert_eq!(rig.put("k", Some("some value")), n));
    rig.checkpoint().unwrap();
    let limits = rig.limits();
    let mut job = rig.compaction_job(limits, 0).unwrap();
    job.run();
    rig.truncate_to(3).unwrap();
    assert!(!rig.finish_compaction(&mut job).unwrap());
    rig.restart();
    assert_eq!(rig.offsets(), [0, 1, 2]);
}

/// Small segments to merge, and a tombstone that is due.
fn ripe() -> Rig {
    let mut rig = Rig::new(compacted());
    for (round, value) in [Some("1"), None, Some("3"), Some("4")].into_iter().enumerate() {
        for key in &["a", "b", "c", "d", "e", "f"][round..] {
            rig.put(key, value);
        }
        rig.roll().unwrap();
        if round == 1 {
            rig.compact();
        }
    }
    rig.now_ms += 100;
    rig.checkpoint().unwrap();
    rig
}

#[test]
fn a_failure_or_a_crash_at_any_step_loses_nothing_and_leaves_no_litter() {
    let mut undisturbed = ripe();
    let expected = table(&mut undisturbed);
    undisturbed.compact();
    for step in 0.. {
        let mut reached = false;
        for seed in 0..8 {
            let mut rig = ripe();
            if seed == 0 {
                rig.disk.fail_once(step)
            } else {
                rig.disk.fail_from(step)
            }
            let _ = rig.compact_within(rig.limits());
            reached = rig.disk.heal();
            match seed {
                0 => {}
                1 => rig.restart(),
                _ => rig.power_cut(seed),
            }
            assert_eq!(
                (table(&mut rig), rig.damage()),
                (expected.clone(), None),
                "step {step}, seed {seed}"
            );
            rig.compact();
            rig.restart_cleanly();
            // What could not even be removed goes with the first checkpoint after a start.
            rig.checkpoint().unwrap();
            assert_eq!(rig.rows(), undisturbed.rows(), "step {step}, seed {seed}");
            assert_eq!(
                (rig.files(".swap").len(), rig.files(".draft").len()),
                (0, 0),
                "step {step}, seed {seed}"
            );
        }
        if !reached {
            assert!(step > 20);
            break;
        }
    }
}

#[test]
fn compaction_frees_a_disk_that_is_down_to_its_reserve() {
    let mut rig = Rig::new(compacted());
    for value in 0..100 {
        rig.put("k", Some(&value.to_string()));
    }
    rig.roll().unwrap();
    rig.disk.set_capacity(Some(1 << 20));
    rig.disk.set_reserve(Some(rig.disk.space("/".as_ref()).unwrap().usable_bytes));
    let batch = batch_of(plain(), 0, &[("k", Some("next"))]);
    assert!(rig.append(&batch).is_err());

    assert!(rig.compact());
    rig.checkpoint().unwrap();
    assert_eq!(rig.append(&batch).unwrap().base_offset, 100);
}
