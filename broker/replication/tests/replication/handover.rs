use evenkeel_metadata::PartitionChange;
use evenkeel_replication::{Acks, WriteError};

use crate::group::Group;

#[test]
fn a_handover_holds_writes_until_the_successor_has_everything() {
    let mut group = Group::new();
    group.try_write("v", Acks::Leader).unwrap();
    group.change(|p| p.successor = Some(1));
    assert!(matches!(group.try_write("v", Acks::Leader), Err(WriteError::HandingOver)));
    group.catch_up(2);
    assert_eq!(group.poll(), None);
    group.catch_up(1);
    assert_eq!(group.poll(), Some(PartitionChange::HandOver));
}

#[test]
fn a_slow_third_replica_delays_a_handover_by_a_second_at_most() {
    let mut group = Group::new();
    group.write(1, "v");
    group.change(|p| p.successor = Some(1));
    group.catch_up(1);
    assert_eq!(group.poll(), None);
    group.wait(1000);
    assert_eq!(group.poll(), Some(PartitionChange::HandOver));
}

#[test]
fn a_handover_is_given_up_after_five_seconds_and_writes_go_on() {
    let mut group = Group::new();
    group.write(1, "v");
    group.change(|p| p.successor = Some(1));
    group.wait(4999);
    assert_eq!(group.poll(), None);
    group.wait(1);
    assert_eq!(group.poll(), Some(PartitionChange::Abandon));
    group.write(1, "v");
}

#[test]
fn a_handover_that_got_no_answer_is_not_repeated_once_writes_have_resumed() {
    let mut group = Group::new();
    group.catch_up(1);
    group.change(|p| p.successor = Some(1));
    assert_eq!(group.poll(), Some(PartitionChange::HandOver));
    group.wait(5000);
    assert_eq!(group.poll(), Some(PartitionChange::Abandon));
}
