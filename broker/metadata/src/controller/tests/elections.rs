use super::*;

fn three_replicas() -> Cluster {
    Cluster::with_partition(4, &[0, 1, 2])
}

#[test]
fn when_the_leader_dies_the_in_sync_replica_with_the_longest_log_leads() {
    let mut cluster = three_replicas();
    cluster.set_log_ends(&[100, 95, 100]);
    cluster.kill(0);
    assert_eq!((cluster.p().leader, &cluster.p().isr[..]), (Some(2), &[1, 2][..]));
}

#[test]
fn ties_go_by_replica_order() {
    let mut cluster = Cluster::with_partition(3, &[0, 2, 1]);
    cluster.set_isr(&[0, 1, 2]).unwrap();
    cluster.set_log_ends(&[100, 100, 100]);
    cluster.kill(0);
    assert_eq!(cluster.p().leader, Some(2));
}

#[test]
fn a_later_epoch_beats_a_longer_log() {
    let mut cluster = three_replicas();
    cluster.set_log_ends(&[0, 100]);
    cluster.logs.insert(2, LogReport { last_epoch: 1, log_end: 90 });
    cluster.kill(0);
    assert_eq!(cluster.p().leader, Some(2));
}

#[test]
fn a_replica_that_is_out_of_sync_is_not_elected_however_long_its_log() {
    let mut cluster = three_replicas();
    cluster.set_isr(&[0, 1]).unwrap();
    cluster.set_log_ends(&[0, 10, 999]);
    cluster.kill(0);
    assert_eq!(cluster.p().leader, Some(1));
}

#[test]
fn an_election_goes_on_without_a_candidate_that_does_not_answer() {
    let mut cluster = three_replicas();
    cluster.slow.insert(1);
    cluster.kill(0);
    assert_eq!(cluster.state.wait(P), Some(Wait::Election(vec![1, 2])));
    cluster.pass(500);
    assert_eq!(cluster.p().leader, Some(2));
}

#[test]
fn a_slow_commit_takes_none_of_the_time_that_candidates_have_to_answer() {
    let mut cluster = three_replicas();
    cluster.running.remove(&0);
    cluster.slow.insert(1);
    cluster.controller.handle_refused(0, cluster.epoch(0), cluster.now);
    let Some(Output::Propose(entry)) = cluster.controller.poll() else { panic!() };
    cluster.now += Duration::from_millis(450);
    cluster.state.apply(&entry).unwrap();
    cluster.controller.handle_committed(cluster.now);
    cluster.pass(450);
    assert_eq!(cluster.p().leader, None);
}

#[test]
fn a_new_controller_finishes_the_election_that_the_old_one_began() {
    let mut cluster = three_replicas();
    cluster.slow.extend([1, 2]);
    cluster.kill(0);
    cluster.slow.clear();
    cluster.fail_over();
    assert_eq!(cluster.p().leader, Some(1));
}

#[test]
fn a_report_from_before_the_election_or_from_another_process_does_not_count() {
    let mut cluster = Cluster::with_partition(2, &[0, 1]);
    cluster.start_clean(1);
    cluster.set_isr(&[0, 1]).unwrap();
    cluster.slow.insert(1);
    cluster.kill(0);
    let (epoch, version) = (cluster.epoch(1), cluster.state.version());
    for (broker_epoch, at_least_version, leader) in
        [(epoch - 1, version, None), (epoch, version - 1, None), (epoch, version, Some(1))]
    {
        let reports = vec![(P, LogReport { last_epoch: 0, log_end: 1 })];
        let answer = LogAnswer { broker_epoch, at_least_version, reports };
        cluster.controller.handle_log_answer(1, answer, cluster.now);
        cluster.pump();
        assert_eq!(cluster.p().leader, leader);
    }
}

#[test]
fn one_failover_of_ten_thousand_partitions_is_one_query_a_broker_and_two_entries() {
    let mut cluster = Cluster::new(3);
    let assignments = (0..10_000).map(|index| (index, vec![0, 1, 2])).collect();
    cluster.create(NewTopic { assignments, ..topic("t") }).unwrap();
    let version = cluster.state.version();
    cluster.kill(0);
    assert_eq!(cluster.state.leaderless().count(), 0);
    assert_eq!(Vec::from_iter(cluster.queries.iter().map(|(broker, _)| *broker)), [1, 2]);
    assert_eq!(cluster.state.version(), version + 2);
}

#[test]
fn with_no_isr_left_a_replica_known_to_hold_every_committed_record_leads() {
    let mut cluster = three_replicas();
    for broker in [2, 1, 0] {
        cluster.kill(broker);
    }
    cluster.start_clean(2);
    let wait = cluster.state.wait(P).unwrap();
    assert_eq!(
        wait.to_string(),
        "waits for broker 0 or broker 1, which holds every committed record"
    );
    cluster.start_clean(1);
    assert_eq!((cluster.p().leader, &cluster.p().eligible[..]), (Some(1), &[0][..]));
    cluster.set_isr(&[1, 2]).unwrap();
    assert!(cluster.p().eligible.is_empty());
}

#[test]
fn the_last_leader_does_not_lead_again_after_an_unclean_stop_while_an_intact_replica_exists() {
    let mut cluster = three_replicas();
    cluster.set_isr(&[0]).unwrap();
    cluster.set_log_ends(&[5, 10, 10]);
    cluster.start(0);
    assert_eq!(cluster.p().leader, Some(1));
}

