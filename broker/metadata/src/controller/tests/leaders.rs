use super::*;

#[test]
fn a_stopping_leader_leads_until_it_says_that_its_successor_has_everything() {
    let mut cluster = Cluster::with_partition(3, &[0, 1, 2]);
    cluster.stop(0);
    let Partition { leader, successor, leader_epoch, .. } = *cluster.p();
    assert_eq!((leader, successor, leader_epoch), (Some(0), Some(1), 0));
    assert!(cluster.state.has_leadership_to_hand_over(0));
    cluster.hand_over();
    assert_eq!((cluster.p().leader, &cluster.p().isr[..]), (Some(1), &[1, 2][..]));
    assert!(!cluster.state.has_leadership_to_hand_over(0));
}

#[test]
fn a_stopping_follower_leaves_the_isr_at_once_and_cannot_return() {
    let mut cluster = Cluster::with_partition(3, &[0, 1, 2]);
    cluster.stop(2);
    assert_eq!(cluster.p().isr, [0, 1]);
    assert_eq!(cluster.set_isr(&[0, 1, 2]), Err(ResponseError::IneligibleReplica));
}

#[test]
fn a_stopped_broker_stays_fenced_whatever_it_sends() {
    let mut cluster = Cluster::with_partition(2, &[1]);
    cluster.stop(1);
    assert!(!cluster.state.has_leadership_to_hand_over(1));
    cluster.ask_one(Request::Stopped { broker: 1, broker_epoch: cluster.epoch(1) }).unwrap();
    cluster.pass(100);
    assert_eq!(cluster.state.wait(P), Some(Wait::AnyOf(vec![1])));
}

#[test]
fn a_successor_that_dies_is_replaced() {
    let mut cluster = Cluster::with_partition(3, &[0, 1, 2]);
    cluster.stop(0);
    let held = cluster.leaders_request(P, PartitionChange::HandOver);
    cluster.kill(1);
    assert_eq!(cluster.p().successor, Some(2));
    assert_eq!(cluster.ask_one(held), Err(ResponseError::InvalidUpdateVersion));
}

#[test]
fn an_abandoned_handover_is_tried_again_a_little_later_with_another_successor() {
    let mut cluster = Cluster::with_partition(3, &[0, 1, 2]);
    cluster.stop(0);
    cluster.ask_one(cluster.leaders_request(P, PartitionChange::Abandon)).unwrap();
    cluster.pass(950);
    assert_eq!(cluster.p().successor, None);
    cluster.pass(50);
    assert_eq!(cluster.p().successor, Some(2));
}

#[test]
fn a_preferred_election_needs_the_first_replica_in_sync() {
    let mut cluster = Cluster::with_partition(3, &[0, 1, 2]);
    assert_eq!(cluster.elect(Election::Preferred), Err(ResponseError::ElectionNotNeeded));
    cluster.start(0);
    assert_eq!(cluster.elect(Election::Preferred), Err(ResponseError::PreferredLeaderNotAvailable));
    cluster.heal();
    cluster.elect(Election::Preferred).unwrap();
    cluster.hand_over();
    assert_eq!((cluster.p().leader, cluster.p().isr.len()), (Some(0), 3));
}

/// Who leads partition 4 of the five-broker table, one check after broker 4 is back in sync.
fn leader_after_the_check(setting: (&str, &str)) -> Option<BrokerId> {
    let mut cluster =
        Cluster::with(5, &[("leader.imbalance.check.interval.seconds", "2"), setting]);
    cluster.create(sized("t", 5, 3)).unwrap();
    let leader = |cluster: &Cluster| cluster.state.partition_named("t", 4).unwrap().1.leader;
    cluster.kill(4);
    cluster.start(4);
    cluster.heal();
    cluster.heal();
    assert_eq!(leader(&cluster), Some(0));
    cluster.pass(2000);
    cluster.heal();
    leader(&cluster)
}

#[test]
fn leadership_returns_at_the_next_check_if_it_is_enabled_and_the_imbalance_is_over_the_limit() {
    assert_eq!(leader_after_the_check(("auto.leader.rebalance.enable", "true")), Some(4));
    assert_eq!(leader_after_the_check(("auto.leader.rebalance.enable", "false")), Some(0));
    assert_eq!(leader_after_the_check(("leader.imbalance.per.broker.percentage", "100")), Some(0));
}
