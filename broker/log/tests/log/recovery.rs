use std::io::IoSlice;
use std::path::Path;
use std::sync::Arc;

use evenkeel_log::*;
use evenkeel_sim_disk::MemoryDisk;

use crate::support::*;

#[test]
fn a_torn_tail_is_cut_at_every_length() {
    for missing in 1..77 {
        let mut rig = Rig::new(small());
        rig.fill(7);
        let file = rig.disk.open(rig.files(".log").last().unwrap()).unwrap();
        file.truncate(file.size().unwrap() - missing).unwrap();
        rig.restart();
        rig.fill(2);
        rig.restart();
        assert_eq!(rig.offsets(), Vec::from_iter(0..8));
    }
}

#[test]
fn a_restart_reads_only_what_lies_past_the_checkpoint() {
    let mut rig = Rig::new(LogConfig { segment_bytes: 50_000, ..LogConfig::default() });
    rig.fill(3000);
    rig.checkpoint().unwrap();
    rig.fill(10);
    let before = rig.disk.bytes_read();
    rig.restart();
    assert!(rig.disk.bytes_read() - before < 2000);
    assert_eq!((rig.flushed_offset(), rig.offsets().len()), (3000, 3010));
}

#[test]
fn an_empty_log_is_made_in_three_steps_and_closed_in_none() {
    let disk = MemoryDisk::new();
    disk.fail_from(3);
    let mut log = open(&disk, small(), false);
    log.begin_epoch(3);
    log.close().unwrap();
    assert!(!disk.heal());
}

#[test]
fn a_log_of_an_earlier_topic_of_the_same_name_is_set_aside_whole() {
    let mut rig = Rig::new(small());
    rig.fill(3);
    let log =
        Log::open(Arc::new(rig.disk.clone()), Path::new(DIR), [8; 16], small(), true).unwrap();
    assert_eq!(log.end_offset(), 0);
    assert_eq!(list_logs(&rig.disk, Path::new("/data")).unwrap(), []);

    let (disk, stray) = (Arc::new(rig.disk.clone()), Path::new("/data/stray.orders-0.0~"));
    assert_eq!(Log::open(disk, stray, TOPIC_ID, small(), true).unwrap().end_offset(), 3);
    // One that never had a record is not worth keeping.
    log.set_aside("of this test").unwrap();
    assert_eq!(evenkeel_log::count_strays(&rig.disk, Path::new("/data")).unwrap(), 1);
    assert_eq!(list_logs(&rig.disk, Path::new("/data")).unwrap(), []);
}

#[test]
fn records_that_are_kept_as_lost_outlast_the_cut_and_a_restart() {
    let mut rig = Rig::new(small());
    rig.fill(30);
    rig.keep_lost(7).unwrap();
    rig.truncate_to(7).unwrap();
    rig.fill(20);
    rig.restart();
    assert_eq!((rig.damage(), rig.offsets()), (None, Vec::from_iter(0..27)));

    let mut kept = Vec::new();
    for entry in rig.disk.list(Path::new(DIR)).unwrap() {
        if entry.name.ends_with(".lost") {
            let mut bytes = vec![0; entry.size.unwrap() as usize];
            let file = rig.disk.open(&Path::new(DIR).join(entry.name)).unwrap();
            file.read_at(&mut bytes, 0).unwrap();
            let batches = evenkeel_log::batch::batches(&bytes);
            kept.extend(batches.map(|batch| batch.unwrap().header.base_offset()));
        }
    }
    assert!(kept.ends_with(&Vec::from_iter(7..30)), "{kept:?}");
}

#[test]
fn deleting_a_log_sets_its_lost_records_aside_and_nothing_else() {
    let mut rig = Rig::new(small());
    rig.fill(30);
    rig.keep_lost(7).unwrap();
    rig.truncate_to(7).unwrap();
    let lost = rig.files(".lost").len();
    rig.delete().unwrap().run().unwrap();

    let (disk, root) = (&rig.disk, Path::new(DIR).parent().unwrap());
    assert_eq!(evenkeel_log::count_strays(disk, root).unwrap(), 1);
    let [stray] = &disk.list(root).unwrap()[..] else { panic!("more than the stray is left") };
    let kept = disk.list(&root.join(&stray.name)).unwrap();
    assert!(kept.len() == lost && kept.iter().all(|it| it.name.ends_with(".lost")), "{kept:?}");
}

#[test]
fn a_job_of_a_deleted_log_leaves_its_successor_alone() {
    let mut rig = Rig::new(small());
    rig.fill(20);
    rig.advance_start(15);
    let job = rig.checkpoint_job().unwrap();
    drop(rig.delete().unwrap());
    assert!(rig.produce(1, 0, 0).is_err());
    rig.restart();
    rig.fill(2);
    rig.finish_flush(job.run()).unwrap();
    assert_eq!(rig.flushed_offset(), 0);
    rig.restart();
    assert_eq!(rig.offsets(), [0, 1]);

    let disk: Arc<dyn Disk> = Arc::new(rig.disk.clone());
    unfinished_removals(&disk, Path::new("/data"))
        .unwrap()
        .into_iter()
        .for_each(|r| r.run().unwrap());
    assert_eq!(disk.list(Path::new("/data")).unwrap().len(), 1);
}

#[test]
fn a_flush_that_a_truncation_overtook_vouches_for_nothing() {
    let mut rig = Rig::new(small());
    rig.fill(4);
    let flushed = rig.checkpoint_job().unwrap().run();
    rig.truncate_to(1).unwrap();
    rig.fill(3);
    rig.finish_flush(flushed).unwrap();
    assert_eq!(rig.flushed_offset(), 1);
}

#[test]
fn a_lost_checkpoint_loses_no_record_or_producer() {
    let mut rig = Rig::new(small());
    (0..12).for_each(|n| assert!(rig.produce(1, 0, 2 * n).is_ok()));
    rig.close().unwrap();
    rig.flip_bits(&rig.files("checkpoint")[0], 30, 1);
    rig.restart();
    assert_eq!(rig.offsets().len(), 24);
    assert!(rig.produce(1, 0, 22).unwrap().duplicate);
}

#[test]
fn a_checkpoint_of_a_newer_format_is_refused_and_left_alone() {
    let mut rig = Rig::new(small());
    rig.fill(1);
    rig.close().unwrap();
    let newer = [&crc_fast::crc32_iscsi(&[0, 2]).to_be_bytes()[..], &[0, 2]].concat();
    let file = rig.disk.create(&rig.files("checkpoint")[0]).unwrap();
    file.write_at(&mut [IoSlice::new(&newer)], 0).unwrap();
    rig.disk.fail_from(0);
    let error =
        Log::open(Arc::new(rig.disk.clone()), Path::new(DIR), TOPIC_ID, small(), true).unwrap_err();
    assert!(error.to_string().contains("has format 2"), "{error}");
}

#[test]
fn a_crash_at_any_step_of_a_truncation_leaves_a_prefix() {
    for step in 0.. {
        let mut reached = false;
        for seed in 0..8 {
            let mut rig = Rig::new(small());
            rig.fill(18);
            rig.restart_cleanly();
            rig.disk.fail_from(step);
            let done = rig.truncate_to(7).is_ok();
            reached = rig.disk.heal();
            rig.power_cut(seed);
            let end = rig.end_offset();
            assert!(end == 7 || (end > 7 && !done), "step {step}, seed {seed}");
            assert_eq!((rig.damage(), rig.offsets()), (None, Vec::from_iter(0..end)));
        }
        if !reached {
            break;
        }
    }
}
