use super::*;

/// Replicas, adding and removing.
fn lists(cluster: &Cluster) -> [&[BrokerId]; 3] {
    let partition = cluster.p();
    [&partition.replicas, &partition.adding, &partition.removing]
}

#[test]
fn a_move_lists_the_target_and_then_the_replicas_that_go() {
    let mut cluster = Cluster::with_partition(4, &[3, 2, 1]);
    cluster.reassign(Some(&[0, 2, 1])).unwrap();
    assert_eq!(lists(&cluster), [&[0, 2, 1, 3][..], &[0], &[3]]);
    let before = cluster.state.clone();
    cluster.reassign(Some(&[0, 2, 1])).unwrap();
    assert_eq!(cluster.state, before, "sending the same target again is harmless");
}

#[test]
fn a_move_that_removes_the_leader_completes_with_the_handover() {
    let mut cluster = Cluster::with_partition(4, &[3, 2, 1]);
    cluster.reassign(Some(&[0, 2, 1])).unwrap();
    assert_eq!(cluster.p().successor, None);
    cluster.set_isr(&[3, 2, 1, 0]).unwrap();
    assert_eq!((cluster.p().leader, cluster.p().successor), (Some(3), Some(0)));
    cluster.hand_over();
    assert_eq!(lists(&cluster), [&[0, 2, 1][..], &[], &[]]);
    assert_eq!((cluster.p().leader, &cluster.p().isr[..]), (Some(0), &[2, 1, 0][..]));
}

#[test]
fn a_leader_that_stays_keeps_leading_in_a_new_epoch() {
    let mut cluster = Cluster::with_partition(4, &[0, 1, 2]);
    cluster.reassign(Some(&[3, 0, 1])).unwrap();
    cluster.heal();
    assert_eq!(lists(&cluster), [&[3, 0, 1][..], &[], &[]]);
    assert_eq!((cluster.p().leader, cluster.p().leader_epoch), (Some(0), 1));
}

#[test]
fn a_new_order_or_a_shrink_to_in_sync_replicas_applies_at_once() {
    let mut cluster = Cluster::with_partition(3, &[0, 1, 2]);
    cluster.reassign(Some(&[2, 1, 0])).unwrap();
    assert_eq!((lists(&cluster), cluster.p().leader_epoch), ([&[2, 1, 0][..], &[], &[]], 0));
    cluster.reassign(Some(&[1, 0])).unwrap();
    assert_eq!((lists(&cluster), cluster.p().min_isr), ([&[1, 0][..], &[], &[]], 1));
}

#[test]
fn a_dead_replica_that_stays_holds_up_only_a_shrink() {
    let mut cluster = Cluster::with_partition(4, &[0, 1, 2]);
    cluster.kill(1);
    cluster.reassign(Some(&[0, 1, 3])).unwrap();
    cluster.heal();
    assert!(!cluster.p().is_moving());
    cluster.reassign(Some(&[0, 1])).unwrap();
    assert!(cluster.p().is_moving());
}

#[test]
fn a_move_does_not_complete_into_fewer_copies_than_the_minimum_isr() {
    let mut cluster = Cluster::with_partition(4, &[0, 1, 2]);
    cluster.kill(1);
    cluster.kill(2);
    cluster.reassign(Some(&[3, 1, 2])).unwrap();
    cluster.heal();
    assert_eq!(cluster.p().isr, [3, 0]);
    cluster.start(1);
    cluster.heal();
    assert_eq!(lists(&cluster), [&[3, 1, 2][..], &[], &[]]);
}

#[test]
fn raising_the_replication_factor_never_stops_writes() {
    let mut cluster = Cluster::with_partition(5, &[0]);
    cluster.set(topic_t(), "min.insync.replicas", "2").unwrap();
    for target in [[0, 1, 2], [0, 3, 4]] {
        cluster.reassign(Some(&target)).unwrap();
        assert!(!cluster.p().is_under_min_isr());
    }
    cluster.heal();
    assert_eq!((&cluster.p().replicas[..], cluster.p().min_isr), (&[0, 3, 4][..], 2));
}

#[test]
fn a_new_target_is_compared_with_the_whole_list_as_in_kafka() {
    let mut cluster = Cluster::with_partition(6, &[0, 1]);
    cluster.reassign(Some(&[2, 3])).unwrap();
    cluster.reassign(Some(&[4, 5])).unwrap();
    assert_eq!(lists(&cluster), [&[4, 5, 0, 1, 2, 3][..], &[4, 5], &[0, 1, 2, 3]]);
    cluster.reassign(None).unwrap();
    assert_eq!(lists(&cluster), [&[0, 1, 2, 3][..], &[], &[]]);
}