#[test]
fn after_kill_9_of_every_broker_the_most_complete_log_leads_once_each_is_back() {
    let mut cluster = three_replicas();
    cluster.set_log_ends(&[90, 95, 100]);
    cluster.running.clear();
    cluster.fail_over();
    cluster.start(0);
    cluster.start(1);
    cluster.pass(5000);
    assert_eq!(cluster.state.wait(P), Some(Wait::AnyOf(vec![2])));
    cluster.kill(1);
    cluster.start(2);
    let wait = Wait::AllOf(vec![1]);
    assert_eq!(
        cluster.notices.last(),
        Some(&Notice::Waiting { partitions: 1, example: "t-0".into(), wait })
    );
    cluster.slow.insert(2);
    cluster.start(1);
    cluster.pass(5000);
    assert_eq!(cluster.p().leader, None, "the best of some is not the best of all");
    cluster.slow.clear();
    cluster.pass(500);
    assert_eq!((cluster.p().leader, &cluster.p().isr[..]), (Some(2), &[2][..]));
}

#[test]
fn a_lone_broker_comes_back_from_kill_9_and_leads_in_a_new_epoch() {
    let mut cluster = Cluster::with_partition(1, &[0]);
    cluster.start(0);
    assert_eq!((cluster.p().leader, cluster.p().leader_epoch), (Some(0), 2));
}

#[test]
fn a_wiped_broker_is_never_elected_but_by_an_unclean_election() {
    let mut cluster = Cluster::with_partition(1, &[0]);
    cluster.kill(0);
    cluster.start_wiped(0);
    cluster.pass(5000);
    assert_eq!(cluster.state.wait(P), Some(Wait::UncleanElection));
    cluster.elect(Election::Unclean).unwrap();
    assert_eq!(cluster.p().leader, Some(0));
}

fn only_stale_replicas_are_up() -> Cluster {
    let mut cluster = Cluster::with_partition(4, &[0, 1, 2, 3]);
    cluster.set_isr(&[0, 1]).unwrap();
    cluster.set_log_ends(&[100, 100, 40, 60]);
    cluster.kill(1);
    cluster.kill(0);
    assert_eq!(cluster.p().leader, None);
    cluster
}

#[test]
fn an_unclean_election_takes_the_longest_live_log_and_says_what_was_lost() {
    let asked = |cluster: &mut Cluster| cluster.elect(Election::Unclean);
    let allowed =
        |cluster: &mut Cluster| cluster.set(topic_t(), "unclean.leader.election.enable", "true");
    for trigger in [asked, allowed] {
        let mut cluster = only_stale_replicas_are_up();
        trigger(&mut cluster).unwrap();
        let Partition { leader, isr, eligible, .. } = cluster.p().clone();
        assert_eq!((leader, isr, eligible), (Some(3), vec![3], vec![]));
        assert_eq!(
            cluster.notices.last().unwrap().to_string(),
            "unclean election: broker 3 leads t-0, and any records from offset 60 on that \
             brokers [0, 1] held are lost"
        );
    }
}

#[test]
fn an_unclean_election_needs_a_leaderless_partition_and_a_live_replica() {
    let mut cluster = Cluster::with_partition(2, &[1]);
    assert_eq!(cluster.elect(Election::Unclean), Err(ResponseError::ElectionNotNeeded));
    cluster.kill(1);
    assert_eq!(cluster.elect(Election::Unclean), Err(ResponseError::EligibleLeadersNotAvailable));
}

#[test]
fn a_damaged_leader_steps_down_and_must_catch_up_again() {
    let mut cluster = three_replicas();
    let (broker_epoch, partitions) = (cluster.epoch(0), vec![P]);
    cluster.ask_one(Request::ReplicasDamaged { broker: 0, broker_epoch, partitions }).unwrap();
    assert_eq!((cluster.p().leader, &cluster.p().isr[..]), (Some(1), &[1, 2][..]));
}

#[test]
fn a_deposed_leader_cannot_change_the_isr() {
    let mut cluster = three_replicas();
    let held = cluster.isr_request(P, &[0]);
    cluster.kill(0);
    assert_eq!(cluster.ask_one(held), Err(ResponseError::FencedLeaderEpoch));
}

#[test]
fn a_held_request_cannot_add_a_replica_that_has_since_lost_its_disk() {
    let mut cluster = three_replicas();
    cluster.kill(2);
    cluster.start_clean(2);
    let held = cluster.isr_request(P, &[0, 1, 2]);
    cluster.kill(2);
    cluster.start_wiped(2);
    assert_eq!(cluster.ask_one(held), Err(ResponseError::IneligibleReplica));
}

#[test]
fn a_copy_of_a_refused_isr_change_cannot_land_later() {
    let mut cluster = three_replicas();
    cluster.kill(2);
    let request = cluster.isr_request(P, &[0, 1, 2]);
    assert_eq!(cluster.ask_one(request.clone()), Err(ResponseError::IneligibleReplica));
    cluster.heartbeat(2).unwrap();
    assert_eq!(cluster.ask_one(request), Err(ResponseError::InvalidUpdateVersion));
}

#[test]
fn an_isr_is_the_leader_and_some_of_its_followers() {
    let mut cluster = three_replicas();
    for isr in [&[1, 2][..], &[0, 3], &[0, 1, 1]] {
        assert_eq!(cluster.set_isr(isr), Err(ResponseError::InvalidRequest));
    }
}
