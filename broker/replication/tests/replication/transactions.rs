use evenkeel_log::{BatchBuilder, Compression, Marker};
use evenkeel_replication::{MarkerOrigin, Now, PendingWrite, VerificationGuard, WriteError};

use crate::group::Group;

const PRODUCER: i64 = 7;

fn guard(group: &mut Group) -> VerificationGuard {
    group.leader().verification_guard(PRODUCER, 0).expect("the leader gives a pass")
}

fn confirmed(group: &mut Group) -> VerificationGuard {
    guard(group).confirm(5).expect("the coordinator is the newest")
}

fn try_write(
    group: &mut Group,
    guard: &VerificationGuard,
    sequence: i32,
) -> Result<PendingWrite, WriteError> {
    let mut batch =
        BatchBuilder::new(Compression::None).producer(PRODUCER, 0, sequence).transactional();
    batch.push(0, None, Some(b"x"));
    group.leader().write_in_transaction(&batch.finish(), guard, Now::default())
}

/// Gives the error code.
fn write(group: &mut Group, guard: &VerificationGuard, sequence: i32) -> i16 {
    try_write(group, guard, sequence).map_or_else(|error| error.code(), |_| 0)
}

fn mark(group: &mut Group, leader_epoch: i32, serial: u64) -> Result<PendingWrite, WriteError> {
    let marker =
        Marker { producer_id: PRODUCER, producer_epoch: 0, coordinator_epoch: 5, commit: true };
    group.leader().write_marker(marker, Some(MarkerOrigin { leader_epoch, serial }), Now::default())
}

#[test]
fn only_a_transactions_first_write_needs_the_coordinator() -> Result<(), WriteError> {
    let mut group = Group::new();
    let (unconfirmed, first) = (guard(&mut group), confirmed(&mut group));
    assert_eq!([write(&mut group, &unconfirmed, 0), write(&mut group, &first, 0)], [48, 0]);
    let second = guard(&mut group);
    assert_eq!(write(&mut group, &second, 1), 0);
    mark(&mut group, 0, 1)?;
    assert_eq!([write(&mut group, &first, 2), write(&mut group, &second, 2)], [48, 48]);
    assert!(!guard(&mut group).is_confirmed());
    Ok(())
}

#[test]
fn a_transactions_write_is_never_answered_by_the_leader_alone() -> Result<(), WriteError> {
    let mut group = Group::new();
    let guard = confirmed(&mut group);
    let pending = try_write(&mut group, &guard, 0)?;
    assert_eq!(group.leader().outcome(&pending), None);
    [1, 2].into_iter().for_each(|follower| group.catch_up(follower));
    assert_eq!(group.leader().outcome(&pending), Some(Ok(())));
    Ok(())
}

#[test]
fn a_guard_holds_for_one_leadership() {
    let mut group = Group::new();
    let guard = confirmed(&mut group);
    group.elect(1);
    group.elect(0);
    assert_eq!(write(&mut group, &guard, 0), 6);
}

#[test]
fn a_coordinator_older_than_the_last_marker_confirms_nothing() -> Result<(), WriteError> {
    let mut group = Group::new();
    mark(&mut group, 0, 1)?;
    assert!(guard(&mut group).confirm(4).is_err());
    Ok(())
}

#[test]
fn a_batch_that_was_turned_away_is_not_overtaken_by_the_next() {
    let mut group = Group::new();
    group.write(1, "so that the log would take any first sequence");
    let guard = confirmed(&mut group);
    group.leader().expect_sequence(&guard, 3);
    group.leader().expect_sequence(&guard, 4);
    assert_eq!([4, 3, 4].map(|sequence| write(&mut group, &guard, sequence)), [45, 0, 0]);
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
