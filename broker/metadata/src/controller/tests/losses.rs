use super::*;

fn listed(cluster: &Cluster) -> Option<&str> {
    cluster.state.overrides(ConfigOwner::Cluster).get("lost.records").map(String::as_str)
}

fn report(cluster: &mut Cluster, offset: i64) {
    let (broker_epoch, losses) = (cluster.epoch(0), vec![(P, offset)]);
    cluster.ask_one(Request::RecordsLost { broker: 0, broker_epoch, losses }).unwrap();
}

#[test]
fn an_unclean_election_is_listed_from_the_end_of_the_new_leaders_log() {
    let mut cluster = Cluster::with_partition(2, &[0, 1]);
    cluster.set_isr(&[0]).unwrap();
    cluster.set_log_ends(&[10, 4]);
    cluster.kill(0);
    assert_eq!(listed(&cluster), None);
    cluster.elect(Election::Unclean).unwrap();
    assert_eq!(listed(&cluster), Some("t-0:4"));
}

#[test]
fn a_loss_stays_listed_until_a_request_names_it() {
    let mut cluster = Cluster::with_partition(1, &[0]);
    report(&mut cluster, 7);
    cluster.fail_over();
    let resource = ConfigResource::Cluster;
    let resources = vec![AlterConfig { resource, replace: true, operations: Vec::new() }];
    cluster.ask_one(Request::AlterConfigs { resources, validate_only: false }).unwrap();
    assert_eq!(listed(&cluster), Some("t-0:7"));

    report(&mut cluster, 5);
    for (accepted, left) in [("t-0:7", Some("t-0:5")), ("t-0:5", None)] {
        let subtract = ConfigOperation::Subtract(accepted.into());
        cluster.alter(ConfigResource::Cluster, "lost.records", subtract).unwrap();
        assert_eq!(listed(&cluster), left);
    }
}

#[test]
fn a_crash_of_every_replica_is_a_loss_only_if_all_of_them_cached_their_writes() {
    let caching = |owner| (owner, "write.caching", "true");
    for (configs, expected) in [
        (vec![], None),
        (vec![caching(topic_t())], Some("t-0:9")),
        (vec![caching(topic_t()), (topic_t(), "flush.messages", "1")], None),
        (vec![caching(ConfigResource::Broker(1))], None),
        (vec![caching(ConfigResource::Cluster)], Some("t-0:9")),
    ] {
        let mut cluster = Cluster::with_partition(2, &[0, 1]);
        cluster.set(topic_t(), "min.insync.replicas", "2").unwrap();
        for (owner, name, value) in configs {
            cluster.set(owner, name, value).unwrap();
        }
        cluster.set_log_ends(&[7, 9]);
        cluster.start(0);
        cluster.heal();
        assert_eq!(listed(&cluster), None, "one replica kept running");
        (0..2).for_each(|id| cluster.kill(id));
        cluster.slow.extend([0, 1]);
        (0..2).for_each(|id| cluster.start(id));
        cluster.slow.clear();
        cluster.pass(1000);
        assert_eq!((cluster.p().leader, listed(&cluster)), (Some(1), expected));
    }
}

#[test]
fn a_replica_that_left_the_isr_leads_if_it_has_more_than_the_restored_ones_that_stayed() {
    for (outsiders_end, leader, expected) in [(200, 2, None), (100, 0, Some("t-0:100"))] {
        let mut cluster = Cluster::with_partition(3, &[0, 1, 2]);
        [2, 1, 0].into_iter().for_each(|id| cluster.kill(id));
        cluster.set_log_ends(&[100, 100, outsiders_end]);
        cluster.slow.extend([0, 1, 2]);
        for id in [2, 0, 1] {
            cluster.start(id);
        }
        (0..2).for_each(|id| cluster.controller.handle_restored(id));
        cluster.slow.clear();
        cluster.pass(1000);
        assert_eq!((cluster.p().leader, listed(&cluster)), (Some(leader), expected));
    }
}

#[test]
fn a_lone_replica_that_returns_with_the_mark_of_an_earlier_stop_is_a_loss() {
    let mut cluster = Cluster::with_partition(2, &[1]);
    let earlier = cluster.epoch(1);
    cluster.start(1);
    assert_eq!((cluster.p().leader, listed(&cluster)), (Some(1), None));
    let restored = Registration { clean_since: Some(earlier), ..cluster.process(1) };
    cluster.run(restored);
    assert_eq!((cluster.p().leader, listed(&cluster)), (Some(1), Some("t-0:0")));
}
