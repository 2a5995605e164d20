use evenkeel_log::{BatchBuilder, Compression, Marker};
use evenkeel_replication::{Dispatch, Now, Pass, Ticket, WriteError};

use crate::group::Group;

const PRODUCER: i64 = 7;

fn pass(group: &mut Group) -> Pass {
    group.leader().pass(PRODUCER, 0).expect("the leader gives a pass")
}

fn confirmed(group: &mut Group) -> Pass {
    pass(group).confirm(5).expect("the coordinator is the newest")
}

fn try_write(group: &mut Group, pass: &Pass, sequence: i32) -> Result<Ticket, WriteError> {
    let mut batch =
        BatchBuilder::new(Compression::None).producer(PRODUCER, 0, sequence).transactional();
    batch.push(0, None, Some(b"x"));
    group.leader().write_in_transaction(&batch.finish(), pass, Now::default())
}

/// Gives the error code.
fn write(group: &mut Group, pass: &Pass, sequence: i32) -> i16 {
    try_write(group, pass, sequence).map_or_else(|error| error.code(), |_| 0)
}

fn mark(group: &mut Group, leader_epoch: i32, serial: u64) -> Result<Ticket, WriteError> {
    let marker =
        Marker { producer_id: PRODUCER, producer_epoch: 0, coordinator_epoch: 5, commit: true };
    group.leader().write_marker(marker, Some(Dispatch { leader_epoch, serial }), Now::default())
}

#[test]
fn only_a_transactions_first_write_needs_the_coordinator() -> Result<(), WriteError> {
    let mut group = Group::new();
    let (unconfirmed, first) = (pass(&mut group), confirmed(&mut group));
    assert_eq!([write(&mut group, &unconfirmed, 0), write(&mut group, &first, 0)], [48, 0]);
    let second = pass(&mut group);
    assert_eq!(write(&mut group, &second, 1), 0);
    mark(&mut group, 0, 1)?;
    assert_eq!([write(&mut group, &first, 2), write(&mut group, &second, 2)], [48, 48]);
    assert!(!pass(&mut group).is_confirmed());
    Ok(())
}

#[test]
fn a_transactions_write_is_never_answered_by_the_leader_alone() -> Result<(), WriteError> {
    let mut group = Group::new();
    let pass = confirmed(&mut group);
    let ticket = try_write(&mut group, &pass, 0)?;
    assert_eq!(group.leader().outcome(&ticket), None);
    [1, 2].into_iter().for_each(|follower| group.catch_up(follower));
    assert_eq!(group.leader().outcome(&ticket), Some(Ok(())));
    Ok(())
}

#[test]
fn a_pass_holds_for_one_reign() {
    let mut group = Group::new();
    let pass = confirmed(&mut group);
    group.elect(1);
    group.elect(0);
    assert_eq!(write(&mut group, &pass, 0), 6);
}

#[test]
fn a_coordinator_older_than_the_last_marker_confirms_nothing() -> Result<(), WriteError> {
    let mut group = Group::new();
    mark(&mut group, 0, 1)?;
    assert!(pass(&mut group).confirm(4).is_err());
    Ok(())
}

#[test]
fn a_batch_that_was_turned_away_is_not_overtaken_by_the_next() {
    let mut group = Group::new();
    group.write(1, "so that the log would take any first sequence");
    let pass = confirmed(&mut group);
    group.leader().expect_sequence(&pass, 3);
    group.leader().expect_sequence(&pass, 4);
    assert_eq!([4, 3, 4].map(|sequence| write(&mut group, &pass, sequence)), [45, 0, 0]);
}

#[test]
fn a_repeated_marker_is_not_written_but_waits_for_the_first() -> Result<(), WriteError> {
    let mut group = Group::new();
    mark(&mut group, 0, 2)?;
    let (again, earlier) = (mark(&mut group, 0, 2)?, mark(&mut group, 0, 1)?);
    assert_eq!((group.leader().log().end_offset(), group.leader().outcome(&again)), (1, None));
    [1, 2].into_iter().for_each(|follower| group.catch_up(follower));
    assert_eq!([again, earlier].map(|it| group.leader().outcome(&it)), [Some(Ok(())); 2]);
    group.elect(1);
    assert!(matches!(mark(&mut group, 0, 2), Err(WriteError::NotLeader)));
    assert!(!mark(&mut group, 1, 3)?.appended.duplicate);
    Ok(())
}
