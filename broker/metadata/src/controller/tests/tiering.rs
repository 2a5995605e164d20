use super::*;

const CATALOG: TopicId = Uuid::from_u128(99);

#[test]
fn a_topic_counts_on_a_store_only_where_there_is_one_and_nobody_else_owns_the_catalog() {
    let mut cluster = Cluster::with_partition(3, &[0, 1]);
    let enable = |cluster: &mut Cluster| cluster.set(topic_t(), "remote.storage.enable", "true");
    assert_eq!(enable(&mut cluster), Err(ResponseError::InvalidConfig));
    assert!(cluster.create(NewTopic { id: CATALOG, ..topic(REMOTE_SEGMENTS_TOPIC) }).is_err());
    assert!(!cluster.state.is_tiered());

    cluster.ask_one(Request::StartTiering(CATALOG)).unwrap();
    cluster.ask_one(Request::StartTiering(Uuid::from_u128(100))).unwrap();
    assert_eq!(cluster.state.topic_named(REMOTE_SEGMENTS_TOPIC).unwrap().id, CATALOG);
    assert_eq!(enable(&mut cluster), Ok(()));
}

#[test]
fn a_restore_keeps_ids_fits_fewer_brokers_and_lets_no_namesake_in_first() {
    let mut source = Cluster::with_partition(3, &[0, 1, 2]);
    source.set(ConfigResource::Group("g".into()), "consumer.session.timeout.ms", "50000").unwrap();
    let saved = source.state.topic(P.topic).unwrap().saved(7);

    let mut cluster = Cluster::bootstrapped(2, &[]);
    cluster.fixed.restore_from = Some("source".into());
    cluster.fail_over();
    (0..2).for_each(|id| cluster.start(id));
    assert!(cluster.create(NewTopic { id: Uuid::from_u128(2), ..topic("t") }).is_err());
    for _ in 0..2 {
        cluster.ask_one(Request::Restore(RestoreStep::Topics(vec![saved.clone()]))).unwrap();
        cluster.fail_over();
    }
    assert_eq!((cluster.p().replicas.len(), cluster.p().leader_epoch), (2, 8));
    let settings = RestoreStep::Settings(source.state.saved_settings());
    cluster.ask_one(Request::Restore(settings)).unwrap();
    let reread = ClusterState::decode(&cluster.state.encode()).unwrap();
    assert_eq!(reread.group_config("g").session_timeout_ms, Some(50_000));

    cluster.ask_one(Request::Restore(RestoreStep::End)).unwrap();
    assert!(cluster.ask_one(Request::Restore(RestoreStep::Topics(vec![saved]))).is_err());
    assert_eq!(cluster.create(NewTopic { id: Uuid::from_u128(2), ..topic("u") }), Ok(()));
}
