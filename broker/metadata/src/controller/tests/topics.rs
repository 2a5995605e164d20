use super::*;

#[test]
fn five_partitions_on_five_empty_brokers_go_round_and_later_topics_start_at_the_least_preferred() {
    let mut cluster = Cluster::new(5);
    cluster.create(sized("t", 5, 3)).unwrap();
    assert_eq!(cluster.placement("t"), [[0, 1, 2], [1, 2, 3], [2, 3, 4], [3, 4, 0], [4, 0, 1]]);
    for (name, first) in [("a", 0), ("b", 1), ("c", 2)] {
        cluster.create(topic(name)).unwrap();
        assert_eq!(cluster.placement(name)[0][0], first);
    }
}

#[test]
fn unless_set_there_are_three_replicas_or_as_many_as_brokers_and_two_must_be_in_sync_of_three() {
    for (brokers, replicas, min_isr) in [(1, 1, 1), (2, 2, 1), (3, 3, 2), (5, 3, 2)] {
        let mut cluster = Cluster::new(brokers);
        cluster.create(topic("t")).unwrap();
        assert_eq!((cluster.p().replicas.len(), cluster.p().min_isr), (replicas, min_isr));
    }
    let mut cluster =
        Cluster::with(3, &[("num.partitions", "2"), ("default.replication.factor", "1")]);
    cluster.create(topic("t")).unwrap();
    assert_eq!(cluster.placement("t"), [[0], [1]]);
}

#[test]
fn a_broker_that_is_down_gets_replicas_only_when_too_few_are_up_and_a_cordoned_one_never() {
    let mut cluster = Cluster::new(4);
    cluster.kill(0);
    cluster.cordon(1);
    cluster.create(sized("t", 1, 3)).unwrap();
    assert_eq!((&cluster.p().replicas[..], &cluster.p().isr[..]), (&[2, 3, 0][..], &[2, 3][..]));
    cluster.create(sized("u", 2, 2)).unwrap();
    assert_eq!(cluster.placement("u"), [[3, 2], [2, 3]]);
    assert_eq!(cluster.create(sized("v", 1, 4)), Err(ResponseError::InvalidReplicationFactor));
}

#[test]
fn a_bad_topic_gets_kafkas_error_and_leaves_no_trace() {
    use ResponseError::*;
    let mut cluster = Cluster::with(2, &[("max.partitions", "10")]);
    cluster.create(topic("a.b")).unwrap();
    let placed = |lists: &[(i32, &[BrokerId])]| NewTopic {
        assignments: lists.iter().map(|&(index, replicas)| (index, replicas.into())).collect(),
        ..topic("t")
    };
    let configured = |name: &str, value: Option<&str>| NewTopic {
        configs: vec![(name.into(), value.map(Into::into))],
        ..topic("t")
    };
    let before = cluster.state.clone();
    for (bad, error) in [
        (topic(""), InvalidTopicException),
        (topic(".."), InvalidTopicException),
        (topic("a/b"), InvalidTopicException),
        (topic(&"x".repeat(250)), InvalidTopicException),
        (topic("a_b"), InvalidTopicException),
        (topic("a.b"), TopicAlreadyExists),
        (sized("t", 0, 1), InvalidPartitions),
        (sized("t", 1, 0), InvalidReplicationFactor),
        (sized("t", 1, 3), InvalidReplicationFactor),
        (sized("t", 10, 1), PolicyViolation),
        (sized("t", i32::MAX, 1), PolicyViolation),
        (placed(&[(1, &[0])]), InvalidReplicaAssignment),
        (placed(&[(0, &[0]), (0, &[1])]), InvalidReplicaAssignment),
        (placed(&[(0, &[0]), (1, &[0, 1])]), InvalidReplicaAssignment),
        (NewTopic { partitions: Some(1), ..placed(&[(0, &[0])]) }, InvalidRequest),
        (configured("retention.ms", Some("soon")), InvalidConfig),
        (configured("retention.ms", None), InvalidConfig),
        (configured("retension.ms", Some("1")), InvalidConfig),
    ] {
        assert_eq!(cluster.create(bad.clone()), Err(error), "{bad:?}");
    }
    let topics = vec![topic("fine")];
    cluster.ask_one(Request::CreateTopics { topics, validate_only: true }).unwrap();
    assert_eq!(cluster.state, before);
}

