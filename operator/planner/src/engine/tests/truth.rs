//! What a plan must say, and must not conclude.

use super::*;

fn set_min_isr(world: &mut World, value: &str) {
    world
        .kafka
        .configs
        .insert("orders".into(), [(MIN_INSYNC_REPLICAS.into(), value.into())].into());
}

#[test]
fn a_ready_plan_says_that_one_of_its_partitions_refuses_writes() {
    for mode in [Mode::Keep, Mode::Once] {
        let mut world = World::with_orders(4, &[[0, 1, 2], [0, 2, 3]]);
        set_min_isr(&mut world, "2");
        world.place(0, &[0, 1, 2]);
        world.edit("p").mode = mode;
        world.place_in("q", "orders", 1, &[0, 2, 3]);
        world.run_until_ready();
        world.kafka.kill(1);
        world.kafka.kill(2);
        world.pass();
        world.assert_state("p", State::Ready, &["Writes are refused by orders-0", "brokers 1, 2"]);
        assert_eq!(
            ["p", "q"].map(|plan| world.report(plan).reason()),
            ["WritesRefused", "InPlace"]
        );
    }
}

#[test]
fn a_plan_that_lowers_a_minimum_isr_says_so_before_and_after() {
    const WARNING: &str = "lowers the minimum ISR of orders from 2 to 1";
    let config = [(MIN_INSYNC_REPLICAS.into(), "1".into())].into();
    let by_config = Topic { config, ..topic("orders") };
    let by_factor = Topic { replication_factor: Some(2), ..topic("orders") };
    for change in [by_config, by_factor] {
        let mut world = World::with_orders(3, &[[0, 1, 2]]);
        // Evenkeel's default, which nobody chose.
        let pass = |world: &mut World| {
            let mut observed = world.kafka.observe();
            let partition = &mut observed.snapshot.partitions[0];
            partition.min_isr = Some(partition.required_isr());
            world.pass_seeing(&observed);
        };
        world.edit("p").topics = vec![change];
        world.edit("p").mode = Mode::DryRun;
        // The first asks the cluster whether it would take the change.
        (0..2).for_each(|_| pass(&mut world));
        world.assert_state("p", State::Held(Reason::DryRun), &[WARNING]);
        world.edit("p").mode = Mode::Keep;
        (0..5).for_each(|_| pass(&mut world));
        world.assert_state("p", State::Ready, &[WARNING]);
        let warnings = world.events.iter().filter(|it| it.warning && it.message.contains(WARNING));
        assert_eq!(warnings.count(), 1);
    }
}

#[test]
fn fewer_replicas_under_a_minimum_isr_that_holds_lower_nothing() {
    for (replicas, state) in
        [(&[0, 1][..], State::Ready), (&[0], State::Stalled(Reason::BelowMinIsr))]
    {
        let mut world = World::with_orders(3, &[[0, 1, 2]]);
        set_min_isr(&mut world, "2");
        world.place(0, replicas);
        world.run_for(10);
        world.assert_state("p", state, &[]);
        assert!(!world.report("p").message.contains("lowers"), "{}", world.report("p").message);
    }
}

#[test]
fn a_drain_is_not_ready_while_the_login_cannot_see_what_is_left() {
    let mut world = World::with_orders(3, &[[2, 0]]);
    world.kafka.add("audit", [vec![2, 1], vec![1, 2]], MIB);
    world.kafka.hidden.insert("audit".into());
    world.edit("p").balance = balance_all(&[2]);
    world.run_for(30);
    assert!(!world.replicas(0).contains(&2));
    let stalled = State::Stalled(Reason::NotAuthorized);
    world.assert_state("p", stalled, &["broker 2 still holds 2 replicas", "audit"]);
    world.kafka.kill(2);
    world.pass();
    world.assert_state("p", stalled, &["broker 2 can't say what it holds"]);
    world.kafka.hidden.clear();
    world.run_until_ready();
    assert_eq!(world.kafka.snapshot.replicas_on(2), 0);
}

#[test]
fn a_topic_that_is_hidden_mid_move_is_not_taken_for_deleted() {
    let mut world = World::with_orders(3, &[[0, 1]]);
    world.place(0, &[2, 1]);
    world.pass();
    world.kafka.hidden.insert("orders".into());
    world.run_for(30);
    world.assert_state("p", State::Stalled(Reason::NotAuthorized), &["orders-0"]);
    world.kafka.hidden.clear();
    world.run_until_ready();
    world.assert_no_throttles();
    assert_eq!((world.leader(0), world.kafka.bytes_copied_unthrottled), (Some(2), 0));
}

#[test]
fn a_move_onto_a_bad_disk_is_named_and_not_started() {
    let mut world = World::with_orders(4, &[[0, 1], [0, 1]]);
    world.kafka.snapshot.brokers[2].disks = vec![Disk { failed: true, ..Disk::default() }];
    world.kafka.snapshot.brokers[3].free_bytes = Some(0);
    world.place(0, &[0, 2]);
    world.place_in("q", "orders", 1, &[0, 3]);
    world.run_for(65);
    world.assert_state("p", State::Stalled(Reason::DiskFailed), &["orders-0", "broker 2"]);
    world.assert_state("q", State::Stalled(Reason::NotEnoughDisk), &["orders-1", "broker 3"]);
    assert_eq!(world.steps, []);
}

#[test]
fn learning_that_brokers_share_a_node_moves_nothing_until_the_plan_is_edited() {
    let mut world = World::new(4);
    world.kafka.add("orders", striped(12, 3, 4), MIB);
    world.edit("p").balance = balance_all(&[]);
    world.run_until_ready();
    for (broker, node) in world.kafka.snapshot.brokers.iter_mut().zip(["a", "b", "c", "b"]) {
        broker.node = Some(node.into());
    }
    world.restart_operator();
    world.run_for(100);
    assert_eq!(world.steps, []);
    assert_eq!(world.report("p").safety.fault_tolerant.reason, "SharedNode");

    world.edit("p");
    world.run_until_ready();
    let is_doubled = |p: &Partition| p.replicas.contains(&1) && p.replicas.contains(&3);
    assert!(!world.kafka.snapshot.partitions.iter().any(is_doubled));
    let steps = world.steps.len();
    world.run_for(100);
    assert_eq!(world.steps.len(), steps);
}
