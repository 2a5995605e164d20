//! Creating and adjusting topics.

use super::*;

fn orders(partitions: usize, factor: usize) -> Topic {
    Topic { partitions: Some(partitions), replication_factor: Some(factor), ..topic("orders") }
}

#[test]
fn a_topic_is_created_grown_configured_and_given_its_factor() {
    let mut world = World::new(4);
    let config = |value: &str| [("retention.ms".to_owned(), value.to_owned())].into();
    world.edit("p").topics = vec![Topic { config: config("1000"), ..orders(2, 2) }];
    world.place(1, &[3, 0, 1]);
    world.pass();
    world.assert_state("p", State::Progressing(Reason::UpdatingTopics), &["orders"]);
    assert_eq!(world.report("p").partitions.total(), 2);
    world.run_until_ready();
    assert_eq!((world.replicas(0).len(), world.replicas(1)), (2, &[3, 0, 1][..]));

    world.edit("p").topics = vec![Topic { config: config("2000"), ..orders(4, 1) }];
    world.run_until_ready();
    assert_eq!([0, 1, 2, 3].map(|index| world.replicas(index).len()), [1, 3, 1, 1]);
    assert_eq!(world.kafka.configs["orders"], config("2000"));
}

#[test]
fn a_topic_is_born_on_its_brokers_where_the_plan_says_which() {
    let mut world = World::new(5);
    let confined = Topic { only_brokers: [3, 4].into(), partitions: Some(4), ..topic("confined") };
    world.edit("p").topics = vec![orders(1, 2), confined];
    world.place(0, &[4, 2]);
    world.run_until_ready();
    assert_eq!((world.steps.len(), world.kafka.snapshot.replicas_on(3)), (2, 4));
}

#[test]
fn only_brokers_moves_what_lies_outside_them_and_nothing_else() {
    let mut world = World::with_orders(4, &[[0, 1], [2, 3], [1, 2]]);
    world.edit("p").topics = vec![Topic { only_brokers: [1, 2, 3].into(), ..topic("orders") }];
    world.run_until_ready();
    assert_eq!((world.kafka.snapshot.replicas_on(0), world.kafka.replicas_added), (0, 1));
}

#[test]
fn a_factor_lowered_again_mid_move_takes_back_the_new_replica() {
    let mut world = World::with_orders(4, &[[0, 1]]);
    world.edit("p").topics = vec![orders(1, 3)];
    world.run_for(3);
    world.edit("p").topics = vec![orders(1, 2)];
    world.run_until_ready();
    assert_eq!(world.replicas(0), [0, 1]);
}

#[test]
fn what_cannot_be_had_is_named_with_its_remedy() {
    let setting =
        |name: &str| Topic { config: [(name.into(), "1".into())].into(), ..topic("orders") };
    for (spec, reason, mentions) in [
        (topic("nothing"), Reason::UnknownTopic, "nothing: the topic doesn't exist"),
        (orders(1, 2), Reason::InvalidConfig, "set partitions to 2 or more"),
        (orders(2, 4), Reason::NotEnoughBrokers, "orders-0, orders-1: the replication factor is 4"),
        (
            Topic { name: "new".into(), ..orders(2, 4) },
            Reason::NotEnoughBrokers,
            "new: the replication factor is 4",
        ),
        (
            Topic { only_brokers: [0, 7].into(), ..topic("orders") },
            Reason::UnknownBroker,
            "broker 7",
        ),
        (setting("retention"), Reason::InvalidConfig, "Unknown topic config name: retention"),
        (setting(LEADER_THROTTLED_REPLICAS), Reason::InvalidConfig, "remove it from config"),
    ] {
        let mut world = World::with_orders(3, &[[0, 1], [1, 2]]);
        let before = world.kafka.observe();
        world.edit("p").topics = vec![spec];
        world.pass();
        for _ in 0..30 {
            world.pass();
            world.assert_state("p", State::Stalled(reason), &[mentions]);
        }
        assert_eq!(world.kafka.observe(), before);
    }
    let mut world = World::with_orders(3, &[[0, 1], [1, 2]]);
    world.place(2, &[0, 1]);
    world.pass();
    world.assert_state(
        "p",
        State::Stalled(Reason::UnknownPartition),
        &["orders-2", "2 partitions"],
    );
}

#[test]
fn a_setting_that_kafka_spells_differently_is_not_set_again() {
    let mut world = World::with_orders(2, &[[0, 1]]);
    let config = |values: [&str; 3]| {
        ["a.ratio", "a.policy", "a.flag"]
            .map(String::from)
            .into_iter()
            .zip(values.map(String::from))
            .collect()
    };
    world.kafka.configs.insert("orders".into(), config(["0.5", "compact,delete", "true"]));
    world.edit("p").topics =
        vec![Topic { config: config(["0.50", "compact, delete", "TRUE"]), ..topic("orders") }];
    world.run_until_ready();
    assert_eq!(world.steps, []);
}

#[test]
fn plans_may_share_a_topic_as_long_as_they_agree() {
    let mut world = World::new(3);
    world.edit("p").topics = vec![orders(2, 2)];
    world.edit("q").topics =
        vec![Topic { config: [("a.b".into(), "1".into())].into(), ..orders(2, 2) }];
    world.place_in("q", "orders", 0, &[2, 0]);
    world.run_until_ready();
    world.place_in("q", "orders", 0, &[2, 0, 1]);
    world.run_for(10);
    world.assert_state(
        "q",
        State::Stalled(Reason::Conflict),
        &["orders-0", "plan p", "replicationFactor"],
    );
    assert_eq!(world.replicas(0), [2, 0]);
}

#[test]
fn a_topic_waits_a_minute_for_a_cluster_that_is_still_forming() {
    let mut world = World::new(2);
    world.desired.expected = [0, 1, 2].into();
    world.edit("p").topics = vec![orders(2, 2)];
    world.run_for(50);
    world.assert_state("p", State::Progressing(Reason::BrokerDown), &["broker 2 has not joined"]);
    world.run_for(15);
    world.assert_state("p", State::Ready, &[]);
}

#[test]
fn small_confined_topics_that_are_created_together_do_not_pile_up() {
    let mut world = World::new(4);
    let small = |n| Topic { name: format!("t{n}"), only_brokers: [1, 2, 3].into(), ..orders(1, 1) };
    world.edit("p").topics = (0..6).map(small).collect();
    world.run_until_ready();
    assert_eq!([0, 1, 2, 3].map(|id| world.kafka.snapshot.replicas_on(id)), [0, 2, 2, 2]);
}

#[test]
fn a_config_that_strimzi_resets_every_two_minutes_is_a_conflict_that_names_it() {
    let mut world = World::with_orders(2, &[[0, 1]]);
    let config = [("retention.ms".into(), "1000".into())].into();
    world.edit("p").topics = vec![Topic { name: "orders".into(), config, ..Topic::default() }];
    for _ in 0..5 {
        world.kafka.configs.entry("orders".into()).or_default().clear();
        let reset = world.now + Duration::from_secs(120);
        while world.now < reset {
            let mut observed = world.kafka.observe();
            observed.capabilities.lacks.insert(Capability::TopicConfigs);
            world.pass_seeing(&observed);
        }
    }
    world.assert_state("p", State::Stalled(Reason::Conflict), &["orders", "KafkaTopic"]);
    assert_eq!(world.steps.len(), 4);
}
