use super::*;

/// Three initial voters, of which broker 2 runs the release before.
fn mixed() -> Cluster {
    let mut cluster = Cluster::bootstrapped(3, &[]);
    (0..2).for_each(|id| cluster.start(id));
    let behind = Registration { format_level: 1, ..cluster.process(2) };
    cluster.run(behind);
    cluster
}

fn finalize(cluster: &mut Cluster, level: FormatLevel, validate_only: bool) -> Outcome {
    cluster.ask_one(Request::Finalize { level, validate_only })
}

#[test]
fn a_new_cluster_is_at_the_newest_level_once_it_takes_topics() {
    let mut cluster = Cluster::bootstrapped(3, &[]);
    (0..2).for_each(|id| cluster.start(id));
    assert_eq!(finalize(&mut cluster, 2, false), Err(ResponseError::BrokerNotAvailable));
    cluster.fail_over();
    cluster.ask_one(Request::Unregister(2)).unwrap();
    assert_eq!(cluster.state.format_level(), NEWEST_FORMAT_LEVEL);
    assert_eq!(Cluster::new(3).state.format_level(), NEWEST_FORMAT_LEVEL);
}

#[test]
fn the_level_rises_only_when_asked_and_when_no_broker_is_behind_and_never_falls() {
    let mut cluster = mixed();
    cluster.kill(2);
    assert_eq!(finalize(&mut cluster, 2, false), Err(ResponseError::InvalidUpdateVersion));
    cluster.start_clean(2);
    cluster.fail_over();
    finalize(&mut cluster, 2, true).unwrap();
    assert_eq!(cluster.state.format_level(), 1);

    finalize(&mut cluster, 2, false).unwrap();
    let finalized = cluster.state.clone();
    finalize(&mut cluster, 2, false).unwrap();
    for level in [0, 1, 3] {
        assert_eq!(finalize(&mut cluster, level, false), Err(ResponseError::InvalidUpdateVersion));
    }
    assert_eq!((finalized.format_level(), &cluster.state), (2, &finalized));
}

#[test]
fn no_config_that_the_release_before_lacks_is_stored_until_finalization() {
    let mut cluster = mixed();
    cluster.create(topic("t")).unwrap();
    let before = cluster.state.clone();
    for setting in config::SETTINGS.iter().filter(|setting| setting.since > 1) {
        let value = setting.default.unwrap_or_default();
        let mut outcomes = Vec::new();
        if let Some(name) = setting.topic_name.filter(|_| !setting.was_kept_on_topics) {
            outcomes.push(cluster.set(topic_t(), name, value));
            let configs = vec![(name.into(), Some(value.into()))];
            outcomes.push(cluster.create(NewTopic { configs, ..topic("u") }));
        }
        for owner in [ConfigResource::Cluster, ConfigResource::Broker(0)] {
            outcomes.extend(setting.broker_name.map(|name| cluster.set(owner, name, value)));
        }
        assert!(outcomes.iter().all(|it| *it == Err(ResponseError::InvalidConfig)), "{setting:?}");
    }
    assert_eq!(
        cluster.set(topic_t(), "remote.storage.enable", "true"),
        Err(ResponseError::InvalidConfig)
    );
    assert_eq!(
        cluster.set(ConfigResource::Group("g".into()), "consumer.session.timeout.ms", "50000"),
        Err(ResponseError::InvalidConfig)
    );
    assert_eq!(cluster.state, before);
    assert_eq!(cluster.set(topic_t(), "local.retention.ms", "1"), Ok(()));
}

#[test]
fn an_unclean_election_before_finalization_is_logged_but_not_listed() {
    let mut cluster = mixed();
    cluster.create(NewTopic { assignments: vec![(0, vec![1])], ..topic("t") }).unwrap();
    cluster.kill(1);
    cluster.start_wiped(1);
    cluster.elect(Election::Unclean).unwrap();
    assert!(cluster.notices.iter().any(Notice::is_loss));
    assert!(cluster.state.overrides(ConfigOwner::Cluster).is_empty());
}
