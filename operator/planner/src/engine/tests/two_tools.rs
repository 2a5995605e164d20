//! Two engines with records of their own, as the operator and `apply` have, on the same brokers.

use super::*;

/// Each moves a topic of its own from broker 0 to broker 1, the second `delay` passes later.
fn run_both(sizes: [u64; 2], rates: [u64; 2], delay: usize, before: &Throttle) -> Kafka {
    let mut kafka = Kafka::new(2);
    kafka.rates.insert(0, before.clone());
    let mut tools = [0, 1].map(|at| {
        let (mut tool, topic) = (World::new(2), format!("t{at}"));
        kafka.add(&topic, [vec![0]], sizes[at] * MIB);
        tool.desired.throttle = Some(rates[at] * MIB);
        tool.place_in("p", &topic, 0, &[1]);
        tool
    });
    let mut now = Instant::now();
    for pass in 0..200 {
        for tool in tools.iter_mut().take(if pass < delay { 1 } else { 2 }) {
            (tool.kafka, tool.now) = (kafka, now);
            let decision = tool.decide(&tool.kafka.observe());
            tool.stored = serde_json::to_string(&decision.record).unwrap();
            tool.carry_out(&decision.steps, Kafka::apply);
            tool.publish(decision);
            tool.sleep(Duration::from_millis(250));
            (kafka, now) = (std::mem::take(&mut tool.kafka), tool.now);
        }
    }
    tools.iter().for_each(|tool| tool.assert_state("p", State::Ready, &[]));
    kafka
}

#[test]
fn no_rate_stays_behind_whenever_the_second_begins_and_whichever_ends_first() {
    let lasting = Throttle { leader: Some("777".into()), follower: None };
    for delay in 0..12 {
        for (sizes, rates) in [([20, 60], [10, 10]), ([20, 60], [10, 5]), ([60, 10], [5, 10])] {
            let after = run_both(sizes, rates, delay, &Throttle::default()).rates;
            assert!(after.values().all(|it| *it == Throttle::default()), "{delay}: {after:?}");
        }
        assert_eq!(run_both([60, 90], [10, 5], delay, &lasting).rates[&0], lasting, "{delay}");
    }
}

#[test]
fn a_rate_that_another_tool_sets_as_soon_as_ours_is_lifted_stays() {
    let mut world = World::with_orders(2, &[[0]]);
    world.kafka.add("other", [vec![0]], 1 << 40);
    world.place(0, &[1]);
    world.run_until(|it| it.kafka.rates.get(&0).is_some_and(|it| it.leader.is_some()));
    world.run_until(|it| it.kafka.rates[&0] == Throttle::default());

    let theirs = Throttle { leader: Some("2048".into()), follower: Some("2048".into()) };
    let lists = Throttle { leader: Some("0:0".into()), follower: Some("0:1".into()) };
    world.kafka.apply(&Step::ThrottleTopic { topic: "other".into(), lists }).unwrap();
    world.kafka.rates.extend([0, 1].map(|id| (id, theirs.clone())));
    world.kafka.reassign(&PartitionKey::new("other", 0), &[1]).unwrap();
    world.run_until_ready();
    assert_eq!([&world.kafka.rates[&0], &world.kafka.rates[&1]], [&theirs; 2]);
}
