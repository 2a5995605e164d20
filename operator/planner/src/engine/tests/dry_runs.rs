//! What a dry run foresees.

use super::*;

#[test]
fn a_dry_run_lists_every_check_that_keep_would_fail_and_changes_nothing() {
    let mut world = World::with_orders(4, &[[0, 1], [0, 1], [0, 1]]);
    world.kafka.get_mut("orders", 2).bytes_in_per_second = 20 * MIB;
    world.kafka.kill(3);
    world.place(0, &[0, 9]);
    world.place(1, &[0, 3]);
    world.place(2, &[0, 2]);
    world.place(7, &[0]);
    let config = [("nonsense".into(), "1".into())].into();
    world.edit("p").topics = vec![Topic { partitions: Some(1), config, ..topic("new") }];
    world.edit("p").mode = Mode::DryRun;
    world.run_for(5);
    let reasons = Vec::from_iter(world.report("p").problems.iter().map(|(reason, _)| *reason));
    use Reason::*;
    assert_eq!(
        reasons,
        [UnknownBroker, UnknownPartition, InvalidConfig, BrokerDown, ThrottleTooLow]
    );
    assert_eq!(world.steps, []);
    let changed =
        world.report("p").brokers.iter().filter(|it| it.before.replicas != it.after.replicas);
    let changes = changed.map(|it| (it.id, it.after.replicas as i32 - it.before.replicas as i32));
    assert_eq!(Vec::from_iter(changes), [(1, -1), (2, 1)], "only the move that would start");
}

#[test]
fn a_dry_run_waits_for_the_clusters_word_and_shows_each_broker_before_and_after() {
    let mut world = World::with_orders(3, &[[0, 1]]);
    world.place(0, &[2, 1]);
    world.edit("p").mode = Mode::DryRun;
    world.pass();
    world.assert_state("p", State::Progressing(Reason::Validating), &[]);
    world.pass();
    world.assert_state("p", State::Held(Reason::DryRun), &[]);
    let figures = |it: Holding| (it.replicas, it.leaders, it.bytes / MIB);
    let rows = world.report("p").brokers.iter().map(|it| (figures(it.before), figures(it.after)));
    let (leader, follower, none) = ((1, 1, 100), (1, 0, 100), (0, 0, 0));
    assert_eq!(Vec::from_iter(rows), [(leader, none), (follower, follower), (none, leader)]);
    assert_eq!(world.decide(&world.kafka.observe()).steps, []);
}

#[test]
fn a_tiered_partition_costs_only_its_tail_in_bytes_and_in_time() {
    let mut world = World::with_orders(3, &[[0, 1], [0, 1]]);
    world.kafka.get_mut("orders", 1).local_bytes = Some(10 * MIB);
    world.place(0, &[0, 2]);
    world.place(1, &[0, 2]);
    world.edit("p").mode = Mode::DryRun;
    world.run_for(5);
    assert_eq!(world.report("p").bytes_remaining, 110 * MIB);
    assert_eq!(world.report("p").time_remaining, Some(Duration::from_secs(11)));
}