#[test]
fn a_retried_creation_succeeds_again() {
    let mut cluster = Cluster::new(1);
    let topics = vec![NewTopic { id: P.topic, ..sized("t", 2, 1) }];
    let request = Request::CreateTopics { topics, validate_only: false };
    let created = Reply::Created(vec![Ok(CreatedTopic { partitions: 2, replication_factor: 1 })]);
    assert_eq!([cluster.ask(request.clone()), cluster.ask(request)], [created.clone(), created]);
}

#[test]
fn added_partitions_go_on_round_the_brokers() {
    let mut cluster = Cluster::new(3);
    cluster.create(sized("t", 1, 2)).unwrap();
    let mut grow = |count, assignments, validate_only| {
        let topics = vec![NewPartitions { topic: "t".into(), count, assignments }];
        cluster.ask_one(Request::CreatePartitions { topics, validate_only })
    };
    assert_eq!(grow(1, None, false), Err(ResponseError::InvalidPartitions));
    assert_eq!(grow(2, Some(vec![vec![0]]), false), Err(ResponseError::InvalidReplicaAssignment));
    assert_eq!(
        grow(3, Some(vec![vec![0, 1]]), false),
        Err(ResponseError::InvalidReplicaAssignment)
    );
    grow(9, None, true).unwrap();
    grow(3, None, false).unwrap();
    assert_eq!(cluster.placement("t"), [[0, 1], [1, 2], [2, 0]]);
}

#[test]
fn a_topic_can_be_deleted_in_the_middle_of_a_move_and_an_election() {
    let mut cluster = Cluster::with_partition(3, &[0, 1]);
    cluster.reassign(Some(&[1, 2])).unwrap();
    cluster.slow.insert(1);
    cluster.kill(0);
    cluster.ask_one(Request::DeleteTopics(vec![P.topic])).unwrap();
    cluster.pass(1000);
    assert_eq!(cluster.queries.len(), 1);
    assert_eq!(cluster.state.moving().chain(cluster.state.leaderless()).count(), 0);
    assert_eq!(
        cluster.ask_one(Request::DeleteTopics(vec![P.topic])),
        Err(ResponseError::UnknownTopicId)
    );
}

#[test]
fn no_topic_is_deleted_where_that_is_disabled() {
    let mut cluster = Cluster::with(1, &[("delete.topic.enable", "false")]);
    cluster.create(topic("t")).unwrap();
    let outcome = cluster.ask_one(Request::DeleteTopics(vec![P.topic]));
    assert_eq!(outcome, Err(ResponseError::TopicDeletionDisabled));
}

#[test]
fn internal_topics_grow_to_three_replicas_as_brokers_join_and_shrink_with_the_cluster() {
    let mut cluster = Cluster::with(1, &[("offsets.topic.num.partitions", "4")]);
    cluster.create(topic(CONSUMER_OFFSETS_TOPIC)).unwrap();
    assert!(cluster.state.topic_config(P.topic, 0, &cluster.fixed).compact);
    let sizes = |cluster: &mut Cluster| {
        (0..4).for_each(|_| cluster.heal());
        Vec::from_iter(cluster.placement(CONSUMER_OFFSETS_TOPIC).iter().map(Vec::len))
    };
    for joining in [1, 2] {
        cluster.start(joining);
        cluster.pass(50);
    }
    assert_eq!(sizes(&mut cluster), [3; 4]);
    for (leaving, left) in [(0, 2), (2, 1)] {
        cluster.cordon(leaving);
        assert_eq!(sizes(&mut cluster), [left; 4]);
        assert_eq!(cluster.state.partitions_on(leaving).count(), 0);
    }
}

#[test]
fn internal_topics_replace_the_replicas_of_an_unregistered_broker() {
    let mut cluster = Cluster::with(4, &[("offsets.topic.num.partitions", "1")]);
    cluster.create(topic(CONSUMER_OFFSETS_TOPIC)).unwrap();
    cluster.kill(1);
    cluster.ask_one(Request::Unregister(1)).unwrap();
    (0..2).for_each(|_| cluster.heal());
    assert_eq!(cluster.placement(CONSUMER_OFFSETS_TOPIC), [[0, 2, 3]]);
}

#[test]
fn an_internal_topic_stops_growing_onto_a_broker_that_died_and_was_cordoned() {
    let mut cluster = Cluster::new(1);
    cluster.create(topic(CONSUMER_OFFSETS_TOPIC)).unwrap();
    cluster.start(1);
    cluster.pass(50);
    assert_eq!(cluster.p().adding, [1]);
    cluster.kill(1);
    cluster.cordon(1);
    cluster.pass(100);
    assert_eq!(cluster.state.partitions_on(1).count(), 0);
}
