use super::*;

#[test]
fn no_topic_is_created_until_every_initial_voter_is_up() {
    let mut cluster = Cluster::bootstrapped(3, &[]);
    cluster.start(0);
    cluster.start(1);
    assert_eq!(cluster.create(topic("t")), Err(ResponseError::BrokerNotAvailable));
    assert!(cluster.state.check_formed().unwrap_err().message.contains("[2]"));
    cluster.start(2);
    cluster.create(topic("t")).unwrap();
    assert_eq!(cluster.p().replicas, [0, 1, 2]);
}

#[test]
fn a_second_broker_with_the_same_id_is_refused() {
    let mut cluster = Cluster::with_partition(3, &[1, 0, 2]);
    let before = cluster.state.clone();
    let twin = Registration { disk: Uuid::max(), ..cluster.process(1) };
    let request_id = cluster.send(Request::Register(twin));
    cluster.pass(4100);
    let Some(Reply::Refused(refusal)) = cluster.replies.remove(&request_id) else { panic!() };
    assert_eq!(refusal.error, ResponseError::DuplicateBrokerRegistration);
    assert!(refusal.message.contains("id 1 is running at broker-1:9092"), "{refusal}");
    assert_eq!(cluster.state, before);
}

#[test]
fn a_replacement_is_admitted_as_soon_as_the_old_process_is_found_dead() {
    let mut cluster = Cluster::new(3);
    cluster.running.remove(&1);
    let replacement = Registration { disk: Uuid::max(), ..cluster.process(1) };
    let request_id = cluster.send(Request::Register(replacement));
    cluster.pass(2900);
    assert!(!cluster.replies.contains_key(&request_id));
    cluster.pass(200);
    assert_eq!(cluster.replies[&request_id], Reply::Registered(cluster.epoch(1)));
}

#[test]
fn a_retried_registration_gets_the_same_epoch_and_changes_nothing() {
    let mut cluster = Cluster::with_partition(1, &[0]);
    let before = cluster.state.clone();
    let again = before.broker(0).unwrap().registration.clone();
    assert_eq!(cluster.ask(Request::Register(again)), Reply::Registered(cluster.epoch(0)));
    assert_eq!(cluster.state, before);
}

#[test]
fn a_broker_that_cannot_read_the_clusters_format_is_refused() {
    let mut cluster = Cluster::new(1);
    let old = Registration { format_level: 1, ..cluster.process(1) };
    assert_eq!(cluster.ask_one(Request::Register(old)), Err(ResponseError::UnsupportedVersion));
}

#[test]
fn silence_fences_a_broker_after_three_seconds_and_a_heartbeat_brings_it_back() {
    let mut cluster = Cluster::with_partition(3, &[0, 1, 2]);
    cluster.running.remove(&2);
    cluster.pass(3000);
    assert!(cluster.state.is_active(2));
    cluster.pass(50);
    assert!(!cluster.state.is_active(2));
    assert_eq!(cluster.p().isr, [0, 1]);
    cluster.heartbeat(2).unwrap();
    assert!(cluster.state.is_active(2));
}

#[test]
fn a_dead_brokers_last_heartbeat_does_not_bring_it_back() {
    let mut cluster = Cluster::new(3);
    let (broker_epoch, applied_version) = (cluster.epoch(2), cluster.state.version());
    cluster.kill(2);
    cluster.ask(Request::Heartbeat { broker: 2, broker_epoch, applied_version });
    assert!(!cluster.state.is_active(2));
}

#[test]
fn a_refused_connection_to_the_old_process_does_not_fence_the_new() {
    let mut cluster = Cluster::new(3);
    let old_epoch = cluster.epoch(2);
    cluster.start(2);
    cluster.controller.handle_refused(2, old_epoch, cluster.now);
    cluster.pump();
    assert!(cluster.state.is_active(2));
}

#[test]
fn a_broker_that_sends_heartbeats_but_applies_no_metadata_is_fenced() {
    let mut cluster = Cluster::new(3);
    let (broker_epoch, applied_version) = (cluster.epoch(2), cluster.state.version());
    cluster.running.remove(&2);
    cluster.create(topic("t")).unwrap();
    for second in 0..20 {
        cluster.ask(Request::Heartbeat { broker: 2, broker_epoch, applied_version });
        cluster.pass(1000);
        assert!(second > 10 || cluster.state.is_active(2));
    }
    assert!(!cluster.state.is_active(2));
}

