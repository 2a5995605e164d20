//! The journal, where its rules are particular. `model` has the random histories.

use std::path::Path;
use std::sync::Arc;

use evenkeel_log::*;

use crate::support::*;

/// A log with one record synced in its segment, and three that only the journal has.
fn journaled(config: LogConfig) -> Rig {
    let mut rig = Rig::new(config);
    rig.fill(1);
    rig.flush().unwrap();
    for _ in 0..3 {
        rig.fill(1);
        rig.flush_by_journal().unwrap();
    }
    assert!(rig.needs_journal() && rig.flushed_offset() == 4);
    rig
}

#[test]
fn one_write_makes_many_logs_durable_that_have_no_files() {
    for seed in 0..20 {
        let rig = Rig::new(LogConfig::default());
        let open = |index: usize| {
            let dir = format!("/data/t-{index}");
            Log::open(Arc::new(rig.disk.clone()), Path::new(&dir), TOPIC_ID, *rig.config(), false)
                .unwrap()
        };
        let (mut logs, batch) =
            (Vec::from_iter((0..50).map(open)), batch_of(plain(), 0, &[("k", None)]));
        for log in &mut logs {
            log.join_journal(&rig.journal);
            log.append_awaited(&batch, 1, 0).unwrap();
            log.append_awaited(&batch, 1, 0).unwrap();
        }
        assert_eq!(list_logs(&rig.disk, Path::new("/data")).unwrap(), []);
        let mut jobs = Vec::from_iter(logs.iter_mut().flat_map(Log::journal_job));
        // Its folder and file, three syncs of names, a write and a sync.
        rig.disk.fail_from(7);
        rig.journal.write(&mut jobs).unwrap();
        assert!(!rig.disk.heal());
        assert_eq!(
            logs.iter_mut()
                .zip(jobs)
                .map(|(log, job)| log.finish_journal(job))
                .filter(|it| *it)
                .count(),
            50
        );

        drop(logs);
        rig.journal.trim().unwrap();
        rig.disk.power_cut(seed);
        journal_of(&rig.disk);
        assert!((0..50).all(|index| open(index).end_offset() == 2));
    }
}

#[test]
fn a_flush_frees_the_journal_and_much_is_never_written_twice() {
    let mut rig = journaled(LogConfig::default());
    rig.journal.trim().unwrap();
    assert!(rig.journal.size_bytes() > 0);
    rig.put("large", Some(&"x".repeat(300 << 10)));
    assert!(rig.journal_job().is_none());
    rig.flush().unwrap();
    rig.journal.trim().unwrap();
    assert_eq!(
        (rig.journal.size_bytes(), rig.disk.list(Path::new("/data/.journal")).unwrap()),
        (0, vec![])
    );
}

#[test]
fn a_journal_at_its_limit_refuses_until_its_logs_are_flushed() {
    let mut rig = Rig::new(LogConfig::default());
    rig.disk.set_capacity(Some(1 << 20));
    while rig.journal.is_wanted() {
        rig.put("k", Some(&"x".repeat(1000)));
        rig.flush_by_journal().unwrap();
    }
    assert!(rig.flushed_offset() < rig.end_offset() && rig.journal.wants_room());
    assert_eq!(rig.journal.size_bytes() >> 12, 16, "a sixteenth of the disk");
    rig.journal.trim().unwrap();
    assert!(!rig.journal.is_wanted());
    rig.flush().unwrap();
    rig.journal.trim().unwrap();
    assert!(rig.journal.is_wanted() && !rig.journal.wants_room());
}

#[test]
fn entries_are_not_written_over_what_took_their_place() {
    type Change = fn(&mut Rig);
    let cut: Change = |rig| rig.truncate_to(1).unwrap();
    let restart: Change = |rig| {
        rig.restart_at(0).unwrap();
        rig.fill(1);
    };
    let delete: Change = |rig| {
        rig.delete().unwrap().run().unwrap();
        rig.reopen(false);
        rig.fill(1);
    };
    for change in [cut, restart, delete] {
        let mut rig = journaled(LogConfig::default());
        change(&mut rig);
        rig.put("0001", Some("other"));
        rig.flush().unwrap();
        let rows = rig.rows();
        rig.power_cut(0);
        assert_eq!((rows.len(), rig.rows()), (2, rows));
    }
}

#[test]
fn entries_are_not_written_into_a_compacted_segment() {
    let mut rig = journaled(compacted());
    for _ in 0..12 {
        rig.put("0000", Some("newer"));
        rig.flush_by_journal().unwrap();
    }
    rig.checkpoint().unwrap();
    let before = rig.rows();
    assert!(rig.compact());
    let rows = rig.rows();
    assert!(rows.len() < before.len());
    rig.restart();
    assert_eq!((rig.rows(), rig.damage()), (rows, None));
}

#[test]
fn it_keeps_what_a_sync_of_the_segment_lost_until_that_is_repaired() {
    for seed in 0..20 {
        let mut rig = journaled(LogConfig::default());
        rig.disk.fail_from(0);
        assert!(rig.flush().is_err());
        rig.disk.heal();
        rig.flush().unwrap();
        assert!(rig.truncate_to(3).is_err(), "the cut would be at the damage");
        rig.journal.trim().unwrap();
        assert!(rig.needs_journal() && rig.journal.size_bytes() > 0);
        rig.power_cut(seed);
        assert_eq!(rig.offsets(), [0, 1, 2, 3]);
    }
}

