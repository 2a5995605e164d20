use evenkeel_log::*;

use crate::support::*;

fn aborted(log: &Log, from: i64, below: i64) -> Vec<(i64, i64)> {
    log.aborted_between(from, below).iter().map(|a| (a.producer_id, a.first_offset)).collect()
}

#[test]
fn a_transaction_holds_the_stable_offset_until_its_marker_is_replicated() {
    let mut rig = Rig::new(small());
    rig.fill(1);
    rig.put_in_transaction(1, "a", "1");
    rig.put_in_transaction(2, "b", "2");
    rig.end_transaction(1, true);
    rig.end_transaction(2, true);
    rig.restart_cleanly();
    assert_eq!([0, 1, 2, 3, 4, 5].map(|hw| rig.stable_offset(hw)), [0, 1, 1, 1, 2, 5]);
}

#[test]
fn the_aborted_list_has_every_overlap_by_first_offset() {
    let mut rig = Rig::new(small());
    rig.put_in_transaction(1, "long", "");
    rig.put_in_transaction(2, "short", "");
    rig.end_transaction(2, false);
    rig.fill(3);
    rig.end_transaction(1, false);
    rig.put_in_transaction(2, "late", "");
    rig.end_transaction(2, false);
    for log in [rig.replica().log, open(&rig.disk, small(), false), rig.log] {
        assert_eq!(aborted(&log, 0, 2), [(1, 0), (2, 1)]);
        assert_eq!(aborted(&log, 3, 5), [(1, 0)]);
        assert_eq!(aborted(&log, 7, 9), [(2, 7)]);
    }
}

#[test]
fn truncating_a_marker_opens_its_transaction_again() {
    let mut rig = Rig::new(small());
    rig.put_in_transaction(1, "a", "1");
    rig.fill(12);
    let marker = rig.end_transaction(1, false);
    rig.checkpoint().unwrap();
    rig.truncate_to(marker).unwrap();
    assert_eq!((rig.stable_offset(marker), aborted(&rig, 0, 99)), (0, vec![]));
}

#[test]
fn markers_fence_older_producers_and_coordinators() {
    let mut rig = Rig::new(small());
    rig.put_in_transaction(1, "a", "1");
    assert_eq!(rig.produce(1, 0, 1).unwrap_err().code(), 48);
    let mut end = |producer_epoch, coordinator_epoch| {
        let marker = Marker { producer_id: 1, producer_epoch, coordinator_epoch, commit: false };
        rig.append(&CheckedBatch::marker(marker, 0)).map_or_else(|error| error.code(), |_| 0)
    };
    assert_eq!([end(1, 5), end(0, 5), end(1, 4), end(1, 5)], [0, 47, 52, 0]);
    assert_eq!(rig.produce(1, 0, 1).unwrap_err().code(), 47);
    assert_eq!(rig.produce(1, 1, 1).unwrap_err().code(), 45);
}

#[test]
fn no_batch_is_taken_for_a_duplicate_of_an_aborted_one() {
    let mut rig = Rig::new(small());
    rig.put_in_transaction(1, "a", "old");
    rig.end_transaction(1, false);
    let reused = batch_of(plain().producer(1, 0, 0).transactional(), 0, &[("a", Some("new"))]);
    assert_eq!(rig.append(&reused).unwrap_err().code(), 45);
}
