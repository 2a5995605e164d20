use evenkeel_replication::{Acks, WriteError};
use kafka_protocol::ResponseError;

use crate::group::Group;

#[test]
fn with_log_ends_of_100_95_and_90_the_high_watermark_is_90_and_consumers_read_up_to_89() {
    let mut group = Group::new();
    group.write(100, "v");
    group.copy_to(1, 95);
    group.copy_to(2, 90);
    assert_eq!(group.leader().high_watermark(), 90);
    assert_eq!(group.consumable(), (0..=89).collect::<Vec<_>>());
}

#[test]
fn acks_all_is_answered_once_the_whole_isr_has_the_write_and_acks_1_at_once() {
    let mut group = Group::new();
    let quick = group.try_write("quick", Acks::Leader).unwrap();
    let safe = group.write(1, "safe");
    assert_eq!(group.leader().outcome(&quick), Some(Ok(())));
    group.catch_up(1);
    assert_eq!(group.leader().outcome(&safe), None);
    group.catch_up(2);
    assert_eq!(group.leader().outcome(&safe), Some(Ok(())));
}

#[test]
fn below_the_minimum_isr_acks_all_is_refused_and_the_high_watermark_stands_still() {
    let mut group = Group::new();
    let waiting = group.write(1, "v");
    group.change(|p| p.isr = vec![0]);
    assert_eq!(
        group.leader().outcome(&waiting),
        Some(Err(ResponseError::NotEnoughReplicasAfterAppend))
    );
    assert!(matches!(
        group.try_write("v", Acks::All),
        Err(WriteError::NotEnoughReplicas { in_sync: 1, needed: 2 })
    ));
    group.try_write("v", Acks::Leader).unwrap();
    assert_eq!(group.leader().high_watermark(), 0);
}

#[test]
fn a_deposed_leader_never_acknowledges_offsets_that_other_records_took() {
    let mut group = Group::new();
    let lost = group.write(1, "lost");
    group.elect(1);
    group.write(3, "other");
    for id in [0, 2, 0] {
        group.catch_up(id);
    }
    assert_eq!(group.at(0).high_watermark(), 3);
    assert_eq!(group.at(0).outcome(&lost), Some(Err(ResponseError::NotLeaderOrFollower)));
    group.elect(0);
    assert_eq!(group.at(0).outcome(&lost), Some(Err(ResponseError::NotLeaderOrFollower)));
}

#[test]
fn a_write_committed_before_the_leader_changed_is_still_acknowledged() {
    let mut group = Group::new();
    let pending = group.write(1, "v");
    group.catch_up(1);
    group.catch_up(2);
    group.elect(1);
    assert_eq!(group.at(0).outcome(&pending), Some(Ok(())));
}

#[test]
fn a_write_outlasts_a_new_epoch_under_the_same_leader() {
    let mut group = Group::new();
    let pending = group.write(1, "v");
    group.change(|p| (p.replicas, p.isr, p.leader_epoch) = (vec![0, 1], vec![0, 1], 1));
    group.catch_up(1);
    assert_eq!(group.leader().outcome(&pending), Some(Ok(())));
}

#[test]
fn a_new_leader_shows_no_end_offset_until_it_knows_what_was_committed() {
    let mut group = Group::new();
    group.write(10, "v");
    group.pull(1, usize::MAX);
    group.elect(1);
    assert!(!group.leader().knows_all_commits());
    group.catch_up(0);
    group.catch_up(2);
    assert!(group.leader().knows_all_commits());
}
