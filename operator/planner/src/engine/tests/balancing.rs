//! Computed placements: balancing, and draining leaving brokers.

use super::*;

/// Gives the world the plan that a cluster makes for itself.
fn drain(world: &mut World, broker: BrokerId) {
    world.desired.leaving.insert(broker);
    world.desired.expected = world.kafka.rates.keys().copied().filter(|&id| id != broker).collect();
    world.kafka.snapshot.brokers[broker as usize].cordoned = true;
    world.edit("own").balance =
        balance_all(&[broker]).map(|all| Balance { tolerance_percent: None, yields: true, ..all });
}

#[test]
fn balancing_goes_on_to_its_goal_when_the_operator_restarts_again_and_again() {
    let mut world = World::new(5);
    world.kafka.add("orders", striped(100, 2, 4), 5 * MIB);
    world.desired.max_per_broker = 2;
    world.edit("p").balance = balance_all(&[]);
    world.edit("p").mode = Mode::Once;
    while world.reports.first().is_none_or(|report| report.state != State::Ready) {
        world.restart_operator();
        world.run_for(1);
    }
    assert!(balance::assess(&world.kafka.snapshot, 5, &LeaderPolicy::default()).is_balanced());
    assert!(world.kafka.replicas_added <= 41, "{}", world.kafka.replicas_added);
}

#[test]
fn balancing_works_around_exact_placements_and_other_topics() {
    let mut world = World::new(3);
    world.kafka.add("orders", vec![vec![0]; 12], MIB);
    world.kafka.add("stock", vec![vec![0]; 2], MIB);
    world.edit("p").balance =
        balance_all(&[]).map(|all| Balance { topics: vec!["ord*".into()], ..all });
    world.place_in("pins", "orders", 0, &[0]);
    world.run_until_ready();
    assert_eq!(
        [
            world.replicas(0),
            &world.kafka.get("stock", 0).replicas,
            &world.kafka.get("stock", 1).replicas
        ],
        [[0]; 3]
    );
    assert!((4..=5).contains(&world.kafka.snapshot.replicas_on(0)));
}

#[test]
fn keep_follows_a_change_of_load_and_ignores_a_small_or_a_brief_one() {
    let mut world = World::new(3);
    world.kafka.add("orders", striped(30, 1, 3), 100 * MIB);
    world.edit("p").balance = balance_all(&[]);
    let grow = |world: &mut World, size| {
        let on_first = world.kafka.snapshot.partitions.iter_mut().filter(|p| p.replicas == [0]);
        on_first.for_each(|partition| partition.size_bytes = size);
    };
    grow(&mut world, 108 * MIB);
    world.run_for(100);
    assert_eq!(world.steps, []);
    grow(&mut world, 200 * MIB);
    world.run_for(25);
    grow(&mut world, 100 * MIB);
    world.run_for(100);
    assert_eq!(world.steps, []);
    grow(&mut world, 200 * MIB);
    world.run_for(60);
    world.run_until_ready();
    assert!(balance::assess(&world.kafka.snapshot, 10, &LeaderPolicy::default()).is_balanced());
    let steps = world.steps.len();
    world.run_for(600);
    assert_eq!(world.steps.len(), steps);
}

#[test]
fn balancing_waits_until_every_new_broker_has_joined() {
    let mut world = World::new(3);
    world.kafka.add("orders", striped(24, 1, 2), MIB);
    world.desired.expected = [0, 1, 2, 3].into();
    world.edit("p").balance = balance_all(&[]);
    world.run_for(70);
    world.assert_state("p", State::Stalled(Reason::BrokerDown), &["broker 3"]);
    assert_eq!(world.steps, []);
    world.kafka.add_broker(3);
    world.run_until_ready();
    assert_eq!(world.kafka.replicas_added, 12);
}

#[test]
fn a_computed_move_onto_a_broker_that_stays_dead_goes_elsewhere() {
    let mut world = World::with_orders(4, &[[0, 1]]);
    drain(&mut world, 1);
    world.pass();
    let chosen = world.kafka.get("orders", 0).adding[0];
    world.kafka.kill(chosen);
    world.run_until_ready();
    assert_eq!(world.replicas(0), [0, 5 - chosen]);
}