#[test]
fn a_new_or_resumed_controller_probes_every_broker_and_blames_none_for_its_own_absence() {
    let mut cluster = Cluster::new(3);
    cluster.fail_over();
    assert_eq!(cluster.probes, [1, 2]);
    cluster.now += Duration::from_secs(60);
    cluster.controller.handle_tick(cluster.now);
    cluster.pump();
    assert_eq!(cluster.probes, [1, 2, 1, 2]);
    assert!(cluster.state.brokers().all(BrokerInfo::is_active));
}

#[test]
fn an_idle_cluster_writes_nothing() {
    let mut cluster = Cluster::with_partition(3, &[0, 1, 2]);
    let version = cluster.state.version();
    cluster.fail_over();
    cluster.pass(10_000);
    assert_eq!(cluster.state.version(), version);
}

#[test]
fn nothing_is_answered_before_it_is_committed_and_what_comes_meanwhile_shares_one_entry() {
    let Cluster { mut controller, now, state, .. } = Cluster::new(1);
    let allocate = Request::AllocateProducerIds { broker: 0, broker_epoch: 1 };
    controller.handle_request(1, allocate.clone(), now);
    assert!(matches!(controller.poll(), Some(Output::Propose(_))));
    controller.handle_request(2, allocate.clone(), now);
    controller.handle_request(3, allocate, now);
    assert_eq!(controller.poll(), None);
    controller.handle_committed(now);
    let (reply, version) = (Reply::ProducerIds(0..1000), state.version() + 1);
    assert_eq!(controller.poll(), Some(Output::Reply { request_id: 1, reply, version }));
    let records = vec![MetadataRecord::NextProducerId(2000), MetadataRecord::NextProducerId(3000)];
    assert_eq!(controller.poll(), Some(Output::Propose(Entry { base_version: version, records })));
}

#[test]
fn producer_ids_are_never_given_out_twice_across_a_failover() {
    let mut cluster = Cluster::new(1);
    let allocate = Request::AllocateProducerIds { broker: 0, broker_epoch: cluster.epoch(0) };
    assert_eq!(cluster.ask(allocate.clone()), Reply::ProducerIds(0..1000));
    cluster.fail_over();
    assert_eq!(cluster.ask(allocate), Reply::ProducerIds(1000..2000));
}

#[test]
fn an_unregistered_broker_is_told_so_and_its_id_is_free_and_uncordoned() {
    let mut cluster = Cluster::new(2);
    let broker_epoch = cluster.epoch(1);
    cluster.cordon(1);
    cluster.ask_one(Request::Unregister(1)).unwrap();
    let heartbeat = Request::Heartbeat { broker: 1, broker_epoch, applied_version: 0 };
    assert_eq!(cluster.ask_one(heartbeat), Err(ResponseError::BrokerIdNotRegistered));
    assert_eq!(cluster.ask_one(Request::Unregister(1)), Err(ResponseError::BrokerIdNotRegistered));
    assert_eq!(cluster.ask_one(Request::Unregister(0)), Err(ResponseError::InvalidRequest));
    cluster.start(1);
    assert!(cluster.epoch(1) > broker_epoch && !cluster.state.is_cordoned(1));
}

#[test]
fn a_wiped_voter_regains_its_vote_before_it_can_join_an_isr() {
    let mut cluster = Cluster::with_partition(3, &[0, 1, 2]);
    let voters = cluster.controller.wanted_voters();
    cluster.controller.handle_voters(voters.clone());
    cluster.kill(2);
    cluster.start_wiped(2);
    assert_eq!(cluster.set_isr(&[0, 1, 2]), Err(ResponseError::IneligibleReplica));
    let wanted = cluster.controller.wanted_voters();
    assert_eq!((wanted.len(), wanted.difference(&voters).count()), (3, 1));
    cluster.controller.handle_voters(wanted);
    cluster.pass(50);
    cluster.set_isr(&[0, 1, 2]).unwrap();
}

#[test]
fn initial_voters_keep_their_votes_while_they_register() {
    let mut cluster = Cluster::bootstrapped(3, &[]);
    let voter = |broker| Voter { broker, disk: Uuid::from_u128(broker as u128) };
    let initial_voters: BTreeSet<_> = (0..3).map(voter).collect();
    cluster.controller.handle_voters(initial_voters.clone());
    cluster.start(0);
    assert_eq!(cluster.controller.wanted_voters(), initial_voters);
}