#[test]
fn a_move_sent_back_to_its_old_replicas_ends_at_once() {
    let mut cluster = Cluster::with_partition(4, &[0, 1]);
    cluster.reassign(Some(&[2, 3])).unwrap();
    cluster.reassign(Some(&[0, 1])).unwrap();
    assert_eq!(lists(&cluster), [&[0, 1][..], &[], &[]]);
}

#[test]
fn a_cancel_drops_the_new_replicas_and_does_not_restore_the_order() {
    let mut cluster = Cluster::with_partition(4, &[3, 2, 1]);
    assert_eq!(cluster.reassign(None), Err(ResponseError::NoReassignmentInProgress));
    cluster.reassign(Some(&[0, 2, 1])).unwrap();
    cluster.reassign(None).unwrap();
    assert_eq!(lists(&cluster), [&[2, 1, 3][..], &[], &[]]);
    assert_eq!((cluster.p().leader, cluster.p().leader_epoch), (Some(3), 1));
}

fn a_new_replica_leads_mid_move() -> Cluster {
    let mut cluster = Cluster::with_partition(4, &[0, 1]);
    cluster.reassign(Some(&[2, 3])).unwrap();
    cluster.set_isr(&[0, 1, 2]).unwrap();
    cluster.elect(Election::Preferred).unwrap();
    cluster.hand_over();
    cluster
}

#[test]
fn a_cancel_lets_a_new_replica_that_leads_hand_over_first() {
    let mut cluster = a_new_replica_leads_mid_move();
    cluster.reassign(None).unwrap();
    assert_eq!((cluster.p().leader, cluster.p().successor), (Some(2), Some(0)));
    cluster.hand_over();
    assert_eq!(lists(&cluster), [&[0, 1][..], &[], &[]]);
}

#[test]
fn a_cancel_that_would_lose_records_needs_unclean_elections_to_be_allowed() {
    let mut cluster = a_new_replica_leads_mid_move();
    cluster.set_isr(&[2]).unwrap();
    assert_eq!(cluster.reassign(None), Err(ResponseError::InvalidReplicaAssignment));
    cluster.set(topic_t(), "unclean.leader.election.enable", "true").unwrap();
    cluster.reassign(None).unwrap();
    assert_eq!((&cluster.p().replicas[..], cluster.p().leader), (&[0, 1][..], Some(0)));
}

#[test]
fn a_move_that_can_neither_finish_nor_be_cancelled_ends_with_a_target_of_live_brokers() {
    for target in [&[1][..], &[1, 3]] {
        let mut cluster = Cluster::with_partition(4, &[0]);
        cluster.kill(2);
        cluster.reassign(Some(&[1, 2])).unwrap();
        cluster.heal();
        cluster.kill(0);
        assert_eq!(cluster.reassign(None), Err(ResponseError::InvalidReplicaAssignment));
        cluster.reassign(Some(target)).unwrap();
        cluster.heal();
        assert_eq!(lists(&cluster), [target, &[], &[]]);
    }
}

#[test]
fn a_target_may_name_a_fenced_broker_but_no_unknown_repeated_or_cordoned_one() {
    let mut cluster = Cluster::with_partition(4, &[0, 1]);
    cluster.cordon(3);
    for target in [&[][..], &[0, 0], &[0, 9], &[0, -1], &[0, 3]] {
        assert_eq!(cluster.reassign(Some(target)), Err(ResponseError::InvalidReplicaAssignment));
    }
    cluster.kill(2);
    cluster.reassign(Some(&[0, 2])).unwrap();
}

#[test]
fn one_bad_move_does_not_fail_the_others() {
    let mut cluster = Cluster::with_partition(3, &[0, 1]);
    let wanted = |index, target: &[_]| Reassignment {
        topic: "t".into(),
        index,
        target: Some(target.into()),
    };
    let moves = vec![wanted(1, &[0, 1]), wanted(0, &[0]), wanted(0, &[1, 0])];
    let request = Request::Reassign { moves, allow_replication_factor_change: false };
    let Reply::Each(outcomes) = cluster.ask(request) else { panic!() };
    let codes: Vec<_> = outcomes.iter().map(|it| it.as_ref().err().map(ApiError::code)).collect();
    assert_eq!((codes, &cluster.p().replicas[..]), (vec![Some(3), Some(38), None], &[1, 0][..]));
}