#[test]
fn a_replay_that_is_cut_short_at_any_step_loses_nothing() {
    for (skip, seed) in (0..8).flat_map(|skip| (0..10).map(move |seed| (skip, seed))) {
        let mut rig = journaled(LogConfig::default());
        rig.disk.power_cut(seed);
        rig.disk.fail_from(skip);
        let journal = Journal::new(Arc::new(rig.disk.clone()), Path::new("/data"), 0);
        let _ = journal.replay(|all| all.iter().try_for_each(|it| it.sync(&rig.disk)));
        rig.disk.heal();
        rig.power_cut(seed + 1);
        assert_eq!(rig.offsets(), [0, 1, 2, 3]);
    }
}

#[test]
fn a_segment_that_is_discarded_before_it_was_synced_does_not_take_later_ones_with_it() {
    for seed in 0..20 {
        let mut rig = journaled(small());
        rig.fill(3);
        rig.advance_start(6);
        rig.flush().unwrap();
        rig.journal.trim().unwrap();
        rig.power_cut(seed);
        assert_eq!(rig.end_offset(), 7);
    }
}

#[test]
fn a_new_log_is_restored_where_the_disk_is_synced_file_by_file() {
    for seed in 0..20 {
        let mut rig = Rig::new(LogConfig::default());
        rig.defers = true;
        rig.fill(3);
        rig.flush_by_journal().unwrap();
        let journal = Journal::new(Arc::new(rig.disk.clone()), Path::new("/data"), 0);
        rig.disk.fail_once(0);
        assert!(!journal.sync_disk() && !journal.sync_disk(), "it is not trusted again");
        journal.replay(|all| all.iter().try_for_each(|it| it.sync(&rig.disk))).unwrap();
        rig.power_cut(seed);
        assert_eq!(rig.offsets(), [0, 1, 2]);
    }
}

#[test]
fn a_deleted_log_does_not_come_back_into_its_successor() {
    for (seed, is_flushed) in (0..20).flat_map(|seed| [(seed, false), (seed, true)]) {
        let mut rig = Rig::new(LogConfig::default());
        rig.defers = true;
        rig.fill(5);
        if is_flushed { rig.flush() } else { rig.flush_by_journal() }.unwrap();
        rig.delete().unwrap().run().unwrap();
        rig.reopen(false);
        rig.fill(1);
        rig.flush_by_journal().unwrap();
        rig.power_cut(seed);
        assert_eq!(rig.offsets(), [0]);
    }
}

#[test]
fn a_revocation_goes_with_the_entries_that_it_revokes() {
    let mut rig = journaled(LogConfig::default());
    let files = |rig: &Rig| rig.disk.list(Path::new("/data/.journal")).unwrap().len();
    rig.truncate_to(1).unwrap();
    assert_eq!(files(&rig), 2);
    rig.journal.trim().unwrap();
    assert_eq!(files(&rig), 0);
}

#[test]
fn deferred_appends_keep_to_their_memory_and_give_it_back() {
    let mut rig = Rig::new(LogConfig::default());
    rig.defers = true;
    rig.journal.set_memory(10_000);
    let mut most = 0;
    for _ in 0..200 {
        rig.fill(1);
        rig.flush_by_journal().unwrap();
        most = most.max(rig.journal.deferred_bytes());
        assert_eq!(rig.write_job().is_some(), rig.journal.deferred_bytes() > 5000);
    }
    assert!((9000..10_100).contains(&most), "{most}");
    assert_eq!(rig.offsets().len(), 200);
    rig.delete().unwrap().run().unwrap();
    assert_eq!(rig.journal.deferred_bytes(), 0);
}

#[test]
fn a_write_that_is_answered_before_its_sync_survives_a_kill() {
    let mut rig = Rig::new(LogConfig::default());
    rig.defers = true;
    rig.fill(2);
    rig.set_config(LogConfig { write_caching: true, ..LogConfig::default() });
    assert_eq!(rig.sync_required_below(), 2, "those are in no page cache");
    rig.fill(1);
    rig.restart();
    assert_eq!(rig.offsets(), [0, 1, 2]);
}

#[test]
fn the_journal_refuses_before_the_disk_is_too_full_for_what_is_deferred() {
    let mut rig = Rig::new(LogConfig::default());
    rig.defers = true;
    rig.disk.set_reserve(Some(100_000));
    rig.fill(1);
    rig.flush_by_journal().unwrap();
    rig.disk.fill(Some(100_050));
    rig.journal.trim().unwrap();
    assert!(rig.journal.wants_room() && !rig.journal.is_wanted());
}

#[test]
fn a_start_on_a_full_disk_keeps_the_entries_that_find_no_room() {
    for (seed, is_new) in (0..10).flat_map(|seed| [(seed, false), (seed, true)]) {
        let mut rig = Rig::new(LogConfig::default());
        rig.defers = true;
        rig.fill(1);
        if is_new { rig.flush_by_journal() } else { rig.flush() }.unwrap();
        rig.fill(2);
        rig.flush_by_journal().unwrap();
        rig.disk.fill(Some(0));
        for _ in 0..2 {
            rig.disk.power_cut(seed);
            rig.journal = journal_of(&rig.disk);
            assert!(disk::is_full(&rig.journal.restore(Path::new(DIR)).unwrap_err()));
            rig.journal.trim().unwrap();
        }
        rig.disk.fill(None);
        rig.journal.restore(Path::new(DIR)).unwrap();
        rig.reopen(false);
        assert_eq!(rig.offsets(), [0, 1, 2]);

        rig.truncate_to(1).unwrap();
        rig.put("0001", Some("other"));
        rig.flush().unwrap();
        if seed % 2 == 0 {
            rig.journal.trim().unwrap();
            assert_eq!(rig.disk.list(Path::new("/data/.journal")).unwrap(), []);
        }
        let rows = rig.rows();
        rig.power_cut(seed);
        assert_eq!(rig.rows(), rows);
    }
}