#[test]
fn a_drain_names_the_placement_or_the_factor_that_forbids_it() {
    let mut world = World::with_orders(3, &[[0, 2], [1, 2]]);
    world.place(0, &[0, 2]);
    drain(&mut world, 2);
    world.run_for(30);
    world.assert_state(
        "own",
        State::Stalled(Reason::Conflict),
        &["orders-0", "plan p", "broker 2"],
    );
    world.assert_state("p", State::Ready, &[]);
    assert_eq!(world.replicas(1), [1, 0]);
    world.place(0, &[0, 1]);
    world.run_until_ready();

    let mut world = World::with_orders(3, &[[0, 1, 2]]);
    drain(&mut world, 2);
    world.pass();
    world.assert_state(
        "own",
        State::Stalled(Reason::NotEnoughBrokers),
        &["orders-0", "factor is 3"],
    );
}

#[test]
fn internal_topics_shrink_with_a_cluster_that_we_scale_and_never_with_another() {
    for ours in [true, false] {
        let mut world = World::new(3);
        world.kafka.add("__consumer_offsets", striped(3, 3, 3), MIB);
        drain(&mut world, 2);
        world.desired.expected.retain(|_| ours);
        world.run_for(10);
        assert_eq!(world.kafka.snapshot.replicas_on(2), if ours { 0 } else { 3 });
    }
}

#[test]
fn a_users_balancing_plan_drains_its_own_topics_and_is_named_if_paused() {
    let mut world = World::with_orders(3, &[[0, 2], [1, 0], [2, 1]]);
    drain(&mut world, 2);
    world.edit("p").balance = balance_all(&[]);
    world.edit("p").mode = Mode::Pause;
    world.run_for(5);
    world.assert_state("own", State::Stalled(Reason::Conflict), &["plan p", "Pause"]);
    world.edit("p").mode = Mode::Keep;
    world.run_until_ready();
    assert_eq!(world.kafka.snapshot.replicas_on(2), 0);
}

#[test]
fn two_plans_that_balance_one_topic_conflict() {
    let mut world = World::with_orders(2, &[[0, 1], [1, 0]]);
    world.edit("p").balance = balance_all(&[]);
    world.edit("q").balance = balance_all(&[]);
    world.pass();
    world.assert_state("q", State::Stalled(Reason::Conflict), &["orders", "plan p"]);
}

#[test]
fn balancing_pauses_while_a_broker_is_down_and_then_goes_on_to_its_goal() {
    let mut world = World::new(5);
    world.kafka.add("orders", striped(100, 2, 4), 5 * MIB);
    world.desired.max_per_broker = 1;
    world.edit("p").balance = balance_all(&[]);
    world.run_until(|world| world.kafka.snapshot.replicas_on(4) == 37);
    world.kafka.kill(0);
    world.run_for(20);
    world.assert_state("p", State::Progressing(Reason::BrokerDown), &["broker 0"]);
    world.kafka.revive(0);
    world.run_until_ready();
    assert!(balance::assess(&world.kafka.snapshot, 5, &LeaderPolicy::default()).is_balanced());
}

#[test]
fn nothing_is_balanced_on_the_sizes_of_a_look_that_missed_a_broker() {
    let mut world = World::new(2);
    world.kafka.add("orders", [vec![0], vec![0], vec![1], vec![1]], 100 * MIB);
    world.edit("p").balance = balance_all(&[7]);
    let mut observed = world.kafka.observe();
    observed.silent.insert(1, "timed out".into());
    observed.snapshot.partitions[2..].iter_mut().for_each(|partition| partition.size_bytes = 0);
    world.pass_seeing(&observed);
    world.pass();
    world.assert_state("p", State::Ready, &["excluded broker 7 is not in the cluster"]);
    assert_eq!(world.steps, []);
}
